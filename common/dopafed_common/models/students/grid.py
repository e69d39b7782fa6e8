"""Graph attention on a square grid, where each node attends to itself and its four neighbours.

Nodes are laid out as nodes × images × features, so that a step to a neighbour is a shift along the first axis.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch_geometric.nn import GATConv


class GridGATConv(GATConv):
    """The layer of torch-geometric, for edges that already join each node to itself."""

    def __init__(self, inputs: int, outputs: int, heads: int = 1) -> None:
        super().__init__(inputs, outputs, heads, add_self_loops=False)  # The grid's edges include them.

    def _set_jittable_templates(self, raise_on_error: bool = False) -> None:
        """Only TorchScript needs them, and torch-geometric would leave two temporary files behind in every process."""


def _steps(side: int) -> tuple[int, ...]:
    return 0, -1, 1, -side, side


@functools.cache
@torch.inference_mode(False)
def _neighbours(side: int) -> tuple[Tensor, Tensor]:
    """Return for each step and node the node that it reaches, and whether that is inside the grid."""
    nodes = torch.arange(side * side)
    rows, columns = nodes // side, nodes % side
    inside = torch.stack([rows >= 0, columns > 0, columns < side - 1, rows > 0, rows < side - 1])
    return torch.where(inside, nodes + torch.tensor(_steps(side))[:, None], nodes), inside


def attend(layer: GATConv, nodes: Tensor, side: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the layer's output; its edges, as sources and targets among the flattened nodes; and their attention."""
    count, images, _ = nodes.shape
    reached, inside = _neighbours(side)
    pairs = torch.stack([reached[inside], torch.arange(count).expand_as(reached)[inside]])
    edges = (pairs[..., None] * images + torch.arange(images)).flatten(1)
    output, (edges, attention) = layer(nodes.flatten(0, 1), edges, return_attention_weights=True)
    return output.unflatten(0, (count, images)), edges, attention.mean(dim=1)


def attend_quickly(layer: GATConv, nodes: Tensor, side: int) -> Tensor:
    """Return the output of `attend` by shifts. GATConv would copy a node's features for each of its edges."""
    return _WeightedNeighbours.apply(*_values_and_attention(layer, nodes, side), side).flatten(2) + layer.bias


def attend_plainly(layer: GATConv, nodes: Tensor, side: int) -> Tensor:
    """Return the output of `attend`, in operations that ONNX has."""
    values, attention = _values_and_attention(layer, nodes, side)
    gathered = (attention[step] * values.index_select(0, places) for step, places in enumerate(_neighbours(side)[0]))
    return functools.reduce(torch.add, gathered).flatten(2) + layer.bias


def _values_and_attention(layer: GATConv, nodes: Tensor, side: int) -> tuple[Tensor, Tensor]:
    reached, inside = _neighbours(side)
    weights = layer.lin.weight.unflatten(0, (layer.heads, -1))
    source, target = (nodes @ (weights * end[0, ..., None]).sum(dim=1).T for end in (layer.att_src, layer.att_dst))
    scores = source.index_select(0, reached.flatten()).unflatten(0, reached.shape) + target
    scores = functional.leaky_relu(scores, layer.negative_slope).masked_fill(~inside[..., None, None], -torch.inf)
    return layer.lin(nodes).unflatten(2, (layer.heads, -1)), scores.softmax(dim=0)[..., None]


class _WeightedNeighbours(torch.autograd.Function):
    """A step that leaves the grid sideways lands in the next row, where its attention is zero."""

    @staticmethod
    def forward(context: Any, values: Tensor, attention: Tensor, side: int) -> Tensor:
        context.save_for_backward(values, attention)
        context.side = side
        output = attention[0] * values
        for step, here, there in _shifts(side):
            output[here].addcmul_(attention[step, here], values[there])
        return output

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None]:
        (gradient,), (values, attention) = gradients, context.saved_tensors
        for_values, for_attention = attention[0] * gradient, torch.zeros_like(attention)
        for_attention[0] = (gradient * values).sum(dim=-1, keepdim=True)
        for step, here, there in _shifts(context.side):
            for_values[there].addcmul_(attention[step, here], gradient[here])
            for_attention[step, here] = (gradient[here] * values[there]).sum(dim=-1, keepdim=True)
        return for_values, for_attention, None


def _shifts(side: int) -> list[tuple[int, slice, slice]]:
    count = side * side
    return [
        (place, slice(max(-step, 0), count - max(step, 0)), slice(max(step, 0), count - max(-step, 0)))
        for place, step in enumerate(_steps(side))
        if place
    ]
