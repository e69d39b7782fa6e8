"""The survey: a patient counts once in each table. One whose examples differ counts in part for each."""

import numpy as np
from numpy.typing import NDArray

from dopafed_client.contributions.contribution import Contribution, Example, VectorOf, require_no_query
from dopafed_common.inputs.machine import Machine
from dopafed_common.stages.table import SURVEY
from dopafed_common.study.terms import Terms


def survey(terms: Terms, machine: Machine) -> Contribution:
    task, sizes = terms.model.task, list(SURVEY.parts(terms.design).values())
    scales = np.repeat(SURVEY.scales(terms.design), sizes)

    def row_of(example: Example) -> NDArray[np.float64]:
        tables = (np.arange(size) == group for size, group in zip(sizes[2:], example.groups, strict=True))
        return scales * np.concatenate([[1], task.survey_row(example.target.numpy(), len(terms.classes)), *tables])

    def answering(query: bytes) -> VectorOf:
        require_no_query(query)
        return lambda patient: patient.mean(row_of)

    return answering
