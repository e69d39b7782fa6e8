"""Whether a hospital's data is there at all."""

import itertools
from contextlib import suppress

from dopafed_client.boundary.file_list import FileList
from dopafed_common.data.files import content_hash
from dopafed_common.data.limits import ImageError
from dopafed_common.errors import UserError


class DataAbsent(UserError):
    """None of the approved files is there. That is the machine's fault and no record's, so the node waits."""


class Presence:
    """Whether any of the approved files is there. It decodes nothing, so no setting of the server's bears on it."""

    def __init__(self, approved: FileList) -> None:
        self._files = approved.files
        self._witness = 0
        """The file that was there last time, which is asked first."""

    def require(self) -> None:
        if not self._files:
            return
        for place in itertools.chain([self._witness], range(len(self._files))):
            with suppress(ImageError):
                if content_hash(self._files[place].source) == self._files[place].sha256:
                    self._witness = place
                    return
        raise DataAbsent(
            f"None of the approved files is in its place, such as {self._files[0].path}. Mount or restore the data. "
            "This node releases nothing for the study until it is back."
        )
