"""All the randomness of a release: a cipher stream, and from it the Poisson sample and the discrete Gaussian noise.

The operating system keys a new stream for each release, and there is no other seed. The masks use the same cipher, with
keys of their own.

The discrete Gaussian gives each integer x a probability proportional to exp(−x²/2σ²). It is drawn by rejection sampling
from a table. A table slot picks a bin of magnitudes, further bits pick a magnitude in the bin and a sign, and the draw
is kept with probability (the density at x) / (the bin's number of slots). Floating point decides only where it is far
from wrong; the rest is decided with 100 digits. The result differs from the true distribution by less than 2⁻²⁵⁶ a
sample, from those digits and from leaving out what lies beyond 20σ.
"""

import decimal
import functools
import math
import os
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray

MAX_STD = 2**48
_TAIL = 20
_SLOTS = 2**16
_BATCH = 2**16
# Far above the error of the float64 expression that it guards, which is about 1e-13 at 20σ.
_MARGIN = 1e-10


class Stream:
    """AES-256 in counter mode. A key must be used for one stream only."""

    def __init__(self, key: bytes) -> None:
        self._cipher = Cipher(algorithms.AES256(key), modes.CTR(bytes(16))).encryptor()

    def read(self, size: int) -> bytes:
        """Return the stream's next `size` bytes."""
        return self._cipher.update(bytes(size))

    def words(self, count: int) -> NDArray[np.uint64]:
        """Return the stream's next `count` words of 64 bits."""
        return np.frombuffer(self.read(8 * count), dtype="<u8")


def fresh_stream() -> Stream:
    """Return a stream with a new key from the operating system."""
    return Stream(os.urandom(32))


def poisson_sample(population: int, rate: float, stream: Stream) -> NDArray[np.intp]:
    """Return the indices of a sample that takes each member independently, at `rate` rounded down to 64 bits."""
    if rate == 1:
        return np.arange(population)
    return np.flatnonzero(stream.words(population) < np.uint64(math.floor(Fraction(rate) * 2**64)))


@dataclass(frozen=True)
class _Table:
    """The proposal distribution: bins of `width` magnitudes, each with slots in proportion to its highest density."""

    width: int
    peak: int
    """The density is scaled to this at zero."""
    starts: NDArray[np.int64]
    """For each slot that is in use, the least magnitude in its bin."""
    heights: NDArray[np.int64]
    """For each slot that is in use, how many slots its bin has: never less than the scaled density in the bin."""


def largest_sample(variance: int) -> int:
    """Return a bound on the magnitude of every sample with this variance."""
    return (_TAIL + 1) * (math.isqrt(variance) + 1)


def discrete_gaussian(variance: int, count: int, stream: Stream) -> NDArray[np.int64]:
    """Return `count` independent samples of the discrete Gaussian with mean 0 and σ² = `variance`."""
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
    if not 1 <= variance <= MAX_STD**2:
        raise ValueError("The variance is outside the sampler's range.")
    std = math.isqrt(variance) + 1
    width = 1 << max(0, std.bit_length() - 6)
    starts = np.arange(_TAIL * std // width + 1, dtype=np.int64) * width
    density = np.exp(-(starts.astype(np.float64) ** 2) / float(2 * variance))
    peak = int((_SLOTS - len(starts) - 1) / density.sum())
    heights = np.floor(peak * density * (1 + _MARGIN)).astype(np.int64) + 1
    assert heights.sum() <= _SLOTS
    return _Table(width, peak, np.repeat(starts, heights), np.repeat(heights, heights))


def _propose(table: _Table, variance: int, count: int, stream: Stream) -> NDArray[np.int64]:
    """Make `count` proposals, and return those that are accepted."""
    # Of each word, 16 bits pick the slot, one the sign, and at most 43 the offset in the bin.
    words = stream.words(count).view(np.int64)
    words = words[(words & (_SLOTS - 1)) < len(table.starts)]
    slots = words & (_SLOTS - 1)
    negative = (words >> 16) & 1
    magnitudes = table.starts[slots] + ((words >> 17) & (table.width - 1))
    heights = table.heights[slots]

    # A prefix is the first 32 bits of a uniform number in [0, 1). Later bits are drawn only if they could matter.
    prefixes = np.frombuffer(stream.read(4 * len(words)), dtype="<u4").astype(np.float64)
    limits = np.exp(magnitudes.astype(np.float64) ** 2 / float(-2 * variance)) * (table.peak * 2.0**32 / heights)
    keep = prefixes + 1 <= limits * (1 - _MARGIN)
    for i in np.flatnonzero(~keep & (prefixes <= limits * (1 + _MARGIN))):
        keep[i] = _keep_precisely(int(magnitudes[i]), variance, table.peak, int(heights[i]), int(prefixes[i]), stream)

    keep &= (magnitudes > 0) | (negative == 0)  # Zero has two signs, and would come twice as often.
    return (magnitudes * (1 - 2 * negative))[keep]


def _keep_precisely(magnitude: int, variance: int, peak: int, height: int, prefix: int, stream: Stream) -> bool:
    """Decide a proposal that is too close to call in float64, with 288 more random bits."""
    with decimal.localcontext(decimal.Context(prec=100)):
        uniform = decimal.Decimal(prefix << 288 | int.from_bytes(stream.read(36))) / 2**320
        return uniform * height < peak * (decimal.Decimal(-(magnitude**2)) / (2 * variance)).exp()
