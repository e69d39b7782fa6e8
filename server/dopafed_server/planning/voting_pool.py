"""The public images that teachers vote on, and how they are cut into messages."""

import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from numpy.typing import NDArray

from dopafed_common.data.archive import is_in_archive
from dopafed_common.data.decoding.picture import is_dicom
from dopafed_common.data.files import read_file
from dopafed_common.data.images import as_png, decode
from dopafed_common.data.parallel import in_parallel
from dopafed_common.data.pieces import Files, as_strip
from dopafed_common.data.sources import Source, place_of
from dopafed_common.errors import RunError, UserError
from dopafed_common.models.plan import ModelPlan
from dopafed_common.stages.design import PoolPin, pool_hash
from dopafed_common.stages.settings import MIN_POOL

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
    """DICOM goes as PNG, and so do an exam's views. Headers stay here, and hospitals run no other decoder on them."""

    @classmethod
    def chosen(cls, paths: Sequence[Source], hashes: Sequence[str], most: int, model: ModelPlan) -> "VotingPool":
        by_hash = dict(sorted({content: place for place, content in enumerate(hashes)}.items())[:most])
        if len(by_hash) < MIN_POOL:
            raise UserError(
                f"Distillation needs at least {MIN_POOL} different public images, and there are {len(by_hash)}. "
                "A hundred or more work better."
            )
        places = list(by_hash.values())
        sent, copies = {place: (place_of(paths[place]), hashes[place]) for place in places}, None
        for place, copy in in_parallel(_conversions(paths, sorted(places), model)):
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
            size = size + len(contents[-1])
            if size >= _PART:
                break
        return contents


def _conversions(
    sources: Sequence[Source], places: Sequence[int], model: ModelPlan
) -> Iterator[tuple[int, Callable[[], tuple[int, bytes]]]]:
    def converted(place: int, content: bytes) -> tuple[int, bytes]:
        return place, as_png(decode(content, str(sources[place]), model.ct_window).pixels)

    def packed(place: int, views: list[NDArray[np.float32]]) -> tuple[int, bytes]:
        return place, as_strip(views)

    for place in places:
        if model.example.has_several_views:
            views = [view.pixels for view in model.example.views(Files(sources[place]), model.ct_window, model.size)]
            yield sum(view.nbytes for view in views), partial(packed, place, views)
        elif is_dicom(content := read_file(path := place_of(sources[place]))) or is_in_archive(path):
            yield len(content), partial(converted, place, content)
