"""Empty files that stand for work in a node's folder. A full disk still takes one, and it outlasts a killed process."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

_PATIENCE = 0.02
"""In seconds. Another process may hold a flag's lock for a moment, just to look."""


@contextmanager
def raised_flag(path: Path) -> Iterator[None]:
    """Make a flag, and hold it for the length of the block. The file stays until somebody removes it."""
    with _holding(path):
        path.touch()
        yield


def is_abandoned(path: Path) -> bool:
    """Return whether a flag is there and no process holds it."""
    try:
        with _holding(path):
            return path.exists()
    except Timeout:
        return False
    except OSError:  # The folder cannot be written, so nobody can be at work in it.
        return True


@contextmanager
def _holding(path: Path) -> Iterator[None]:
    lock = path.with_name(f"{path.name}.lock")
    with FileLock(lock).acquire(timeout=_PATIENCE, poll_interval=_PATIENCE / 10):
        try:
            yield
        finally:
            if not path.exists():
                lock.unlink(missing_ok=True)
