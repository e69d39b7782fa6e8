"""Describing the network that segments, from a plan."""

from typing import Any

from dopafed_common.inputs.backbones.files import find_backbone
from dopafed_common.inputs.embedder import PatchEmbedder
from dopafed_common.inputs.machine import Machine
from dopafed_common.models.segmentation_spec import RADII, Context, SegmentationSpec
from dopafed_common.study.plan import Plan
from dopafed_server.planning.proposal import require_complete


def segmentation_spec(plan: Plan, pool_size: int, machine: Machine, common: dict[str, Any]) -> SegmentationSpec:
    """Return the description with the family's defaults. `common` has the keys that every model has."""
    files, is_of_volumes = find_backbone(plan.model.name), plan.model.example.dimensions == 3
    grid, features = PatchEmbedder(files, plan.image_size, machine, 1, quick=False).grid_and_width()
    own = {
        "backbone": files.pin,
        "structures": require_complete(plan)[0],
        "features": features,
        "grid": grid,
        "points": 512 if is_of_volumes else 128,  # bench/segmentation.py chose this and the next two.
        "colour": 0.15,
        "bias": 0.2,
    }
    if is_of_volumes:
        spacing = plan.model.spacing
        own["context"] = Context(smallest=spacing, count=RADII) if spacing else Context()
    return SegmentationSpec.checked(own | common, "The model")
