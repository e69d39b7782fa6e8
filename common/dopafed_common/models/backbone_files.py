"""Finding a backbone's files and pinning them by hash. Only weights and settings are read, never code or a pickle."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dopafed_common.errors import UserError
from dopafed_common.models.spec import BackbonePin
from dopafed_common.storage import write_whole

BACKBONES = "backbones"
_CONFIG, _PREPROCESSING, _WEIGHTS = _FILES = ("config.json", "preprocessor_config.json", "model.safetensors")


@dataclass(frozen=True)
class BackboneFiles:
    pin: BackbonePin
    config: dict[str, Any]
    preprocessing: dict[str, Any]
    weights: Path


def find_backbone(name: str) -> BackboneFiles:
    """The backbone that a researcher names: a folder, or a Hugging Face model, downloaded if it is not here yet."""
    if Path(name).is_dir():
        return _read(Path(name).resolve(), str(Path(name).resolve()), None)
    folder = _from_hub(name, None)
    return _read(folder, name, folder.name)


def keep_backbone(source: Path, store: Path) -> str:
    """Copy a backbone's files into `store`, under their hash. Returns that."""
    sha256 = _read(source, "kept", None).pin.sha256
    for file in _FILES:
        write_whole(store / sha256 / file, (source / file).read_bytes())
    return sha256


def kept_backbones(store: Path | None) -> set[str]:
    return {weights.parent.name for weights in store.glob(f"*/{_WEIGHTS}")} if store else set()


def pinned_backbone(pin: BackbonePin, store: Path | None = None) -> BackboneFiles:
    """The very backbone that a study or a saved model names: from `store`, or else from where it says."""
    try:
        if store and pin.sha256 in kept_backbones(store):
            folder = store / pin.sha256
        else:
            folder = _from_hub(pin.name, pin.revision) if pin.revision else Path(pin.name)
        files = _read(folder, pin.name, pin.revision)
    except UserError as error:
        if store is None:
            raise
        raise UserError(f"{error} If you have them in a folder, run: dopafed node backbone FOLDER") from None
    if files.pin.sha256 != pin.sha256:
        raise UserError(f"The backbone in {folder} is not the one that the study pins. Restore the original files.")
    return files


def _from_hub(name: str, revision: str | None) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    def fetch(file: str, revision: str | None) -> Path:
        cached = try_to_load_from_cache(name, file, revision=revision)
        return Path(cached if isinstance(cached, str) else hf_hub_download(name, file, revision=revision))

    try:
        folder = fetch(_CONFIG, revision).parent
        for file in (_PREPROCESSING, _WEIGHTS):
            fetch(file, folder.name)
    except Exception as error:  # The hub's client raises its own errors and those of its HTTP library.
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"The model {name!r} is not 'cnn', is not a folder, and could not be fetched from Hugging Face ({reason}). "
            f"Check the name and the connection. A backbone needs {', '.join(_FILES)}."
        ) from None
    return folder


def _read(folder: Path, name: str, revision: str | None) -> BackboneFiles:
    if missing := [file for file in _FILES if not (folder / file).is_file()]:
        raise UserError(f"The backbone folder {folder} lacks {', '.join(missing)}.")
    whole = hashlib.sha256()
    for file in _FILES:
        with (folder / file).open("rb") as content:
            whole.update(hashlib.file_digest(content, "sha256").digest())
    try:
        config, preprocessing = (dict(json.loads((folder / f).read_bytes())) for f in (_CONFIG, _PREPROCESSING))
    except (ValueError, TypeError) as error:
        raise UserError(f"The backbone's settings in {folder} are not valid JSON: {error}") from None
    pin = BackbonePin.checked({"name": name, "revision": revision, "sha256": whole.hexdigest()}, "The backbone")
    return BackboneFiles(pin, config, preprocessing, folder / _WEIGHTS)
