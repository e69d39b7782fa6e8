"""The metrics that classes and findings share. Both score each class against the rest.

In the private evaluation, an example adds one to a cell of the confusion matrix. For each class whose AUC is wanted, it
also adds one to a bin of that class's probability, among the examples that have the class or among those that do not.
A task may also count the right and the wrong answers by themselves, since a sum over many cells has the noise of all.
The server first finds one table that real patients could have given, and takes every score from that.
"""

import math
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, logit, ndtr

from dopafed_common.data.categories import Target
from dopafed_common.tasks.classes import ClassPredictor
from dopafed_common.tasks.clinical import MAX_CLASSES, of_exact_scores, of_noisy_bins
from dopafed_common.tasks.exact_scoring import RESAMPLES, Resampled, effective_patients, ratio, weightings
from dopafed_common.tasks.private_scoring import Share, area_of, curve, nearest_histogram, shares_above
from dopafed_common.tasks.scores import Floats, Levels, Measure, Patients, PrivateScores, ScoreBins, Scores
from dopafed_common.tasks.task import CountsLayout, Metrics, Outcomes, Targets

_FIRST_EDGES = np.array([-4.5, -2.5, -1.4, -0.6, -0.2, 0, 0.2, 0.6, 1.4, 2.5, 4.5])
"""The bins' edges in a first round, in log-odds above those of a guess. The server then moves them to the scores.

They are few, because each bin adds noise to the AUC.
"""
_BINS = len(_FIRST_EDGES) + 1
_FURTHEST = 9


class OneVsRest:
    """Exact counts and scores of each class against the rest. Every attribute is weightings × classes."""

    def __init__(self, truth: Floats, probabilities: Outcomes, named: NDArray[np.bool_], weights: Floats) -> None:
        """The first three arguments are examples × classes, and `truth` is NaN where it is unknown."""
        has, lacks = truth == 1, truth == 0
        self.having, self.without = weights @ has, weights @ lacks
        self.hits, self.rightly_absent = weights @ (has & named), weights @ (lacks & ~named)
        pairs = [_ordered_pairs(*columns, weights) for columns in zip(probabilities.T, has.T, lacks.T, strict=True)]
        self.areas = ratio(np.stack(pairs, axis=1), self.having * self.without)
        # A class that nobody has, or that everybody has, cannot show whether a model tells it from the rest.
        is_scored = np.isfinite(self.areas)
        self.recalls = np.where(is_scored, ratio(self.hits, self.having), np.nan)
        self.specificities = np.where(is_scored, ratio(self.rightly_absent, self.without), np.nan)


