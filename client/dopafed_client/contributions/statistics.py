"""The statistics: a patient's shares of the classes and, if the study needs it, their mean feature or field of view."""

import numpy as np
from numpy.typing import NDArray

from dopafed_client.contributions.contribution import Contribution, Example, VectorOf, require_no_query
from dopafed_common.inputs.machine import Machine
from dopafed_common.stages.table import STATISTICS
from dopafed_common.study.terms import Terms


def statistics(terms: Terms, machine: Machine) -> Contribution:
    task, classes, (kind,) = terms.model.task, len(terms.classes), STATISTICS.inputs(terms.design)
    count_scale, feature_scale = STATISTICS.scales(terms.design)

    def row_of(example: Example) -> NDArray[np.float64]:
        counts = count_scale * task.counts(example.target.numpy(), classes)
        if not feature_scale:
            return counts
        return np.concatenate([counts, feature_scale * kind.mean_features(example.inputs[0].numpy())])

    def answering(query: bytes) -> VectorOf:
        require_no_query(query)
        return lambda patient: patient.mean(row_of)

    return answering
