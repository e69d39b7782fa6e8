"""Finding a backbone's files and pinning them by hash. Only weights and settings are read, never code or a pickle."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dopafed_common.errors import UserError
from dopafed_common.models.spec import BackbonePin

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


def pinned_backbone(pin: BackbonePin) -> BackboneFiles:
    """The very backbone that a study or a saved model names."""
    folder = _from_hub(pin.name, pin.revision) if pin.revision else Path(pin.name)
    files = _read(folder, pin.name, pin.revision)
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
