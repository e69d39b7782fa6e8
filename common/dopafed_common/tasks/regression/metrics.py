"""The metrics of regression: the model's errors, beside those of a constant guess.

A number has three forms: its value, its target and the probability that stands for it. Each is a linear function of
the number's *share*, which is its place in the study's range, from 0 to 1.

Errors are small against the range, and noise would drown them. So the private evaluation measures them in a few times
the spread that the statistics found, which the model carries, and a larger error counts as that large. For the plot, an
example also adds to one of a few groups by its true value.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import Field
from scipy.special import expit

from dopafed_common.data.categories import Target
from dopafed_common.schema import unset
from dopafed_common.tasks.exact_scoring import ratio
from dopafed_common.tasks.private_scoring import MIN_SIGNAL_TO_NOISE
from dopafed_common.tasks.scores import Exact, ExactScores, Figure, Floats, Levels, Measure, Noisy, NoisyScores, Plot
from dopafed_common.tasks.task import PRIOR, Buffers, CountsLayout, Metrics, Outcomes, SurveyTable, Targets

STEPS = 2**30
"""A target is a whole number of these parts of the range."""
SPREAD = "spread"
"""The buffer that holds the numbers' standard deviation, as a share, which the statistics have estimated."""
_MARGIN = 0.05
"""The range ends this far from a sigmoid's 0 and 1, which no logit reaches."""
_REACH = 4
"""The largest error that is counted in full, in spreads."""
_EDGES = np.array([-1.0, -0.33, 0.33, 1.0])
_GROUPS = len(_EDGES) + 1
# Each part's share of the vector's squared length: the count, the error and its square, the same for the guess, and
# then in one group the count, the true value and the prediction. The last two are from the guess.
_SCALES = np.sqrt(np.repeat([0.08, 0.2, 0.25, 0.1, 0.15, 0.04, 0.1, 0.08], [1] * 5 + [_GROUPS] * 3))
_COUNT, _ERROR, _SQUARE, _GUESS_ERROR, _GUESS_SQUARE = range(5)
_SIZES, _TRUE, _PREDICTED = (slice(5 + part * _GROUPS, 5 + (part + 1) * _GROUPS) for part in range(3))
_DRAWS = 4000
_PLOTTED = 10
_MEASURES = {
    "mae": Measure("Mean absolute error", ",.4g", -1, is_share=False, has_unit=True),
    "rmse": Measure("RMSE", ",.4g", -1, is_share=False, has_unit=True),
    "r2": Measure("R²", ".3f", is_share=False, guess=0.0),
}
_Key = Literal["mae", "rmse", "r2"]
_Groups = Annotated[
    list[Annotated[list[float], Field(min_length=2, max_length=4)]], Field(max_length=100, exclude_if=unset)
]
"""For groups of examples: the mean true value, the mean prediction and, if they are known, its deciles 1 and 9."""


class Scale(NamedTuple):
    """A study's range and unit."""

    low: float
    span: float
    unit: str | None = None

    def value(self, share: Any) -> Any:
        """Return the number at this share of the range."""
        return self.low + self.span * share


def probability_of(share: Any) -> Any:
    """Return the output that stands for this share of the range."""
    return _MARGIN + (1 - 2 * _MARGIN) * share


def share_of_range(probability: Any) -> Any:
    """Return the share of the range that an output stands for."""
    return ((probability - _MARGIN) / (1 - 2 * _MARGIN)).clip(0, 1)


class RegressionScores(ExactScores):
    """Exact errors of a predicted number."""

    measures = _MEASURES

    mae: Exact = None
    rmse: Exact = None
    r2: Exact = None
    constant_guess: Annotated[dict[_Key, float], Field(exclude_if=unset)] = Field(default={})
    plot: _Groups = Field(default=[])

    def details(self) -> dict[str, str]:
        return self.in_words(self.constant_guess, "a constant guess")

    def remarks(self) -> str:
        return "The constant guess is the best one for these examples: their median, or for RMSE their mean."

    def plots(self) -> list[Plot]:
        return _plots(self.plot, self.measured_in)


