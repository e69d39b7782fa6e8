"""The networks that studies train. No layer looks across a batch."""

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional

from dopafed_common.errors import UserError
from dopafed_common.models.batches import RowwiseLinear
from dopafed_common.models.spec import CnnSpec, HeadSpec, ModelSpec


def centred(features: Tensor, direction: Tensor) -> Tensor:
    """Features at unit length with their common direction projected out.

    Subtracting the mean does as well when it is known well. Projecting needs only its direction, so it does no harm
    when the mean is mostly noise.
    """
    return functional.normalize(features - (features * direction).sum(dim=1, keepdim=True) * direction, dim=1)


class Model(nn.Module):
    """What the hospitals train."""

    prior: Tensor | None
    """Added to the scores. The server sets it from the noisy counts, like `emphasis`."""
    emphasis: Tensor | None
    """Each class's weight in the loss."""

    def __init__(self, spec: ModelSpec, classes: int) -> None:
        super().__init__()
        self.register_buffer("prior", torch.zeros(classes) if spec.multi_label or spec.balanced else None)
        self.register_buffer("emphasis", torch.ones(classes) if spec.balanced and not spec.multi_label else None)

    def with_prior(self, scores: Tensor) -> Tensor:
        return scores if self.prior is None else scores + self.prior


class Head(Model):
    direction: Tensor
    projection: Tensor | None

    def __init__(self, spec: HeadSpec, classes: int) -> None:
        super().__init__(spec, classes)
        self._bias = spec.bias
        self.register_buffer("direction", torch.zeros(spec.features))
        self.register_buffer("projection", torch.zeros(spec.components, spec.features) if spec.components else None)
        self.linear = RowwiseLinear((spec.components or spec.features) + 1, classes, bias=False)
        nn.init.zeros_(self.linear.weight)

    def forward(self, features: Tensor) -> Tensor:
        return self.with_prior(self.linear(self.inputs(features)))

    def inputs(self, features: Tensor) -> Tensor:
        """What the fixed layers give the linear one."""
        inputs = centred(features, self.direction)
        if self.projection is not None:
            inputs = functional.normalize(functional.linear(inputs, self.projection), dim=1)
        return functional.pad(inputs, (0, 1), value=self._bias)


class Cnn(Model):
    """Two convolutions, pooled over the whole image. Few parameters mean little noise."""

    def __init__(self, spec: CnnSpec, classes: int) -> None:
        super().__init__(spec, classes)
        self.first = nn.Conv2d(3, spec.width, 3, padding=1)
        self.second = nn.Conv2d(spec.width, 2 * spec.width, 3, padding=1)
        self.linear = RowwiseLinear(4 * spec.width, classes)
        nn.init.zeros_(self.linear.weight)

    def forward(self, pixels: Tensor) -> Tensor:
        maps = functional.max_pool2d(self.first(4 * pixels - 2), 2).relu()
        maps = functional.group_norm(self.second(maps), 1).relu()
        pooled = torch.cat([maps.amax(dim=(2, 3)), maps.mean(dim=(2, 3))], dim=1)
        return self.with_prior(self.linear(pooled - pooled.mean(dim=1, keepdim=True)))


def build(spec: ModelSpec, classes: int) -> Head | Cnn:
    return Head(spec, classes) if isinstance(spec, HeadSpec) else Cnn(spec, classes)


def weights_of(network: nn.Module, metadata: dict[str, str] | None = None) -> bytes:
    return safetensors.torch.save({name: t.clone() for name, t in network.state_dict().items()}, metadata)


def load_weights(network: nn.Module, content: bytes) -> None:
    """Take weights from outside, if they are finite and exactly the ones that `network` has."""
    try:
        given = safetensors.torch.load(content)
    except Exception as error:  # The reader raises KeyError for a type that torch lacks, beside its own errors.
        raise UserError(f"The weights are not a safetensors file: {error}") from None

    def layout(tensors: dict[str, Tensor]) -> dict[str, tuple[torch.Size, torch.dtype]]:
        return {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}

    if layout(given) != layout(network.state_dict()) or not all(t.isfinite().all() for t in given.values()):
        raise UserError("The weights do not fit the model, or are not finite.")
    network.load_state_dict(given)
