"""What the evaluation sums over the held-out patients, and how scores come of that sum."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from dopafed_common.tasks.figures import AnyPrivateScores
from dopafed_common.tasks.private_scoring import Counts


class Tally(ABC):
    """The layout of one classifier's part of the vector. All of a patient's parts together are at most 1 long."""

    @property
    @abstractmethod
    def size(self) -> int: ...

    def layout(self) -> bytes:
        """What the server may choose of it anew in a round, as it goes in the query. Most tallies have nothing."""
        return b""

    def laid_out(self, layout: bytes) -> "Tally":
        """It raises ValueError for a layout that does not fit."""
        if layout:
            raise ValueError("This tally takes no layout.")
        return self

    def refined(self, total: Counts) -> bytes:
        """A better layout, in view of a first noisy sum."""
        return self.layout()

    def with_first(self, first: Counts, later: Counts, rounds: int) -> tuple["Tally", Counts]:
        """The mean of that first sum and of the total of so many later ones in this layout, with a tally to read it."""
        return self, (first + later) / (1 + rounds)

    def of_patient(self, mean: Counts) -> Counts:
        """From the mean of the rows of the patient's examples, which is as long as `size`."""
        return mean

    @abstractmethod
    def typical(self, patients: float) -> Counts:
        """A sum without noise, for a forecast."""

    @abstractmethod
    def scores(self, total: Counts, noise: float, classes: Sequence[str], ordered: bool = False) -> AnyPrivateScores:
        """`noise` is the deviation of each number in `total`."""
