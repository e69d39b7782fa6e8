"""A hospital's approved images in memory, grouped by patient. In a study by image, each image is its own patient."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dopafed_client.consent.file_list import FileList
from dopafed_common.data.limits import ImageError
from dopafed_common.errors import UserError
from dopafed_common.models.batches import padded
from dopafed_common.models.inputs import InputReader
from dopafed_common.models.machine import Machine
from dopafed_common.models.spec import NetworkSpec
from dopafed_common.privacy.integers import Block
from dopafed_common.progress import Progress
from dopafed_common.study.plan import Unit

log = logging.getLogger(__name__)


class DataAbsent(UserError):
    """None of the approved files is there. That is the machine's fault and no record's, so the node waits."""


class Contribution(Protocol):
    @property
    def size(self) -> int:
        """How many patients there are, or teachers."""

    def take_query(self, query: bytes) -> None:
        """Accept the round's query or refuse it, without looking at any patient."""

    def vectors(self, chosen: NDArray[np.intp]) -> Iterator[Block]:
        """Blocks of rows, exactly one row for each one chosen. The release function clips them.

        A block may be overwritten once the next is asked for.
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
        self, chosen: NDArray[np.intp], per_image: Callable[[Tensor, Tensor], Tensor], batch_size: int
    ) -> Iterator[NDArray[np.float64]]:
        """Each chosen patient's mean of `per_image`, which always gets exactly `batch_size` inputs and labels.

        A patient's images are added one by one in their own order, wherever the batches cut them.
        """
        groups = [self.groups[patient] for patient in chosen]
        places = torch.tensor([place for group in groups for place in group], dtype=torch.long)
        sizes = torch.tensor([len(group) for group in groups], dtype=torch.long)
        owners = torch.repeat_interleave(sizes).tolist()
        carried: Tensor | None = None
        for start in range(0, len(places), batch_size):
            batch = places[start : start + batch_size]
            end = start + len(batch)
            rows = per_image(padded(self.inputs[batch], batch_size), padded(self.labels[batch], batch_size))
            rows = rows[: len(batch)].double()
            first, last = owners[start], owners[end - 1]
            if int(sizes[first : last + 1].max()) == 1:
                yield rows.numpy()
                continue
            sums = rows.new_zeros(last - first + 1, rows.shape[1])
            if carried is not None:
                sums[0] = carried
            sums.index_add_(0, torch.tensor(owners[start:end]) - first, rows)
            carried = sums[-1] if end < len(owners) and owners[end] == last else None
            whole = len(sums) - (carried is not None)
            yield (sums[:whole] / sizes[first : first + whole, None]).numpy()


def load_cohort(
    frozen: FileList, spec: NetworkSpec, unit: Unit, machine: Machine, progress: Progress, *, quick: bool = False
) -> Cohort:
    """A file that has gone, changed or cannot be decoded is left out. Only the local log tells of it."""
    skipped = set()

    def skip(place: int, error: ImageError) -> None:
        log.warning("Skipped an image. %s", error)
        skipped.add(place)

    inputs = InputReader(spec, machine, quick=quick).read(
        [file.path for file in frozen.files],
        hashes=[file.sha256 for file in frozen.files],
        skip=skip,
        progress=progress,
    )
    groups = [[place for place in group if place not in skipped] for group in frozen.groups(unit)]
    groups = [group for group in groups if group]
    firsts = [frozen.files[group[0]] for group in groups]
    identities = [str(file.patient) if unit == "patient" else file.pixels or file.sha256 for file in firsts]
    labels = torch.tensor([file.target for file in frozen.files], dtype=torch.long)
    return Cohort(torch.from_numpy(inputs), labels, groups, identities, [file.path for file in frozen.files])
