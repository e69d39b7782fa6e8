"""A hospital's approved examples in memory, by patient. In a study by image or exam, each is its own patient."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dopafed_client.boundary.faults import Presence, tell_operator
from dopafed_client.boundary.file_list import FileList
from dopafed_client.boundary.pseudonyms import pseudonym
from dopafed_common.data.limits import ImageError
from dopafed_common.display import Progress
from dopafed_common.inputs.reader import Input, InputReader
from dopafed_common.privacy.stage import Unit
from dopafed_common.tasks.task import Task

Places = NDArray[np.intp]
"""The indices of some examples in a cohort's `inputs`."""


@dataclass(frozen=True)
class Cohort:
    """The examples that one stage reads, as one kind of input, and which patient each belongs to."""

    inputs: Tensor
    labels: Tensor
    """Each input's label, as the study's task encodes it."""
    groups: list[list[int]]
    """Each patient's indices in `inputs`."""
    identities: list[str]
    """Each patient's id, or the hash of each image's pixels."""
    paths: list[str]
    """Each input's file, for the local log."""
    subgroups: Sequence[tuple[int, ...]] = ()
    """Each input's group in each of the study's columns."""
    pseudonyms: Sequence[str | None] = ()
    """The pseudonym of each input's patient, if it has one."""
    kind: Input | None = None

    def erase(self, excluded: Set[str]) -> set[int]:
        """Overwrite the inputs of the patients with these pseudonyms, and return their indices."""
        places = {place for place, patient in enumerate(self.pseudonyms) if patient in excluded}
        for place in places:
            assert self.kind is not None
            self.kind.erase(self.inputs, place)
        return places

    def only(self, places: set[int]) -> "Cohort":
        """Return the cohort with only the examples at these indices. Patients who have none of them are dropped."""
        kept = [[place for place in group if place in places] for group in self.groups]
        identities = [identity for identity, group in zip(self.identities, kept, strict=True) if group]
        return replace(self, groups=[group for group in kept if group], identities=identities)

    def targets(self, task: Task, outputs: int) -> Callable[[Places], NDArray[np.float64]]:
        """Return a function from examples' indices to their targets, examples × outputs.

        The task sees one label at a time.
        """
        labels, label_numbers = np.unique(self.labels.numpy(), axis=0, return_inverse=True)
        targets = np.reshape(
            [task.objective.output_targets(label, outputs) for label in labels], (len(labels), outputs)
        )
        return lambda places: targets[label_numbers[places]]

    def means(
        self, chosen: NDArray[np.intp], rows_of: Callable[[Places], Iterable[NDArray[np.floating]]], at_once: int
    ) -> Iterator[NDArray[np.float64]]:
        """Yield blocks with each chosen patient's mean of their examples' rows.

        `rows_of` is asked for at most `at_once` examples at a time. A patient's rows are added one by one in their own
        order, wherever the batches cut them.
        """
        groups = [self.groups[patient] for patient in chosen]
        places = np.fromiter(itertools.chain.from_iterable(groups), np.intp)
        rows = (row for start in range(0, len(places), at_once) for row in rows_of(places[start : start + at_once]))
        for start in range(0, len(groups), at_once):
            sizes = [len(group) for group in groups[start : start + at_once]]
            with np.errstate(all="ignore"):  # Where warnings are errors, an overflow would stop the others too.
                for number, size in enumerate(sizes):
                    row = next(rows)
                    if number == 0:
                        means = np.empty((len(sizes), len(row)))
                    total = means[number]
                    total[:] = row
                    for _ in range(size - 1):
                        total += next(rows)
                means /= np.array(sizes)[:, None]
            yield means


def load_cohort(
    approved: FileList, reader: InputReader, unit: Unit, progress: Progress, presence: Presence, key: bytes = b""
) -> Cohort:
    """Read the approved files. One that has gone, changed or cannot be decoded is left out.

    Only the operator is told of such a file. `key` makes the patients' pseudonyms.
    """
    skipped = set()

    def skip(place: int, error: ImageError) -> None:
        presence.require()
        tell_operator("image", str(error))
        skipped.add(place)

    inputs = reader.read(
        [file.source for file in approved.files],
        hashes=[file.sha256 for file in approved.files],
        private=True,
        skip=skip,
        progress=progress,
    )
    groups = [[place for place in group if place not in skipped] for group in approved.groups(unit)]
    groups = [group for group in groups if group]
    firsts = [approved.files[group[0]] for group in groups]
    identities = [str(file.patient) if unit == "patient" else file.pixels or file.sha256 for file in firsts]
    labels = torch.tensor([file.target for file in approved.files], dtype=torch.long)
    paths, subgroups = [file.path for file in approved.files], [file.groups for file in approved.files]
    pseudonyms = [file.patient and pseudonym(key, file.patient) for file in approved.files]
    return Cohort(reader.kind.held(inputs), labels, groups, identities, paths, subgroups, pseudonyms, reader.kind)
