"""A volume's field of view as an input, so that the statistics can tell its mean.

The logarithm of the length is an angle, and the input is that point on the unit circle. So every example's vector has
the same length, and the direction of a noisy sum gives the mean without dividing by a noisy count.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dopafed_common.data.acquisition import acquisition_of
from dopafed_common.data.instances import Files
from dopafed_common.data.limits import result_of
from dopafed_common.inputs.reader import Encoder, Floats, Input, Results

SHORTEST, LONGEST = 10.0, 2000.0
"""In millimetres. A length outside these counts as the nearer one."""
_MIDDLE = math.sqrt(SHORTEST * LONGEST)
RADIANS_PER_LOG = 1.5 * math.pi / math.log(LONGEST / SHORTEST)


def on_circle(length: float) -> NDArray[np.float64]:
    """Return the point on the unit circle for a length in millimetres."""
    angle = RADIANS_PER_LOG * math.log(min(max(length, SHORTEST), LONGEST) / _MIDDLE)
    return np.array([math.cos(angle), math.sin(angle)])


def length_at(point: NDArray[np.float64]) -> float:
    """Return the length in whose direction a point, or a sum of points, lies."""
    return _MIDDLE * math.exp(math.atan2(point[1], point[0]) / RADIANS_PER_LOG)


@dataclass(frozen=True)
class FieldOfViewInput(Input):
    """The point for an example's longest side, from its own headers alone. It is zero if they give no spacing."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (2,)

    def read_each(self, examples: Iterable[Files], encoder: Encoder) -> Results:
        return (result_of(self._point, files) for files in examples)

    def _point(self, files: Files) -> Floats:
        lengths = acquisition_of(files, self.per).fields_of_view
        files.require_unchanged()
        if not lengths:
            return np.zeros(self.shape, np.float32)
        return on_circle(max(lengths)).astype(np.float32)

    @property
    def summary_words(self) -> str:
        return "the field of view"
