"""What the evaluation sums of a predicted number: its error, and that of a constant guess.

Errors are small against the range, and noise would drown them. So they are measured in a few times the spread that the
statistics found, which the model carries, and a larger error counts as that large. For the plot, an example also adds
to one of a few groups by its true value.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from dopafed_common.tasks.figures import Figure, MeasureKey, PrivateFigures
from dopafed_common.tasks.private_scoring import CLEAR, Counts
from dopafed_common.tasks.tally import Tally

_REACH = 4
"""In spreads."""
_EDGES = np.array([-1.0, -0.33, 0.33, 1.0])
_GROUPS = len(_EDGES) + 1
# Each part's share of the vector's squared length: the count, the error and its square, the same for the guess, and
# then in one group the count, the true value and the prediction. The last two are from the guess.
_SCALES = np.sqrt(np.repeat([0.08, 0.2, 0.25, 0.1, 0.15, 0.04, 0.1, 0.08], [1] * 5 + [_GROUPS] * 3))
_COUNT, _ERROR, _SQUARE, _GUESS_ERROR, _GUESS_SQUARE = range(5)
_SIZES, _TRUE, _PREDICTED = (slice(5 + part * _GROUPS, 5 + (part + 1) * _GROUPS) for part in range(3))
_DRAWS = 4000


@dataclass(frozen=True)
class ErrorTally(Tally):
    low: float
    span: float
    unit: str | None
    guess: float = 0.5
    spread: float = 0.125
    """Like the guess and like all examples' numbers, it is a share of the range."""

    @property
    def size(self) -> int:
        return len(_SCALES)

    @property
    def _reach(self) -> float:
        return min(max(_REACH * self.spread, 1e-6), 1)

    def of_example(self, predicted: float, true: float) -> Counts:
        error, off, said = np.clip(
            np.array([predicted - true, true - self.guess, predicted - self.guess]) / self._reach, -1, 1
        )
        group = np.eye(_GROUPS)[np.digitize(true - self.guess, _EDGES * self.spread) if self.spread > 0 else 0]
        return _SCALES * np.concatenate([[1, abs(error), error**2, abs(off), off**2], group, off * group, said * group])

    def typical(self, patients: float) -> Counts:
        known, unknown = np.random.default_rng(0).normal(0, self.spread / 2**0.5, (2, 200))
        return patients * np.mean(list(map(self.of_example, self.guess + known, self.guess + known + unknown)), axis=0)

    def scores(self, total: Counts, noise: float, classes: Sequence[str], ordered: bool = False) -> PrivateFigures:
        sums, noises, reach = total / _SCALES, noise / _SCALES, self._reach * self.span
        count = float(sums[_COUNT])
        if count <= CLEAR * noises[_COUNT]:
            return PrivateFigures(patients=count, measured_in=self.unit)
        random = np.random.default_rng(0)
        noisy = sums + noises * random.normal(size=(_DRAWS, self.size))
        sampled = noisy + _sampling(sums / count, random) * math.sqrt(count)

        def figure(score: Callable[[Counts], Counts]) -> Figure:
            (value,), alone, both = (score(rows / rows[:, :1].clip(1)) for rows in (sums[None], noisy, sampled))
            ends = np.quantile(np.append(both, value), [0.025, 0.975])
            margin = np.abs(np.quantile(alone, [0.025, 0.975]) - value).max()
            return Figure(value=value, margin=margin, interval=[min(ends[0], value), max(ends[1], value)])

        def variance(means: Counts) -> Counts:
            return (means[:, _GUESS_SQUARE] - means[:, _TRUE].sum(axis=1) ** 2).clip(1e-6)

        def figures(error: int, square: int) -> dict[MeasureKey, Figure]:
            found: dict[MeasureKey, Figure] = {
                "mae": figure(lambda means: reach * means[:, error].clip(0, 1)),
                "rmse": figure(lambda means: reach * np.sqrt(means[:, square].clip(0, 1))),
            }
            # R² divides by the variance, so that must stand clear of both the noise and the sampling.
            if count * variance(sums[None] / count)[0] > CLEAR * sampled[:, _GUESS_SQUARE].std():
                found["r2"] = figure(lambda means: 1 - means[:, square].clip(0, 1) / variance(means))
            return found

        groups = np.flatnonzero(sums[_SIZES] > 2 * CLEAR * noises[_SIZES])
        offsets = np.stack([sums[part][groups] / sums[_SIZES][groups] for part in (_TRUE, _PREDICTED)], axis=1)
        own = figures(_ERROR, _SQUARE)
        return PrivateFigures(
            patients=count,
            mae=own["mae"],
            rmse=own["rmse"],
            r2=own.get("r2"),
            measured_in=self.unit,
            largest_error=reach,
            constant_guess=figures(_GUESS_ERROR, _GUESS_SQUARE),
            plot=sorted((self.low + self.span * (self.guess + self._reach * offsets).clip(0, 1)).tolist()),
        )


def _sampling(means: Counts, random: np.random.Generator) -> Counts:
    """Draw how one patient's errors may differ from the mean.

    The sums give the variance of an error, but not that of its square. That is taken from the log-normal distribution
    with the same two moments, whose tail is heavy, as far as errors of at most 1 allow.
    """
    draws = np.zeros((_DRAWS, len(means)))
    for error, square in ((_ERROR, _SQUARE), (_GUESS_ERROR, _GUESS_SQUARE)):
        first = float(np.clip(means[error], 1e-6, 1))
        # The noise may hide the spread, so it is taken as at least that of normal errors.
        second = max(means[square], math.pi / 2 * first**2)
        fourth = min(second**2 * (second / first**2) ** 4, second)
        variances = np.array([second - first**2, max(fourth - second**2, 0)])
        draws[:, [error, square]] = random.normal(size=(_DRAWS, 1)) * np.sqrt(variances)
    return draws
