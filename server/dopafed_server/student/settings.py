"""Filling in a plan's distillation. docs/distillation.md says how the defaults were chosen."""

import math

from dopafed_common.models.spec import HeadSpec, ModelSpec, PatchGatSpec, PixelsSpec, StudentSpec
from dopafed_common.stages.voting import Distillation, HeadTeachers, NetworkTeachers, PoolPin, StudentTraining
from dopafed_common.study.plan import Plan

_HEADS_IN_ALL = 3000
_COMPONENTS = 64
_TEACHER_EPOCHS = 20
_MODEL_WEIGHT = 0.5
# By student: how many images it is shown in all, and the fewest and most epochs that this may take.
_SHOWINGS = {
    "patch-gat": (8_000, 2, 60),
    "gat-lite": (80_000, 5, 100),
    "gat": (40_000, 5, 50),
    "cnn": (80_000, 5, 100),
}


def distillation_terms(plan: Plan, model: ModelSpec, pool: PoolPin) -> Distillation:
    asked = plan.distillation
    assert asked is not None
    student: StudentSpec
    if isinstance(model, HeadSpec) and asked.student in (None, "patch-gat"):
        student = PatchGatSpec(
            image_size=model.image_size,
            backbone=model.backbone,
            features=model.features // 2,
            grid=asked.grid,
            ct_window=model.ct_window,
        )
    else:
        network = "gat-lite" if asked.student in (None, "patch-gat") else asked.student
        student = PixelsSpec(network=network, image_size=asked.image_size, ct_window=model.ct_window)

    teachers: HeadTeachers | NetworkTeachers
    if asked.teacher == "head":
        teachers = HeadTeachers(count=asked.teachers or math.ceil(_HEADS_IN_ALL / len(plan.hospitals or [""])))
    else:
        spec = PixelsSpec(network=asked.teacher, image_size=asked.image_size, ct_window=model.ct_window)
        teachers = NetworkTeachers(count=asked.teachers or 1, spec=spec, epochs=asked.teacher_epochs or _TEACHER_EPOCHS)

    showings, fewest, most = _SHOWINGS[student.network]
    default_weight = _MODEL_WEIGHT if plan.trains else 0.0
    lessons = StudentTraining(
        labels=asked.labels,
        smoothing=asked.smoothing,
        threshold=asked.threshold,
        model_weight=default_weight if asked.model_weight is None else asked.model_weight,
        epochs=asked.epochs or min(max(round(showings / pool.images), fewest), most),
    )
    return Distillation(pool=pool, teachers=teachers, components=_COMPONENTS, student=student, lessons=lessons)
