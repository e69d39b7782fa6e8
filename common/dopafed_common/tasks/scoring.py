"""Exact scores of each class against the rest."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dopafed_common.data.categories import PRESENT, UNKNOWN
from dopafed_common.tasks.measures import curve
from dopafed_common.tasks.scores import Scores


class ByClass:
    def __init__(
        self,
        marks: NDArray[np.int64],
        probabilities: NDArray[np.float32],
        named: NDArray[np.bool_],
        classes: Sequence[str],
    ) -> None:
        """The arrays are images × classes. `marks` is the truth, and `named` is what the classifier decides."""
        from sklearn.metrics import auc, roc_curve  # It is slow to import, and only a test set needs it.

        self.recall: dict[str, float | None] = {}
        self.balanced: dict[str, float] = {}
        """The mean of recall and specificity, for each class that has examples with and without it."""
        self.accuracy: list[float | None] = []
        self.tables: list[list[int]] = []
        """True negatives, false positives, misses and hits."""
        self.intervals: dict[str, list[float]] = {}
        self.areas: dict[str, float | None] = dict.fromkeys(classes)
        self.curves: dict[str, list[list[float]]] = {}
        for place, name in enumerate(classes):
            known = marks[:, place] != UNKNOWN
            has, says = marks[known, place] == PRESENT, named[known, place]
            self.recall[name] = mean_of_known(says[has])
            self.accuracy.append(mean_of_known(says == has))
            self.tables.append(np.bincount(2 * has + says, minlength=4).tolist())
            if has.any():
                self.intervals[name] = _wilson(int(says[has].sum()), int(has.sum()))
            if has.any() and not has.all():
                self.balanced[name] = float(says[has].mean() + 1 - says[~has].mean()) / 2
                rates = roc_curve(has, probabilities[known, place])[:2]
                self.areas[name], self.curves[name] = float(auc(*rates)), curve(*rates)

    def scores(self, **others: Any) -> Scores:
        """`others` are the scores that a task works out in its own way."""
        area = mean_of_known(list(self.areas.values()))
        return Scores(auc=area, recall=self.recall, recall_interval=self.intervals, roc=self.curves, **others)


def _wilson(hits: int, count: int) -> list[float]:
    z = 1.959964
    reach = z * (hits * (count - hits) / count + z**2 / 4) ** 0.5
    return [round(max(hits + z**2 / 2 + side * reach, 0) / (count + z**2), 4) for side in (-1, 1)]


def mean_of_known(values: Sequence[float | None] | NDArray[np.bool_]) -> float | None:
    known = [value for value in values if value is not None]
    return float(np.mean(known)) if known else None
