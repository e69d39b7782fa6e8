"""Descriptions of the networks that a study can train or make.

They are data: a hospital builds the network itself, and each field has limits, since the server chooses it. A
description also says what its network takes as input, how many parameters it has, and what a review says of it. Its
`kind` tells the descriptions apart in a stored file.
"""

from abc import ABC, abstractmethod
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from dopafed_common.data.decoding.pixels import CtWindow
from dopafed_common.data.example_types import EXAMPLE_TYPES, IMAGE, ExampleType, ExampleTypeName, Scope
from dopafed_common.data.examples import Series
from dopafed_common.data.masks.structures import MAX_STRUCTURES
from dopafed_common.inputs.backbones.pin import LAYERS, BackbonePin, Layers
from dopafed_common.inputs.kinds import Features, ImageSize, Pixels, Tokens
from dopafed_common.inputs.reader import Input
from dopafed_common.inputs.segmentation import COLOURS, MAX_SLICES, Points, Slices
from dopafed_common.models.families import FAMILIES, SQUEEZENET, STUDENTS, Family
from dopafed_common.schema import Hex32, Text, one_of
from dopafed_common.tasks.table import NamesTask

MAX_RANK = 256
Width = Annotated[int, Field(ge=1, le=2048)]
ComponentCount = Annotated[int, Field(ge=0, le=4096)]
Gain = Annotated[float, Field(ge=1, le=1e5)]
PixelNetwork = Annotated[str, one_of([name for name, student in STUDENTS.items() if not student.takes_tokens])]
PixelImageSize = Annotated[int, Field(ge=8, le=128, multiple_of=8)]
Grid = Annotated[int, Field(ge=2, le=16)]


class _Spec(NamesTask):
    """What every network's description has. Unless a subclass says otherwise, it takes pixels and has no backbone."""

    kind: str
    image_size: ImageSize
    ct_window: CtWindow | None = None
    per: ExampleTypeName = IMAGE.name
    series: Series | None = None
    balanced: bool = False
    """Whether the server sets a weight and a shift for each class."""

    @property
    def what_is_read(self) -> dict[str, Any]:
        """Return the keys that say how files become examples. They are the same for all of a study's networks."""
        return {"ct_window": self.ct_window, "per": self.per, "series": self.series}

    @property
    def example(self) -> ExampleType:
        return EXAMPLE_TYPES[self.per]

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
    def pin(self) -> BackbonePin | None:
        return None

    @property
    def segmenter(self) -> "SegmentationSpec | None":
        """Return the network's description if it answers for each pixel, and otherwise None."""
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


class _Trained(_Spec, ABC):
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
        return {"name": self.title, **self.model_dump(include={"image_size", *self.what_is_read})}

    @property
    def centred_features(self) -> int:
        """Return how many features the model needs the mean of."""
        return 0

    @property
    def gradient_scale(self) -> float:
        """Return how many times longer the gradients are than the family's default bounds assume."""
        return 1.0


class OnBackbone(_Trained):
    """A linear head on a backbone's features."""

    backbone: BackbonePin
    features: Annotated[int, Field(ge=1, le=65536)]
    components: ComponentCount
    """How many principal components of the public pool the head sees, or 0 for all features."""
    bias: Annotated[float, Field(ge=0, le=1)]
    """The bias is a constant feature of this size, so that it takes only a small part of each clipped gradient."""
    layers: Layers = "last"

    @property
    def facts(self) -> dict[str, str]:
        words = LAYERS[self.layers].words
        if words is None:
            return super().facts
        return super().facts | {"Features": words}

    @property
    def pin(self) -> BackbonePin:
        return self.backbone

    @property
    def words(self) -> str:
        return f"a linear head on {self.backbone.name}"

    @property
    def fixed_input(self) -> Input:
        return Features(self.image_size, self.ct_window, self.backbone, self.layers, self.features, per=self.example)

    @property
    def centred_features(self) -> int:
        return self.features

    @property
    def settings(self) -> dict[str, Any]:
        return super().settings | {"layers": self.layers, "components": self.components}

    def parameters(self, outputs: int) -> int:
        return outputs * ((self.components or self.features) + 1)


