"""A ResNet (arXiv:1512.03385) under timm's names, also wide or with groups, a deep stem or pooling shortcuts."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from dopafed_common.inputs.backbones.from_timm.layers import Saved
from dopafed_common.inputs.backbones.states import States, maximum_and_mean

_STAGES = ("layer1", "layer2", "layer3", "layer4")


class _Block(nn.Module):
    """Two convolutions, or three in a bottleneck. The one before the last has the stride."""

    def __init__(self, saved: Saved, channels: int, stride: int) -> None:
        super().__init__()
        self._count = 3 if "conv3.weight" in saved else 2
        self.downsample = _shortcut(saved, channels, stride)
        for number in range(1, self._count + 1):
            layer = saved.convolution(f"conv{number}", channels, stride if number == self._count - 1 else 1)
            self.add_module(f"conv{number}", layer)
            self.add_module(f"bn{number}", saved.batch_norm(f"bn{number}"))
            channels = layer.out_channels
        self.channels = channels

    def forward(self, maps: Tensor) -> Tensor:
        inner = self.get_submodule("bn1")(self.get_submodule("conv1")(maps))
        for number in range(2, self._count + 1):
            inner = self.get_submodule(f"bn{number}")(self.get_submodule(f"conv{number}")(inner.relu()))
        return (inner + self.downsample(maps)).relu()


def _shortcut(saved: Saved, channels: int, stride: int) -> nn.Module:
    if "downsample.0.weight" in saved:
        return nn.Sequential(saved.convolution("downsample.0", channels, stride), saved.batch_norm("downsample.1"))
    if "downsample.1.weight" in saved:
        pool = nn.AvgPool2d(stride, ceil_mode=True, count_include_pad=False)
        return nn.Sequential(pool, saved.convolution("downsample.1", channels), saved.batch_norm("downsample.2"))
    return nn.Identity()


def _stem(saved: Saved) -> nn.Module:
    if "conv1.0.weight" not in saved:
        return saved.convolution("conv1", 3, 2)
    first = saved.convolution("conv1.0", 3, 2)
    second = saved.convolution("conv1.3", first.out_channels)
    third = saved.convolution("conv1.6", second.out_channels)
    return nn.Sequential(
        first, saved.batch_norm("conv1.1"), nn.ReLU(), second, saved.batch_norm("conv1.4"), nn.ReLU(), third
    )


class ResNet(nn.Module):
    plain_blocks = None

    def __init__(self, saved: Saved, config: dict[str, Any]) -> None:
        super().__init__()
        self.conv1, self.bn1 = _stem(saved), saved.batch_norm("bn1")
        channels = self.bn1.num_features
        for name in _STAGES:
            self.add_module(name, stage := nn.Sequential())
            for own in saved.members(name, "conv1.weight"):
                stage.append(block := _Block(own, channels, 1 if len(stage) or name == _STAGES[0] else 2))
                channels = block.channels

    def forward(self, scaled: Tensor, with_inner: bool) -> States:
        layers = [functional.max_pool2d(self.bn1(self.conv1(scaled)).relu(), 3, 2, 1)]
        for name in _STAGES:
            layers.append(self.get_submodule(name)(layers[-1]))
        return maximum_and_mean(layers[-1], layers)
