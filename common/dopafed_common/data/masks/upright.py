"""The upright grid on which a volume is segmented, and the way between it and the example's canvas.

The grid has the decoded volume's shape, with the canvas's order of axes. For most scans it is the decoded volume's own.
An oblique scan is resampled onto the patient's axes, over a box that holds all of it. Thick slices are only turned
within their plane, since interpolating across them would blur more than their tilt costs.
"""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from dopafed_common.data.masks.canvas import Canvas
from dopafed_common.data.masks.structures import IGNORED, Flags

if TYPE_CHECKING:
    from dopafed_common.data.decoding.resampling import Affine

_MIN_COSINE = math.cos(math.radians(5))
"""A scan whose axes are all nearer than this to the upright ones is taken as it is."""
_THICK = 2.0
"""Slices are thick if they lie so many times further apart than the voxels in them."""


@dataclass(frozen=True)
class UprightGrid:
    """A grid whose axes are at right angles, and as near to the patient's as its slices allow."""

    shape: tuple[int, ...]
    spacing: NDArray[np.float64]
    """The millimetres between voxels along each axis."""
    from_decoded: "Affine | None" = None
    """The matrix from the decoded volume's indices to this grid's, if the two differ."""

    @classmethod
    def of(cls, canvas: Canvas, shape: tuple[int, ...]) -> Self:
        """Return the grid for a canvas whose volume has been decoded to `shape`, on the canvas's axes."""
        from dopafed_common.data.decoding.volume import Volume  # nibabel is slow to import.

        spacing = np.multiply(canvas.spacing or 1.0, canvas.shape) / shape
        if canvas.geometry is None:
            return cls(shape, spacing)
        order = [canvas.axis, *(axis for axis in range(3) if axis != canvas.axis)]
        stand_in = np.moveaxis(np.broadcast_to(np.float32(0), shape), 0, canvas.axis)
        steps = Volume(stand_in, [], canvas.geometry).affine[np.ix_(order, order)]
        axes = np.eye(3)
        if spacing[0] > _THICK * spacing[1:].min():
            axes = _turned_in_plane(steps)
        steps = axes @ steps
        if (np.diag(steps) >= _MIN_COSINE * np.linalg.norm(steps, axis=0)).all():
            return cls(shape, spacing)
        spacing = np.abs(steps) @ shape / shape
        matrix, middle = steps / spacing[:, None], (np.array(shape) - 1) / 2
        return cls(shape, spacing, np.block([[matrix, (middle - matrix @ middle)[:, None]], [0, 0, 0, 1]]))

    def voxels(self, decoded: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return a decoded volume's channels on this grid. Beyond the scan, its outermost voxels are repeated."""
        if self.from_decoded is None:
            return decoded
        to_decoded = np.linalg.inv(self.from_decoded)
        return np.stack([_transformed(channel, to_decoded, order=1, mode="nearest") for channel in decoded])

    def truth(self, flags: Flags, canvas: Canvas) -> Flags:
        """Return a canvas's masks on this grid. Whatever lies beyond the scan is ignored."""
        flags = flags[np.ix_(*_nearest(canvas, self.shape))]
        if self.from_decoded is None:
            return flags
        return _transformed(flags, np.linalg.inv(self.from_decoded), order=0, mode="grid-constant", cval=IGNORED)

    def as_decoded(self, values: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return values on this grid where the decoded volume's voxels lie."""
        if self.from_decoded is None:
            return values
        return _transformed(values, self.from_decoded, order=1, mode="nearest")


def _turned_in_plane(steps: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return a row for each of three axes: the slices' normal, and those in their plane that are nearest to upright."""
    normal = np.cross(steps[:, 1], steps[:, 2])
    normal /= np.linalg.norm(normal)
    across = np.eye(3)[2] - normal[2] * normal
    across /= np.linalg.norm(across)
    return np.stack([normal, np.cross(across, normal), across])


def _nearest(canvas: Canvas, shape: tuple[int, ...]) -> list[NDArray[np.intp]]:
    """Return for each axis the canvas's voxel at the middle of each decoded one."""
    edges = [canvas.edges, *(np.linspace(0, 1, count + 1) for count in canvas.shape[1:])]
    return [np.searchsorted(own, (np.arange(count) + 0.5) / count) - 1 for own, count in zip(edges, shape, strict=True)]


def _transformed(values: NDArray[Any], matrix: NDArray[np.floating], **options: Any) -> NDArray[Any]:
    from scipy import ndimage

    return np.asarray(ndimage.affine_transform(values, matrix, **options))
