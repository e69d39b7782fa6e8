"""A hospital's approved images in memory, grouped by patient. In a study by image, each image is its own patient."""

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dopafed_client.boundary.file_list import FileList
from dopafed_common.data.files import content_hash
from dopafed_common.data.limits import ImageError
from dopafed_common.errors import UserError
from dopafed_common.inputs.machine import Machine
from dopafed_common.inputs.reader import InputReader
from dopafed_common.models.spec import NetworkSpec
from dopafed_common.privacy.integers import Block
from dopafed_common.progress import Progress
from dopafed_common.study.plan import Unit

log = logging.getLogger(__name__)

Places = NDArray[np.intp]
"""Of images, in a cohort's `inputs`."""


class DataAbsent(UserError):
    """None of the approved files is there. That is the machine's fault and no record's, so the node waits."""


class Presence:
    """Whether any of the approved files is there. It decodes nothing, so no setting of the server's bears on it."""

    def __init__(self, approved: FileList) -> None:
        self._files = approved.files
        self._witness = 0
        """The file that was there last time, which is asked first."""

    def require(self) -> None:
        if not self._files:
            return
        for place in itertools.chain([self._witness], range(len(self._files))):
            with suppress(ImageError):
                if content_hash(Path(self._files[place].path)) == self._files[place].sha256:
                    self._witness = place
                    return
        raise DataAbsent(
            f"None of the approved files is in its place, such as {self._files[0].path}. Mount or restore the data. "
            "This node releases nothing for the study until it is back."
        )


class Contribution(Protocol):
    @property
    def size(self) -> int:
        """How many patients there are, or teachers."""

    def take_query(self, query: bytes) -> None:
        """Accept the round's query or refuse it, without looking at any patient."""

    def vectors(self, chosen: NDArray[np.intp]) -> Iterator[Block]:
        """Blocks of rows, exactly one row for each one chosen. The release function clips them.

        A row is the same to the last bit whoever else is chosen, or is in the hospital at all. A block may be
        overwritten once the next is asked for.
        """


@dataclass(frozen=True)
class Cohort:
    inputs: Tensor
    labels: Tensor
    """For each input its class, or a row of marks for the findings."""
    groups: list[list[int]]
    """Each patient's places in `inputs`."""
    identities: list[str]
    """Each patient's id, or the hash of each image's pixels."""
    paths: list[str]
    """Of `inputs`, for the local log."""

    def only(self, places: set[int]) -> "Cohort":
        kept = [[place for place in group if place in places] for group in self.groups]
        identities = [identity for identity, group in zip(self.identities, kept, strict=True) if group]
        return replace(self, groups=[group for group in kept if group], identities=identities)

    def means(
        self, chosen: NDArray[np.intp], rows_of: Callable[[Places], Iterable[NDArray[np.floating]]], at_once: int
    ) -> Iterator[NDArray[np.float64]]:
        """Each chosen patient's mean of their images' rows. `rows_of` is asked for at most `at_once` images at a time.

        A patient's rows are added one by one in their own order, wherever the batches cut them.
        """
        groups = [self.groups[patient] for patient in chosen]
        places = np.fromiter(itertools.chain.from_iterable(groups), np.intp)
        rows = (row for start in range(0, len(places), at_once) for row in rows_of(places[start : start + at_once]))
        for start in range(0, len(groups), at_once):
            sums, sizes = [], [len(group) for group in groups[start : start + at_once]]
            with np.errstate(all="ignore"):  # Where warnings are errors, an overflow would stop the others too.
                for size in sizes:
                    sums.append(total := next(rows).astype(np.float64))
                    for _ in range(size - 1):
                        total += next(rows)
                means = np.stack(sums) / np.array(sizes)[:, None]
            yield means


def load_cohort(
    approved: FileList,
    spec: NetworkSpec,
    unit: Unit,
    machine: Machine,
    progress: Progress,
    presence: Presence,
    *,
    quick: bool = False,
) -> Cohort:
    """A file that has gone, changed or cannot be decoded is left out. Only the local log tells of it."""
    skipped = set()

    def skip(place: int, error: ImageError) -> None:
        presence.require()
        log.warning("Skipped an image. %s", error)
        skipped.add(place)

    inputs = InputReader(spec, machine, quick=quick).read(
        [file.path for file in approved.files],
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
    return Cohort(torch.from_numpy(inputs), labels, groups, identities, [file.path for file in approved.files])
