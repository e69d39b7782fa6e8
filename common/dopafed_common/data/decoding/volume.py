"""A volume in one orientation and on one intensity scale, whatever format it came in.

Slices are reduced as they are decoded, so a large scan is never in memory whole. The reduction takes the mean over each
new voxel's box, which gives the same result in whichever order and direction a file stores its axes.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from nibabel.orientations import apply_orientation, io_orientation
from numpy.typing import NDArray
from scipy import sparse

from dopafed_common.data.decoding.pixels import CtWindow
from dopafed_common.data.limits import MAX_KEPT_SIDE, NotReadable

_TAIL = 0.5
"""So many per cent of the voxels at each end lie outside a robust range."""
_MAX_RANKED = 2**21
_LARGEST = 1e30
AIR = -1000
"""The value of air in Hounsfield units."""
_MIN_CT, _PADDING_GAP = -1024, 100
"""A volume's lowest value is padding if it is below the first, and at least the second below all other values."""
# From DICOM's patient axes (to the left, the back and the head) to ours (to the feet, the back and the left).
_TO_OURS = np.array([[0, 0, -1], [0, 1, 0], [1, 0, 0]])


@dataclass(frozen=True)
class Geometry:
    """How a stack of slices lies in the patient."""

    shape: tuple[int, int, int]
    """Slices, rows and columns."""
    steps: NDArray[np.float64]
    """A column for each of those axes: the step from a voxel to the next, along DICOM's patient axes."""
    origins: NDArray[np.float64]
    """A row for each slice: the middle of its first voxel."""
    edges: NDArray[np.float64] | None = None
    """Where the slices begin and end, in steps, if they are not evenly spaced."""
    files: Sequence[str] = ()
    """Each slice's file, if it has one of its own."""
    labels: Sequence[str] = ()
    """What a DICOM viewer calls each slice, such as "Instance 17" or "Frame 3"."""

    @property
    def turns(self) -> Any:
        """The orientation array with which nibabel brings the stored axes to those of a `Volume`."""
        return io_orientation(np.block([[_TO_OURS @ self.steps, np.zeros((3, 1))], [0, 0, 0, 1]]))

    @property
    def all_edges(self) -> list[NDArray[np.float64]]:
        """Where the voxels begin and end along each stored axis, in steps."""
        even = [np.arange(count + 1.0) for count in self.shape]
        return even if self.edges is None else [self.edges, *even[1:]]

    @property
    def axes(self) -> list["Axis"]:
        """The axes in the order of a `Volume`'s. This raises NotReadable if the steps span no space."""
        spacings = np.linalg.norm(self.steps, axis=0)
        if not np.isfinite(spacings).all() or spacings.min() <= 0 or abs(np.linalg.det(self.steps / spacings)) < 0.1:
            raise NotReadable("does not give a usable size and direction for its voxels. Export it again.")
        turns, edges, axes = self.turns, self.all_edges, []
        # A tilted gantry shears the voxels, so its slices are closer together than the table's steps.
        spacings[np.argmin(turns[:, 0])] *= abs(np.linalg.det(self.steps / spacings))
        for stored in np.argsort(turns[:, 0]):
            own, direction = edges[stored] / edges[stored][-1], int(turns[stored, 1])
            files = self.files[::direction] if stored == 0 else ()
            length = float(spacings[stored] * edges[stored][-1])
            axes.append(Axis(length, own if direction > 0 else 1 - own[::-1], files, bool(stored == 0)))
        return axes

    @property
    def corners(self) -> NDArray[np.float64]:
        """Where the eight corner voxels lie, on our axes."""
        down, across = (np.outer([0, self.shape[axis] - 1], self.steps[:, axis]) for axis in (1, 2))
        return apply_orientation(self.origins[[0, -1], None, None] + down[:, None] + across, self.turns)


@dataclass(frozen=True)
class Axis:
    """One axis of a volume, with its length in millimetres."""

    length: float
    edges: NDArray[np.float64]
    """Where the file's own slices begin and end, from 0 to 1."""
    files: Sequence[str]
    is_stacked: bool
    """Whether the file stores its slices along it."""


