"""Finding the places in a volume where a lesion may be, without any training.

A lesion is taken to be a blob: a place that is brighter or darker than its surroundings in every direction. The
curvature of the smoothed voxels tells it from a vessel or a wall, which is flat along one direction at least. So a
blob's strength is the least eigenvalue of the Hessian. Each level of a pyramid has cubic voxels in millimetres, and
finds the blobs of one size.

No one order of the blobs suits every lesion, so three take turns, among the bright and among the dark:

- The strongest are a nodule in a lung, or a calcification.
- The largest, by strength times size, are a tumour or an aneurysm.
- The clearest, by strength over the unevenness around them, are faint lesions in a liver, a muscle or a brain.

The first level has at most `MAX_VOXELS`, which bounds the time and the memory whatever the scan. bench/regions.py
measures how often a lesion is among the first regions.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Voxels = NDArray[np.float32]

MAX_VOXELS = 2**22
_MAX_SIDE, _MIN_SIDE = 256, 5
_LARGE_MM = 50
"""The first level whose blobs are larger is the last. Beyond it, the blobs are organs."""
_GROWTH = math.sqrt(2)
"""The ratio of one level's voxels to those of the level before."""
_SMOOTHING, _DIAMETER = 0.8, 3.3
"""In a level's voxels, the standard deviation of its Gaussian, and the diameter of the ball that answers most to it."""
_FAINTEST = 1e-3
LEAST_UNEVENNESS = 0.003
_MAX_PEAKS = 2**15
"""Of one level, so many of the highest peaks are looked at."""
_AXES = np.eye(3, dtype=int)
_DIRECTIONS = np.array([one for one in itertools.product((-1, 0, 1), repeat=3) if any(one)])
_SHELL = np.rint(3 * _DIRECTIONS / np.linalg.norm(_DIRECTIONS, axis=1, keepdims=True)).astype(int)
_MARGIN = 3
_BRIGHT, _DARK = 1, -1
_TURNS = (
    ("strongest", _BRIGHT),
    ("largest", _BRIGHT),
    ("clearest", _BRIGHT),
    ("strongest", _DARK),
    ("strongest", _BRIGHT),
    ("clearest", _DARK),
    ("strongest", _BRIGHT),
    ("largest", _DARK),
    ("strongest", _BRIGHT),
    ("clearest", _BRIGHT),
    ("strongest", _BRIGHT),
    ("clearest", _DARK),
)
"""Bright and dark blobs do not compete, or the gas in a bowel would crowd out every nodule."""


class Region(NamedTuple):
    """A blob in one channel. Lengths are in millimetres."""

    channel: int
    centre: NDArray[np.float64]
    """Its distance from the volume's first corner along each axis."""
    diameter: float
    """The size of the blobs at its level of the pyramid."""
    strength: float
    """It is negative for a dark blob."""
    unevenness: float
    """The standard deviation of the voxels around it."""
    roundness: float
    """The least curvature over the greatest, which is 1 for a ball."""


def find_regions(channels: Sequence[Voxels], lengths: Sequence[float], count: int) -> list[Region]:
    """Return up to `count` blobs of any channel. Asking for more changes none of the earlier ones.

    `lengths` are those of the volume's sides, in millimetres.
    """
    sides, found, owners = np.array(lengths), [np.zeros((0, 7))], []
    for channel, voxels in enumerate(channels):
        for level, step in _pyramid(voxels, sides):
            found.append(_blobs(level, sides, step))
            owners += [channel] * len(found[-1])
    blobs = np.concatenate(found)
    centres, (diameters, signed, unevenness, _) = blobs[:, :3], blobs[:, 3:].T
    strengths = abs(signed)
    orders = {
        "strongest": strengths,
        "largest": strengths * diameters,
        "clearest": strengths * np.sqrt(diameters) / (unevenness + LEAST_UNEVENNESS),
    }
    regions: list[Region] = []
    is_free = np.ones(len(blobs), bool)
    for order, sign in itertools.cycle(_TURNS):
        if len(regions) == count or not is_free.any():
            break
        is_like = np.sign(signed) == sign
        if not (is_free & is_like).any():
            continue
        best = np.where(is_free & is_like, orders[order], -1).argmax()
        regions.append(Region(owners[best], centres[best].copy(), *blobs[best, 3:].tolist()))
        # The same blob shows at the neighbouring sizes. A much smaller one inside it is a region of its own.
        smaller, larger = np.minimum(diameters, diameters[best]), np.maximum(diameters, diameters[best])
        is_near = np.linalg.norm(centres - centres[best], axis=1) <= 0.6 * larger
        is_free &= ~(is_like & is_near & (larger <= 3 * smaller))
    return regions


