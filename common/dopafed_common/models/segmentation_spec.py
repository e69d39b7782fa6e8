"""The description of the network that segments."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from dopafed_common.data.decoding.pixels import CtWindow
from dopafed_common.data.masks.structures import MAX_STRUCTURES, Structures
from dopafed_common.inputs import structure_profile
from dopafed_common.inputs.backbones.pin import BackbonePin
from dopafed_common.inputs.points import MAX_SLICES
from dopafed_common.inputs.segmentation import COLOURS, Points, Slices
from dopafed_common.inputs.volumes import NEIGHBOURS, Voxels, VoxelSample
from dopafed_common.models.spec_fields import TrainedSpec
from dopafed_common.schema import Document, Text, absent

RADII, PLACES, BINS = 5, 8, 13
"""A head in 3-D uses so many neighbourhoods, so many bumps along each axis, and so many bins of a value."""


class Context(Document):
    """The neighbourhoods among which the statistics choose those of a head in 3-D. Each has twice the last's radius."""

    smallest: Annotated[float, Field(ge=0.01, le=20)] = 0.25
    """The first radius, in millimetres."""
    count: Annotated[int, Field(ge=RADII, le=9)] = 9


class SegmentationSpec(TrainedSpec):
    """A linear head on each pixel's token and colour, or on each voxel's token and context."""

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
    context: Annotated[Context | None, Field(exclude_if=absent)] = None
    """With it, the head works in three dimensions."""

    @model_validator(mode="after")
    def _a_volume_fits_in_memory(self) -> Self:
        """The server chooses these, and one patient's volume must not be able to stop a hospital."""
        if max(self.grid**2 * self.features, 4 * self.image_size**2) > (2**20 if self.is_of_volumes else 2**24):
            raise ValueError("image_size: a slice and its tokens would be too large; lower it")
        if self.context and not self.is_of_volumes:
            raise ValueError("context: is only for volumes")
        if self.context and self.points < 3 * MAX_STRUCTURES:  # A third of them are shared among the structures.
            raise ValueError(f"points: should be at least {3 * MAX_STRUCTURES} with a context")
        return self

    @property
    def segmenter(self) -> "SegmentationSpec":
        return self

    @property
    def input(self) -> Points:
        return self.voxel_sample if self.context else Points(*self._read, self.points, per=self.example)

    @property
    def voxel_sample(self) -> VoxelSample:
        """Return the input of a head in 3-D."""
        assert self.context is not None
        radii = tuple(self.context.smallest * 2**number for number in range(self.context.count))
        return VoxelSample(*self._read, self.points, radii, per=self.example)

    @property
    def combinations(self) -> list[int] | None:
        """Return the sets of structures that exclude each other, as flags, or None if they may overlap freely."""
        return Structures(self.structures, self.mask_values).combinations()

    @property
    def scored_input(self) -> Slices:
        return (Voxels if self.context else Slices)(*self._read, per=self.example)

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
        if self.context:
            return f"a linear head on each voxel's neighbourhoods, its place and its token from {self.backbone.name}"
        return f"a linear head on each pixel's token from {self.backbone.name}"

    @property
    def facts(self) -> dict[str, str]:
        tokens, sample = 4e-6 * self.grid**2 * self.features, 4e-6 * math.prod(self.input.example_shape)
        scored = 2 * tokens + 4e-6 * math.prod(self.scored_input.slice_shape)
        if not self.is_of_volumes:
            return super().facts | {
                "Disk": f"{tokens + sample:.1f} MB for each image that trains, and {scored:.1f} MB for each held out"
            }
        return super().facts | {
            "Examples": f"each volume with its masks{self._radii_in_words}",
            "Disk": f"at most {MAX_SLICES * tokens + sample:,.0f} MB for each volume that trains, and "
            f"{scored:.1f} MB for each slice of one that is held out, which is at most {256 * scored:,.0f} MB",
        }

    @property
    def _radii_in_words(self) -> str:
        if not self.context:
            return ""
        smallest, *_, largest = self.voxel_sample.radii
        return f", with a voxel's neighbours at distances between {smallest:g} and {largest:g} mm"

    @property
    def centred_features(self) -> int:
        return 0 if self.is_of_volumes else self.features

    @property
    def profile_size(self) -> int:
        return structure_profile.vector_size(self.voxel_sample.channels) if self.context else 0

    @property
    def settings(self) -> dict[str, Any]:
        is_declared = self.context and self.context != Context()
        return super().settings | ({"spacing": self.context.smallest} if self.context and is_declared else {})

    def parameters(self, outputs: int) -> int:
        return outputs * (sum(self.voxel_features.values()) if self.context else self.features + COLOURS + 1)

    @property
    def voxel_features(self) -> dict[str, int]:
        """Return how many features of each kind a head in 3-D has, in their order."""
        channels = len(self.channels or ()) or 1
        return {
            "token": self.features,
            "pattern": NEIGHBOURS * channels * RADII,
            "magnitude": NEIGHBOURS * channels * RADII,
            "difference": NEIGHBOURS * channels * RADII,
            "extremes": 5 * channels * RADII,
            "bins": channels * 2 * BINS,
            "place": PLACES**3,
            "bias": 1,
        }
