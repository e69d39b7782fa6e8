"""The square pictures that a network is shown of an example. bench/views.py chose those of a volume."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dopafed_common.data.images import resized

if TYPE_CHECKING:
    from dopafed_common.data.decoding.volume import Volume

PLANES = (("axial", "head"), ("coronal", "front"), ("sagittal", "right"))
VIEWS_OF_A_VOLUME = 3
MAX_TILES = 16


@dataclass(frozen=True)
class View:
    name: str
    pixels: NDArray[np.float32]
    """3 × size × size, in [0, 1]."""

    @property
    def is_as_taken(self) -> bool:
        """Whether it shows what a viewer would show as an image or as slices."""
        return True

    def halves(self) -> Sequence["View"]:
        """The same view of each half of its slices, if it has several."""
        return ()


@dataclass(frozen=True)
class _Slab(View):
    volume: "Volume"
    title: str
    axis: int
    slices: range
    gain: float

    @property
    def is_as_taken(self) -> bool:
        return self.volume.axes[self.axis].is_stacked

    def halves(self) -> Sequence[View]:
        middle, size = len(self.slices) // 2, self.pixels.shape[-1]
        parts = (self.slices[:middle], self.slices[middle:]) if middle else ()
        return [_slab(self.volume, self.title, self.axis, part, self.gain, size) for part in parts]


def views_of(volume: "Volume", title: str, size: int) -> list[View]:
    """The mean along each axis. One gain brightens all three, since a thin structure is faint in a mean."""
    gain = 1 / (max(float(volume.voxels.mean(axis).max()) for axis in range(3)) or 1)
    return [
        _slab(volume, title, number, range(len(axis.edges) - 1), gain, size) for number, axis in enumerate(volume.axes)
    ]


def _slab(volume: "Volume", title: str, axis: int, slices: range, gain: float, size: int) -> _Slab:
    own, (plane, end) = volume.axes[axis], PLANES[axis]
    start, stop = own.edges[[slices.start, slices.stop]] * volume.voxels.shape[axis]
    voxels = np.moveaxis(volume.voxels, axis, 0)[math.floor(start + 1e-6) : math.ceil(stop - 1e-6)]
    picture = np.minimum(gain * voxels.mean(axis=0), 1)
    pixels = _in_proportion(picture, [other.length for other in volume.axes if other is not own], size)
    if len(slices) > 1:
        name = f"{plane} slices {slices.start + 1} to {slices.stop}"
    else:
        name = f"{plane} slice {slices.stop}" + (f" ({own.files[slices.start]})" if own.files else "")
    return _Slab(f"{title}: {name} of {len(own.edges) - 1} from the {end}", pixels, volume, title, axis, slices, gain)


def _in_proportion(picture: NDArray[np.float32], lengths: Sequence[float], size: int) -> NDArray[np.float32]:
    """In the middle of a black square, with a millimetre as long down as across."""
    height, width = (max(1, round(size * round(length / max(lengths), 4))) for length in lengths)
    top, left, square = (size - height) // 2, (size - width) // 2, np.zeros((3, size, size), np.float32)
    scaled = Image.fromarray(np.ascontiguousarray(picture)).resize((width, height), Image.Resampling.BICUBIC)
    square[:, top : top + height, left : left + width] = np.asarray(scaled).clip(0, 1)
    return square


def spread(count: int, most: int) -> list[int]:
    """At most so many places, evenly among `count`."""
    kept = min(count, most)
    return [(2 * number + 1) * count // (2 * kept) for number in range(kept)]


def mosaic(views: Sequence[NDArray[np.float32]], size: int | None = None) -> NDArray[np.float32]:
    """One square picture of several, row by row. They are repeated to fill it, so a blank never stands for a count."""
    kept, size = [views[place] for place in spread(len(views), MAX_TILES)], size or views[0].shape[-1]
    across = math.ceil(math.sqrt(len(kept)))
    if across == 1 and size == kept[0].shape[-1]:
        return kept[0]
    rows = [[kept[(row * across + column) % len(kept)] for column in range(across)] for row in range(across)]
    return resized(np.block(rows).transpose(1, 2, 0), size)
