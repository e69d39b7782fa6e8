"""Bags of instance features that reach the network unpooled, and the file in which many of them are held.

A bag is an array of instances × features. Bags differ in size, and a hospital's slides would not fit in its memory, so
`Bags` keeps them in a file without a name, in half precision. It reads one bag at a time into memory of its own, and
maps nothing. A bag's numbers therefore follow from its own example alone, wherever in the file it lies.

A node sets a round's time aside by the work on a made-up bag, times the most examples that its dataset may have. Where
the study allows only small bags, the made-up one is as large as any. Where it allows slides, the `metered` input counts
a bag as several examples, so the time follows the dataset's capacity in tiles. Such a study samples no patients.
"""

import copy
import logging
import math
import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from dopafed_common.data.example_types import Bounds, DatasetSize, ExampleType
from dopafed_common.data.instances import Cut, Files, spread
from dopafed_common.inputs.instance_list import Instances
from dopafed_common.inputs.kinds import Features
from dopafed_common.inputs.reader import FLOAT_BYTES, Floats, Footprint
from dopafed_common.storage import private_folder

if TYPE_CHECKING:
    from torch import Tensor

    from dopafed_common.inputs.summaries import Summary

log = logging.getLogger(__name__)

HALF_BYTES = 2
_COPIES_AT_WORK = 4
"""The room that reading or pooling one bag takes, in float32 copies of it."""
_MAX_SAMPLED = 2**14
MAX_IN_A_BLANK = 1024
_INSTANCES_FOR_A_BLANK = 256
"""So many instances of a large bag count as one blank. They are fewer than a blank has, since a large bag fits in no
cache of the processor and may come from the disk."""


class _BagFile:
    """The bytes of some bags, by their numbers. A bag that is missing reads as one instance of zeros."""

    def __init__(self, width: int, folder: Path | None) -> None:
        self._width = width
        self._file = tempfile.TemporaryFile(dir=folder and private_folder(folder))  # noqa: SIM115
        self._spans: dict[int, tuple[int, int]] = {}
        """Where each bag starts, and how many instances it has."""

    def write(self, number: int, bag: Floats) -> None:
        self._spans[number] = self._file.seek(0, os.SEEK_END), len(bag)
        self._file.write(np.ascontiguousarray(bag, np.float16).data)
        self._file.flush()

    def size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def read(self, number: int) -> NDArray[np.float16]:
        if number not in self._spans:
            return np.zeros((1, self._width), np.float16)
        start, count = self._spans[number]
        bag = np.empty((count, self._width), np.float16)
        if os.preadv(self._file.fileno(), [bag.data], start) != bag.nbytes:
            raise OSError("The file of bags is cut short.")
        return bag

    def erase(self, number: int) -> None:
        if number in self._spans:
            start, count = self._spans.pop(number)
            self._file.seek(start)
            self._file.write(bytes(HALF_BYTES * count * self._width))
            self._file.flush()

    def __del__(self) -> None:
        self._file.close()


class Bags:
    """A list of bags on the disk. Like an array's, an index gives one bag, and a slice or a list of them a view."""

    def __init__(self, count: int, width: int, folder: Path | None = None) -> None:
        self._file = _BagFile(width, folder)
        self._numbers = np.arange(count)

    def __len__(self) -> int:
        return len(self._numbers)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __setitem__(self, index: int, bag: Floats) -> None:
        self._file.write(int(self._numbers[index]), bag)

    def __getitem__(self, index: int | slice | Sequence[int] | NDArray[np.intp]) -> Any:
        numbers = self._numbers[index]
        if numbers.ndim == 0:
            return self._file.read(int(numbers))
        view = copy.copy(self)
        view._numbers = numbers
        return view

    @property
    def nbytes(self) -> int:
        """Return the size of the whole file, even of a view."""
        return self._file.size()

    def means(self) -> Floats:
        """Return each bag's mean instance, as bags × features."""
        return np.array([bag.mean(axis=0, dtype=np.float64) for bag in self], np.float32)

    def erase(self, index: int) -> None:
        """Overwrite one bag in the file, and forget it."""
        self._file.erase(int(self._numbers[index]))


