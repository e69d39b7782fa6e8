"""Descriptions of the models that a study can train. They are data: a hospital builds the network itself."""

from typing import Annotated, Literal

from pydantic import Field

from dopafed_common.data.decoding.picture import CtWindow
from dopafed_common.schema import Document, Hex32, Text, absent, unset
from dopafed_common.study.plan import (
    LEAST_SQUEEZENET_SIZE,
    MOST_RANK,
    Components,
    Gain,
    Grid,
    ImageSize,
    Layers,
    PixelImageSize,
    PixelNetwork,
    Width,
)

# The hashes of the files that these names had on Hugging Face, at the revisions ed25f3a, 3f49326 and 34c2154.
PUBLISHED_BACKBONES = {
    "facebook/dinov2-small": "25d6758d37475b3b3cc4e63992b15153ea90a6b0fc417edc9ce89ce972661618",
    "google/vit-base-patch16-224": "2b332ccb74322acf20bae191095d9c2770ab7a4f36bab0db03e252cf40dc6b1a",
    "microsoft/resnet-50": "fdd6640a62329bffbcc7332da744f59048f8a4920bbcc8aedbd0ba57eb80f84f",
}


class BackbonePin(Document):
    name: Text
    """A Hugging Face name, or an absolute folder. It is the server's word, unless `is_verified`."""
    revision: Annotated[str, Field(pattern=r"^[0-9a-f]{40}$")] | None
    sha256: Hex32
    """Of the weights, the configuration and the preprocessing together."""

    @property
    def is_verified(self) -> bool:
        """Whether the files are known to be those that were published under the name.

        A download would not show it: a revision can be anybody's unmerged pull request in a trusted repository. Nor
        need there be one, since a pin is also satisfied by a folder or by the node's own store.
        """
        return PUBLISHED_BACKBONES.get(self.name) == self.sha256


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


class OnBackbone(_Spec):
    """A linear head on a backbone's features."""

    kind: str
    image_size: ImageSize
    backbone: BackbonePin
    features: Annotated[int, Field(ge=1, le=65536)]
    components: Components
    """How many principal components of the public pool the head sees, or 0 for all features."""
    bias: Annotated[float, Field(ge=0, le=1)]
    """The bias is a constant feature of this size, so that it takes only a small part of each clipped gradient."""
    middle: Annotated[bool, Field(exclude_if=unset)] = False
    """Whether the features come from the backbone's middle layers, and not from its last."""
    mixed: Annotated[bool, Field(exclude_if=unset)] = False
    """Whether they come from both."""

    @property
    def layers(self) -> Layers:
        return "mixed" if self.mixed else "middle" if self.middle else "last"

    @property
    def is_plain(self) -> bool:
        return super().is_plain and not self.middle

    def parameters(self, classes: int) -> int:
        return classes * ((self.components or self.features) + 1)


class HeadSpec(OnBackbone):
    """The backbone is frozen."""

    kind: Literal["head"] = "head"


class TunedSpec(OnBackbone):
    """Some or all of the backbone is trained with the head."""

    kind: Literal["tuned"] = "tuned"
    blocks: Annotated[int, Field(ge=0)]
    """How many of the last blocks `trained` covers, or 0 for all of the backbone."""
    rank: Annotated[int, Field(ge=0, le=MOST_RANK)]
    """LoRA's, or 0 if the backbone's own weights are trained."""
    gain: Gain
    """Multiplies the head's inputs, so that the head learns in steps that are small enough for the backbone."""
    trained: Annotated[list[Text], Field(min_length=1)]
    """The backbone's weights that are trained, or with LoRA its layers."""
    trained_numbers: Annotated[int, Field(ge=1)]
    transformers: Text
    """The version that gave those names."""

    def parameters(self, classes: int) -> int:
        return super().parameters(classes) + self.trained_numbers


class SqueezeNetSpec(_Spec):
    """SqueezeNet 1.1, trained whole."""

    kind: Literal["squeezenet"] = "squeezenet"
    image_size: Annotated[ImageSize, Field(ge=LEAST_SQUEEZENET_SIZE)]
    checkpoint: Hex32 | None
    """The hash of the server's file of first weights, or None if they are random."""

    def parameters(self, classes: int) -> int:
        return 722_496 + classes * 513


class CnnSpec(_Spec):
    """A small convolutional network, trained whole."""

    kind: Literal["cnn"] = "cnn"
    image_size: ImageSize
    width: Width

    def parameters(self, classes: int) -> int:
        return self.width * (3 * 9 + 1) + 2 * self.width * (self.width * 9 + 1) + classes * (4 * self.width + 1)


ModelSpec = Annotated[HeadSpec | CnnSpec | TunedSpec | SqueezeNetSpec, Field(discriminator="kind")]
"""What the hospitals train together."""
LargeSpec = TunedSpec | SqueezeNetSpec


def needs_latest_format(spec: _Spec) -> bool:
    """Whether it needs version 4 of a study, and version 3 of a saved model."""
    return isinstance(spec, LargeSpec) or (isinstance(spec, OnBackbone) and spec.mixed)


def frozen(model: ModelSpec) -> ModelSpec:
    """What reads the images for the statistics and for the public pool: a tuned backbone as it is before training."""
    if isinstance(model, TunedSpec):
        return HeadSpec(**{key: value for key, value in model if key in HeadSpec.model_fields and key != "kind"})
    return model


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
NetworkSpec = Annotated[
    HeadSpec | CnnSpec | TunedSpec | SqueezeNetSpec | PixelsSpec | PatchGatSpec, Field(discriminator="kind")
]
