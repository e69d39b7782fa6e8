"""The tables of model families and of students, with their defaults.

docs/benchmarks.md says how the defaults were chosen. The server's `planning.models` has those that only shape a
network. `--help` takes its choices from here, so this module imports neither NumPy nor pydantic.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from dopafed_common.data.example_types import ExampleType

TUNINGS = ("whole", "blocks", "lora")
"""How much of a backbone `model.tune` trains."""

_TOO_LARGE_TO_DISTIL = {"distillation": "distillation: needs cnn or a frozen backbone; run it as a study of its own"}


@dataclass(frozen=True)
class NoiseCost:
    """The accuracy that noise costs, by the ratio of signal to noise. bench/forecast.py fits it."""

    ceiling: float
    halfway: float
    """The ratio at which the cost is half of the ceiling."""
    power: float
    spread: float
    """An easy task loses this many times less, and a hard one this many times more."""

    def likely(self, ratio: float) -> float:
        """Return the likeliest cost at this ratio."""
        return self.ceiling / (1 + (ratio / self.halfway) ** self.power)

    def range(self, ratio: float) -> tuple[float, float]:
        """Return the ends of the plausible costs. They allow for a point or so of error in a measured accuracy."""
        return self.likely(ratio) / self.spread - 0.01, min(self.likely(ratio) * self.spread + 0.01, 2 * self.ceiling)

    def ratio_for(self, cost: float) -> float:
        """Return the ratio at which this is the likeliest cost."""
        return self.halfway * (self.ceiling / cost - 1) ** (1 / self.power)


@dataclass(frozen=True, kw_only=True)
class Family:
    """A kind of network that hospitals can train: its settings, its conflicts and its default recipe."""

    kind: str
    """The family's name in a study. Without a backbone, it is also the model's name in a study file."""
    has_backbone: bool = False
    is_large: bool = False
    """A large network goes to the GPU if there is one, and takes one patient at a time."""
    settings: tuple[str, ...]
    """The keys under [model] that it takes, among those that only some families do."""
    conflicts: Mapping[str, str] = field(default_factory=dict)
    """By the name of each setting that it cannot be combined with, the message that says so."""
    image_size: int = 224
    volume_size: int | None = None
    """This replaces `image_size` for a volume, which has many slices to embed."""
    min_image_size: int = 8

    rounds: int
    sampling_rate: float
    clip_by_patient: float
    clip_by_image: float | None = None
    clip_with_class_weights: float | None = None
    """Where it applies and is set, each of these three replaces the one before it."""
    noise_drift: float
    """The step is set so that the noise of all rounds moves a weight by about this much, before momentum."""
    longest_step: float
    """In a study so large that noise is no limit, the step on the mean gradient, in clipping bounds."""
    noise_cost: NoiseCost | None = None
    hopeless_and_ample: tuple[float, float] | None = None
    """Two ratios of signal to noise, as a rule of thumb for `study plan` where no `noise_cost` has been measured."""

    def size(self, per: "ExampleType") -> int:
        """Return the default side of an image, in pixels, for this type of example."""
        if self.volume_size and per.dimensions == 3:
            return self.volume_size
        if self.has_backbone and per.image_size:
            return per.image_size
        return self.image_size

    def clip(self, unit: str, balance: str | None, per: "ExampleType") -> float:
        """Return the default clipping bound."""
        if self.has_backbone and per.clip:
            return per.clip
        if unit == "patient" or not self.clip_by_image:
            return self.clip_by_patient
        if balance == "weights" and self.clip_with_class_weights:
            return self.clip_with_class_weights
        return self.clip_by_image


HEAD = Family(
    kind="head",
    has_backbone=True,
    settings=("components", "layers"),
    conflicts={"augmentation": "training.augmentations: needs a network that is trained; remove it, or set model.tune"},
    rounds=100,
    sampling_rate=1.0,
    clip_by_patient=0.05,
    clip_by_image=0.5,
    clip_with_class_weights=0.7,
    noise_drift=0.125,
    longest_step=8.0,
    noise_cost=NoiseCost(ceiling=0.32, halfway=1.02, power=1.0, spread=1.7),
)
BAG_HEAD = replace(HEAD, kind="bag-head", noise_drift=0.06, noise_cost=None)
"""A head with soft-max pooling. It takes shorter steps, since the highest of many scores magnifies the noise."""
TUNED = replace(
    HEAD,
    kind="tuned",
    is_large=True,
    settings=(*HEAD.settings, "tune"),
    conflicts=_TOO_LARGE_TO_DISTIL,
    sampling_rate=0.1,
    noise_cost=None,
)
CNN = Family(
    kind="cnn",
    settings=("width",),
    image_size=32,
    rounds=150,
    sampling_rate=0.1,
    clip_by_patient=0.5,
    noise_drift=0.04,
    longest_step=0.5,
    hopeless_and_ample=(4.0, 30.0),
)
SQUEEZENET = Family(
    kind="squeezenet",
    is_large=True,
    settings=("checkpoint",),
    conflicts=_TOO_LARGE_TO_DISTIL,
    min_image_size=32,
    rounds=150,
    sampling_rate=0.1,
    clip_by_patient=2.0,  # This is the Dopamine paper's. None of SqueezeNet's defaults is tuned.
    noise_drift=0.001,
    longest_step=0.02,
)
SEGMENTATION = Family(
    kind="outline",
    has_backbone=True,
    settings=(),
    conflicts=HEAD.conflicts,
    image_size=336,
    volume_size=224,
    rounds=100,
    sampling_rate=1.0,
    clip_by_patient=0.005,
    noise_drift=0.18,
    longest_step=8.0,
)
ADDITIVE = Family(
    kind="additive",
    settings=(),
    conflicts={
        "augmentation": "training.augmentations: a model without images has nothing to shift; remove it",
        "distillation": "distillation: teachers vote on public images, so a model without images cannot distil",
    },
    image_size=8,
    rounds=100,
    sampling_rate=1.0,
    clip_by_patient=0.5,
    noise_drift=0.08,
    longest_step=1.0,
)
"""A linear layer on input columns. Beside a network on images it keeps its own steps, and takes the rest from that."""
FAMILIES = {family.kind: family for family in (HEAD, BAG_HEAD, TUNED, CNN, SQUEEZENET, SEGMENTATION, ADDITIVE)}
BY_MODEL_NAME = {family.kind: family for family in (CNN, SQUEEZENET)}
"""Any other name is a backbone's."""


