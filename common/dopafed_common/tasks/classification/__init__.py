"""Classification: each example has exactly one of the classes. Its target is the index of that class."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from dopafed_common.privacy.exact import Link
from dopafed_common.tasks.classes import ClassLabels, ClassPredictor, DecisionKeys
from dopafed_common.tasks.classification.metrics import ClassificationMetrics
from dopafed_common.tasks.scores import Floats
from dopafed_common.tasks.task import CLASS_WEIGHTS, PRIOR, Balance, Objective, Start, Targets, Task, TaskWords

if TYPE_CHECKING:
    from torch import Tensor

# Five-fold validation on the training split of aptos chose these. They are not tuned by patient, or for `cnn`.
_WEIGHT_POWER = 0.5
# It is above 1, since clipping favours the common classes beyond their share.
_SHIFT = 1.25
_BY_THRESHOLDS = (
    "This {who} names a class with a threshold only when the class reaches it, and otherwise the likeliest of the "
    "other classes. So the answer need not be the class with the highest score."
)


class ClassificationObjective(Objective):
    """The cross-entropy of a softmax. The statistics count each class."""

    link: Link = "softmax"
    balanced_buffers = PRIOR, CLASS_WEIGHTS

    def output_targets(self, target: Targets, outputs: int) -> Floats:
        return (np.arange(outputs) == target).astype(np.float64)

    def counts(self, target: Targets, classes: int) -> Floats:
        return self.output_targets(target, classes)

    def start(self, counts: Floats, noise: float, balance: Balance | None) -> Start:
        if balance is None:
            return Start()
        sizes = np.maximum(counts, noise)  # A class that the noise hides counts as large as the noise.
        shares = sizes / sizes.sum()
        if balance == "thresholds":
            return Start(final_buffers={PRIOR: -_SHIFT * np.log(shares)})
        weights = shares**-_WEIGHT_POWER
        buffers = {PRIOR: np.log(shares), CLASS_WEIGHTS: weights / (weights * shares).sum()}
        return Start(buffers, {PRIOR: (1 - _SHIFT) * np.log(shares)})


class ClassificationPredictor(ClassPredictor):
    """Names the likeliest class, unless thresholds say otherwise."""

    is_exclusive = True

    def probabilities(self, logits: "Tensor") -> "Tensor":
        if not self.keys.calibration:
            return logits.softmax(1)
        each = self._recalibrated(logits.softmax(1).clamp(1e-7, 1 - 1e-7).logit()).sigmoid()
        return each / each.sum(dim=1, keepdim=True)

    def decide(self, probabilities: NDArray[np.float32]) -> NDArray[np.bool_]:
        return np.eye(probabilities.shape[1], dtype=bool)[self._ranks(probabilities, np.float32).argmax(axis=1)]

    def decide_in_export(self, probabilities: "Tensor") -> "Tensor":
        ranks = self._ranks(probabilities, probabilities.new_tensor)
        return ranks == ranks.amax(dim=1, keepdim=True)

    def _ranks(self, probabilities: Any, array: Callable[..., Any]) -> Any:
        """Rank a class before the others if it reaches its threshold, and after them if it stays below."""
        if not self.keys.thresholds:
            return probabilities
        thresholds = array([one or 0.0 for one in self.keys.thresholds])
        has_threshold = array([float(bool(one)) for one in self.keys.thresholds])
        return probabilities + has_threshold * (4 * (probabilities >= thresholds) - 2)


def make_task(keys: DecisionKeys) -> Task:
    """Return classification with a model's thresholds and calibration, if it has any."""
    predictor = ClassificationPredictor(keys)
    return Task(
        name="single label",
        spelling=keys.model_dump(),
        labels=ClassLabels(keys),
        objective=ClassificationObjective(),
        metrics=ClassificationMetrics(predictor),
        predictor=predictor,
        words=TaskWords(
            classes="Classes",
            facts=partial(predictor.facts, "Classes"),
            decision="The class with the largest probability.",
            decision_on_page=_BY_THRESHOLDS if keys.thresholds else "",
            confusion="Confusion matrix: the true class, by the answer",
        ),
        conflicts={},
    )
