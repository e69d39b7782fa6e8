"""Cutting a decoded volume into instances."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dopafed_common.data.channels import RGB

if TYPE_CHECKING:
    from dopafed_common.data.decoding.volume import Volume

from dopafed_common.data.instances import Instance

PLANES = (("axial", "head"), ("coronal", "front"), ("sagittal", "right"))
"""For each axis of a volume, the name of its slices and the end from which they are counted."""
INSTANCES_OF_A_VOLUME = 3


@dataclass(frozen=True)
class _Slab(Instance):
    """The mean of a range of a volume's slices along one axis."""

    volume: "Volume"
    title: str
    axis: int
    slices: range
    gain: float

    @property
    def is_as_taken(self) -> bool:
        return self.volume.axes[self.axis].is_stacked

    def halves(self) -> Sequence[Instance]:
        middle, size = len(self.slices) // 2, self.pixels.shape[-1]
        if not middle:
            return []
        parts = self.slices[:middle], self.slices[middle:]
        return [_slab(self.volume, self.title, self.axis, part, self.gain, size) for part in parts]


def volume_instances(volume: "Volume", title: str, size: int) -> list[Instance]:
    """Return a volume's mean along each axis. bench/views.py chose these.

    By validation, the mean did better than the maximum, the middle slice and thinner slabs (an AUC of 0.89 against 0.79
    to 0.87 on vessels). One gain brightens all three, since a thin structure is faint in a mean.
    """
    gain = 1 / (max(float(volume.voxels.mean(axis).max()) for axis in range(3)) or 1)
    all_slices = (range(len(axis.edges) - 1) for axis in volume.axes)
    return [_slab(volume, title, axis, slices, gain, size) for axis, slices in enumerate(all_slices)]


def _slab(volume: "Volume", title: str, axis: int, slices: range, gain: float, size: int) -> _Slab:
    own, (plane, end) = volume.axes[axis], PLANES[axis]
    start, stop = own.edges[[slices.start, slices.stop]] * volume.voxels.shape[axis]
    voxels = np.moveaxis(volume.voxels, axis, 0)[math.floor(start + 1e-6) : math.ceil(stop - 1e-6)]
    image = np.minimum(gain * voxels.mean(axis=0), 1)
    pixels = _in_proportion(image, [other.length for other in volume.axes if other is not own], size)
    if len(slices) > 1:
        name = f"{plane} slices {slices.start + 1} to {slices.stop}"
    else:
        name = f"{plane} slice {slices.stop}" + (f" ({own.files[slices.start]})" if own.files else "")
    return _Slab(f"{title}: {name} of {len(own.edges) - 1} from the {end}", pixels, volume, title, axis, slices, gain)


def _in_proportion(image: NDArray[np.float32], lengths: Sequence[float], size: int) -> NDArray[np.float32]:
    """Put an image in the middle of a black square, with a millimetre as long down as across."""
    height, width = (max(1, round(size * round(length / max(lengths), 4))) for length in lengths)
    top, left = (size - height) // 2, (size - width) // 2
    square = np.zeros((len(RGB), size, size), np.float32)
    scaled = Image.fromarray(np.ascontiguousarray(image)).resize((width, height), Image.Resampling.BICUBIC)
    square[:, top : top + height, left : left + width] = np.asarray(scaled).clip(0, 1)
    return square
