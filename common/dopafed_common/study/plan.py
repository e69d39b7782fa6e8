"""The plan: what a researcher may write in a study file. What is left out gets a default when it becomes a study."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from dopafed_common.data.groups import Columns
from dopafed_common.data.per import EXAM, Per
from dopafed_common.data.reading import AS_FOUND, Reading
from dopafed_common.errors import UserError
from dopafed_common.inputs.backbones.layers import Layers
from dopafed_common.inputs.backbones.pin import DEFAULT_BACKBONE
from dopafed_common.models.domain import FieldOfView
from dopafed_common.models.families import FAMILIES, HEAD, Family
from dopafed_common.models.plan import ModelPlan
from dopafed_common.models.student_kinds import ON_PIXELS, ON_TOKENS, STUDENTS
from dopafed_common.privacy.stage import Unit
from dopafed_common.schema import Document, Name, Text
from dopafed_common.stages.settings import DistillationPlan, EvaluationPlan, StageSettings, SurveyPlan, TrainingPlan
from dopafed_common.stages.table import require_compatible
from dopafed_common.study.about import UNSTATED, About
from dopafed_common.tasks.classes import Classes, distinct
from dopafed_common.tasks.table import NamesTask

MAX_HOSPITALS = 500


def _is_no_flag(value: object) -> object:
    return str(value) if isinstance(value, bool) else value  # To Python, true is 1.


Epsilon = Annotated[float, Field(ge=0.01, le=1000)]
Delta = Annotated[float, Field(ge=1e-12, le=0.01)]
Colluders = Annotated[int, Field(ge=0, lt=MAX_HOSPITALS)]
Quorum = Annotated[int, Field(ge=2, le=MAX_HOSPITALS)]
HospitalsPerPatient = Annotated[int, Field(ge=1, le=20, exclude_if=lambda count: count == 1)]


class PrivacyPlan(Document):
    epsilon: Epsilon = 3.0
    delta: Delta = 1e-5
    unit: Unit | None = None
    colluders: Colluders = 1
    min_hospitals: Quorum | None = None
    hospitals_per_patient: HospitalsPerPatient = 1

    @property
    def quorum(self) -> int:
        return self.min_hospitals or max(3, self.colluders + 1)

    @model_validator(mode="after")
    def _quorum_exceeds_colluders(self) -> Self:
        if self.quorum <= self.colluders:
            raise ValueError(f"min_hospitals ({self.quorum}) should be more than colluders ({self.colluders})")
        return self


def unit_problem(unit: Unit, per: Per) -> str | None:
    """A record is clipped as one, so a study that does not protect patients protects exactly its records."""
    if unit in ("patient", per.unit):
        return None
    return f'privacy.unit: should be "patient" or "{per.unit}" with model.per = "{per.name}" (found "{unit}")'


class DataPlan(Document):
    """The server's own images. These paths stay on the server."""

    public: Text | None = None
    test: Text | None = None
    test_reading: Reading = AS_FOUND


