"""The evaluation: how the finished classifiers do on one held-out patient, as the mean over their images."""

import hashlib

import numpy as np
from numpy.typing import NDArray

from dopafed_client.contributions.contribution import Contribution, Patient, VectorOf
from dopafed_common.inputs.machine import Machine
from dopafed_common.models.classifier import Classifier
from dopafed_common.stages.table import parted
from dopafed_common.study.terms import Terms


def scores(terms: Terms, machine: Machine) -> Contribution:
    """The vector is groups × classifiers × the tally. A patient in several groups counts in part for each."""
    design = terms.design
    specs, planned, groups = design.classifiers, design.tally, len(design.groups)
    column = list(terms.columns).index(by) if terms.evaluation and (by := terms.evaluation.by) else None

    def answering(query: bytes) -> VectorOf:
        weights, layouts = (parts := parted(query))[: len(specs)], parts[len(specs) :] or [b""] * len(specs)
        if terms.validation and [hashlib.sha256(part).hexdigest() for part in weights] != [terms.validation.sha256]:
            raise ValueError("The model is not the one that the study pins.")
        pairs = zip(specs, weights, strict=True)
        classifiers = [Classifier(spec, terms.classes, part, machine) if part else None for spec, part in pairs]
        tallies = [
            (one.tally(planned) if one else planned).laid_out(own)
            for one, own in zip(classifiers, layouts, strict=True)
        ]

        def vector_of(patient: Patient) -> NDArray[np.float64]:
            sums, counts = np.zeros((groups, len(specs), planned.size)), np.zeros(groups)
            for example in patient.examples:
                counts[group := 0 if column is None else example.groups[column]] += 1
                for place, classifier in enumerate(classifiers):
                    if classifier:  # The study may have lost it.
                        sums[group, place] += classifier.tallied(
                            tallies[place], example.inputs[place], example.target.numpy()
                        )
            for group in np.flatnonzero(counts).tolist():
                for place in (place for place, classifier in enumerate(classifiers) if classifier):
                    sums[group, place] = (
                        counts[group] / patient.size * planned.of_patient(sums[group, place] / counts[group])
                    )
            return sums.ravel()

        return vector_of

    return answering
