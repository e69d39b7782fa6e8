"""The public images that the server sends for an approved study. Nothing here depends on a patient."""

import hashlib
import itertools
import logging
import shutil
from pathlib import Path

from dopafed_client.home.folder import NodeFolder
from dopafed_common.data.decoding.pixels import is_dicom, is_volume_content
from dopafed_common.data.files import read_file
from dopafed_common.errors import UserError
from dopafed_common.stages.design import PoolPin, pool_hash
from dopafed_common.study.terms import Study
from dopafed_common.wire.messages import Refusal, Refused

log = logging.getLogger(__name__)


class PoolFolder:
    """One study's public images, named by their index. They outlast restarts, and are checked before every use."""

    def __init__(self, folder: Path, pin: PoolPin) -> None:
        self._folder = folder
        self._pin = pin

    @classmethod
    def of(cls, home: NodeFolder, study: Study) -> "PoolFolder":
        """Return the folder for a study. Refuse a study that has no public images."""
        if study.terms.distillation is None:
            raise Refused(Refusal.MALFORMED)
        return cls(home.pool_folder(study.digest), study.terms.distillation.pool)

    def held(self) -> list[Path]:
        """Return the files that have arrived so far, in order."""
        return list(itertools.takewhile(Path.exists, (self._folder / str(index) for index in range(self._pin.images))))

    def add(self, first: int, sizes: list[int], content: bytes) -> int:
        """Store files from the index `first` on, if those are the next ones, and return how many there are then.

        `content` has the files one after another, and `sizes` has their lengths.
        """
        held = self.held()
        if first != len(held) or first == self._pin.images:  # A whole pool may be in use, and must stay as verified.
            return len(held)
        room = self._pin.size - sum(path.stat().st_size for path in held)
        if sum(sizes) != len(content) or len(content) > room or first + len(sizes) > self._pin.images:
            self.clear()
            raise UserError("The public images are more, or larger, than the study says.")
        self._folder.mkdir(parents=True, exist_ok=True)
        offsets = itertools.accumulate(sizes, initial=0)
        for index, (start, end) in enumerate(itertools.pairwise(offsets), first):
            # Not synced, which thousands of files would make slow: after a power cut, `verified` finds the damage.
            (self._folder / ".next").write_bytes(content[start:end])
            (self._folder / ".next").replace(self._folder / str(index))
        return first + len(sizes)

    def verified(self) -> list[Path] | None:
        """Return the files if they are all here and are the ones that the study pins, or else None."""
        held = self.held()
        if len(held) < self._pin.images:
            return None
        hashes = []
        for content in map(read_file, held):
            if is_dicom(content) or is_volume_content(content):  # Their many decoders are for the hospital's own files.
                log.warning(
                    "The server sent DICOM or NIfTI files as public images. Ask the researcher to upgrade dopafed."
                )
                raise Refused(Refusal.MALFORMED)
            hashes.append(hashlib.sha256(content).hexdigest())
        if pool_hash(hashes) != self._pin.sha256:
            log.warning("The public images are not the ones that the study pins. Asking for them again.")
            self.clear()
            return None
        return held

    def clear(self) -> None:
        """Remove the files."""
        shutil.rmtree(self._folder, ignore_errors=True)
