"""The sections of a study file that set the stages. What is left out gets the stage's default."""

from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from dopafed_common.models.spec import Grid, PixelImageSize
from dopafed_common.models.student_kinds import STUDENTS
from dopafed_common.privacy.stage import Bound, NoiseMultiplier, Rounds, SamplingRate
from dopafed_common.schema import Document, Text, one_of
from dopafed_common.tasks.readings import Asked
from dopafed_common.tasks.task import Balance

MIN_POOL = 10
LearningRate = Annotated[float, Field(gt=0, le=1e6)]
Momentum = Annotated[float, Field(ge=0, lt=1)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
Views = Annotated[int, Field(ge=1, le=64)]
PoolSize = Annotated[int, Field(ge=MIN_POOL, le=100_000)]
TeacherCount = Annotated[int, Field(ge=1, le=10_000)]
Epochs = Annotated[int, Field(ge=1, le=10_000)]
Labels = Literal["soft", "hard"]
Threshold = Annotated[float, Field(ge=0)]
ModelWeight = Annotated[float, Field(ge=0, le=1)]
HeldOut = Annotated[float, Field(ge=0.01, le=0.5)]


class TrainingPlan(Document):
    rounds: Rounds | None = None
    clip: Bound | None = None
    sampling_rate: SamplingRate | None = None
    learning_rate: LearningRate | None = None
    momentum: Momentum = 0.9
    seed: Seed = 0
    balance: Balance | None = None
    noise_multiplier: NoiseMultiplier | None = None
    augmentations: Views | None = None
    flips: bool | None = None
    start_from: Text | None = None
    """The folder of a finished run. The path stays on the server."""


class DistillationPlan(Document):
    share: Annotated[float, Field(ge=0.01, le=1)] = 1.0
    """Of the budget, for the votes. Training gets the rest."""
    student: Annotated[str, one_of(STUDENTS)] | None = None
    teacher: Literal["head", "cnn", "gat"] = "head"
    teachers: TeacherCount | None = None
    teacher_epochs: Epochs | None = None
    images: PoolSize = 5000
    rounds: Rounds = 5
    labels: Labels = "soft"
    smoothing: bool = True
    threshold: Threshold | None = None
    model_weight: ModelWeight | None = None
    epochs: Epochs | None = None
    image_size: PixelImageSize = 32
    grid: Grid = 4

    @model_validator(mode="after")
    def _settings_go_together(self) -> Self:
        if 0.95 < self.share < 1:
            raise ValueError("share should be at most 0.95 to leave training enough, or 1 for no training")
        if self.share == 1 and self.model_weight:
            raise ValueError("model_weight needs a trained model; remove it, or lower share")
        if self.teacher == "head" and self.teacher_epochs:
            raise ValueError("teacher_epochs is for the teachers cnn and gat; remove it")
        return self


class EvaluationPlan(Asked):
    share: Annotated[float, Field(ge=0, le=1)] = 1.0
    """Of a held-out patient's budget, which takes nothing from training. 0 turns evaluation off."""
    held_out: HeldOut = 0.2
    by: Text | None = None
    """A column, whose groups are each scored."""
    validate_model: Annotated[Text | None, Field(alias="validate")] = None
    """The folder of a finished run, whose model is scored on all patients. The path stays on the server."""

    @model_validator(mode="after")
    def _share_is_of_use(self) -> Self:
        if 0 < self.share < 0.01:
            raise ValueError("share should be at least 0.01, or 0 for no evaluation")
        return self


class SurveyPlan(Document):
    share: Annotated[float, Field(ge=0.01, le=1)] = 1.0
    """Of what the later stages leave. With 1, the study only counts."""

    @model_validator(mode="after")
    def _leaves_enough(self) -> Self:
        if 0.5 < self.share < 1:
            raise ValueError("share should be at most 0.5 to leave training enough, or 1 for no training")
        return self


class StageSettings(NamedTuple):
    training: TrainingPlan
    distillation: DistillationPlan
    evaluation: EvaluationPlan
    survey: SurveyPlan = SurveyPlan()
