"""The description of the network that segments."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from dopafed_common.data.decoding.pixels import CtWindow
from dopafed_common.data.masks.structures import MAX_STRUCTURES
from dopafed_common.inputs.backbones.pin import BackbonePin
from dopafed_common.inputs.segmentation import COLOURS, MAX_SLICES, Points, Slices
from dopafed_common.models.spec_fields import TrainedSpec
from dopafed_common.schema import Text


class SegmentationSpec(TrainedSpec):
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
