"""Choosing what a study trains of a backbone. The study lists it by name, so a hospital need not choose again."""

from collections.abc import Iterator
from importlib.metadata import version
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from dopafed_common.errors import UserError
from dopafed_common.inputs.backbones.embedding import Embedding
from dopafed_common.inputs.backbones.files import BackboneFiles
from dopafed_common.inputs.backbones.layers import Layers
from dopafed_common.models.families import TUNED
from dopafed_common.models.fitness import require_tunable
from dopafed_common.models.plan import ModelPlan
from dopafed_common.models.tunable import LowRank, loaded


def tuning_of(asked: ModelPlan, files: BackboneFiles, features_from: Layers) -> dict[str, Any]:
    """What a TunedSpec has beyond a head's settings."""
    embedding = loaded(files, features_from).requires_grad_()
    require_tunable(embedding, files.pin.name, asked.size)
    layers = _layers_in_use(embedding, asked.size)
    blocks = asked.blocks or (TUNED.blocks if asked.tune == "blocks" else 0)
    if blocks:
        found = {name for name in _blocks(embedding.model) if name in layers}
        if blocks > len(found):
            raise UserError(
                f"model.blocks is {blocks}, but {files.pin.name} has {len(found)} that give it its features. "
                'Lower it, or set model.tune = "whole".'
            )
        starts = [place for place, name in enumerate(layers) if name in found]
        layers = dict(list(layers.items())[starts[-blocks] :])

    rank = (asked.rank or TUNED.rank) if asked.tune == "lora" else 0
    sizes = {}
    for name, layer in layers.items():
        if rank and LowRank.suits(layer):
            sizes[name] = rank * (len(layer.weight) + layer.weight[0].numel())
        elif not rank and not isinstance(layer, _BatchNorm):  # That stays a fixed affine layer.
            sizes |= {key: w.numel() for key, w in layer.named_parameters(name, recurse=False) if w.grad is not None}
    if not sizes:
        raise UserError(f'{files.pin.name} has no plain linear or convolutional layer for LoRA. Use tune = "blocks".')
    return {
        "blocks": blocks,
        "rank": rank,
        "gain": asked.gain
        or (TUNED.gain_in_last_blocks if blocks else TUNED.gain_of_lora if rank else TUNED.gain_of_all),
        "trained": list(sizes),
        "trained_numbers": sum(sizes.values()),
        "transformers": version("transformers"),
    }


def _layers_in_use(embedding: Embedding, size: int) -> dict[str, Any]:
    """Those that the features depend on, in the order in which they start. Only their weights have a `grad`."""
    started: dict[str, nn.Module] = {}
    for name, layer in embedding.model.named_modules():
        layer.register_forward_pre_hook(lambda layer, _, name=name: started.update({name: layer}))
    embedding(torch.rand(1, 3, size, size)).sum().backward()
    return {name: layer for name, layer in started.items() if any(w.grad is not None for w in layer.parameters())}


def _blocks(module: nn.Module, prefix: str = "") -> Iterator[str]:
    """The outermost members of lists, if they have parts. What transformers calls a stage is a list of blocks."""
    for name, child in module.named_children():
        is_list = isinstance(child, nn.ModuleList | nn.Sequential) or "Stage" in type(child).__name__
        if isinstance(module, nn.ModuleList | nn.Sequential) and not is_list and list(child.children()):
            yield prefix + name
        else:
            yield from _blocks(child, f"{prefix}{name}.")
