"""Downloading one of a backbone's files from Hugging Face, into that client's own cache.

The server names the repository, so a file may have any size. `hf_hub_download` writes whatever arrives and compares
the size at the end. Here it only asks what the hub announces, and the bytes go through a file that stops at that size.
"""

import re
from pathlib import Path
from typing import Any, BinaryIO, cast

from filelock import FileLock

from dopafed_common.errors import UserError
from dopafed_common.inputs.backbones.kinds import max_bytes, require_allowed_size
from dopafed_common.storage import sweep, write_whole, writing_whole

_GIVE_A_TOKEN = "set HF_TOKEN to a read token of that account, as docs/backbones.md describes."


class AbsentError(UserError):
    """The files are not to be had."""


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
    limit = max_bytes(file)
    if size is not None:
        require_allowed_size(file, size, f"The {file} of {name!r}, which has {size:,} bytes,")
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
