"""The inputs that a network can take. A model's description says which is its own."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from dopafed_common.data.decoding.picture import CtWindow
from dopafed_common.data.per import IMAGE, Per
from dopafed_common.data.views import MAX_TILES, mosaic
from dopafed_common.inputs.backbones.files import pinned_backbone
from dopafed_common.inputs.backbones.layers import Layers
from dopafed_common.inputs.backbones.pin import BackbonePin
from dopafed_common.inputs.machine import Machine

if TYPE_CHECKING:
    from torch import nn

    from dopafed_common.inputs.embedder import Embedder
    from dopafed_common.inputs.summaries import Summary

ImageSize = Annotated[int, Field(ge=8, le=1024)]


@dataclass(frozen=True)
class Input(ABC):
    """Every input starts from an example's views, which are decoded in this window and resized to this square."""

    image_size: int
    ct_window: CtWindow | None
    per: Per = field(default=IMAGE, kw_only=True)
    most_views: ClassVar[int] = 256
    """Of a larger exam, so many are taken evenly. One patient must not be able to fill a hospital's memory."""

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]: ...

    @abstractmethod
    def embedder(self, machine: Machine, quick: bool) -> "Embedder | None":
        """What turns one resized image into this input and caches it, or None if nothing more is needed.

        `quick` allows fewer digits. It is not for images that are scored, since a score is of the model as it is used.
        """

    def joined(self, views: Sequence[NDArray[np.float32]]) -> NDArray[np.float32]:
        """One example's input, from those of its views. bench/exams.py found no better way than their mean."""
        return views[0] if len(views) == 1 else np.asarray(np.mean(views, axis=0, dtype=np.float64), np.float32)

    @abstractmethod
    def layer(self, machine: Machine) -> "nn.Module":
        """What the embedder does, for a batch, as the first layer of an exported model."""

    def for_export(self, views: Sequence[NDArray[np.float32]]) -> NDArray[np.float32]:
        """The pictures that an exported model takes of one example, and whose inputs it averages."""
        return np.stack(views)

    def own_reader(self) -> Any:
        """The subclass of `InputReader` that reads it, if it is not made of views."""
        return None

    def erase(self, held: Any, place: int) -> None:
        """Overwrite one example's input, which may lie in a file."""
        held[place] = 0

    def held(self, inputs: Any) -> Any:
        """What a reader has read, as a hospital holds it."""
        import torch

        return torch.from_numpy(inputs)

    def mean_features(self, inputs: NDArray[np.float32]) -> NDArray[np.float32]:
        """Of one input or of several: the vector whose mean a head projects out. It is at most √2 long."""
        return inputs

    def summary(self) -> "Summary":
        """What makes one vector of it, for a hospital's own head."""
        from dopafed_common.inputs.summaries import Summary

        return Summary(self.shape[-1])

    @property
    @abstractmethod
    def summary_words(self) -> str: ...


@dataclass(frozen=True)
class Pixels(Input):
    most_views = MAX_TILES

    @property
    def shape(self) -> tuple[int, ...]:
        return 3, self.image_size, self.image_size

    def embedder(self, machine: Machine, quick: bool) -> None:
        return None

    def joined(self, views: Sequence[NDArray[np.float32]]) -> NDArray[np.float32]:
        return mosaic(views)

    def for_export(self, views: Sequence[NDArray[np.float32]]) -> NDArray[np.float32]:
        return mosaic(views)[None]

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
