"""What a finished run records: result.json, attention.json, a hospital's releases.json and votes.safetensors.

The server sends only an `Outcome`. Each hospital makes its own `Result` from that and from the study that it approved.
An optional key that has no value is left out of result.json.
"""

import platform
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from pydantic import AfterValidator, Field

from dopafed_common.data.categories import group_names
from dopafed_common.display import harmless
from dopafed_common.formats.documents import BLANK, RESULT, VOTES, Stored, require_undamaged, with_checksum
from dopafed_common.privacy.stage import Rounds
from dopafed_common.schema import Document, Hex32, Name, Text, absent, unset
from dopafed_common.stages.design import Design, Validation
from dopafed_common.stages.table import SURVEY, StageName
from dopafed_common.study.guarantee import Guarantee, accounted
from dopafed_common.study.terms import Study
from dopafed_common.tasks.private_scoring import Z_95
from dopafed_common.tasks.scores import Curves, Figure
from dopafed_common.tasks.table import AnyPrivateScores, AnyScores, NamesTask


class Stretch(Document):
    """Consecutive rounds of one stage."""

    stage: StageName
    first: Rounds
    last: Rounds

    @property
    def length(self) -> int:
        return self.last - self.first + 1

    @classmethod
    def joined(cls, stretches: Iterable["Stretch"]) -> list[Self]:
        """Return the same rounds, which are given in their order, in as few stretches as possible."""
        joined: list[Self] = []
        for stretch in stretches:
            first = stretch.first
            if joined and (joined[-1].stage, joined[-1].last + 1) == (stretch.stage, stretch.first):
                first = joined.pop().first
            joined.append(cls(stage=stretch.stage, first=first, last=stretch.last))
        return joined


class OwnReleases(Document):
    """releases.json, in a hospital's run folder: what its own ledger records of the study."""

    format: Literal[1] = 1
    hospital: Name
    released: list[Stretch]
    failed: list[Stretch]
    """The rounds that it began and gave no release for."""


TestSetProblem = Annotated[Literal["changed", "missing"] | None, Field(exclude_if=absent)]
"""What became of the server's test set after the study began. One that cannot be read counts as missing."""
Evaluated = Annotated[AnyPrivateScores | None, Field(exclude_if=absent)]
Versions = Annotated[dict[Name, Text], Field(max_length=50, exclude_if=unset)]
"""The versions of the server's software."""
_MAX_SCORES_SHOWN = 12
_NAMED = "dopafed", "torch", "opacus", "flwr", "dp-accounting", "transformers"


class Span(Stretch):
    """Consecutive rounds of one stage with the same hospitals and the same fate."""

    hospitals: list[Name]
    """The hospitals that were asked. Where the server has lost its record of that, all that may have been."""
    lost: bool
    answered: Annotated[list[Name] | None, Field(exclude_if=absent)] = None
    """In a lost round, the hospitals whose usable answer reached the server. None if that was not recorded."""
    noise_factor: Annotated[float, Field(ge=1, exclude_if=lambda factor: factor == 1)] = 1.0
    """The noise that the hospitals added, as a multiple of what they add when each has the others' cards."""


class Student(Document):
    """A student's scores. In a run without a student, there is only `test`, which is None."""

    test: AnyScores | None = None
    evaluation: Evaluated = None
    network: Annotated[Text | None, Field(exclude_if=absent)] = None
    images: Annotated[int | None, Field(exclude_if=absent)] = None
    """How many public images it learned from."""


