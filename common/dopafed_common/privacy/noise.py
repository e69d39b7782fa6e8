"""The discrete Gaussian: each integer x with probability proportional to exp(−x²/2σ²).

Rejection sampling from a table. A table slot picks a bin of magnitudes, further bits pick a magnitude in the bin and a
sign, and the draw is kept with probability (the density at x) / (the bin's number of slots). Floating point decides
only where it is far from wrong; the rest is decided with 100 digits. The result differs from the true distribution by
less than 2⁻²⁵⁶ a sample, from those digits and from leaving out what lies beyond 20σ.
"""

import decimal
import functools
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dopafed_common.privacy.stream import Stream

MAX_DEVIATION = 2**48
_TAIL = 20
_SLOTS = 2**16
_BATCH = 2**16
# Far above the error of the float64 expression that it guards, which is about 1e-13 at 20σ.
_MARGIN = 1e-10


@dataclass(frozen=True)
class _Table:
    width: int
    peak: int
    """The density is scaled to this at zero."""
    starts: NDArray[np.int64]
    """For each slot that is in use, the least magnitude in its bin."""
    heights: NDArray[np.int64]
    """For each slot that is in use, how many slots its bin has: never less than the scaled density in the bin."""


def largest_sample(variance: int) -> int:
    """No sample has a greater magnitude."""
    return (_TAIL + 1) * (math.isqrt(variance) + 1)


def discrete_gaussian(variance: int, count: int, stream: Stream) -> NDArray[np.int64]:
    table = _table(variance)
    samples = np.empty(count, dtype=np.int64)
    filled = 0
    while filled < count:
        missing = count - filled
        kept = _propose(table, variance, min(_BATCH, missing + missing // 8 + 16), stream)[:missing]
        samples[filled : filled + len(kept)] = kept
        filled += len(kept)
    return samples


@functools.lru_cache(maxsize=16)
def _table(variance: int) -> _Table:
    if not 1 <= variance <= MAX_DEVIATION**2:
        raise ValueError("The variance is outside the sampler's range.")
    deviation = math.isqrt(variance) + 1
    width = 1 << max(0, deviation.bit_length() - 6)
    starts = np.arange(_TAIL * deviation // width + 1, dtype=np.int64) * width
    density = np.exp(-(starts.astype(np.float64) ** 2) / float(2 * variance))
    peak = int((_SLOTS - len(starts) - 1) / density.sum())
    heights = np.floor(peak * density * (1 + _MARGIN)).astype(np.int64) + 1
    assert heights.sum() <= _SLOTS
    return _Table(width, peak, np.repeat(starts, heights), np.repeat(heights, heights))


def _propose(table: _Table, variance: int, count: int, stream: Stream) -> NDArray[np.int64]:
    # Of each word, 16 bits pick the slot, one the sign, and at most 43 the place in the bin.
    words = stream.words(count).view(np.int64)
    words = words[(words & (_SLOTS - 1)) < len(table.starts)]
    slots = words & (_SLOTS - 1)
    negative = (words >> 16) & 1
    magnitudes = table.starts[slots] + ((words >> 17) & (table.width - 1))
    heights = table.heights[slots]

    # `leads` are the first 32 bits of uniform numbers in [0, 1); later bits are drawn only if they could matter.
    leads = np.frombuffer(stream.read(4 * len(words)), dtype="<u4").astype(np.float64)
    limits = np.exp(magnitudes.astype(np.float64) ** 2 / float(-2 * variance)) * (table.peak * 2.0**32 / heights)
    keep = leads + 1 <= limits * (1 - _MARGIN)
    for i in np.flatnonzero(~keep & (leads <= limits * (1 + _MARGIN))):
        keep[i] = _keep_precisely(int(magnitudes[i]), variance, table.peak, int(heights[i]), int(leads[i]), stream)

    keep &= (magnitudes > 0) | (negative == 0)  # Zero has two signs, and would come twice as often.
    return (magnitudes * (1 - 2 * negative))[keep]


def _keep_precisely(magnitude: int, variance: int, peak: int, height: int, lead: int, stream: Stream) -> bool:
    with decimal.localcontext(decimal.Context(prec=100)):
        uniform = decimal.Decimal(lead << 288 | int.from_bytes(stream.read(36))) / 2**320
        return uniform * height < peak * (decimal.Decimal(-(magnitude**2)) / (2 * variance)).exp()
