"""What the evaluation sums of outlines: each held-out patient's Dice, over all their slices together."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dopafed_common.tasks.figures import Figure, PrivateFigures
from dopafed_common.tasks.private_scoring import Counts, Share, estimate_of, share_of
from dopafed_common.tasks.tally import Tally


@dataclass(frozen=True)
class OverlapTally(Tally):
    """For each structure, a patient counts Dice of a hit and the rest of a miss."""

    structures: int

    @property
    def size(self) -> int:
        return 2 * self.structures

    def of_patient(self, mean: Counts) -> Counts:
        """An example's row has the pixels that both outlines share, and then those that they have in all."""
        return self._vector(dice(*mean.reshape(2, -1)))

    def typical(self, patients: float) -> Counts:
        return patients * self._vector(np.full(self.structures, 0.8))

    def scores(self, total: Counts, noise: float, classes: Sequence[str], ordered: bool = False) -> PrivateFigures:
        (hits, misses), variance = (total * math.sqrt(self.structures)).reshape(2, -1), noise**2 * self.structures
        counts = hits.clip(0) + misses.clip(0)
        shares = [share_of(hit, count, variance, variance) for hit, count in zip(hits.clip(0), counts, strict=True)]
        each = {name: one for name, share in zip(classes, shares, strict=True) if (one := _figure([share]))}
        return PrivateFigures(
            patients=float((hits + misses).mean()),
            dice=_figure(shares),
            by_structure={name: {"dice": one} for name, one in each.items()} if self.structures > 1 else {},
        )

    def _vector(self, dices: Counts) -> Counts:
        return np.concatenate([dices, 1 - dices]) / math.sqrt(self.structures)


def dice(shared: Counts, in_all: Counts) -> Counts:
    """It is 1 where a structure is rightly found absent."""
    return np.divide(2 * shared, in_all, out=np.ones(np.shape(shared)), where=in_all > 0).clip(0, 1)


def _figure(shares: Sequence[Share | None]) -> Figure | None:
    """No share varies more than a yes or no with the same mean, so the interval errs on the wide side."""
    estimate = estimate_of(shares, same_patients=True)
    return Figure.model_validate(estimate.model_dump()) if estimate else None