class Plan(NamesTask):
    format: Annotated[Literal[1], BeforeValidator(_is_no_flag)] = 1
    name: Name = "study"
    classes: Classes | None = None
    ordered: bool = False
    field_of_view: FieldOfView | None = None
    """It goes into the finished model's domain, and changes nothing that a hospital does."""
    hospitals: Annotated[list[Name], Field(max_length=MAX_HOSPITALS), AfterValidator(distinct)] | None = None
    about: About = UNSTATED
    privacy: PrivacyPlan = PrivacyPlan()
    model: ModelPlan = ModelPlan()
    training: TrainingPlan = TrainingPlan()
    distillation: DistillationPlan | None = None
    evaluation: EvaluationPlan | None = None
    """None is the default in a deployment, and off in a simulation."""
    survey: SurveyPlan | None = None
    columns: Columns = Field(default={})
    data: DataPlan = DataPlan()

    @property
    def unit(self) -> Unit:
        return self.privacy.unit or "patient"

    @property
    def family(self) -> Family:
        return FAMILIES[self.task.family] if self.task.family else self.model.family

    @property
    def image_size(self) -> int:
        return self.model.image_size or self.family.size(self.model.example)

    @property
    def trains(self) -> bool:
        return self.learns and (self.distillation is None or self.distillation.share < 1)

    @property
    def validates(self) -> str | None:
        return self.evaluation.validate_model if self.evaluation else None

    @property
    def only_surveys(self) -> bool:
        return self.survey is not None and self.survey.share == 1

    @property
    def learns(self) -> bool:
        """Whether it makes a model or a student."""
        return not (self.validates or self.only_surveys)

    @property
    def layers(self) -> Layers:
        """Inner layers are the default only where they have been tried, and did better than the last."""
        if self.model.layers or self.model.name != DEFAULT_BACKBONE or self.distillation or self.model.tune:
            return self.model.layers or "last"
        own = self.model.example.layers
        if own:
            return own
        return "middle" if self.training.balance else "merged" if self.privacy.unit == "image" else "last"

    @property
    def stage_settings(self) -> StageSettings:
        return StageSettings(
            self.training,
            self.distillation or DistillationPlan(),
            self.evaluation or EvaluationPlan(),
            self.survey or SurveyPlan(),
        )

    @model_validator(mode="after")
    def _settings_go_together(self) -> Self:
        training = self.training
        if not self.learns and (self.distillation or training.model_copy(update={"seed": 0}) != TrainingPlan()):
            raise ValueError("a survey or a validation trains nothing; remove [training] and [distillation]")
        if self.survey and self.validates:
            raise ValueError("a validation has the whole budget; run the survey as a study of its own")
        if self.evaluation and self.evaluation.by and (self.only_surveys or not self.evaluation.share):
            raise ValueError("evaluation.by: the study scores nothing at the hospitals; remove it")
        require_compatible(
            self.task,
            self.model.family,
            ordered=self.ordered,
            class_weights=training.balance == "weights",
            balance=training.balance,
            other_network=self.model.family is not HEAD or self.model.layers or self.model.components,
            per_exam=self.model.example is EXAM,
            # The earlier model decides the family, and the plan is checked again once that is filled in.
            augmentation=training.augmentations and not (training.start_from and self.model == ModelPlan()),
            distillation=self.distillation,
        )
        if self.classes and (problem := self.task.problem(self.classes)):
            raise ValueError(problem)
        # A simulation may still find that the data is of exams.
        if self.model.per and (problem := unit_problem(self.unit, self.model.example)):
            raise ValueError(problem)
        if training.flips is not None and not training.augmentations:
            raise ValueError("training.flips is for training.augmentations; remove it")
        if (training.augmentations or training.noise_multiplier or training.start_from) and not self.trains:
            raise ValueError("training: no model is trained; remove its settings, or lower distillation.share")
        return self

    @property
    def student(self) -> str:
        """The student that a study which distils gets."""
        asked = self.distillation and self.distillation.student
        return asked or (ON_TOKENS if self.model.family.has_backbone else ON_PIXELS)

    @model_validator(mode="after")
    def _student_has_its_backbone(self) -> Self:
        if self.distillation and STUDENTS[self.student].takes_tokens:
            if not self.model.family.has_backbone:
                raise ValueError(
                    f"distillation.student: {self.student} needs a backbone as model.name; with cnn, use {ON_PIXELS}"
                )
            if self.layers != "last":
                raise ValueError(
                    f"model.layers: {self.student} takes the last layer; remove it, or use the student {ON_PIXELS}"
                )
        return self

    @model_validator(mode="after")
    def _enough_hospitals(self) -> Self:
        if self.hospitals is not None and len(self.hospitals) < self.privacy.quorum:
            raise ValueError(
                f"hospitals: there are {len(self.hospitals)}, but a round needs {self.privacy.quorum} "
                f"(privacy.min_hospitals, which is more than privacy.colluders = {self.privacy.colluders})"
            )
        if self.hospitals is not None and self.privacy.hospitals_per_patient > len(self.hospitals):
            raise ValueError("privacy.hospitals_per_patient: should be at most the number of hospitals")
        return self

    def without(self, hospitals: Collection[str]) -> "Plan":
        unknown = [name for name in hospitals if name not in (self.hospitals or ())]
        if unknown:
            raise UserError(f"The study has no hospital {unknown[0]!r} to leave out.")
        kept = [name for name in self.hospitals or () if name not in hospitals]
        return self.changed({"hospitals": kept}) if hospitals else self

    def changed(self, changes: Mapping[str, Any]) -> "Plan":
        """This plan with other values for some dotted keys, such as `privacy.epsilon`. None changes nothing."""
        values = self.model_dump()
        for key, value in changes.items():
            section, _, name = key.rpartition(".")
            if value is None:
                continue
            if section:
                values[section] = (values.get(section) or {}) | {name: value}
            else:
                values[name] = value
        return Plan.checked(values, "The study")
