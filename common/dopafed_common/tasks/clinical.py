"""Operating points and calibration, from a class's scores in bins, whether those are noisy or exact.

Each figure is worked out for the bins as they are, and for many draws of them. The draws give its interval.
A *position* is a threshold, counted in bins from the lower end. Side 0 is without the class, and side 1 has it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy  # It loads `optimize` at the first use, which spares `predict` a fifth of a second.
from numpy.typing import NDArray
from scipy.special import expit, logit

from dopafed_common.tasks.exact_scoring import RESAMPLES, effective_patients, extra_patients, ratio, weightings
from dopafed_common.tasks.private_scoring import nearest_histograms
from dopafed_common.tasks.scores import Clinical, Figure, Floats, Levels, OperatingPoint, Patients, ScoreBins
from dopafed_common.tasks.task import Outcomes

MAX_CLASSES = 40
"""No more classes than this get operating points."""
_DRAWS, _CALIBRATION_GROUPS, _BINS = 400, 6, 200
_EPSILON = 1e-7
# How unevenly the scores may lie within a bin: the standard deviation of the log-odds of the share below a threshold.
_UNEVEN, _UNEVEN_AT_THE_ENDS = 0.5, 2.0


@dataclass(frozen=True)
class DrawnBins:
    """A class's counts, as sides × bins, with draws of them."""

    counts: Floats
    noisy: Floats
    """Draws with the noise alone."""
    sampled: Floats
    """Draws with the noise and the sampling."""
    middles: Floats
    """The mean probability in each bin."""
    patient_sizes: Floats
    """How much one patient counts, on each side."""
    ends: Floats | None = None
    """The probabilities at the bins' ends, if it is not known where the scores lie between them."""

    def position(self, side: int, level: float) -> float:
        """Return the position from which this side is rightly answered at this rate."""
        return float(_positions(_below(self.counts[None]), side, level)[0])

    def point(
        self, threshold: float, position: float, prevalence: float | None, aim: tuple[int, float] | None = None
    ) -> OperatingPoint:
        """Return the rates that a threshold gives. `aim` is the side and the rate that it was chosen for.

        Readers take the other side's rate both as that of this threshold and as that at the rate which was aimed for.
        Its interval therefore holds for both.
        """
        with_extra = _below(self._with_extra_patients())
        fixed = _at(with_extra, self._blurred(np.full(len(with_extra), position + 1)))
        sampled = [fixed]
        if aim:
            chosen_again = _at(with_extra, self._blurred(_positions(_below(self.sampled), *aim) + 1))
            chosen_again[:, aim[0]] = np.median(fixed[:, aim[0]])
            sampled.append(chosen_again)
        own, noisy = (
            _at(_below(draws), np.full((len(draws), 2), position)) for draws in (self.counts[None], self.noisy)
        )

        def figure(score: Callable[[Floats, Floats], Floats]) -> Figure:
            value = float(score(own, self.counts[None])[0])
            ends = [np.nanquantile(np.append(score(one, self.sampled), value), [0.025, 0.975]) for one in sampled]
            margin = np.nanquantile(np.abs(np.append(score(noisy, self.noisy), value) - value), 0.95)
            return Figure(value=value, margin=margin, interval=[min(np.min(ends), value), max(np.max(ends), value)])

        def predictive(is_positive: bool) -> Figure | None:
            def score(below: Floats, draws: Floats) -> Floats:
                share = prevalence or draws[:, 1].sum(axis=1) / draws.sum(axis=(1, 2))
                answered = 1 - below if is_positive else below
                without, having = (1 - share) * answered[:, 0], share * answered[:, 1]
                return ratio(having if is_positive else without, without + having)

            return figure(score) if np.isfinite(score(own, self.counts[None])[0]) else None

        return OperatingPoint(
            threshold=threshold,
            sensitivity=figure(lambda below, _: 1 - below[:, 1]),
            specificity=figure(lambda below, _: below[:, 0]),
            ppv=predictive(True),
            npv=predictive(False),
            aim=aim[1] if aim else None,
        )

    def clinical(self, levels: Levels, place: Callable[[int, float], tuple[float, float]]) -> Clinical:
        """Return the operating points and the calibration. `place` gives a threshold and position for a side's rate."""
        at_specificity, at_sensitivity = (
            self.point(*place(*aim), levels.prevalence, aim)
            for aim in enumerate([levels.specificity, levels.sensitivity])
        )
        sizes = self.counts.sum(axis=0)
        places = ((sizes.cumsum() - sizes / 2) / sizes.sum() * _CALIBRATION_GROUPS).astype(np.intp)
        groups = np.eye(_CALIBRATION_GROUPS)[places.clip(0, _CALIBRATION_GROUPS - 1)]
        totals, expected, found = (values @ groups for values in (sizes, sizes * self.middles, self.counts[1]))
        return Clinical(
            at_specificity=at_specificity,
            at_sensitivity=at_sensitivity,
            prevalence=levels.prevalence or float(self.counts[1].sum() / self.counts.sum()),
            calibration_error=self._calibration_error(groups),
            calibration=(np.stack([expected, found], axis=1)[totals > 0] / totals[totals > 0, None]).round(4).tolist(),
        )

    def _calibration_error(self, groups: Floats) -> Figure:
        def excess(draws: Floats, middles: Floats) -> Floats:
            """In each group, how many more have the class than the model expects, as a share of everyone."""
            return (draws[:, 1] - draws.sum(axis=1) * middles) @ groups / draws.sum(axis=(1, 2))[:, None]

        def reach(differences: Floats) -> float:
            return float(np.quantile(np.abs(differences).sum(axis=1), 0.95))

        random, middles = np.random.default_rng(0), self.middles
        if self.ends is not None:
            shares = random.uniform(0.25, 0.75, (len(self.sampled), len(middles)))
            middles = _between(self.ends, np.arange(len(middles)) + shares)
        own = excess(self.counts[None], self.middles)
        error = float(np.abs(own).sum())
        # Chance alone makes some error, so the interval comes from the triangle inequality, and not from the draws'
        # own. Draws see no chance in a group that is all of one side, so the chance that the model expects counts too.
        variances = (self.counts.sum(axis=0) * self.middles * (1 - self.middles)) @ groups * self.patient_sizes.mean()
        expected = random.normal(0, np.sqrt(variances) / self.counts.sum(), (_DRAWS, _CALIBRATION_GROUPS))
        far = max(reach(excess(self.sampled, middles) - own), reach(expected))
        margin = reach(excess(self.noisy, self.middles) - own)
        return Figure(value=error, margin=margin, interval=[max(error - far, 0.0), min(error + far, 1.0)])

    def _with_extra_patients(self) -> Floats:
        """Return the draws with one more patient on each side, in a new bin below or above all others."""
        extra = np.stack([extra_patients(len(self.sampled), seed) for seed in (1, 2)], axis=1) * self.patient_sizes
        return np.concatenate([-extra.clip(max=0)[..., None], self.sampled, extra.clip(min=0)[..., None]], axis=2)

    def _blurred(self, positions: Floats) -> Floats:
        """Return each side's position among the bins with the extra patients, unsure of where scores lie in a bin."""
        both = np.stack([positions, positions], axis=1)
        if self.ends is None:
            return both
        bins, within = np.divmod(both, 1)
        is_outermost = (bins <= 1) | (bins >= len(self.middles))
        shifts = np.random.default_rng(3).normal(0, np.where(is_outermost, _UNEVEN_AT_THE_ENDS, _UNEVEN))
        return bins + expit(logit(within) + shifts)


