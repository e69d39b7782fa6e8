"""Joining the instances of one example into one input.

A pooling sees the instances of one example and nothing else, in the order in which they were cut. So an input is a
function of its own example to the last bit. A bag of one instance is pooled like any other. `NoPooling` leaves the
joining to a network, whose own scores then weight the instances.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from dopafed_common.data.instances import MAX_TILES, mosaic

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Pooling(ABC):
    """A way to join what an input has made of each instance."""

    max_instances = 256
    """Of a larger bag, so many instances are taken evenly. One patient must not be able to fill a hospital's memory."""
    words = ""
    """What a review and a report say of it, where an example has several instances."""

    @abstractmethod
    def pool(self, instances: Sequence[NDArray[np.float32]]) -> NDArray[np.float32]:
        """Return one example's input, from the arrays of its instances, which all have one shape."""

    def pooled_shape(self, instance_shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the shape of what `pool` returns for the most instances."""
        return instance_shape

    def before_export(self, pixels: Sequence[NDArray[np.float32]]) -> NDArray[np.float32]:
        """Return what an exported model takes of one example's instances: images × channels × size × size."""
        return np.stack(pixels)

    def in_export(self, inputs: "Tensor") -> "Tensor":
        """Pool inside an exported model: from a row for each image of `before_export` to a batch of one row."""
        return inputs.mean(dim=0, keepdim=True)


class MeanPooling(Pooling):
    """The mean of the instances' features or tokens."""

    words = (
        f"the mean of up to {Pooling.max_instances} instances of each example. A finding that shows in one of a "
        "hundred keeps a hundredth of its strength, so a small lesion is likely to be missed"
    )

    def pool(self, instances: Sequence[NDArray[np.float32]]) -> NDArray[np.float32]:
        if len(instances) == 1:
            return instances[0]
        return np.asarray(np.mean(instances, axis=0, dtype=np.float64), np.float32)


class MosaicPooling(Pooling):
    """One image with the instances side by side, for a network that takes pixels."""

    max_instances = MAX_TILES
    words = (
        f"one mosaic of up to {MAX_TILES} shrunken instances of each example. The others are not looked at, so a small "
        "lesion is likely to be missed"
    )

    def pool(self, instances: Sequence[NDArray[np.float32]]) -> NDArray[np.float32]:
        return mosaic(instances)

    def before_export(self, pixels: Sequence[NDArray[np.float32]]) -> NDArray[np.float32]:
        return mosaic(pixels)[None]


@dataclass(frozen=True)
class NoPooling(Pooling):
    """The whole bag, for a network that pools it by its own scores."""

    max_instances: int

    @property
    def words(self) -> str:  # type: ignore[override]
        return (
            "soft-max, so that one instance of an example can decide. Of an example with more than "
            f"{self.max_instances:,} instances, so many are taken evenly, and a finding in the others is missed"
        )

    def pool(self, instances: Sequence[NDArray[np.float32]]) -> NDArray[np.float32]:
        return np.stack(instances)

    def pooled_shape(self, instance_shape: tuple[int, ...]) -> tuple[int, ...]:
        return self.max_instances, *instance_shape

    def in_export(self, inputs: "Tensor") -> "Tensor":
        return inputs[None]
