"""What a study learns. Its stages follow from that.

First come the tables of a study file that set the stages, in which what is left out gets the stage's default. Then come
the parts of a study that say the same explicitly. `Design` gathers those parts, and is all that a kind of stage looks
at.
"""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from dopafed_common.data.categories import group_names
from dopafed_common.models.families import STUDENTS
from dopafed_common.models.spec import Grid, ModelSpec, NetworkSpec, PixelImageSize, PixelsSpec, StudentSpec
from dopafed_common.privacy.stage import Bound, NoiseMultiplier, Rounds, SamplingRate, Unit
from dopafed_common.schema import Document, Hex32, Name, Text, one_of, unset
from dopafed_common.tasks.scores import Levels
from dopafed_common.tasks.task import Balance, CountsLayout, Task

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
    """The table [training] of a study file."""

    rounds: Rounds | None = None
    """The number of training rounds. Those of the statistics come on top. The default depends on the model."""
    clip: Bound | None = None
    """C, the bound on the norm of one patient's gradient. The default depends on the model and the task."""
    sampling_rate: SamplingRate | None = None
    """The probability that a patient is in a round. The default depends on the model."""
    learning_rate: LearningRate | None = None
    """The factor on the mean clipped gradient. By default it follows from the noise."""
    momentum: Momentum = 0.9
    """The momentum of gradient descent."""
    seed: Seed = 0
    """The seed of the first weights, and of a simulation's splits. It never fixes the noise."""
    balance: Balance | None = None
    """A way to find more of the rare classes: `weights` in the loss, or shifted `thresholds`. By default there is
    none."""
    noise_multiplier: NoiseMultiplier | None = None
    """This fixes the σ of training, which by default is calibrated to the budget. The study is refused if it then costs
    more than `privacy.epsilon`."""
    augmentations: Views | None = None
    """The number of random views of each image, whose gradients are averaged before clipping. By default there are
    none, and a frozen backbone cannot have any."""
    flips: bool | None = None
    """Whether those views may be mirrored, as they are by default. Turn it off where left and right matter."""
    start_from: Text | None = None
    """The folder of a finished run, whose model training begins from. The path stays on the server."""


class DistillationPlan(Document):
    """The table [distillation] of a study file."""

    share: Annotated[float, Field(ge=0.01, le=1)] = 1.0
    """The votes' share of the budget. With 0.01 to 0.95, training gets the rest. With 1, the study makes only a
    student."""
    student: Annotated[str, one_of(STUDENTS)] | None = None
    """The student's network: `patch-gat`, `bag-gat`, `gat-lite`, `gat` or `cnn`. The default is `patch-gat`, but
    `bag-gat` with soft-max pooling, and `gat-lite` if the model is `cnn`."""
    teacher: Literal["head", "cnn", "gat"] = "head"
    """The teachers' kind."""
    teachers: TeacherCount | None = None
    """The number of teachers in each hospital. The default for heads is 3,000 divided among the hospitals, and
    otherwise 1."""
    teacher_epochs: Epochs | None = None
    """How long `cnn` and `gat` teachers train. The default is 20."""
    images: PoolSize = 5000
    """The most public images to vote on. Duplicates count once, and of too many, those with the lowest content hashes
    are taken."""
    rounds: Rounds = 5
    """The votes are released this many times and averaged. That adds no noise, and a lost round costs only its own
    part."""
    labels: Labels = "soft"
    """Whether the student learns from `soft` labels or from `hard` ones."""
    smoothing: bool = True
    """Whether the votes' totals are smoothed. Without it, heads do not vote by similarity."""
    threshold: Threshold | None = None
    """An image is used only if its top class has a margin of this many votes. If none has, all are used, with a
    warning. By default all are used."""
    model_weight: ModelWeight | None = None
    """The trained model's part in each label. That model is already private, so it teaches at no cost. The default is
    0.5 if the study trains a model."""
    epochs: Epochs | None = None
    """How long the student trains. The default depends on the number of public images."""
    image_size: PixelImageSize = 32
    """The image size for students and teachers that work on pixels. It is a multiple of 8."""
    grid: Grid = 4
    """The number of cells along each side of the grid of `patch-gat`."""

    @model_validator(mode="after")
    def _settings_go_together(self) -> Self:
        if 0.95 < self.share < 1:
            raise ValueError("share should be at most 0.95 to leave training enough, or 1 for no training")
        if self.share == 1 and self.model_weight:
            raise ValueError("model_weight needs a trained model; remove it, or lower share")
        if self.teacher == "head" and self.teacher_epochs:
            raise ValueError("teacher_epochs is for the teachers cnn and gat; remove it")
        return self


