"""Private evaluation: which patients are held out, and what their vector holds.

For each classifier, an image adds one to a cell of the confusion matrix. For each class whose AUC is wanted, it also
adds one to a bin of that class's score, among the images that have the class or among those that do not.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, logit

from dopafed_common.data.classes import UNKNOWN
from dopafed_common.schema import Document
from dopafed_common.study import plan

# In log-odds above those of a guess. Each bin adds noise to the AUC, and a private model is seldom very sure.
_EDGES = np.array([-3, -1.5, -0.75, -0.25, 0, 0.25, 0.75, 1.5, 3])
_BINS = len(_EDGES) + 1


class Evaluation(Document):
    held_out: plan.HeldOut
    """The chance that a patient is held out, where the data has no splits."""


@dataclass(frozen=True)
class Tally:
    """The layout of one classifier's part of the vector. It is scaled so that an image's whole vector has length 1."""

    classes: int
    classifiers: int
    multi_label: bool = False

    @property
    def ranked(self) -> int:
        """How many classes have their scores binned. With two, the second mirrors the first."""
        return 1 if self.classes == 2 and not self.multi_label else self.classes

    @property
    def confusion_shape(self) -> tuple[int, ...]:
        """True × predicted class; or for each finding, absent and present × not named and named."""
        return (self.classes, 2, 2) if self.multi_label else (self.classes, self.classes)

    @property
    def size(self) -> int:
        return math.prod(self.confusion_shape) + self.ranked * 2 * _BINS

    @property
    def scales(self) -> tuple[float, float]:
        """Of the confusion matrix, and of the bins."""
        cells = self.classes if self.multi_label else 1
        return math.sqrt(0.5 / self.classifiers / cells), math.sqrt(0.5 / self.classifiers / self.ranked)

    def of_image(
        self,
        probabilities: NDArray[np.float32],
        named: NDArray[np.bool_],
        guess: NDArray[np.float32],
        target: NDArray[np.int64],
    ) -> NDArray[np.float64]:
        """The first three are the classifier's. A finding that is unknown adds nothing."""
        confusion, bins = np.zeros(self.confusion_shape), np.zeros((self.ranked, 2, _BINS))
        if self.multi_label:
            ranked = np.flatnonzero(target != UNKNOWN)
            has = target[ranked]
            confusion[ranked, has, named[ranked].astype(int)] = self.scales[0]
        else:
            ranked = np.arange(self.ranked)
            has = (ranked == target).astype(int)
            confusion[target, named.argmax()] = self.scales[0]
        edges = expit(logit(guess[ranked, None].astype(float)) + _EDGES)
        bins[ranked, has, (probabilities[ranked, None] > edges).sum(axis=1)] = self.scales[1]
        return np.concatenate([confusion.ravel(), bins.ravel()])

    def counts(self, total: NDArray[np.float64]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """In patients: the confusion matrix; and class × (without, with) × bin."""
        confusion, bins = np.split(total, [math.prod(self.confusion_shape)])
        return confusion.reshape(self.confusion_shape) / self.scales[0], bins.reshape(-1, 2, _BINS) / self.scales[1]


def joined(weights: list[bytes]) -> bytes:
    """The stage's query: each classifier's weights after their length. One that the study lost has none."""
    return b"".join(len(part).to_bytes(8) + part for part in weights)


def parted(query: bytes) -> list[bytes]:
    parts: list[bytes] = []
    while query and len(parts) < 3:
        end = 8 + int.from_bytes(query[:8])
        if end > len(query):
            raise ValueError("The query is cut short.")
        parts.append(query[8:end])
        query = query[end:]
    return parts
