"""Finding a backbone's files and pinning them by hash. Only weights and settings are read, never code or a pickle.

The files are in a folder, in a node's own store, or on Hugging Face, from where they go into that client's cache. The
server names the repository, so a file may have any size. `hf_hub_download` writes whatever arrives and compares the
size at the end. Here it only asks what the hub announces, and the bytes go through a file that stops at that size. So
a download is plain HTTPS, and never Xet.
"""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, cast

from filelock import FileLock

from dopafed_common.errors import UserError
from dopafed_common.inputs.backbones import kinds
from dopafed_common.inputs.backbones.kinds import CONFIG, KINDS, BackboneKind, bounded, kind_of
from dopafed_common.inputs.backbones.pin import BackbonePin
from dopafed_common.inputs.backbones.settings import Scaling
from dopafed_common.storage import sweep, write_whole, writing_whole

BACKBONES = "backbones"
"""The name of the folder in which a node or a run keeps backbones."""
_GIVE_A_TOKEN = "set HF_TOKEN to a read token of that account, as docs/backbones.md describes."


class AbsentError(UserError):
    """A backbone's files are neither here nor to be downloaded."""


@dataclass(frozen=True)
class BackboneFiles:
    """A backbone whose architecture is allowed. Its settings are only those that passed their checks."""

    pin: BackbonePin
    config: dict[str, Any]
    scaling: Scaling
    weights: Path


def find_backbone(name: str) -> BackboneFiles:
    """Return the backbone that a researcher names: a folder, or a Hugging Face model, downloaded if need be."""
    if Path(name).is_dir():
        return _in_folder(Path(name).resolve())
    if Path(name).is_file() or name.endswith(".onnx"):
        raise UserError(f"{name} names a file, and a backbone is a folder. docs/backbones.md says what it should hold.")
    folder = _from_hub(name, None)
    return _read(folder, kind_of(folder), name, folder.name)


def keep_backbone(source: Path, store: Path) -> str:
    """Copy the backbone in the folder `source` into `store`, under its hash, and return that hash."""
    pin = _in_folder(source.resolve()).pin
    for file in pin.kind.files:
        write_whole(store / pin.sha256 / file, (source / file).read_bytes())
    return pin.sha256


def kept_backbones(store: Path | None) -> set[str]:
    """Return the hashes of the backbones that `store` holds."""
    if store is None:
        return set()
    # The weights are copied last, so a folder that has them is complete.
    weights = {kind.files[-1] for kind in KINDS.values()}
    return {path.parent.name for name in weights for path in store.glob(f"*/{name}")}


def pinned_backbone(pin: BackbonePin, store: Path | None = None) -> BackboneFiles:
    """Return the backbone that a study or a saved model pins, from `store` or else from where the pin says."""
    try:
        if store and pin.sha256 in kept_backbones(store):
            folder = store / pin.sha256
        elif pin.revision:
            folder = _from_hub(pin.name, pin.revision)
        else:
            folder = Path(pin.name)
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


def fetch(name: str, file: str, revision: str | None) -> Path:
    """Return the path of a model's file in the cache, after downloading it if it is not there.

    The file's folder is named after the commit. Without `revision`, that is the commit of the main branch.
    """
    from huggingface_hub import get_token, try_to_load_from_cache
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    try:
        cached = try_to_load_from_cache(name, file, revision=revision)
        if isinstance(cached, str):
            return Path(cached)
        return _download(name, file, revision)
    except UserError:
        raise
    except GatedRepoError:
        found = "This machine has no token."
        if get_token():
            found = "This machine's token does not give access."
        raise AbsentError(
            f"The model {name!r} is gated: its publisher decides who may download it. {found} "
            f"Ask for access on the model's page at Hugging Face, and {_GIVE_A_TOKEN}"
        ) from None
    except RepositoryNotFoundError:
        raise AbsentError(
            f"The model {name!r} is not 'cnn', is not a folder, and Hugging Face shows no model of that name. "
            f"Check the name. If the model is private to an account, {_GIVE_A_TOKEN}"
        ) from None
    except Exception as error:  # The hub's client raises its own errors and those of its HTTP library.
        reason = str(error).strip().partition("\n")[0]
        raise AbsentError(
            f"The model {name!r} is not 'cnn', is not a folder, and could not be fetched from Hugging Face ({reason}). "
            f"Check the name and the connection. A backbone needs {file}."
        ) from None


def _download(name: str, file: str, revision: str | None) -> Path:
    from huggingface_hub import hf_hub_download, hf_hub_url
    from huggingface_hub.file_download import http_get
    from huggingface_hub.utils import build_hf_headers

    announced = hf_hub_download(name, file, revision=revision, dry_run=True)
    commit, size = announced.commit_hash, announced.file_size
    if not re.fullmatch("[0-9a-f]{40}", commit):  # It becomes part of a path.
        raise ValueError(f"{commit!r} is not the hash of a commit")
    limit = kinds.max_bytes(file)
    if size is not None:
        kinds.require_allowed_size(file, size, f"The {file} of {name!r}, which has {size:,} bytes,")
        limit = size

    path = Path(announced.local_path)  # It is CACHE/REPOSITORY/snapshots/COMMIT/FILE.
    repository = path.parents[2]
    with FileLock(repository.parent / ".locks" / repository.name / "dopafed.lock"):
        sweep(repository)
        if not path.exists():
            url = hf_hub_url(name, file, revision=commit)
            headers = build_hf_headers(headers={"Accept-Encoding": "identity"})
            with writing_whole(path) as target:
                limited = cast(BinaryIO, _LimitedFile(target, limit))
                http_get(url, limited, headers=headers, expected_size=size, displayed_filename=file)
        if revision is None:
            write_whole(repository / "refs" / "main", commit.encode())
    return path


class _LimitedFile:
    """A file that refuses to grow beyond a size."""

    def __init__(self, file: BinaryIO, limit: int) -> None:
        self._file = file
        self._limit = limit

    def write(self, content: bytes) -> int:
        if self._file.tell() + len(content) > self._limit:
            raise OSError(f"the download was stopped, because it has more than the {self._limit:,} bytes expected")
        return self._file.write(content)

    def __getattr__(self, name: str) -> Any:
        """Let the client rewind the file when it has to begin a download again."""
        return getattr(self._file, name)
