"""Batches in which a row's result does not depend on the other rows, not even in its last bit.

Numerical kernels choose their order of addition by the shape of a batch, and some by a row's place in it. One more
patient would then shift every other patient's result a little, and chosen weights could magnify that. So every batch
has one shape, and that shape is tried first on random input.
"""

import logging
from collections.abc import Callable

import torch
from torch import Tensor, nn

log = logging.getLogger(__name__)


def padded(rows: Tensor, size: int) -> Tensor:
    """A new tensor of `size` rows: these, then zeros."""
    batch = rows.new_zeros((size, *rows.shape[1:]))
    batch[: len(rows)] = rows
    return batch


def even_batch_size(function: Callable[[Tensor], Tensor], row_shape: tuple[int, ...], wanted: int, trials: int) -> int:
    """`wanted` if `function` gives exactly one result at every place in such a batch, and otherwise 1.

    Later rounding can hide a difference, so a shallow function needs many trials.
    """
    generator = torch.Generator().manual_seed(0)
    for _ in range(trials if wanted > 1 else 0):
        results = function(torch.rand(row_shape, generator=generator).expand(wanted, *row_shape).contiguous())
        if not (results == results[0]).all():
            log.warning("This machine rounds differently across a batch, so images go one at a time, which is slower.")
            return 1
    return wanted


class RowwiseLinear(nn.Linear):
    """A linear layer that adds up each row on its own. A matrix product's order depends on the row's memory address."""

    def forward(self, input: Tensor) -> Tensor:
        products = (input[:, None] * self.weight).sum(dim=2)
        return products if self.bias is None else products + self.bias
