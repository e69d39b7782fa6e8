"""The study that hospitals approve.

Everything in its `Terms` is explicit, so no default can change its meaning. The server writes them, so the validators
take nothing on trust: the stages must be those that the model and the classes call for, and their noise must fit the
integers. `Study` pairs the terms with the exact bytes that the digest covers.
"""

import hashlib
from dataclasses import dataclass
from typing import Annotated, Self

from pydantic import Field, model_validator

from dopafed_common.data.categories import Columns
from dopafed_common.data.example_types import EXAM
from dopafed_common.errors import UserError
from dopafed_common.formats.documents import STUDY, Stored
from dopafed_common.models.spec import ModelSpec
from dopafed_common.privacy import integers
from dopafed_common.privacy.stage import Neighbours, Stage, Unit
from dopafed_common.schema import Document, Hex32, Name, unset
from dopafed_common.stages.design import Augmentation, Design, Distillation, Evaluation, Optimiser, Validation
from dopafed_common.stages.table import STAGES, require_compatible, stages_of
from dopafed_common.study import plan
from dopafed_common.study.plan import UNSTATED, About
from dopafed_common.tasks.classes import Classes


class Privacy(Document):
    """The guarantee that a study claims."""

    epsilon: plan.Epsilon
    """What the study claims. A hospital checks it against the stages."""
    delta: plan.Delta
    unit: Unit
    colluders: plan.Colluders
    min_hospitals: plan.Quorum
    hospitals_per_patient: plan.HospitalsPerPatient = 1


class Terms(Stored):
    """All that a study says: its task, model, budget, hospitals and stages."""

    FORMAT = STUDY
    format: int = STUDY.version
    archived: Annotated[bool, Field(exclude_if=unset)] = False
    """Whether the study is only a record. It keeps its ε and its report, but nobody may approve it or run it."""
    name: Name
    about: About = UNSTATED
    nonce: Hex32
    classes: Classes
    ordered: bool = False
    hospitals: Annotated[dict[Name, Hex32], Field(max_length=plan.MAX_HOSPITALS)]
    """Each hospital's Ed25519 identity key."""
    privacy: Privacy
    model: ModelSpec
    public_pool: Hex32 | None
    """The hash of the server's public images, if it has any."""
    stages: Annotated[list[Stage], Field(min_length=1)]
    optimiser: Optimiser
    distillation: Distillation | None = None
    evaluation: Evaluation | None = None
    superlink: bool = False
    """Whether it runs on a Flower SuperLink, which ships the code that the hospitals run."""
    augmentation: Augmentation | None = None
    start_from: Hex32 | None = None
    """The SHA-256 of the earlier study's model file that training begins from."""
    columns: Columns = Field(default={})
    surveys: bool = False
    validation: Validation | None = None
    measures_field_of_view: bool = False
    measures_appearance: bool = False

    @property
    def outputs(self) -> int:
        """How many logits the network has."""
        return self.model.task.objective.outputs(len(self.classes))

    def stage(self, name: str) -> Stage:
        """Return the stage with this name."""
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
        """Return the stages that are accounted one after another, and those that are accounted beside them."""
        is_parallel = self.evaluation is not None and self.evaluation.parallel and not self.validation
        held_out = [stage for stage in self.stages if is_parallel and STAGES[stage.name].reads_held_out]
        return [stage for stage in self.stages if stage not in held_out], held_out

    @property
    def round_sizes(self) -> range:
        """Return every number of hospitals that a round may have."""
        return range(self.privacy.min_hospitals, len(self.hospitals) + 1)

    def require_runnable(self) -> None:
        """Refuse an archived study."""
        if self.archived:
            raise UserError(
                f"The study {self.name} is from an earlier version of dopafed, so it cannot be approved or resumed. "
                "The researcher can propose it again, with another --out. A hospital that approved it and never got "
                "its result closes it with `dopafed node withdraw`; what it has released stays spent."
            )

    def _has_the_stages_of_its_design(self) -> bool:
        design = self.design
        if [stage.name for stage in self.stages] != [kind.name for kind in stages_of(design)]:
            return False
        # No sum of an archived study is computed again, so its lengths need not be today's.
        return self.archived or all(stage.dimension == STAGES[stage.name].dimension(design) for stage in self.stages)

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if len(set(self.hospitals.values())) < len(self.hospitals):
            raise ValueError("hospitals: two have the same identity key")
        if not self.privacy.colluders < self.privacy.min_hospitals <= len(self.hospitals):
            raise ValueError("privacy.min_hospitals: should be more than colluders, and at most the hospitals")
        scored_by = self.evaluation.by if self.evaluation else None
        if scored_by not in (None, *self.columns):
            raise ValueError(f"evaluation.by: declare the values of {scored_by} under [columns]")
        unused = [name for name in self.columns if name != scored_by]
        if unused and not self.surveys:
            raise ValueError(f"columns: nothing uses {unused[0]}; add [survey] or evaluation.by, or remove it")
        if self.validation and [stage.name for stage in self.stages] != ["evaluation"]:
            raise ValueError("validation: its only stage should be the evaluation")
        if not self._has_the_stages_of_its_design():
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
        problem = plan.unit_problem(self.privacy.unit, self.model.input.per)
        if problem:
            raise ValueError(problem)
        if (self.model.thresholds or self.model.calibration) and not self.validation:
            raise ValueError("thresholds and calibration are not for a study to set; see `dopafed calibrate`")
        if self.measures_field_of_view and not (self.model.segments_volumes and self.trains):
            raise ValueError("measures_field_of_view: should be set only if a model is trained to segment volumes")
        if self.measures_appearance and (self.model.centred_features or not self.trains):
            raise ValueError("measures_appearance: should be set only if a model without a mean feature is trained")
        if self.measures_appearance and not self.model.example.has_images:
            raise ValueError("measures_appearance: should be set only if there are images")
        if self.start_from and not self.trains:
            raise ValueError("start_from: should be set only if a model is trained")
        if self.model.balanced != bool(self.optimiser.balance) and not self.validation:
            raise ValueError("optimiser.balance: should be set for a balanced model, and only then")
        require_compatible(
            self.model.task,
            self.model.family,
            self.classes,
            ordered=self.ordered,
            class_weights=self.optimiser.balance == "weights",
            balance=self.optimiser.balance,
            per_exam=self.model.per == EXAM.name,
            augmentation=self.augmentation,
            distillation=self.distillation,
        )
        key = self.model.task.labels.undeclared
        if key:
            raise ValueError(f"model: lacks a key such as {key}")
        if self.model.segmenter and self.model.segmenter.structures != self.classes:
            raise ValueError("model.structures: should be the classes")
        for stage in self.stages:
            kind = STAGES[stage.name]
            problem = kind.problem(self.design, stage) or kind.pacing_problem(self.design, stage)
            if problem:
                raise ValueError(problem)
        return self


@dataclass(frozen=True)
class Study:
    """Terms together with the exact bytes that they were read from, which are what the digest covers."""

    document: bytes
    terms: Terms
    digest: str

    @classmethod
    def read(cls, document: bytes, stored_as: str | None = None) -> "Study":
        """Parse a study. `stored_as` names the file of one that was kept, which may be archived.

        Without it the study is being proposed, and must be one that can run. So a node never says that it is ready for
        an archived study, even one that it has approved.
        """
        terms = Terms.checked(document, stored_as or "The study")
        if stored_as is None:
            terms.require_runnable()
        return cls(document, terms, hashlib.sha256(document).hexdigest())
