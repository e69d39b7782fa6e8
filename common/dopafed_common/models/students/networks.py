"""The students' networks. The paper's two also serve as teachers.

`PaperCnn` and `PaperGat` follow Li, Song and Li, Netinfo Security 25(4), 2025. The graphs and the other two are ours.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch_geometric.nn import GATConv

from dopafed_common.models.spec import PatchGatSpec, StudentSpec
from dopafed_common.models.students.grid import GridGATConv, attend, attend_plainly, attend_quickly
from dopafed_common.models.students.last_layer import refit

BATCH = 32
_LITE_SIDE = 8


class StudentNetwork(nn.Module):
    def standardise(self, inputs: Tensor) -> None:
        """Fit a fixed first layer to the training inputs, if there is one."""

    def settle(self, inputs: Tensor, targets: Tensor) -> None:
        """Finish a trained network, if it answers otherwise in use than in training."""


class PaperCnn(StudentNetwork):
    def __init__(self, image_size: int, classes: int) -> None:
        super().__init__()
        self.convolution = nn.Conv2d(3, 32, 3, padding=1)
        self.linear = nn.Linear(32 * (image_size // 2) ** 2, classes)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.linear(functional.max_pool2d(self.convolution(_centred(pixels)).relu(), 2).flatten(1))


class Gat(StudentNetwork):
    """Attention layers on a grid of nodes, then the mean and the maximum over the image, and a linear layer."""

    def __init__(self, side: int, layers: list[GATConv], linear: nn.Linear) -> None:
        super().__init__()
        self.side = side
        self.layers = nn.ModuleList(layers)
        self.linear = linear

    def forward(self, inputs: Tensor, plainly: bool = False) -> Tensor:
        return self.linear(self.features(inputs, plainly))

    def features(self, inputs: Tensor, plainly: bool = False) -> Tensor:
        nodes = self._nodes(inputs)
        for layer in self.layers:
            output = attend_plainly(layer, nodes, self.side) if plainly else self._attend(layer, nodes)
            nodes = self._activated(layer, nodes, output)
        return self._pooled(nodes)

    @torch.inference_mode()
    def attention(self, inputs: Tensor) -> Tensor:
        """For each image, a grid that sums to 1: the pooling's weights, followed back along every layer's attention."""
        nodes, steps = self._nodes(inputs), []
        for layer in self.layers:
            output, edges, attention = attend(layer, nodes, self.side)
            nodes = self._activated(layer, nodes, output)
            steps.append((edges, attention))
        shares = self._shares(nodes).flatten()
        for (sources, targets), attention in reversed(steps):
            shares = self._carried(shares, torch.zeros_like(shares).index_add(0, sources, shares[targets] * attention))
        return shares.reshape(self.side, self.side, -1).permute(2, 0, 1)

    def _nodes(self, inputs: Tensor) -> Tensor:
        raise NotImplementedError

    def _attend(self, layer: GATConv, nodes: Tensor) -> Tensor:
        return attend_quickly(layer, nodes, self.side)

    def _activated(self, layer: GATConv, before: Tensor, after: Tensor) -> Tensor:
        """A node keeps its own features beside what it gathers, or a small finding would be averaged away."""
        return before + functional.elu(after)

    def _carried(self, kept: Tensor, passed: Tensor) -> Tensor:
        return (kept + passed) / 2

    def _pooled(self, nodes: Tensor) -> Tensor:
        return torch.cat([nodes.mean(dim=0), nodes.max(dim=0).values], dim=1)

    def _shares(self, nodes: Tensor) -> Tensor:
        """Each node's weight in `_pooled`."""
        largest = (nodes == nodes.amax(dim=0)).float()
        return (1 / len(nodes) + (largest / largest.sum(dim=0)).mean(dim=2)) / 2


