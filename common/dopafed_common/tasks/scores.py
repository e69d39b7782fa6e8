"""Scores as result.json stores them, and as summaries and reports put them into words.

Each task has two documents. Its `ExactScores` are of labelled examples at hand, and its `NoisyScores` are of the
hospitals' held-out patients. A document has a key for each of its `measures`, and gives its own words and plots, so a
report needs to know nothing of the task. Either kind may hold the scores of subgroups, and the gaps between them.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from dopafed_common.data.example_types import IMAGE, ExampleTypeName
from dopafed_common.schema import Document, LongText, Text, absent, unset

Floats = NDArray[np.float64]
Patients = NDArray[np.intp]
"""For each example, a number that it shares with the other examples of its patient."""
Level = Annotated[float, Field(gt=0, lt=1)]
Interval = Annotated[list[float], Field(min_length=2, max_length=2)]
Exact = Annotated[float | None, Field(exclude_if=absent)]
HELD_OUT = "the hospitals' held-out patients, with noise"
MIN_PATIENTS = 5
"""A group with fewer patients gets no scores."""
_USUAL = 0.9
_NOT_SCORES = "source", "images", "patients", "per", "measured_in", "confusion", "confusion_margin"


class Figure(Document):
    """A score with its uncertainty."""

    value: float
    margin: Annotated[float, Field(ge=0)]
    """The noise stays within this 19 times in 20. It is 0 for an exact score."""
    interval: Interval
    """The 95% interval, for the noise and for the sampling of the scored patients."""


Noisy = Annotated[Figure | None, Field(exclude_if=absent)]


class Measure(NamedTuple):
    """How one headline score is named and written."""

    name: str
    style: str
    sign: int = 1
    """It is −1 if less is better."""
    is_share: bool = True
    """Whether it lies between 0 and 1."""
    has_unit: bool = False
    guess: float | None = None
    """What a model scores that has learned nothing, if that does not depend on the data."""

    @property
    def in_a_sentence(self) -> str:
        is_abbreviation = self.name[1:] != self.name[1:].lower() or len(self.name) < 5
        return self.name if is_abbreviation else self.name.lower()

    def in_words(self, value: float | Figure, unit: str | None = None) -> str:
        """Return a value with its unit, and with its interval if it has one."""
        ending = f" {unit}" if unit and self.has_unit else ""
        if not isinstance(value, Figure):
            return f"{value:{self.style}}{ending}"
        low, high = value.interval
        return f"{value.value:{self.style}}{ending} ({low:{self.style}} to {high:{self.style}})"

    def rounded(self, value: float) -> float:
        """Return a value with as many digits as are stored."""
        return round(float(value), 4) if self.is_share else float(f"{value:.6g}")


class Plot(NamedTuple):
    """A line chart. Both axes begin at `start`."""

    title: str
    x_name: str
    y_name: str
    x_end: float
    y_end: float
    lines: Mapping[str, Sequence[Sequence[float]]]
    """Each line's points, by its name."""
    guides: Collection[str] = ()
    """The names of the lines that are only there for comparison."""
    start: float = 0


class Curves(Document):
    """A survey's curves of a share against a number, such as time. They have one line for each group."""

    title: Text
    x_name: Text
    y_name: Text
    places: Annotated[list[Annotated[float, Field(ge=0, le=1e15)]], Field(min_length=1, max_length=100)]
    groups: Annotated[dict[Text, Annotated[list[Figure], Field(max_length=100)]], Field(max_length=100)]
    """Each group's share at the first of the places, as far as the noise lets it be known."""
    p_value: Annotated[float | None, Field(ge=0, le=1, exclude_if=absent)] = None
    """That of a test of whether the groups differ."""
    remark: LongText


class Levels(Document):
    """The levels at which scores are read. They bear on nothing that a hospital sends."""

    specificity: Annotated[Level, Field(exclude_if=lambda level: level == _USUAL)] = _USUAL
    """The specificity at which an operating point is read, with its sensitivity."""
    sensitivity: Annotated[Level, Field(exclude_if=lambda level: level == _USUAL)] = _USUAL
    """The sensitivity at which an operating point is read, with its specificity."""
    prevalence: Annotated[Level | None, Field(exclude_if=absent)] = None
    """The prevalence for the predictive values. By default it is that among the scored patients."""


