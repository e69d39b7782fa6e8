"""Voting: the teachers' votes on the server's public images."""

import math

import numpy as np
from numpy.typing import NDArray

from dopafed_common.inputs.kinds import Input
from dopafed_common.privacy.stage import Neighbours, Stage
from dopafed_common.stages.design import Design, Distillation
from dopafed_common.stages.kind import Recipe, StageKind
from dopafed_common.stages.settings import StageSettings

# docs/distillation.md says how this was chosen.
_WHITENING = 0.75


class VotingStage(StageKind):
    name = "voting"
    product = "a model that has learned from all hospitals' votes"
    neighbours = Neighbours.CHANGES

    def is_in(self, design: Design) -> bool:
        return design.distillation is not None

    def parts(self, design: Design) -> dict[str, int]:
        return {"votes": _distillation(design).pool.images * len(design.classes)}

    def inputs(self, design: Design) -> list[Input]:
        return [_distillation(design).teachers.network(design.model).input]

    def recipe(self, design: Design, asked: StageSettings) -> Recipe:
        share = asked.distillation.share if design.trains else None
        return Recipe(asked.distillation.rounds, vote_bound(_distillation(design).pool.images), share)

    def problem(self, design: Design, stage: Stage) -> str | None:
        distillation, model = _distillation(design), design.model
        student = distillation.student
        specs = student, distillation.teachers.network(model)
        if any((spec.task, spec.what_is_read) != (model.task, model.what_is_read) for spec in specs):
            return "distillation: the student and the teachers should have the model's task, CT window, per and series"
        if student.balanced and not design.balance:
            return "distillation.student: should be balanced only in a study with balance"
        if stage.bound != vote_bound(distillation.pool.images):
            return "stages: the bound of voting does not match the number of public images"
        from_student = student.pin, student.image_size, 2 * student.input.shape[-1]
        if student.pin and from_student != (model.pin, model.image_size, model.centred_features):
            return f"distillation.student: {student.network} should have the model's backbone and image size"
        return None

    def contents(self, design: Design) -> str:
        return "teachers' votes on the public images"

    def facts(self, design: Design, share: float) -> dict[str, str]:
        distillation, model = _distillation(design), design.model
        teachers, pool = distillation.teachers, distillation.pool
        balanced = ", with the rare classes favoured" * distillation.student.balanced
        return {
            "Student": f"{distillation.student.network}, trained by the server on its public images{balanced}",
            "Teachers": f"{teachers.count:,} in each hospital, which they never leave; {teachers.words(model)}, "
            f"on images of {teachers.network(model).image_size} pixels",
            "Public images": f"{pool.images:,} ({pool.size / 1e6:,.1f} MB), which the server sends after approval",
        }


def vote_bound(images: int) -> float:
    """How far one teacher can move the totals: as far as changing its vote on every image."""
    return math.sqrt(2 * images)


def head_variances(variances: NDArray[np.float64]) -> NDArray[np.float64]:
    """The variances that heads give to principal components with these. The server needs them to read the votes."""
    flattened = variances ** (1 - _WHITENING)
    return flattened / flattened.sum()


def _distillation(design: Design) -> Distillation:
    assert design.distillation is not None
    return design.distillation
