"""Intervals for exact scores, from a bootstrap that draws whole patients.

A plain bootstrap sees no doubt in a class that was always right, and too little in a small one. So each draw gets one
more patient, who by the toss of a coin is as wrong or as right as a patient can be. For a single proportion, that is
the idea of the mid-p interval. A score without bounds has no worst case. It takes two copies of its most extreme
patient instead, since one who was not seen may be more extreme still. bench/intervals.py measures how often the
intervals hold the truth.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dopafed_common.tasks.figures import MEASURES
from dopafed_common.tasks.task import Outcomes, Task
from dopafed_common.tasks.weighted import Floats, effective_patients

_AT_ONCE = 100
_MAX_BLOCKS = 500


@dataclass(frozen=True)
class Resampled:
    """One score: its value, its bootstrap draws, and how far one more patient can lower and raise it."""

    value: float
    draws: Floats
    down: float
    up: float

    def interval(self, is_share: bool) -> tuple[float, float]:
        steps = extra_patients(len(self.draws))
        if is_share:
            # A patient moves a share by a part of its distance from 0 or 1, so it never passes either.
            lowered = self.draws * np.exp(steps.clip(max=0) * self.down / max(self.value, 1e-12))
            raised = 1 - (1 - self.draws) * np.exp(-steps.clip(min=0) * self.up / max(1 - self.value, 1e-12))
            moved = np.where(steps < 0, lowered, raised)
        else:
            moved = self.draws + steps * np.where(steps < 0, self.down, self.up)
        low, high = np.nanquantile(np.append(moved, self.value), [0.025, 0.975])
        return min(float(low), self.value), max(float(high), self.value)


Draws = dict[str, dict[str, Resampled]]
"""By model and by measure. A measure that the examples cannot give is left out."""


def extra_patients(count: int, seed: int = 1) -> Floats:
    """Return the weight of one more patient in each draw. It is negative for a patient who is wrong.

    The weights are exponential, as in Rubin's Bayesian bootstrap, and are spread evenly over their quantiles.
    """
    quantiles = np.random.default_rng(seed).permutation((np.arange(count) + 0.5) / count * 2 - 1)
    return -np.sign(quantiles) * np.log1p(-np.abs(quantiles))


def weightings(patients: NDArray[np.intp], resamples: int) -> Iterator[Floats]:
    """Yield rows of a weight for each example: first all alike, and then those of the draws."""
    known, owners = np.unique(patients, return_inverse=True)
    random, chances = np.random.default_rng(0), np.full(len(known), 1 / len(known))
    yield np.ones((1, len(owners)))
    for _ in range(resamples // _AT_ONCE):
        yield random.multinomial(len(known), chances, _AT_ONCE)[:, owners].astype(float)


def resampled(
    task: Task, wanted: Floats, patients: NDArray[np.intp], outcomes: Mapping[str, Outcomes], resamples: int = 2000
) -> Draws:
    """Score each model on the same draws."""
    return {name: _of_model(task, wanted, patients, own, resamples) for name, own in outcomes.items()}


def intervals(scores: Mapping[str, Resampled]) -> dict[str, list[float]]:
    """Return the 95% interval of each of a model's scores."""
    found = {}
    for measure, score in scores.items():
        about = MEASURES[measure]
        ends = np.array(score.interval(about.is_share))
        # An error is never below 0, and the other scores are never above 1.
        ends = ends.clip(min=0) if about.sign < 0 else ends.clip(max=1)
        found[measure] = [rounded(end, measure) for end in ends]
    return found


def rounded(value: float, measure: str) -> float:
    return round(float(value), 4) if MEASURES[measure].is_share else float(f"{value:.6g}")


def _of_model(
    task: Task, wanted: Floats, patients: NDArray[np.intp], outcomes: Outcomes, resamples: int
) -> dict[str, Resampled]:
    def scored(batches: Iterator[Floats]) -> dict[str, Floats]:
        parts = [task.weighted_scores(outcomes, wanted, weights) for weights in batches]
        return {measure: np.concatenate([part[measure] for part in parts]) for measure in parts[0]}

    drawn = scored(weightings(patients, resamples))
    has_unbounded = not all(MEASURES[measure].is_share for measure in drawn)
    tripled = scored(_each_tripled(patients)) if has_unbounded else {}
    by_class = task.leverage(outcomes, wanted, patients)
    (count,) = effective_patients(np.ones((len(patients), 1)), patients)
    found = {}
    for measure, values in drawn.items():
        value = float(values[0])
        if not np.isfinite(value):
            continue
        if measure in by_class:
            down, up = by_class[measure]
        elif MEASURES[measure].is_share:
            down, up = value / count, (1 - value) / count
        else:
            down, up = value - np.nanmin(tripled[measure]), np.nanmax(tripled[measure]) - value
        found[measure] = Resampled(value, values[1:], down, up)
    return found


def _each_tripled(patients: NDArray[np.intp]) -> Iterator[Floats]:
    """Yield weights in which one patient counts three times, or one block of them where they are many."""
    blocks = np.unique(patients, return_inverse=True)[1] % _MAX_BLOCKS
    for start in range(0, blocks.max() + 1, _AT_ONCE):
        yield 1.0 + 2 * (blocks == np.arange(start, start + _AT_ONCE)[:, None])
