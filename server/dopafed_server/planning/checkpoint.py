"""A study's first weights: an earlier study's model, or a file for SqueezeNet. Hospitals get them in each query."""

import hashlib
import io
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from dopafed_common.errors import UserError
from dopafed_common.models.squeezenet import SqueezeFeatures
from dopafed_common.study.plan import Plan
from dopafed_common.tasks.task import CLASS_WEIGHTS, PRIOR
from dopafed_server.planning.earlier import earlier_model

_WHERE = "The standard one is https://download.pytorch.org/models/squeezenet1_1-b8a52dc0.pth"
_LARGEST = 2**26


@dataclass(frozen=True)
class Checkpoint:
    sha256: str
    weights: dict[str, Tensor]
    """Without ImageNet's classifier, and without what a study sets from its own class counts."""
    content: bytes = b""
    """An earlier model's whole file."""


def checkpoint_of(plan: Plan) -> Checkpoint | None:
    earlier = earlier_model(plan)
    if earlier:
        saved = safetensors.torch.load(earlier.content)
        return Checkpoint(
            earlier.sha256, {name: saved[name] for name in saved.keys() - {PRIOR, CLASS_WEIGHTS}}, earlier.content
        )
    if plan.model.checkpoint is None:
        return None
    path = Path(plan.model.checkpoint)
    if not path.is_file():
        raise UserError(f"There is no checkpoint at {path}. {_WHERE}")
    if path.stat().st_size > _LARGEST:
        raise UserError(f"{path} is too large for a checkpoint of SqueezeNet 1.1. {_WHERE}")
    content = path.read_bytes()
    try:
        is_safetensors = content[8:9] == b"{"
        given = dict(
            safetensors.torch.load(content)
            if is_safetensors
            else torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
        )
    except Exception:  # Each reader has many kinds of error, and torch's would advise running the file's code.
        raise UserError(f"{path} is damaged, or is not a file of weights alone. {_WHERE}") from None
    weights = {}
    for name, wanted in SqueezeFeatures().state_dict(prefix="features.").items():
        found = given.get(name)
        if not isinstance(found, Tensor) or found.shape != wanted.shape or not found.float().isfinite().all():
            raise UserError(
                f"{path} is not a checkpoint of SqueezeNet 1.1: its {name} is missing, has another shape or is not "
                f"finite. {_WHERE}"
            )
        weights[name] = found.float()
    return Checkpoint(hashlib.sha256(content).hexdigest(), weights)
