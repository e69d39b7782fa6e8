"""The plan: what a researcher may write in a study file. What is left out gets a default when the plan is frozen."""

from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from dopafed_common.data.decoding.picture import CtWindow
from dopafed_common.data.reading import AS_FOUND, Reading
from dopafed_common.data.text import class_key
from dopafed_common.privacy.stage import Bound, NoiseMultiplier, Rounds, SamplingRate
from dopafed_common.schema import Document, Name, Text, absent, unset

DEFAULT_BACKBONE = "facebook/dinov2-small"
CNN, SQUEEZENET = "cnn", "squeezenet"
LEAST_SQUEEZENET_SIZE = 32
MOST_RANK = 256
MOST_HOSPITALS = 500
LEAST_POOL = 10
NO_VOTES_ON_FINDINGS = "distillation: teachers vote for one class of each image, so a multi-label study cannot distil"


def _distinct(names: list[str]) -> list[str]:
    folded = Counter(map(class_key, names))
    if repeated := [name for name in names if folded[class_key(name)] > 1]:
        raise ValueError(f"names {repeated[0]!r} more than once")
    return names


def _is_no_flag(value: object) -> object:
    return str(value) if isinstance(value, bool) else value  # To Python, true is 1.


Unit = Literal["patient", "image"]
Epsilon = Annotated[float, Field(ge=0.01, le=1000)]
Delta = Annotated[float, Field(ge=1e-12, le=0.01)]
Colluders = Annotated[int, Field(ge=0, lt=MOST_HOSPITALS)]
Quorum = Annotated[int, Field(ge=2, le=MOST_HOSPITALS)]
HospitalsPerPatient = Annotated[int, Field(ge=1, le=20, exclude_if=lambda count: count == 1)]
Classes = Annotated[list[Text], Field(min_length=2, max_length=1000), AfterValidator(_distinct)]
ImageSize = Annotated[int, Field(ge=8, le=1024)]
Width = Annotated[int, Field(ge=1, le=2048)]
Components = Annotated[int, Field(ge=0, le=4096)]
LearningRate = Annotated[float, Field(gt=0, le=1e6)]
Momentum = Annotated[float, Field(ge=0, lt=1)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
PixelNetwork = Literal["gat-lite", "gat", "cnn"]
PixelImageSize = Annotated[int, Field(ge=8, le=128, multiple_of=8)]
Grid = Annotated[int, Field(ge=2, le=16)]
PoolSize = Annotated[int, Field(ge=LEAST_POOL, le=100_000)]
TeacherCount = Annotated[int, Field(ge=1, le=10_000)]
Epochs = Annotated[int, Field(ge=1, le=10_000)]
Balance = Literal["weights", "thresholds"]
Layers = Literal["last", "middle", "mixed"]
Labels = Literal["soft", "hard"]
Threshold = Annotated[float, Field(ge=0)]
Gain = Annotated[float, Field(ge=1, le=1e5)]
Views = Annotated[int, Field(ge=1, le=64)]
HeldOut = Annotated[float, Field(ge=0.01, le=0.5)]
ModelWeight = Annotated[float, Field(ge=0, le=1)]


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


class ModelPlan(Document):
    name: Text = DEFAULT_BACKBONE
    image_size: ImageSize | None = None
    components: Components | None = None
    width: Width | None = None
    layers: Annotated[Layers | None, Field(exclude_if=absent)] = None
    ct_window: Annotated[CtWindow | None, Field(exclude_if=absent)] = None
    checkpoint: Annotated[Text | None, Field(exclude_if=absent)] = None
    tune: Annotated[Literal["whole", "blocks", "lora"] | None, Field(exclude_if=absent)] = None
    blocks: Annotated[int | None, Field(ge=1, exclude_if=absent)] = None
    rank: Annotated[int | None, Field(ge=1, le=MOST_RANK, exclude_if=absent)] = None
    gain: Annotated[Gain | None, Field(exclude_if=absent)] = None

    @property
    def is_backbone(self) -> bool:
        return self.name not in (CNN, SQUEEZENET)

    @property
    def is_large(self) -> bool:
        return self.name == SQUEEZENET or self.tune is not None

    @property
    def size(self) -> int:
        return self.image_size or (32 if self.name == CNN else 224)

    @model_validator(mode="after")
    def _settings_suit_the_model(self) -> Self:
        kind = "a backbone" if self.is_backbone else self.name
        for key in ("components", "layers", "tune"):
            if not self.is_backbone and getattr(self, key) is not None:
                raise ValueError(f"{key} is for a backbone, not for {self.name}; remove it")
        for key, name in (("width", CNN), ("checkpoint", SQUEEZENET)):
            if self.name != name and getattr(self, key) is not None:
                raise ValueError(f"{key} is for {name}, not for {kind}; remove it")
        if self.blocks and self.tune not in ("blocks", "lora"):
            raise ValueError('blocks needs tune = "blocks" or "lora"')
        if self.gain and not self.tune:
            raise ValueError("gain needs tune")
        if self.rank and self.tune != "lora":
            raise ValueError('rank needs tune = "lora"')
        if self.name == SQUEEZENET and self.size < LEAST_SQUEEZENET_SIZE:
            raise ValueError(f"image_size should be at least {LEAST_SQUEEZENET_SIZE} for squeezenet")
        return self


class TrainingPlan(Document):
    rounds: Rounds | None = None
    clip: Bound | None = None
    sampling_rate: SamplingRate | None = None
    learning_rate: LearningRate | None = None
    momentum: Momentum = 0.9
    seed: Seed = 0
    balance: Annotated[Balance | None, Field(exclude_if=absent)] = None
    noise_multiplier: Annotated[NoiseMultiplier | None, Field(exclude_if=absent)] = None
    augmentations: Annotated[Views | None, Field(exclude_if=absent)] = None
    flips: Annotated[bool | None, Field(exclude_if=absent)] = None


class DistillationPlan(Document):
    share: Annotated[float, Field(ge=0.01, le=1)] = 1.0
    """Of the budget that evaluation leaves, for the votes. Training gets the rest."""
    student: Literal["patch-gat", PixelNetwork] | None = None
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


class EvaluationPlan(Document):
    share: Annotated[float, Field(ge=0, le=0.5)] = 0.1
    """Of the budget. 0 turns evaluation off."""
    held_out: HeldOut = 0.2

    @model_validator(mode="after")
    def _share_is_of_use(self) -> Self:
        if 0 < self.share < 0.01:
            raise ValueError("share should be at least 0.01, or 0 for no evaluation")
        return self


class DataPlan(Document):
    """The server's own images. These paths stay on the server."""

    public: Text | None = None
    test: Text | None = None
    test_reading: Annotated[Reading, Field(exclude_if=lambda reading: reading == AS_FOUND)] = AS_FOUND


class Plan(Document):
    format: Annotated[Literal[1], BeforeValidator(_is_no_flag)] = 1
    name: Name = "study"
    classes: Classes | None = None
    multi_label: Annotated[bool, Field(exclude_if=unset)] = False
    ordered: Annotated[bool, Field(exclude_if=unset)] = False
    hospitals: Annotated[list[Name], Field(max_length=MOST_HOSPITALS), AfterValidator(_distinct)] | None = None
    privacy: PrivacyPlan = PrivacyPlan()
    model: ModelPlan = ModelPlan()
    training: TrainingPlan = TrainingPlan()
    distillation: Annotated[DistillationPlan | None, Field(exclude_if=absent)] = None
    evaluation: Annotated[EvaluationPlan | None, Field(exclude_if=absent)] = None
    """None is the default in a deployment, and off in a simulation."""
    data: DataPlan = DataPlan()

    @property
    def trains(self) -> bool:
        return self.distillation is None or self.distillation.share < 1

    @property
    def layers(self) -> Layers:
        """Inner layers are the default only where they have been tried, and did better."""
        if self.model.layers or self.model.name != DEFAULT_BACKBONE or self.distillation or self.model.tune:
            return self.model.layers or "last"
        return "middle" if self.training.balance else "mixed" if self.privacy.unit == "image" else "last"

    @model_validator(mode="after")
    def _training_suits_the_model(self) -> Self:
        training = self.training
        if self.distillation and self.model.is_large:
            raise ValueError("distillation: needs cnn or a frozen backbone; run it as a study of its own")
        if training.augmentations and self.model.is_backbone and not self.model.tune:
            raise ValueError("training.augmentations: needs a network that is trained; remove it, or set model.tune")
        if training.flips is not None and not training.augmentations:
            raise ValueError("training.flips is for training.augmentations; remove it")
        if (training.augmentations or training.noise_multiplier) and not self.trains:
            raise ValueError("training: no model is trained; remove its settings, or lower distillation.share")
        return self

    @model_validator(mode="after")
    def _student_has_its_backbone(self) -> Self:
        if self.distillation and self.distillation.student == "patch-gat" and self.model.name == CNN:
            raise ValueError("distillation.student: patch-gat needs a backbone as model.name; with cnn, use gat-lite")
        if self.distillation and self.distillation.student in (None, "patch-gat") and self.layers != "last":
            raise ValueError("model.layers: patch-gat takes the last layer; remove it, or use the student gat-lite")
        return self

    @model_validator(mode="after")
    def _labels_suit_the_stages(self) -> Self:
        if self.ordered and self.multi_label:
            raise ValueError("ordered: findings have no order; remove it")
        if self.training.balance == "weights" and self.multi_label:
            raise ValueError('training.balance: a multi-label study takes only "thresholds"')
        if self.training.balance and not self.trains:
            raise ValueError("training.balance is for the trained model; remove it, or lower distillation.share")
        if self.multi_label and self.distillation:
            raise ValueError(NO_VOTES_ON_FINDINGS)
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

    def changed(self, changes: Mapping[str, Any]) -> "Plan":
        """This plan with other values for some dotted keys, such as `privacy.epsilon`. None changes nothing."""
        values = self.model_dump()
        for key, value in changes.items():
            section, _, name = key.rpartition(".")
            if value is not None:
                (values.setdefault(section, {}) if section else values)[name] = value
        return Plan.checked(values, "The study")