def of_noisy_bins(bins: ScoreBins, levels: Levels) -> Clinical:
    """Return the operating points and the calibration that one class's noisy counts give."""
    drawn, ends = _drawn(bins), _ends(bins)

    def place(side: int, level: float) -> tuple[float, float]:
        position = drawn.position(side, level)
        threshold = float(_between(ends, np.array(position)))
        # It is known only roughly within its bin, so a hundredth of the bin's width is precise enough.
        width = np.diff(ends)[min(int(position), len(ends) - 2)]
        digits = 2 - math.floor(math.log10(max(width, _EPSILON)))
        return round(threshold, digits) or threshold, position

    return drawn.clinical(levels, place)


def at_threshold(bins: ScoreBins, threshold: float) -> OperatingPoint:
    """Return the rates that these noisy counts give a threshold."""
    ends = logit(_ends(bins).clip(_EPSILON, 1 - _EPSILON))
    # The outermost bins have no true end, so even a threshold beyond the assumed one lies within them.
    position = np.clip(np.interp(logit(threshold), ends, np.arange(len(ends))), 0.05, len(ends) - 1.05)
    return _drawn(bins).point(threshold, float(position), None)


def recalibration(bins: ScoreBins) -> list[float]:
    """Return the slope and intercept on the log-odds under which these counts are likeliest, as Platt fits them."""
    inputs, without, having = logit(_middles(bins)), np.array(bins.without), np.array(bins.having)
    # As if one of each side were of the other, so that a model which parts them all gets no endless slope.
    wrongly = without / (without.sum() + 2) - having / (having.sum() + 2)
    without, having = without - wrongly, having + wrongly

    def loss(slope: float, intercept: float) -> float:
        log_odds = slope * inputs + intercept
        surprise = having @ np.logaddexp(0, -log_odds) + without @ np.logaddexp(0, log_odds)
        return float(surprise + 0.01 * ((slope - 1) ** 2 + intercept**2))

    def best_intercept(slope: float) -> float:
        return float(scipy.optimize.minimize_scalar(lambda intercept: loss(slope, intercept)).x)

    # The loss is convex, so two nested searches find its minimum. Scores that lie close together make a long, narrow
    # valley, in which a search over both numbers at once can stop early.
    slope = scipy.optimize.minimize_scalar(lambda slope: loss(slope, best_intercept(slope)), bounds=(0.01, 1000)).x
    return [float(slope), best_intercept(slope)]