class ScoreBins(Document):
    """How many have a class and how many do not, by the probability that the model gives it."""

    edges: Annotated[list[float], Field(max_length=500)]
    without: Annotated[list[Annotated[float, Field(ge=0)]], Field(max_length=501)]
    having: Annotated[list[Annotated[float, Field(ge=0)]], Field(max_length=501)]
    noise: Annotated[float, Field(ge=0)]


class OperatingPoint(Document):
    """A threshold for one class, with the rates that it gives."""

    threshold: float
    sensitivity: Figure
    specificity: Figure
    ppv: Figure | None
    npv: Figure | None
    """Each is None if nobody got that answer."""
    aim: Annotated[Level | None, Field(exclude_if=absent)] = None
    """The rate that the threshold was chosen for, which the one that it gives may differ from."""


class Clinical(Document):
    """The operating points and the calibration of one class against the rest."""

    at_specificity: OperatingPoint
    at_sensitivity: OperatingPoint
    prevalence: float
    calibration_error: Figure
    calibration: Annotated[list[Interval], Field(max_length=100)]
    """Points of the predicted probability and the share who have the class."""


class ScoreDocument(Document):
    """The keys and the words that scores of every kind have."""

    measures: ClassVar[Mapping[str, Measure]] = {}
    """The headline scores. Each is a key of the document, though noisy scores may lack some."""

    patients: Exact = None
    measured_in: Annotated[Text | None, Field(exclude_if=absent)] = None
    clinical: Annotated[dict[Text, Clinical], Field(exclude_if=unset)] = Field(default={})
    by: Annotated[dict[Text, dict[Text, Self]], Field(exclude_if=unset)] = Field(default={})
    """The scores of each group, by column and group."""
    gaps: Annotated[dict[Text, dict[Text, dict[Text, Figure]]], Field(exclude_if=unset)] = Field(default={})
    """By column, group and score: how far it lies above that of the first group that has the score."""

    def values(self) -> dict[str, Any]:
        """Return the headline scores that are known, as they are stored."""
        return {key: getattr(self, key) for key in self.measures if getattr(self, key, None) is not None}

    def figures(self) -> dict[str, Figure]:
        """Return the headline scores that are known and have an interval."""
        known = {key: one for key, one in self.values().items() if one.interval}
        return {key: Figure(value=one.value, margin=one.margin, interval=one.interval) for key, one in known.items()}

    def in_words(self, values: Mapping[Any, float | Figure], of: str = "") -> dict[str, str]:
        """Return some of the measures' values in words, by their names. `of` is added to each name."""
        ending = f", {of}" if of else ""
        return {
            self.measures[key].name + ending: self.measures[key].in_words(value, self.measured_in)
            for key, value in values.items()
        }

    def headline(self) -> dict[str, str]:
        """Return the headline scores in words, by their names."""
        return self.in_words(self.values() | self.figures())

    def details(self) -> dict[str, str]:
        """Return the further scores in words, by their names."""
        return {}

    def remarks(self) -> str:
        """Return what a reader must know about these scores."""
        return ""

    def plots(self) -> list[Plot]:
        """Return the charts that a report shows."""
        return []

    def tables(self) -> dict[str, list[list[str]]]:
        """Return any further tables by their captions, each with its header first."""
        return {}

    def with_groups(self, column: str, groups: Mapping[str, Self]) -> Self:
        """Return these scores of everyone with those of each group that can be compared, and the gaps between them."""
        groups = {name: own.without(own.incomparable_keys(self)) for name, own in groups.items()}
        firsts: dict[str, Figure] = {}
        gaps: dict[str, dict[str, Figure]] = {}
        for name, scores in groups.items():
            for key, own in scores.figures().items():
                if firsts.setdefault(key, own) is not own:
                    gaps.setdefault(name, {})[key] = _gap(own, firsts[key])
        return self.model_copy(update={"by": {column: dict(groups)}, "gaps": {column: gaps}})

    def incomparable_keys(self, whole: Self) -> list[str]:
        """Return the keys that this group of `whole` must not show. A group that is too small shows no score."""
        size = self.patients if self.patients is not None else getattr(self, "images", 0)
        if round(size) >= MIN_PATIENTS:
            return []
        return [key for key in type(self).model_fields if key not in _NOT_SCORES]

    def without(self, keys: Sequence[str]) -> Self:
        """Return these scores with the given keys emptied."""
        return self.model_copy(update={key: _emptied(key, getattr(self, key)) for key in keys})


