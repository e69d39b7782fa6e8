"""The plan: what a researcher may write in a study file.

Each table of the file has a class, and `Plan` joins them. The tables that set the stages are in `stages.design`. A
setting that is left out stays None here, and gets its default when the server makes a study of the plan. The validators
refuse settings that contradict each other, with the key's name and the fix.
"""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from dopafed_common.data.categories import Columns
from dopafed_common.data.decoding.pixels import CtWindow
from dopafed_common.data.example_types import EXAM, EXAMPLE_TYPES, IMAGE, ExampleType, ExampleTypeName, Scope
from dopafed_common.data.examples import Series
from dopafed_common.data.read_options import AS_FOUND, ReadOptions
from dopafed_common.errors import UserError
from dopafed_common.inputs.backbones.layers import Layers
from dopafed_common.inputs.backbones.pin import DEFAULT_BACKBONE
from dopafed_common.inputs.kinds import ImageSize
from dopafed_common.models.description import FieldOfView
from dopafed_common.models.families import (
    BY_MODEL_NAME,
    FAMILIES,
    HEAD,
    ON_PIXELS,
    ON_TOKENS,
    STUDENTS,
    TUNED,
    TUNINGS,
    Family,
)
from dopafed_common.models.spec import MAX_RANK, ComponentCount, Gain, Width
from dopafed_common.privacy.stage import Unit
from dopafed_common.schema import Document, LongText, Name, Text, absent, one_of, unsafe_characters
from dopafed_common.stages.design import DistillationPlan, EvaluationPlan, StageSettings, SurveyPlan, TrainingPlan
from dopafed_common.stages.table import require_compatible
from dopafed_common.tasks.classes import Classes, distinct
from dopafed_common.tasks.table import NamesTask

Subject = Literal["purpose", "institution", "contact", "ethics"]
SUBJECTS: dict[Subject, str] = {
    "purpose": "Purpose",
    "institution": "Institution",
    "contact": "Contact",
    "ethics": "Ethics reference",
}
# The soft hyphen and the left-to-right mark come along from word processors and address books, and say nothing.
_PASTED = {"\u00ad", "\u200e"}


def _on_one_line(value: object) -> object:
    """Join a paragraph that was typed over several lines. A blank becomes None, since it states nothing."""
    if not isinstance(value, str):
        return value
    for mark in unsafe_characters(value) & _PASTED:
        value = value.replace(mark, "")
    return " ".join(value.split()) or None


_Line = Annotated[Text | None, BeforeValidator(_on_one_line), Field(exclude_if=absent)]


class About(Document):
    """The table [about]: who asks for a study, and why. Only a person can check these words."""

    purpose: Annotated[LongText | None, BeforeValidator(_on_one_line), Field(exclude_if=absent)] = None
    institution: _Line = None
    contact: _Line = None
    ethics: _Line = None

    def __bool__(self) -> bool:
        return bool(self.facts)

    @property
    def facts(self) -> dict[str, str]:
        """Return what is stated, by its heading in a review."""
        return {heading: getattr(self, subject) for subject, heading in SUBJECTS.items() if getattr(self, subject)}


UNSTATED = About()


Tuning = Annotated[str, one_of(TUNINGS)]


class ModelPlan(Document):
    """The table [model]: the network, and how files become its examples."""

    name: Text = DEFAULT_BACKBONE
    image_size: ImageSize | None = None
    components: ComponentCount | None = None
    width: Width | None = None
    layers: Layers | None = None
    ct_window: CtWindow | None = None
    per: ExampleTypeName | None = None
    series: Series | None = None
    checkpoint: Text | None = None
    tune: Tuning | None = None
    blocks: Annotated[int | None, Field(ge=1)] = None
    rank: Annotated[int | None, Field(ge=1, le=MAX_RANK)] = None
    gain: Gain | None = None

    @property
    def family(self) -> Family:
        if self.name in BY_MODEL_NAME:
            return BY_MODEL_NAME[self.name]
        return TUNED if self.tune else HEAD

    @property
    def size(self) -> int:
        return self.image_size or self.family.size(self.example)

    @property
    def example(self) -> ExampleType:
        return EXAMPLE_TYPES[self.per] if self.per else IMAGE

    @property
    def scope(self) -> Scope:
        return Scope(self.example, self.series)

    @model_validator(mode="after")
    def _settings_suit_the_family(self) -> Self:
        def title(family: Family) -> str:
            return "a backbone" if family.has_backbone else family.kind

        for other in FAMILIES.values():
            for key in other.settings:
                if key not in self.family.settings and getattr(self, key) is not None:
                    raise ValueError(f"{key} is for {title(other)}, not for {title(self.family)}; remove it")
        if self.blocks and self.tune not in ("blocks", "lora"):
            raise ValueError('blocks needs tune = "blocks" or "lora"')
        if self.gain and not self.tune:
            raise ValueError("gain needs tune")
        if self.rank and self.tune != "lora":
            raise ValueError('rank needs tune = "lora"')
        if self.size < self.family.min_image_size:
            raise ValueError(f"image_size should be at least {self.family.min_image_size} for {self.name}")
        return self


