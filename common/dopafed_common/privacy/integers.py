"""From patients' vectors to one vector of integers with a known sensitivity, and back.

Each vector is clipped in float64, whatever it holds. The sum is then rounded to a grid, on which the noise and the
masks are added. `sensitivity` widens the clipping bound by all that this rounding can add, and the noise is scaled to
that.
"""

import math
from collections.abc import Iterable
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dopafed_common.privacy.noise import MAX_STD, largest_sample
from dopafed_common.privacy.stage import Neighbours, Stage

GRID = 2**24
"""The number of grid units in one clipping bound."""

MAX_PATIENTS = 2**20
"""The most patients that one hospital may have. The bounds on rounding error and on overflow both rest on it."""

# Adding n vectors of length at most C in float64, in any order, errs by at most n²·2⁻⁵³·C, which is 2¹¹ grid units.
# Two neighbouring sums each err so. The last term covers the scaling.
_FLOAT_ERROR = 2 * (MAX_PATIENTS**2 * GRID >> 53) + 8
_NUMBERS_IN_CACHE = 2**16


class Products(NamedTuple):
    """Rows that are not written out: each is the outer product of a row of `left` and a row of `right`."""

    left: NDArray[np.float32]
    right: NDArray[np.float32]


Block = NDArray[np.float64] | Products
"""Some patients' or teachers' vectors, one in each row."""


def clipped_sum(blocks: Iterable[Block], stage: Stage, neighbours: Neighbours) -> NDArray[np.int64]:
    """Return the sum of the clipped rows of `blocks`, in grid units."""
    return np.rint(GRID * in_bounds(blocks, stage.dimension, stage.bound, neighbours)).astype(np.int64)


def in_bounds(blocks: Iterable[Block], dimension: int, bound: float, neighbours: Neighbours) -> NDArray[np.float64]:
    """Clip and sum the rows of `blocks`, in units of the bound. A row that is not finite counts as zero.

    A patient's row is clipped to the bound. A teacher's row loses its negative entries and is clipped to the bound over
    √2. Two such rows are at most a right angle apart, so changing one for another moves the sum by at most the bound.
    """
    are_teachers = neighbours is Neighbours.CHANGES
    total, part = np.zeros(dimension), np.empty(dimension)
    for block in blocks:
        if isinstance(block, Products) and not are_teachers:
            total += _sum_of_products(block, bound).ravel()
            continue
        rows = np.maximum(block, 0, dtype=np.float64) if are_teachers else np.asarray(block, np.float64)
        scales, (rows,) = _scales([rows], bound, math.sqrt(2) if are_teachers else 1.0)
        total += np.einsum("i,ij->j", scales, rows, out=part)  # BLAS would leave threads spinning against torch's.
    return total


def _sum_of_products(block: Products, bound: float) -> NDArray[np.float64]:
    """Clip and sum outer products. A product's length is the product of its factors' lengths.

    The factors must be float32, whose squares neither overflow nor vanish in float64.
    """
    factors = [factor.astype(np.float32, casting="safe", copy=False) for factor in block]
    total = np.zeros([factor.shape[1] for factor in factors])
    step = max(1, _NUMBERS_IN_CACHE // block.right.shape[1])
    for start in range(0, len(block.right), step):
        scales, (left, right) = _scales([factor[start : start + step].astype(np.float64) for factor in factors], bound)
        total += (scales * left.T) @ right
    return total


def _scales(
    factors: list[NDArray[np.float64]], bound: float, stretch: float = 1.0
) -> tuple[NDArray[np.float64], list[NDArray[np.float64]]]:
    """Drop the rows that are not finite. Return the scale that clips each other row to length 1, and those rows."""
    with np.errstate(over="ignore", invalid="ignore"):
        lengths = stretch * np.prod([np.sqrt(np.einsum("ij,ij->i", rows, rows)) for rows in factors], axis=0)
    finite = np.isfinite(lengths)
    if not finite.all():
        factors, lengths = [rows[finite] for rows in factors], lengths[finite]
    return 1 / np.maximum(lengths, bound), factors


def sensitivity(stage: Stage) -> int:
    """Return how far one patient can move `clipped_sum`: the bound, widened by √d for rounding to the grid.

    A length's last bits may depend on its row's position in a block. That rescales a clipped row by under (d + 8)·2⁻⁵³,
    which `clipping_error` allows for every row of both neighbouring sums.
    """
    clipping_error = (2 * MAX_PATIENTS * (stage.dimension + 8) * GRID >> 53) + 1
    return GRID + math.isqrt(stage.dimension) + 1 + clipping_error + _FLOAT_ERROR


def shares(trusted: int, colluders: int) -> int:
    """Return the number of shares into which a hospital divides the noise, if it trusts so many in a round."""
    return max(1, trusted - colluders)


def share_variance(stage: Stage, trusted: int, colluders: int) -> int:
    """Return one hospital's share of the noise, σ²C²/max(1, T − c), in squared grid units and rounded up."""
    return math.ceil((Fraction(stage.noise_multiplier) * sensitivity(stage)) ** 2 / shares(trusted, colluders))


def fits(stage: Stage, hospitals: int) -> bool:
    """Return whether a round stays within 64 bits, with room to tell an honest sum from masks that did not cancel.

    Each hospital may add the whole noise.
    """
    whole = share_variance(stage, 1, 0)
    largest_reply = MAX_PATIENTS * GRID + _FLOAT_ERROR + largest_sample(whole)
    return whole <= MAX_STD**2 and hospitals * largest_reply < 2**58


def decode(total: NDArray[np.uint64], stage: Stage) -> NDArray[np.float64]:
    """Return a round's unmasked sum in the units of the patients' vectors."""
    return total.view(np.int64).astype(np.float64) * (stage.bound / GRID)
