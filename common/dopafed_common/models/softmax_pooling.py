"""Soft-max pooling: the weights by which one slice, region or tile of a bag can decide.

A network scores each instance, for each of its outputs. The scores are divided by their standard deviation within the
bag, so the weights do not depend on how far training has come, and the softmax of a multiple of them weights the
instances. Of n scores that are only noise, the largest is about √(2 ln n) standard deviations above the mean. The
multiple grows in the same way, so one setting suits two eyes and ten thousand tiles. bench/bags.py tries others.
"""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

SHARPNESS = 1.0
"""The default of that setting."""
WARM_UP = 0.4
"""The share of the rounds over which the pooling sharpens. bench/regions.py chose it."""
# Scores that differ by less than this are all alike, as they are before training.
_MIN_STD = 1e-6


def sharpening(progress: float, warm_up: float = WARM_UP) -> float:
    """Return the share of the sharpness that applies when a share of the training is done.

    Training starts from the mean. A head that pooled by its first, random scores could settle on the wrong instances,
    and would then never see the right ones.
    """
    return 1.0 if progress >= warm_up else (progress / warm_up) ** 2


def softmax_weights(scores: Tensor, sharpness: float | Tensor) -> Tensor:
    """Return weights that add up to 1 along the last axis, which is that of a bag's instances."""
    centred = scores - scores.mean(dim=-1, keepdim=True)
    std = centred.square().mean(dim=-1, keepdim=True).sqrt() + _MIN_STD
    count = torch.ones_like(scores).sum(dim=-1, keepdim=True)  # An export does not know the size of its bags.
    return (centred * (sharpness * (2 * count.log()).sqrt() / std)).softmax(dim=-1)


class PublicBags:
    """The public bags, for linear heads that were fitted to the means of bags: a teacher's, or that of all the votes.

    A finding in few instances moves a bag's mean only a little, but in its own direction. So such a head tells those
    instances from the others much better than it tells the bags apart, and gains by pooling with its own scores.
    """

    def __init__(self, bags: Iterable[Tensor]) -> None:
        """Each bag is instances × the heads' inputs. Bags of one size are kept together, to be scored at once."""
        by_size: dict[int, dict[int, Tensor]] = defaultdict(dict)
        for place, bag in enumerate(bags):
            by_size[len(bag)][place] = bag.float()
        self._groups = [torch.stack(list(group.values())) for group in by_size.values()]
        self._order = torch.tensor([place for group in by_size.values() for place in group]).argsort()

    def logits(self, weights: Tensor) -> Tensor:
        """Return bags × classes for a head of inputs × classes, with the mean and the spread that their means give."""
        scores = [(group @ weights.float()).transpose(1, 2) for group in self._groups]
        plain = torch.cat([own.mean(dim=2) for own in scores])
        pooled = torch.cat([(softmax_weights(own, SHARPNESS) * own).sum(dim=2) for own in scores])
        scale = plain.std(dim=0, correction=0) / (pooled.std(dim=0, correction=0) + _MIN_STD)
        return (plain.mean(dim=0) + scale * (pooled - pooled.mean(dim=0)))[self._order].double()