class PaperGat(Gat):
    """Each pixel is a node. It has dropout, no shortcuts, and only the mean."""

    def __init__(self, image_size: int, classes: int, generator: torch.Generator) -> None:
        super().__init__(
            image_size, [GridGATConv(3, 32, 3), GridGATConv(96, 32), GridGATConv(32, 32)], nn.Linear(32, classes)
        )
        self._generator = generator

    def settle(self, inputs: Tensor, targets: Tensor) -> None:
        """Without dropout's noise before each ELU, the mean over the pixels shifts by more than classes differ."""
        with torch.no_grad():
            features = torch.cat([self.features(part) for part in inputs.split(BATCH)])
        refit(self.linear, features, targets)

    def _nodes(self, inputs: Tensor) -> Tensor:
        return _centred(inputs).flatten(2).permute(2, 0, 1).contiguous()

    def _activated(self, layer: GATConv, before: Tensor, after: Tensor) -> Tensor:
        nodes = functional.elu(after)
        return nodes if layer is self.layers[-1] else self._half_dropped(nodes)

    def _carried(self, kept: Tensor, passed: Tensor) -> Tensor:
        return passed

    def _pooled(self, nodes: Tensor) -> Tensor:
        return self._half_dropped(nodes.mean(dim=0))

    def _shares(self, nodes: Tensor) -> Tensor:
        return nodes.new_full(nodes.shape[:2], 1 / len(nodes))

    def _half_dropped(self, values: Tensor) -> Tensor:
        """Dropout of 0.5. torch's own draws a number for each value, which took a third of this network's time."""
        if not self.training:
            return values
        words = torch.empty(values.numel() // 8, dtype=torch.int64).random_(-(2**63), None, generator=self._generator)
        return values * (words.view(torch.uint8) & 2).reshape(values.shape).float()


class GatLite(Gat):
    """Each cell of a coarse grid is a node, with its pixels as features."""

    def __init__(self, image_size: int, classes: int, width: int = 32) -> None:
        super().__init__(
            _LITE_SIDE, [GridGATConv(width, width // 2, 2), GridGATConv(width, width)], nn.Linear(2 * width, classes)
        )
        self._cell = image_size // _LITE_SIDE
        self.entry = nn.Linear(3 * self._cell**2, width)

    def _nodes(self, inputs: Tensor) -> Tensor:
        cells = _centred(inputs).reshape(-1, 3, self.side, self._cell, self.side, self._cell).permute(2, 4, 0, 1, 3, 5)
        return self.entry(cells.flatten(3).flatten(0, 1)).relu()


class PatchGat(Gat):
    """Each cell of a grid of backbone tokens is a node.

    The class token is left out. It adds no accuracy, and with it the student has no reason to attend to a finding.
    """

    centre: Tensor
    scale: Tensor

    def __init__(self, spec: PatchGatSpec, classes: int, width: int = 64) -> None:
        super().__init__(spec.grid, [GridGATConv(width, width // 4, 4)], nn.Linear(2 * width, classes))
        self.register_buffer("centre", torch.zeros(spec.grid**2, spec.features))
        self.register_buffer("scale", torch.ones(()))
        self.entry = nn.Linear(spec.features, width)

    def standardise(self, inputs: Tensor) -> None:
        self.centre.copy_(inputs.mean(dim=0))
        self.scale.copy_(inputs.var(dim=0, correction=0).mean().clamp(min=1e-12).rsqrt())

    def _nodes(self, inputs: Tensor) -> Tensor:
        return self.entry(((inputs - self.centre) * self.scale).transpose(0, 1))

    def _attend(self, layer: GATConv, nodes: Tensor) -> Tensor:
        return attend(layer, nodes, self.side)[0]


def build_student(spec: StudentSpec, classes: int, seed: int = 0) -> PaperCnn | Gat:
    """All its randomness comes from `seed`, so no network's training can move another's."""
    generator = torch.Generator().manual_seed(seed)
    network: PaperCnn | Gat
    if isinstance(spec, PatchGatSpec):
        network = PatchGat(spec, classes)
    elif spec.network == "gat":
        network = PaperGat(spec.image_size, classes, generator)
    else:
        network = (GatLite if spec.network == "gat-lite" else PaperCnn)(spec.image_size, classes)
    for parameter in network.parameters():
        if parameter.dim() == 1:
            nn.init.zeros_(parameter)
        else:
            nn.init.xavier_uniform_(parameter, generator=generator)
    if isinstance(network, PatchGat):
        # A small pool leaves most directions of the tokens untrained, and their first weights would stay as noise.
        network.entry.weight.data *= 0.01
    return network


def _centred(pixels: Tensor) -> Tensor:
    return 4 * pixels - 2
