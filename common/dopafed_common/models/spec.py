"""Descriptions of the models that a study can train. They are data: a hospital builds the network itself."""

from typing import Annotated, Literal

from pydantic import Field

from dopafed_common.data.decoding.picture import CtWindow
from dopafed_common.schema import Document, Hex32, Text, absent, unset
from dopafed_common.study.plan import Components, Grid, ImageSize, PixelImageSize, PixelNetwork, Width


class BackbonePin(Document):
    name: Text
    """A Hugging Face name, or an absolute folder."""
    revision: Annotated[str, Field(pattern=r"^[0-9a-f]{40}$")] | None
    sha256: Hex32
    """Of the weights, the configuration and the preprocessing together."""


class _Spec(Document):
    ct_window: Annotated[CtWindow | None, Field(exclude_if=absent)] = None
    multi_label: Annotated[bool, Field(exclude_if=unset)] = False
    """Whether each output is a finding's own log-odds, and not one class's among the others."""
    balanced: Annotated[bool, Field(exclude_if=unset)] = False
    """Whether the server sets a weight and a shift for each class."""

    @property
    def is_plain(self) -> bool:
        """Whether a format without these settings can hold it."""
        return not (self.ct_window or self.multi_label or self.balanced)


class HeadSpec(_Spec):
    """A linear head on a frozen backbone's features."""

    kind: Literal["head"] = "head"
    image_size: ImageSize
    backbone: BackbonePin
    features: Annotated[int, Field(ge=1, le=65536)]
    components: Components
    """How many principal components of the public pool the head sees, or 0 for all features."""
    bias: Annotated[float, Field(ge=0, le=1)]
    """The bias is a constant feature of this size, so that it takes only a small part of each clipped gradient."""
    middle: Annotated[bool, Field(exclude_if=unset)] = False
    """Whether the features come from the backbone's middle layers, and not from its last."""

    @property
    def is_plain(self) -> bool:
        return super().is_plain and not self.middle

    def parameters(self, classes: int) -> int:
        return classes * ((self.components or self.features) + 1)


class CnnSpec(_Spec):
    """A small convolutional network, trained whole."""

    kind: Literal["cnn"] = "cnn"
    image_size: ImageSize
    width: Width

    def parameters(self, classes: int) -> int:
        return self.width * (3 * 9 + 1) + 2 * self.width * (self.width * 9 + 1) + classes * (4 * self.width + 1)


ModelSpec = Annotated[HeadSpec | CnnSpec, Field(discriminator="kind")]
"""What the hospitals train together."""


class PixelsSpec(_Spec):
    """A student or a teacher that needs no backbone."""

    kind: Literal["pixels"] = "pixels"
    network: PixelNetwork
    image_size: PixelImageSize


class PatchGatSpec(_Spec):
    """A graph attention student on a frozen backbone's tokens."""

    kind: Literal["patch-gat"] = "patch-gat"
    image_size: ImageSize
    backbone: BackbonePin
    features: Annotated[int, Field(ge=1, le=32768)]
    """Of one token."""
    grid: Grid

    @property
    def network(self) -> str:
        return self.kind


StudentSpec = Annotated[PixelsSpec | PatchGatSpec, Field(discriminator="kind")]
NetworkSpec = Annotated[HeadSpec | CnnSpec | PixelsSpec | PatchGatSpec, Field(discriminator="kind")]
