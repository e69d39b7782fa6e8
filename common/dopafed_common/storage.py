"""Files that are either whole or absent, and folders that one process owns."""

import os
import stat
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TypeVar

from filelock import FileLock, Timeout

from dopafed_common.errors import UserError
from dopafed_common.schema import Document

RESTORE = "Restore that file from a backup."
_UNFINISHED = ".unfinished"
_STALE = 20

_Kind = TypeVar("_Kind", bound=Document)


class StoredFileError(UserError):
    """A file that dopafed wrote is missing or damaged. That is this machine's fault, and never a peer's."""


def read_stored(path: Path, fix: str = RESTORE) -> bytes:
    """Return the content of a file that dopafed wrote. `fix` tells the user what to do if it is lost."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # Reading a pipe would never end.
            raise StoredFileError(f"{path} is not an ordinary file. {fix}")
        return path.read_bytes()
    except FileNotFoundError:
        raise StoredFileError(f"{path} is missing. {fix}") from None
    except PermissionError:
        raise StoredFileError(f"This user may not read {path}. Run dopafed as the user who owns it.") from None
    except OSError as error:
        raise StoredFileError(f"{path} cannot be read: {error.strerror}. {fix}") from None


def stored_document(kind: type[_Kind], content: bytes, path: Path, fix: str) -> _Kind:
    """Parse the content of a file that dopafed wrote. Raise StoredFileError, with `fix`, if it is invalid."""
    try:
        return kind.checked(content, str(path))
    except UserError as error:
        raise StoredFileError(f"{error}\n{fix}") from None


def read_document(kind: type[_Kind], path: Path, fix: str = RESTORE) -> _Kind:
    """Read and parse a document that dopafed wrote."""
    return stored_document(kind, read_stored(path, fix), path, fix)


def write_whole(path: Path, content: bytes, *, private: bool = False) -> None:
    """Replace `path` with `content` in one step, durably. A private file is readable by its owner only."""
    with writing_whole(path, private=private) as file:
        file.write(content)


@contextmanager
def writing_whole(path: Path, *, private: bool = False) -> Iterator[BinaryIO]:
    """Give a file to write, which replaces `path` as `write_whole` does if the block ends without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.", suffix=_UNFINISHED)
    try:
        with os.fdopen(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if not private:
            os.chmod(name, 0o644)
        os.replace(name, path)
    except BaseException:
        Path(name).unlink(missing_ok=True)
        raise
    if os.name == "posix":
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def keep_fresh(path: Path, content: bytes, *, private: bool = False) -> None:
    """Write a running process's status if it has changed, and set the file's time as a sign of life."""
    if not path.exists() or path.read_bytes() != content:
        write_whole(path, content, private=private)
    os.utime(path, (time.time(), time.time()))


def seconds_stale(path: Path) -> int:
    """Return how long ago `keep_fresh` was called, or 0 if that was recently or never."""
    try:
        seconds = round(time.time() - path.stat().st_mtime)
    except FileNotFoundError:
        return 0
    return seconds if seconds > _STALE else 0


def sweep(folder: Path) -> None:
    """Remove what `write_whole` was writing when a process was killed. Nobody may be writing in `folder`."""
    for path in folder.rglob(f".*{_UNFINISHED}"):
        path.unlink()


def private_folder(path: Path) -> Path:
    """Make a folder that only its owner can read, unless it exists, and return it."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    return path


@contextmanager
def sole_use(lock_file: Path, busy: str, patience: float = 1) -> Iterator[None]:
    """Hold a lock that the operating system frees if this process dies. `busy` is the error if it is taken."""
    lock = FileLock(lock_file, timeout=patience)
    try:
        lock.acquire()
    except Timeout:
        raise UserError(busy) from None
    try:
        yield
    finally:
        lock.release()
