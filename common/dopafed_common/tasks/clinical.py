"""Operating points and calibration, from a class's scores in bins, whether those are noisy or exact.

Each figure is worked out for the bins as they are, and for many draws of them. The draws give its interval.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from scipy import optimize
from scipy.special import expit, logit

from dopafed_common.tasks.private_scoring import Counts, nearest_histogram
from dopafed_common.tasks.readings import Asked, Clinical, Figure, OperatingPoint, ScoreBins

_DRAWS, _CALIBRATION_GROUPS = 400, 6
_LEAST = 1e-7


def of_noisy_bins(bins: ScoreBins, asked: Asked) -> Clinical:
    counts, random = np.array([bins.without, bins.having]), np.random.default_rng(0)
    noise = random.normal(0, bins.noise, (_DRAWS, *counts.shape))
    noisy, sampled = (
        np.array([[nearest_histogram(side, max(side.sum(), 1)) for side in draw] for draw in draws])
        for draws in (counts + noise, random.poisson(counts + 0.5 / counts.shape[1], noise.shape) + noise)
    )
    return clinical(counts, noisy, sampled, ends_of(bins), middles_of(bins), asked)


def ends_of(bins: ScoreBins) -> Counts:
    """The outermost bins are taken as twice as wide as their neighbours, in log-odds."""
    edges = logit(np.clip(bins.edges, _LEAST, 1 - _LEAST))
    return expit(np.concatenate([[3 * edges[0] - 2 * edges[1]], edges, [3 * edges[-1] - 2 * edges[-2]]]))


def middles_of(bins: ScoreBins) -> Counts:
    ends = logit(ends_of(bins).clip(_LEAST, 1 - _LEAST))
    return expit((ends[:-1] + ends[1:]) / 2)


def clinical(counts: Counts, noisy: Counts, sampled: Counts, ends: Counts, middles: Counts, asked: Asked) -> Clinical:
    """`counts` are (without, with) × bins. `noisy` and `sampled` are draws: with noise, and with sampling too."""

    def figure(score: Callable[[Counts], Counts], cases: float | None = None) -> Figure:
        """Draws see no doubt in a perfect score, so an interval reaches as far as for one among the `cases`."""
        value, (low, high) = float(score(counts[None])[0]), np.quantile(score(sampled), [0.025, 0.975])
        if cases is not None:
            low, high = min(low, cases / (cases + 3.84)), max(high, 3.84 / (cases + 3.84))
        margin = float(np.quantile(np.abs(score(noisy) - value), 0.95))
        return Figure(value=value, margin=margin, interval=[float(min(low, value)), float(max(high, value))])

    def point(side: int, level: float) -> OperatingPoint:
        """Where that share of this side lies below the threshold."""

        def below(draws: Counts, which: int) -> Counts:
            shares = _below(draws)
            return np.array([np.interp(level, one[side], one[which]) for one in shares])

        def predictive(draws: Counts, positive: bool) -> Counts:
            share = asked.prevalence or draws[:, 1].sum(axis=1) / draws.sum(axis=(1, 2))
            missed, cleared = share * below(draws, 1), (1 - share) * below(draws, 0)
            right, wrong = (share - missed, 1 - share - cleared) if positive else (cleared, missed)
            return (right / np.maximum(right + wrong, _LEAST)).clip(0, 1)

        return OperatingPoint(
            threshold=float(np.interp(level, _below(counts[None])[0, side], ends)),
            sensitivity=figure(lambda draws: 1 - below(draws, 1), None if side else counts[1].sum()),
            specificity=figure(lambda draws: below(draws, 0), counts[0].sum() if side else None),
            ppv=figure(lambda draws: predictive(draws, True)),
            npv=figure(lambda draws: predictive(draws, False)),
        )

    sizes = counts.sum(axis=0)
    groups = np.eye(_CALIBRATION_GROUPS)[_group(sizes)]

    def excess(draws: Counts) -> Counts:
        """In each group, how many more have the class than the model expects, as a share of everyone."""
        return (draws[:, 1] - draws.sum(axis=1) * middles) @ groups / draws.sum(axis=(1, 2))[:, None]

    own = excess(counts[None])
    error = float(np.abs(own).sum())
    # Chance alone makes some error, so the interval comes from the triangle inequality, and not from the draws' own.
    margin, reach = (float(np.quantile(np.abs(excess(draws) - own).sum(axis=1), 0.95)) for draws in (noisy, sampled))
    totals, expected, found = (values @ groups for values in (sizes, sizes * middles, counts[1]))
    return Clinical(
        at_specificity=point(0, asked.specificity),
        at_sensitivity=point(1, 1 - asked.sensitivity),
        prevalence=asked.prevalence or float(counts[1].sum() / counts.sum()),
        calibration_error=Figure(
            value=error, margin=margin, interval=[max(error - reach, 0.0), min(error + reach, 1.0)]
        ),
        calibration=(np.stack([expected, found], axis=1)[totals > 0] / totals[totals > 0, None]).round(4).tolist(),
    )


def recalibration(bins: ScoreBins) -> list[float]:
    """The slope and the intercept on the log-odds under which these counts are likeliest, as Platt fits them."""
    inputs, without, having = logit(middles_of(bins)), np.array(bins.without), np.array(bins.having)
    # As if one of each side were of the other, so that a model which parts them all gets no endless slope.
    wrongly = without / (without.sum() + 2) - having / (having.sum() + 2)
    without, having = without - wrongly, having + wrongly

    def loss(slope: float, intercept: float) -> float:
        log_odds = slope * inputs + intercept
        surprise = having @ np.logaddexp(0, -log_odds) + without @ np.logaddexp(0, log_odds)
        return float(surprise + 0.01 * ((slope - 1) ** 2 + intercept**2))

    def best_intercept(slope: float) -> float:
        return float(optimize.minimize_scalar(lambda intercept: loss(slope, intercept)).x)

    # The loss is convex, so two nested searches find its minimum. Scores that lie close together make a long, narrow
    # valley, in which a search over both numbers at once can stop early.
    slope = optimize.minimize_scalar(lambda slope: loss(slope, best_intercept(slope)), bounds=(0.01, 1000)).x
    return [float(slope), best_intercept(slope)]


def _below(draws: Counts) -> Counts:
    """For each side, the share below each end of the bins."""
    return np.pad(draws.cumsum(axis=2), ((0, 0), (0, 0), (1, 0))) / draws.sum(axis=2, keepdims=True).clip(_LEAST)


def _group(sizes: Counts) -> NDArray[np.intp]:
    return (
        ((sizes.cumsum() - sizes / 2) / sizes.sum() * _CALIBRATION_GROUPS)
        .astype(np.intp)
        .clip(0, _CALIBRATION_GROUPS - 1)
    )
