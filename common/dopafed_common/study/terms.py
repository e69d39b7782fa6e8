"""The study that hospitals approve. Everything in it is explicit, so no default can change its meaning."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from dopafed_common.data.groups import Columns
from dopafed_common.data.per import EXAM
from dopafed_common.models.spec import ModelSpec
from dopafed_common.privacy import integers
from dopafed_common.privacy.stage import Neighbours, Stage, Unit
from dopafed_common.schema import Document, Hex32, Name, absent, unset
from dopafed_common.stages.design import Augmentation, Design, Distillation, Evaluation, Optimiser, Validation
from dopafed_common.stages.table import STAGES, require_compatible, stages_of
from dopafed_common.study import plan
from dopafed_common.study.about import UNSTATED, About
from dopafed_common.tasks.classes import Classes


class Privacy(Document):
    epsilon: plan.Epsilon
    """What the study claims. A hospital checks it against the stages."""
    delta: plan.Delta
    unit: Unit
    colluders: plan.Colluders
    min_hospitals: plan.Quorum
    hospitals_per_patient: plan.HospitalsPerPatient = 1


class Terms(Document):
    format: Literal[1, 2, 3, 4, 5, 6] = 1
    """The lowest that can say the study, so that as many nodes as possible can read it. See `format_of`."""
    name: Name
    about: Annotated[About, Field(exclude_if=unset)] = UNSTATED
    nonce: Hex32
    classes: Classes
    ordered: Annotated[bool, Field(exclude_if=unset)] = False
    hospitals: Annotated[dict[Name, Hex32], Field(max_length=plan.MAX_HOSPITALS)]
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
    start_from: Annotated[Hex32 | None, Field(exclude_if=absent)] = None
    """The SHA-256 of the earlier study's model file that training begins from."""
    columns: Annotated[Columns, Field(exclude_if=unset)] = Field(default={})
    surveys: Annotated[bool, Field(exclude_if=unset)] = False
    validation: Annotated[Validation | None, Field(exclude_if=absent)] = None
    measures_field_of_view: Annotated[bool, Field(exclude_if=unset)] = False
    measures_appearance: Annotated[bool, Field(exclude_if=unset)] = False

    def stage(self, name: str) -> Stage:
        return next(stage for stage in self.stages if stage.name == name)

    @property
    def trains(self) -> bool:
        is_all_it_can_do = not (self.distillation or self.surveys or self.validation)
        return is_all_it_can_do or any(stage.name == "training" for stage in self.stages)

    @property
    def design(self) -> Design:
        return Design(
            model=self.model,
            classes=self.classes,
            unit=self.privacy.unit,
            has_pool=self.public_pool is not None,
            trains=self.trains,
            balance=self.optimiser.balance,
            augmentation=self.augmentation,
            distillation=self.distillation,
            evaluation=self.evaluation,
            is_continued=self.start_from is not None,
            columns=self.columns,
            surveys=self.surveys,
            validation=self.validation,
            measures_field_of_view=self.measures_field_of_view,
            measures_appearance=self.measures_appearance,
        )

    @property
    def sides(self) -> tuple[list[Stage], list[Stage]]:
        """The stages that are accounted one after another, and those that are accounted beside them."""
        is_parallel = self.evaluation is not None and self.evaluation.parallel and not self.validation
        held_out = [stage for stage in self.stages if is_parallel and STAGES[stage.name].reads_held_out]
        return [stage for stage in self.stages if stage not in held_out], held_out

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
        if self.evaluation and self.evaluation.by not in (None, *self.columns):
            raise ValueError(f"evaluation.by: declare the values of {self.evaluation.by} under [columns]")
        unused = [
            name for name in self.columns if not (self.surveys or (self.evaluation and self.evaluation.by == name))
        ]
        if unused:
            raise ValueError(f"columns: nothing uses {unused[0]}; add [survey] or evaluation.by, or remove it")
        if self.validation and [stage.name for stage in self.stages] != ["evaluation"]:
            raise ValueError("validation: its only stage should be the evaluation")
        design = self.design
        expected = [(kind.name, kind.dimension(design)) for kind in stages_of(design)]
        if [(stage.name, stage.dimension) for stage in self.stages] != expected:
            raise ValueError("stages: they do not match the model and the classes")
        for stage in self.stages:
            # The accountant credits sampling for adding a vector. For changing one, that would understate ε.
            if STAGES[stage.name].neighbours is Neighbours.CHANGES and stage.sampling_rate != 1:
                raise ValueError(f"stages: {stage.name} should have a sampling_rate of 1; teachers are not sampled")
            if not integers.fits(stage, len(self.hospitals)):
                raise ValueError(f"stages: the noise of {stage.name} would overflow; raise epsilon or lower rounds")
        return self

    @model_validator(mode="after")
    def _settings_go_together(self) -> Self:
        if self.format != (needed := format_of(dict(self))):
            raise ValueError(f"format: should be {needed} for this study")
        problem = plan.unit_problem(self.privacy.unit, self.model.input.per)
        if problem:
            raise ValueError(problem)
        if (self.model.thresholds or self.model.calibration) and not self.validation:
            raise ValueError("thresholds and calibration are not for a study to set; see `dopafed calibrate`")
        segments_volumes = self.model.outlines and self.model.outlines.is_of_volumes
        if self.measures_field_of_view and not (segments_volumes and self.trains):
            raise ValueError("measures_field_of_view: should be set only if a model is trained to segment volumes")
        if self.measures_appearance and (self.model.centred_features or not self.trains):
            raise ValueError("measures_appearance: should be set only if a model without a mean feature is trained")
        if self.start_from and not self.trains:
            raise ValueError("start_from: should be set only if a model is trained")
        if self.model.balanced != bool(self.optimiser.balance) and not self.validation:
            raise ValueError("optimiser.balance: should be set for a balanced model, and only then")
        require_compatible(
            self.model.task,
            self.model.family,
            ordered=self.ordered,
            class_weights=self.optimiser.balance == "weights",
            balance=self.optimiser.balance,
            per_exam=self.model.per == EXAM.name,
            augmentation=self.augmentation,
            distillation=self.distillation,
        )
        problem = self.model.task.problem(self.classes)
        if problem:
            raise ValueError(problem)
        key = self.model.task.undeclared
        if key:
            raise ValueError(f"model: lacks a key such as {key}")
        if self.model.outlines and self.model.outlines.structures != self.classes:
            raise ValueError("model.structures: should be the classes")
        for stage in self.stages:
            problem = STAGES[stage.name].problem(self.design, stage)
            if problem:
                raise ValueError(problem)
        return self


def format_of(terms: Mapping[str, Any]) -> int:
    if terms.get("measures_field_of_view") or terms.get("measures_appearance"):
        return 6
    if any(map(terms.get, ("about", "start_from", "columns", "surveys", "validation"))) or (
        terms.get("evaluation") and terms["evaluation"].parallel
    ):
        return 5
    if terms.get("distillation") and terms["distillation"].study_format == 5:
        return 5
    if terms.get("augmentation") or terms["privacy"].hospitals_per_patient > 1:
        return max(4, terms["model"].study_format)
    extended = any(map(terms.get, ("distillation", "evaluation", "superlink")))
    return max(terms["model"].study_format, 3 if terms.get("ordered") else 2 if extended else 1)


@dataclass(frozen=True)
class Study:
    """Terms together with the exact bytes that they were read from, which are what the digest covers."""

    document: bytes
    terms: Terms
    digest: str

    @classmethod
    def read(cls, document: bytes, what: str = "The study") -> "Study":
        return cls(document, Terms.checked(document, what), hashlib.sha256(document).hexdigest())
