"""Describing the model that a plan asks for: filling in its family's defaults, and pinning its backbone.

Each family has a function in `_DESCRIBERS`. A backbone is loaded to find the length of its features. One that is to be
tuned is also run once, to find the weights that its features depend on, which the study then lists by name.
"""

import logging
from collections.abc import Callable, Iterator
from importlib.metadata import version
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from dopafed_common.data.example_types import SLIDE
from dopafed_common.data.instances import DEFAULT_MICRONS_PER_PIXEL
from dopafed_common.data.region_measures import REGION_FEATURES
from dopafed_common.errors import UserError
from dopafed_common.inputs.backbones.embedding import Embedding
from dopafed_common.inputs.backbones.files import BackboneFiles, find_backbone
from dopafed_common.inputs.backbones.pin import Layers
from dopafed_common.inputs.embedder import Embedder
from dopafed_common.inputs.machine import Machine
from dopafed_common.models.families import BAG_HEAD
from dopafed_common.models.softmax_pooling import SHARPNESS
from dopafed_common.models.spec import (
    MAX_NUMBERS_IN_A_BAG,
    AdditiveSpec,
    BagHeadSpec,
    CnnSpec,
    HeadSpec,
    ModelSpec,
    OnBackbone,
    SqueezeNetSpec,
    TunedSpec,
)
from dopafed_common.models.tunable import LowRank, loaded, require_tunable
from dopafed_common.study.plan import ModelPlan, Plan
from dopafed_server.planning.earlier import checkpoint_of, earlier_model
from dopafed_server.planning.segmentation import segmentation_spec

log = logging.getLogger(__name__)

_COMPONENTS, _MIN_POOL_FOR_COMPONENTS = 32, 1000
"""A smaller pool's components miss too much of what tells the classes apart."""
_CNN_WIDTH, _BLOCKS, _RANK = 8, 2, 4
_GAIN_IN_LAST_BLOCKS, _GAIN_OF_LORA, _GAIN_OF_ALL = 64.0, 1024.0, 8192.0
"""These lean towards doing no harm. In single runs on 600 malaria cells at ε = 8, DINOv2 small's head alone scored
87.6%. Its last blocks scored 90.0 at a gain of 64, LoRA 56.1 at 16 and 87.6 at 1,024, and the whole 77.5 at 1,024 and
87.7 at 8,192. ResNet-18 stayed within two points of its head at every gain."""


def model_spec(plan: Plan, pool_size: int, machine: Machine) -> ModelSpec:
    """Return the description of the plan's model. `pool_size` is the number of the server's public images."""
    earlier = earlier_model(plan)
    if earlier and plan.validates:
        return earlier.spec
    if earlier:
        return earlier.spec.model_copy(update={"balanced": bool(plan.training.balance)})
    per = plan.model.example
    if plan.model.max_instances and plan.family is not BAG_HEAD:
        raise UserError('model.max_instances needs soft-max pooling. Remove it, or set model.pooling = "softmax".')
    if plan.model.spacing and not (plan.task.labels.are_masks and per.dimensions == 3):
        raise UserError("model.spacing is only for the segmentation of volumes. Remove it.")
    is_of_slides = per.name == SLIDE.name
    common = {
        "image_size": plan.image_size,
        "ct_window": plan.model.ct_window,
        "per": per.name,
        "series": plan.model.series,
        "channels": plan.model.channels,
        "microns_per_pixel": plan.model.microns_per_pixel or (DEFAULT_MICRONS_PER_PIXEL if is_of_slides else None),
    }
    task = {"balanced": bool(plan.training.balance), **plan.task.spelling}
    if not per.has_images:
        return AdditiveSpec.checked(common | task | {"inputs": plan.model.inputs, "images": None}, "The study's model")
    if not (plan.model.inputs or plan.task.objective.shares_score):
        return _on_images(plan, pool_size, machine, common | task)
    images: Any = _on_images(plan, pool_size, machine, {**common, **AdditiveSpec.task_of_images(plan.task)})
    if isinstance(images, OnBackbone):  # A second bias, which is clipped, would pull against the model's own.
        images = images.model_copy(update={"bias": 0.0})
    fields = {"image_size": images.image_size, **images.what_is_read, "inputs": plan.model.inputs, "images": images}
    return AdditiveSpec.checked(fields | task, "The study's model")


def _on_images(plan: Plan, pool_size: int, machine: Machine, common: dict[str, Any]) -> ModelSpec:
    per = plan.model.example
    if plan.only_surveys and not plan.task.family:  # Nothing is trained, so nobody needs to fetch a backbone.
        size = 8 if per.suits_pixels else plan.image_size  # A slide's tiles are cut at that size.
        return _cnn(plan, pool_size, machine, common | {"image_size": size})
    return _DESCRIBERS[plan.family.kind](plan, pool_size, machine, common)


def _cnn(plan: Plan, pool_size: int, machine: Machine, common: dict[str, Any]) -> CnnSpec:
    return CnnSpec(width=plan.model.width or _CNN_WIDTH, **common)


