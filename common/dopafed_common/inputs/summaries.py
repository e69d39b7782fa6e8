"""Layers that make one vector of an input without any training, for a head that a hospital fits by itself."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from dopafed_common.inputs.covariates import Slots

_SIDE, _FILTERS, _PATCH = 32, 64, 5


class Summary(nn.Module):
    """A vector is its own summary."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs


def joined(of_images: Tensor, shares: Tensor, slots: Slots) -> Tensor:
    """Return a summary of images, and then each slot of the input columns, and whether each column is missing."""
    tensors = Slots(*(torch.as_tensor(part, device=shares.device) for part in slots))
    return torch.cat([of_images, tensors.centred(shares, 0), (shares < 0).float()], dim=1)


class TokenSummary(Summary):
    """The mean and the maximum over a grid's cells or a bag's instances. The maximum keeps a finding in one."""

    def __init__(self, token_width: int) -> None:
        super().__init__(2 * token_width)

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.cat([inputs.mean(dim=1), inputs.amax(dim=1)], dim=1)


class PixelSummary(Summary):
    """The answers of random filters on a small copy: each one's extremes, and its strength in each quarter."""

    filters: Tensor

    def __init__(self, image_size: int) -> None:
        super().__init__(6 * _FILTERS)
        self._shrinking = max(image_size // _SIDE, 1)
        filters = torch.randn(_FILTERS, 3, _PATCH, _PATCH, generator=torch.Generator().manual_seed(0))
        self.register_buffer("filters", filters / filters[0].numel() ** 0.5)

    def forward(self, inputs: Tensor) -> Tensor:
        maps = functional.conv2d(functional.avg_pool2d(2 * inputs - 1, self._shrinking), self.filters)
        quarters = functional.avg_pool2d(maps.relu(), maps.shape[-1] // 2).flatten(1)
        return torch.cat([maps.amax(dim=(2, 3)), maps.amin(dim=(2, 3)), quarters], dim=1)
