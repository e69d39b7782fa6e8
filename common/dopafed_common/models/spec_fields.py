"""What the description of every network has: how its examples are read, and what a review says of it."""

from abc import ABC, abstractmethod
from typing import Annotated, Any, ClassVar, Self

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

    kind: str
    image_size: ImageSize
    ct_window: CtWindow | None = None
    per: ExampleTypeName = IMAGE.name
    series: Series | None = None
    channels: Annotated[Channels | None, Field(exclude_if=absent)] = None
    microns_per_pixel: Annotated[MicronsPerPixel | None, Field(exclude_if=absent)] = None
    regions: Annotated[int, Field(ge=0, le=64, exclude_if=unset)] = 0
    balanced: bool = False
    """Whether the server sets a weight and a shift for each class."""

    @model_validator(mode="after")
    def _cut_suits_the_examples(self) -> Self:
        require_cut(self.example)
        if self.regions and not self.takes_regions:
            raise ValueError("regions: are only for a network on bags")
        return self

    @property
    def what_is_read(self) -> dict[str, Any]:
        """Return the keys that say how files become examples. They are the same for all of a study's networks."""
        keys = "ct_window", "per", "series", "channels", "microns_per_pixel", "regions"
        return {key: getattr(self, key) for key in keys}

    @property
    def example(self) -> ExampleType:
        cut = Cut((*(self.channels or ()),), self.microns_per_pixel, self.image_size, self.regions)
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
        if self.example.unit == "image" or self.segmenter:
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
    def title(self) -> str:
        return self.pin.name if self.pin else self.kind

    @property
    @abstractmethod
    def words(self) -> str:
        """Describe the model for a review."""

    @abstractmethod
    def parameters(self, outputs: int) -> int:
        """Return how many numbers are trained, for this many classes."""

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