def _squeezenet(plan: Plan, pool_size: int, machine: Machine, common: dict[str, Any]) -> SqueezeNetSpec:
    checkpoint = checkpoint_of(plan)
    if checkpoint is None:
        log.warning("squeezenet starts from random weights, and will learn little. Give it a checkpoint.")
    return SqueezeNetSpec(checkpoint=checkpoint.sha256 if checkpoint else None, **common)


def _head(plan: Plan, pool_size: int, machine: Machine, common: dict[str, Any]) -> HeadSpec:
    return HeadSpec(**_on_backbone(find_backbone(plan.model.name), plan, pool_size, machine), **common)


def _bag_head(plan: Plan, pool_size: int, machine: Machine, common: dict[str, Any]) -> BagHeadSpec:
    per = plan.model.example
    if per.unit != "exam":
        raise UserError(
            "Soft-max pooling joins the instances of an exam, a volume or a slide, and these examples are single "
            "images. Set model.per (--per), or leave out model.pooling (--pooling)."
        )
    if plan.model.components is None:  # What shows in few instances may be in none of the strongest components.
        plan = plan.changed({"model.components": 0})
    fields = _on_backbone(find_backbone(plan.model.name), plan, pool_size, machine) | common
    if plan.regions:
        fields |= {"regions": plan.regions, "features": fields["features"] + REGION_FEATURES}
    by_default = min(per.max_instances, MAX_NUMBERS_IN_A_BAG // fields["features"])
    fields |= {"max_instances": plan.model.max_instances or by_default, "sharpness": SHARPNESS}
    return BagHeadSpec.checked(fields, "The study's model")


def _tuned(plan: Plan, pool_size: int, machine: Machine, common: dict[str, Any]) -> TunedSpec:
    files = find_backbone(plan.model.name)
    tuning = _tuning(plan.model, files, plan.layers)
    return TunedSpec(**_on_backbone(files, plan, pool_size, machine), **tuning, **common)


def _on_backbone(files: BackboneFiles, plan: Plan, pool_size: int, machine: Machine) -> dict[str, Any]:
    features = Embedder(files, plan.model.size, machine, plan.layers).feature_count()
    components = plan.model.components
    if components is None:
        is_of_use = pool_size >= _MIN_POOL_FOR_COMPONENTS and features > _COMPONENTS
        components = _COMPONENTS if is_of_use else 0
    if components and components >= min(pool_size, features):
        raise UserError(
            f"model.components ({components}) should be less than the number of images in data.public ({pool_size}) "
            f"and the backbone's features ({features})."
        )
    return {
        "backbone": files.pin,
        "features": features,
        "components": components,
        "bias": 0.1 if plan.unit == "patient" else 0.2,
        "layers": plan.layers,
    }


_DESCRIBERS: dict[str, Callable[[Plan, int, Machine, dict[str, Any]], ModelSpec]] = {
    "head": _head,
    "bag-head": _bag_head,
    "tuned": _tuned,
    "outline": segmentation_spec,
    "cnn": _cnn,
    "squeezenet": _squeezenet,
}


def _tuning(asked: ModelPlan, files: BackboneFiles, features_from: Layers) -> dict[str, Any]:
    """Return the fields that a TunedSpec has beyond those of a head."""
    embedding = loaded(files, features_from).requires_grad_()
    require_tunable(embedding, files.pin.name, asked.size)
    layers = _layers_in_use(embedding, asked.size)
    blocks = asked.blocks or (_BLOCKS if asked.tune == "blocks" else 0)
    if blocks:
        found = {name for name in _blocks(embedding.model) if name in layers}
        if blocks > len(found):
            raise UserError(
                f"model.blocks is {blocks}, but {files.pin.name} has {len(found)} that give it its features. "
                'Lower it, or set model.tune = "whole".'
            )
        starts = [place for place, name in enumerate(layers) if name in found]
        layers = dict(list(layers.items())[starts[-blocks] :])

    rank = (asked.rank or _RANK) if asked.tune == "lora" else 0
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
        "gain": asked.gain or _default_gain(blocks, rank),
        "trained": list(sizes),
        "trained_numbers": sum(sizes.values()),
        "transformers": version("transformers"),
    }


def _default_gain(blocks: int, rank: int) -> float:
    if blocks:
        return _GAIN_IN_LAST_BLOCKS
    return _GAIN_OF_LORA if rank else _GAIN_OF_ALL


def _layers_in_use(embedding: Embedding, size: int) -> dict[str, Any]:
    """Return the layers that the features depend on, in the order in which they start. Only they get a `grad`."""
    started: dict[str, nn.Module] = {}
    for name, layer in embedding.model.named_modules():
        layer.register_forward_pre_hook(lambda layer, _, name=name: started.update({name: layer}))
    embedding(torch.rand(1, 3, size, size)).sum().backward()
    return {name: layer for name, layer in started.items() if any(w.grad is not None for w in layer.parameters())}


def _blocks(module: nn.Module, prefix: str = "") -> Iterator[str]:
    """Yield the names of the outermost members of lists, if they have parts. A transformers stage is a list."""
    for name, child in module.named_children():
        is_list = isinstance(child, nn.ModuleList | nn.Sequential) or "Stage" in type(child).__name__
        if isinstance(module, nn.ModuleList | nn.Sequential) and not is_list and list(child.children()):
            yield prefix + name
        else:
            yield from _blocks(child, f"{prefix}{name}.")
