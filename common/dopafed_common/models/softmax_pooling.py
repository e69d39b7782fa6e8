"""Soft-max pooling: the weights by which one slice, region or tile of a bag can decide.

A network scores each instance, for each of its outputs. The scores are divided by their standard deviation within the
bag, so the weights do not depend on how far training has come, and the softmax of a multiple of them weights the
instances. Of n scores that are only noise, the largest is about √(2 ln n) standard deviations above the mean. The
multiple grows in the same way, so one setting suits two eyes and ten thousand tiles. bench/bags.py chose it.
"""

import torch
from torch import Tensor

# Scores that differ by less than this are all alike, as they are before training.
_MIN_STD = 1e-6


def softmax_weights(scores: Tensor, sharpness: float) -> Tensor:
    """Return weights that add up to 1 along the last axis, which is that of a bag's instances."""
    centred = scores - scores.mean(dim=-1, keepdim=True)
    std = centred.square().mean(dim=-1, keepdim=True).sqrt() + _MIN_STD
    count = torch.ones_like(scores).sum(dim=-1, keepdim=True)  # An export does not know the size of its bags.
    return (centred * (sharpness * (2 * count.log()).sqrt() / std)).softmax(dim=-1)
