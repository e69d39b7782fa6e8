"""The networks that studies train. No layer looks across a batch."""

from pathlib import Path
from typing import Self

import numpy as np
import safetensors.numpy
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional

from dopafed_common.errors import UserError
from dopafed_common.inputs.backbones.embedding import Embedding
from dopafed_common.models.fitness import require_tunable
from dopafed_common.models.model import Model
from dopafed_common.models.outliner import Outliner
from dopafed_common.models.spec import CnnSpec, HeadSpec, ModelSpec, OutlineSpec, SqueezeNetSpec, TunedSpec
from dopafed_common.models.squeezenet import CHANNELS, SqueezeFeatures
from dopafed_common.models.tunable import tunable

Weights = dict[str, np.ndarray]


def centred(features: Tensor, direction: Tensor) -> Tensor:
    """Features at unit length with their common direction projected out.

    Subtracting the mean does as well when it is known well. Projecting needs only its direction, so it does no harm
    when the mean is mostly noise.
    """
    return functional.normalize(features - (features * direction).sum(dim=1, keepdim=True) * direction, dim=1)


class Head(Model):
    direction: Tensor
    projection: Tensor | None

    def __init__(self, spec: HeadSpec | TunedSpec, classes: int) -> None:
        super().__init__(spec, classes)
        self._bias = spec.bias
        self.register_buffer("direction", torch.zeros(spec.features))
        self.register_buffer("projection", torch.zeros(spec.components, spec.features) if spec.components else None)
        self.linear = nn.Linear((spec.components or spec.features) + 1, classes, bias=False)
        nn.init.zeros_(self.linear.weight)

    def forward(self, features: Tensor) -> Tensor:
        return self.with_prior(self.linear(self.inputs(features)))

    def inputs(self, features: Tensor) -> Tensor:
        """What the fixed layers give the linear one."""
        inputs = centred(features, self.direction)
        if self.projection is not None:
            inputs = functional.normalize(functional.linear(inputs, self.projection), dim=1)
        return functional.pad(inputs, (0, 1), value=self._bias)


class Tuned(Head):
    """A head that takes pixels. Its parameters and its state are only what the study trains."""

    embedding: Embedding

    def __init__(self, spec: TunedSpec, classes: int, store: Path | None) -> None:
        super().__init__(spec, classes)
        self._spec = spec
        embedding, self.backbone = tunable(spec, store)
        # As no submodule, it is in no query and no saved model, and `train()` cannot wake its batch normalisation.
        vars(self)["embedding"] = embedding

    def inputs(self, features: Tensor) -> Tensor:
        return self._spec.gain * super().inputs(self.embedding(features))

    def require_trainable(self) -> None:
        require_tunable(self.embedding, self._spec.backbone.name, self._spec.image_size)

    def placed(self, device: str) -> Self:
        self.embedding.to(device)
        return self.to(device)


class SqueezeNet(Model):
    def __init__(self, spec: SqueezeNetSpec, classes: int) -> None:
        super().__init__(spec, classes)
        self.features = SqueezeFeatures()
        self.linear = nn.Linear(CHANNELS, classes)
        nn.init.zeros_(self.linear.weight)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.with_prior(self.linear(self.features(pixels)))


class Cnn(Model):
    """Two convolutions, pooled over the whole image. Few parameters mean little noise."""

    def __init__(self, spec: CnnSpec, classes: int) -> None:
        super().__init__(spec, classes)
        self.first = nn.Conv2d(3, spec.width, 3, padding=1)
        self.second = nn.Conv2d(spec.width, 2 * spec.width, 3, padding=1)
        self.linear = nn.Linear(4 * spec.width, classes)
        nn.init.zeros_(self.linear.weight)

    def forward(self, pixels: Tensor) -> Tensor:
        maps = functional.max_pool2d(self.first(4 * pixels - 2), 2).relu()
        maps = functional.group_norm(self.second(maps), 1).relu()
        pooled = torch.cat([maps.amax(dim=(2, 3)), maps.mean(dim=(2, 3))], dim=1)
        return self.with_prior(self.linear(pooled - pooled.mean(dim=1, keepdim=True)))


def build(spec: ModelSpec, classes: int, store: Path | None = None) -> Model:
    """`store` is where a machine keeps backbones that it cannot fetch."""
    match spec:
        case HeadSpec():
            return Head(spec, classes)
        case CnnSpec():
            return Cnn(spec, classes)
        case SqueezeNetSpec():
            return SqueezeNet(spec, classes)
        case OutlineSpec():
            return Outliner(spec)
        case TunedSpec():
            return Tuned(spec, classes, store)


def checked_network(spec: ModelSpec, classes: int, store: Path | None) -> Model:
    """The network, unless it cannot be trained privately."""
    network = build(spec, classes, store)
    network.require_trainable()
    return network


def weights_of(network: nn.Module, metadata: dict[str, str] | None = None) -> bytes:
    return safetensors.torch.save(
        {name: t.cpu().contiguous().clone() for name, t in network.state_dict().items()}, metadata
    )


def load_weights(network: nn.Module, content: bytes) -> None:
    state = network.state_dict()
    for name, values in weights_like({name: t.numpy(force=True) for name, t in state.items()}, content).items():
        state[name].copy_(torch.from_numpy(values))


def weights_like(ours: Weights, content: bytes) -> Weights:
    """Weights from outside, if they are finite and have exactly the names, shapes and types of `ours`."""
    try:
        given = safetensors.numpy.load(content)
    except Exception as error:  # The reader raises KeyError for a type that NumPy lacks, beside its own errors.
        raise UserError(f"The weights are not a safetensors file: {error}") from None

    def layout(weights: Weights) -> dict[str, tuple[tuple[int, ...], np.dtype]]:
        return {name: (values.shape, values.dtype) for name, values in weights.items()}

    if layout(given) != layout(ours) or not all(np.isfinite(values).all() for values in given.values()):
        raise UserError("The weights do not fit the model, or are not finite.")
    return given
