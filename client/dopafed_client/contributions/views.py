"""Random views of an image, whose gradients are averaged before clipping (De et al., arXiv:2204.13650)."""

from collections.abc import Iterator

import numpy as np
from torch import Tensor
from torch.nn.functional import pad

from dopafed_common.stages.design import Augmentation


def views(image: Tensor, augmentation: Augmentation, random: np.random.Generator) -> Iterator[Tensor]:
    """Each is shifted by up to an eighth of the side, with the edge reflected, and may be mirrored left to right."""
    side = image.shape[-1]
    padded = pad(image, (side // 8,) * 4, mode="reflect")
    for _ in range(augmentation.views):
        top, left = random.integers(padded.shape[-1] - side + 1, size=2)
        view = padded[:, top : top + side, left : left + side]
        yield view.flip(2) if augmentation.flips and random.random() < 0.5 else view
