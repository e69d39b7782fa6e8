"""Findings: an example has any number of the classes. Its target says of each that it is present, absent or unknown.

The recipe is that of classification. On six findings of the fracture data, every C from 0.25 to 1 gave the same mean
AUC to within 0.003.
"""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from scipy.special import logit

from dopafed_common.data.categories import ABSENT, PRESENT, UNKNOWN
from dopafed_common.data.read_options import IGNORE
from dopafed_common.data.records import Record
from dopafed_common.tasks.classes import ClassLabels, ClassPredictor, DecisionKeys
from dopafed_common.tasks.findings.metrics import FindingsMetrics
from dopafed_common.tasks.scores import Floats
from dopafed_common.tasks.task import PRIOR, Balance, Objective, Start, Targets, Task, TaskWords

if TYPE_CHECKING:
    from torch import Tensor

# The scale of the count of patients. The findings' counts share as much again, so an example's norm is at most 1.
_COUNT_SCALE = math.sqrt(0.5)
_CONFLICTS = {
    "ordered": "ordered: findings have no order; remove it",
    "class_weights": 'training.balance: a multi-label study takes only "thresholds"',
    "distillation": "distillation: teachers vote for one class of each image, so a multi-label study cannot distil",
}


class FindingsLabels(ClassLabels):
    """A label lists findings in one cell, or marks each in a column of its own."""

    def blank(self, classes: int) -> Targets:
        return np.full(classes, ABSENT)

    def columns(self, records: Sequence[Record], classes: Sequence[str], source: Path) -> list[Sequence[str]]:
        targets = np.reshape(self.targets(records, classes, source), (len(records), len(classes)))
        return [classes, *np.where(targets == UNKNOWN, IGNORE, targets.astype(str)).tolist()]


class FindingsObjective(Objective):
    """The cross-entropy of a sigmoid for each finding that is known. The statistics count patients and findings."""

    buffers = (PRIOR,)  # Learning that a finding is rare would use up the clipped gradients.

    def output_targets(self, target: Targets, outputs: int) -> Floats:
        return np.where(target == UNKNOWN, np.nan, target)

    def counts(self, target: Targets, classes: int) -> Floats:
        return _COUNT_SCALE * np.append(1, (target == PRESENT) / math.sqrt(classes))

    def patients(self, counts: Floats, noise: float) -> float:
        return max(float(counts[0]), noise) / _COUNT_SCALE

    def start(self, counts: Floats, noise: float, balance: Balance | None) -> Start:
        scale = _COUNT_SCALE / math.sqrt(len(counts) - 1)
        # A count that the noise hides is taken as large as the noise.
        having = np.maximum(counts[1:], noise) / scale
        without = np.maximum(self.patients(counts, noise) - having, noise / scale)
        final_buffers = {PRIOR: np.zeros_like(having)} if balance else {}
        return Start({PRIOR: logit(having / (having + without))}, final_buffers)


class FindingsPredictor(ClassPredictor):
    """Names each finding that reaches its threshold, which is 0.5 by default."""

    is_exclusive = False

    def probabilities(self, logits: "Tensor") -> "Tensor":
        return self._recalibrated(logits).sigmoid()

    def decide(self, probabilities: NDArray[np.float32]) -> NDArray[np.bool_]:
        return probabilities >= np.array(self._thresholds(), np.float32)

    def decide_in_export(self, probabilities: "Tensor") -> "Tensor":
        return probabilities >= probabilities.new_tensor(self._thresholds())

    def _thresholds(self) -> list[float]:
        return [one or 0.5 for one in self.keys.thresholds or [None]]


def make_task(keys: DecisionKeys) -> Task:
    """Return the task of findings with a model's thresholds and calibration, if it has any."""
    predictor = FindingsPredictor(keys)
    threshold = "its threshold, which is 50% unless one is shown" if keys.thresholds else "50%"
    return Task(
        name="findings",
        spelling={"multi_label": True, **keys.model_dump()},
        labels=FindingsLabels(keys, multi_label=True),
        objective=FindingsObjective(),
        metrics=FindingsMetrics(predictor),
        predictor=predictor,
        words=TaskWords(
            classes="Findings",
            facts=partial(predictor.facts, "Findings, any number to an image"),
            decision="Each finding from 0.5.",
            decision_on_page=f"The {{who}} names each finding that reaches {threshold}.",
            pass_over="none",
            confusion="Answers for each finding",
            confusion_columns=("rightly absent", "false alarms", "missed", "found"),
            about_scores=" The headline scores are means over the findings.",
        ),
        conflicts=_CONFLICTS,
    )
