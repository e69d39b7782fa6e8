"""Laying a mask's slices on its image's voxels by their positions. They may be cropped, flipped or turned."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dopafed_common.data.decoding.volume import Geometry
from dopafed_common.data.masks.structures import Flags

TOLERANCE = 0.5
"""A mask's voxel may lie this share of the finest spacing from the image's."""


class Plane(NamedTuple):
    """One slice of a mask, in millimetres along DICOM's patient axes."""

    origin: NDArray[np.float64]
    steps: NDArray[np.float64]
    """A column for the step from row to row, and one for that from column to column."""


def on_grid(plane: Plane, shape: tuple[int, ...], geometry: Geometry) -> NDArray[np.intp] | None:
    """Return the matrix from (1, row, column) to an image's slice, row and column, or None if the grids differ."""
    corners = np.array([[1, 0, 0], [1, 1, 0], [1, 0, 1], [1, shape[0] - 1, 0], [1, 0, shape[1] - 1]]).T
    points = (np.column_stack([plane.origin, plane.steps]) @ corners).T
    in_plane = geometry.steps[:, 1:]
    normal = np.cross(*in_plane.T)
    slices = np.abs((points @ normal)[:, None] - geometry.origins @ normal).argmin(axis=1)
    pixels = np.rint((points - geometry.origins[slices]) @ np.linalg.pinv(in_plane).T)
    nearest = geometry.origins[slices] + pixels @ in_plane.T
    indices = np.column_stack([slices, pixels]).astype(np.intp).T
    matrix = np.column_stack([indices[:, 0], indices[:, 1:3] - indices[:, :1]])
    is_unit = np.array_equal(matrix[:, 1:].T @ matrix[:, 1:], np.eye(2))
    is_near = np.abs(nearest - points).max() <= TOLERANCE * np.linalg.norm(geometry.steps, axis=0).min()
    return matrix if is_unit and is_near and np.array_equal(matrix @ corners, indices) else None


def lay(marks: Flags, matrix: NDArray[np.intp], flags: Flags) -> bool:
    """Add a slice's marks to an image's flags, and return whether they all lie inside it."""
    rows, columns = np.nonzero(marks)
    indices = matrix[:, :1] + matrix[:, 1:] @ np.stack([rows, columns])
    if (indices < 0).any() or (flags.shape <= indices.T).any():
        return False
    flags[tuple(indices)] |= marks[rows, columns]
    return True