@dataclass(frozen=True)
class ClassMetrics(Metrics):
    """Accuracy, balanced accuracy and AUC, with each class's recall, ROC curve and operating points."""

    predictor: ClassPredictor
    exact = Scores
    noisy = PrivateScores

    @abstractmethod
    def truth(self, targets: Targets, classes: int) -> Floats:
        """Return examples × classes, with 1 where an example has the class, 0 where not, and NaN if it is unknown."""

    @abstractmethod
    def accuracies(self, counted: OneVsRest) -> tuple[Floats, Floats]:
        """Return the accuracy and the balanced accuracy under each weighting."""

    @abstractmethod
    def own_scores(
        self, truth: Floats, named: NDArray[np.bool_], areas: Mapping[str, float | None], ordered: bool
    ) -> dict[str, Any]:
        """Return the confusion matrix, and the other keys of `Scores` that only this task has."""

    def score(
        self, outcomes: Outcomes, targets: Sequence[Target], classes: Sequence[str], source: str, ordered: bool = False
    ) -> Scores:
        from sklearn.metrics import roc_curve  # It is slow to import, and only a test set needs it.

        truth, named = self.truth(np.asarray(targets), len(classes)), self.predictor.decide(outcomes)
        counted = OneVsRest(truth, outcomes, named, np.ones((1, len(truth))))
        areas = _by_name(classes, counted.areas[0])
        curves, recall_intervals = {}, {}
        for place, name in enumerate(classes):
            if counted.having[0, place]:
                recall_intervals[name] = _wilson(float(counted.hits[0, place]), float(counted.having[0, place]))
            if areas[name] is not None:
                known = ~np.isnan(truth[:, place])
                curves[name] = curve(*roc_curve(truth[known, place], outcomes[known, place])[:2])
        headline = self._headline(counted)
        return Scores(
            source=source,
            images=len(truth),
            recall=_by_name(classes, ratio(counted.hits, counted.having)[0]),
            recall_interval=recall_intervals,
            roc=curves,
            **_by_name(headline, np.concatenate(list(headline.values())))
            | self.own_scores(truth, named, areas, ordered),
        )

    def weighted_scores(self, outcomes: Outcomes, targets: Targets, weights: Floats) -> dict[str, Floats]:
        truth = self.truth(targets, outcomes.shape[1])
        return self._headline(OneVsRest(truth, outcomes, self.predictor.decide(outcomes), weights))

    def _headline(self, counted: OneVsRest) -> dict[str, Floats]:
        accuracy, balanced = self.accuracies(counted)
        return {"accuracy": accuracy, "balanced_accuracy": balanced, "auc": known_mean(counted.areas)}

    def leverage(self, outcomes: Outcomes, targets: Targets, patients: Patients) -> dict[str, tuple[float, float]]:
        truth = self.truth(targets, outcomes.shape[1])
        own = OneVsRest(truth, outcomes, self.predictor.decide(outcomes), np.ones((1, len(truth))))
        is_scored = np.isfinite(own.areas[0])
        if not is_scored.any():
            return {}
        without, having = (effective_patients(1.0 * (truth[:, is_scored] == side), patients) for side in (0, 1))
        areas, rates, sizes = own.areas[0, is_scored], own.recalls[0, is_scored], having
        if not self.predictor.is_exclusive:  # The balanced accuracy of findings has their specificities too.
            rates, sizes = np.append(rates, own.specificities[0, is_scored]), np.append(having, without)

        def on_mean_rate(room: Floats) -> float:
            return float((room / sizes).max()) / len(rates)

        def on_mean_area(room: Floats) -> float:
            """The patient has one class at most, and so counts among those without each of the others."""
            return float((room / without).sum() + (room / having - room / without).max(initial=0)) / len(areas)

        return {
            "balanced_accuracy": (on_mean_rate(rates), on_mean_rate(1 - rates)),
            "auc": (on_mean_area(areas), on_mean_area(1 - areas)),
        }

    def details(
        self, outcomes: Outcomes, targets: Targets, patients: Patients, classes: Sequence[str], levels: Levels | None
    ) -> dict[str, Any]:
        truth = self.truth(targets, len(classes))
        found: dict[str, Any] = {}
        if len(set(patients)) < len(patients):
            found["recall_interval"] = _recall_intervals(self.predictor.decide(outcomes), truth, patients, classes)
        if levels is not None and len(classes) <= MAX_CLASSES:
            each = {
                name: of_exact_scores(outcomes[:, n], truth[:, n], patients, levels) for n, name in enumerate(classes)
            }
            found["clinical"] = {name: one for name, one in each.items() if one}
        return found


def known_mean(*scores: Floats) -> Floats:
    """Return each weighting's mean over the classes that have a score."""
    together = np.concatenate(scores, axis=1)
    return ratio(np.nansum(together, axis=1), np.isfinite(together).sum(axis=1).astype(float))


def _ordered_pairs(
    scores: NDArray[np.float32], has: NDArray[np.bool_], lacks: NDArray[np.bool_], weights: Floats
) -> Floats:
    """Return the weight of the pairs in which the example with the class scores higher. A tie counts half."""
    order = np.argsort(scores)
    starts = np.unique(scores[order], return_index=True)[1]
    having, without = (np.add.reduceat((weights * side)[:, order], starts, axis=1) for side in (has, lacks))
    return (having * (without.cumsum(axis=1) - without / 2)).sum(axis=1)


def _by_name(names: Iterable[str], values: Floats) -> dict[str, Any]:
    return {name: float(value) if np.isfinite(value) else None for name, value in zip(names, values, strict=True)}


def _wilson(hits: float, count: float) -> list[float]:
    z = 1.959964
    reach = z * (hits * (count - hits) / count + z**2 / 4) ** 0.5
    return [round(max(hits + z**2 / 2 + side * reach, 0) / (count + z**2), 4) for side in (-1, 1)]


