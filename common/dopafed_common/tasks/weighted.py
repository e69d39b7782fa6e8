"""Exact scores under many weightings of the images at once: for a bootstrap, or for another mix of classes."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


class Weighted:
    """Each class against the rest. Every attribute is weightings × classes."""

    def __init__(
        self, wanted: Floats, probabilities: NDArray[np.float32], named: NDArray[np.bool_], weights: Floats
    ) -> None:
        """The first three are images × classes, and `wanted` is NaN where it is unknown."""
        has, lacks = wanted == 1, wanted == 0
        self.having, self.without = weights @ has, weights @ lacks
        self.hits, self.rightly_absent = weights @ (has & named), weights @ (lacks & ~named)
        pairs = [_ordered_pairs(*columns, weights) for columns in zip(probabilities.T, has.T, lacks.T, strict=True)]
        self.areas = ratio(np.stack(pairs, axis=1), self.having * self.without)
        # A class that nobody has, or that everybody has, cannot show whether a model tells it from the rest.
        is_scored = np.isfinite(self.areas)
        self.recalls = np.where(is_scored, ratio(self.hits, self.having), np.nan)
        self.specificities = np.where(is_scored, ratio(self.rightly_absent, self.without), np.nan)


def _ordered_pairs(
    scores: NDArray[np.float32], has: NDArray[np.bool_], lacks: NDArray[np.bool_], weights: Floats
) -> Floats:
    """The weight of the pairs in which the image with the class scores higher. A tie counts half."""
    order = np.argsort(scores)
    starts = np.unique(scores[order], return_index=True)[1]
    having, without = (np.add.reduceat((weights * side)[:, order], starts, axis=1) for side in (has, lacks))
    return (having * (without.cumsum(axis=1) - without / 2)).sum(axis=1)


def effective_patients(members: Floats, patients: NDArray[np.intp]) -> Floats:
    """Return, for each column of examples × groups, how many equal patients its examples are worth (Kish)."""
    owners = np.unique(patients, return_inverse=True)[1]
    sizes = np.array([np.bincount(owners, column) for column in members.T])
    return ratio(sizes.sum(axis=1) ** 2, (sizes**2).sum(axis=1))


def ratio(parts: Floats, wholes: Floats) -> Floats:
    """NaN where there is no whole."""
    return np.divide(parts, wholes, out=np.full(parts.shape, np.nan), where=wholes > 0)


def known_mean(*scores: Floats) -> Floats:
    """For each weighting, over the classes that have a score."""
    together = np.concatenate(scores, axis=1)
    return ratio(np.nansum(together, axis=1), np.isfinite(together).sum(axis=1).astype(float))
