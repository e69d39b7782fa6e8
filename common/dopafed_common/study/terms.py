"""The frozen study that hospitals approve. Everything in it is explicit, so no default can change its meaning."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from dopafed_common.models.spec import (
    HeadSpec,
    LargeSpec,
    ModelSpec,
    NetworkSpec,
    OnBackbone,
    PatchGatSpec,
    needs_latest_format,
)
from dopafed_common.privacy import integers
from dopafed_common.privacy.stage import Stage, StageName
from dopafed_common.schema import Document, Hex32, Name, absent, unset
from dopafed_common.stages.evaluation import Evaluation, Tally
from dopafed_common.stages.voting import Distillation, vote_bound
from dopafed_common.study import plan

STATISTICS_SCALES = (1 / 3, 2 / 3)
"""Of class shares and features, when both are summed. Features have length √2, so together they have length 1."""


class Privacy(Document):
    epsilon: plan.Epsilon
    """What the study claims. A hospital checks it against the stages."""
    delta: plan.Delta
    unit: plan.Unit
    colluders: plan.Colluders
    min_hospitals: plan.Quorum
    hospitals_per_patient: plan.HospitalsPerPatient = 1


class Optimiser(Document):
    """How the server turns noisy sums into a model. None of it bears on privacy."""

    learning_rate: plan.LearningRate | None
    momentum: plan.Momentum
    seed: plan.Seed
    balance: Annotated[plan.Balance | None, Field(exclude_if=absent)] = None


class Augmentation(Document):
    views: plan.Views
    """Of each image in each round, in its place."""
    flips: bool


class Terms(Document):
    format: Literal[1, 2, 3, 4] = 1
    """The lowest that can say the study, so that as many nodes as possible can read it. See `format_of`."""
    name: Name
    nonce: Hex32
    classes: plan.Classes
    ordered: Annotated[bool, Field(exclude_if=unset)] = False
    hospitals: Annotated[dict[Name, Hex32], Field(max_length=plan.MOST_HOSPITALS)]
    """Each hospital's Ed25519 identity key."""
    privacy: Privacy
    model: ModelSpec
    public_pool: Hex32 | None
    """The hash of the server's public images, if it has any."""
    stages: Annotated[list[Stage], Field(min_length=1)]
    optimiser: Optimiser
    distillation: Annotated[Distillation | None, Field(exclude_if=absent)] = None
    evaluation: Annotated[Evaluation | None, Field(exclude_if=absent)] = None
    superlink: Annotated[bool, Field(exclude_if=unset)] = False
    """Whether it runs on a Flower SuperLink, which ships the code that the hospitals run."""
    augmentation: Annotated[Augmentation | None, Field(exclude_if=absent)] = None

    def stage(self, name: StageName) -> Stage:
        return next(stage for stage in self.stages if stage.name == name)

    @property
    def trains(self) -> bool:
        return self.distillation is None or any(stage.name == "training" for stage in self.stages)

    @property
    def classifiers(self) -> list[NetworkSpec]:
        """The model and then the student, as far as the study makes them."""
        return [*([self.model] if self.trains else []), *([self.distillation.student] if self.distillation else [])]

    @property
    def tally(self) -> Tally:
        return Tally(len(self.classes), len(self.classifiers), self.model.multi_label)

    @property
    def sums_features(self) -> bool:
        return sums_features(self.model, self.public_pool is not None)

    @property
    def round_sizes(self) -> range:
        """Every number of hospitals that a round may have."""
        return range(self.privacy.min_hospitals, len(self.hospitals) + 1)

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if len(set(self.hospitals.values())) < len(self.hospitals):
            raise ValueError("hospitals: two have the same identity key")
        if not self.privacy.colluders < self.privacy.min_hospitals <= len(self.hospitals):
            raise ValueError("privacy.min_hospitals: should be more than colluders, and at most the hospitals")
        expected = dimensions(self.model, len(self.classes), self.public_pool is not None) if self.trains else {}
        if self.distillation:
            expected["voting"] = self.distillation.pool.images * len(self.classes)
        if self.evaluation:
            expected["evaluation"] = len(self.classifiers) * self.tally.size
        if [(stage.name, stage.dimension) for stage in self.stages] != list(expected.items()):
            raise ValueError("stages: they do not match the model and the classes")
        for stage in self.stages:
            if not all(integers.fits(stage, size, self.privacy.colluders) for size in self.round_sizes):
                raise ValueError(f"stages: the noise of {stage.name} would overflow; raise epsilon or lower rounds")
        return self

    @model_validator(mode="after")
    def _distillation_is_consistent(self) -> Self:
        if self.format != (needed := format_of(dict(self))):
            raise ValueError(f"format: should be {needed} for this study")
        if self.model.balanced != bool(self.optimiser.balance):
            raise ValueError("optimiser.balance: should be set for a balanced model, and only then")
        if self.augmentation and isinstance(self.model, HeadSpec):
            raise ValueError("augmentation: needs a model that takes pixels")
        if self.distillation is None:
            return self
        if isinstance(self.model, LargeSpec):
            raise ValueError("distillation: needs cnn or a frozen backbone")
        teachers = self.distillation.teachers
        specs = [self.model, self.distillation.student, *([teachers.spec] if teachers.kind == "network" else [])]
        if any(spec.multi_label for spec in specs):
            raise ValueError(plan.NO_VOTES_ON_FINDINGS)
        if any(spec.ct_window != self.model.ct_window for spec in specs):
            raise ValueError("distillation: the student and the teachers should have the model's CT window")
        if self.stage("voting").bound != vote_bound(self.distillation.pool.images):
            raise ValueError("stages: the bound of voting does not match the number of public images")
        student, model = self.distillation.student, self.model
        if isinstance(student, PatchGatSpec) and not (
            isinstance(model, HeadSpec)
            and (student.backbone, student.image_size) == (model.backbone, model.image_size)
            and 2 * student.features == model.features
        ):
            raise ValueError("distillation.student: patch-gat should have the model's backbone and image size")
        return self


def format_of(terms: Mapping[str, Any]) -> int:
    if needs_latest_format(terms["model"]) or terms.get("augmentation") or terms["privacy"].hospitals_per_patient > 1:
        return 4
    if terms.get("ordered") or not terms["model"].is_plain:
        return 3
    return 2 if any(map(terms.get, ("distillation", "evaluation", "superlink"))) else 1


def finding_scales(findings: int) -> tuple[float, float]:
    """Of the count of patients, and of each finding's after it. Together they are never longer than 1."""
    return math.sqrt(0.5), math.sqrt(0.5 / findings)


def sums_features(model: ModelSpec, has_pool: bool) -> bool:
    """Whether the mean feature has to come from the hospitals."""
    return isinstance(model, OnBackbone) and not has_pool


def dimensions(model: ModelSpec, classes: int, has_pool: bool) -> dict[str, int]:
    """The stages that train a model, in order, with the length of each one's vector."""
    features = model.features if isinstance(model, OnBackbone) and sums_features(model, has_pool) else 0
    return {"statistics": model.multi_label + classes + features, "training": model.parameters(classes)}


@dataclass(frozen=True)
class Study:
    """Terms together with the exact bytes that they were read from, which are what the digest covers."""

    document: bytes
    terms: Terms
    digest: str

    @classmethod
    def read(cls, document: bytes, what: str = "The study") -> "Study":
        return cls(document, Terms.checked(document, what), hashlib.sha256(document).hexdigest())