class ExactScores(ScoreDocument):
    """Scores on labelled examples at hand."""

    source: Text
    images: Annotated[int | None, Field(exclude_if=absent)] = None
    """How many examples were scored. It is absent where these repeat the private scores."""
    per: Annotated[ExampleTypeName, Field(exclude_if=lambda name: name == IMAGE.name)] = IMAGE.name
    intervals: Annotated[dict[Text, Interval], Field(exclude_if=unset)] = Field(default={})
    """The 95% intervals of the headline scores."""
    margins: Annotated[dict[Text, float], Field(exclude_if=unset)] = Field(default={})
    """The margins from noise, where these repeat the private scores."""

    def figures(self) -> dict[str, Figure]:
        known = {key: value for key, value in self.values().items() if key in self.intervals}
        return {key: Figure(value=value, margin=0, interval=self.intervals[key]) for key, value in known.items()}

    def without(self, keys: Sequence[str]) -> Self:
        intervals = {key: ends for key, ends in self.intervals.items() if key not in keys}
        return super().without(keys).model_copy(update={"intervals": intervals})


class NoisyScores(ScoreDocument):
    """Scores on the hospitals' held-out patients, who each count once. A score that the noise drowns is None."""

    exact: ClassVar[type[ExactScores]]

    patients: float
    """A noisy count. In a study by image, it counts images."""

    def remarks(self) -> str:
        figures = self.figures()
        if not figures:
            return "They are too few to tell any score from the noise."
        key, first = next(iter(figures.items()))
        measure = self.measures[key]
        return (
            "The intervals are at 95%, and allow for the noise and for the chance of who was scored. The noise "
            f"alone moves {measure.in_a_sentence} by up to {measure.in_words(first.margin, self.measured_in)}."
        )

    def plainly(self) -> ExactScores | None:
        """Return the headline scores in the form of a test set's, or None if none is known."""
        figures = self.figures()
        if not figures:
            return None
        values: dict[str, Any] = {key: one.value for key, one in figures.items()}
        return self.exact(
            source=HELD_OUT,
            patients=self.patients,
            measured_in=self.measured_in,
            intervals={key: one.interval for key, one in figures.items()},
            margins={key: one.margin for key, one in figures.items()},
            **values,
        )


def _emptied(key: str, value: object) -> object:
    if isinstance(value, dict):
        return dict.fromkeys(value) if key in ("recall", "auc_by_finding") else {}
    return [] if isinstance(value, list) else None


def _gap(own: Figure, first: Figure) -> Figure:
    """Return the difference of two independent scores, with Newcombe's interval."""
    own_below, own_above = own.value - own.interval[0], own.interval[1] - own.value
    below, above = first.value - first.interval[0], first.interval[1] - first.value
    gap = own.value - first.value
    interval = [gap - math.hypot(own_below, above), gap + math.hypot(own_above, below)]
    return Figure(value=gap, margin=math.hypot(own.margin, first.margin), interval=interval)


# The documents of the two tasks whose labels are names. A report also draws their confusion matrices and ROC curves.

Fraction = Annotated[float, Field(ge=0, le=1)]
RocCurves = Annotated[
    dict[Text, list[Annotated[list[Fraction], Field(min_length=2, max_length=2)]]] | None, Field(exclude_if=absent)
]
"""For each class that has one, its ROC curve: points of the false positive rate and the recall."""
Kappa = Annotated[float, Field(ge=-1, le=1)]
_CLASS_MEASURES = {
    "accuracy": Measure("Accuracy", ".1%"),
    "balanced_accuracy": Measure("Balanced accuracy", ".1%"),
    "auc": Measure("AUC", ".3f", guess=0.5),
}


