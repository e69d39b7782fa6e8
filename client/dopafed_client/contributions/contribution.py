"""What a contribution gets from the boundary, and what it gives back."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor


class Example(NamedTuple):
    """One of a patient's examples, as the boundary hands it over."""

    inputs: list[Tensor]
    """The example in each of the forms that the stage asks for."""
    target: Tensor
    groups: tuple[int, ...] = ()
    """Its group in each of the study's columns."""


class Patient(NamedTuple):
    """One patient, whose examples can be read once."""

    identity: str
    """The patient's id, or in a study by image the hash of the image's pixels."""
    size: int
    """How many examples the patient has."""
    examples: Iterator[Example]

    def mean(self, row_of: Callable[[Example], NDArray[np.float64]]) -> NDArray[np.float64]:
        """Return the mean of the examples' rows."""
        return functools.reduce(np.add, map(row_of, self.examples)) / self.size


VectorOf = Callable[[Patient], NDArray[np.float64]]
Contribution = Callable[[bytes], VectorOf]
"""It takes a round's query before any patient is read, and raises UserError or ValueError for one that does not fit."""

Ballot = Callable[[], NDArray[np.float64]]
"""It gives a trained teacher's votes: a row for each public image, and a column for each of the study's classes."""
Teach = Callable[[Tensor, Tensor, int], Ballot]
"""It trains one teacher, from the inputs and the targets of that teacher's patients and a seed."""


def require_no_query(query: bytes) -> None:
    """Raise ValueError if the server has sent a query to a stage that takes none."""
    if query:
        raise ValueError("This stage takes no query.")
