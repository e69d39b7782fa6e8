"""Scores from the evaluation's noisy counts.

Noisy counts contradict each other, and some are negative. They are first moved to the nearest counts that real
patients could have given. A score of those then gets two uncertainties: a margin from the noise alone, and an interval
that also allows for the sampling of the held-out patients. A score whose count the noise drowns is None.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import scipy  # It loads `optimize` at the first use.
from numpy.typing import NDArray
from scipy import special

from dopafed_common.tasks.scores import Estimate, Floats, KappaEstimate

Z_95 = 1.96
# A share means little unless the count behind it is this many standard deviations of its noise above zero.
MIN_SIGNAL_TO_NOISE = 3
_MAX_POINTS = 100
_CANDIDATES = np.linspace(0, 1, 10_001)


class Share(NamedTuple):
    """A score between 0 and 1, with how far below and above it the truth may lie at 95%."""

    value: float
    noise: tuple[float, float]
    in_all: tuple[float, float]
    """This also allows for the sampling of the held-out patients."""


def nearest_counts(noisy: Floats, total: float) -> Floats:
    """Return the nearest counts that add up to `total`. All are moved alike, and none below zero."""
    if total <= 0:
        return np.zeros_like(noisy)
    falling = np.sort(noisy, axis=None)[::-1]
    return np.maximum(noisy - np.max((falling.cumsum() - total) / np.arange(1, noisy.size + 1)), 0)


def nearest_histogram(noisy: Floats, total: float) -> Floats:
    """Return the histogram of `total` whose running sums are nearest, since an AUC is made of those.

    Stopping each bin at zero would leave some noise in all the empty ones, and so pull every AUC towards a guess.
    """
    running = (noisy + (total - noisy.sum()) / len(noisy)).cumsum()[:-1]
    return np.diff(scipy.optimize.isotonic_regression(running).x.clip(0, total), prepend=0, append=total)


def nearest_histograms(noisy: Floats) -> Floats:
    """Return the nearest histograms along the last axis. Each keeps its own total, or at least 1."""
    totals = noisy.sum(axis=-1, keepdims=True).clip(1)
    running = (noisy + (totals - noisy.sum(axis=-1, keepdims=True)) / noisy.shape[-1]).cumsum(axis=-1)[..., :-1]
    # Each is lifted above the one before, so that one regression fits them all and none affects another.
    lifts = (np.ptp(running) + 1) * np.arange(totals.size).reshape(totals.shape)
    fitted = scipy.optimize.isotonic_regression((running + lifts).ravel()).x.reshape(running.shape) - lifts
    return np.diff(fitted.clip(0, totals), prepend=0, append=totals).clip(0)


def share_of(hits: float, count: float, hits_variance: float, misses_variance: float) -> Share | None:
    """Return the share of hits in `count`, given the variance of the noise in the hits and in the misses.

    A share p is plausible if (1 − p)·hits − p·misses is within 1.96 standard deviations of zero. With noise alone
    that is Fieller's interval, and with sampling alone it is Wilson's. Neither passes 0 or 1.
    """
    if count <= 0 or count < MIN_SIGNAL_TO_NOISE * math.sqrt(hits_variance + misses_variance):
        return None
    noise = ((1 - _CANDIDATES) ** 2 * hits_variance + _CANDIDATES**2 * misses_variance) / count**2
    return _share(min(float(hits / count), 1.0), noise, count)


def _share(value: float, noise: Floats, count: float) -> Share:
    """Return a value with its reaches. `noise` is its variance if each of the candidates is the truth."""

    def reach(variance: Floats) -> tuple[float, float]:
        plausible = np.append(_CANDIDATES[(_CANDIDATES - value) ** 2 <= Z_95**2 * variance], value)
        return value - float(plausible.min()), float(plausible.max()) - value

    return Share(value, reach(noise), reach(noise + _CANDIDATES * (1 - _CANDIDATES) / count))


def area_of(without: Floats, having: Floats, noise: float, size_noise: float) -> Share | None:
    """Return the AUC: the probability that a patient with the class scores above one without.

    The bins have been moved to add up to each side's size, whose standard deviation is `size_noise`.

    The sampling variance of that probability is taken as that of a share among so many patients that it is right for a
    classifier which only guesses (Mann and Whitney). For a better one, that errs on the wide side.
    """
    fewest = float(min(without.sum(), having.sum()))
    if fewest <= 0 or fewest < MIN_SIGNAL_TO_NOISE * noise * math.sqrt(len(having)) / 2:
        return None
    below, above = (without.cumsum() - without / 2) / without.sum(), 1 - (having.cumsum() - having / 2) / having.sum()
    pairs = without.sum() * having.sum()
    value = float(np.clip(having @ below / having.sum(), 0, 1))
    variance = sum(
        (noise**2 * len(worth) * worth.var() + (size_noise * (worth.mean() - value)) ** 2) / counts.sum() ** 2
        for worth, counts in ((below, having), (above, without))
    )
    return _share(
        _smooth_area(without, having),
        np.full_like(_CANDIDATES, variance),
        float(3 * pairs / (without.sum() + having.sum() + 1)),
    )


def _smooth_area(without: Floats, having: Floats) -> float:
    """Return the AUC, taking the curve in a bin as that of two normal scores: straight in their quantiles."""
    x, y = shares_above(without), shares_above(having)
    across, up = (special.ndtri(one.clip(1e-9, 1 - 1e-9)) for one in (x, y))
    is_inside = (np.maximum(x, y) > 1e-9) & (np.minimum(x, y) < 1 - 1e-9)
    if not is_inside.any():
        return 0.5
    first, last = np.flatnonzero(is_inside)[[0, -1]]
    places = special.ndtri((x[:-1, None] + np.diff(x)[:, None] * (np.arange(16) + 0.5) / 16).clip(1e-9, 1 - 1e-9))
    slopes = np.diff(up) / np.diff(across).clip(1e-9)
    lines = up[:-1, None] + slopes[:, None] * (places - across[:-1, None])
    lines[:first], lines[last:] = up[first] + places[:first] - across[first], up[last] + places[last:] - across[last]
    return float(np.clip(np.diff(x) @ special.ndtr(lines).clip(y[:-1, None], y[1:, None]).mean(axis=1), 0, 1))


def estimate_of(shares: Sequence[Share | None], *, same_patients: bool = False, left: float = 1) -> Estimate | None:
    """Return the mean of shares, or None unless all are known.

    `left` is the mean's noise, as a part of what independent shares would give. Errors cancel in a mean only if they
    can go either way. Near 0 or 1 the noise can push a share only inwards, and shares of the same patients may rise and
    fall together with the sampling of those patients.
    """
    if None in shares:
        return None
    values = np.array([share.value for share in shares if share])
    noise, in_all = np.moveaxis(np.array([share[1:] for share in shares if share]), 1, 0)
    is_at_an_end = np.stack([values, 1 - values], axis=1) <= noise.max(axis=1, keepdims=True)

    def together(reaches: Floats, is_one_way: NDArray[np.bool_]) -> Floats:
        return (reaches * is_one_way).sum(axis=0) + np.linalg.norm(reaches * ~is_one_way, axis=0)

    sampling = together(np.sqrt(np.maximum(in_all**2 - noise**2, 0)), is_at_an_end | same_patients)
    from_noise, value = together(noise, is_at_an_end) * (1 if is_at_an_end.any() else left), float(values.mean())
    below, above = map(float, np.hypot(from_noise, sampling) / len(shares))
    interval = [max(value - below, 0.0), min(value + above, 1.0)]
    return Estimate(value=value, margin=float(from_noise.max()) / len(shares), interval=interval)


def kappa_of(confusion: Floats, noise: float, std_of: Callable[[Floats], float]) -> KappaEstimate | None:
    """Return kappa with an interval by the delta method.

    `std_of` gives the standard deviation of a weighted sum of the cells, in units of `noise`.
    """
    found = quadratic_kappa(confusion)
    if found is None or confusion.sum() < MIN_SIGNAL_TO_NOISE * noise * len(confusion):
        return None
    value, gradient = found
    from_noise = noise * std_of(gradient)
    reach = Z_95 * math.sqrt(from_noise**2 + float((confusion * gradient**2).sum()))
    interval = [max(value - reach, -1.0), min(value + reach, 1.0)]
    return KappaEstimate(value=value, margin=Z_95 * from_noise, interval=interval)


def shares_above(counts: Floats) -> Floats:
    """Return the share of a histogram above each end of its bins, from the top. That is one axis of a ROC curve."""
    return np.pad(counts[::-1].cumsum(), (1, 0)) / counts.sum()


def quadratic_kappa(confusion: Floats) -> tuple[float, Floats] | None:
    """Return Cohen's quadratic kappa and its gradient by the cells, or None if guessing could make no mistake."""
    grades = np.arange(len(confusion))
    costs, total = (grades[:, None] - grades) ** 2, confusion.sum()
    true, named = confusion.sum(axis=1), confusion.sum(axis=0)
    observed, expected = (costs * confusion).sum(), true @ costs @ named
    if expected <= 0:
        return None
    ratio = total * observed / expected
    gradient = (ratio * ((costs @ named)[:, None] + true @ costs) - observed - total * costs) / expected
    return float(np.clip(1 - ratio, -1, 1)), gradient


def curve(false_rates: Floats, recalls: Floats) -> list[list[float]]:
    """Return a ROC curve from (0, 0) to (1, 1) in few points. It never turns back, as noisy counts would make it."""
    points = np.maximum.accumulate(np.stack([false_rates, recalls], axis=1).clip(0, 1))
    along = points.sum(axis=1)
    kept = np.unique(np.searchsorted(along, np.linspace(along[0], along[-1], _MAX_POINTS)))
    return (points if len(points) <= _MAX_POINTS else points[kept]).round(4).tolist()
