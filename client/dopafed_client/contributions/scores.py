"""The evaluation: how the finished classifiers do on one held-out patient, as the mean over their images."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from dopafed_client.contributions.contribution import Contribution, Example, VectorOf
from dopafed_common.inputs.machine import Machine
from dopafed_common.models.classifier import Classifier
from dopafed_common.stages.evaluation import parted
from dopafed_common.study.terms import Terms


def scores(terms: Terms, machine: Machine) -> Contribution:
    specs, tally = terms.design.classifiers, terms.design.tally

    def part_of(classifier: Classifier | None, image: Tensor, target: Tensor) -> NDArray[np.float64]:
        if classifier is None:  # The study has lost it.
            return np.zeros(tally.size)
        return classifier.tallied(tally, image, target.numpy())

    def answering(query: bytes) -> VectorOf:
        pairs = zip(specs, parted(query), strict=True)
        classifiers = [Classifier(spec, terms.classes, part, machine) if part else None for spec, part in pairs]

        def row_of(example: Example) -> NDArray[np.float64]:
            images = zip(classifiers, example.inputs, strict=True)
            return np.concatenate([part_of(classifier, image, example.target) for classifier, image in images])

        return lambda patient: tally.of_patient(patient.mean(row_of))

    return answering
