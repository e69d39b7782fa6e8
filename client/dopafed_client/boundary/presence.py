"""Telling a dataset that is absent, for which the node waits, from records that cannot be read, which it skips."""

import itertools
from collections.abc import Callable, Iterable
from contextlib import suppress

from dopafed_client.boundary.file_list import FileList
from dopafed_common.data.files import content_hash
from dopafed_common.data.limits import ImageError
from dopafed_common.data.records import Source
from dopafed_common.errors import UserError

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
