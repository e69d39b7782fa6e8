"""Scores from the evaluation stage's noisy counts, with margins for that noise by the delta method."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from dopafed_common.tasks.measures import curve, quadratic_kappa
from dopafed_common.tasks.scores import Estimate, KappaEstimate

NINETY_FIVE = 1.96
# A ratio means little, and the delta method fails, unless its denominator is this many deviations above zero.
_CLEAR = 4

Ratio = tuple[float, float]
"""A value, and the variance of its noise."""


def noisy_curve(without: NDArray[np.float64], having: NDArray[np.float64]) -> list[list[float]]:
    return curve(*(np.pad(counts[::-1].cumsum(), (1, 0)) / counts.sum() for counts in (without, having)))


def noisy_kappa(confusion: NDArray[np.float64], noise: float) -> KappaEstimate | None:
    if confusion.sum() < _CLEAR * noise * len(confusion) or (found := quadratic_kappa(confusion)) is None:
        return None
    return KappaEstimate(value=found[0], margin=NINETY_FIVE * noise * float(np.linalg.norm(found[1])))


def noisy_share(counts: NDArray[np.float64], worth: NDArray[np.float64], noise: float) -> Ratio | None:
    """The mean of `worth`, weighted by the noisy counts."""
    if (total := float(counts.sum())) < _CLEAR * noise * math.sqrt(counts.size):
        return None
    value = float((counts * worth).sum()) / total
    return value, float(((worth - value) ** 2).sum()) * (noise / total) ** 2


def noisy_area(without: NDArray[np.float64], having: NDArray[np.float64], noise: float) -> Ratio | None:
    """The chance that a patient with the class scores above one without. The same bin counts half."""
    if min(without.sum(), having.sum()) <= 0:
        return None
    below, above = (without.cumsum() - without / 2) / without.sum(), 1 - (having.cumsum() - having / 2) / having.sum()
    first, second = noisy_share(having, below, noise), noisy_share(without, above, noise)
    return (first[0], first[1] + second[1]) if first and second else None


def estimate_of(ratios: Sequence[Ratio | None]) -> Estimate | None:
    """The mean of ratios whose noise is independent, or None unless all are known."""
    if None in ratios:
        return None
    value, variance = np.sum([ratio for ratio in ratios if ratio], axis=0) / (len(ratios), len(ratios) ** 2)
    return Estimate(value=float(np.clip(value, 0, 1)), margin=NINETY_FIVE * math.sqrt(variance))
