"""What a study learns of its structures before it chooses a voxel's features, as nnU-Net does from its fingerprint.

An example gives the size of its smallest structure in millimetres and in tokens, and how far the structures stand out
in each channel. Each number is an angle, and the vector holds its point on the unit circle. So a vector's length is
bounded, and a noisy sum's direction gives the mean without a count.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_ARC = 1.5 * math.pi
_DOUBT = 1.5
"""A usual value counts as much as so many standard deviations of noise, so that noise alone chooses little."""


class _Scale(NamedTuple):
    """A range of positive numbers, whose logarithms are spread over an arc of the circle."""

    low: float
    usual: float
    high: float

    def point(self, value: float) -> complex:
        share = math.log(min(max(value, self.low), self.high) / self.low) / math.log(self.high / self.low)
        return complex(np.exp(1j * _ARC * (share - 0.5)))

    def mean(self, total: complex, noise: float) -> float:
        angle = np.angle(total + _DOUBT * noise * self.point(self.usual))
        return float(self.low * (self.high / self.low) ** np.clip(angle / _ARC + 0.5, 0, 1))


_SIZE = _Scale(1.0, 16.0, 256.0)
_TOKENS = _Scale(1 / 8, 2.0, 16.0)
_CONTRAST = _Scale(1 / 32, 0.7, 2.0)


class StructureProfile(NamedTuple):
    """The means over a study's patients."""

    size: float
    """The side of a cube as large as the smallest structure, in millimetres."""
    tokens: float
    """That side, as a multiple of the side of a backbone's patch."""
    contrasts: list[float]
    """For each channel, the spread of values in and around the structures, as a share of that in the whole volume."""


def vector_size(channels: int) -> int:
    """Return the length of an example's vector."""
    return 2 * len(_shares(channels))


def vector_of(size: float, tokens: float, contrasts: Sequence[float]) -> NDArray[np.float64]:
    """Return the vector of an example with structures, which is 1 long."""
    sizes = _SIZE.point(size), _TOKENS.point(tokens)
    points = np.array([*sizes, *map(_CONTRAST.point, contrasts)])
    return (_shares(len(contrasts)) * points).view(np.float64)


def profile_of(total: NDArray[np.float64], noise: float) -> StructureProfile:
    """Read the noisy sum of the patients' vectors. `noise` is the standard deviation of each of its numbers."""
    shares = _shares(len(total) // 2 - 2)
    points, noises = (total[::2] + 1j * total[1::2]) / shares, noise / shares
    contrasts = [_CONTRAST.mean(point, own) for point, own in zip(points[2:], noises[2:], strict=True)]
    size, tokens = _SIZE.mean(points[0], noises[0]), _TOKENS.mean(points[1], noises[1])
    return StructureProfile(size, tokens, contrasts)


def _shares(channels: int) -> NDArray[np.float64]:
    return np.sqrt([0.4, 0.3, *[0.3 / channels] * channels])
