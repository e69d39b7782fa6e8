"""Where a release gets its vectors: one for each patient, or for each teacher.

A vector source takes a round's query, and then yields the vectors of those who were sampled. It promises that a vector
is a function of the query and of its own patient's records, to the last bit. The sources here keep that promise by
handing a contribution one patient, or one teacher's patients, at a time. `batches` has the two that work otherwise. A
patient on whom the computation fails counts as zero, and only the operator is told.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from dopafed_client.boundary.cohort import Cohort
from dopafed_client.boundary.faults import tell_operator
from dopafed_client.contributions.contribution import Ballot, Contribution, Example, Patient, Teach, require_no_query
from dopafed_common.display import TEACHERS, Progress, silent
from dopafed_common.privacy.assignment import teacher_of
from dopafed_common.privacy.integers import Block, Products


class VectorSource(Protocol):
    """The vectors of one stage at one hospital."""

    @property
    def size(self) -> int:
        """The number of patients, or of teachers."""

    def take_query(self, query: bytes) -> None:
        """Accept the round's query, or raise UserError or ValueError, without looking at any patient.

        It raises RunError if the machine cannot do the work.
        """

    def vectors(self, chosen: NDArray[np.intp]) -> Iterator[Block]:
        """Yield blocks of rows, with exactly one row for each index in `chosen`. `release` clips them.

        A row is the same to the last bit whoever else is chosen, or is in the hospital at all. A block may be
        overwritten once the next is asked for.
        """


class ExcludingSource(VectorSource, Protocol):
    """A vector source from which patients can be removed while a study runs."""

    def leave_out(self, excluded: Set[str]) -> None:
        """From now on, yield what the source would yield without the patients who have these pseudonyms."""


def vectors_of(source: VectorSource, chosen: NDArray[np.intp]) -> Iterator[Block]:
    """Yield the source's vectors, and leave out only those of the patients on whom it fails.

    After a failure, the remaining patients are taken one at a time. A vector is the same alone as in a batch.
    """
    done = 0
    try:
        for block in source.vectors(chosen):
            done += len(block.left if isinstance(block, Products) else block)
            yield block
    except Exception:
        for place in range(done, len(chosen)):
            yield from _vector_alone(source, chosen[place : place + 1])


def _vector_alone(source: VectorSource, patient: NDArray[np.intp]) -> list[Block]:
    try:
        return list(source.vectors(patient))
    except Exception as error:  # Whether this hospital answers must not depend on its data.
        tell_operator("vector", repr(error))
        return []


class PatientSource:
    """Hands a contribution one patient at a time. Each of `cohorts` has the same patients, as another kind of input."""

    def __init__(self, cohorts: Sequence[Cohort], contribution: Contribution, dimension: int) -> None:
        self.size = len(cohorts[0].groups)
        self._cohorts = cohorts
        self._contribution = contribution
        self._dimension = dimension

    def take_query(self, query: bytes) -> None:
        self._vector_of = self._contribution(query)

    def vectors(self, chosen: NDArray[np.intp]) -> Iterator[Block]:
        for patient in chosen:
            places, identity = self._cohorts[0].groups[patient], self._cohorts[0].identities[patient]
            vector = self._vector_of(Patient(identity, len(places), map(self._example, places)))
            yield np.asarray(vector, np.float64).reshape(1, self._dimension)

    def _example(self, place: int) -> Example:
        """Return a copy of one example. A kernel may round by a tensor's alignment, and torch aligns new ones alike."""
        inputs = [cohort.inputs[place].clone() for cohort in self._cohorts]
        first = self._cohorts[0]
        return Example(inputs, first.labels[place].clone(), first.subgroups[place] if first.subgroups else ())


class RemainingSource:
    """Another source without its excluded patients. Nothing is prepared again, so the next round is not late."""

    def __init__(self, source: VectorSource, cohorts: Sequence[Cohort]) -> None:
        self._source = source
        self._cohorts = cohorts
        self._remaining = np.arange(source.size)

    @property
    def size(self) -> int:
        return len(self._remaining)

    def leave_out(self, excluded: Set[str]) -> None:
        gone = set().union(*(cohort.erase(excluded) for cohort in self._cohorts))
        groups = self._cohorts[0].groups
        self._remaining = np.array([one for one in self._remaining if gone.isdisjoint(groups[one])], np.intp)

    def take_query(self, query: bytes) -> None:
        self._source.take_query(query)

    def vectors(self, chosen: NDArray[np.intp]) -> Iterator[Block]:
        return self._source.vectors(self._remaining[chosen])


class TeacherSource:
    """The teachers' votes. A keyed hash gives each patient to one teacher, and no other teacher sees their images."""

    def __init__(
        self, cohort: Cohort, teach: Teach, teachers: int, key: bytes, dimension: int, progress: Progress = silent
    ) -> None:
        self.size = teachers
        self._dimension = dimension
        self._cohort = cohort
        self._teach = teach
        self._places: dict[int, list[int]] = defaultdict(list)
        for identity, group in zip(cohort.identities, cohort.groups, strict=True):
            self._places[teacher_of(identity, key, teachers)] += group
        self._ballots: dict[int, Ballot] = {}
        for teacher in range(teachers):
            progress(TEACHERS, teacher, teachers)
            self._train(teacher)
        progress(TEACHERS, teachers, teachers)

    def leave_out(self, excluded: Set[str]) -> None:
        """Erase these patients, and train each teacher again that has learned from any of them."""
        gone = self._cohort.erase(excluded)
        for teacher, own in self._places.items():
            if not gone.isdisjoint(own):
                own[:] = [place for place in own if place not in gone]
                self._train(teacher)

    def _train(self, teacher: int) -> None:
        self._ballots.pop(teacher, None)
        own = self._places[teacher]
        if own:
            try:
                self._ballots[teacher] = self._teach(self._cohort.inputs[own], self._cohort.labels[own], teacher)
            except Exception as error:  # Whether this hospital answers must not depend on its data.
                tell_operator("teacher", repr(error))

    def take_query(self, query: bytes) -> None:
        require_no_query(query)

    def vectors(self, chosen: NDArray[np.intp]) -> Iterator[Block]:
        """Yield each chosen teacher's votes. A teacher without patients abstains."""
        for teacher in chosen:
            ballot = self._ballots.get(int(teacher))
            votes = ballot() if ballot else np.zeros(self._dimension)
            yield np.asarray(votes, np.float64).reshape(1, self._dimension)
