"""What a clinical paper reports beside the headline scores, as result.json keeps it."""

from typing import Annotated

from pydantic import Field

from dopafed_common.schema import Document, Text, absent, unset

Level = Annotated[float, Field(gt=0, lt=1)]
Interval = Annotated[list[float], Field(min_length=2, max_length=2)]
_USUAL = 0.9


class Asked(Document):
    """The levels at which scores are read. They bear on nothing that a hospital sends."""

    specificity: Annotated[Level, Field(exclude_if=lambda level: level == _USUAL)] = _USUAL
    sensitivity: Annotated[Level, Field(exclude_if=lambda level: level == _USUAL)] = _USUAL
    prevalence: Annotated[Level | None, Field(exclude_if=absent)] = None
    """For the predictive values. None is that among the scored patients."""


class Figure(Document):
    value: float
    margin: Annotated[float, Field(ge=0)]
    """The noise stays within this 19 times in 20. It is 0 for an exact score."""
    interval: Interval
    """At 95%, for the noise and the chance of who was scored."""


class ScoreBins(Document):
    """How many have a class and how many do not, by the probability that the model gives it."""

    edges: Annotated[list[float], Field(max_length=500)]
    without: Annotated[list[Annotated[float, Field(ge=0)]], Field(max_length=501)]
    having: Annotated[list[Annotated[float, Field(ge=0)]], Field(max_length=501)]
    noise: Annotated[float, Field(ge=0)]


class OperatingPoint(Document):
    threshold: float
    sensitivity: Figure
    specificity: Figure
    ppv: Figure | None
    npv: Figure | None
    """Each is None if nobody got that answer."""
    aim: Annotated[Level | None, Field(exclude_if=absent)] = None
    """The rate that the threshold was chosen for, which the one that it gives may differ from."""


class Clinical(Document):
    """Of one class against the rest."""

    at_specificity: OperatingPoint
    at_sensitivity: OperatingPoint
    prevalence: float
    calibration_error: Figure
    calibration: Annotated[list[Interval], Field(max_length=100)]
    """Points of the predicted probability and the share who have the class."""


class Readings(Document):
    """The keys that scores of every kind may have."""

    clinical: Annotated[dict[Text, Clinical], Field(exclude_if=unset)] = Field(default={})
    gaps: Annotated[dict[Text, dict[Text, dict[Text, Figure]]], Field(exclude_if=unset)] = Field(default={})
    """By column, group and score: how far it lies above that of the first group that has the score."""


class ExactReadings(Readings):
    source: Text
    images: Annotated[int | None, Field(exclude_if=absent)] = None
    """How many examples were scored. It is absent where these repeat the private scores."""
    patients: Annotated[float | None, Field(exclude_if=absent)] = None
    intervals: Annotated[dict[Text, Interval], Field(exclude_if=unset)] = Field(default={})
    """For the headline scores, at 95%."""
    margins: Annotated[dict[Text, float], Field(exclude_if=unset)] = Field(default={})
    """From noise, where these repeat the private scores."""
