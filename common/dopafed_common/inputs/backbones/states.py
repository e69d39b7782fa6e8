"""What every kind of backbone gives for some images, before it is made into features or tokens."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    from torch import Tensor

MAX_NUMBERS = 2 * 10**9
"""In a network of any kind."""


@dataclass(frozen=True)
class Layout:
    """Where a layer has its patches. A layer is images × tokens × width, or a map: images × width × rows × columns."""

    before: int = 0
    """How many class tokens and registers come first."""
    after: int = 0

    def patches(self, layer: "Tensor") -> "Tensor":
        """Images × patches × width."""
        if layer.dim() == 4:
            return layer.flatten(2).transpose(1, 2)
        return layer[:, self.before : layer.shape[1] - self.after]

    def as_map(self, layer: "Tensor") -> "Tensor":
        return layer if layer.dim() == 4 else square(self.patches(layer))

    def mean(self, layer: "Tensor") -> "Tensor":
        return layer.mean(dim=(2, 3)) if layer.dim() == 4 else self.patches(layer).mean(dim=1)

    def maximum(self, layer: "Tensor") -> "Tensor":
        return layer.amax(dim=(2, 3)) if layer.dim() == 4 else self.patches(layer).amax(dim=1)


def square(patches: "Tensor") -> "Tensor":
    side = math.isqrt(patches.shape[1])
    return patches.transpose(1, 2).unflatten(2, (side, side))


class States(NamedTuple):
    pooled: Sequence["Tensor"]
    """The parts of the features, each images × width: as a rule, a summary of the image and then its mean patch."""
    last: "Tensor | None"
    """The last layer, unless the network gives only a vector."""
    layout: Layout
    inner: Sequence["Tensor"] | None = None
    """The input of the first block or stage and the output of each, if they were asked for and can be had."""


def maximum_and_mean(last: "Tensor", inner: Sequence["Tensor"] | None = None) -> States:
    """For a layer that has nothing but patches."""
    layout = Layout()
    return States((layout.maximum(last), layout.mean(last)), last, layout, inner)


class PlainBlocks(NamedTuple):
    """Transformer blocks that take any number of tokens, since the positions were added before the first of them."""

    blocks: Any
    layout: Layout


class Network(Protocol):
    model: Any
    """The torch module. A study that tunes it lists weights by their names in this."""

    def states(self, scaled: "Tensor", with_inner: bool) -> States: ...

    def plain_blocks(self) -> PlainBlocks | None: ...
