"""Bringing volumes onto one grid by their coordinates in the patient. Nothing is registered."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from dopafed_common.data.decoding.volume import Volume

Affine = NDArray[np.float64]
"""The 4 × 4 matrix from a voxel's indices to its middle, in millimetres."""

_SAME_GRID = 0.01
"""Two grids are one if no corner of theirs is further apart than this share of a voxel."""
_SAMPLES = 32
"""The points along each axis at which an overlap is measured."""


def resampled(
    voxels: NDArray[np.float32], affine: Affine, shape: tuple[int, ...], onto: Affine, order: int = 1
) -> NDArray[np.float32]:
    """Return voxels that lie as `affine` says on a grid of `shape` that lies as `onto` says, with zeros outside them.

    `order` is 1 to interpolate linearly, and 0 to take the nearest voxel. A voxel at the edge fills its whole box.
    """
    matrix = np.linalg.solve(affine, onto)[:3]
    if shape == voxels.shape and (np.abs(matrix - np.eye(3, 4)) @ [*shape, 1]).max() <= _SAME_GRID:
        return voxels
    found: NDArray[np.float32] = ndimage.affine_transform(
        voxels, matrix, output_shape=shape, order=order, mode="nearest"
    )
    first = np.tensordot(matrix[:, 1:3], np.indices(shape[1:]), 1) + matrix[:, 3, None, None]
    for number, values in enumerate(found):
        values *= _are_inside(first + number * matrix[:, 0, None, None], voxels.shape)
    return found


def overlap(one: Volume, other: Volume) -> float:
    """Return the share of the smaller volume's space that the larger also covers."""
    return max(_share_inside(one, other), _share_inside(other, one))


def _share_inside(inner: Volume, outer: Volume) -> float:
    shares = (np.indices((_SAMPLES,) * 3).reshape(3, -1) + 0.5) / _SAMPLES
    indices = shares * np.reshape(inner.voxels.shape, (3, 1)) - 0.5
    matrix = np.linalg.solve(outer.affine, inner.affine)[:3]
    return float(_are_inside(matrix[:, :3] @ indices + matrix[:, 3:], outer.voxels.shape).mean())


def _are_inside(points: NDArray[np.float64], shape: tuple[int, ...]) -> NDArray[np.bool_]:
    inside = np.ones(points.shape[1:], bool)
    for along, length in zip(points, shape, strict=True):
        inside &= (along >= -0.5) & (along <= length - 0.5)
    return inside