class Survey(Document):
    """Counts of all the hospitals' patients. They are no sample, so their intervals allow only for the noise."""

    patients: Figure
    classes: dict[Text, Figure]
    columns: dict[Text, dict[Text, Figure]]
    curve: Annotated[Curves | None, Field(exclude_if=absent)] = None
    """Everyone's curve, if the task has one."""
    curves_by: Annotated[dict[Text, Curves], Field(exclude_if=unset)] = Field(default={})

    @classmethod
    def of(cls, design: Design, total: NDArray[np.float64], noise: float) -> "Survey":
        """Read the counts from the survey's summed vector, whose entries have the standard deviation `noise`."""
        labels, scales = design.task.metrics.survey(design.classes), SURVEY.scales(design)
        parts = np.split(total, np.cumsum(list(SURVEY.parts(design).values()))[:-1])
        sums = iter([(part / scale, noise / scale) for part, scale in zip(parts, scales, strict=True)])

        def counts(names: Sequence[str]) -> dict[str, Figure]:
            values, std = next(sums)
            return {name: _noisy_count(value, Z_95 * std) for name, value in zip(names, values.tolist(), strict=True)}

        def curves(names: Sequence[str]) -> Curves:
            assert labels.curves is not None
            values, std = next(sums)
            return labels.curves.curves(dict(zip(names, values.reshape(len(names), -1), strict=True)), std)

        groups = {name: group_names(column) for name, column in design.columns.items()}
        return cls(
            patients=counts(["patients"])["patients"],
            classes=counts(labels.names),
            columns={name: counts(own) for name, own in groups.items()},
            curve=curves(["everyone"]) if labels.curves else None,
            curves_by={name: curves(own) for name, own in groups.items() if labels.curves},
        )

    def all_curves(self) -> dict[str, Curves]:
        """Return the curves by their captions."""
        by_column = {f"{own.title}, by {name}": own for name, own in self.curves_by.items()}
        return ({self.curve.title: self.curve} if self.curve else {}) | by_column

    def rows(self, unit: str) -> list[list[str]]:
        """Return the cohort table of a paper, with its header first. `unit` is what was counted."""

        def row(heading: str, name: str, count: Figure) -> list[str]:
            share = f"{min(count.value / everyone, 1):.0%}" if count.interval[0] > 0 and everyone else "too few to tell"
            return [heading, name, f"{count.value:,.0f} ± {count.margin:,.0f}", share]

        everyone, tables = self.patients.value, [("Label", self.classes), *self.columns.items()]
        rows = [row(heading, name, count) for heading, table in tables for name, count in table.items()]
        return [["Characteristic", "Group", f"{unit.capitalize()}s", "Share"], row("All", "", self.patients), *rows]


def _noisy_count(value: float, margin: float) -> Figure:
    return Figure(value=max(value, 0.0), margin=margin, interval=[max(value - margin, 0.0), max(value + margin, 0.0)])


class ColumnWeight(Document):
    """What a change in one input column adds to each of the model's scores."""

    change: Annotated[str, Field(max_length=2000), AfterValidator(harmless)]
    values: Annotated[list[float], Field(min_length=1, max_length=1000)]
    margin: Annotated[float, Field(ge=0)]
    """The noise of this study's training has moved each value by less, at least 19 times in 20."""


ColumnWeights = Annotated[list[ColumnWeight], Field(max_length=10_000, exclude_if=unset)]


class Outcome(Document):
    """The part of a result that only the server knows."""

    history: list[Span]
    test: AnyScores | None
    evaluation: Evaluated = None
    student: Student | None = None
    test_set: TestSetProblem = None
    survey: Survey | None = None
    weights: ColumnWeights = Field(default=[])
    versions: Versions = Field(default={})


def versions() -> dict[str, str]:
    """Return the versions of Python and of the main libraries on this machine."""
    return {"python": platform.python_version(), **{name: metadata.version(name) for name in _NAMED}}


class RoundCounts(Document):
    """What became of the planned rounds, over all stages."""

    done: int
    lost: int
    unused: Annotated[int, Field(exclude_if=unset)] = 0
    """The rounds that were left when the researcher finished the study."""


class Seconds(Document):
    """How long a simulation took."""

    startup: float
    embedding: float
    training: float
    total: float


