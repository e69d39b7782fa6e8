"""The classifying networks, and `build`, which makes any network that a study trains from its description.

No layer looks across a batch, so one example's output depends on no other. The last layer starts at zero.
"""

from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from dopafed_common.inputs.backbones.embedding import Embedding
from dopafed_common.inputs.covariates import Slots, split
from dopafed_common.inputs.machine import Machine
from dopafed_common.inputs.summaries import joined
from dopafed_common.models.additive import Additive
from dopafed_common.models.model import Model
from dopafed_common.models.segmenter import Segmenter
from dopafed_common.models.softmax_pooling import sharpening, softmax_weights
from dopafed_common.models.spec import (
    AdaptedSpec,
    AdditiveSpec,
    BagHeadSpec,
    CnnSpec,
    HeadSpec,
    ModelSpec,
    SegmentationSpec,
    SqueezeNetSpec,
    TunedSpec,
)
from dopafed_common.models.tunable import require_tunable, tunable
from dopafed_common.models.volume_segmenter import VolumeSegmenter

_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# Each group follows a pooling. A fire module squeezes to this many channels, and expands to eight times as many.
_GROUPS = ((16, 16), (32, 32), (48, 48, 64, 64))
CHANNELS = 8 * _GROUPS[-1][-1]


class _Fire(nn.Module):
    def __init__(self, channels: int, squeezed: int) -> None:
        super().__init__()
        self.squeeze = nn.Conv2d(channels, squeezed, 1)
        self.expand1x1 = nn.Conv2d(squeezed, 4 * squeezed, 1)
        self.expand3x3 = nn.Conv2d(squeezed, 4 * squeezed, 3, padding=1)

    def forward(self, maps: Tensor) -> Tensor:
        narrow = self.squeeze(maps).relu()
        return torch.cat([self.expand1x1(narrow), self.expand3x3(narrow)], dim=1).relu()


class SqueezeFeatures(nn.Sequential):
    """The layers of SqueezeNet 1.1 from images in [0, 1] to the mean of the last feature map.

    They follow Iandola et al., arXiv:1602.07360, and have the names that torchvision's checkpoint gives them.
    """

    def __init__(self) -> None:
        channels = 64
        super().__init__(nn.Conv2d(3, channels, 3, stride=2), nn.ReLU())
        for group in _GROUPS:
            self.append(nn.MaxPool2d(3, 2, ceil_mode=True))
            for squeezed in group:
                self.append(_Fire(channels, squeezed))
                channels = 8 * squeezed
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d) and layer.bias is not None:
                nn.init.kaiming_uniform_(layer.weight)
                nn.init.zeros_(layer.bias)

    def forward(self, input: Tensor) -> Tensor:
        mean, std = (input.new_tensor(values)[:, None, None] for values in (_IMAGENET_MEAN, _IMAGENET_STD))
        # Pooling is several times faster with the channels last in memory.
        scaled = ((input - mean) / std).contiguous(memory_format=torch.channels_last)
        return super().forward(scaled).mean(dim=(2, 3))


def centred(features: Tensor, direction: Tensor) -> Tensor:
    """Return features, as examples × features, at unit length and with their common direction projected out.

    Subtracting the mean does as well when it is known well. Projecting needs only its direction, so it does no harm
    when the mean is mostly noise.
    """
    return functional.normalize(features - (features * direction).sum(dim=1, keepdim=True) * direction, dim=1)


class Head(Model):
    """A linear layer on a frozen backbone's features."""

    direction: Tensor
    projection: Tensor | None

    def __init__(self, spec: HeadSpec | BagHeadSpec | TunedSpec, outputs: int) -> None:
        super().__init__(spec, outputs)
        self._bias = spec.bias
        self.register_buffer("direction", torch.zeros(spec.features))
        self.register_buffer("projection", torch.zeros(spec.components, spec.features) if spec.components else None)
        self.linear = nn.Linear((spec.components or spec.features) + 1, outputs, bias=False)
        nn.init.zeros_(self.linear.weight)

    def forward(self, features: Tensor) -> Tensor:
        return self.with_prior(self.linear(self.inputs(features)))

    def inputs(self, features: Tensor) -> Tensor:
        """Return what the fixed layers give the linear one, with a last column for the bias."""
        inputs = centred(features, self.direction)
        if self.projection is not None:
            inputs = functional.normalize(functional.linear(inputs, self.projection), dim=1)
        return functional.pad(inputs, (0, 1), value=self._bias)


