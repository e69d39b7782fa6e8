"""The evaluation stage: how the finished classifiers do on one held-out patient, as the mean over their images."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray

from dopafed_client.boundary.cohort import Cohort, Places
from dopafed_common.errors import UserError
from dopafed_common.inputs.machine import Machine
from dopafed_common.models.classifier import Classifier
from dopafed_common.stages.evaluation import parted
from dopafed_common.study.terms import Terms
from dopafed_common.wire.messages import Refusal, Refused


class Scores:
    def __init__(self, cohorts: list[Cohort], terms: Terms, machine: Machine | None = None) -> None:
        """`cohorts` has the same patients as each of the study's classifiers takes them."""
        self.size = len(cohorts[0].groups)
        self._cohorts = cohorts
        self._terms = terms
        self._machine = machine
        self._classifiers: list[Classifier | None] = []

    def take_query(self, query: bytes) -> None:
        try:
            pairs = zip(self._terms.classifiers, parted(query), strict=True)
            self._classifiers = [
                Classifier(spec, self._terms.classes, part, self._machine) if part else None for spec, part in pairs
            ]
        except (UserError, ValueError):
            raise Refused(Refusal.MALFORMED) from None

    def vectors(self, chosen: NDArray[np.intp]) -> Iterator[NDArray[np.float64]]:
        # One image at a time: a last bit that depended on the batch could move another patient to the next bin.
        pairs = zip(self._cohorts, self._classifiers, strict=True)
        parts = [cohort.means(chosen, partial(self._of_image, cohort, classifier), 1) for cohort, classifier in pairs]
        return (np.concatenate(blocks, axis=1) for blocks in zip(*parts, strict=True))

    def _of_image(self, cohort: Cohort, classifier: Classifier | None, place: Places) -> NDArray[np.float64]:
        tally = self._terms.tally
        if classifier is None:
            return np.zeros((1, tally.size))
        probabilities = classifier.classify(cohort.inputs[place].numpy())
        (label,) = cohort.labels[place].numpy()
        return tally.of_image(
            probabilities[0], classifier.decide(probabilities)[0], classifier.guess, np.asarray(label)
        )[None]
