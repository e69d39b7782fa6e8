"""Cutting a decoded volume into instances: its three means, and its regions.

The means show what changes a good part of a volume. A small lesion is lost in them, so a study with soft-max pooling
also takes the blobs that `regions` finds, each as the gauge of `region_measures`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dopafed_common.data.channels import as_colours
from dopafed_common.data.instances import Instance
from dopafed_common.data.region_measures import empty_cells, gauge, measured
from dopafed_common.data.regions import Region, find_regions

if TYPE_CHECKING:
    from dopafed_common.data.decoding.volume import Volume

PLANES = (("axial", "head"), ("coronal", "front"), ("sagittal", "right"))
"""For each axis of a volume, the name of its slices and the end from which they are counted."""
INSTANCES_OF_A_VOLUME = 3
"""That is without its regions."""

_LETTERS = "SI", "AP", "RL"
"""For each of the patient's axes, what a viewer calls its negative and its positive side."""
_RING = np.array([1.0, 0.88, 0.0], np.float32)


@dataclass(frozen=True)
class _Slab(Instance):
    """The mean of a range of a volume's slices along one axis."""

    volume: "Volume"
    title: str
    axis: int
    slices: range
    gains: Sequence[float]

    @property
    def is_as_taken(self) -> bool:
        return self.volume.axes[self.axis].is_stacked

    def halves(self) -> Sequence[Instance]:
        middle, size = len(self.slices) // 2, self.pixels.shape[-1]
        if not middle:
            return []
        parts = self.slices[:middle], self.slices[middle:]
        return [_slab(self.volume, self.title, self.axis, part, self.gains, size) for part in parts]


@dataclass(frozen=True)
class _Gauge(Instance):
    """A region's measures, which no viewer shows."""

    @property
    def is_as_taken(self) -> bool:
        return False


@dataclass(frozen=True)
class _Located(_Gauge):
    """The gauge of a region that was found."""

    volume: "Volume"
    region: Region
    width: float

    def located(self, size: int) -> NDArray[np.float32]:
        """Return the slice through the region, with a ring around it."""
        axis, number = _slice_through(self.volume, self.region)
        gains = [1.0] * len(self.volume.channels)
        image = _slab(self.volume, "", axis, range(number, number + 1), gains, size).pixels
        lengths = np.delete([one.length for one in self.volume.axes], axis)
        scale = size / lengths.max()
        row, column = (np.delete(self.region.centre, axis) - lengths / 2) * scale + (size - 1) / 2
        distances = np.hypot(np.arange(size)[:, None] - row, np.arange(size) - column)
        radius = 0.75 * self.width * scale + size / 40
        cover = (1.25 - abs(distances - radius)).clip(0, 1).astype(np.float32)
        return np.asarray(image + cover * (_RING[:, None, None] - image))


def volume_instances(volume: "Volume", title: str, size: int) -> list[Instance]:
    """Return a volume's mean along each axis. bench/views.py chose these.

    By validation, the mean did better than the maximum, the middle slice and thinner slabs (an AUC of 0.89 against 0.79
    to 0.87 on vessels). One gain for each channel brightens all three, since a thin structure is faint in a mean.
    """
    gains = [1 / (max(float(voxels.mean(axis).max()) for axis in range(3)) or 1) for voxels in volume.channels]
    all_slices = (range(len(axis.edges) - 1) for axis in volume.axes)
    return [_slab(volume, title, axis, slices, gains, size) for axis, slices in enumerate(all_slices)]


def region_instances(volume: "Volume", title: str, size: int, count: int) -> list[Instance]:
    """Return exactly `count` gauges, each named by its place. The last are empty if a volume has too few blobs."""
    lengths, instances = [axis.length for axis in volume.axes], list[Instance]()
    for region in find_regions(volume.channels, lengths, count):
        cells, width = measured(region, volume.channels, lengths)
        name = f"{title}: {_in_words(volume, region, width)}"
        instances.append(_Located(name, gauge(cells, size), volume, region, width))
    return instances + [_Gauge(f"{title}: no further region", gauge(empty_cells(), size))] * (count - len(instances))


def _in_words(volume: "Volume", region: Region, width: float) -> str:
    """Say what a region is, on which slice it lies, and where by the scanner's coordinates."""
    indices = region.centre / [axis.length for axis in volume.axes] * volume.voxels.shape - 0.5
    position = (volume.affine @ [*indices, 1])[:3]
    coordinates = [f"{letters[int(mm > 0)]} {abs(mm):.0f}" for letters, mm in zip(_LETTERS, position, strict=True)]
    axis, number = _slice_through(volume, region)
    shade = "bright" if region.strength > 0 else "dark"
    size = f"{width:.0f}" if width >= 2 else f"{width:.1g}"
    slice_name = _slices_in_words(volume, axis, range(number, number + 1))
    return f"{shade} region of about {size} mm on {slice_name}, at {', '.join(reversed(coordinates))} mm"


def _slice_through(volume: "Volume", region: Region) -> tuple[int, int]:
    """Return the axis along which the file stores its slices, and the index of the one at a region's centre."""
    axis = [one.is_stacked for one in volume.axes].index(True)
    own = volume.axes[axis]
    return axis, int(np.searchsorted(own.edges[1:-1], region.centre[axis] / own.length))


def _slices_in_words(volume: "Volume", axis: int, slices: range) -> str:
    own, (plane, end) = volume.axes[axis], PLANES[axis]
    if len(slices) > 1:
        name = f"{plane} slices {slices.start + 1} to {slices.stop}"
    else:
        name = f"{plane} slice {slices.stop}" + (f" ({own.files[slices.start]})" if own.files else "")
    return f"{name} of {len(own.edges) - 1} from the {end}"


def _slab(volume: "Volume", title: str, axis: int, slices: range, gains: Sequence[float], size: int) -> _Slab:
    own = volume.axes[axis]
    start, stop = own.edges[[slices.start, slices.stop]] * volume.voxels.shape[axis]
    part = slice(math.floor(start + 1e-6), math.ceil(stop - 1e-6))
    lengths = [other.length for other in volume.axes if other is not own]
    planes = [
        _in_proportion(np.minimum(gain * np.moveaxis(voxels, axis, 0)[part].mean(axis=0), 1), lengths, size)
        for voxels, gain in zip(volume.channels, gains, strict=True)
    ]
    pixels = np.ascontiguousarray(as_colours(np.stack(planes)).clip(0, 1))
    return _Slab(f"{title}: {_slices_in_words(volume, axis, slices)}", pixels, volume, title, axis, slices, gains)


def _in_proportion(image: NDArray[np.float32], lengths: Sequence[float], size: int) -> NDArray[np.float32]:
    """Put an image in the middle of a black square, with a millimetre as long down as across."""
    height, width = (max(1, round(size * round(length / max(lengths), 4))) for length in lengths)
    top, left = (size - height) // 2, (size - width) // 2
    square = np.zeros((size, size), np.float32)
    scaled = Image.fromarray(np.ascontiguousarray(image)).resize((width, height), Image.Resampling.BICUBIC)
    square[top : top + height, left : left + width] = np.asarray(scaled).clip(0, 1)
    return square