class BagHead(Head):
    """A head that scores each instance of a bag, and then answers for their weighted mean, at unit length.

    Each output has weights of its own, through which no gradient passes. So the pooling adds no parameter and no noise,
    and a patient's gradient is as long as a plain head's. Its inputs are bags × instances × features.
    """

    sharpening: Tensor
    """The share of its sharpness that the pooling has so far."""

    def __init__(self, spec: BagHeadSpec, outputs: int) -> None:
        super().__init__(spec, outputs)
        self._sharpness = spec.sharpness
        self._are_rivals = spec.task.objective.link == "softmax"
        self.register_buffer("sharpening", torch.ones(1))

    def set_progress(self, share: float) -> None:
        self.sharpening.fill_(sharpening(share))

    def forward(self, bags: Tensor) -> Tensor:
        with torch.no_grad():
            instances, lengths = self._instances(bags)
            pooled = functional.normalize(self._weights(instances, lengths) / lengths @ instances, dim=2)
            inputs = functional.pad(pooled, (0, 1), value=self._bias)
        return self.with_prior((inputs * self.linear.weight).sum(dim=2))

    @torch.no_grad()
    def pooling_weights(self, bags: Tensor) -> Tensor:
        """Return each instance's share in each output, as bags × outputs × instances."""
        return self._weights(*self._instances(bags))

    def _instances(self, bags: Tensor) -> tuple[Tensor, Tensor]:
        """Return what the fixed layers make of each instance, and its length. Dividing by that would copy the bags."""
        features = bags.float()
        instances = torch.addcmul(features, features @ self.direction[:, None], self.direction, value=-1)
        if self.projection is not None:
            instances = functional.linear(instances, self.projection)
        return instances, instances.norm(dim=2)[:, None].clamp(min=1e-12)

    def _weights(self, instances: Tensor, lengths: Tensor) -> Tensor:
        weight = self.linear.weight[:, :-1]
        if self._are_rivals:  # What all classes' weights have in common is only noise.
            weight = weight - weight.mean(dim=0)
        scores = (instances @ weight.T).transpose(1, 2) / lengths
        return softmax_weights(scores, self._sharpness * self.sharpening.clamp(0, 1))


class Tuned(Head):
    """A head that takes pixels. Its parameters and its state are only what the study trains."""

    embedding: Embedding

    def __init__(self, spec: TunedSpec, outputs: int, store: Path | None) -> None:
        super().__init__(spec, outputs)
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
    """SqueezeNet 1.1 with a linear last layer, which has neither the dropout nor the last ReLU of torchvision's."""

    def __init__(self, spec: SqueezeNetSpec, outputs: int) -> None:
        super().__init__(spec, outputs)
        self.features = SqueezeFeatures()
        self.linear = nn.Linear(CHANNELS, outputs)
        nn.init.zeros_(self.linear.weight)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.with_prior(self.linear(self.features(pixels)))


class Cnn(Model):
    """Two convolutions, pooled over the whole image. Few parameters mean little noise."""

    def __init__(self, spec: CnnSpec, outputs: int) -> None:
        super().__init__(spec, outputs)
        self.first = nn.Conv2d(3, spec.width, 3, padding=1)
        self.second = nn.Conv2d(spec.width, 2 * spec.width, 3, padding=1)
        self.linear = nn.Linear(4 * spec.width, outputs)
        nn.init.zeros_(self.linear.weight)

    def forward(self, pixels: Tensor) -> Tensor:
        maps = functional.max_pool2d(self.first(4 * pixels - 2), 2).relu()
        maps = functional.group_norm(self.second(maps), 1).relu()
        pooled = torch.cat([maps.amax(dim=(2, 3)), maps.mean(dim=(2, 3))], dim=1)
        return self.with_prior(self.linear(pooled - pooled.mean(dim=1, keepdim=True)))


def build(spec: ModelSpec, outputs: int, store: Path | None = None) -> Model:
    """Return the untrained network for a description. `store` has the backbones that a machine cannot fetch."""
    match spec:
        case HeadSpec():
            return Head(spec, outputs)
        case BagHeadSpec():
            return BagHead(spec, outputs)
        case CnnSpec():
            return Cnn(spec, outputs)
        case SqueezeNetSpec():
            return SqueezeNet(spec, outputs)
        case SegmentationSpec():
            return VolumeSegmenter(spec) if spec.context else Segmenter(spec)
        case TunedSpec():
            return Tuned(spec, outputs, store)
        case AdditiveSpec():
            return Additive(spec, outputs, build(spec.images, spec.scores(outputs), store) if spec.images else None)


def checked_network(spec: ModelSpec, outputs: int, store: Path | None) -> Model:
    """Build a network, and refuse it if it cannot be trained privately."""
    network = build(spec, outputs, store)
    network.require_trainable()
    return network


class Adapted(nn.Module):
    """A hospital's own model: a linear head on fixed features, added to a multiple of the shared model's logits."""

    weight_of_shared: Tensor
    embedding: nn.Module | None = None
    """The backbone as it was published, where the shared model has trained its own."""

    def __init__(self, spec: AdaptedSpec, outputs: int, shared: nn.Module, machine: Machine) -> None:
        super().__init__()
        self.shared = shared
        self.summary = spec.fixed_input.summary()
        self._count, self._slots = len(spec.inputs), Slots.of(spec.input.covariates)
        self.linear = nn.Linear(self.summary.width + len(self._slots.column) + self._count, outputs)
        self.register_buffer("weight_of_shared", torch.ones(()))
        if spec.fixed_input != spec.input:  # As no submodule, it is not saved.
            vars(self)["embedding"] = spec.fixed_input.layer(machine)

    def forward(self, inputs: Tensor, **options: Any) -> Tensor:
        images, shares = split(inputs, self._count)
        features = joined(self.summary(self.embedding(images) if self.embedding else images), shares, self._slots)
        return self.weight_of_shared * self.shared(inputs, **options) + self.linear(features)

    def placed(self, device: str) -> Self:
        self.shared.placed(device)  # type: ignore[operator]
        if self.embedding:
            self.embedding.to(device)
        return self.to(device)