class HeadSpec(OnBackbone):
    """A head on a frozen backbone."""

    kind: Literal["head"] = "head"

    @property
    def input(self) -> Input:
        return self.fixed_input


class TunedSpec(OnBackbone):
    """A head that is trained together with some or all of its backbone."""

    kind: Literal["tuned"] = "tuned"
    blocks: Annotated[int, Field(ge=0)]
    """How many of the last blocks `trained` covers, or 0 for all of the backbone."""
    rank: Annotated[int, Field(ge=0, le=MAX_RANK)]
    """The rank of LoRA, or 0 if the backbone's own weights are trained."""
    gain: Gain
    """This multiplies the head's inputs, so that the head learns in steps that are small enough for the backbone."""
    trained: Annotated[list[Text], Field(min_length=1)]
    """The backbone's weights that are trained, or with LoRA its layers."""
    trained_numbers: Annotated[int, Field(ge=1)]
    transformers: Text
    """The version of transformers that gave those names."""

    @property
    def words(self) -> str:
        noun = "block" if self.blocks == 1 else "blocks"
        part = f"its last {self.blocks} {noun}" if self.blocks else "all of it"
        how = f" through LoRA of rank {self.rank}" if self.rank else ""
        return f"{super().words}, training {part}{how}"

    @property
    def gradient_scale(self) -> float:
        return self.gain

    @property
    def settings(self) -> dict[str, Any]:
        tune = "blocks" if self.blocks else "whole"
        return super().settings | {
            "tune": "lora" if self.rank else tune,
            "blocks": self.blocks or None,
            "rank": self.rank or None,
            "gain": self.gain,
        }

    def parameters(self, outputs: int) -> int:
        return super().parameters(outputs) + self.trained_numbers


class SqueezeNetSpec(_Trained):
    """SqueezeNet 1.1, trained whole."""

    kind: Literal["squeezenet"] = "squeezenet"
    image_size: Annotated[ImageSize, Field(ge=SQUEEZENET.min_image_size)]
    checkpoint: Hex32 | None
    """The hash of the server's file of first weights, or None if they are random."""

    @property
    def words(self) -> str:
        return f"SqueezeNet 1.1, trained whole from {'a checkpoint' if self.checkpoint else 'random weights'}"

    def parameters(self, outputs: int) -> int:
        return 722_496 + outputs * 513


class CnnSpec(_Trained):
    """A small convolutional network, trained whole."""

    kind: Literal["cnn"] = "cnn"
    width: Width

    @property
    def words(self) -> str:
        return "cnn, trained whole"

    @property
    def settings(self) -> dict[str, Any]:
        return super().settings | {"width": self.width}

    def parameters(self, outputs: int) -> int:
        return self.width * (3 * 9 + 1) + 2 * self.width * (self.width * 9 + 1) + outputs * (4 * self.width + 1)


