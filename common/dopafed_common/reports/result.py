"""result.json."""

import platform
from importlib import metadata
from typing import Annotated, Literal

from pydantic import Field

from dopafed_common.formats.documents import RESULT, Stored
from dopafed_common.reports.releases import Stretch
from dopafed_common.reports.survey import Survey
from dopafed_common.schema import Document, Hex32, Name, Text, absent, unset
from dopafed_common.stages.design import Validation
from dopafed_common.study.guarantee import Guarantee, accounted
from dopafed_common.study.terms import Study
from dopafed_common.tasks.figures import AnyPrivateScores, AnyScores
from dopafed_common.tasks.table import NamesTask

TestSetProblem = Annotated[Literal["changed", "missing"] | None, Field(exclude_if=absent)]
"""What became of the server's test set after the study began. One that cannot be read counts as missing."""
Evaluated = Annotated[AnyPrivateScores | None, Field(exclude_if=absent)]
Versions = Annotated[dict[Name, Text], Field(max_length=50, exclude_if=unset)]
"""Of the server's software."""
_NAMED = "dopafed", "torch", "opacus", "flwr", "dp-accounting", "transformers"


class Span(Stretch):
    """Consecutive rounds of one stage with the same hospitals and the same fate."""

    hospitals: list[Name]
    """Those that were asked. Where the server has lost its record of that, all that may have been."""
    lost: bool
    answered: Annotated[list[Name] | None, Field(exclude_if=absent)] = None
    """In a lost round, those whose usable answer reached the server. None if the server has no record of that."""
    noise_factor: Annotated[float, Field(ge=1, exclude_if=lambda factor: factor == 1)] = 1.0
    """The noise that the hospitals added, as a multiple of what they add when each has the others' cards."""


class Student(Document):
    """In a run without a student, there is only `test`, which is None."""

    test: AnyScores | None = None
    evaluation: Evaluated = None
    network: Annotated[Text | None, Field(exclude_if=absent)] = None
    images: Annotated[int | None, Field(exclude_if=absent)] = None
    """How many public images it learned from."""


class Outcome(Document):
    """The part of a result that only the server knows."""

    history: list[Span]
    test: AnyScores | None
    evaluation: Evaluated = None
    student: Student | None = None
    test_set: TestSetProblem = None
    survey: Survey | None = None
    versions: Versions = Field(default={})


def versions() -> dict[str, str]:
    return {"python": platform.python_version(), **{name: metadata.version(name) for name in _NAMED}}


class RoundCounts(Document):
    done: int
    lost: int
    unused: Annotated[int, Field(exclude_if=unset)] = 0
    """Those that were left when the researcher finished the study."""


class Seconds(Document):
    startup: float
    embedding: float
    training: float
    total: float


class Result(NamesTask, Stored):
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
        return self.validation is not None or self.has_completed("training")

    @property
    def is_simulated(self) -> bool:
        """Only a simulation times itself."""
        return self.seconds is not None

    def completed(self, stage: str) -> int:
        """Return how many of the stage's rounds gave a sum."""
        return sum(span.length for span in self.history if span.stage == stage and not span.lost)

    def has_completed(self, stage: str) -> bool:
        return self.completed(stage) > 0

    def contributors(self, *stages: str) -> set[str]:
        """Return the hospitals in any completed round of these stages, or of the whole study."""
        spans = [span for span in self.history if not span.lost and (span.stage in stages or not stages)]
        return {name for span in spans for name in span.hospitals}


def result_of(study: Study, outcome: Outcome) -> Result:
    """Whoever calls this accounts the study afresh, so a hospital's result does not repeat the server's claim."""
    terms = study.terms

    def count(lost: bool) -> int:
        return sum(span.length for span in outcome.history if span.lost == lost)

    done, lost = count(lost=False), count(lost=True)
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
        validation=terms.validation,
        versions=outcome.versions,
        history=outcome.history,
    )
