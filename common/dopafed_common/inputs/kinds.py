"""The inputs that a network can take of a pooled example. A model's description says which is its own.

A class's name is part of a marker in the feature cache. These classes import torch only when they are put to work.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from dopafed_common.data.example_types import Bounds
from dopafed_common.data.instances import Files
from dopafed_common.inputs.backbones.files import BackboneFiles, pinned_backbone
from dopafed_common.inputs.backbones.pin import BackbonePin, Layers
from dopafed_common.inputs.fixed_features import histograms, unit
from dopafed_common.inputs.machine import Machine
from dopafed_common.inputs.pooling import MosaicPooling, Pooling
from dopafed_common.inputs.reader import Encoder, Floats, Input, Results

if TYPE_CHECKING:
    from torch import nn

    from dopafed_common.inputs.embedder import Embedder
    from dopafed_common.inputs.summaries import Summary

ImageSize = Annotated[int, Field(ge=8, le=1024)]


@dataclass(frozen=True)
class Pixels(Input):
    """The pixels themselves, for a network that is trained on them."""

    pooling: Pooling = field(default=MosaicPooling(), kw_only=True)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.image_shape

    def appearance(self, example: Floats) -> NDArray[Any]:
        return histograms(self.without_covariates(example))

    def summary(self) -> "Summary":
        from dopafed_common.inputs.summaries import PixelSummary

        return PixelSummary(self.image_size)

    @property
    def summary_words(self) -> str:
        return "random filters of the pixels"


@dataclass(frozen=True)
class NoImages(Input):
    """The input of a model that has only columns. It opens no file."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (0,)

    def read_each(self, examples: Iterable[Files], encoder: Encoder) -> Results:
        return (np.zeros(self.shape, np.float32) for _ in examples)

    @property
    def summary_words(self) -> str:
        return ""


@dataclass(frozen=True)
class BackboneInput(Input):
    """An input for which instances go through a frozen backbone."""

    backbone: BackbonePin

    def backbone_files(self, machine: Machine) -> BackboneFiles:
        """Return the backbone's files, once they have been checked against its pin."""
        return pinned_backbone(self.backbone, machine.backbones)

    def max_embeddings(self, bounds: Bounds) -> int:
        return self.max_instances(bounds)


@dataclass(frozen=True)
class Features(BackboneInput):
    """One vector from a frozen backbone."""

    layers: Layers
    width: int

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.width,)

    def embedder(self, machine: Machine, quick: bool) -> "Embedder":
        from dopafed_common.inputs.embedder import Embedder

        return Embedder(self.backbone_files(machine), self.image_size, machine, self.layers, quick).checked(self.width)

    def layer(self, machine: Machine) -> "nn.Module":
        from dopafed_common.inputs.backbones.embedding import Embedding

        return Embedding(self.backbone_files(machine), layers=self.layers)

    @property
    def summary_words(self) -> str:
        return f"the features of {self.backbone.name}"


@dataclass(frozen=True)
class Tokens(BackboneInput):
    """A vector from a frozen backbone for each cell of a square grid."""

    grid: int
    width: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.grid**2, self.width

    def embedder(self, machine: Machine, quick: bool) -> "Embedder":
        from dopafed_common.inputs.embedder import TokenEmbedder

        files = self.backbone_files(machine)
        return TokenEmbedder(files, self.image_size, machine, self.grid, quick).checked(self.width)

    def layer(self, machine: Machine) -> "nn.Module":
        from dopafed_common.inputs.backbones.embedding import Embedding

        return Embedding(self.backbone_files(machine), self.grid)

    def appearance(self, example: Floats) -> NDArray[Any]:
        return example.mean(axis=0)

    def summary(self) -> "Summary":
        from dopafed_common.inputs.summaries import TokenSummary

        return TokenSummary(self.width)

    @property
    def summary_words(self) -> str:
        return f"the pooled tokens of {self.backbone.name}"


def descriptor(kind: Input, example: Any) -> NDArray[np.float64]:
    """Return the unit vector by which one example's input is compared with those that a model learned from."""
    return unit(np.asarray(kind.appearance(example), np.float64))
