"""A few fixed measures of a region, and the image that carries them.

Under noise, a head learns little from what a backbone makes of a crop, since most of that is not about the lesion. It
learns quickly from a lesion's size, shape and contrast. These are measured along rays from the region's centre, each of
which ends where the voxels are halfway to those of the surroundings. Two opposite rays make a chord.

The measures are the grey values of a *gauge*, a square of cells that begins with a mark in colour. So a region is an
image like any other instance: a server can send it, and an exported model takes it among its pixels.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from dopafed_common.data.channels import MAX_CHANNELS, RGB
from dopafed_common.data.regions import LEAST_UNEVENNESS, Region, Voxels

GAUGE_SIDE = 5
"""The cells along each side of a gauge."""
MARK = ((1.0, 0.0, 1.0), (0.0, 1.0, 0.0), (1.0, 0.0, 1.0))
"""The colours of the first cells."""
SIGNS, MEASURES, CONTRASTS = slice(3, 5), slice(5, 14), slice(14, 14 + MAX_CHANNELS)
"""The cells that say whether the region is bright or dark, those of its measures, and one for each channel."""
BINS = 10
"""The soft bins of each measure in a region's code, which is what a head sees of it."""
REGION_FEATURES = 2 * BINS * (MEASURES.stop - MEASURES.start) + MAX_CHANNELS
"""The length of that code. Bright and dark regions have bins of their own."""

_CHORDS, _STEP = 24, 1 / 8
_REACHES = _STEP * np.arange(13)
"""Where a ray is read, in the region's diameters."""
_INSIDE, _AROUND, _OUTSIDE = slice(2), slice(7, 11), 9


def _directions() -> NDArray[np.float64]:
    """Return unit vectors on a golden spiral over half of the sphere, and then their opposites."""
    numbers = np.arange(_CHORDS) + 0.5
    heights, angles = numbers / _CHORDS, numbers * np.pi * (3 - np.sqrt(5))
    radii = np.sqrt(1 - heights**2)
    half = np.column_stack([heights, radii * np.cos(angles), radii * np.sin(angles)])
    return np.concatenate([half, -half])


def measured(region: Region, channels: Sequence[Voxels], lengths: Sequence[float]) -> tuple[Voxels, float]:
    """Return the cells of a region's gauge, and its width in millimetres."""
    from scipy import ndimage

    points = region.centre + region.diameter * _directions()[:, None] * _REACHES[:, None]
    indices = np.moveaxis(points / lengths * channels[0].shape - 0.5, 2, 0)
    rays = np.array([ndimage.map_coordinates(voxels, indices, order=1, mode="nearest") for voxels in channels])
    insides, arounds = rays[..., _INSIDE].mean(axis=(1, 2)), np.median(rays[..., _AROUND], axis=(1, 2))
    inside, around = insides[region.channel], arounds[region.channel]
    heights = np.sign(region.strength) * (rays[region.channel] - around) / max(abs(inside - around), 1e-3)
    heights[((points < 0) | (points > lengths)).any(axis=2)] = 0
    is_within = np.minimum.accumulate((2 * heights - 0.5).clip(0, 1), axis=1)
    radii = (is_within.sum(axis=1) - 0.5).clip(0.25) * _STEP * region.diameter
    chords = np.sort(radii[:_CHORDS] + radii[_CHORDS:])
    thickness, width, length = chords[[1, _CHORDS // 2, -2]]
    cells = empty_cells()
    cells[SIGNS] = region.strength > 0, region.strength < 0
    cells[MEASURES] = (
        (np.log2(width) - 1.5) / 4,  # From 2.8 to 45 mm.
        (np.log2(thickness) - 1) / 4,
        np.log2(length / width) / 1.5,
        2.5 * is_within[:, _OUTSIDE].mean(),  # The share of the rays that run on into a vessel or a wall.
        np.sqrt(abs(region.strength)) / 0.55,
        region.roundness,
        (np.log2(abs(region.strength) / (region.unevenness + LEAST_UNEVENNESS)) + 2) / 5,
        inside,
        around,
    )
    if len(channels) > 1:
        cells[CONTRASTS][: len(channels)] += (insides - arounds) / 2
    return cells.clip(0, 1), float(width)


def empty_cells() -> Voxels:
    """Return the cells of no region, which fill the count of a volume that has too few."""
    cells = np.zeros(GAUGE_SIDE**2, np.float32)
    cells[CONTRASTS] = 0.5
    return cells


def gauge(cells: Voxels, size: int) -> Voxels:
    """Return the instance that shows these cells, row by row, as 3 × size × size."""
    colours = np.tile(cells, (len(RGB), 1))
    colours[:, : len(MARK)] = np.transpose(MARK)
    places = np.arange(size) * GAUGE_SIDE // size
    return colours[:, places[:, None] * GAUGE_SIDE + places]


def cell_middles(size: int) -> list[int]:
    """Return the rows, and equally the columns, of the pixels at which a gauge is read."""
    return [(2 * number + 1) * size // (2 * GAUGE_SIDE) for number in range(GAUGE_SIDE)]
