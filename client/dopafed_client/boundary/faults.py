"""Telling a fault of the machine from a record's problem, and counting the latter for the operator.

A failure on a patient must not stop a round, whatever its kind: the server could choose a network that runs out of
memory on any image, and learn whether a study selects anybody. So the machine is tried on blank input before any
patient is read. A failure there is the machine's. A later one counts as the record's, and the operator is told.

Likewise, a file that cannot be read is skipped. Only if none of the dataset's files is there does the node wait, which
`Presence` tests.
"""

import itertools
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Literal

from dopafed_client.boundary.file_list import FileList
from dopafed_common.data.files import content_hash
from dopafed_common.data.limits import ImageError
from dopafed_common.data.records import Source
from dopafed_common.errors import RunError, UserError

log = logging.getLogger(__name__)

Problem = Literal["image", "vector", "teacher"]
_WORDS: dict[Problem, str] = {
    "image": "Skipped an image.",
    "vector": "One patient's or teacher's vector could not be computed, and counts as zero:",
    "teacher": "A teacher could not be trained, and abstains:",
}
# torch reports these as plain RuntimeErrors, and a backbone's errors are wrapped in ours.
_SIGNS = (
    "out of memory",
    "OutOfMemory",
    "MemoryError",
    "can't allocate memory",
    "Failed to allocate",
    "could not create a primitive",
    "can't start new thread",
    "CUDA error",
    "CUBLAS_",
    "CUDNN_",
)
_COUNTS: ContextVar[Counter[Problem]] = ContextVar("problems")


@contextmanager
def counting(counts: Counter[Problem]) -> Iterator[None]:
    """Add the problems that this thread meets in the block to `counts`."""
    token = _COUNTS.set(counts)
    try:
        yield
    finally:
        _COUNTS.reset(token)


def tell_operator(problem: Problem, cause: str) -> None:
    """Log a record's problem, and count it. The server hears nothing of it."""
    log.warning("%s %s", _WORDS[problem], cause)
    _COUNTS.get(Counter())[problem] += 1


@contextmanager
def trying_the_machine() -> Iterator[None]:
    """Raise RunError if the memory or the device fails in some work on blank input.

    Any other error only means that blanks do not suit that work, and is ignored.
    """
    try:
        yield
    except RunError:
        raise
    except Exception as error:
        if any(sign in repr(error) for sign in _SIGNS):
            raise RunError(f"This machine cannot do the study's work now, so the node waits: {error!r:.300}") from None


Hashed = tuple[Source, str]
"""A file or an exam, and the hash that its content should have."""


class DataAbsent(UserError):
    """None of the dataset's files is there. That is the machine's fault and no record's, so the node waits."""


class Presence:
    """The test of whether any of a dataset's files is there, whichever of them the study has selected.

    It decodes nothing, so no setting of the server's bears on it.
    """

    def __init__(self, approved: FileList, catalogued: Callable[[], Iterable[Hashed]] = tuple) -> None:
        self._approved, self._catalogued = approved.files, catalogued
        self._witness: list[Hashed] = []
        """The file that was there last time, which is tried first."""

    def require(self) -> None:
        """Raise DataAbsent unless one of the approved or catalogued files is in its place, unchanged."""
        approved = ((file.source, file.sha256) for file in self._approved)
        missing = None
        for files in (lambda: itertools.chain(self._witness, approved), self._catalogued):
            for source, sha256 in files():
                with suppress(ImageError):
                    if content_hash(source) == sha256:
                        self._witness = [(source, sha256)]
                        return
                missing = missing or source
        if missing:
            raise DataAbsent(
                f"None of the approved files is in its place, such as {missing}. Mount or restore the data. "
                "This node releases nothing for the study until it is back."
            )
