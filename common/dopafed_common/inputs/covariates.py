"""A model's input columns, as they travel beside an example's images and as a linear layer takes them.

An example's input ends, along its last axis, with one number for each column: a number's share of its declared range, a
category's index, or `MISSING`. Every row of the input repeats them, so a bag or a square of pixels keeps its layout.

A linear layer has a *slot* for each number and for each category. `Slots` computes them in operations that arrays,
tensors and ONNX all have. A missing value is 0 in its slots once they are centred, and so counts as the mean.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dopafed_common.data.input_columns import Covariate

MISSING = -1.0
KNOTS = 13
"""The statistics share a number between the two nearest of so many even places in its range."""


def encoded(covariates: Sequence[Covariate], values: Sequence[float | None]) -> NDArray[np.float32]:
    """Return the numbers with which an example's input ends. An example without any values lacks them all."""
    shares = np.full(len(covariates), MISSING, np.float32)
    for place, (covariate, value) in enumerate(zip(covariates, values, strict=False)):
        if value is not None:
            shares[place] = (value - covariate.low) / (covariate.high - covariate.low)
    return shares


def split(inputs: Any, count: int) -> tuple[Any, Any]:
    """Return a batch of inputs without its `count` columns, and those as examples × columns."""
    end = inputs.shape[-1] - count
    return inputs[..., :end], inputs[(slice(None), *[0] * (inputs.ndim - 2), slice(end, None))]


def histogram_sizes(covariates: Sequence[Covariate]) -> list[int]:
    """Return how many bins the statistics have for each column."""
    return [len(one.categories) or KNOTS for one in covariates]


def histograms(covariates: Sequence[Covariate], shares: NDArray[np.floating]) -> NDArray[np.float64]:
    """Return one example's part of the columns' histograms. Each column's is at most 1 long."""
    sizes = histogram_sizes(covariates)
    places = shares * [1 if one.categories else KNOTS - 1 for one in covariates]
    return np.concatenate([1 - abs(np.arange(size) - place) for size, place in zip(sizes, places, strict=True)]).clip(0)


class Slots(NamedTuple):
    """For each slot, its column's index, whether that is a number, and otherwise the index of its category."""

    column: Any
    is_number: Any
    category: Any

    @classmethod
    def of(cls, covariates: Sequence[Covariate]) -> "Slots":
        """Return the slots of some columns, as arrays."""
        sizes = [len(one.categories) or 1 for one in covariates]
        column = np.repeat(np.arange(len(sizes)), sizes)
        is_number = np.array([not one.categories for one in covariates], np.float32)[column]
        return cls(column, is_number, np.array([place for size in sizes for place in range(size)], np.float32))

    def centred(self, shares: Any, centre: Any) -> Any:
        """Return examples × slots for examples × columns, less `centre`, and with 0 for what is missing."""
        own = shares[:, self.column]
        return (self.is_number * own + (1 - self.is_number) * (own == self.category) - centre) * (own >= 0)
