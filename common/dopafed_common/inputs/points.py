"""A sample of an example's pixels, whose weighted sum stands for all of them.

Half of the sample lies in the structures, however small they are. So an example takes the same room and the same time
in every round, whether it is one picture or a CT. The sample follows from the example alone.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from dopafed_common.data.masks.canvas import Canvas
from dopafed_common.data.masks.structures import Flags
from dopafed_common.data.views import spread

MAX_SLICES = 64
"""Only so many of a volume's slices are embedded for training: as many with each structure as with none."""
MIN_DEVIATION = 0.02

Floats = NDArray[np.float32]


def standardised(pixels: Floats) -> Floats:
    """Slices × 3 × size × size, by the mean and the deviation of the whole example."""
    centred = pixels - pixels.mean(axis=(0, 2, 3), keepdims=True)
    centred /= centred.std() + MIN_DEVIATION
    return np.broadcast_to(centred, (len(pixels), 3, *pixels.shape[2:]))


def sampled(
    canvas: Canvas, pixels: Floats, truth: Flags, tokens_of: Callable[[int], Floats], count: int, structures: int
) -> Floats:
    """A row for each point: its token, its colour, whether it lies in each structure, and its weight."""
    shown = canvas.nearest(truth, len(pixels), pixels.shape[-1])
    slices, slice_weights = _slices(np.array([int(one.max()).bit_length() for one in shown]))
    points, weights = _points(shown[slices], slice_weights, count, structures)
    places, rows, columns = np.unravel_index(points, (len(slices), *shown.shape[1:]))
    tokens = [
        _between(
            tokens_of(slices[place]), *((axis[places == place] + 0.5) / shown.shape[1] for axis in (rows, columns))
        )
        for place in np.unique(places)
    ]
    at = slices[places], rows, columns
    inside = shown[at][:, None] >> np.arange(structures) & 1
    parts = [np.concatenate(tokens), standardised(pixels)[at[0], :, rows, columns], inside, weights[:, None]]
    return np.concatenate(parts, axis=1, dtype=np.float32)


def _slices(kinds: NDArray[np.intp]) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """Some slices in their order, and for how many each stands. A slice is of the kind of its last structure."""
    weights, sides = np.zeros(len(kinds)), sorted((np.flatnonzero(kinds == kind) for kind in np.unique(kinds)), key=len)
    for done, side in enumerate(sides):
        kept = min(len(side), (MAX_SLICES - int(np.count_nonzero(weights))) // (len(sides) - done))
        weights[side[spread(len(side), kept)]] = len(side) / kept
    return np.flatnonzero(weights), weights[weights > 0]


def _points(
    truth: Flags, slice_weights: NDArray[np.float64], count: int, structures: int
) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """Places in their order, and weights that add up to 1. Each structure is drawn apart, like the background."""
    flat, random, area = truth.ravel(), np.random.default_rng(0), truth[0].size
    layers = [inside for place in range(structures) if len(inside := np.flatnonzero(flat >> place == 1))]
    counts = [count // 2 // len(layers) for _ in layers]
    background = np.flatnonzero(flat == 0)
    if len(background):
        layers, counts = [*layers, background], [*counts, 0]
    counts[-1] += count - sum(counts)
    points = np.concatenate(
        [
            own[((np.arange(n) + random.random(n)) * len(own) / n).astype(np.intp)]
            for own, n in zip(layers, counts, strict=True)
        ]
    )
    weights = (
        np.repeat([len(own) / n for own, n in zip(layers, counts, strict=True)], counts) * slice_weights[points // area]
    )
    order = np.argsort(points, kind="stable")
    return points[order], weights[order] / weights.sum()


def _between(grid: Floats, down: NDArray[np.float64], across: NDArray[np.float64]) -> Floats:
    """The tokens at places from 0 to 1, as a bilinear enlargement has them."""
    last = len(grid) - 1
    rows, columns = ((place * len(grid) - 0.5).clip(0, last) for place in (down, across))
    top, left = rows.astype(np.intp), columns.astype(np.intp)
    bottom, right = (top + 1).clip(0, last), (left + 1).clip(0, last)
    below, beyond = (rows - top)[:, None], (columns - left)[:, None]
    upper, lower = ((1 - beyond) * grid[row, left] + beyond * grid[row, right] for row in (top, bottom))
    return np.asarray((1 - below) * upper + below * lower, np.float32)
