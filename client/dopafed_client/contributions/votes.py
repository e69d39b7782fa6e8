"""The voting stage: one vector for each teacher. A patient belongs to one teacher, and no other sees their images."""

import hmac
import logging
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from dopafed_client.boundary.cohort import Cohort
from dopafed_client.contributions.head_teachers import Ballot, Heads
from dopafed_client.contributions.overlap import report_own_images
from dopafed_common.progress import TEACHERS, Progress, silent
from dopafed_common.stages.voting import NetworkTeachers
from dopafed_common.study.terms import Terms
from dopafed_common.wire.messages import Refusal, Refused

log = logging.getLogger(__name__)


class Votes:
    def __init__(
        self, cohort: Cohort, pool: NDArray[np.float32], terms: Terms, key: bytes, progress: Progress = silent
    ) -> None:
        assert terms.distillation is not None
        teachers, classes = terms.distillation.teachers, len(terms.classes)
        self.size = teachers.count
        self._dimension = len(pool) * classes
        if isinstance(teachers, NetworkTeachers):
            from dopafed_client.contributions.network_teachers import Networks  # torch-geometric is slow to import.

            teach = Networks(pool, teachers, classes).teach
        else:
            teach = Heads(pool, terms.distillation.components, classes).teach

        places: dict[int, list[int]] = defaultdict(list)
        for identity, group in zip(cohort.identities, cohort.groups, strict=True):
            places[teacher_of(identity, key, teachers.count)] += group
        self._ballots: dict[int, Ballot] = {}
        for teacher in range(teachers.count):
            progress(TEACHERS, teacher, teachers.count)
            if own := places[teacher]:
                try:
                    self._ballots[teacher] = teach(cohort.inputs[own], cohort.labels[own], seed=teacher)
                except Exception as error:  # Whether this hospital answers must not depend on its data.
                    log.warning("A teacher could not be trained, and abstains: %r", error)
        progress(TEACHERS, teachers.count, teachers.count)
        report_own_images(cohort, pool)

    def take_query(self, query: bytes) -> None:
        if query:
            raise Refused(Refusal.MALFORMED)

    def vectors(self, chosen: NDArray[np.intp]) -> Iterator[NDArray[np.float64]]:
        """A teacher without patients abstains."""
        for teacher in chosen:
            ballot = self._ballots.get(int(teacher))
            yield ballot().reshape(1, -1) if ballot else np.zeros((1, self._dimension))


def teacher_of(identity: str, key: bytes, teachers: int) -> int:
    """It depends on no other patient, so one more moves nobody else."""
    return int.from_bytes(hmac.digest(key, b"teacher " + identity.encode(), "sha256")) % teachers
