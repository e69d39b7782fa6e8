"""What the description of every network has: how its examples are read, and what a review says of it."""

from abc import ABC, abstractmethod
from typing import Annotated, Any, ClassVar, NamedTuple, Self

from pydantic import Field, model_validator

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
from dopafed_common.inputs.backbones.pin import BackbonePin
from dopafed_common.inputs.kinds import ImageSize, Pixels
from dopafed_common.inputs.reader import Input
from dopafed_common.models.families import FAMILIES, Family
from dopafed_common.schema import absent, unset
from dopafed_common.tasks.table import NamesTask

MicronsPerPixel = Annotated[float, Field(ge=0.1, le=16)]


def require_cut(per: ExampleType) -> None:
    """Raise ValueError if a study declares what its type of example does not have."""
    if per.cut.channels and per.name not in (EXAM.name, VOLUME.name):
        raise ValueError('channels need per = "volume", or "exam" for 2-D images (--per)')
    if per.cut.microns_per_pixel and per.name != SLIDE.name:
        raise ValueError('microns_per_pixel needs per = "slide" (--per slide)')


class Spec(NamesTask):
    """What every network's description has. Unless a subclass says otherwise, it takes pixels and has no backbone."""

    takes_regions: ClassVar[bool] = False
    takes_columns: ClassVar[bool] = False

    kind: str
    image_size: ImageSize
    ct_window: CtWindow | None = None
    per: ExampleTypeName = IMAGE.name
    series: Series | None = None
    channels: Annotated[Channels | None, Field(exclude_if=absent)] = None
    microns_per_pixel: Annotated[MicronsPerPixel | None, Field(exclude_if=absent)] = None
    regions: Annotated[int, Field(ge=0, le=64, exclude_if=unset)] = 0
    inputs: Annotated[InputColumns, Field(exclude_if=unset)] = Field(default={})
    balanced: bool = False
    """Whether the server sets a weight and a shift for each class."""

    @model_validator(mode="after")
    def _cut_suits_the_examples(self) -> Self:
        require_cut(self.example)
        if self.regions and not self.takes_regions:
            raise ValueError("regions: are only for a network on bags")
        if (self.inputs or not self.example.has_images) and not self.takes_columns:
            raise ValueError("inputs and rows are only for an additive model")
        undeclared = [name for name, column in self.inputs.items() if not column.is_declared]
        if undeclared:
            raise ValueError(f"inputs: {undeclared[0]} should have a range or categories")
        return self

    @property
    def what_is_read(self) -> dict[str, Any]:
        """Return the keys that say how files become examples. They are the same for all of a study's networks."""
        keys = "ct_window", "per", "series", "channels", "microns_per_pixel", "regions", "inputs"
        return {key: getattr(self, key) for key in keys}

    @property
    def example(self) -> ExampleType:
        channels, covariates = tuple(self.channels or ()), covariates_of(self.inputs)
        cut = Cut(channels, self.microns_per_pixel, self.image_size, self.regions, covariates)
        return EXAMPLE_TYPES[self.per].with_cut(cut)

    @property
    def scope(self) -> Scope:
        return Scope(self.example, self.series)

    @property
    def input(self) -> Input:
        """Return the form in which the network takes an example."""
        return Pixels(self.image_size, self.ct_window, per=self.example)

    @property
    def fixed_input(self) -> Input:
        """Return an example's form before anything is trained: for statistics, the pool and a hospital's head."""
        return self.input

    @property
    def scored_input(self) -> Input:
        """Return an example's form when a finished model answers."""
        return self.input

    @property
    def pooling_facts(self) -> dict[str, str]:
        """Return what a review and a report say of how an example's instances are joined, if it has several."""
        if self.example.unit == "image" or self.segmenter or not self.example.has_images:
            return {}
        return {"Pooling": self.input.pooling.words}

    @property
    def pin(self) -> BackbonePin | None:
        return None

    @property
    def segmenter(self) -> Any:
        """Return the network's `SegmentationSpec` if it answers for each pixel, and otherwise None."""
        return None

    @property
    def segments_volumes(self) -> bool:
        return self.segmenter is not None and self.segmenter.is_of_volumes

    @property
    def is_private(self) -> bool:
        """Say whether the network was made of private sums alone."""
        return True

    @property
    def is_large(self) -> bool:
        return False

    @property
    def is_student(self) -> bool:
        return self.is_private and self.kind not in FAMILIES


class ParameterGroup(NamedTuple):
    """Consecutive parameters, with their own part of the clipping bound and their own steps."""

    size: int
    noise_drift: float
    longest_step: float
    """These two are as in a `Family`."""
    gradient_scale: float = 1.0
    part: float = 1.0
    """The group's part of the bound. The parts' squares add up to 1."""
    threshold: float | None = None
    """The norm at which its gradient is clipped, before it is scaled to its part. None stands for the bound."""
    max_shrinkage: float = 1.0
    """With many patients, the server may divide the group's inputs by up to this, so that less is clipped."""


class TrainedSpec(Spec, ABC):
    """A model that the hospitals train together."""

    @model_validator(mode="after")
    def _suits_its_task(self) -> Self:
        if not self.task.supports(self):
            raise ValueError(f"a model of the kind {self.kind} is not for the task {self.task.name}")
        return self

    @property
    def facts(self) -> dict[str, str]:
        """Return what a review says of the model beside `words`, by subject."""
        return {"Kind of backbone": self.pin.kind.words} if self.pin and self.pin.kind.words else {}

    @property
    def family(self) -> Family:
        return FAMILIES[self.kind]

    @property
    def is_large(self) -> bool:
        return self.family.is_large

    @property
    def treats_rows_apart(self) -> bool:
        """Say whether every layer, and Opacus' gradient for it, is known to compute a batch's rows apart."""
        return False

    @property
    def title(self) -> str:
        return self.pin.name if self.pin else self.kind

    @property
    @abstractmethod
    def words(self) -> str:
        """Describe the model for a review."""

    @property
    def words_with_size(self) -> str:
        """Describe the model together with the size of its images."""
        return f"{self.words}, on images of {self.image_size} pixels"

    @abstractmethod
    def parameters(self, outputs: int) -> int:
        """Return how many numbers are trained, for this many classes."""

    def parameter_groups(self, outputs: int) -> list[ParameterGroup]:
        """Return the parameters in their order, as groups."""
        family = self.family
        return [ParameterGroup(self.parameters(outputs), family.noise_drift, family.longest_step, self.gradient_scale)]

    @property
    def is_always_clipped(self) -> bool:
        """Say whether clipping is a part of how it learns, so that even a run without noise has it."""
        return bool(self.task.objective.clip)

    @property
    def checkpoint_hash(self) -> str | None:
        """Return the hash of the file of first weights that the description names, if any."""
        return None

    @property
    def settings(self) -> dict[str, Any]:
        """Return the keys under [model] with which a study file asks for this model."""
        return {"name": self.title, **self.model_dump(include={"image_size", *self.what_is_read}, exclude={"regions"})}

    @property
    def centred_features(self) -> int:
        """Return how many features the model needs the mean of."""
        return 0

    @property
    def profile_size(self) -> int:
        """Return the length of the vector from whose sum the model chooses its features, if it does."""
        return 0

    @property
    def gradient_scale(self) -> float:
        """Return how many times longer the gradients are than the family's default bounds assume."""
        return 1.0
