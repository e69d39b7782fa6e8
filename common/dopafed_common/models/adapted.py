"""A hospital's own model: a linear head on fixed features, added to a multiple of the shared model's logits."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from dopafed_common.inputs.machine import Machine
from dopafed_common.models.spec import AdaptedSpec


class Adapted(nn.Module):
    weight_of_shared: Tensor
    embedding: nn.Module | None = None
    """The backbone as it was published, where the shared model has trained its own."""

    def __init__(self, spec: AdaptedSpec, classes: int, shared: nn.Module, machine: Machine) -> None:
        super().__init__()
        self.shared = shared
        self.summary = spec.fixed_input.summary()
        self.linear = nn.Linear(self.summary.width, classes)
        self.register_buffer("weight_of_shared", torch.ones(()))
        if spec.fixed_input != spec.input:  # As no submodule, it is not saved.
            vars(self)["embedding"] = spec.fixed_input.layer(machine)

    def forward(self, inputs: Tensor, **options: Any) -> Tensor:
        features = self.summary(self.embedding(inputs) if self.embedding else inputs)
        return self.weight_of_shared * self.shared(inputs, **options) + self.linear(features)

    def placed(self, device: str) -> Self:
        self.shared.placed(device)  # type: ignore[operator]
        if self.embedding:
            self.embedding.to(device)
        return self.to(device)