class EvaluationPlan(Levels):
    """The table [evaluation] of a study file."""

    share: Annotated[float, Field(ge=0, le=1)] = 1.0
    """The share of a held-out patient's budget that is used, from 0.01. A smaller one gives training nothing more. With
    0, the study has no evaluation."""
    held_out: HeldOut = 0.2
    """The probability that a patient is held out."""
    by: Text | None = None
    """One of the declared `columns`, whose groups are each scored."""
    validate_model: Annotated[Text | None, Field(alias="validate")] = None
    """The folder of a finished run, whose model is scored on all patients. Nothing is trained, and `share` and
    `held_out` play no part. The path stays on the server."""

    @model_validator(mode="after")
    def _share_is_of_use(self) -> Self:
        if 0 < self.share < 0.01:
            raise ValueError("share should be at least 0.01, or 0 for no evaluation")
        return self


class SurveyPlan(Document):
    """The table [survey] of a study file."""

    share: Annotated[float, Field(ge=0.01, le=1)] = 1.0
    """The counts' share of the budget. With 1 the study only counts, and with 0.01 to 0.5 it counts before it
    trains."""

    @model_validator(mode="after")
    def _leaves_enough(self) -> Self:
        if 0.5 < self.share < 1:
            raise ValueError("share should be at most 0.5 to leave training enough, or 1 for no training")
        return self


class StageSettings(NamedTuple):
    """Those four tables together, with the defaults for any that the file lacks."""

    training: TrainingPlan
    distillation: DistillationPlan
    evaluation: EvaluationPlan
    survey: SurveyPlan


class Optimiser(Document):
    """How the server turns noisy sums into a model. None of it bears on privacy."""

    learning_rate: LearningRate | None
    momentum: Momentum
    seed: Seed
    balance: Balance | None = None


class Augmentation(Document):
    """How each training image is randomly shifted and mirrored."""

    views: Views
    """How many augmented copies take the place of each image in each round."""
    flips: bool


class PoolPin(Document):
    """The public images that are voted on, in the order of their content hashes."""

    images: PoolSize
    size: Annotated[int, Field(ge=1)]
    """The bytes of all the images together."""
    sha256: Hex32


class HeadTeachers(Document):
    """Teachers that are ridge regressions on the model's features."""

    kind: Literal["head"] = "head"
    count: TeacherCount
    """How many teachers each hospital has."""
    by_likeness: Annotated[int, Field(ge=1, le=256)] | None = None
    """A head with at most this many images fits nothing. Each of them votes for its class on the images like it."""

    @property
    def votes_by_similarity(self) -> bool:
        return self.by_likeness is not None

    def network(self, model: ModelSpec) -> NetworkSpec:
        """Return the description of the network whose input the teachers take."""
        return model

    def words(self, model: ModelSpec) -> str:
        """Describe the teachers for a review."""
        heads = f"linear heads on {model.pin.name if model.pin else 'fixed pixel features'}"
        return f"{heads}, which vote by likeness with up to {self.by_likeness} images" if self.by_likeness else heads


class NetworkTeachers(Document):
    """Teachers that are small networks on pixels, trained in the ordinary way. The methods are as for heads."""

    kind: Literal["network"] = "network"
    count: TeacherCount
    spec: PixelsSpec
    epochs: Epochs

    @property
    def votes_by_similarity(self) -> bool:
        return False

    def network(self, model: ModelSpec) -> NetworkSpec:
        return self.spec

    def words(self, model: ModelSpec) -> str:
        return f"{self.spec.network}, trained for {self.epochs} epochs"


