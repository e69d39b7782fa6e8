"""What hospitals' own models scored: adaptation.json, and own-models.json of a simulation. Neither is private."""

from statistics import mean
from typing import Literal

from dopafed_common.models.description import NOT_PRIVATE
from dopafed_common.schema import Document, Hex32, Name, Text
from dopafed_common.tasks.figures import AnyScores

MODELS = {"alone": "the model trained alone", "shared": "the shared model", "adapted": "the adapted model"}


class Difference(Document):
    value: float
    interval: list[float]


class Verdict(Document):
    use: str
    """One of MODELS."""
    is_clear: bool
    words: Text
    measure: str
    gains: dict[str, Difference]
    """By how much the adapted model's score is better than that of each other model."""


class Adaptation(Document):
    format: Literal[1] = 1
    private: Literal[False] = False
    warning: Text = NOT_PRIVATE
    study: Name
    digest: Hex32
    classes: list[Text]
    ordered: bool
    saved: str
    """Which of MODELS the folder holds."""
    head: str
    """In words, what the hospital's own head takes."""
    weight_of_shared: float
    unit: str
    trained_on: int
    scored_on: int
    """Like `trained_on`, in patients, or in images if the data has no ids."""
    alone: AnyScores
    shared: AnyScores
    adapted: AnyScores
    verdict: Verdict
    notes: list[str]

    @property
    def scores(self) -> dict[str, AnyScores]:
        return {"alone": self.alone, "shared": self.shared, "adapted": self.adapted}


class HospitalScores(Document):
    images: int
    alone: float
    shared: float
    adapted: float


class OwnModels(Document):
    """One measure for each simulated hospital that has enough patients, on its own mix of cases."""

    format: Literal[1] = 1
    private: Literal[False] = False
    measure: str
    scored_on: Text
    hospitals: dict[Name, HospitalScores]

    def mean_of(self, model: str) -> float:
        return mean(getattr(scores, model) for scores in self.hospitals.values())
