"""Intervals for exact scores, from a bootstrap that draws whole patients."""

from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from dopafed_common.tasks.figures import MEASURES
from dopafed_common.tasks.task import Outcomes, Task

Draws = dict[str, dict[str, NDArray[np.float64]]]
"""By model and by measure, a score for each weighting."""
_AT_ONCE = 100
_SQUARED_Z = 1.959964**2


def weightings(patients: NDArray[np.intp], resamples: int) -> Iterator[NDArray[np.float64]]:
    """Rows of a weight for each example: first all alike, and then those of the draws."""
    known, owners = np.unique(patients, return_inverse=True)
    random, chances = np.random.default_rng(0), np.full(len(known), 1 / len(known))
    yield np.ones((1, len(owners)))
    for _ in range(resamples // _AT_ONCE):
        yield random.multinomial(len(known), chances, _AT_ONCE)[:, owners].astype(float)


def resampled(
    task: Task,
    wanted: NDArray[np.float64],
    patients: NDArray[np.intp],
    outcomes: Mapping[str, Outcomes],
    resamples: int = 2000,
) -> Draws:
    """Each model is scored on the same draws."""
    parts = [
        {name: task.weighted_scores(one, wanted, weights) for name, one in outcomes.items()}
        for weights in weightings(patients, resamples)
    ]
    return {
        name: {measure: np.concatenate([part[name][measure] for part in parts]) for measure in measures}
        for name, measures in parts[0].items()
    }


def intervals(draws: dict[str, NDArray[np.float64]], patients: int) -> dict[str, list[float]]:
    """A bootstrap sees no doubt in a perfect score, so an interval reaches at least as far as Wilson's for that."""
    found, perfect = {}, patients / (patients + _SQUARED_Z)
    for measure, values in draws.items():
        if np.isfinite(values[0]):
            low, high = np.nanquantile(values, [0.025, 0.975])
            low, high = (min(low, perfect), max(high, 1 - perfect)) if MEASURES[measure].is_share else (low, high)
            found[measure] = [rounded(min(low, values[0]), measure), rounded(max(high, values[0]), measure)]
    return found


def rounded(value: float, measure: str) -> float:
    return round(float(value), 4) if MEASURES[measure].is_share else float(f"{value:.6g}")
