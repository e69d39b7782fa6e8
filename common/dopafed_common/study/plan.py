"""The plan: what a researcher may write in a study file.

Each table of the file has a class, and `Plan` joins them. The tables that set the stages are in `stages.design`. A
setting that is left out stays None here, and gets its default when the server makes a study of the plan. The validators
refuse settings that contradict each other, with the key's name and the fix.
"""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from dopafed_common.data.categories import Columns
from dopafed_common.data.channels import Channels
from dopafed_common.data.decoding.pixels import CtWindow
from dopafed_common.data.example_types import (
    EXAM,
    EXAMPLE_TYPES,
    IMAGE,
    SLIDE,
    VOLUME,
    ExampleType,
    ExampleTypeName,
    Scope,
)
from dopafed_common.data.examples import Series
from dopafed_common.data.input_columns import InputColumns, covariates_of
from dopafed_common.data.instances import Cut
from dopafed_common.data.read_options import AS_FOUND, ReadOptions
from dopafed_common.errors import UserError
from dopafed_common.inputs.backbones.pin import DEFAULT_BACKBONE, Layers
from dopafed_common.inputs.kinds import ImageSize
from dopafed_common.models import families
from dopafed_common.models.description import FieldOfView
from dopafed_common.models.families import BAG_HEAD, FAMILIES, HEAD, ON_BAGS, ON_PIXELS, ON_TOKENS, STUDENTS, Family
from dopafed_common.models.spec import MAX_RANK, BagSize, ComponentCount, Gain, Width
from dopafed_common.models.spec_fields import MicronsPerPixel, require_cut
from dopafed_common.privacy.stage import Unit
from dopafed_common.schema import Document, LongText, Name, Text, absent, one_of, unsafe_characters, unset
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
    """Why the study is done, in up to 2,000 characters. Line breaks count as spaces."""
    institution: _Line = None
    """Who is responsible for the study, in up to 500 characters."""
    contact: _Line = None
    """Whom the hospitals can ask, in up to 500 characters."""
    ethics: _Line = None
    """The reference of the study's ethics approval, in up to 500 characters."""

    def __bool__(self) -> bool:
        return bool(self.facts)

    @property
    def facts(self) -> dict[str, str]:
        """Return what is stated, by its heading in a review."""
        return {heading: getattr(self, subject) for subject, heading in SUBJECTS.items() if getattr(self, subject)}


UNSTATED = About()
Tuning = Annotated[str, one_of(families.TUNINGS)]


def _as_tables(inputs: object) -> object:
    """Take a list of names as columns that are still to be declared, and a column's list of texts as its categories."""
    if isinstance(inputs, list) and all(isinstance(name, str) for name in inputs):
        return {name: {} for name in inputs}
    if not isinstance(inputs, dict):
        return inputs
    tables = dict(inputs)
    for name, own in inputs.items():
        if isinstance(own, list) and all(isinstance(value, str) for value in own):
            tables[name] = {"categories": own}
    return tables