class Scores(ExactScores):
    """Exact scores of classes or findings."""

    measures = _CLASS_MEASURES

    accuracy: Fraction | None
    """None for a subgroup that is too small."""
    balanced_accuracy: Fraction | None
    """The mean over the classes that have examples with and without them. None if noise drowns a class's recall."""
    auc: Fraction | None
    """Each class against the rest, averaged over the classes in the test set. None if there is only one."""
    recall: dict[Text, Fraction | None]
    """None for a class that the test set lacks."""
    auc_by_finding: Annotated[dict[Text, Fraction | None] | None, Field(exclude_if=absent)] = None
    """Only a study of findings has this. Its scores above are means over the findings."""
    kappa: Annotated[Kappa | None, Field(exclude_if=absent)] = None
    """Cohen's kappa with quadratic weights, for ordered classes."""
    confusion: Annotated[list[list[Annotated[int, Field(ge=0, le=2**53)]]] | None, Field(exclude_if=absent)] = None
    """It is laid out as in `PrivateScores`."""
    recall_interval: Annotated[
        dict[Text, Annotated[list[Fraction], Field(min_length=2, max_length=2)]] | None, Field(exclude_if=absent)
    ] = None
    """The 95% interval is Wilson's, unless a patient is known to have several examples."""
    roc: RocCurves = None

    @property
    def unscored(self) -> list[str]:
        """The classes that the means over classes leave out, because no example has them or every example does."""
        return [name for name, value in (self.auc_by_finding or self.recall).items() if value is None]

    def incomparable_keys(self, whole: Self) -> list[str]:
        """Return also the means over classes, if this group lacks a class that the whole has."""
        means = ["balanced_accuracy", "auc"] if self.unscored != whole.unscored else []
        return super().incomparable_keys(whole) or means


class Estimate(Document):
    """A noisy score between 0 and 1."""

    value: Fraction
    margin: Annotated[float, Field(ge=0)]
    """The noise stays within this 19 times in 20. The sampling of who was held out is not in it."""
    interval: Annotated[list[Fraction] | None, Field(min_length=2, max_length=2, exclude_if=absent)] = None
    """At 95%, for the noise and that sampling together. Results of format 1 have none."""


class KappaEstimate(Document):
    """A noisy kappa, which unlike an `Estimate` may be negative."""

    value: Kappa
    margin: Annotated[float, Field(ge=0)]
    interval: Annotated[list[Kappa] | None, Field(min_length=2, max_length=2, exclude_if=absent)] = None


class PrivateScores(NoisyScores):
    """Noisy scores of classes or findings."""

    measures = _CLASS_MEASURES

    confusion: list[list[float]]
    """True class × predicted class. For each finding, a row: true negatives, false positives, misses and hits."""
    confusion_margin: float
    accuracy: Estimate | None
    balanced_accuracy: Estimate | None
    auc: Estimate | None
    recall: dict[Text, Estimate | None]
    auc_by_finding: Annotated[dict[Text, Estimate | None] | None, Field(exclude_if=absent)] = None
    kappa: Annotated[KappaEstimate | None, Field(exclude_if=absent)] = None
    roc: RocCurves = None
    bins: Annotated[dict[Text, ScoreBins], Field(exclude_if=unset)] = Field(default={})

    def plainly(self) -> Scores | None:
        """Return the scores in the form of a test set's, or None if not even the accuracy is known."""
        if self.accuracy is None:
            return None
        estimates = {name: one for name, one in self if isinstance(one, Estimate | KappaEstimate)}
        for key in ("recall", "auc_by_finding"):
            estimates |= {f"{key}.{name}"[:500]: one for name, one in (getattr(self, key) or {}).items() if one}
        return Scores(
            source=HELD_OUT,
            patients=self.patients,
            intervals={name: one.interval for name, one in estimates.items() if one.interval},
            margins={name: one.margin for name, one in estimates.items()},
            accuracy=self.accuracy.value,
            balanced_accuracy=self.balanced_accuracy.value if self.balanced_accuracy else None,
            auc=self.auc.value if self.auc else None,
            recall=_values(self.recall),
            auc_by_finding=_values(self.auc_by_finding) if self.auc_by_finding else None,
            kappa=self.kappa.value if self.kappa else None,
        )


def _values(estimates: dict[str, Estimate | None]) -> dict[str, float | None]:
    return {name: estimate.value if estimate else None for name, estimate in estimates.items()}