class SegmentationSpec(_Trained):
    """A linear head on each pixel's token and colour."""

    kind: Literal["outline"] = "outline"
    backbone: BackbonePin
    structures: Annotated[list[Text], Field(min_length=1, max_length=MAX_STRUCTURES)]
    """The study's classes, by which its masks are read."""
    features: Annotated[int, Field(ge=1, le=8192)]
    grid: Annotated[int, Field(ge=1, le=256)]
    points: Annotated[int, Field(ge=2 * MAX_STRUCTURES, le=4096)]
    """How many of an example's pixels it trains on."""
    colour: Annotated[float, Field(ge=0, le=1)]
    """The size of the colour inputs beside a token."""
    bias: Annotated[float, Field(ge=0, le=1)]
    """The size of the constant input beside a token."""

    @model_validator(mode="after")
    def _a_volume_fits_in_memory(self) -> Self:
        """The server chooses these, and one patient's volume must not be able to stop a hospital."""
        if max(self.grid**2 * self.features, 4 * self.image_size**2) > (2**20 if self.is_of_volumes else 2**24):
            raise ValueError("image_size: a slice and its tokens would be too large; lower it")
        return self

    @property
    def segmenter(self) -> "SegmentationSpec":
        return self

    @property
    def input(self) -> Points:
        return Points(*self._read, self.points, per=self.example)

    @property
    def scored_input(self) -> Slices:
        return Slices(*self._read, per=self.example)

    @property
    def _read(self) -> tuple[int, CtWindow | None, BackbonePin, int, int, tuple[str, ...], Any]:
        values = tuple((name, tuple(own)) for name, own in (self.mask_values or {}).items())
        return self.image_size, self.ct_window, self.backbone, self.grid, self.features, (*self.structures,), values

    @property
    def is_of_volumes(self) -> bool:
        return self.example.dimensions == 3

    @property
    def pin(self) -> BackbonePin:
        return self.backbone

    @property
    def words(self) -> str:
        return f"a linear head on each pixel's token from {self.backbone.name}"

    @property
    def facts(self) -> dict[str, str]:
        tokens, sample = 4e-6 * self.grid**2 * self.features, 4e-6 * self.points * (self.features + 20)
        scored = 2 * tokens + 4e-6 * (1 if self.is_of_volumes else 3) * self.image_size**2
        if not self.is_of_volumes:
            return super().facts | {
                "Disk": f"{tokens + sample:.1f} MB for each image that trains, and {scored:.1f} MB for each held out"
            }
        return super().facts | {
            "Examples": "each volume with its masks, slice by slice",
            "Disk": f"at most {MAX_SLICES * tokens + sample:,.0f} MB for each volume that trains, and "
            f"{scored:.1f} MB for each slice of one that is held out, which is at most {256 * scored:,.0f} MB",
        }

    @property
    def centred_features(self) -> int:
        return 0 if self.is_of_volumes else self.features

    def parameters(self, outputs: int) -> int:
        return outputs * (self.features + COLOURS + 1)


_AnyTrained = HeadSpec | CnnSpec | TunedSpec | SqueezeNetSpec | SegmentationSpec
ModelSpec = Annotated[_AnyTrained, Field(discriminator="kind")]
"""What the hospitals train together."""


class PixelsSpec(_Spec):
    """A student or a teacher that needs no backbone."""

    kind: Literal["pixels"] = "pixels"
    network: PixelNetwork
    image_size: PixelImageSize


class PatchGatSpec(_Spec):
    """A graph attention student on a frozen backbone's tokens."""

    kind: Literal["patch-gat"] = "patch-gat"
    backbone: BackbonePin
    features: Annotated[int, Field(ge=1, le=32768)]
    """The length of one token."""
    grid: Grid

    @property
    def network(self) -> str:
        return self.kind

    @property
    def input(self) -> Input:
        return Tokens(self.image_size, self.ct_window, self.backbone, self.grid, self.features, per=self.example)

    @property
    def pin(self) -> BackbonePin:
        return self.backbone


StudentSpec = Annotated[PixelsSpec | PatchGatSpec, Field(discriminator="kind")]
NetworkSpec = Annotated[_AnyTrained | PixelsSpec | PatchGatSpec, Field(discriminator="kind")]
"""What a study can make."""


class AdaptedSpec(_Spec):
    """A hospital's own head, added to a multiple of a study's logits. No study can name it."""

    kind: Literal["adapted"] = "adapted"
    shared: NetworkSpec

    @classmethod
    def on(cls, shared: NetworkSpec) -> "AdaptedSpec":
        """Return the description of a hospital's own head on this network."""
        same = shared.model_dump(include={"balanced", "image_size"}) | shared.what_is_read
        return cls.model_validate({**same, **shared.task.spelling, "shared": shared})

    @property
    def input(self) -> Input:
        return self.shared.input

    @property
    def fixed_input(self) -> Input:
        return self.shared.fixed_input

    @property
    def scored_input(self) -> Input:
        return self.shared.scored_input

    @property
    def segmenter(self) -> SegmentationSpec | None:
        return self.shared.segmenter

    @property
    def pin(self) -> BackbonePin | None:
        return self.shared.pin

    @property
    def is_large(self) -> bool:
        return self.shared.is_large

    @property
    def is_private(self) -> bool:
        return False


SavedSpec = Annotated[_AnyTrained | PixelsSpec | PatchGatSpec | AdaptedSpec, Field(discriminator="kind")]
