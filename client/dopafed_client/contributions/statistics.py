"""The statistics: a patient's shares of the classes and, if the study needs it, what their images are like."""

import numpy as np
from numpy.typing import NDArray

from dopafed_client.contributions.contribution import Contribution, Example, VectorOf, require_no_query
from dopafed_common.inputs.kinds import descriptor
from dopafed_common.inputs.machine import Machine
from dopafed_common.stages.table import STATISTICS
from dopafed_common.study.terms import Terms


def statistics(terms: Terms, machine: Machine) -> Contribution:
    task, kind, scales = terms.model.task, terms.model.fixed_input, STATISTICS.scales(terms.design)

    def row_of(example: Example) -> NDArray[np.float64]:
        parts: dict[str, NDArray[np.floating]] = {"counts": task.counts(example.target.numpy(), len(terms.classes))}
        if "features" in scales:
            parts["features"] = kind.mean_features(example.inputs[0].numpy())
        if "descriptor" in scales:
            parts["descriptor"] = descriptor(kind, example.inputs[0].numpy())
        if "field_of_view" in scales:
            parts["field_of_view"] = example.inputs[1].numpy()
        return np.concatenate([scale * parts[name] for name, scale in scales.items()])

    def answering(query: bytes) -> VectorOf:
        require_no_query(query)
        return lambda patient: patient.mean(row_of)

    return answering
