"""Planning a distillation: its defaults, and how many of its labels will survive the noise.

Both are worked out before anything is spent. bench/student_line.py says how the defaults were chosen.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from dopafed_common.errors import UserError
from dopafed_common.models.families import ON_PIXELS, STUDENTS
from dopafed_common.models.spec import BagGatSpec, BagHeadSpec, ModelSpec, PatchGatSpec, PixelsSpec, StudentSpec
from dopafed_common.stages.design import Distillation, HeadTeachers, NetworkTeachers, PoolPin, StudentTraining
from dopafed_common.study.guarantee import noise_of_mean
from dopafed_common.study.plan import Plan
from dopafed_common.study.terms import Terms

_HEADS_IN_ALL = 3000  # Five unanimous teachers would need ε = 80 to label 320 images 90% correctly.
_MAX_IMAGES_BY_SIMILARITY = 16
_COMPONENTS = 64
_TEACHER_EPOCHS = 20
_MODEL_WEIGHT = 0.5


def distillation_terms(plan: Plan, model: ModelSpec, pool: PoolPin) -> Distillation:
    """Return the plan's distillation with every default filled in."""
    asked = plan.distillation
    assert asked is not None
    student: StudentSpec
    common = {**model.what_is_read, **model.task.spelling, "balanced": model.balanced}
    takes = STUDENTS[asked.student].takes if asked.student else None
    if isinstance(model, BagHeadSpec) and takes in (None, "bags"):
        same = {key: getattr(model, key) for key in ("image_size", "backbone", "features", "layers", "max_instances")}
        student = BagGatSpec(**same, **common)
    elif takes == "bags":
        raise UserError(f"distillation.student: {asked.student} needs a frozen backbone with soft-max pooling.")
    elif model.pin and takes != "pixels":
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
        # Without smoothing the largest total wins, and by similarity that is nearly always the commonest class's.
        teachers = HeadTeachers(count=count, by_likeness=_MAX_IMAGES_BY_SIMILARITY if asked.smoothing else None)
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


# The right class's margin, in votes for each teacher, when they barely agree, typically, and when they are unanimous.
# On their training splits, fracture X-rays and COVID-19 CT are like the first, and malaria cells like the last.
_AGREEMENTS = (0.1, 0.3, 1.0)
# Labels are too poor below this share of the way from guessing to being right on every image.
_TOO_LITTLE = 0.4


@dataclass(frozen=True)
class Outlook:
    """The expected share of correct labels if the teachers barely agree, agree as usual, or are unanimous."""

    teachers: float
    """How many teachers are expected to have a patient."""
    noise: float
    """The standard deviation of each total's noise, in votes, before any smoothing."""
    least: float
    typical: float
    most: float
    warning: str | None


def outlook(terms: Terms, patients: int | None) -> Outlook:
    """Return what to expect of a study's votes. Without `patients`, every teacher is taken to have some."""
    distillation, hospitals, classes = terms.distillation, len(terms.hospitals), len(terms.classes)
    assert distillation is not None
    planned = hospitals * distillation.teachers.count
    teachers = planned if patients is None else planned * (1 - (1 - 1 / planned) ** patients)
    noise = left = noise_of_mean(terms, terms.stage("voting"), [hospitals] * terms.stage("voting").rounds)
    if distillation.student_training.smoothing:
        left *= math.sqrt(min(1, (distillation.components + 1) / distillation.pool.images))
    least, typical, most = (_win_probability(teachers * agreement / left, classes) for agreement in _AGREEMENTS)
    warning = None
    if (typical - 1 / classes) / (1 - 1 / classes) < _TOO_LITTLE:
        fix = "Find more patients" if teachers < planned / 2 else "Use more teachers (distillation.teachers)"
        warning = (
            f"The teachers are too few for this budget: with {teachers:,.0f} voting, expect about {typical:.0%} of the "
            f"labels to be correct, where guessing gives {1 / classes:.0%}. {fix}, or raise epsilon."
        )
    return Outlook(teachers, noise, least, typical, most, warning)


def _win_probability(margin: float, classes: int) -> float:
    """Return the probability that a standard normal with this margin is above all of `classes` − 1 others."""
    points, weights = np.polynomial.hermite_e.hermegauss(128)
    return float(weights @ ndtr(points + margin) ** (classes - 1) / weights.sum())
