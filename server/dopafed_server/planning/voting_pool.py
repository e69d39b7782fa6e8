"""The public images that teachers vote on, and how they are cut into messages."""

import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from dopafed_common.data.archive import is_in_archive
from dopafed_common.data.decoding.picture import CtWindow, is_dicom
from dopafed_common.data.files import read_file
from dopafed_common.data.images import as_png, decode
from dopafed_common.data.parallel import in_parallel
from dopafed_common.errors import RunError, UserError
from dopafed_common.stages.design import PoolPin, pool_hash
from dopafed_common.stages.settings import LEAST_POOL

_PART = 8 * 2**20


@dataclass(frozen=True)
class VotingPool:
    """Distinct files in the order of their hashes. So a cut at the end is a fair sample, and names play no part."""

    places: list[int]
    """Among all public images."""
    originals: list[str]
    """The hashes of the researcher's files."""
    paths: list[Path]
    """Of what is sent."""
    hashes: list[str]
    pin: PoolPin
    copies: TemporaryDirectory[str] | None
    """DICOM goes as PNG, so its header stays here, and hospitals run no DICOM decoder on a file from outside."""

    @classmethod
    def chosen(
        cls, paths: Sequence[Path], hashes: Sequence[str], most: int, ct_window: CtWindow | None
    ) -> "VotingPool":
        by_hash = dict(sorted({content: place for place, content in enumerate(hashes)}.items())[:most])
        if len(by_hash) < LEAST_POOL:
            raise UserError(
                f"Distillation needs at least {LEAST_POOL} different public images, and there are {len(by_hash)}. "
                "A hundred or more work better."
            )
        places = list(by_hash.values())
        sent, copies = {place: (paths[place], hashes[place]) for place in places}, None
        for place, copy in in_parallel(_conversions(paths, sorted(places), ct_window)):
            copies = copies or TemporaryDirectory(prefix="dopafed-public-")
            sent[place] = Path(copies.name, f"{place}.png"), hashlib.sha256(copy).hexdigest()
            sent[place][0].write_bytes(copy)
        kept, sent_hashes = [sent[place][0] for place in places], [sent[place][1] for place in places]
        pin = PoolPin(images=len(kept), size=sum(path.stat().st_size for path in kept), sha256=pool_hash(sent_hashes))
        return cls(places, list(by_hash), kept, sent_hashes, pin, copies)

    def part(self, first: int) -> list[bytes]:
        """The next files from the place `first`, until they fill a message."""
        contents, size = [], 0
        for path, expected in itertools.islice(zip(self.paths, self.hashes, strict=True), first, None):
            contents.append(path.read_bytes())
            if hashlib.sha256(contents[-1]).hexdigest() != expected:
                raise RunError(f"{path} has changed since the study began. Restore it, and run the command again.")
            if (size := size + len(contents[-1])) >= _PART:
                break
        return contents


def _conversions(
    paths: Sequence[Path], places: Sequence[int], ct_window: CtWindow | None
) -> Iterator[tuple[int, Callable[[], tuple[int, bytes]]]]:
    def converted(place: int, content: bytes) -> tuple[int, bytes]:
        return place, as_png(decode(content, str(paths[place]), ct_window).pixels)

    for place in places:
        if is_dicom(content := read_file(paths[place])) or is_in_archive(paths[place]):
            yield len(content), partial(converted, place, content)
