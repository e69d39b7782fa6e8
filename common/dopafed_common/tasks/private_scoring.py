"""Scores from the evaluation's noisy counts: making the counts consistent, and saying how far a score can be off."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, special

from dopafed_common.tasks.measures import curve, quadratic_kappa
from dopafed_common.tasks.scores import Estimate, KappaEstimate

Counts = NDArray[np.float64]

NINETY_FIVE = 1.96
# A share means little unless the count behind it is this many deviations of its noise above zero.
CLEAR = 3
_CANDIDATES = np.linspace(0, 1, 10_001)


class Share(NamedTuple):
    """A score between 0 and 1, with how far below and above it the truth may lie at 95%."""

    value: float
    noise: tuple[float, float]
    in_all: tuple[float, float]
    """With the chance of who was held out."""


def nearest_counts(noisy: Counts, total: float) -> Counts:
    """The nearest counts that are not negative and add up to `total`: all are moved alike, and stop at zero."""
    if total <= 0:
        return np.zeros_like(noisy)
    falling = np.sort(noisy, axis=None)[::-1]
    return np.maximum(noisy - np.max((falling.cumsum() - total) / np.arange(1, noisy.size + 1)), 0)


def nearest_histogram(noisy: Counts, total: float) -> Counts:
    """Likewise for bins in their order. It is the running sums that are kept near, since an AUC is made of them.

    Stopping each bin at zero would leave some noise in all the empty ones, and so pull every AUC towards a guess.
    """
    running = (noisy + (total - noisy.sum()) / len(noisy)).cumsum()[:-1]
    return np.diff(optimize.isotonic_regression(running).x.clip(0, total), prepend=0, append=total)


def nearest_histograms(noisy: Counts) -> Counts:
    """Do the same for many histograms along the last axis, each of which keeps its own total, or at least 1."""
    totals = noisy.sum(axis=-1, keepdims=True).clip(1)
    running = (noisy + (totals - noisy.sum(axis=-1, keepdims=True)) / noisy.shape[-1]).cumsum(axis=-1)[..., :-1]
    # Each is lifted above the one before, so that one regression fits them all and none affects another.
    lifts = (np.ptp(running) + 1) * np.arange(totals.size).reshape(totals.shape)
    fitted = optimize.isotonic_regression((running + lifts).ravel()).x.reshape(running.shape) - lifts
    return np.diff(fitted.clip(0, totals), prepend=0, append=totals).clip(0)


def share_of(hits: float, count: float, hits_variance: float, misses_variance: float) -> Share | None:
    """The share of hits in `count`, given the variance of the noise in the hits and in the misses.

    A share p is plausible if (1 − p)·hits − p·misses is within 1.96 deviations of zero. With noise alone that is
    Fieller's interval, and with sampling alone it is Wilson's. Neither passes 0 or 1.
    """
    if count <= 0 or count < CLEAR * math.sqrt(hits_variance + misses_variance):
        return None
    noise = ((1 - _CANDIDATES) ** 2 * hits_variance + _CANDIDATES**2 * misses_variance) / count**2
    return _share(min(float(hits / count), 1.0), noise, count)


def _share(value: float, noise: Counts, count: float) -> Share:
    """`noise` is the variance of the value, if each of the candidates is the truth."""

    def reach(variance: Counts) -> tuple[float, float]:
        plausible = np.append(_CANDIDATES[(_CANDIDATES - value) ** 2 <= NINETY_FIVE**2 * variance], value)
        return value - float(plausible.min()), float(plausible.max()) - value

    return Share(value, reach(noise), reach(noise + _CANDIDATES * (1 - _CANDIDATES) / count))


def area_of(without: Counts, having: Counts, noise: float, size_noise: float, is_smooth: bool) -> Share | None:
    """The chance that a patient with the class scores above one without. Unless `is_smooth`, the same bin counts half.

    The bins have been moved to add up to each side's size, whose deviation is `size_noise`.

    The sampling variance of that chance is taken as that of a share among so many patients that it is right for a
    classifier which only guesses (Mann and Whitney). For a better one, that errs on the wide side.
    """
    fewest = float(min(without.sum(), having.sum()))
    if fewest <= 0 or fewest < CLEAR * noise * math.sqrt(len(having)) / 2:
        return None
    below, above = (without.cumsum() - without / 2) / without.sum(), 1 - (having.cumsum() - having / 2) / having.sum()
    pairs = without.sum() * having.sum()
    value = float(np.clip(having @ below / having.sum(), 0, 1))
    variance = sum(
        (noise**2 * len(worth) * worth.var() + (size_noise * (worth.mean() - value)) ** 2) / counts.sum() ** 2
        for worth, counts in ((below, having), (above, without))
    )
    value = _smooth_area(without, having) if is_smooth else value
    return _share(value, np.full_like(_CANDIDATES, variance), float(3 * pairs / (without.sum() + having.sum() + 1)))


def _smooth_area(without: Counts, having: Counts) -> float:
    """Within a bin, the curve is taken as that of two normal scores: straight on the scale of their quantiles."""
    x, y = (np.pad(counts[::-1].cumsum(), (1, 0)) / counts.sum() for counts in (without, having))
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
    """The mean of shares, or None unless all are known. `left` is its noise, as a part of that of independent ones.

    Errors cancel in a mean only if they can go either way. Near 0 or 1 the noise can push a share only inwards, and
    shares of the same patients may rise and fall together by the chance of who was held out.
    """
    if None in shares:
        return None
    values = np.array([share.value for share in shares if share])
    noise, in_all = np.moveaxis(np.array([share[1:] for share in shares if share]), 1, 0)
    is_at_an_end = np.stack([values, 1 - values], axis=1) <= noise.max(axis=1, keepdims=True)

    def together(reaches: Counts, is_one_way: NDArray[np.bool_]) -> Counts:
        return (reaches * is_one_way).sum(axis=0) + np.linalg.norm(reaches * ~is_one_way, axis=0)

    sampling = together(np.sqrt(np.maximum(in_all**2 - noise**2, 0)), is_at_an_end | same_patients)
    from_noise, value = together(noise, is_at_an_end) * (1 if is_at_an_end.any() else left), float(values.mean())
    below, above = map(float, np.hypot(from_noise, sampling) / len(shares))
    interval = [max(value - below, 0.0), min(value + above, 1.0)]
    return Estimate(value=value, margin=float(from_noise.max()) / len(shares), interval=interval)


def kappa_of(confusion: Counts, noise: float, deviation: Callable[[Counts], float]) -> KappaEstimate | None:
    """By the delta method. `deviation` is that of a weighted sum of the cells, in units of `noise`."""
    if confusion.sum() < CLEAR * noise * len(confusion) or (found := quadratic_kappa(confusion)) is None:
        return None
    value, slopes = found
    from_noise = noise * deviation(slopes)
    reach = NINETY_FIVE * math.sqrt(from_noise**2 + float((confusion * slopes**2).sum()))
    interval = [max(value - reach, -1.0), min(value + reach, 1.0)]
    return KappaEstimate(value=value, margin=NINETY_FIVE * from_noise, interval=interval)


def curve_of(without: Counts, having: Counts) -> list[list[float]]:
    return curve(*(np.pad(counts[::-1].cumsum(), (1, 0)) / counts.sum() for counts in (without, having)))
