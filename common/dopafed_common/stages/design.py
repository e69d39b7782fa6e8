"""What a study learns, and the parts of a study that say so. The stages follow from it."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field

from dopafed_common.data.groups import group_names
from dopafed_common.models.spec import ModelSpec, NetworkSpec, PixelsSpec, StudentSpec
from dopafed_common.privacy.stage import Unit
from dopafed_common.schema import Document, Hex32, Name, Text, unset
from dopafed_common.stages.settings import (
    Epochs,
    HeldOut,
    Labels,
    LearningRate,
    ModelWeight,
    Momentum,
    PoolSize,
    Seed,
    TeacherCount,
    Threshold,
    Views,
)
from dopafed_common.tasks.readings import Asked
from dopafed_common.tasks.tally import Tally
from dopafed_common.tasks.task import Balance, Task


class Optimiser(Document):
    """How the server turns noisy sums into a model. None of it bears on privacy."""

    learning_rate: LearningRate | None
    momentum: Momentum
    seed: Seed
    balance: Balance | None = None


class Augmentation(Document):
    views: Views
    """Of each image in each round, in its place."""
    flips: bool


class PoolPin(Document):
    """The public images that are voted on, in the order of their content hashes."""

    images: PoolSize
    size: Annotated[int, Field(ge=1)]
    """In bytes, all together."""
    sha256: Hex32


class HeadTeachers(Document):
    """Ridge regressions on the model's features."""

    kind: Literal["head"] = "head"
    count: TeacherCount
    """In each hospital."""
    by_likeness: Annotated[int, Field(ge=1, le=256)] | None = None
    """A head with at most this many images fits nothing. Each of them votes for its class on the images like it."""

    @property
    def votes_by_likeness(self) -> bool:
        return self.by_likeness is not None

    def network(self, model: ModelSpec) -> NetworkSpec:
        """The network whose input the teachers take."""
        return model

    def words(self, model: ModelSpec) -> str:
        heads = f"linear heads on {model.pin.name if model.pin else 'fixed pixel features'}"
        return f"{heads}, which vote by likeness with up to {self.by_likeness} images" if self.by_likeness else heads


class NetworkTeachers(Document):
    kind: Literal["network"] = "network"
    count: TeacherCount
    spec: PixelsSpec
    epochs: Epochs

    @property
    def votes_by_likeness(self) -> bool:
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
    pool: PoolPin
    teachers: Annotated[HeadTeachers | NetworkTeachers, Field(discriminator="kind")]
    components: Annotated[int, Field(ge=1, le=4096)]
    """The most principal components of the pool that heads see, and that smooth the totals."""
    student: StudentSpec
    student_training: StudentTraining = Field(alias="lessons")


def pool_hash(content_hashes: Iterable[str]) -> str:
    return hashlib.sha256("".join(content_hashes).encode()).hexdigest()


class Evaluation(Asked):
    held_out: HeldOut
    """The chance that a patient is held out, where the data has no splits."""
    parallel: bool = True
    """Whether it is accounted beside the other stages, and not added to them. No new study adds it."""
    by: Text | None = None
    """The column whose groups are each scored."""


class Validation(Document):
    """A finished model, which the study scores and does not train."""

    sha256: Hex32
    trained_at: Annotated[list[Name], Field(max_length=500)]
    """Those of this study's hospitals that the model's own study had too, by the server's word."""
    has_earlier_studies: Annotated[bool, Field(exclude_if=unset)] = False
    """Whether the model goes back further than that study, to hospitals that are not known."""

    @property
    def trainers(self) -> str:
        unknown = "The model goes back to an earlier study, and it is not known whether"
        if self.trained_at:
            known = f"{', '.join(self.trained_at)} also trained the model, so its scores lean high."
            return f"{known} {unknown} the others were in that one." if self.has_earlier_studies else known
        if self.has_earlier_studies:
            return f"{unknown} these hospitals were in that one. If so, its scores lean high."
        return "None of these hospitals was in the study that trained the model."


@dataclass(frozen=True, kw_only=True)
class Design:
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
        """The model and then the student, as far as the study makes them."""
        return [
            *([self.model] if self.trains or self.validation else []),
            *([self.distillation.student] if self.distillation else []),
        ]

    @property
    def groups(self) -> list[str]:
        """Those that are each scored. Without a column to score by, everyone is in one."""
        return group_names(self.columns[by]) if self.evaluation and (by := self.evaluation.by) else [""]

    @property
    def tally(self) -> Tally:
        return self.task.tally(len(self.classes), len(self.classifiers))