class HeldBags:
    """Bags with as much of a tensor's interface as the boundary uses."""

    def __init__(self, bags: Bags) -> None:
        self._bags = bags

    def __len__(self) -> int:
        return len(self._bags)

    def __getitem__(self, index: int | slice | Sequence[int] | NDArray[np.intp]) -> Any:
        import torch

        found = self._bags[index]
        return HeldBags(found) if isinstance(found, Bags) else torch.from_numpy(found)

    def clone(self) -> Self:
        """Return these bags, since every reading of one makes a copy."""
        return self

    def numpy(self) -> Bags:
        """Return the same bags, to be read as arrays."""
        return self._bags


@dataclass(frozen=True)
class _InBlanks:
    """A type's bounds, with as many examples as blanks take the time of the whole dataset's bags."""

    per: ExampleType
    max_instances: int

    def __call__(self, size: DatasetSize, cut: Cut) -> Bounds:
        bounds = self.per.bounds(size)
        instances = min(bounds.instances, bounds.examples * self.max_instances)
        blanks = bounds.examples + math.ceil(instances / _INSTANCES_FOR_A_BLANK)
        return bounds._replace(examples=blanks, instances=instances)


@dataclass(frozen=True)
class FeatureBags(Features):
    """A vector from a frozen backbone for each of an example's instances. Its pooling must be a `NoPooling`."""

    def instances(self, files: Files) -> Instances:
        found = super().instances(files)
        if found.left_out:
            log.warning(
                "%s has %s instances, and the model takes %s of them evenly. It misses a finding in the others.",
                files.source,
                f"{len(found) + found.left_out:,}",
                f"{len(found):,}",
            )
        return found

    def allocate(self, count: int, folder: Path | None) -> Bags:
        return Bags(count, self.example_shape[-1], folder)

    def held(self, inputs: Bags) -> HeldBags:
        return HeldBags(inputs)

    def erase(self, held: HeldBags, index: int) -> None:
        held.numpy().erase(index)

    def batches(self, inputs: Any, size: int) -> Iterator["Tensor"]:
        """Yield each bag as a batch of its own, since bags differ in size."""
        import torch

        return (torch.tensor(bag[None], dtype=torch.float32) for bag in inputs)

    @property
    def metered(self) -> Self:
        limit = self.pooling.max_instances
        if limit <= MAX_IN_A_BLANK:
            return self
        return replace(self, per=replace(self.per, bounded_by=_InBlanks(self.per, limit)))

    def max_instances(self, bounds: Bounds) -> int:
        return min(bounds.instances, bounds.examples * self.pooling.max_instances)

    def footprint(self, bounds: Bounds) -> Footprint:
        largest, width = min(bounds.instances, self.pooling.max_instances), self.example_shape[-1]
        return Footprint(
            memory=self._bytes_of_values(bounds),
            disk=HALF_BYTES * width * self.max_instances(bounds),
            working=_COPIES_AT_WORK * FLOAT_BYTES * width * largest,
        )

    def bytes_on_disk(self, held: HeldBags) -> int:
        return held.numpy().nbytes

    def blanks(self, count: int) -> HeldBags:
        blank, instances = self.allocate(1, None), min(self.pooling.max_instances, MAX_IN_A_BLANK)
        blank[0] = self.with_covariates(np.random.default_rng().random((instances, self.width), np.float32), ())
        return HeldBags(blank[[0] * count])

    def mean_features(self, inputs: Any) -> Floats:
        """Return the mean instance of one bag, which is no longer than its longest.

        Of several bags, return some instances of each. Their mean is the same, and their principal components are those
        of what the head scores.
        """
        if not isinstance(inputs, Bags):
            return np.asarray(self.without_covariates(inputs).mean(axis=0, dtype=np.float64), np.float32)
        each = max(1, _MAX_SAMPLED // max(1, len(inputs)))
        sampled = [self.without_covariates(bag[spread(len(bag), each)]) for bag in inputs]
        return np.concatenate([np.zeros((0, self.width), np.float32), *sampled])

    def summary(self) -> "Summary":
        from dopafed_common.inputs.summaries import TokenSummary

        return TokenSummary(self.width)

    @property
    def summary_words(self) -> str:
        return f"the mean and the maximum of each feature of {self.backbone.name} over an example"