def _pyramid(voxels: Voxels, sides: NDArray[np.float64]) -> Iterator[tuple[Voxels, float]]:
    """Yield ever coarser copies of a volume, each with the side of its voxels."""
    spacing = sides / voxels.shape
    step = max(spacing.min(), (sides.prod() / MAX_VOXELS) ** (1 / 3), sides.max() / _MAX_SIDE)
    blur = spacing / math.sqrt(12)  # That of a voxel's own box.
    while sides.max() / step >= _MIN_SIDE:
        further = np.sqrt(np.maximum((_SMOOTHING * step) ** 2 - blur**2, 0))
        for side, more in zip(sides, further, strict=True):
            voxels = _resampled(voxels, max(1, round(side / step)), more / side * len(voxels))
        yield voxels, float(step)
        if _DIAMETER * step > _LARGE_MM:
            return
        blur, step = np.hypot(blur, further), step * _GROWTH


def _resampled(voxels: Voxels, count: int, std: float) -> Voxels:
    """Smooth the first axis by a Gaussian, give it `count` voxels, and make it the last axis."""
    from scipy import sparse

    middles = (np.arange(count) + 0.5) * len(voxels) / count - 0.5
    distances = (middles[:, None] - np.arange(len(voxels))) / max(std, 0.45)  # A narrower one would leave steps.
    weights = np.exp(-(distances**2) / 2) * (abs(distances) < 3)
    matrix = sparse.csr_array((weights / weights.sum(axis=1, keepdims=True)).astype(np.float32))
    return np.ascontiguousarray((matrix @ voxels.reshape(len(voxels), -1)).T).reshape(*voxels.shape[1:], count)


def _blobs(level: Voxels, sides: NDArray[np.float64], step: float) -> NDArray[np.float64]:
    """Return a row for each of one level's blobs, with the fields of a `Region`."""
    padded = np.pad(level, _MARGIN, mode="edge")
    peaks = _peaks(padded[(slice(_MARGIN - 1, 1 - _MARGIN),) * 3])
    strides = np.array(padded.strides) // padded.itemsize
    places = (peaks + _MARGIN) @ strides

    def at(offset: NDArray[np.int_]) -> Voxels:
        return padded.ravel()[places + offset @ strides]

    hessians = np.empty((len(peaks), 3, 3))
    for (row, one), (column, other) in itertools.combinations_with_replacement(enumerate(_AXES), 2):
        if row == column:
            second = at(one) + at(-one) - 2 * at(0 * one)
        else:
            second = (at(one + other) + at(-one - other) - at(one - other) - at(other - one)) / 4
        hessians[:, row, column] = hessians[:, column, row] = second
    signs = -np.sign(np.trace(hessians, axis1=1, axis2=2))
    least, _, most = np.linalg.eigvalsh(-signs[:, None, None] * hessians).T
    unevenness = np.std([at(offset) for offset in _SHELL], axis=0)
    centres = (peaks + 0.5) / level.shape * sides
    blobs = np.column_stack([centres, np.full(len(peaks), _DIAMETER * step), signs * least, unevenness, least / most])
    return blobs[least > _FAINTEST]


def _peaks(padded: Voxels) -> NDArray[np.intp]:
    """Return the indices at which the Laplacian is furthest from 0 among its neighbours. The margin is one voxel."""
    inner = (slice(1, -1),) * 3
    heights = 6 * padded[inner]
    for axis, part in itertools.product(range(3), (slice(2, None), slice(-2))):
        heights -= padded[*inner[:axis], part, *inner[axis + 1 :]]
    np.abs(heights, out=heights)
    highest = np.pad(heights, 1)
    for axis in range(3):
        along = np.moveaxis(highest, axis, 0)
        highest = np.moveaxis(np.maximum(np.maximum(along[2:], along[:-2]), along[1:-1]), 0, axis)
    for axis in np.flatnonzero(np.array(heights.shape) > _MIN_SIDE):  # At a border, every slope looks curved.
        np.moveaxis(heights, axis, 0)[[0, -1]] = 0
    peaks = np.flatnonzero((heights == highest) & (heights > 3 * _FAINTEST))
    peaks = peaks[np.argsort(-heights.ravel()[peaks], kind="stable")[:_MAX_PEAKS]]
    return np.column_stack(np.unravel_index(peaks, heights.shape))
