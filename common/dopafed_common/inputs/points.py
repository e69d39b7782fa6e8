"""Choosing the pixels or voxels on which an example of segmentation trains.

The sample's weighted sum stands for all the pixels that the masks have decided. Each structure is drawn apart, however
small it is, and so is the background. The choice follows from the example's own masks and a fixed seed.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from dopafed_common.data.instances import spread
from dopafed_common.data.limits import ImageError
from dopafed_common.data.masks.structures import IGNORED, Flags, decided

MAX_SLICES = 64
"""Only so many of a volume's slices are embedded for training: as many with each structure as with none."""

Indices = tuple[NDArray[np.intp], ...]
"""The slice, the row and the column of each of some points."""


def drawn(truth: Flags, count: int, is_near: NDArray[np.bool_] | None = None) -> tuple[Indices, NDArray[np.float64]]:
    """Return `count` points in the order of their indices, and weights that add up to 1.

    The structures share one part of the points equally, and the background has another. If `is_near` marks the
    structures' surroundings, where most errors are made, those have a third part.
    """
    slices, slice_weights = _slices(truth)
    flat, area = truth[slices].ravel(), truth[0].size
    structures = [np.flatnonzero(flat >> bit == 1) for bit in range(int(decided(flat).max()).bit_length())]
    structures = [inside[flat[inside] != IGNORED] for inside in structures]
    background = np.flatnonzero(flat == 0)
    if is_near is None:
        parts = [structures, [background]]
    else:
        is_close = is_near[slices].ravel()[background]
        parts = [structures, [background[is_close]], [background[~is_close]]]
    points, weights = _from_strata(parts, count)
    order = np.argsort(points, kind="stable")
    points, weights = points[order], weights[order] * slice_weights[points[order] // area]
    places, rows, columns = np.unravel_index(points, (len(slices), *truth.shape[1:]))
    return (slices[places], rows, columns), weights / weights.sum()


def _slices(truth: Flags) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """Return some slices in order, and for how many each stands. A slice is of the kind of its last structure."""
    kinds = np.array([int(decided(one).max()).bit_length() for one in truth])
    is_of_use = np.array([(one != IGNORED).any() for one in truth])
    if not is_of_use.any():
        raise ImageError("A mask leaves too few pixels that are not ignored.")
    weights = np.zeros(len(kinds))
    sides = sorted((np.flatnonzero(is_of_use & (kinds == kind)) for kind in np.unique(kinds[is_of_use])), key=len)
    for done, side in enumerate(sides):
        kept = min(len(side), (MAX_SLICES - int(np.count_nonzero(weights))) // (len(sides) - done))
        weights[side[spread(len(side), kept)]] = len(side) / kept
    return np.flatnonzero(weights), weights[weights > 0]


def _from_strata(
    parts: Sequence[Sequence[NDArray[np.intp]]], count: int
) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """Draw evenly from each stratum, and say for how many each point stands. The last stratum takes any left over."""
    strata, counts, random = [], [], np.random.default_rng(0)
    for part in parts:
        filled = [stratum for stratum in part if len(stratum)]
        strata += filled
        counts += [count // len(parts) // len(filled) for _ in filled]
    counts[-1] += count - sum(counts)
    points, shares = [], []
    for stratum, size in zip(strata, counts, strict=True):
        points.append(stratum[((np.arange(size) + random.random(size)) * len(stratum) / size).astype(np.intp)])
        shares.append(len(stratum) / size)
    return np.concatenate(points), np.repeat(shares, counts)


def as_columns(flags: Flags, structures: int) -> NDArray[np.intp]:
    """Return for each of some flags whether it is in each structure, as points × structures."""
    return flags[:, None] >> np.arange(structures) & 1


def between(grid: NDArray[np.float32], down: NDArray[np.floating], across: NDArray[np.floating]) -> NDArray[np.float32]:
    """Return the tokens at positions from 0 to 1, as a bilinear enlargement of their square grid has them."""
    last = len(grid) - 1
    rows, columns = ((place * len(grid) - 0.5).clip(0, last) for place in (down, across))
    top, left = rows.astype(np.intp), columns.astype(np.intp)
    bottom, right = (top + 1).clip(0, last), (left + 1).clip(0, last)
    below, beyond = (rows - top)[:, None], (columns - left)[:, None]
    upper, lower = ((1 - beyond) * grid[row, left] + beyond * grid[row, right] for row in (top, bottom))
    return np.asarray((1 - below) * upper + below * lower, np.float32)