@dataclass(frozen=True)
class Volume:
    """A decoded scan, with at most `MAX_KEPT_SIDE` voxels along each axis."""

    voxels: NDArray[np.float32]
    """In [0, 1]. The axes run from head to feet, from front to back, and from the patient's right to their left."""
    axes: list[Axis]
    geometry: Geometry
    others: Sequence[NDArray[np.float32]] = ()
    """The study's further channels, on the grid of `voxels`. A channel that the example lacks is all zeros."""

    @property
    def channels(self) -> list[NDArray[np.float32]]:
        """The voxels of each of the study's channels, in their order."""
        return [self.voxels, *self.others]

    @property
    def affine(self) -> NDArray[np.float64]:
        """The 4 × 4 matrix from a voxel's indices to its middle, in millimetres along the patient's axes.

        Those axes point to the feet, the back and the left, so the matrix is diagonal unless the scan is oblique.
        """
        stored = self.geometry
        lengths = np.array([edges[-1] for edges in stored.all_edges])
        first_slice = np.diff(stored.all_edges[0][:2])[0]
        corner = stored.origins[0] - stored.steps @ [first_slice, 1, 1] / 2
        sides = np.zeros((3, 3))
        for side, (axis, direction) in zip((stored.steps * lengths).T, stored.turns, strict=True):
            sides[:, int(axis)] = direction * side
            corner = corner + side * (direction < 0)
        steps = sides / self.voxels.shape
        return np.block([[_TO_OURS @ steps, _TO_OURS @ (corner + steps.sum(axis=1) / 2)[:, None]], [0, 0, 0, 1]])


def assembled(
    slices: Callable[[], Iterable[NDArray[Any]]], geometry: Geometry, window: CtWindow | None, *, fills_padding: bool
) -> Volume:
    """Put a volume together. A window takes slices in Hounsfield units. Without one, its robust range is used.

    Converters keep the padding around a round CT scan, and drop the field that declares it. It shows only once all the
    slices have been seen, and `slices` is then called again to read it as air. Padding that resampling has blurred into
    the scan is not recognised.
    """
    axes = geometry.axes
    voxels, (lowest, next_lowest) = _reduced(slices(), geometry, window)
    if fills_padding and lowest < _MIN_CT and _PADDING_GAP <= next_lowest - lowest < np.inf:
        del voxels
        outside = AIR if next_lowest < 0 else next_lowest  # Without negative values, it is not in Hounsfield units.
        filled = (np.where(np.asarray(values, np.float32) == lowest, outside, values) for values in slices())
        voxels, _ = _reduced(filled, geometry, window)
    voxels = np.ascontiguousarray(apply_orientation(voxels, geometry.turns))
    return Volume(voxels.clip(0, 1, out=voxels) if window else _in_robust_range(voxels), axes, geometry)


def _reduced(
    slices: Iterable[NDArray[Any]], geometry: Geometry, window: CtWindow | None
) -> tuple[NDArray[np.float32], list[float]]:
    """Return the reduced voxels on the stored axes, and the two lowest values that the slices had."""
    through, down, across = map(_reduction, geometry.all_edges)
    voxels = np.zeros((through.shape[0], down.shape[0], across.shape[0]), np.float32)
    lowest = {np.inf}
    for number, values in enumerate(slices):
        values = np.asarray(values, np.float32)
        if not np.abs(values).max() <= _LARGEST:
            raise NotReadable("has voxels that are not finite, or are too large to be measurements.")
        own = values.min()
        lowest |= {float(own), float(values.min(where=values > own, initial=np.inf))}
        if window:
            values = ((values - (window.centre - 0.5)) / (window.width - 1) + 0.5).clip(0, 1)
        reduced, column = (across @ (down @ values).T).T, slice(*through.indptr[number : number + 2])
        voxels[through.indices[column]] += through.data[column, None, None] * reduced
    return voxels, sorted(lowest)[:2]


def _reduction(edges: NDArray[np.float64]) -> Any:
    """Return a sparse matrix with the share that each old voxel has in each of the even new ones."""
    new = np.linspace(0, edges[-1], min(round(edges[-1]), MAX_KEPT_SIDE) + 1)
    overlaps = np.minimum(new[1:, None], edges[1:]) - np.maximum(new[:-1, None], edges[:-1])
    return sparse.csc_array((overlaps.clip(0) / new[1]).astype(np.float32))


def _in_robust_range(voxels: NDArray[np.float32]) -> NDArray[np.float32]:
    """Scale voxels to [0, 1] in place, without the tails.

    White is found among the voxels that are not black, since a thin structure may be all that there is.
    """
    ranked = voxels.ravel()[:: voxels.size // _MAX_RANKED | 1]
    low = float(np.percentile(ranked, _TAIL))
    brighter = ranked[ranked > low + 1e-4 * (ranked.max() - low)]
    if brighter.size:
        high = np.percentile(brighter, 100 - _TAIL)
    else:
        low, high = voxels.min(), voxels.max()
    voxels -= low
    voxels /= high - low or 1
    return voxels.clip(0, 1, out=voxels)
