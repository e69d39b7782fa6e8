"""Layers in the shapes that a file of weights gives them."""

from collections.abc import Iterator

from torch import Tensor, nn

_MAX_IN_A_LIST = 64


class Saved:
    """The tensors whose names begin with a prefix."""

    def __init__(self, weights: dict[str, Tensor], prefix: str = "") -> None:
        self._weights, self._prefix = weights, prefix

    def __contains__(self, name: str) -> bool:
        return self._prefix + name in self._weights

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self:
            raise ValueError(f"its weights lack {self._prefix}{name}")
        return tuple(self._weights[self._prefix + name].shape)

    def members(self, name: str, sign: str) -> Iterator["Saved"]:
        """Those of the list `name`, each of which has the tensor `sign`."""
        self.shape(f"{name}.0.{sign}")
        for number in range(_MAX_IN_A_LIST):
            if f"{name}.{number}.{sign}" in self:
                yield Saved(self._weights, f"{self._prefix}{name}.{number}.")

    def linear(self, name: str) -> nn.Linear:
        outputs, inputs = self.shape(f"{name}.weight")
        return nn.Linear(inputs, outputs, bias=f"{name}.bias" in self)

    def convolution(self, name: str, channels: int, stride: int = 1) -> nn.Conv2d:
        """It takes `channels`, in as many groups as its weights imply, and pads them to keep their size."""
        outputs, in_a_group, side, _ = self.shape(f"{name}.weight")
        return nn.Conv2d(channels, outputs, side, stride, side // 2, groups=channels // in_a_group, bias=False)

    def batch_norm(self, name: str) -> nn.BatchNorm2d:
        return nn.BatchNorm2d(self.shape(f"{name}.weight")[0])