MAX_HOSPITALS = 500


def _is_no_flag(value: object) -> object:
    return str(value) if isinstance(value, bool) else value  # To Python, true is 1.


Epsilon = Annotated[float, Field(ge=0.01, le=1000)]
Delta = Annotated[float, Field(ge=1e-12, le=0.01)]
Colluders = Annotated[int, Field(ge=0, lt=MAX_HOSPITALS)]
Quorum = Annotated[int, Field(ge=2, le=MAX_HOSPITALS)]
HospitalsPerPatient = Annotated[int, Field(ge=1, le=20, exclude_if=lambda count: count == 1)]


class PrivacyPlan(Document):
    """The table [privacy]: the budget, whom it protects, and against whom."""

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


def unit_problem(unit: Unit, per: ExampleType) -> str | None:
    """Say why a unit of privacy does not suit this type of example, or return None.

    An example is clipped as one, so a study that does not protect patients protects exactly its examples.
    """
    if unit in ("patient", per.unit):
        return None
    return f'privacy.unit: should be "patient" or "{per.unit}" with model.per = "{per.name}" (found "{unit}")'


class DataPlan(Document):
    """The table [data]: the server's own images. These paths stay on the server."""

    public: Text | None = None
    test: Text | None = None
    test_reading: ReadOptions = AS_FOUND


class Plan(NamesTask):
    """A whole study file."""

    format: Annotated[Literal[1], BeforeValidator(_is_no_flag)] = 1
    name: Name = "study"
    classes: Classes | None = None
    ordered: bool = False
    field_of_view: FieldOfView | None = None
    """This range goes into the finished model's domain, and changes nothing that a hospital does."""
    hospitals: Annotated[list[Name], Field(max_length=MAX_HOSPITALS), AfterValidator(distinct)] | None = None
    about: About = UNSTATED
    privacy: PrivacyPlan = PrivacyPlan()
    model: ModelPlan = ModelPlan()
    training: TrainingPlan = TrainingPlan()
    distillation: DistillationPlan | None = None
    evaluation: EvaluationPlan | None = None
    """Without this table, a deployment evaluates with the defaults, and a simulation does not evaluate."""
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
        """Return the folder of the finished run whose model the study only scores, if there is one."""
        return self.evaluation.validate_model if self.evaluation else None

    @property
    def only_surveys(self) -> bool:
        return self.survey is not None and self.survey.share == 1

    @property
    def learns(self) -> bool:
        """Say whether the study makes a model or a student."""
        return not (self.validates or self.only_surveys)

    @property
    def layers(self) -> Layers:
        """Return the layers that give the features. Inner ones are the default only where they beat the last."""
        if self.model.layers or self.model.name != DEFAULT_BACKBONE or self.distillation or self.model.tune:
            return self.model.layers or "last"
        own = self.model.example.layers
        if own:
            return own
        if self.training.balance:
            return "middle"
        return "merged" if self.privacy.unit == "image" else "last"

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
        problem = self.classes and self.task.labels.problem(self.classes)
        if problem:
            raise ValueError(problem)
        # A simulation may still find that the data is of exams.
        problem = self.model.per and unit_problem(self.unit, self.model.example)
        if problem:
            raise ValueError(problem)
        if training.flips is not None and not training.augmentations:
            raise ValueError("training.flips is for training.augmentations; remove it")
        if (training.augmentations or training.noise_multiplier or training.start_from) and not self.trains:
            raise ValueError("training: no model is trained; remove its settings, or lower distillation.share")
        return self

    @property
    def student(self) -> str:
        """Return the name of the student that the study gets if it distils."""
        if self.distillation and self.distillation.student:
            return self.distillation.student
        return ON_TOKENS if self.model.family.has_backbone else ON_PIXELS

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
        """Return this plan with some of its hospitals left out."""
        unknown = [name for name in hospitals if name not in (self.hospitals or ())]
        if unknown:
            raise UserError(f"The study has no hospital {unknown[0]!r} to leave out.")
        kept = [name for name in self.hospitals or () if name not in hospitals]
        return self.changed({"hospitals": kept}) if hospitals else self

    def changed(self, changes: Mapping[str, Any]) -> "Plan":
        """Return this plan with other values for some dotted keys, such as `privacy.epsilon`. None changes nothing."""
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
