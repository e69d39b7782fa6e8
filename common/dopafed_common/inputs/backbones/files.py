"""Finding a backbone's files and pinning them by hash. Only weights and settings are read, never code or a pickle."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dopafed_common.errors import UserError
from dopafed_common.inputs.backbones.hub import AbsentError, fetch
from dopafed_common.inputs.backbones.kinds import CONFIG, KINDS, BackboneKind, bounded, kind_of
from dopafed_common.inputs.backbones.pin import BackbonePin
from dopafed_common.inputs.backbones.scaling import Scaling
from dopafed_common.storage import write_whole

BACKBONES = "backbones"


@dataclass(frozen=True)
class BackboneFiles:
    """A backbone whose architecture is allowed. Its settings are only those that passed their checks."""

    pin: BackbonePin
    config: dict[str, Any]
    scaling: Scaling
    weights: Path


def find_backbone(name: str) -> BackboneFiles:
    """The backbone that a researcher names: a folder, or a Hugging Face model, downloaded if it is not here yet."""
    if Path(name).is_dir():
        return _in_folder(Path(name).resolve())
    if Path(name).is_file() or name.endswith(".onnx"):
        raise UserError(f"{name} names a file, and a backbone is a folder. docs/backbones.md says what it should hold.")
    folder = _from_hub(name, None)
    return _read(folder, kind_of(folder), name, folder.name)


def keep_backbone(source: Path, store: Path) -> str:
    """Copy a backbone's files into `store`, under their hash. Returns that."""
    pin = _in_folder(source.resolve()).pin
    for file in pin.kind.files:
        write_whole(store / pin.sha256 / file, (source / file).read_bytes())
    return pin.sha256


def kept_backbones(store: Path | None) -> set[str]:
    """The weights are copied last, so a folder that has them is complete."""
    weights = {kind.files[-1] for kind in KINDS.values()}
    return {path.parent.name for name in weights for path in store.glob(f"*/{name}")} if store else set()


def pinned_backbone(pin: BackbonePin, store: Path | None = None) -> BackboneFiles:
    """The very backbone that a study or a saved model names: from `store`, or else from where it says."""
    try:
        if store and pin.sha256 in kept_backbones(store):
            folder = store / pin.sha256
        else:
            folder = _from_hub(pin.name, pin.revision) if pin.revision else Path(pin.name)
        return _read(folder, pin.kind, pin.name, pin.revision, pin.sha256)
    except AbsentError as error:
        if store is None:
            raise
        raise UserError(f"{error} If you have them in a folder, run: dopafed node backbone FOLDER") from None


def _in_folder(folder: Path) -> BackboneFiles:
    return _read(folder, kind_of(folder), str(folder), None)


def _from_hub(name: str, revision: str | None) -> Path:
    folder = fetch(name, CONFIG, revision).parent
    kind = next(kind for kind in KINDS.values() if CONFIG in kind.files and kind.claims(folder))
    kind.config(folder, name)  # A backbone that will be refused is not worth its download.
    for file in kind.files[1:]:
        fetch(name, file, folder.name)
    return folder


def _read(
    folder: Path, kind: BackboneKind, name: str, revision: str | None, pinned: str | None = None
) -> BackboneFiles:
    missing = [file for file in kind.files if not (folder / file).is_file()]
    if missing:
        raise AbsentError(f"The backbone folder {folder} lacks {', '.join(missing)}.")
    whole = hashlib.sha256()
    for file in kind.files:
        with bounded(folder / file).open("rb") as content:
            whole.update(hashlib.file_digest(content, "sha256").digest())
    if pinned not in (None, whole.hexdigest()):
        raise UserError(f"The backbone in {folder} is not the one that the study pins. Restore the original files.")
    pin = {"name": name, "revision": revision, "sha256": whole.hexdigest(), "kind": kind.name}
    return BackboneFiles(
        BackbonePin.checked(pin, "The backbone"),
        kind.config(folder, name),
        kind.scaling(folder, name),
        folder / kind.files[-1],
    )
