"""The graph attention student for bags, whose nodes are an example's instances: its images, regions or tiles.

Each node attends to itself and to some instances that are spread evenly over its bag, so it is judged beside what the
rest of its example looks like, and the work grows only with the size of the bag. In a small exam that is the complete
graph. Soft-max pooling then joins the nodes, by each class's own scores. Every operation is one that ONNX has.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from dopafed_common.models.softmax_pooling import SHARPNESS, softmax_weights
from dopafed_common.models.spec import BagGatSpec

_NEIGHBOURS = 16


class BagGat(nn.Module):
    """One attention layer (Veličković et al., arXiv:1710.10903) on bags × instances × features."""

    centre: Tensor
    scale: Tensor

    def __init__(self, spec: BagGatSpec, classes: int, width: int = 64) -> None:
        super().__init__()
        self._input = spec.input
        self.register_buffer("centre", torch.zeros(spec.features))
        self.register_buffer("scale", torch.ones(()))
        self.entry = nn.Linear(spec.features, width)
        self.values = nn.Linear(width, width)
        self.ends = nn.Linear(width, 2, bias=False)
        self.linear = nn.Linear(width, classes)

    def standardise(self, inputs: Any) -> None:
        """Fit the fixed first layer to the training bags."""
        instances = torch.from_numpy(self._input.mean_features(inputs.numpy()))
        self.centre.copy_(instances.mean(dim=0))
        self.scale.copy_(instances.var(dim=0, correction=0).mean().clamp(min=1e-12).rsqrt())

    def settle(self, inputs: Any, targets: Tensor) -> None:
        """Do nothing, since this network answers in use as it does in training."""

    def forward(self, bags: Tensor) -> Tensor:
        scores = self._scores(bags)
        return (softmax_weights(scores.detach(), SHARPNESS) * scores).sum(dim=2)

    @torch.no_grad()
    def pooling_weights(self, bags: Tensor) -> Tensor:
        """Return each node's share in each class's logit, as bags × classes × instances."""
        return softmax_weights(self._scores(bags), SHARPNESS)

    def _scores(self, bags: Tensor) -> Tensor:
        nodes = self.entry((bags.float() - self.centre) * self.scale)
        values = self.values(nodes)
        as_source, as_target = self.ends(values).split(1, dim=2)
        neighbours = (2 * torch.arange(_NEIGHBOURS) + 1) * bags.shape[1] // (2 * _NEIGHBOURS)
        from_neighbours = as_target + as_source.index_select(1, neighbours).transpose(1, 2)
        edges = torch.cat([as_target + as_source, from_neighbours], dim=2)
        attention = functional.leaky_relu(edges, 0.2).softmax(dim=2)
        gathered = attention[..., :1] * values + attention[..., 1:] @ values.index_select(1, neighbours)
        # A node keeps its own features beside what it gathers, or a small finding would be averaged away.
        return self.linear(nodes + functional.elu(gathered)).transpose(1, 2)
