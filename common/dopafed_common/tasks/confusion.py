"""What the evaluation counts of one image that has classes.

For each classifier, an image adds one to a cell of the confusion matrix. For each class whose AUC is wanted, it also
adds one to a bin of that class's score, among the images that have the class or among those that do not.
A task may also count the right and the wrong answers by themselves, since a sum over many cells has the noise of all.

The noisy counts contradict each other, and some are negative. The server first finds one table that a real group of
patients could have given, and takes every score from that.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, logit, ndtr

from dopafed_common.tasks.private_scoring import Counts, Share, area_of, curve_of, nearest_histogram
from dopafed_common.tasks.scores import PrivateScores, ScoreBins
from dopafed_common.tasks.tally import Tally

# In log-odds above those of a guess. Each bin adds noise to the AUC, and a private model is seldom very sure.
_EDGES = np.array([-3, -1.5, -0.75, -0.25, 0, 0.25, 0.75, 1.5, 3])
_FIRST_EDGES = np.array([-4.5, -2.5, -1.4, -0.6, -0.2, 0, 0.2, 0.6, 1.4, 2.5, 4.5])
"""For a first round, after which the server moves the edges to where the scores lie."""
_FURTHEST = 9


@dataclass(frozen=True)
class ConfusionTally(Tally):
    """The layout of one classifier's part of the vector. It is scaled so that an image's whole vector has length 1."""

    classes: int
    classifiers: int
    counts_answers: bool = False
    """Whether it ends with the counts of right and of wrong answers."""
    moves_edges: bool = False
    moved: bytes = b""
    """The edges of each ranked class, once they have moved."""
    guess: tuple[float, ...] = ()
    """The model's, by which the edges become probabilities."""
    bin_noise: float = 1
    """How many times more noise the bins have than the rest."""

    @property
    def edges(self) -> Counts:
        if self.moved:
            return np.frombuffer(self.moved, "<f8").reshape(self.ranked, len(_FIRST_EDGES))
        return np.tile(_FIRST_EDGES if self.moves_edges else _EDGES, (self.ranked, 1))

    @property
    def bins(self) -> int:
        return 1 + len(_FIRST_EDGES if self.moves_edges else _EDGES)

    def layout(self) -> bytes:
        return self.edges.astype("<f8").tobytes() * self.moves_edges

    def laid_out(self, layout: bytes) -> "ConfusionTally":
        """Whatever the edges are, an image adds to one bin."""
        if layout and (len(layout) != len(self.layout()) or not np.isfinite(np.frombuffer(layout, "<f8")).all()):
            raise ValueError("The edges of the bins do not fit.")
        return replace(self, moved=layout)

    def refined(self, total: Counts) -> bytes:
        """Each bin gets an equal share of the patients with the class and of those without, taken together."""
        bins, moved = self.counts(total)[1] + 0.1, []
        for edges, shares in zip(self.edges, (bins / bins.sum(axis=2, keepdims=True)).mean(axis=1), strict=True):
            ends = np.pad(edges, 1, constant_values=(-_FURTHEST, _FURTHEST))
            moved.append(np.interp(np.arange(1, self.bins) / self.bins, np.pad(shares.cumsum(), (1, 0)), ends))
        return np.array(moved, "<f8").tobytes() * self.moves_edges

    def with_first(self, first: Counts, later: Counts, rounds: int) -> tuple[Tally, Counts]:
        if not self.moved:
            return super().with_first(first, later, rounds)
        mean, start = (first + later) / (1 + rounds), math.prod(self.confusion_shape)
        mean[start : start + self.ranked * 2 * self.bins] = later[start : start + self.ranked * 2 * self.bins] / rounds
        return replace(self, bin_noise=math.sqrt(1 + 1 / rounds)), mean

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
    def fitted(self, confusion: Counts, answers: Counts | None) -> Counts:
        """The nearest confusion matrix without negative counts. `answers` have the same noise as its cells."""

    @abstractmethod
    def class_sizes(self, confusion: Counts) -> Counts:
        """For each ranked class, how many patients are without it and how many have it."""

    @abstractmethod
    def of_confusion(
        self, confusion: Counts, noise: float, areas: Sequence[Share | None], classes: Sequence[str], ordered: bool
    ) -> PrivateScores:
        """The scores from a fitted confusion matrix and the ranked classes' AUCs."""

    @property
    def size(self) -> int:
        return math.prod(self.confusion_shape) + self.ranked * 2 * self.bins + 2 * self.counts_answers

    @property
    def scales(self) -> tuple[float, float]:
        """The scale of the confusion matrix and the answers, and that of the bins. Each part has an equal share."""
        tables, share = math.prod(self.confusion_shape[:-2]), 1 / (2 + self.counts_answers) / self.classifiers
        return math.sqrt(share / tables), math.sqrt(share / self.ranked)

    def of_image(
        self,
        probabilities: NDArray[np.float32],
        named: NDArray[np.bool_],
        guess: NDArray[np.float32],
        target: NDArray[np.int64],
    ) -> Counts:
        """The first three arguments come from the classifier."""
        confusion, bins = np.zeros(self.confusion_shape), np.zeros((self.ranked, 2, self.bins))
        confusion[self.cells(named, target)] = 1
        ranked, has = self.marks(target)
        edges = expit(logit(guess[ranked, None].astype(float)) + self.edges[ranked])
        bins[ranked, has, (probabilities[ranked, None] > edges).sum(axis=1)] = 1
        return self.vector(confusion, bins)

    def vector(self, confusion: Counts, bins: Counts) -> Counts:
        """The bins are class × (without, with) × bin."""
        right = np.trace(confusion, axis1=-2, axis2=-1).sum()
        answers = np.array([right, confusion.sum() - right][: 2 * self.counts_answers])
        return np.concatenate(
            [self.scales[0] * confusion.ravel(), self.scales[1] * bins.ravel(), self.scales[0] * answers]
        )

    def typical(self, patients: float) -> Counts:
        """A sum without noise, for a forecast: even classes, four answers in five right, and an AUC of about 0.87."""
        answers = self.confusion_shape[-1]
        right = np.broadcast_to(np.eye(answers), self.confusion_shape)
        confusion = (0.8 * right + 0.2 * (1 - right) / (answers - 1)) * patients / answers
        below = ndtr(np.pad(self.edges[0], 1, constant_values=(-np.inf, np.inf)) - np.array([[-0.84], [0.84]]))
        return self.vector(confusion, self.class_sizes(confusion)[:, :, None] * np.diff(below))

    def counts(self, total: Counts) -> tuple[Counts, Counts]:
        """In patients: the confusion matrix and the bins, which agree on the size of each class."""
        cells = math.prod(self.confusion_shape)
        confusion, bins, answers = np.split(total, [cells, cells + self.ranked * 2 * self.bins])
        scale = self.scales[0]
        fitted = self.fitted(confusion.reshape(self.confusion_shape) / scale, answers / scale if len(answers) else None)
        groups = zip(bins.reshape(-1, self.bins) / self.scales[1], self.class_sizes(fitted).ravel(), strict=True)
        return fitted, np.reshape([nearest_histogram(*group) for group in groups], (-1, 2, self.bins))

    def scores(self, total: Counts, noise: float, classes: Sequence[str], ordered: bool = False) -> PrivateScores:
        """`noise` is the deviation of each number in `total`."""
        confusion, bins = self.counts(total)
        cell_noise, bin_noise = noise / self.scales[0], self.bin_noise * noise / self.scales[1]
        size_noise = cell_noise * math.sqrt(self.confusion_shape[-1])
        areas = [area_of(without, having, bin_noise, size_noise, self.moves_edges) for without, having in bins]
        curves = {name: curve_of(*pair) for name, pair, area in zip(classes, bins, areas, strict=False) if area}
        edges = expit(logit(np.asarray(self.guess or [0.5] * self.ranked)[: self.ranked, None]) + self.edges)
        kept = {
            name: ScoreBins(edges=own.tolist(), without=without.tolist(), having=having.tolist(), noise=bin_noise)
            for name, own, (without, having), area in zip(classes, edges, bins.round(2), areas, strict=False)
            if area and self.moves_edges
        }
        found = self.of_confusion(confusion, cell_noise, areas, classes, ordered)
        return found.model_copy(update={"roc": curves, "bins": kept})
