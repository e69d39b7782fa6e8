"""What the evaluation counts of one image.

For each classifier, an image adds one to a cell of the confusion matrix. For each class whose AUC is wanted, it also
adds one to a bin of that class's score, among the images that have the class or among those that do not.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, logit

from dopafed_common.tasks.private_scoring import Ratio, noisy_area, noisy_curve
from dopafed_common.tasks.scores import PrivateScores

# In log-odds above those of a guess. Each bin adds noise to the AUC, and a private model is seldom very sure.
_EDGES = np.array([-3, -1.5, -0.75, -0.25, 0, 0.25, 0.75, 1.5, 3])
_BINS = len(_EDGES) + 1


@dataclass(frozen=True)
class Tally(ABC):
    """The layout of one classifier's part of the vector. It is scaled so that an image's whole vector has length 1."""

    classes: int
    classifiers: int

    @property
    @abstractmethod
    def ranked(self) -> int:
        """How many classes have their scores binned."""

    @property
    @abstractmethod
    def confusion_shape(self) -> tuple[int, ...]:
        """Its last two axes are the truth and the answer. An image adds to one cell of each such table."""

    @abstractmethod
    def cells(self, named: NDArray[np.bool_], target: NDArray[np.int64]) -> tuple[Any, ...]:
        """The index of one image's cells in the confusion matrix."""

    @abstractmethod
    def marks(self, target: NDArray[np.int64]) -> tuple[NDArray[np.intp], NDArray[np.int64]]:
        """The ranked classes of which it is known whether the image has them, and for each 1 if it does."""

    @abstractmethod
    def of_confusion(
        self,
        confusion: NDArray[np.float64],
        noise: float,
        areas: Sequence[Ratio | None],
        classes: Sequence[str],
        ordered: bool,
    ) -> PrivateScores:
        """The scores from a noisy confusion matrix and the ranked classes' AUCs."""

    @property
    def size(self) -> int:
        return math.prod(self.confusion_shape) + self.ranked * 2 * _BINS

    @property
    def scales(self) -> tuple[float, float]:
        """The scale of the confusion matrix, and that of the bins."""
        tables = math.prod(self.confusion_shape[:-2])
        return math.sqrt(0.5 / self.classifiers / tables), math.sqrt(0.5 / self.classifiers / self.ranked)

    def of_image(
        self,
        probabilities: NDArray[np.float32],
        named: NDArray[np.bool_],
        guess: NDArray[np.float32],
        target: NDArray[np.int64],
    ) -> NDArray[np.float64]:
        """The first three arguments come from the classifier."""
        confusion, bins = np.zeros(self.confusion_shape), np.zeros((self.ranked, 2, _BINS))
        confusion[self.cells(named, target)] = self.scales[0]
        ranked, has = self.marks(target)
        edges = expit(logit(guess[ranked, None].astype(float)) + _EDGES)
        bins[ranked, has, (probabilities[ranked, None] > edges).sum(axis=1)] = self.scales[1]
        return np.concatenate([confusion.ravel(), bins.ravel()])

    def counts(self, total: NDArray[np.float64]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """In patients: the confusion matrix, and the bins as class × (without, with) × bin."""
        confusion, bins = np.split(total, [math.prod(self.confusion_shape)])
        return confusion.reshape(self.confusion_shape) / self.scales[0], bins.reshape(-1, 2, _BINS) / self.scales[1]

    def scores(
        self, total: NDArray[np.float64], noise: float, classes: Sequence[str], ordered: bool = False
    ) -> PrivateScores:
        """`noise` is the deviation of each number in `total`."""
        confusion, bins = self.counts(total)
        cell_noise, bin_noise = (noise / scale for scale in self.scales)
        areas = [noisy_area(without, having, bin_noise) for without, having in bins]
        curves = {name: noisy_curve(*pair) for name, pair, area in zip(classes, bins, areas, strict=False) if area}
        return self.of_confusion(confusion, cell_noise, areas, classes, ordered).model_copy(update={"roc": curves})
