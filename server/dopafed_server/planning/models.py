"""Describing the model that a plan asks for: filling in its family's defaults, and pinning its backbone."""

import logging
from collections.abc import Callable
from typing import Any

from dopafed_common.errors import UserError
from dopafed_common.inputs.backbones.files import BackboneFiles, find_backbone
from dopafed_common.inputs.embedder import Embedder, PatchEmbedder
from dopafed_common.inputs.machine import Machine
from dopafed_common.models.families import CNN, HEAD, OUTLINE
from dopafed_common.models.spec import CnnSpec, HeadSpec, ModelSpec, OutlineSpec, SqueezeNetSpec, TunedSpec
from dopafed_common.study.plan import Plan
from dopafed_server.planning.checkpoint import checkpoint_of
from dopafed_server.planning.earlier import earlier_model
from dopafed_server.planning.proposal import require_complete
from dopafed_server.planning.tuning import tuning_of

log = logging.getLogger(__name__)


def model_spec(plan: Plan, pool_size: int, machine: Machine) -> ModelSpec:
    earlier = earlier_model(plan)
    if earlier:
        return (
            earlier.spec
            if plan.validates
            else earlier.spec.model_copy(update={"balanced": bool(plan.training.balance)})
        )
    common = {
        "image_size": plan.image_size,
        "ct_window": plan.model.ct_window,
        "per": plan.model.example.name,
        "series": plan.model.series,
        "balanced": bool(plan.training.balance),
        **plan.task.spelling,
    }
    if plan.only_surveys and not plan.task.family:  # Nothing is trained, so nobody needs to fetch a backbone.
        return _cnn(plan, pool_size, machine, common | {"image_size": 8})
    return _DESCRIBERS[plan.family.kind](plan, pool_size, machine, common)


def _cnn(plan: Plan, pool_size: int, machine: Machine, common: dict[str, Any]) -> CnnSpec:
    return CnnSpec(width=plan.model.width or CNN.width, **common)


def _squeezenet(plan: Plan, pool_size: int, machine: Machine, common: dict[str, Any]) -> SqueezeNetSpec:
    checkpoint = checkpoint_of(plan)
    if checkpoint is None:
        log.warning("squeezenet starts from random weights, and will learn little. Give it a checkpoint.")
    return SqueezeNetSpec(checkpoint=checkpoint.sha256 if checkpoint else None, **common)


def _head(plan: Plan, pool_size: int, machine: Machine, common: dict[str, Any]) -> HeadSpec:
    return HeadSpec(**_on_backbone(find_backbone(plan.model.name), plan, pool_size, machine), **common)


def _tuned(plan: Plan, pool_size: int, machine: Machine, common: dict[str, Any]) -> TunedSpec:
    files = find_backbone(plan.model.name)
    tuning = tuning_of(plan.model, files, plan.layers)
    return TunedSpec(**_on_backbone(files, plan, pool_size, machine), **tuning, **common)


def _outline(plan: Plan, pool_size: int, machine: Machine, common: dict[str, Any]) -> OutlineSpec:
    files, is_of_volumes = find_backbone(plan.model.name), plan.model.example.has_several_views
    grid, features = PatchEmbedder(files, plan.image_size, machine, 1, quick=False).grid_and_width()
    own = {
        "backbone": files.pin,
        "structures": require_complete(plan)[0],
        "features": features,
        "grid": grid,
        "points": OUTLINE.points_of_a_volume if is_of_volumes else OUTLINE.points_of_a_picture,
        "colour": OUTLINE.colour,
        "bias": OUTLINE.bias,
    }
    return OutlineSpec.checked(own | common, "The model")


def _on_backbone(files: BackboneFiles, plan: Plan, pool_size: int, machine: Machine) -> dict[str, Any]:
    features = Embedder(files, plan.model.size, machine, plan.layers).feature_count()
    components = plan.model.components
    if components is None:
        is_of_use = pool_size >= HEAD.least_pool_for_components and features > HEAD.components
        components = HEAD.components if is_of_use else 0
    if components and components >= min(pool_size, features):
        raise UserError(
            f"model.components ({components}) should be less than the number of images in data.public ({pool_size}) "
            f"and the backbone's features ({features})."
        )
    return {
        "backbone": files.pin,
        "features": features,
        "components": components,
        "bias": HEAD.bias_by_patient if plan.unit == "patient" else HEAD.bias_by_image,
        "layers": plan.layers,
    }


_DESCRIBERS: dict[str, Callable[[Plan, int, Machine, dict[str, Any]], ModelSpec]] = {
    "head": _head,
    "tuned": _tuned,
    "outline": _outline,
    "cnn": _cnn,
    "squeezenet": _squeezenet,
}
