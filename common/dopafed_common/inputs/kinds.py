"""The inputs that a network can take. A model's description says which is its own."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from dopafed_common.data.decoding.picture import CtWindow
from dopafed_common.inputs.backbones.files import pinned_backbone
from dopafed_common.inputs.backbones.pin import BackbonePin, Layers
from dopafed_common.inputs.machine import Machine

if TYPE_CHECKING:
    from torch import nn

    from dopafed_common.inputs.embedder import Embedder
    from dopafed_common.inputs.summaries import Summary

ImageSize = Annotated[int, Field(ge=8, le=1024)]


@dataclass(frozen=True)
class Input(ABC):
    """Every input starts from an image that is decoded in this window and resized to this square."""

    image_size: int
    ct_window: CtWindow | None

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]: ...

    @abstractmethod
    def embedder(self, machine: Machine, quick: bool) -> "Embedder | None":
        """What turns one resized image into this input and caches it, or None if nothing more is needed.

        `quick` allows fewer digits. It is not for images that are scored, since a score is of the model as it is used.
        """

    @abstractmethod
    def layer(self, machine: Machine) -> "nn.Module":
        """The same step for a batch, as the first layer of an exported model."""

    @abstractmethod
    def summary(self) -> "Summary":
        """What makes one vector of it, for a hospital's own head."""

    @property
    @abstractmethod
    def summary_words(self) -> str: ...


@dataclass(frozen=True)
class Pixels(Input):
    @property
    def shape(self) -> tuple[int, ...]:
        return 3, self.image_size, self.image_size

    def embedder(self, machine: Machine, quick: bool) -> None:
        return None

    def layer(self, machine: Machine) -> "nn.Module":
        from torch import nn

        return nn.Identity()

    def summary(self) -> "Summary":
        from dopafed_common.inputs.summaries import PixelSummary

        return PixelSummary(self.image_size)

    @property
    def summary_words(self) -> str:
        return "random filters of the pixels"


@dataclass(frozen=True)
class Features(Input):
    """One vector from a frozen backbone."""

    backbone: BackbonePin
    layers: Layers
    width: int

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.width,)

    def embedder(self, machine: Machine, quick: bool) -> "Embedder":
        from dopafed_common.inputs.embedder import Embedder

        files = pinned_backbone(self.backbone, machine.backbones)
        embedder = Embedder(files, self.image_size, machine, self.layers, quick)
        embedder.require_width(self.width)
        return embedder

    def layer(self, machine: Machine) -> "nn.Module":
        from dopafed_common.inputs.backbones.embedding import Embedding

        return Embedding(pinned_backbone(self.backbone, machine.backbones), layers=self.layers)

    def summary(self) -> "Summary":
        from dopafed_common.inputs.summaries import Summary

        return Summary(self.width)

    @property
    def summary_words(self) -> str:
        return f"the features of {self.backbone.name}"


@dataclass(frozen=True)
class Tokens(Input):
    """A vector from a frozen backbone for each cell of a square grid."""

    backbone: BackbonePin
    grid: int
    width: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.grid**2, self.width

    def embedder(self, machine: Machine, quick: bool) -> "Embedder":
        from dopafed_common.inputs.embedder import TokenEmbedder

        files = pinned_backbone(self.backbone, machine.backbones)
        embedder = TokenEmbedder(files, self.image_size, machine, self.grid, quick)
        embedder.require_width(self.width)
        return embedder

    def layer(self, machine: Machine) -> "nn.Module":
        from dopafed_common.inputs.backbones.embedding import Embedding

        return Embedding(pinned_backbone(self.backbone, machine.backbones), self.grid)

    def summary(self) -> "Summary":
        from dopafed_common.inputs.summaries import TokenSummary

        return TokenSummary(self.width)

    @property
    def summary_words(self) -> str:
        return f"the pooled tokens of {self.backbone.name}"
