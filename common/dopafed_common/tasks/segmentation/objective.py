"""The loss of segmentation."""

from typing import TYPE_CHECKING

import numpy as np

from dopafed_common.data.categories import UNKNOWN
from dopafed_common.tasks.scores import Floats
from dopafed_common.tasks.task import Objective, Targets

if TYPE_CHECKING:
    from torch import Tensor

_MIN_WEIGHT, _MIN_AREA, _DISCOUNT = 0.05, 1e-4, 0.9


class SegmentationObjective(Objective):
    """A cross-entropy for each pixel and structure, weighted so that it leads to the best Dice."""

    clip = 0.005

    def output_targets(self, target: Targets, outputs: int) -> Floats:
        """Return 1 for each structure that the example delineates, and NaN for the others."""
        return np.where(np.broadcast_to(target == UNKNOWN, outputs), np.nan, 1.0)

    def loss(self, logits: "Tensor", targets: "Tensor", inputs: "Tensor", class_weights: "Tensor | None") -> "Tensor":
        """Return each example's loss, for logits that are examples × points × structures.

        The `inputs` of a point end with its truth for each structure, and with the share of the image that it stands
        for. At a Dice of D, a missed pixel costs 1 − D/2 and a false one D/2. Those are the weights, so they suit a
        structure of any size. As in the gradient of Dice itself, a pixel counts less the further it is from being
        right. An example without the structure counts less as its false pixels go.
        """
        truth, area = inputs[..., -1 - logits.shape[-1] : -1], inputs[..., -1:]
        predicted = logits.detach().sigmoid()
        true_area = (area * truth).sum(dim=1, keepdim=True)
        in_all = (area * predicted).sum(dim=1, keepdim=True) + true_area.where(true_area > 0, _MIN_AREA)
        half_dice = ((area * predicted * truth).sum(dim=1, keepdim=True) / in_all).clamp(min=_MIN_WEIGHT)
        if_absent = logits.logaddexp(logits.new_zeros(()))
        terms = half_dice * (1 - truth) * if_absent + (1 - half_dice) * truth * (if_absent - logits)
        terms = terms * (1 - _DISCOUNT * (predicted - truth).abs())
        return ((area * terms / in_all).sum(dim=1) * targets.nan_to_num()).sum(dim=-1)
