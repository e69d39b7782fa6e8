"""How far two outlines of one example agree."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dopafed_common.data.masks.canvas import Canvas
from dopafed_common.data.masks.structures import Flags

_PERCENTILE = 95


def agreement(said: Flags, truth: Flags, structures: int, canvas: Canvas, with_surfaces: bool) -> list[list[float]]:
    """An outcome of segmentation. The distance is unknown unless both have the structure."""
    rows: list[Any] = []
    for place in range(structures):
        first, second = ((flags & 1 << place).astype(bool) for flags in (said, truth))
        sizes, distances = [np.count_nonzero(one) for one in (first, second)], [np.nan, np.nan]
        if with_surfaces and all(sizes):
            distances[canvas.spacing is None] = surface_distance(first, second, canvas.spacing or (1, 1, 1))
        rows.append([np.count_nonzero(first & second), sum(sizes), *distances])
    return rows


def surface_distance(first: NDArray[np.bool_], second: NDArray[np.bool_], spacing: tuple[float, ...]) -> float:
    """The 95% Hausdorff distance: that percentile of one surface's distances from the other, in the worse direction."""
    from scipy.spatial import KDTree

    surfaces = [_surface(inside) * spacing for inside in (first, second)]
    pairs = surfaces, surfaces[::-1]
    return max(float(np.percentile(KDTree(other).query(own)[0], _PERCENTILE)) for own, other in pairs)


def _surface(inside: NDArray[np.bool_]) -> NDArray[np.intp]:
    """The places of the pixels that have a neighbour outside. A picture's have none above or below it."""
    from scipy import ndimage

    (box,) = ndimage.find_objects(inside.view(np.uint8))
    neighbours = ndimage.generate_binary_structure(3, 1)[slice(None) if len(inside) > 1 else slice(1, 2)]
    return np.argwhere(inside[box] & ~ndimage.binary_erosion(inside[box], neighbours)) + [one.start for one in box]
