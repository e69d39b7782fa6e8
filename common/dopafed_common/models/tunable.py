"""A backbone of which a study trains some weights, or low-rank additions to some layers (LoRA, arXiv:2106.09685).

That a backbone's layers treat images apart follows from the table of its kind, and not from a trial here.
"""

from importlib.metadata import version
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from dopafed_common.errors import UserError
from dopafed_common.inputs.backbones.embedding import Embedding
from dopafed_common.inputs.backbones.files import BackboneFiles, pinned_backbone
from dopafed_common.inputs.backbones.pin import Layers
from dopafed_common.models.spec import TunedSpec


def require_tunable(embedding: Embedding, name: str, image_size: int) -> None:
    """Refuse a backbone that cannot be tuned, or that fails on a blank image of this size.

    Without the trial, a study could spend its budget on gradients that all fail and count as zero.
    """
    if embedding.why_frozen:
        kind, reason = embedding.why_frozen
        raise UserError(f"{name} ({kind}) cannot be tuned: {reason}. Leave out model.tune, or choose another backbone.")
    try:
        with torch.no_grad():
            if not embedding(torch.zeros(1, 3, image_size, image_size)).isfinite().all():
                raise ValueError("its features are not finite")
    except Exception as error:  # An unsuitable model can fail anywhere in transformers.
        raise UserError(f"{name} cannot be trained on images of {image_size} pixels: {error!r:.300}") from None


class LowRank(nn.Module):
    """What is added to one layer's output. It starts at zero."""

    def __init__(self, layer: nn.Linear | nn.Conv2d, rank: int) -> None:
        super().__init__()
        outputs, *inputs = layer.weight.shape
        self.down = nn.Parameter(torch.randn(rank, *inputs) / layer.weight[0].numel() ** 0.5)
        self.up = nn.Parameter(torch.zeros(outputs, rank))
        self._geometry = (layer.stride, layer.padding, layer.dilation) if isinstance(layer, nn.Conv2d) else None

    @staticmethod
    def suits(layer: nn.Module) -> bool:
        """Say whether LoRA can add to a layer. A subclass will not do, since it may use its weight otherwise."""
        if type(layer) is nn.Conv2d:
            return layer.groups == 1 and layer.padding_mode == "zeros"
        return type(layer) is nn.Linear

    def added(self, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        """Return a layer's output with the addition. This is a forward hook."""
        return output + self(inputs[0])

    def forward(self, input: Tensor) -> Tensor:
        if self._geometry is None:
            return functional.linear(functional.linear(input, self.down), self.up)
        stride, padding, dilation = self._geometry
        narrow = functional.conv2d(input, self.down, None, stride, padding, dilation)
        return functional.conv2d(narrow, self.up[:, :, None, None])


def loaded(files: BackboneFiles, layers: Layers) -> Embedding:
    """Return the backbone in these files, or say why it cannot serve as one."""
    try:
        return Embedding(files, layers=layers)
    except Exception as error:  # An unsuitable model can fail anywhere in transformers.
        raise UserError(f"{files.pin.name} cannot serve as a backbone: {error!r:.300}") from None


def tunable(spec: TunedSpec, store: Path | None) -> tuple[Embedding, nn.Module]:
    """Return the whole backbone, and a module with only what the study trains, under the backbone's own names."""
    embedding, trained = loaded(pinned_backbone(spec.backbone, store), spec.layers), nn.Module()
    weights, layers = dict(embedding.model.named_parameters()), dict(embedding.model.named_modules())
    for name in spec.trained:
        *path, last = name.split(".")
        if not spec.rank and name in weights:
            _holder(trained, path).register_parameter(last, weights[name].requires_grad_())
        elif spec.rank and name in layers and LowRank.suits(layers[name]):
            addition = LowRank(layers[name], spec.rank)
            _holder(trained, path).add_module(last, addition)
            layers[name].register_forward_hook(addition.added)
    if sum(weight.numel() for weight in trained.parameters()) != spec.trained_numbers:
        raise UserError(
            f"{spec.backbone.name} lacks layers that the study trains. They were named by transformers "
            f"{spec.transformers}, and this is {version('transformers')}. Install that version."
        )
    return embedding, trained


def _holder(module: nn.Module, path: list[str]) -> nn.Module:
    for name in path:
        if not hasattr(module, name):
            module.add_module(name, nn.Module())
        module = module.get_submodule(name)
    return module
