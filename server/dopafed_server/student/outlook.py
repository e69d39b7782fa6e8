"""How many of the student's labels will survive the noise, worked out before anything is spent."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from dopafed_common.study.terms import Terms
from dopafed_server.averaging import noise_of_mean

# The right class's lead, in votes for each teacher, when they barely agree, typically, and when they are unanimous.
# docs/distillation.md says where real tasks lie.
_AGREEMENTS = (0.1, 0.3, 1.0)
# Of the way from guessing to being right on every image.
_TOO_LITTLE = 0.4


@dataclass(frozen=True)
class Outlook:
    teachers: float
    """Those expected to have a patient."""
    noise: float
    """On each total, in votes, before any smoothing."""
    least: float
    typical: float
    most: float
    warning: str | None


def outlook(terms: Terms, patients: int | None) -> Outlook:
    distillation, hospitals, classes = terms.distillation, len(terms.hospitals), len(terms.classes)
    assert distillation is not None
    planned = hospitals * distillation.teachers.count
    teachers = planned if patients is None else planned * (1 - (1 - 1 / planned) ** patients)
    noise = left = noise_of_mean(terms, terms.stage("voting"), [hospitals] * terms.stage("voting").rounds)
    if distillation.student_training.smoothing:
        left *= math.sqrt(min(1, (distillation.components + 1) / distillation.pool.images))
    least, typical, most = (_chance_of_winning(teachers * agreement / left, classes) for agreement in _AGREEMENTS)
    warning = None
    if (typical - 1 / classes) / (1 - 1 / classes) < _TOO_LITTLE:
        mend = "Find more patients" if teachers < planned / 2 else "Use more teachers (distillation.teachers)"
        warning = (
            f"The teachers are too few for this budget: with {teachers:,.0f} voting, expect about {typical:.0%} of the "
            f"labels to be correct, where guessing gives {1 / classes:.0%}. {mend}, or raise epsilon."
        )
    return Outlook(teachers, noise, least, typical, most, warning)


def _chance_of_winning(lead: float, classes: int) -> float:
    """That a standard normal with this lead is above all of `classes` − 1 others."""
    points, weights = np.polynomial.hermite_e.hermegauss(128)
    return float(weights @ ndtr(points + lead) ** (classes - 1) / weights.sum())