def _recall_intervals(
    named: NDArray[np.bool_], truth: Floats, patients: Patients, classes: Sequence[str]
) -> dict[str, list[float]]:
    """Return intervals that respect patients, where Wilson's would take all their examples as independent."""
    has = 1.0 * (truth == 1)
    draws = np.concatenate([ratio(one @ (has * named), one @ has) for one in weightings(patients, RESAMPLES)])
    found = {}
    for name, values, count in zip(classes, draws.T, effective_patients(has, patients), strict=True):
        if np.isfinite(values[0]):
            recall = Resampled(
                Measure("Recall", ".1%"), values[0], values[1:], values[0] / count, (1 - values[0]) / count
            )
            found[name] = [round(float(end), 4) for end in recall.interval()]
    return found


@dataclass(frozen=True)
class ConfusionLayout(CountsLayout):
    """A confusion matrix and score bins, scaled so that one example's whole vector has a norm of 1."""

    predictor: ClassPredictor
    guess: tuple[float, ...]
    """The model's probability of each class when an example tells it nothing. The edges are measured from it."""
    models: int
    moved: bytes = b""
    """The edges of each ranked class, once they have moved."""
    bin_noise: float = 1
    """How many times more noise the bins have than the rest."""
    moves_edges = True
    counts_answers: ClassVar[bool]
    """Whether the vector ends with the counts of right and of wrong answers."""

    @property
    def classes(self) -> int:
        return len(self.guess)

    @property
    @abstractmethod
    def ranked(self) -> int:
        """How many classes have their scores binned."""

    @property
    @abstractmethod
    def confusion_shape(self) -> tuple[int, ...]:
        """The last two axes are the truth and the answer. An example adds to one cell of each such table."""

    @abstractmethod
    def cells(self, named: NDArray[np.bool_], target: Targets) -> tuple[Any, ...]:
        """Return the index of one example's cells in the confusion matrix."""

    @abstractmethod
    def marks(self, target: Targets) -> tuple[NDArray[np.intp], Targets]:
        """Return the ranked classes of which it is known whether the example has them, and for each 1 if it does."""

    @abstractmethod
    def fitted(self, confusion: Floats, answers: Floats) -> Floats:
        """Return the nearest confusion matrix without negative counts. `answers` have the same noise as its cells."""

    @abstractmethod
    def class_sizes(self, confusion: Floats) -> Floats:
        """Return, for each ranked class, how many patients are without it and how many have it."""

    @abstractmethod
    def of_confusion(
        self, confusion: Floats, noise: float, areas: Sequence[Share | None], classes: Sequence[str], ordered: bool
    ) -> PrivateScores:
        """Return the scores of a fitted confusion matrix and the ranked classes' AUCs."""

    @property
    def size(self) -> int:
        return math.prod(self.confusion_shape) + self.ranked * 2 * _BINS + 2 * self.counts_answers

    @property
    def scales(self) -> tuple[float, float]:
        """The scale of the confusion matrix and the answers, and that of the bins. Each part has an equal share."""
        tables, share = math.prod(self.confusion_shape[:-2]), 1 / (2 + self.counts_answers) / self.models
        return math.sqrt(share / tables), math.sqrt(share / self.ranked)

    @property
    def edges(self) -> Floats:
        """Ranked classes × edges, in log-odds above those of the guess."""
        if self.moved:
            return np.frombuffer(self.moved, "<f8").reshape(self.ranked, len(_FIRST_EDGES))
        return np.tile(_FIRST_EDGES, (self.ranked, 1))

    @cached_property
    def _probability_edges(self) -> Floats:
        return expit(logit(np.array(self.guess)[: self.ranked, None]) + self.edges)

    def row(self, outcome: Outcomes, target: Targets) -> Floats:
        confusion, bins = np.zeros(self.confusion_shape), np.zeros((self.ranked, 2, _BINS))
        confusion[self.cells(self.predictor.decide(outcome[None])[0], target)] = 1
        ranked, has = self.marks(target)
        bins[ranked, has, (outcome[ranked, None] > self._probability_edges[ranked]).sum(axis=1)] = 1
        return self.vector(confusion, bins)

    def vector(self, confusion: Floats, bins: Floats) -> Floats:
        """Return the scaled vector of these counts. The bins are class × (without, with) × bin."""
        right = np.trace(confusion, axis1=-2, axis2=-1).sum()
        answers = np.array([right, confusion.sum() - right] if self.counts_answers else [])
        of_cells, of_bins = self.scales
        return np.concatenate([of_cells * confusion.ravel(), of_bins * bins.ravel(), of_cells * answers])

    def typical(self, patients: float) -> Floats:
        """Return the sum for even classes, four right answers in five, and an AUC of about 0.87."""
        answers = self.confusion_shape[-1]
        right = np.broadcast_to(np.eye(answers), self.confusion_shape)
        confusion = (0.8 * right + 0.2 * (1 - right) / (answers - 1)) * patients / answers
        below = ndtr(np.pad(self.edges[0], 1, constant_values=(-np.inf, np.inf)) - np.array([[-0.84], [0.84]]))
        return self.vector(confusion, self.class_sizes(confusion)[:, :, None] * np.diff(below))

    def counts(self, total: Floats) -> tuple[Floats, Floats]:
        """Return the confusion matrix and the bins in patients, fitted so that they agree on each class's size."""
        cells = math.prod(self.confusion_shape)
        confusion, bins, answers = np.split(total, [cells, cells + self.ranked * 2 * _BINS])
        scale = self.scales[0]
        fitted = self.fitted(confusion.reshape(self.confusion_shape) / scale, answers / scale)
        groups = zip(bins.reshape(-1, _BINS) / self.scales[1], self.class_sizes(fitted).ravel(), strict=True)
        return fitted, np.reshape([nearest_histogram(*group) for group in groups], (-1, 2, _BINS))

    def scores(
        self, total: Floats, noise: float, classes: Sequence[str], ordered: bool = False, levels: Levels | None = None
    ) -> PrivateScores:
        confusion, bins = self.counts(total)
        cell_noise, bin_noise = noise / self.scales[0], self.bin_noise * noise / self.scales[1]
        size_noise = cell_noise * math.sqrt(self.confusion_shape[-1])
        areas = [area_of(without, having, bin_noise, size_noise) for without, having in bins]
        curves, kept = {}, {}
        for name, edges, own, area in zip(classes, self._probability_edges, bins, areas, strict=False):
            if area:
                without, having = own.round(2).tolist()
                curves[name] = curve(*map(shares_above, own))
                kept[name] = ScoreBins(edges=edges.tolist(), without=without, having=having, noise=bin_noise)
        clinical = {}
        if levels is not None:
            if self.ranked < self.classes and kept:
                kept[classes[1]] = _mirrored(kept[classes[0]])
            clinical = {name: of_noisy_bins(kept[name], levels) for name in list(kept)[:MAX_CLASSES]}
        found = self.of_confusion(confusion, cell_noise, areas, classes, ordered)
        return found.model_copy(update={"roc": curves, "bins": kept, "clinical": clinical})

    def better_edges(self, first: Floats) -> bytes:
        """Return edges that give each bin an equal share of the patients with the class and without, together."""
        bins, moved = self.counts(first)[1] + 0.1, []
        for edges, shares in zip(self.edges, (bins / bins.sum(axis=2, keepdims=True)).mean(axis=1), strict=True):
            ends = np.pad(edges, 1, constant_values=(-_FURTHEST, _FURTHEST))
            moved.append(np.interp(np.arange(1, _BINS) / _BINS, np.pad(shares.cumsum(), (1, 0)), ends))
        return np.array(moved, "<f8").tobytes()

    def with_edges(self, edges: bytes) -> "ConfusionLayout":
        """Return this layout with the server's edges. Whatever they are, an example adds to one bin."""
        if edges and (len(edges) != self.edges.nbytes or not np.isfinite(np.frombuffer(edges, "<f8")).all()):
            raise ValueError("The edges of the bins do not fit.")
        return replace(self, moved=edges)

    def averaged(self, first: Floats, later: Floats, rounds: int) -> tuple[CountsLayout, Floats]:
        """Return the mean sum. If the edges have moved, its bins are those of the later rounds alone."""
        if not self.moved:
            return super().averaged(first, later, rounds)
        start = math.prod(self.confusion_shape)
        bins = slice(start, start + self.ranked * 2 * _BINS)
        mean = (first + later) / (1 + rounds)
        mean[bins] = later[bins] / rounds
        return replace(self, bin_noise=math.sqrt(1 + 1 / rounds)), mean


def _mirrored(bins: ScoreBins) -> ScoreBins:
    """Return the bins of the second of two classes, which are those of the first, read from the other end."""
    edges = [1 - edge for edge in bins.edges[::-1]]
    return ScoreBins(edges=edges, without=bins.having[::-1], having=bins.without[::-1], noise=bins.noise)
