"""What hospitals' own models scored, as files and in words. None of it is private.

`adapt` writes an `Adaptation` as adaptation.json, with a page and a summary. A simulation and a comparison record
`OwnModels`, which has one score for each of their hospitals. Both compare the same three models.
"""

from statistics import mean
from typing import Annotated, Literal

from pydantic import Field

from dopafed_common.formats.documents import OWN_MODELS, Stored
from dopafed_common.models.description import NOT_PRIVATE
from dopafed_common.reports.rendering import REPORTS, render
from dopafed_common.reports.scores import Rows, as_table, in_words
from dopafed_common.schema import Document, Hex32, Name, Text, unset
from dopafed_common.tasks.table import MEASURES, AnyScores

MODELS = {"alone": "the model trained alone", "shared": "the shared model", "adapted": "the adapted model"}


class Difference(Document):
    """The gap between two models' scores, with its 95% interval."""

    value: float
    interval: list[float]


class Verdict(Document):
    """Which model a hospital should use, and why."""

    use: str
    """One of MODELS."""
    is_clear: bool
    words: Text
    measure: str
    gains: dict[str, Difference]
    """By how much the adapted model's score is better than that of each other model."""


class Adaptation(Document):
    """The content of adaptation.json."""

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
    """This and `trained_on` count patients, or images if the data has no ids."""
    alone: AnyScores
    shared: AnyScores
    adapted: AnyScores
    verdict: Verdict
    notes: list[str]

    @property
    def scores(self) -> dict[str, AnyScores]:
        return {"alone": self.alone, "shared": self.shared, "adapted": self.adapted}


class HospitalScores(Document):
    """A hospital's number of training images, and its score with each of MODELS."""

    images: int
    alone: float
    shared: float
    adapted: float


class OwnModels(Stored):
    """One measure for each simulated hospital that has enough patients, on its own mix of cases."""

    FORMAT = OWN_MODELS
    format: int = OWN_MODELS.version
    private: Literal[False] = False
    measure: str
    scored_on: Text
    hospitals: dict[Name, HospitalScores]
    away: Annotated[dict[Name, HospitalScores], Field(exclude_if=unset)] = Field(default={})
    """The same models' scores on the other sites' test patients, if the data says whose each is."""

    def at_other_sites(self) -> "OwnModels":
        """Return the scores away from home in the place of those at home."""
        changes = {"scored_on": "the other sites' test images", "hospitals": self.away, "away": {}}
        return self.model_copy(update=changes)

    def mean_of(self, model: str) -> float:
        """Return the hospitals' mean score with one of MODELS."""
        return mean(getattr(scores, model) for scores in self.hospitals.values())


def adaptation_page(found: Adaptation) -> str:
    """Return the report.html of a folder that `adapt` made."""
    values = {"found": found, "rows": _three_models(found), "facts": _facts(found), "models": MODELS}
    return render(REPORTS, "adaptation.html", **values)


def adaptation_summary(found: Adaptation) -> str:
    """Return the summary.txt of a folder that `adapt` made."""
    table = as_table(_three_models(found))
    return "\n".join([*_facts(found), "", *table, "", found.verdict.words, *found.notes, "", found.warning])


def by_hospital(own: OwnModels) -> list[tuple[str, Rows]]:
    """Return the captions and the tables of each hospital's three scores: at home, and if they are known, away."""
    return [_table(scores) for scores in (own, own.at_other_sites()) if scores.hospitals]


def _table(own: OwnModels) -> tuple[str, Rows]:
    rows = [
        [name, f"{scores.images:,}", *(in_words(own.measure, getattr(scores, model)) for model in MODELS)]
        for name, scores in own.hospitals.items()
    ]
    means = ["Mean", "", *(in_words(own.measure, own.mean_of(model)) for model in MODELS)]
    caption = f"{MEASURES[own.measure].name} at each hospital, on {own.scored_on}"
    return caption, [["Hospital", "Training images", *map(str.capitalize, MODELS)], *rows, means]


def _facts(found: Adaptation) -> list[str]:
    return [
        f"The study {found.study} was adapted with a linear head on {found.head}, fitted to {found.trained_on:,} "
        f"{found.unit}s. The shared model's answers count {found.weight_of_shared:.2f} times in it. Alone is the same "
        "kind of head without them.",
        f"All three are scored on {found.scored_on:,} other {found.unit}s: {found.adapted.source}. The intervals are "
        f"at 95%, from a bootstrap over {found.unit}s.",
    ]


def _three_models(found: Adaptation) -> Rows:
    def cell(scores: AnyScores, measure: str) -> str:
        return scores.measures[measure].in_words(scores.figures()[measure], scores.measured_in)

    measures = [key for key in found.adapted.intervals if all(key in one.intervals for one in found.scores.values())]
    rows = [
        [name.capitalize(), *(cell(scores, measure) for measure in measures)] for name, scores in found.scores.items()
    ]
    return [["Model", *(found.adapted.measures[measure].name for measure in measures)], *rows]
