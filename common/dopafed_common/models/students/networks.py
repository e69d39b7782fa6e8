"""The students' networks, and their training.

`PaperCnn` and `PaperGat` follow Li, Song and Li, Netinfo Security 25(4), 2025. The graphs and the other two are ours.
The paper's two also serve as teachers. Training has no noise, since a student sees only public images and a teacher
never leaves its hospital.

The paper's tables disagree with themselves in places. We read them so that its CNN flattens to 8,192 values, and its
GAT has three heads of 32 and then one head.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.functional import cross_entropy
from torch_geometric.nn import GATConv

from dopafed_common.display import Progress, silent
from dopafed_common.models.families import STUDENTS
from dopafed_common.models.spec import BagGatSpec, PatchGatSpec, StudentSpec
from dopafed_common.models.students.bag_gat import BagGat
from dopafed_common.models.students.grid import GridGATConv, attend, attend_plainly, attend_quickly

BATCH = 32
_LITE_SIDE = 8


class StudentNetwork(nn.Module):
    """A network that `fitted` can train."""

    def standardise(self, inputs: Tensor) -> None:
        """Fit a fixed first layer to the training inputs, if there is one."""

    def settle(self, inputs: Tensor, targets: Tensor) -> None:
        """Finish a trained network, if it answers otherwise in use than in training."""


class PaperCnn(StudentNetwork):
    """One convolution, a pooling and a linear layer."""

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
        """Return the pooled nodes, images × features. `plainly` uses only operations that ONNX has."""
        nodes = self._nodes(inputs)
        for layer in self.layers:
            output = attend_plainly(layer, nodes, self.side) if plainly else self._attend(layer, nodes)
            nodes = self._activated(layer, nodes, output)
        return self._pooled(nodes)

    @torch.inference_mode()
    def attention(self, inputs: Tensor) -> Tensor:
        """Return for each image a grid that sums to 1: the pooling's weights, followed back through the layers."""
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
        """Return each node's weight in `_pooled`."""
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
        """Refit the last layer. Without dropout's noise before each ELU, the mean shifts more than classes differ."""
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
    On held-out malaria cells, the strongest of 16 cells held the darkest stain about two times in three.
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


def build_student(spec: StudentSpec, classes: int, seed: int = 0) -> PaperCnn | Gat | BagGat:
    """Return an untrained student. All its randomness comes from `seed`, so no network's training moves another's."""
    generator = torch.Generator().manual_seed(seed)
    network: PaperCnn | Gat | BagGat
    if isinstance(spec, PatchGatSpec):
        network = PatchGat(spec, classes)
    elif isinstance(spec, BagGatSpec):
        network = BagGat(spec, classes)
    elif spec.network == "gat":
        network = PaperGat(spec.image_size, classes, generator)
    else:
        network = (GatLite if spec.network == "gat-lite" else PaperCnn)(spec.image_size, classes)
    for parameter in network.parameters():
        if parameter.dim() == 1:
            nn.init.zeros_(parameter)
        else:
            nn.init.xavier_uniform_(parameter, generator=generator)
    if isinstance(network, PatchGat | BagGat):
        # A small pool leaves most directions of the tokens untrained, and their first weights would stay as noise.
        network.entry.weight.data *= 0.01
    return network


def _centred(pixels: Tensor) -> Tensor:
    return 4 * pixels - 2


# The penalty on the squared weights of standardised features, beside the sum of the losses.
# bench/paper_accuracy.py --choose compares others.
PENALTY = 0.01


def refit(layer: nn.Linear, features: Tensor, targets: Tensor, penalty: float = PENALTY) -> None:
    """Refit a last layer as a logistic regression. `targets` have class probabilities for each row of `features`."""
    centre, std = features.mean(dim=0), features.std(dim=0, correction=0).clamp(min=1e-4)
    inputs = ((features - centre) / std).double()
    weight, bias = (torch.zeros_like(own, dtype=torch.float64, requires_grad=True) for own in layer.parameters())
    optimiser = torch.optim.LBFGS([weight, bias], max_iter=200, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        errors = cross_entropy(inputs @ weight.T + bias, targets.double(), reduction="sum")
        mean = (errors + penalty * weight.square().sum()) / len(inputs)
        mean.backward()
        return mean

    optimiser.step(loss)
    layer.load_state_dict({"weight": weight / std, "bias": bias - (weight * centre / std).sum(dim=1)})


def fitted(
    spec: StudentSpec,
    inputs: Any,
    targets: Tensor,
    epochs: int,
    seed: int,
    job: str = "",
    progress: Progress = silent,
) -> nn.Module:
    """Return a network that is trained on `targets`, which have a row of class probabilities for each input.

    The inputs are in the form that the student's `Input.held` gives them.
    """
    network = build_student(spec, targets.shape[1], seed).train()
    network.standardise(inputs)
    rate, steps = STUDENTS[spec.network].learning_rate, epochs * math.ceil(len(inputs) / BATCH)
    optimiser = torch.optim.AdamW(network.parameters(), rate, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: min((step + 1) / 10, 1) * (1 - step / steps))
    order = torch.Generator().manual_seed(seed)
    for epoch in range(epochs):
        progress(job, epoch, epochs)
        for batch in torch.randperm(len(inputs), generator=order).split(BATCH):
            optimiser.zero_grad()
            logits = torch.cat(list(map(network, spec.input.batches(inputs[batch.tolist()].numpy(), BATCH))))
            cross_entropy(logits, targets[batch]).backward()
            optimiser.step()
            schedule.step()
    network.eval().settle(inputs, targets)
    progress(job, epochs, epochs)
    return network


@torch.inference_mode()
def probabilities(network: nn.Module, inputs: Tensor) -> Tensor:
    """Return a network's probabilities, as inputs × classes."""
    return torch.cat([network(part) for part in inputs.split(BATCH)]).softmax(dim=1)
