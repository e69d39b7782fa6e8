"""The metrics of findings. Each finding has a table of two by two, and the headline scores are means over those."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from dopafed_common.data.categories import PRESENT, UNKNOWN
from dopafed_common.tasks.class_metrics import ClassMetrics, ConfusionLayout, OneVsRest, known_mean
from dopafed_common.tasks.exact_scoring import ratio
from dopafed_common.tasks.private_scoring import Z_95, Share, estimate_of, nearest_counts, share_of
from dopafed_common.tasks.scores import Floats, PrivateScores
from dopafed_common.tasks.task import PRIOR, Buffers, SurveyTable, Targets


class FindingsMetrics(ClassMetrics):
    """Scores that take each finding by itself, among the examples of which it is known."""

    def main_measure(self, balanced: bool) -> str:
        return "auc"

    def layout(self, classes: int, models: int, buffers: Buffers | None = None) -> ConfusionLayout:
        guess = expit(buffers[PRIOR]) if buffers else np.full(classes, 1 / classes, np.float32)
        return _Layout(self.predictor, tuple(guess.tolist()), models)

    def survey(self, classes: Sequence[str]) -> SurveyTable:
        return SurveyTable(classes, lambda target: 1.0 * (target == PRESENT), len(classes) ** -0.5)

    def truth(self, targets: Targets, classes: int) -> Floats:
        return np.where(targets == UNKNOWN, np.nan, targets)

    def accuracies(self, counted: OneVsRest) -> tuple[Floats, Floats]:
        each = ratio(counted.hits + counted.rightly_absent, counted.having + counted.without)
        return known_mean(each), known_mean(counted.recalls, counted.specificities)

    def own_scores(
        self, truth: Floats, named: NDArray[np.bool_], areas: Mapping[str, float | None], ordered: bool
    ) -> dict[str, Any]:
        cells = [((truth == has) & (named == says)).sum(axis=0) for has in (0, 1) for says in (False, True)]
        return {"confusion": np.transpose(cells).tolist(), "auc_by_finding": dict(areas)}


class _Layout(ConfusionLayout):
    """A finding that is unknown adds nothing."""

    counts_answers = False  # A sum over a table of two by two has little noise.

    @property
    def ranked(self) -> int:
        return self.classes

    @property
    def confusion_shape(self) -> tuple[int, ...]:
        return self.classes, 2, 2

    def cells(self, named: NDArray[np.bool_], target: Targets) -> tuple[Any, ...]:
        known, has = self.marks(target)
        return known, has, named[known].astype(int)

    def marks(self, target: Targets) -> tuple[NDArray[np.intp], Targets]:
        known = np.flatnonzero(target != UNKNOWN)
        return known, target[known]

    def fitted(self, confusion: Floats, answers: Floats) -> Floats:
        return np.array([nearest_counts(table, table.sum()) for table in confusion])

    def class_sizes(self, confusion: Floats) -> Floats:
        return confusion.sum(axis=2)

    def of_confusion(
        self, confusion: Floats, noise: float, areas: Sequence[Share | None], classes: Sequence[str], ordered: bool
    ) -> PrivateScores:
        def share(hits: float, count: float, rows: int) -> Share | None:
            return share_of(hits, count, rows * noise**2, rows * noise**2)

        recalls = [[share(row[has], row.sum(), 1) for has, row in enumerate(table)] for table in confusion]
        return PrivateScores(
            patients=float(confusion.sum()) / len(classes),
            confusion=confusion.reshape(-1, 4).round(2).tolist(),
            confusion_margin=Z_95 * noise,
            accuracy=estimate_of([share(table.trace(), table.sum(), 2) for table in confusion], same_patients=True),
            balanced_accuracy=estimate_of([recall for pair in recalls for recall in pair], same_patients=True),
            auc=estimate_of(areas, same_patients=True),
            recall={name: estimate_of(pair[1:]) for name, pair in zip(classes, recalls, strict=True)},
            auc_by_finding={name: estimate_of([area]) for name, area in zip(classes, areas, strict=True)},
        )