def _drawn(bins: ScoreBins) -> DrawnBins:
    counts, random = np.array([bins.without, bins.having]), np.random.default_rng(0)
    noise = random.normal(0, bins.noise, (_DRAWS, *counts.shape))
    noisy, sampled = nearest_histograms(np.stack([counts + noise, random.poisson(counts, noise.shape) + noise]))
    return DrawnBins(counts, noisy, sampled, _middles(bins), np.ones(2), _ends(bins))


def _ends(bins: ScoreBins) -> Floats:
    """Return the bins' ends. The outermost bins are taken as twice as wide as their neighbours, in log-odds."""
    edges = logit(np.clip(bins.edges, _EPSILON, 1 - _EPSILON))
    return expit(np.concatenate([[3 * edges[0] - 2 * edges[1]], edges, [3 * edges[-1] - 2 * edges[-2]]]))


def _middles(bins: ScoreBins) -> Floats:
    return _between(_ends(bins), np.arange(len(bins.having), dtype=np.float64) + 0.5)


def _between(ends: Floats, positions: Floats) -> Floats:
    """Return the probabilities at these positions, going straight in log-odds within a bin."""
    return expit(np.interp(positions, np.arange(len(ends)), logit(ends.clip(_EPSILON, 1 - _EPSILON))))


def _below(draws: Floats) -> Floats:
    """Return, for each draw and side, the share below each end of the bins."""
    running = np.pad(draws.cumsum(axis=2), ((0, 0), (0, 0), (1, 0)))
    return running / running[..., -1:].clip(_EPSILON)


def _positions(below: Floats, side: int, level: float) -> Floats:
    """Return, for each draw, the position from which this side is rightly answered at this rate."""
    share, own = 1 - level if side else level, below[:, side]
    widths = np.diff(own, axis=1).clip(_EPSILON)
    return ((share - own[:, :-1]) / widths).clip(0, 1).sum(axis=1)


def _at(below: Floats, positions: Floats) -> Floats:
    """Return, for each draw and side, the share below its position."""
    bins = positions.astype(np.intp).clip(0, below.shape[2] - 2)
    lower, upper = (np.take_along_axis(below, bins[..., None] + step, axis=2)[..., 0] for step in (0, 1))
    return (lower + (positions - bins) * (upper - lower)).clip(0, 1)


def of_exact_scores(scores: Outcomes, truth: Floats, patients: Patients, levels: Levels) -> Clinical | None:
    """Return one class's operating points and calibration, or None unless some have it and some do not.

    For each example, `scores` has the class's probability, and `truth` has 1, 0, or NaN if it is unknown.
    """
    from scipy import sparse

    if not ((truth == 0).any() and (truth == 1).any()):
        return None
    known = np.flatnonzero(~np.isnan(truth))
    scores, sides = scores[known].astype(np.float32), truth[known].astype(int)
    thresholds = _threshold(scores, sides, 0, levels.specificity), _threshold(scores, sides, 1, levels.sensitivity)
    # Each threshold begins a bin, and is compared in float32 as the model compares it, so its rates are exact.
    quantiles = np.quantile(scores, np.linspace(0, 1, _BINS + 1), method="lower")
    starts = np.unique(np.append(quantiles, thresholds).astype(np.float32))
    places = np.searchsorted(starts, scores, side="right") - 1
    cells = sparse.csr_array(
        (np.ones(len(known)), (known, places + len(starts) * sides)), (len(truth), 2 * len(starts))
    )
    counts = np.concatenate([weights @ cells for weights in weightings(patients, RESAMPLES)])
    counts = counts.reshape(-1, 2, len(starts))
    drawn = DrawnBins(
        counts=counts[0],
        noisy=counts[:1],
        sampled=counts[1:][counts[1:].sum(axis=2).all(axis=1)],
        middles=np.bincount(places, scores, len(starts)) / counts[0].sum(axis=0).clip(1),
        patient_sizes=counts[0].sum(axis=1) / effective_patients(np.eye(2)[sides], patients[known]),
    )

    def place(side: int, level: float) -> tuple[float, float]:
        return thresholds[side], float(np.searchsorted(starts, np.float32(thresholds[side])))

    return drawn.clinical(levels, place)


def _threshold(scores: Outcomes, sides: NDArray[np.intp], side: int, level: float) -> float:
    """Return the threshold that just gives this side at least this rate, as far as one from 0 to 1 can.

    It is a short decimal near the middle between two neighbouring scores, so it gives the same rates when it is typed.
    """
    own = np.sort(scores[sides == side])
    needed = max(math.ceil(level * len(own) - 1e-9), 1)
    if side:
        high = float(own[-needed])
        low = float(scores[scores < high].max(initial=0))
    else:
        low = float(own[needed - 1])
        high = float(scores[scores > low].min(initial=1))
    middle = (low + high) / 2
    for digits in range(3, 10):
        short = float(f"{middle:.{digits}g}")
        if abs(short - middle) <= (high - low) / 4 and low < float(np.float32(short)) <= high:
            return short
    return high
