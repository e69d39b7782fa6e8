"""Each image has exactly one of the classes."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from dopafed_common.data.categories import Target
from dopafed_common.data.records import Record
from dopafed_common.privacy.exact import Link
from dopafed_common.tasks.confusion import ConfusionTally
from dopafed_common.tasks.measures import quadratic_kappa
from dopafed_common.tasks.of_classes import OfClasses
from dopafed_common.tasks.private_scoring import (
    NINETY_FIVE,
    Counts,
    Share,
    estimate_of,
    kappa_of,
    nearest_counts,
    share_of,
)
from dopafed_common.tasks.scores import PrivateScores, Scores
from dopafed_common.tasks.scoring import ByClass, mean_of_known
from dopafed_common.tasks.task import CLASS_WEIGHTS, PRIOR, Balance, Buffers, TaskWords
from dopafed_common.tasks.weighted import Weighted, known_mean, ratio

if TYPE_CHECKING:
    from torch import Tensor

# docs/training.md says how these were chosen.
_WEIGHT_POWER = 0.5
# It is above 1, since clipping favours the common classes beyond their share.
_SHIFT = 1.25


class SingleLabel(OfClasses):
    name = "single label"
    spelling: Mapping[str, Any] = MappingProxyType({})
    study_format = 1
    link: Link = "softmax"
    words = TaskWords(
        classes="Classes",
        in_review="Classes",
        decision="The class with the largest probability.",
        pass_over="ignore",
        confusion="Confusion matrix: the true class, by the answer",
        reweighted=", weighted to its own mix of classes",
    )

    def label_columns(
        self, records: Sequence[Record], classes: Sequence[str], source: Path
    ) -> tuple[Sequence[str], list[list[str]]]:
        return ["label"], [[str(record.label)] for record in records]

    def wanted(self, target: NDArray[np.int64], classes: int) -> NDArray[np.float64]:
        return (np.arange(classes) == target).astype(np.float64)

    def probabilities(self, logits: "Tensor") -> "Tensor":
        if not self.calibration:
            return logits.softmax(1)
        each = self.recalibrated(logits.softmax(1).clamp(1e-7, 1 - 1e-7).logit()).sigmoid()
        return each / each.sum(dim=1, keepdim=True)

    def decide(self, probabilities: NDArray[np.float32]) -> NDArray[np.bool_]:
        return np.eye(probabilities.shape[1], dtype=bool)[self.ranking(probabilities, np.float32).argmax(axis=1)]

    def ranking(self, probabilities: Any, array: Callable[..., Any]) -> Any:
        """A class with a threshold comes before the others from there on, and after them below it."""
        if not self.thresholds:
            return probabilities
        limits, has = (
            array([one or 0.0 for one in self.thresholds]),
            array([1.0 * bool(one) for one in self.thresholds]),
        )
        return probabilities + has * (4 * (probabilities >= limits) - 2)

    def named(self, probabilities: "Tensor") -> "Tensor":
        ranks = self.ranking(probabilities, probabilities.new_tensor)
        return ranks == ranks.amax(dim=1, keepdim=True)

    def counts(self, target: NDArray[np.int64], classes: int) -> NDArray[np.float64]:
        return self.wanted(target, classes)

    def counted(self, classes: int) -> int:
        return classes

    def shares(self, counts: NDArray[np.float64], noise: float) -> NDArray[np.float64]:
        return np.maximum(counts, noise) / np.maximum(counts, noise).sum()

    def buffers_in_training(self, shares: NDArray[np.float64], balance: Balance | None) -> Buffers:
        if balance != "weights":
            return {}
        weights = shares**-_WEIGHT_POWER
        return {PRIOR: np.log(shares), CLASS_WEIGHTS: weights / (weights * shares).sum()}

    def buffers_in_use(self, shares: NDArray[np.float64], balance: Balance) -> Buffers:
        return {PRIOR: ((balance == "weights") - _SHIFT) * np.log(shares)}

    def tally(self, classes: int, classifiers: int, *, counts_answers: bool = True) -> ConfusionTally:
        return _ClassTally(classes, classifiers, counts_answers, moves_edges=counts_answers)

    def score(
        self,
        probabilities: NDArray[np.float32],
        targets: Sequence[Target],
        classes: Sequence[str],
        source: str,
        ordered: bool = False,
    ) -> Scores:
        marks, named = np.eye(len(classes), dtype=int)[np.asarray(targets)], self.decide(probabilities)
        by_class, confusion = ByClass(marks, probabilities, named, classes), marks.T @ named
        kappa = quadratic_kappa(confusion.astype(float)) if ordered else None
        return by_class.scores(
            source=source,
            images=len(marks),
            accuracy=float(confusion.trace() / len(marks)),
            balanced_accuracy=mean_of_known([by_class.recall[name] for name in by_class.balanced]),
            kappa=kappa[0] if kappa else None,
            confusion=confusion.tolist(),
        )

    def of_weighted(self, weighted: Weighted) -> dict[str, NDArray[np.float64]]:
        return {
            "accuracy": ratio(weighted.hits.sum(axis=1), weighted.having.sum(axis=1)),
            "balanced_accuracy": known_mean(weighted.recalls),
            "auc": known_mean(weighted.areas),
        }

    def mix_weights(self, wanted: NDArray[np.float64], like: NDArray[np.float64]) -> NDArray[np.float64]:
        return wanted @ (like.sum(axis=0) / np.maximum(wanted.sum(axis=0), 1))

    def usual_logits(self, wanted: NDArray[np.float64]) -> NDArray[np.float64]:
        counts = wanted.sum(axis=0) + 0.5
        return np.log(counts / counts.sum())

    def main_measure(self, balance: Balance | None) -> str:
        return "balanced_accuracy" if balance else "accuracy"

    def confidence(self, probabilities: NDArray[np.float64], targets: NDArray[np.int64]) -> NDArray[np.float64]:
        is_true = np.eye(probabilities.shape[1], dtype=bool)[targets]
        return np.log(probabilities[is_true] / (probabilities * ~is_true).sum(axis=1))


class _ClassTally(ConfusionTally):
    @property
    def ranked(self) -> int:
        """With two classes, the second mirrors the first."""
        return 1 if self.classes == 2 else self.classes

    @property
    def confusion_shape(self) -> tuple[int, ...]:
        return self.classes, self.classes

    def cells(self, named: NDArray[np.bool_], target: NDArray[np.int64]) -> tuple[Any, ...]:
        return target, named.argmax()

    def marks(self, target: NDArray[np.int64]) -> tuple[NDArray[np.intp], NDArray[np.int64]]:
        ranked = np.arange(self.ranked)
        return ranked, (ranked == target).astype(int)

    def fitted(self, confusion: Counts, answers: Counts | None) -> Counts:
        """The right and the wrong answers are each estimated from all that tells of them, and then shared out."""
        fitted, is_right = np.zeros_like(confusion), np.eye(self.classes, dtype=bool)
        for place, cells in enumerate((is_right, ~is_right)):
            total, count = confusion[cells].sum(), cells.sum()
            total = total if answers is None else (total + count * answers[place]) / (1 + count)
            fitted[cells] = nearest_counts(confusion[cells], total)
        return fitted

    def class_sizes(self, confusion: Counts) -> Counts:
        having = confusion.sum(axis=1)[: self.ranked]
        return np.stack([confusion.sum() - having, having], axis=1)

    def of_confusion(
        self, confusion: Counts, noise: float, areas: Sequence[Share | None], classes: Sequence[str], ordered: bool
    ) -> PrivateScores:
        def share(hits: float, count: float, rows: int) -> Share | None:
            right, wrong = (self._variance(rows * each, self.classes * each) for each in (1, self.classes - 1))
            return share_of(hits, count, right * noise**2, wrong * noise**2)

        recalls = [share(row[place], row.sum(), 1) for place, row in enumerate(confusion)]
        return PrivateScores(
            patients=float(confusion.sum()),
            confusion=confusion.round(2).tolist(),
            confusion_margin=NINETY_FIVE * noise,
            accuracy=estimate_of([share(confusion.trace(), confusion.sum(), self.classes)]),
            balanced_accuracy=estimate_of(recalls, left=self._left_in_the_mean(confusion) if all(recalls) else 1),
            auc=estimate_of(areas, same_patients=True),
            recall={name: estimate_of([recall]) for name, recall in zip(classes, recalls, strict=True)},
            kappa=kappa_of(confusion, noise, self._deviation) if ordered else None,
        )

    def _deviation(self, weights: Counts) -> float:
        """Of a weighted sum of the fitted cells, in units of one noisy cell's."""
        is_right = np.eye(self.classes, dtype=bool)
        known = sum(weights[cells].sum() ** 2 / (1 + cells.sum()) for cells in (is_right, ~is_right))
        return float(np.sqrt((weights**2).sum() - self.counts_answers * known))

    def _left_in_the_mean(self, confusion: Counts) -> float:
        """The recalls share the right and the wrong answers out among them, so their errors partly cancel."""
        sizes = confusion.sum(axis=1)
        slopes = (np.eye(self.classes) - (confusion.diagonal() / sizes)[:, None]) / sizes[:, None]
        right = slopes.diagonal()
        known = right**2 / (1 + self.classes) + (slopes.sum(axis=1) - right) ** 2 / (1 + slopes.size - self.classes)
        return self._deviation(slopes) / float(np.sqrt((slopes**2).sum() - self.counts_answers * known.sum()))

    def _variance(self, cells: int, among: int) -> float:
        """Of the sum of some cells, in units of one cell's. Counting the sum of all `among` by itself lowers it."""
        return cells - self.counts_answers * cells**2 / (1 + among)
