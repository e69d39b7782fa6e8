"""The metrics of classification: one confusion matrix over all classes, and kappa if the classes are ordered."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dopafed_common.tasks.class_metrics import ClassMetrics, ConfusionLayout, OneVsRest, known_mean
from dopafed_common.tasks.exact_scoring import ratio
from dopafed_common.tasks.private_scoring import (
    Z_95,
    Share,
    estimate_of,
    kappa_of,
    nearest_counts,
    quadratic_kappa,
    share_of,
)
from dopafed_common.tasks.scores import Floats, PrivateScores
from dopafed_common.tasks.task import Buffers, SurveyTable, Targets


class ClassificationMetrics(ClassMetrics):
    """Scores that take the classes as exclusive."""

    def main_measure(self, balanced: bool) -> str:
        return "balanced_accuracy" if balanced else "accuracy"

    def layout(self, classes: int, models: int, buffers: Buffers | None = None) -> ConfusionLayout:
        return _Layout(self.predictor, (float(np.float32(1 / classes)),) * classes, models)

    def survey(self, classes: Sequence[str]) -> SurveyTable:
        return SurveyTable(classes, lambda target: self.truth(target, len(classes)))

    def truth(self, targets: Targets, classes: int) -> Floats:
        return (np.arange(classes) == targets[..., None]).astype(np.float64)

    def accuracies(self, counted: OneVsRest) -> tuple[Floats, Floats]:
        return ratio(counted.hits.sum(axis=1), counted.having.sum(axis=1)), known_mean(counted.recalls)

    def own_scores(
        self, truth: Floats, named: NDArray[np.bool_], areas: Mapping[str, float | None], ordered: bool
    ) -> dict[str, Any]:
        confusion = truth.T @ named
        kappa = quadratic_kappa(confusion) if ordered else None
        return {"confusion": confusion.astype(int).tolist(), "kappa": kappa[0] if kappa else None}


class _Layout(ConfusionLayout):
    counts_answers = True

    @property
    def ranked(self) -> int:
        """With two classes, the second mirrors the first."""
        return 1 if self.classes == 2 else self.classes

    @property
    def confusion_shape(self) -> tuple[int, ...]:
        return self.classes, self.classes

    def cells(self, named: NDArray[np.bool_], target: Targets) -> tuple[Any, ...]:
        return target, named.argmax()

    def marks(self, target: Targets) -> tuple[NDArray[np.intp], Targets]:
        ranked = np.arange(self.ranked)
        return ranked, (ranked == target).astype(int)

    def fitted(self, confusion: Floats, answers: Floats) -> Floats:
        """Estimate the right and the wrong answers, each from all that tells of them, and then share them out."""
        fitted, is_right = np.zeros_like(confusion), np.eye(self.classes, dtype=bool)
        for place, cells in enumerate((is_right, ~is_right)):
            total, count = confusion[cells].sum(), cells.sum()
            total = (total + count * answers[place]) / (1 + count)
            fitted[cells] = nearest_counts(confusion[cells], total)
        return fitted

    def class_sizes(self, confusion: Floats) -> Floats:
        having = confusion.sum(axis=1)[: self.ranked]
        return np.stack([confusion.sum() - having, having], axis=1)

    def of_confusion(
        self, confusion: Floats, noise: float, areas: Sequence[Share | None], classes: Sequence[str], ordered: bool
    ) -> PrivateScores:
        def share(hits: float, count: float, rows: int) -> Share | None:
            right, wrong = (self._variance(rows * each, self.classes * each) for each in (1, self.classes - 1))
            return share_of(hits, count, right * noise**2, wrong * noise**2)

        recalls = [share(row[place], row.sum(), 1) for place, row in enumerate(confusion)]
        return PrivateScores(
            patients=float(confusion.sum()),
            confusion=confusion.round(2).tolist(),
            confusion_margin=Z_95 * noise,
            accuracy=estimate_of([share(confusion.trace(), confusion.sum(), self.classes)]),
            balanced_accuracy=estimate_of(recalls, left=self._left_in_the_mean(confusion) if all(recalls) else 1),
            auc=estimate_of(areas, same_patients=True),
            recall={name: estimate_of([recall]) for name, recall in zip(classes, recalls, strict=True)},
            kappa=kappa_of(confusion, noise, self._std) if ordered else None,
        )

    def _std(self, weights: Floats) -> float:
        """Return the standard deviation of a weighted sum of the fitted cells, in units of one noisy cell's."""
        is_right = np.eye(self.classes, dtype=bool)
        known = sum(weights[cells].sum() ** 2 / (1 + cells.sum()) for cells in (is_right, ~is_right))
        return float(np.sqrt((weights**2).sum() - known))

    def _left_in_the_mean(self, confusion: Floats) -> float:
        """Return the part of the recalls' noise that stays in their mean. They share the answers, so some cancels."""
        sizes = confusion.sum(axis=1)
        gradient = (np.eye(self.classes) - (confusion.diagonal() / sizes)[:, None]) / sizes[:, None]
        right = gradient.diagonal()
        known = right**2 / (1 + self.classes) + (gradient.sum(axis=1) - right) ** 2 / (1 + gradient.size - self.classes)
        return self._std(gradient) / float(np.sqrt((gradient**2).sum() - known.sum()))

    def _variance(self, cells: int, among: int) -> float:
        """Return the variance of a sum of cells, in units of one cell's. The count of all `among` lowers it."""
        return cells - cells**2 / (1 + among)
