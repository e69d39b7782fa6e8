"""The contribution of each stage."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from dopafed_client.contributions.contribution import Contribution, Teach
from dopafed_client.contributions.counts import evaluation, statistics, survey
from dopafed_client.contributions.gradients import Gradients
from dopafed_client.contributions.votes import teaching
from dopafed_common.inputs.machine import Machine
from dopafed_common.study.terms import Terms

OF_PATIENTS: dict[str, Callable[[Terms, Machine], Contribution]] = {
    "survey": survey,
    "statistics": statistics,
    "training": Gradients,
    "evaluation": evaluation,
}
OF_TEACHERS: dict[str, Callable[[Terms, NDArray[np.float32]], Teach]] = {"voting": teaching}
"""These also get the public images."""