class NoisyRegressionScores(NoisyScores):
    """Noisy errors of a predicted number."""

    measures = _MEASURES
    exact = RegressionScores

    mae: Noisy = None
    rmse: Noisy = None
    r2: Noisy = None
    largest_error: Exact = None
    """A larger error counts as this large."""
    constant_guess: Annotated[dict[_Key, Figure], Field(exclude_if=unset)] = Field(default={})
    plot: _Groups = Field(default=[])

    def details(self) -> dict[str, str]:
        return self.in_words(self.constant_guess, "a constant guess")

    def remarks(self) -> str:
        if self.largest_error is None:
            return super().remarks()
        largest = _MEASURES["mae"].in_words(self.largest_error, self.measured_in)
        return (
            f"{super().remarks()} An error above {largest} counts as that much. "
            "The constant guess is the noisy median of training."
        )

    def plots(self) -> list[Plot]:
        return _plots(self.plot, self.measured_in)


def _plots(groups: Sequence[Sequence[float]], unit: str | None) -> list[Plot]:
    if len(groups) < 2:
        return []
    names = ("the mean prediction", "one in ten is lower", "one in ten is higher")[: min(map(len, groups)) - 1]
    lines = {name: [(group[0], group[place]) for group in groups] for place, name in enumerate(names, 1)}
    low, high = min(map(min, groups)), max(map(max, groups))
    if high == low:
        high = low + max(abs(low), 1)
    lines["without error"] = [(low, low), (high, high)]
    ending = f", in {unit}" if unit else ""
    title = "Predicted against true values, in groups by the true value"
    return [Plot(title, f"True{ending}", f"Predicted{ending}", high, high, lines, {"without error"}, low)]


