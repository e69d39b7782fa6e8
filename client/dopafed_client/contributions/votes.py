"""Voting: how a teacher is trained. It sees its own patients and the public images."""

import numpy as np
from numpy.typing import NDArray

from dopafed_client.contributions.contribution import Teach
from dopafed_client.contributions.head_teachers import Heads
from dopafed_common.stages.design import NetworkTeachers
from dopafed_common.study.terms import Terms


def teaching(terms: Terms, pool: NDArray[np.float32]) -> Teach:
    assert terms.distillation is not None
    teachers, classes = terms.distillation.teachers, len(terms.classes)
    if isinstance(teachers, NetworkTeachers):
        from dopafed_client.contributions.network_teachers import Networks  # torch-geometric is slow to import.

        return Networks(pool, teachers, classes).teach
    return Heads(pool, terms.distillation.components, classes, teachers.by_likeness).teach
