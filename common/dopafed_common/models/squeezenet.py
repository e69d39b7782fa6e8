"""SqueezeNet 1.1 (Iandola et al., arXiv:1602.07360), with the layer names of torchvision's checkpoint."""

import torch
from torch import Tensor, nn

_IMAGENET_MEAN, _IMAGENET_DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# Each group follows a pooling. A fire module squeezes to this many channels, and expands to eight times as many.
_GROUPS = ((16, 16), (32, 32), (48, 48, 64, 64))
CHANNELS = 8 * _GROUPS[-1][-1]


class _Fire(nn.Module):
    def __init__(self, channels: int, squeezed: int) -> None:
        super().__init__()
        self.squeeze = nn.Conv2d(channels, squeezed, 1)
        self.expand1x1 = nn.Conv2d(squeezed, 4 * squeezed, 1)
        self.expand3x3 = nn.Conv2d(squeezed, 4 * squeezed, 3, padding=1)

    def forward(self, maps: Tensor) -> Tensor:
        narrow = self.squeeze(maps).relu()
        return torch.cat([self.expand1x1(narrow), self.expand3x3(narrow)], dim=1).relu()


class SqueezeFeatures(nn.Sequential):
    """From images in [0, 1] to the mean of the last feature map."""

    def __init__(self) -> None:
        channels = 64
        super().__init__(nn.Conv2d(3, channels, 3, stride=2), nn.ReLU())
        for group in _GROUPS:
            self.append(nn.MaxPool2d(3, 2, ceil_mode=True))
            for squeezed in group:
                self.append(_Fire(channels, squeezed))
                channels = 8 * squeezed
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d) and layer.bias is not None:
                nn.init.kaiming_uniform_(layer.weight)
                nn.init.zeros_(layer.bias)

    def forward(self, input: Tensor) -> Tensor:
        mean, deviation = (input.new_tensor(values)[:, None, None] for values in (_IMAGENET_MEAN, _IMAGENET_DEVIATION))
        # Pooling is several times faster with the channels last in memory.
        scaled = ((input - mean) / deviation).contiguous(memory_format=torch.channels_last)
        return super().forward(scaled).mean(dim=(2, 3))