class ModelPlan(Document):
    """The table [model]: the network, and how files become its examples."""

    name: Text = DEFAULT_BACKBONE
    """An allowed backbone, by its Hugging Face name or its folder; or `cnn` or `squeezenet`."""
    image_size: ImageSize | None = None
    """The side of the resized images, in pixels. The default is 224, but 112 for a head on volumes, 336 to segment
    images, and 32 for `cnn`. SqueezeNet needs at least 32."""
    components: ComponentCount | None = None
    """How many principal components of the public images a head sees. With 0 it sees all the features. The default is
    32 if there are at least 1,000 public images, and otherwise 0."""
    width: Width | None = None
    """The number of channels in the first layer of `cnn`. The default is 8."""
    layers: Layers | None = None
    """Which of a backbone's layers give the head its features. The default depends on the backbone and the study."""
    ct_window: CtWindow | None = None
    """One window for all CT, in Hounsfield units. By default each file is shown in its own."""
    per: ExampleTypeName | None = None
    """What has one label: an `image`, an `exam`, a `volume`, a `slide`, or a `row` for a model that has `inputs` and
    no images. The default is `image`, but `volume` with `channels` and `slide` with `microns_per_pixel`."""
    inputs: Annotated[InputColumns, BeforeValidator(_as_tables), Field(exclude_if=unset)] = Field(default={})
    """Up to 200 columns that the model learns from, as in `age = { range = [18, 100], unit = "years" }` or
    `sex = { categories = ["female", "male"] }`. Each hospital must have offered them."""
    series: Series | None = None
    """The DICOM series to use, which by default are all. In each pattern, case and spacing play no part, `*` stands for
    any text, and `|` separates alternatives. A file that is not DICOM is always used."""
    channels: Channels | None = None
    """Up to 8 sequences or modalities of an example, such as `["T1", "T2", "FLAIR"]` or `["CT", "PET"]`. Each hospital
    maps its own names to them. They make `per` default to `volume`."""
    microns_per_pixel: MicronsPerPixel | None = None
    """The resolution at which a slide is cut into tiles. The default is 0.5, which is a magnification of about 20."""
    pooling: Literal["mean", "softmax"] | None = None
    """How the instances of an exam, a volume or a slide are joined. With `softmax`, one slice, region or tile can
    decide, where the `mean` drowns it. That needs a frozen backbone, and the default depends on `per`."""
    max_instances: BagSize | None = None
    """The most instances of an example that soft-max pooling takes. Of more, so many are taken evenly. The default is
    65,536 for slides, and otherwise 256. With more than 1,024, `training.sampling_rate` must be 1."""
    spacing: Annotated[float | None, Field(ge=0.01, le=20)] = None
    """For the segmentation of volumes, the distance in millimetres to the nearest neighbours that the model looks at.
    By default it follows from the structures' size."""
    checkpoint: Text | None = None
    """The file with SqueezeNet's first weights, from torchvision or as safetensors. Without it they are random."""
    tune: Tuning | None = None
    """What of a backbone is trained with the head: its last `blocks`, a low-rank addition (`lora`), or the `whole`. By
    default the backbone is frozen."""
    blocks: Annotated[int | None, Field(ge=1)] = None
    """How many of the backbone's last blocks are tuned. The default is 2, or with `lora` all of them."""
    rank: Annotated[int | None, Field(ge=1, le=MAX_RANK)] = None
    """The rank of the additions of `lora`. The default is 4."""
    gain: Gain | None = None
    """How many times less a tuned backbone's weights move than its head's. Lower it to change the backbone more. The
    default depends on what is tuned."""

    @property
    def family(self) -> Family:
        if not self._type.has_images:
            return families.ADDITIVE
        if self.name in families.BY_MODEL_NAME:
            return families.BY_MODEL_NAME[self.name]
        if self.tune:
            return families.TUNED
        return BAG_HEAD if (self.pooling or self._type.pooling) == "softmax" else HEAD

    @property
    def _type(self) -> ExampleType:
        if self.per:
            return EXAMPLE_TYPES[self.per]
        if self.channels:
            return VOLUME
        return SLIDE if self.microns_per_pixel else IMAGE

    @property
    def has_frozen_backbone(self) -> bool:
        return self.family in (HEAD, BAG_HEAD)

    @property
    def size(self) -> int:
        return self.image_size or self.family.size(self.example)

    @property
    def example(self) -> ExampleType:
        per = self._type
        size, covariates = self.image_size or self.family.size(per), covariates_of(self.inputs)
        return per.with_cut(Cut((*(self.channels or ()),), self.microns_per_pixel, size, 0, covariates))

    @property
    def scope(self) -> Scope:
        return Scope(self.example, self.series)

    @model_validator(mode="after")
    def _settings_suit_the_family(self) -> Self:
        def title(family: Family) -> str:
            return "a backbone" if family.has_backbone else family.kind

        of_images = sorted(self.model_dump(exclude_defaults=True).keys() - {"per", "inputs"})
        if of_images and not self._type.has_images:
            raise ValueError(f"{of_images[0]} is for images, and a model of rows has none; remove it")
        for other in FAMILIES.values():
            for key in other.settings:
                if key not in self.family.settings and getattr(self, key) is not None:
                    raise ValueError(f"{key} is for {title(other)}, not for {title(self.family)}; remove it")
        if self.pooling == "softmax" and not self.has_frozen_backbone:
            raise ValueError("soft-max pooling needs a frozen backbone, not a network that is trained; remove pooling")
        require_cut(self.example)
        if not (self._type.suits_pixels or self.has_frozen_backbone):
            raise ValueError(
                f"a {self._type.name} is too large for a network that is trained on pixels; use a frozen backbone"
            )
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
MAX_OPEN_STUDIES = 100
"""A node keeps this many undecided proposals of each server, so that a server cannot fill its disk."""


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
    """The budget ε of the whole study."""
    delta: Delta = 1e-5
    """The δ of the guarantee. Keep it well below one divided by the number of patients."""
    unit: Unit | None = None
    """What is protected: the `patient`, which is the default, or else the `image` or `exam`, as `model.per` has it.
    `simulate` takes the latter if the data has no ids."""
    colluders: Colluders = 1
    """How many hospitals may side with the server without raising ε."""
    min_hospitals: Quorum | None = None
    """The fewest hospitals in a round, which must be more than `colluders`. The default is 3, or `colluders` + 1 if
    that is more."""
    hospitals_per_patient: HospitalsPerPatient = 1
    """ε covers a patient who is at this many hospitals."""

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
    if unit == "patient" or (unit == per.unit and per.has_images):
        return None
    if not per.has_images:  # A row has no pixels by which a node could know it again, or miss it once it is deleted.
        return f'privacy.unit: should be "patient" for a model without images (found "{unit}")'
    return f'privacy.unit: should be "patient" or "{per.unit}" with model.per = "{per.name}" (found "{unit}")'


