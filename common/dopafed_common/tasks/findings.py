"""An image has any number of the classes, which are then called findings. Of some it may be unknown."""

import math
from collections.abc import Sequence
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, logit

from dopafed_common.data.categories import PRESENT, UNKNOWN, Target, targets_of
from dopafed_common.data.read_options import IGNORE
from dopafed_common.data.records import Record
from dopafed_common.privacy.exact import Link
from dopafed_common.tasks.confusion import ConfusionTally
from dopafed_common.tasks.of_classes import OfClasses
from dopafed_common.tasks.private_scoring import NINETY_FIVE, Counts, Share, estimate_of, nearest_counts, share_of
from dopafed_common.tasks.scores import PrivateScores, Scores
from dopafed_common.tasks.scoring import ByClass, mean_of_known
from dopafed_common.tasks.task import PRIOR, Balance, Buffers, TaskWords
from dopafed_common.tasks.weighted import Weighted, known_mean, ratio

if TYPE_CHECKING:
    from torch import Tensor

# The scale of the count of patients. The findings' counts share as much again, so an image's are never longer than 1.
_COUNT_SCALE = math.sqrt(0.5)


class MultiLabel(OfClasses):
    name = "findings"
    spelling = MappingProxyType({"multi_label": True})
    study_format = 3
    conflicts = MappingProxyType(
        {
            "ordered": "ordered: findings have no order; remove it",
            "class_weights": 'training.balance: a multi-label study takes only "thresholds"',
            "distillation": (
                "distillation: teachers vote for one class of each image, so a multi-label study cannot distil"
            ),
        }
    )
    multi_label = True
    link: Link = "sigmoid"
    starts_from_shares = True  # Learning that a finding is rare would use up the clipped gradients.
    words = TaskWords(
        classes="Findings",
        in_review="Findings, any number to an image",
        decision="Each finding from 0.5.",
        pass_over="none",
        confusion="Answers for each finding",
        confusion_columns=("rightly absent", "false alarms", "missed", "found"),
        about_scores=" The headline scores are means over the findings.",
    )

    def label_columns(
        self, records: Sequence[Record], classes: Sequence[str], source: Path
    ) -> tuple[Sequence[str], list[list[str]]]:
        targets = np.reshape(targets_of(records, classes, source), (len(records), len(classes)))
        return classes, np.where(targets == UNKNOWN, IGNORE, targets.astype(str)).tolist()

    def wanted(self, target: NDArray[np.int64], classes: int) -> NDArray[np.float64]:
        return np.where(target == UNKNOWN, np.nan, target)

    def probabilities(self, logits: "Tensor") -> "Tensor":
        return self.recalibrated(logits).sigmoid()

    def decide(self, probabilities: NDArray[np.float32]) -> NDArray[np.bool_]:
        return probabilities >= np.array([one or 0.5 for one in self.thresholds or [None]], np.float32)

    def named(self, probabilities: "Tensor") -> "Tensor":
        return probabilities >= probabilities.new_tensor([one or 0.5 for one in self.thresholds or [None]])

    def guess(self, prior: NDArray[np.floating] | None, classes: int) -> NDArray[np.float32]:
        return super().guess(prior, classes) if prior is None else expit(prior)

    def counts(self, target: NDArray[np.int64], classes: int) -> NDArray[np.float64]:
        return _COUNT_SCALE * np.append(1, (target == PRESENT) / math.sqrt(classes))

    def counted(self, classes: int) -> int:
        return 1 + classes

    def patients(self, counts: NDArray[np.float64], noise: float) -> float:
        return max(float(counts[0]), noise) / _COUNT_SCALE

    def shares(self, counts: NDArray[np.float64], noise: float) -> NDArray[np.float64]:
        scale = _COUNT_SCALE / math.sqrt(len(counts) - 1)
        having = np.maximum(counts[1:], noise) / scale
        return having / (having + np.maximum(self.patients(counts, noise) - having, noise / scale))

    def buffers_in_training(self, shares: NDArray[np.float64], balance: Balance | None) -> Buffers:
        return {PRIOR: logit(shares)}

    def buffers_in_use(self, shares: NDArray[np.float64], balance: Balance) -> Buffers:
        return {PRIOR: np.zeros_like(shares)}

    def tally(self, classes: int, classifiers: int, *, counts_answers: bool = True) -> ConfusionTally:
        return _FindingTally(classes, classifiers, moves_edges=counts_answers)  # Its small tables count no answers.

    def score(
        self,
        probabilities: NDArray[np.float32],
        targets: Sequence[Target],
        classes: Sequence[str],
        source: str,
        ordered: bool = False,
    ) -> Scores:
        by_class = ByClass(np.asarray(targets), probabilities, self.decide(probabilities), classes)
        return by_class.scores(
            source=source,
            images=len(targets),
            accuracy=mean_of_known(by_class.accuracy),
            balanced_accuracy=mean_of_known(list(by_class.balanced.values())),
            auc_by_finding=by_class.areas,
            confusion=by_class.tables,
        )

    def of_weighted(self, weighted: Weighted) -> dict[str, NDArray[np.float64]]:
        return {
            "accuracy": known_mean(ratio(weighted.hits + weighted.rightly_absent, weighted.having + weighted.without)),
            "balanced_accuracy": known_mean(weighted.recalls, weighted.specificities),
            "auc": known_mean(weighted.areas),
        }

    def usual_logits(self, wanted: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.log(((wanted == 1).sum(axis=0) + 0.5) / ((wanted == 0).sum(axis=0) + 0.5))

    def main_measure(self, balance: Balance | None) -> str:
        return "auc"

    def confidence(self, probabilities: NDArray[np.float64], targets: NDArray[np.int64]) -> NDArray[np.float64]:
        odds = np.log(probabilities / (1 - probabilities).clip(1e-7))
        return (np.where(targets == PRESENT, odds, -odds) * (targets != UNKNOWN)).mean(axis=1)


class _FindingTally(ConfusionTally):
    """Each finding has a table of its own. A finding that is unknown adds nothing."""

    @property
    def ranked(self) -> int:
        return self.classes

    @property
    def confusion_shape(self) -> tuple[int, ...]:
        return self.classes, 2, 2

    def cells(self, named: NDArray[np.bool_], target: NDArray[np.int64]) -> tuple[Any, ...]:
        known, has = self.marks(target)
        return known, has, named[known].astype(int)

    def marks(self, target: NDArray[np.int64]) -> tuple[NDArray[np.intp], NDArray[np.int64]]:
        known = np.flatnonzero(target != UNKNOWN)
        return known, target[known]

    def fitted(self, confusion: Counts, answers: Counts | None) -> Counts:
        return np.array([nearest_counts(table, table.sum()) for table in confusion])

    def class_sizes(self, confusion: Counts) -> Counts:
        return confusion.sum(axis=2)

    def of_confusion(
        self, confusion: Counts, noise: float, areas: Sequence[Share | None], classes: Sequence[str], ordered: bool
    ) -> PrivateScores:
        def share(hits: float, count: float, rows: int) -> Share | None:
            return share_of(hits, count, rows * noise**2, rows * noise**2)

        recalls = [[share(row[has], row.sum(), 1) for has, row in enumerate(table)] for table in confusion]
        return PrivateScores(
            patients=float(confusion.sum()) / len(classes),
            confusion=confusion.reshape(-1, 4).round(2).tolist(),
            confusion_margin=NINETY_FIVE * noise,
            accuracy=estimate_of([share(table.trace(), table.sum(), 2) for table in confusion], same_patients=True),
            balanced_accuracy=estimate_of([recall for pair in recalls for recall in pair], same_patients=True),
            auc=estimate_of(areas, same_patients=True),
            recall={name: estimate_of(pair[1:]) for name, pair in zip(classes, recalls, strict=True)},
            auc_by_finding={name: estimate_of([area]) for name, area in zip(classes, areas, strict=True)},
        )
