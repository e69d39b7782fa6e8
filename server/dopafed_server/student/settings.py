"""Filling in a plan's distillation. docs/distillation.md says how the defaults were chosen."""

import math

from dopafed_common.models.spec import ModelSpec, PatchGatSpec, PixelsSpec, StudentSpec
from dopafed_common.models.student_kinds import ON_PIXELS, STUDENTS
from dopafed_common.stages.design import Distillation, HeadTeachers, NetworkTeachers, PoolPin, StudentTraining
from dopafed_common.study.plan import Plan

_HEADS_IN_ALL = 3000
_BY_LIKENESS = 16
_COMPONENTS = 64
_TEACHER_EPOCHS = 20
_MODEL_WEIGHT = 0.5


def distillation_terms(plan: Plan, model: ModelSpec, pool: PoolPin) -> Distillation:
    asked = plan.distillation
    assert asked is not None
    student: StudentSpec
    common = {**model.what_is_read, **model.task.spelling, "balanced": model.balanced}
    if model.pin and (asked.student is None or STUDENTS[asked.student].takes_tokens):
        student = PatchGatSpec(
            image_size=model.image_size,
            backbone=model.pin,
            features=model.centred_features // 2,
            grid=asked.grid,
            **common,
        )
    else:
        network = asked.student or ON_PIXELS
        student = PixelsSpec(network=network, image_size=asked.image_size, **common)

    teachers: HeadTeachers | NetworkTeachers
    if asked.teacher == "head":
        count = asked.teachers or math.ceil(_HEADS_IN_ALL / len(plan.hospitals or [""]))
        # Without smoothing the largest total wins, and by likeness that is nearly always the commonest class's.
        teachers = HeadTeachers(count=count, by_likeness=_BY_LIKENESS if asked.smoothing else None)
    else:
        spec = PixelsSpec(network=asked.teacher, image_size=asked.image_size, **model.what_is_read)
        teachers = NetworkTeachers(count=asked.teachers or 1, spec=spec, epochs=asked.teacher_epochs or _TEACHER_EPOCHS)

    default_weight = _MODEL_WEIGHT if plan.trains else 0.0
    training = StudentTraining(
        labels=asked.labels,
        smoothing=asked.smoothing,
        threshold=asked.threshold,
        model_weight=default_weight if asked.model_weight is None else asked.model_weight,
        epochs=asked.epochs or STUDENTS[student.network].epochs(pool.images),
    )
    return Distillation(pool=pool, teachers=teachers, components=_COMPONENTS, student=student, lessons=training)