class DataPlan(Document):
    """The table [data]: the server's own images. These paths stay on the server."""

    public: Text | None = None
    """Unlabelled images, as a folder or as a dataset's `public` split. A head uses them to prepare its features, and
    distillation needs them."""
    test: Text | None = None
    """A labelled dataset, or its `test` split, on which the server scores the model."""
    test_reading: ReadOptions = AS_FOUND
    """The columns and aliases of `test`. What is not set is taken from the data."""


class Plan(NamesTask):
    """A whole study file."""

    format: Annotated[Literal[1], BeforeValidator(_is_no_flag)] = 1
    """The version of the file's format."""
    name: Name = "study"
    """The study's name. Like a hospital's name, it may have letters, digits, `.`, `_` and `-`."""
    classes: Classes | None = None
    """The names of 2 to 1,000 classes or findings, which only `simulate` can read from the data. Regression names its
    one number here, by default `value`. Segmentation names up to 16 structures, by default the keys of
    `mask_values`."""
    ordered: bool = False
    """Whether the classes are grades, listed in their order. The scores then include quadratic kappa."""
    field_of_view: FieldOfView | None = None
    """The range of an example's longest side in millimetres, such as `[30, 80]`, outside which the finished model gives
    no answer. By default it is measured. It changes nothing that a hospital does."""
    hospitals: Annotated[list[Name], Field(max_length=MAX_HOSPITALS), AfterValidator(distinct)] | None = None
    """Up to 500 names, as they were given to `server invite`. Only `simulate` can do without them."""
    about: About = UNSTATED
    """Who asks for the study, and why. Each hospital's officer reads this first, and its policy can require any key."""
    privacy: PrivacyPlan = PrivacyPlan()
    """The budget, whom it protects, and against whom."""
    model: ModelPlan = ModelPlan()
    """The network, and how files become its examples."""
    training: TrainingPlan = TrainingPlan()
    """How the model is trained. The defaults depend on the model, and suit most studies."""
    distillation: DistillationPlan | None = None
    """With this table, teachers at the hospitals vote on public images, and a student learns from the votes."""
    evaluation: EvaluationPlan | None = None
    """The private scores on held-out patients. Without this table, a deployment evaluates with the defaults, and a
    simulation does not evaluate."""
    survey: SurveyPlan | None = None
    """With this table, the study counts patients by their labels and by the groups of `columns`."""
    columns: Columns = Field(default={})
    """Each column's values, as in `sex = ["female", "male"]`, or the edges of its bins, as in `age = [40, 60, 80]`. The
    survey counts these groups, and `evaluation.by` scores them."""
    data: DataPlan = DataPlan()
    """The server's own images, which ε does not cover. They also tell the model which inputs it is for. The paths stay
    on the server."""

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
    def regions(self) -> int:
        """Return how many regions of each volume the study takes. Only networks on bags can read their measures."""
        asked = self.distillation
        on_bags = not asked or (
            asked.teacher == "head" and (not asked.student or STUDENTS[asked.student].takes == "bags")
        )
        return self.model.example.regions if self.family is BAG_HEAD and on_bags else 0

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
        """Return the layers that give the features. Inner ones are the default only where they beat the last.

        With balance, the middle layers added about 3 points of balanced accuracy in validation on aptos.
        """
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
        distillation, evaluation = self.distillation or DistillationPlan(), self.evaluation or EvaluationPlan()
        return StageSettings(self.training, distillation, evaluation, self.survey or SurveyPlan())

    @model_validator(mode="after")
    def _settings_go_together(self) -> Self:
        training, model = self.training, self.model
        if not self.learns and (self.distillation or training.model_copy(update={"seed": 0}) != TrainingPlan()):
            raise ValueError("a survey or a validation trains nothing; remove [training] and [distillation]")
        if self.survey and self.validates:
            raise ValueError("a validation has the whole budget; run the survey as a study of its own")
        if self.evaluation and self.evaluation.by and (self.only_surveys or not self.evaluation.share):
            raise ValueError("evaluation.by: the study scores nothing at the hospitals; remove it")
        if self.task.family and (model.inputs or not model.example.has_images):
            raise ValueError(f"model.inputs: {self.task.name} needs images, and takes no columns; remove them")
        if model.inputs and self.distillation:
            raise ValueError("distillation: teachers vote on public images, which have no columns; remove model.inputs")
        if model.inputs and self.only_surveys:
            raise ValueError("model.inputs: a survey has no model; remove them, or count by them under [columns]")
        if self.learns and not (model.inputs or model.example.has_images or training.start_from):
            raise ValueError("model.inputs: there are no images, so name the columns to learn from (--inputs)")
        require_compatible(
            self.task,
            self.model.family,
            self.classes,
            ordered=self.ordered,
            class_weights=training.balance == "weights",
            balance=training.balance,
            other_network=not model.has_frozen_backbone or model.layers or model.components or model.pooling,
            per_exam=self.model.per == EXAM.name,
            # The earlier model decides the family, and the plan is checked again once that is filled in.
            augmentation=training.augmentations and not (training.start_from and self.model == ModelPlan()),
            distillation=self.distillation,
        )
        # A simulation may still find that the data is of exams.
        problem = (model.per or model.example.name != IMAGE.name) and unit_problem(self.unit, self.model.example)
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
        if self.model.family is BAG_HEAD:
            return ON_BAGS
        return ON_TOKENS if self.model.family.has_backbone else ON_PIXELS

    @model_validator(mode="after")
    def _student_has_its_backbone(self) -> Self:
        if self.distillation is None:
            return self
        takes, per = STUDENTS[self.student].takes, self.model.example
        if not per.suits_pixels and (takes == "pixels" or self.distillation.teacher != "head"):
            raise ValueError(
                f"distillation: a {per.name} is too large for a network on pixels; remove student and teacher"
            )
        if takes == "tokens":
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
