"""The weights that a study begins from, or validates: an earlier study's model, or a checkpoint of SqueezeNet.

An earlier model also decides the classes, the task and the network. The study pins the file by its hash, and the
hospitals get the weights in each query.
"""

import hashlib
import io
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import safetensors.torch
import torch
from torch import Tensor

from dopafed_common.errors import UserError, listed
from dopafed_common.models.description import read_private_model
from dopafed_common.models.families import FAMILIES
from dopafed_common.models.networks import SqueezeFeatures
from dopafed_common.models.spec import ModelSpec
from dopafed_common.reports.folder import MODEL, RESULT, STUDENT, STUDY, read_result, read_study
from dopafed_common.stages.design import Validation
from dopafed_common.study.plan import Plan
from dopafed_common.tasks.task import CLASS_WEIGHTS, PRIOR


@dataclass(frozen=True)
class EarlierModel:
    """A finished run's model, with its whole file."""

    spec: ModelSpec
    classes: list[str]
    content: bytes

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.content).hexdigest()


def earlier_model(plan: Plan) -> EarlierModel | None:
    """Return the model that a plan starts from or validates, or None. Refuse one that no study can take."""
    given = plan.validates or plan.training.start_from
    if given is None:
        return None
    folder, key = Path(given), "evaluation.validate" if plan.validates else "training.start_from"
    if not (folder / MODEL).is_file():
        cause = f"has no {MODEL}"
        if (folder / STUDENT).exists():
            cause = "has only a student, which hospitals cannot train or validate"
        raise UserError(f"{key}: {folder} {cause}. Give the folder of a finished run with a model.")
    description, content = read_private_model(folder / MODEL)
    if description.model.kind not in FAMILIES:
        raise UserError(f"{key}: {folder / MODEL} is a student, which no study can take.")
    if not plan.validates and (description.model.thresholds or description.model.calibration):
        raise UserError(f"{key}: this model has thresholds or a calibration of its own. Give the run that it is from.")
    return EarlierModel(cast(ModelSpec, description.model), description.classes, content)


def validation_of(plan: Plan, model: EarlierModel | None, identities: Mapping[str, str]) -> Validation | None:
    """Return what a study says of the model that it validates, or None if it validates none.

    A hospital counts as one that trained the model if its key or its name was in a round that made the model. One that
    has changed both goes unrecognised, and so do patients whom two hospitals share.
    """
    if not (model and plan.validates):
        return None
    folder = Path(plan.validates)
    theirs = read_study(folder).terms
    result = read_result(folder) if (folder / RESULT).exists() else None
    if theirs.validation:
        before = (result.validation if result and result.validation else theirs.validation).trained_at
    else:
        names = result.contributors("statistics", "training") if result else set(theirs.hospitals)
        before = [one for name, key in theirs.hospitals.items() if name in names for one in (name, key)]
    return Validation(
        sha256=model.sha256,
        trained_at=[name for name, key in identities.items() if {name, key} & set(before)],
        has_earlier_studies=bool(theirs.validation or theirs.start_from),
    )


def continued(plan: Plan) -> Plan:
    """Return the plan with what the earlier model decides filled in. Refuse a setting that contradicts the model."""
    earlier = earlier_model(plan)
    if earlier is None:
        return plan
    asked, settings = plan.model.model_dump(exclude_defaults=True), earlier.spec.settings
    problems = _contradictions(asked, settings, "model.")
    if plan.classes not in (None, earlier.classes):
        problems.append(f"classes should be the earlier model's, in its order: {', '.join(earlier.classes)}")
    theirs = earlier.spec.task
    if plan.task.spelling and plan.task.name != theirs.name:
        problems.append(f"the study's task is {plan.task.name}, and the earlier model's is {theirs.name}")
    else:
        problems += _contradictions(plan.task.spelling, theirs.spelling)
    if problems:
        raise listed(f"The study does not fit the model in {plan.validates or plan.training.start_from}:", problems)
    changes = {f"model.{key}": value for key, value in settings.items()}
    if plan.validates and (Path(plan.validates) / STUDY).exists():
        changes["ordered"] = read_study(Path(plan.validates)).terms.ordered or None
    return plan.changed({**changes, **earlier.spec.task.spelling, "classes": earlier.classes})


def _contradictions(asked: Mapping[str, Any], earlier: Mapping[str, Any], table: str = "") -> list[str]:
    return [
        f"{table}{key} is {value!r}, and the earlier model has {earlier.get(key)!r}; remove it"
        for key, value in asked.items()
        if value != earlier.get(key)
    ]


_WHERE = "The standard one is https://download.pytorch.org/models/squeezenet1_1-b8a52dc0.pth"
_MAX_CHECKPOINT_BYTES = 2**26


@dataclass(frozen=True)
class Checkpoint:
    """A study's first weights, and the hash of their file."""

    sha256: str
    weights: dict[str, Tensor]
    """The tensors, without ImageNet's classifier, and without what a study sets from its own class counts."""
    content: bytes = b""
    """An earlier model's whole file."""


def checkpoint_of(plan: Plan) -> Checkpoint | None:
    """Return the first weights that a plan names, or None if it starts from none."""
    earlier = earlier_model(plan)
    if earlier:
        saved = safetensors.torch.load(earlier.content)
        kept = {name: saved[name] for name in saved.keys() - {PRIOR, CLASS_WEIGHTS}}
        return Checkpoint(earlier.sha256, kept, earlier.content)
    if plan.model.checkpoint is None:
        return None
    path = Path(plan.model.checkpoint)
    if not path.is_file():
        raise UserError(f"There is no checkpoint at {path}. {_WHERE}")
    if path.stat().st_size > _MAX_CHECKPOINT_BYTES:
        raise UserError(f"{path} is too large for a checkpoint of SqueezeNet 1.1. {_WHERE}")
    content = path.read_bytes()
    try:
        if content[8:9] == b"{":
            given = safetensors.torch.load(content)
        else:
            given = dict(torch.load(io.BytesIO(content), map_location="cpu", weights_only=True))
    except Exception:  # Each reader has many kinds of error, and torch's would advise running the file's code.
        raise UserError(f"{path} is damaged, or is not a file of weights alone. {_WHERE}") from None
    weights = {}
    for name, expected in SqueezeFeatures().state_dict(prefix="features.").items():
        found = given.get(name)
        if not isinstance(found, Tensor) or found.shape != expected.shape or not found.float().isfinite().all():
            raise UserError(
                f"{path} is not a checkpoint of SqueezeNet 1.1: its {name} is missing, has another shape or is not "
                f"finite. {_WHERE}"
            )
        weights[name] = found.float()
    return Checkpoint(hashlib.sha256(content).hexdigest(), weights)
