"""Batches of one fixed shape, in which an image's slot comes from its own patient, with blanks in the gaps.

A kernel rounds by a batch's shape and a row's place in it, and neither then depends on another patient. This holds only
for layers that compute each row from that row alone, as all of `Cnn`'s and their gradients by Opacus do.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from dopafed_client.boundary.cohort import Cohort, Places


class Slots:
    def __init__(self, cohort: Cohort, batch_size: int) -> None:
        self._cohort = cohort
        self._batch_size = batch_size
        self._slots = np.zeros(len(cohort.inputs), np.intp)
        for identity, group in zip(cohort.identities, cohort.groups, strict=True):
            first = int.from_bytes(hashlib.sha256(identity.encode()).digest()) % batch_size
            self._slots[group] = (first + np.arange(len(group))) % batch_size

    def rows(self, per_image: Callable[[Tensor, Tensor], Tensor], places: Places) -> list[NDArray[np.float32]]:
        """What `per_image` gives for these images' inputs and labels, in their order."""
        batches, taken, rows = defaultdict(list), Counter[int](), {}
        for place, slot in zip(places, self._slots[places], strict=True):
            batches[taken[slot]].append(place)
            taken[slot] += 1
        for members in batches.values():
            results = per_image(self._batch(self._cohort.inputs, members), self._batch(self._cohort.labels, members))
            rows |= dict(zip(members, results.numpy()[self._slots[members]], strict=True))
        return [rows[place] for place in places]

    def _batch(self, values: Tensor, members: list[int]) -> Tensor:
        """torch aligns every new tensor alike in memory, which kernels also go by."""
        batch = values.new_zeros((self._batch_size, *values.shape[1:]))
        batch[self._slots[members]] = values[members]
        return batch
