"""Finding a backbone's files and pinning them by hash. Only weights and settings are read, never code or a pickle."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dopafed_common.errors import UserError
from dopafed_common.inputs.backbones.pin import BackbonePin
from dopafed_common.inputs.backbones.settings import checked_config, checked_preprocessing
from dopafed_common.storage import write_whole

BACKBONES = "backbones"
_CONFIG, _PREPROCESSING, _WEIGHTS = _FILES = ("config.json", "preprocessor_config.json", "model.safetensors")
# A config.json that names the 21,843 classes of ImageNet-21k has about 2 MB.
_MOST_MB = {_CONFIG: 8, _PREPROCESSING: 1, _WEIGHTS: 8_000}


@dataclass(frozen=True)
class BackboneFiles:
    """A backbone whose architecture is allowed. Its settings are only those that passed their checks."""

    pin: BackbonePin
    config: dict[str, Any]
    preprocessing: dict[str, Any]
    weights: Path


class _AbsentError(UserError):
    """The files are not to be had."""


def find_backbone(name: str) -> BackboneFiles:
    """The backbone that a researcher names: a folder, or a Hugging Face model, downloaded if it is not here yet."""
    if Path(name).is_dir():
        return _read(Path(name).resolve(), str(Path(name).resolve()), None)
    folder = _from_hub(name, None)
    return _read(folder, name, folder.name)


def keep_backbone(source: Path, store: Path) -> str:
    """Copy a backbone's files into `store`, under their hash. Returns that."""
    sha256 = _read(source, str(source.resolve()), None).pin.sha256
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
        return _read(folder, pin.name, pin.revision, pin.sha256)
    except _AbsentError as error:
        if store is None:
            raise
        raise UserError(f"{error} If you have them in a folder, run: dopafed node backbone FOLDER") from None


def _from_hub(name: str, revision: str | None) -> Path:
    folder = _fetch(name, _CONFIG, revision).parent
    checked_config(_json(folder / _CONFIG), name)  # A backbone that will be refused is not worth its download.
    for file in (_PREPROCESSING, _WEIGHTS):
        _fetch(name, file, folder.name)
    return folder


def _fetch(name: str, file: str, revision: str | None) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(name, file, revision=revision)
        return Path(cached if isinstance(cached, str) else hf_hub_download(name, file, revision=revision))
    except Exception as error:  # The hub's client raises its own errors and those of its HTTP library.
        reason = str(error).strip().partition("\n")[0]
        raise _AbsentError(
            f"The model {name!r} is not 'cnn', is not a folder, and could not be fetched from Hugging Face ({reason}). "
            f"Check the name and the connection. A backbone needs {', '.join(_FILES)}."
        ) from None


def _read(folder: Path, name: str, revision: str | None, pinned: str | None = None) -> BackboneFiles:
    if missing := [file for file in _FILES if not (folder / file).is_file()]:
        raise _AbsentError(f"The backbone folder {folder} lacks {', '.join(missing)}.")
    whole = hashlib.sha256()
    for file in _FILES:
        with _bounded(folder / file).open("rb") as content:
            whole.update(hashlib.file_digest(content, "sha256").digest())
    if pinned not in (None, whole.hexdigest()):
        raise UserError(f"The backbone in {folder} is not the one that the study pins. Restore the original files.")
    return BackboneFiles(
        BackbonePin.checked({"name": name, "revision": revision, "sha256": whole.hexdigest()}, "The backbone"),
        checked_config(_json(folder / _CONFIG), name),
        checked_preprocessing(_json(folder / _PREPROCESSING), name),
        folder / _WEIGHTS,
    )


def _bounded(path: Path) -> Path:
    if path.stat().st_size > (most := _MOST_MB[path.name]) * 10**6:
        raise UserError(f"{path} is larger than the {most:,} MB that are allowed. Choose another backbone.")
    return path


def _json(path: Path) -> dict[str, Any]:
    try:
        settings = json.loads(_bounded(path).read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"The backbone's settings in {path} are not valid JSON: {error}") from None
    if not isinstance(settings, dict):
        raise UserError(f"The backbone's settings in {path} should be a JSON object. Restore the original file.")
    return settings
