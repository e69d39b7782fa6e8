"""Measures that exact and noisy scores share."""

import numpy as np
from numpy.typing import NDArray

_MAX_POINTS = 100


def quadratic_kappa(confusion: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]] | None:
    """Cohen's kappa with quadratic weights, and its slope in each cell. None if chance could make no mistake."""
    grades = np.arange(len(confusion))
    costs, total = (grades[:, None] - grades) ** 2, confusion.sum()
    true, named = confusion.sum(axis=1), confusion.sum(axis=0)
    observed, by_chance = (costs * confusion).sum(), true @ costs @ named
    if by_chance <= 0:
        return None
    ratio = total * observed / by_chance
    slopes = (ratio * ((costs @ named)[:, None] + true @ costs) - observed - total * costs) / by_chance
    return float(np.clip(1 - ratio, -1, 1)), slopes


def curve(false_rates: NDArray[np.float64], recalls: NDArray[np.float64]) -> list[list[float]]:
    """A ROC curve from (0, 0) to (1, 1), with few points. It never turns back, as noisy counts would make it."""
    points = np.maximum.accumulate(np.stack([false_rates, recalls], axis=1).clip(0, 1))
    along = points.sum(axis=1)
    kept = np.unique(np.searchsorted(along, np.linspace(along[0], along[-1], _MAX_POINTS)))
    return (points if len(points) <= _MAX_POINTS else points[kept]).round(4).tolist()