class StudentTraining(Document):
    """How the server turns noisy totals into a student. None of it bears on privacy."""

    labels: Labels
    smoothing: bool
    threshold: Threshold | None
    model_weight: ModelWeight
    epochs: Epochs


class Distillation(Document):
    """How a student learns from the teachers' noisy votes on public images."""

    pool: PoolPin
    teachers: Annotated[HeadTeachers | NetworkTeachers, Field(discriminator="kind")]
    components: Annotated[int, Field(ge=1, le=4096)]
    """The largest number of principal components of the pool that heads see, and that smooth the totals."""
    student: StudentSpec
    student_training: StudentTraining = Field(alias="lessons")


def pool_hash(content_hashes: Iterable[str]) -> str:
    """Return the hash that pins some public images, given the hashes of their contents in order."""
    return hashlib.sha256("".join(content_hashes).encode()).hexdigest()


class Evaluation(Levels):
    """How the finished model is scored on the hospitals' patients."""

    held_out: HeldOut
    """The probability that a patient is held out, where the data has no splits."""
    parallel: bool = True
    """Whether it is accounted beside the other stages, and not added to them. No new study adds it."""
    by: Text | None = None
    """The column whose groups are each scored."""


class Validation(Document):
    """A finished model, which the study scores and does not train."""

    sha256: Hex32
    trained_at: Annotated[list[Name], Field(max_length=500)]
    """The hospitals of this study that the model's own study had too, by the server's word."""
    has_earlier_studies: Annotated[bool, Field(exclude_if=unset)] = False
    """Whether the model goes back further than that study, to hospitals that are not known."""

    @property
    def trainers(self) -> str:
        """Say which of the study's hospitals also trained the model, and what that does to its scores."""
        unknown = "The model goes back to an earlier study, and it is not known whether"
        if self.trained_at:
            known = f"{', '.join(self.trained_at)} also trained the model, so its scores lean high."
            return f"{known} {unknown} the others were in that one." if self.has_earlier_studies else known
        if self.has_earlier_studies:
            return f"{unknown} these hospitals were in that one. If so, its scores lean high."
        return "None of these hospitals was in the study that trained the model."


@dataclass(frozen=True, kw_only=True)
class Design:
    """All of a study that decides which stages it has, and what their vectors hold."""

    model: ModelSpec
    classes: Sequence[str]
    unit: Unit
    has_pool: bool
    """Whether the server has public images."""
    trains: bool = True
    balance: Balance | None = None
    augmentation: Augmentation | None = None
    distillation: Distillation | None = None
    evaluation: Evaluation | None = None
    is_continued: bool = False
    """Whether training begins from an earlier study's model, whose fixed layers it keeps."""
    columns: Mapping[str, Sequence[str] | Sequence[float]] = field(default_factory=dict)
    surveys: bool = False
    validation: Validation | None = None
    measures_field_of_view: bool = False
    """Whether the statistics sum the volumes' fields of view."""
    measures_appearance: bool = False
    """Whether they sum the examples' descriptors, for a model that has no mean feature."""

    @property
    def task(self) -> Task:
        return self.model.task

    @property
    def classifiers(self) -> list[NetworkSpec]:
        """Return the descriptions of the model and then the student, as far as the study scores them."""
        networks: list[NetworkSpec] = []
        if self.trains or self.validation:
            networks.append(self.model)
        if self.distillation:
            networks.append(self.distillation.student)
        return networks

    @property
    def groups(self) -> list[str]:
        """Return the names of the groups that are each scored. Without a column to score by, everyone is in one."""
        if self.evaluation and self.evaluation.by:
            return group_names(self.columns[self.evaluation.by])
        return [""]

    @property
    def outputs(self) -> int:
        """How many logits the network has."""
        return self.task.objective.outputs(len(self.classes))

    @property
    def counts_layout(self) -> CountsLayout:
        """Return the layout of what the evaluation counts for one classifier and one group."""
        return self.task.metrics.layout(len(self.classes), len(self.classifiers))
