"""result.json."""

from typing import Annotated, Any, Literal

from pydantic import Field

from dopafed_common.models.spec import OnBackbone
from dopafed_common.privacy.stage import StageName
from dopafed_common.results.releases import Stretch
from dopafed_common.schema import Document, Hex32, Name, Text, absent, unset
from dopafed_common.study.guarantee import Guarantee, accounted
from dopafed_common.study.terms import Study

Fraction = Annotated[float, Field(ge=0, le=1)]
Curves = Annotated[
    dict[Text, list[Annotated[list[Fraction], Field(min_length=2, max_length=2)]]] | None, Field(exclude_if=absent)
]
"""For each class that has one, its ROC curve: points of the false positive rate and the recall."""
Kappa = Annotated[float, Field(ge=-1, le=1)]
HELD_OUT = "the hospitals' held-out patients, with noise"


class Scores(Document):
    source: Text
    images: int
    accuracy: Fraction
    balanced_accuracy: Fraction | None
    """None if noise drowns a class's recall."""
    auc: Fraction | None
    """Each class against the rest, averaged over the classes in the test set. None if there is only one."""
    recall: dict[Text, Fraction | None]
    """None for a class that the test set lacks."""
    auc_by_finding: Annotated[dict[Text, Fraction | None] | None, Field(exclude_if=absent)] = None
    """In a multi-label study, where the scores above are means over the findings."""
    kappa: Annotated[Kappa | None, Field(exclude_if=absent)] = None
    """Quadratic, for ordered classes."""
    confusion: Annotated[list[list[Annotated[int, Field(ge=0, le=2**53)]]] | None, Field(exclude_if=absent)] = None
    """As in `PrivateScores`."""
    recall_interval: Annotated[
        dict[Text, Annotated[list[Fraction], Field(min_length=2, max_length=2)]] | None, Field(exclude_if=absent)
    ] = None
    """Wilson's, at 95%, as if each image were drawn on its own."""
    roc: Curves = None


class Estimate(Document):
    value: Fraction
    margin: Annotated[float, Field(ge=0)]
    """The noise stays within this 19 times in 20. The chance of who was held out is not in it."""


class KappaEstimate(Document):
    value: Kappa
    margin: Annotated[float, Field(ge=0)]


class PrivateScores(Document):
    """Scores on the hospitals' held-out patients, who each count once. None where the noise drowns a score."""

    patients: float
    """Noisy, like the confusion matrix. In a study by image, images."""
    confusion: list[list[float]]
    """True class × predicted class. For each finding, a row: true negatives, false positives, misses and hits."""
    confusion_margin: float
    accuracy: Estimate | None
    balanced_accuracy: Estimate | None
    auc: Estimate | None
    recall: dict[Text, Estimate | None]
    auc_by_finding: Annotated[dict[Text, Estimate | None] | None, Field(exclude_if=absent)] = None
    kappa: Annotated[KappaEstimate | None, Field(exclude_if=absent)] = None
    roc: Curves = None

    def plainly(self) -> Scores | None:
        """In the form of a test set's scores, if enough is known."""
        if self.accuracy is None:
            return None
        return Scores(
            source=HELD_OUT,
            images=round(self.patients),
            accuracy=self.accuracy.value,
            balanced_accuracy=self.balanced_accuracy.value if self.balanced_accuracy else None,
            auc=self.auc.value if self.auc else None,
            recall=_values(self.recall),
            auc_by_finding=_values(self.auc_by_finding) if self.auc_by_finding else None,
            kappa=self.kappa.value if self.kappa else None,
        )


def _values(estimates: dict[str, Estimate | None]) -> dict[str, float | None]:
    return {name: estimate.value if estimate else None for name, estimate in estimates.items()}


TestSetProblem = Annotated[Literal["changed", "missing"] | None, Field(exclude_if=absent)]
"""What became of the server's test set after the study began. One that cannot be read counts as missing."""
Evaluated = Annotated[PrivateScores | None, Field(exclude_if=absent)]


class Span(Stretch):
    """Consecutive rounds of one stage with the same hospitals and the same fate."""

    hospitals: list[Name]
    """Those that were asked. Where the server has lost its record of that, all that may have been."""
    lost: bool
    answered: Annotated[list[Name] | None, Field(exclude_if=absent)] = None
    """In a lost round, those whose usable answer reached the server. None if the server has no record of that."""


class Student(Document):
    """In a run without a student, there is only `test`, which is None."""

    test: Scores | None = None
    evaluation: Evaluated = None
    network: Annotated[Text | None, Field(exclude_if=absent)] = None
    images: Annotated[int | None, Field(exclude_if=absent)] = None
    """How many public images it learned from."""


class Outcome(Document):
    """The part of a result that only the server knows."""

    history: list[Span]
    test: Scores | None
    evaluation: Evaluated = None
    student: Annotated[Student | None, Field(exclude_if=absent)] = None
    test_set: TestSetProblem = None

    def in_format_1(self) -> "Outcome":
        """For a node that knows only results of format 1, and refuses keys that it does not know."""
        history = [span.model_copy(update={"answered": None}) for span in self.history]
        return self.model_copy(update={"history": history, "test_set": None})

    def without_charts(self) -> "Outcome":
        """For a node of a release that has no report, and refuses keys that it does not know."""
        charts = {"test": {"confusion", "recall_interval", "roc"}, "evaluation": {"roc"}}
        left_out: dict[str, Any] = {**charts, "student": charts}
        return Outcome.model_validate(self.model_dump(exclude=left_out))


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


class Result(Document):
    format: Literal[1, 2] = 1
    """2 if it has `answered` or `test_set`."""
    study: Name
    digest: Hex32
    model: Text
    hospitals: int
    classes: list[Text]
    multi_label: Annotated[bool, Field(exclude_if=unset)] = False
    privacy: Guarantee
    rounds: RoundCounts
    test: Scores | None
    evaluation: Evaluated = None
    student: Student = Student()
    test_set: TestSetProblem = None
    history: list[Span]
    seconds: Annotated[Seconds | None, Field(exclude_if=absent)] = None

    def has_completed(self, stage: StageName) -> bool:
        """Whether any round of the stage gave a sum."""
        return any(span.stage == stage and not span.lost for span in self.history)


def result_of(study: Study, outcome: Outcome) -> Result:
    """Whoever calls this accounts the study afresh, so a hospital's result does not repeat the server's claim."""
    terms = study.terms

    def count(lost: bool) -> int:
        return sum(span.length for span in outcome.history if span.lost == lost)

    done, lost = count(lost=False), count(lost=True)
    return Result(
        format=1 if outcome == outcome.in_format_1() else 2,
        study=terms.name,
        digest=study.digest,
        model=terms.model.backbone.name if isinstance(terms.model, OnBackbone) else terms.model.kind,
        hospitals=len(terms.hospitals),
        classes=terms.classes,
        multi_label=terms.model.multi_label,
        privacy=accounted(terms),
        rounds=RoundCounts(done=done, lost=lost, unused=sum(stage.rounds for stage in terms.stages) - done - lost),
        test=outcome.test,
        evaluation=outcome.evaluation,
        student=outcome.student or Student(),
        test_set=outcome.test_set,
        history=outcome.history,
    )