@dataclass(frozen=True)
class RegressionMetrics(Metrics):
    """The mean absolute error, the RMSE and R²."""

    scale: Scale
    exact = RegressionScores
    noisy = NoisyRegressionScores

    def layout(self, classes: int, models: int, buffers: Buffers | None = None) -> "ErrorLayout":
        if not buffers:
            return ErrorLayout(self.scale)
        return ErrorLayout(self.scale, float(share_of_range(expit(buffers[PRIOR][0]))), float(buffers[SPREAD][0]))

    def survey(self, classes: Sequence[str]) -> SurveyTable:
        edges = self.scale.value(np.linspace(0, 1, _PLOTTED + 1))
        names = [f"{classes[0][:400]} {low:.10g} to {high:.10g}" for low, high in itertools.pairwise(edges)]
        return SurveyTable(
            names, lambda target: np.eye(_PLOTTED)[min((int(target) + 1) * _PLOTTED // STEPS, _PLOTTED - 1)]
        )

    def score(
        self, outcomes: Outcomes, targets: Sequence[Target], classes: Sequence[str], source: str, ordered: bool = False
    ) -> RegressionScores:
        found = self.weighted_scores(outcomes, np.asarray(targets), np.ones((1, len(targets))))
        known: dict[str, Any] = {key: float(value) for key, (value,) in found.items() if np.isfinite(value)}
        true = self.scale.value(np.array(targets, float) / STEPS)
        predicted = self.scale.value(share_of_range(outcomes[:, 0].astype(float)))
        plot = []
        for group in np.array_split(np.argsort(true, kind="stable"), min(_PLOTTED, len(true))):
            deciles = np.quantile(predicted[group], [0.1, 0.9]).tolist()
            plot.append([float(true[group].mean()), float(predicted[group].mean()), *deciles])
        return RegressionScores(
            source=source,
            images=len(true),
            measured_in=self.scale.unit,
            constant_guess={"mae": float(np.abs(true - np.median(true)).mean()), "rmse": float(true.std()), "r2": 0.0},
            plot=plot,
            **known,
        )

    def weighted_scores(self, outcomes: Outcomes, targets: Targets, weights: Floats) -> dict[str, Floats]:
        shares, total = targets / STEPS, weights.sum(axis=1)
        true = self.scale.span * (shares - shares[0])
        errors = self.scale.span * (share_of_range(outcomes[:, 0].astype(float)) - shares)
        mae, square, mean, second = (ratio(weights @ one, total) for one in (abs(errors), errors**2, true, true**2))
        return {"mae": mae, "rmse": np.sqrt(square), "r2": 1 - ratio(square, second - mean**2)}


@dataclass(frozen=True)
class ErrorLayout(CountsLayout):
    """Sums of errors, scaled so that one example's vector has a norm of at most 1."""

    scale: Scale
    guess: float = 0.5
    spread: float = 0.125
    """Like the guess, the spread is a share of the range."""

    @property
    def size(self) -> int:
        return len(_SCALES)

    @property
    def _reach(self) -> float:
        return min(max(_REACH * self.spread, 1e-6), 1)

    def row(self, outcome: Outcomes, target: Targets) -> Floats:
        return self.of_example(share_of_range(outcome[0]), int(target) / STEPS)

    def of_example(self, predicted: float, true: float) -> Floats:
        """Return the row for a predicted and a true number, both as shares of the range."""
        error, off, said = np.clip(
            np.array([predicted - true, true - self.guess, predicted - self.guess]) / self._reach, -1, 1
        )
        group = np.eye(_GROUPS)[np.digitize(true - self.guess, _EDGES * self.spread) if self.spread > 0 else 0]
        return _SCALES * np.concatenate([[1, abs(error), error**2, abs(off), off**2], group, off * group, said * group])

    def typical(self, patients: float) -> Floats:
        known, unknown = np.random.default_rng(0).normal(0, self.spread / 2**0.5, (2, 200))
        return patients * np.mean(list(map(self.of_example, self.guess + known, self.guess + known + unknown)), axis=0)

    def scores(
        self, total: Floats, noise: float, classes: Sequence[str], ordered: bool = False, levels: Levels | None = None
    ) -> NoisyRegressionScores:
        sums, noises, reach = total / _SCALES, noise / _SCALES, self._reach * self.scale.span
        count = float(sums[_COUNT])
        if count <= MIN_SIGNAL_TO_NOISE * noises[_COUNT]:
            return NoisyRegressionScores(patients=count, measured_in=self.scale.unit)
        random = np.random.default_rng(0)
        noisy = sums + noises * random.normal(size=(_DRAWS, self.size))
        sampled = noisy + _sampling(sums / count, random) * math.sqrt(count)

        def figure(score: Callable[[Floats], Floats]) -> Figure:
            (value,), alone, both = (score(rows / rows[:, :1].clip(1)) for rows in (sums[None], noisy, sampled))
            ends = np.quantile(np.append(both, value), [0.025, 0.975])
            margin = np.abs(np.quantile(alone, [0.025, 0.975]) - value).max()
            return Figure(value=value, margin=margin, interval=[min(ends[0], value), max(ends[1], value)])

        def variance(means: Floats) -> Floats:
            return (means[:, _GUESS_SQUARE] - means[:, _TRUE].sum(axis=1) ** 2).clip(1e-6)

        def figures(error: int, square: int) -> dict[_Key, Figure]:
            found: dict[_Key, Figure] = {
                "mae": figure(lambda means: reach * means[:, error].clip(0, 1)),
                "rmse": figure(lambda means: reach * np.sqrt(means[:, square].clip(0, 1))),
            }
            # R² divides by the variance, so that must stand clear of both the noise and the sampling.
            if count * variance(sums[None] / count)[0] > MIN_SIGNAL_TO_NOISE * sampled[:, _GUESS_SQUARE].std():
                found["r2"] = figure(lambda means: 1 - means[:, square].clip(0, 1) / variance(means))
            return found

        groups = np.flatnonzero(sums[_SIZES] > 2 * MIN_SIGNAL_TO_NOISE * noises[_SIZES])
        offsets = np.stack([sums[part][groups] / sums[_SIZES][groups] for part in (_TRUE, _PREDICTED)], axis=1)
        own = figures(_ERROR, _SQUARE)
        return NoisyRegressionScores(
            patients=count,
            mae=own["mae"],
            rmse=own["rmse"],
            r2=own.get("r2"),
            measured_in=self.scale.unit,
            largest_error=reach,
            constant_guess=figures(_GUESS_ERROR, _GUESS_SQUARE),
            plot=sorted((self.scale.value((self.guess + self._reach * offsets).clip(0, 1))).tolist()),
        )


def _sampling(means: Floats, random: np.random.Generator) -> Floats:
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
