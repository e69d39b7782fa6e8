"""The earlier study's model that a plan begins from, or validates. It decides the classes, the task and the network."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from dopafed_common.errors import UserError, listed
from dopafed_common.models.description import read_private_model
from dopafed_common.models.families import FAMILIES
from dopafed_common.models.spec import ModelSpec
from dopafed_common.reports.folder import MODEL, RESULT, STUDENT, STUDY, read_result, read_study
from dopafed_common.stages.design import Validation
from dopafed_common.study.plan import Plan


@dataclass(frozen=True)
class EarlierModel:
    spec: ModelSpec
    classes: list[str]
    content: bytes

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.content).hexdigest()


def earlier_model(plan: Plan) -> EarlierModel | None:
    given = plan.validates or plan.training.start_from
    if given is None:
        return None
    folder, key = Path(given), "evaluation.validate" if plan.validates else "training.start_from"
    if not (folder / MODEL).is_file():
        cause = (
            "has only a student, which hospitals cannot train or validate"
            if (folder / STUDENT).exists()
            else f"has no {MODEL}"
        )
        raise UserError(f"{key}: {folder} {cause}. Give the folder of a finished run with a model.")
    description, content = read_private_model(folder / MODEL)
    if description.model.kind not in FAMILIES:
        raise UserError(f"{key}: {folder / MODEL} is a student, which no study can take.")
    if not plan.validates and (description.model.thresholds or description.model.calibration):
        raise UserError(f"{key}: this model has thresholds or a calibration of its own. Give the run that it is from.")
    return EarlierModel(cast(ModelSpec, description.model), description.classes, content)


def validation_of(plan: Plan, model: EarlierModel | None, identities: Mapping[str, str]) -> Validation | None:
    """A hospital counts as one that trained the model if its key or its name was in a round that made the model."""
    if not (model and plan.validates):
        return None
    folder = Path(plan.validates)
    theirs = read_study(folder).terms
    result = read_result(folder) if (folder / RESULT).exists() else None
    if theirs.validation:
        before = ((result and result.validation) or theirs.validation).trained_at
    else:
        names = result.contributors("statistics", "training") if result else set(theirs.hospitals)
        before = [one for name, key in theirs.hospitals.items() if name in names for one in (name, key)]
    return Validation(
        sha256=model.sha256,
        trained_at=[name for name, key in identities.items() if {name, key} & set(before)],
        has_earlier_studies=bool(theirs.validation or theirs.start_from),
    )


def continued(plan: Plan) -> Plan:
    """The plan with what the earlier model decides filled in. A setting that contradicts the model is refused."""
    earlier = earlier_model(plan)
    if earlier is None:
        return plan
    asked, settings = plan.model.model_dump(exclude_defaults=True), earlier.spec.settings
    problems = [
        f"model.{key} is {value!r}, and the earlier model has {settings.get(key)!r}; remove it"
        for key, value in asked.items()
        if value != settings.get(key)
    ]
    if plan.classes not in (None, earlier.classes):
        problems.append(f"classes should be the earlier model's, in its order: {', '.join(earlier.classes)}")
    theirs = earlier.spec.task
    if plan.task.spelling and plan.task.name != theirs.name:
        problems.append(f"the study's task is {plan.task.name}, and the earlier model's is {theirs.name}")
    else:
        problems += [
            f"{key} is {value!r}, and the earlier model has {theirs.spelling.get(key)!r}; remove it"
            for key, value in plan.task.spelling.items()
            if value != theirs.spelling.get(key)
        ]
    if problems:
        raise listed(f"The study does not fit the model in {plan.validates or plan.training.start_from}:", problems)
    changes = {f"model.{key}": value for key, value in settings.items()}
    if plan.validates and (Path(plan.validates) / STUDY).exists():
        changes["ordered"] = read_study(Path(plan.validates)).terms.ordered or None
    return plan.changed({**changes, **earlier.spec.task.spelling, "classes": earlier.classes})
