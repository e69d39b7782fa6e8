"""The contribution of each stage."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from dopafed_client.contributions.contribution import Contribution, Teach
from dopafed_client.contributions.gradients import Gradients
from dopafed_client.contributions.outlines import outline_gradients
from dopafed_client.contributions.scores import scores
from dopafed_client.contributions.statistics import statistics
from dopafed_client.contributions.survey import survey
from dopafed_client.contributions.votes import teaching
from dopafed_common.inputs.machine import Machine
from dopafed_common.study.terms import Terms


def _gradients(terms: Terms, machine: Machine) -> Contribution:
    return outline_gradients(spec) if (spec := terms.model.outlines) else Gradients(terms, machine)


OF_PATIENTS: dict[str, Callable[[Terms, Machine], Contribution]] = {
    "survey": survey,
    "statistics": statistics,
    "training": _gradients,
    "evaluation": scores,
}
OF_TEACHERS: dict[str, Callable[[Terms, NDArray[np.float32]], Teach]] = {"voting": teaching}
"""These also get the public images."""