@dataclass(frozen=True, kw_only=True)
class StudentKind:
    """A kind of student, and its default recipe."""

    takes: Literal["pixels", "tokens", "bags"] = "pixels"
    """Tokens and bags of features come from the study's backbone."""
    learning_rate: float
    showings: int
    """How many images it is shown in all, if that takes a number of epochs between the next two."""
    min_epochs: int
    max_epochs: int

    def epochs(self, images: int) -> int:
        """Return the default number of epochs for this many public images."""
        return min(max(round(self.showings / images), self.min_epochs), self.max_epochs)


STUDENTS = {
    "patch-gat": StudentKind(takes="tokens", learning_rate=1e-3, showings=8_000, min_epochs=2, max_epochs=60),
    "bag-gat": StudentKind(takes="bags", learning_rate=1e-3, showings=4_000, min_epochs=2, max_epochs=60),
    "gat-lite": StudentKind(learning_rate=1e-2, showings=80_000, min_epochs=5, max_epochs=100),
    "gat": StudentKind(learning_rate=1e-2, showings=40_000, min_epochs=5, max_epochs=50),
    "cnn": StudentKind(learning_rate=1e-3, showings=80_000, min_epochs=5, max_epochs=100),
}
ON_BAGS, ON_TOKENS, ON_PIXELS = "bag-gat", "patch-gat", "gat-lite"
"""The default with soft-max pooling, with any other backbone, and without one."""