class Result(NamesTask, Stored):
    """The content of result.json."""

    FORMAT = RESULT
    format: int = RESULT.version
    study: Name
    digest: Hex32
    model: Text
    hospitals: int
    classes: list[Text]
    privacy: Guarantee
    rounds: RoundCounts
    test: AnyScores | None
    evaluation: Evaluated = None
    student: Student = Student()
    test_set: TestSetProblem = None
    survey: Annotated[Survey | None, Field(exclude_if=absent)] = None
    weights: ColumnWeights = Field(default=[])
    validation: Annotated[Validation | None, Field(exclude_if=absent)] = None
    shared_files: Annotated[int | None, Field(ge=0, exclude_if=absent)] = None
    """In a simulated validation, how many of the scored files the model's own study had too, if that is known."""
    was_changed: Annotated[bool, Field(exclude_if=unset)] = False
    """Whether the model got its thresholds or its calibration after it was scored."""
    versions: Versions = Field(default={})
    history: list[Span]
    seconds: Annotated[Seconds | None, Field(exclude_if=absent)] = None

    @property
    def has_model(self) -> bool:
        return self.validation is not None or self.completed("training") > 0

    @property
    def is_simulated(self) -> bool:
        """Say whether the run was a simulation, since only a simulation times itself."""
        return self.seconds is not None

    def weight_rows(self) -> list[list[str]]:
        """Return the table of the input columns' weights, with its header first."""
        is_one = all(len(weight.values) == 1 for weight in self.weights)
        names = ["Weight"] if is_one else self.classes[:_MAX_SCORES_SHOWN]
        rows = [["Change in a column", *names, "Margin from noise"]]
        for weight in self.weights:
            values = [*(f"{value:.3g}" for value in weight.values), *[""] * len(names)]
            rows.append([weight.change, *values[: len(names)], f"± {weight.margin:.2g}"])
        return rows

    def completed(self, stage: str) -> int:
        """Return how many of the stage's rounds gave a sum."""
        return sum(span.length for span in self.history if span.stage == stage and not span.lost)

    def contributors(self, *stages: str) -> set[str]:
        """Return the hospitals in any completed round of these stages, or of the whole study."""
        spans = [span for span in self.history if not span.lost and (span.stage in stages or not stages)]
        return {name for span in spans for name in span.hospitals}


def result_of(study: Study, outcome: Outcome) -> Result:
    """Return a study's result. The study is accounted afresh, so a hospital does not repeat the server's claim."""
    terms = study.terms
    done = sum(span.length for span in outcome.history if not span.lost)
    lost = sum(span.length for span in outcome.history if span.lost)
    return Result(
        study=terms.name,
        digest=study.digest,
        model=terms.model.title if terms.design.classifiers else "a survey",
        hospitals=len(terms.hospitals),
        classes=terms.classes,
        **terms.model.task.spelling,
        privacy=accounted(terms),
        rounds=RoundCounts(done=done, lost=lost, unused=sum(stage.rounds for stage in terms.stages) - done - lost),
        test=outcome.test,
        evaluation=outcome.evaluation,
        student=outcome.student or Student(),
        test_set=outcome.test_set,
        survey=outcome.survey,
        weights=outcome.weights,
        validation=terms.validation,
        versions=outcome.versions,
        history=outcome.history,
    )


class ReportImage(Document):
    """One figure of the report, with what its caption needs."""

    label: Text
    probability: Annotated[float, Field(ge=0, le=1)]
    """The student's probability of the label, the Dice score of a predicted mask, or the pooling's largest weight."""
    jpeg: Annotated[str, Field(pattern="^[A-Za-z0-9+/=]+$")]
    """The image as a JPEG file, in base 64."""
    is_pooling: Annotated[bool, Field(exclude_if=unset)] = False
    """Whether it shows the weights of a model's pooling in a test example."""


class ReportImages(Document):
    """attention.json: a student's attention, or a model's masks or pooling, kept to write the report again."""

    format: Literal[1] = 1
    images: list[ReportImage]


class _VoteNotes(Stored):
    FORMAT = VOTES
    format: int = VOTES.version
    checksum: Hex32 = BLANK
    digest: Hex32
    noise: float
    images: list[Hex32]


@dataclass(frozen=True)
class NoisyVotes:
    """The noisy totals, which are all that a student learns from the hospitals' teachers."""

    totals: NDArray[np.float64]
    """The noisy numbers of votes, with a row for each public image, and a column for each class."""
    noise: float
    """The standard deviation of each total's noise."""

    @classmethod
    def open(cls, path: Path) -> "NoisyVotes":
        """Read votes.safetensors, after checking its hash."""
        require_undamaged(path.read_bytes(), str(path))
        with safetensors.safe_open(path, "np") as file:
            notes = _VoteNotes.checked((file.metadata() or {}).get("dopafed", ""), str(path))
            return cls(file.get_tensor("totals"), notes.noise)

    def encoded(self, digest: str, content_hashes: list[str]) -> bytes:
        """Return the file, which names the study's digest and each row's public image."""
        notes = _VoteNotes(digest=digest, noise=self.noise, images=content_hashes)
        return with_checksum(safetensors.numpy.save({"totals": self.totals}, {"dopafed": notes.model_dump_json()}))
