"""A volume's field of view as an input, so that the statistics can tell its mean.

The logarithm of the length is an angle, and the input is that point on the unit circle. So every example's vector has
the same length, and the direction of a noisy sum gives the mean without dividing by a noisy count.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dopafed_common.data.acquisition import acquisition_of
from dopafed_common.data.limits import ImageError
from dopafed_common.data.pieces import Files
from dopafed_common.data.sources import Source, joint_hash
from dopafed_common.inputs.kinds import Input
from dopafed_common.inputs.machine import Machine
from dopafed_common.inputs.reader import InputReader
from dopafed_common.progress import READING, Progress, silent

SHORTEST, LONGEST = 10.0, 2000.0
"""In millimetres. A length outside these counts as the nearer one."""
_MIDDLE = math.sqrt(SHORTEST * LONGEST)
RADIANS_PER_LOG = 1.5 * math.pi / math.log(LONGEST / SHORTEST)


def on_circle(length: float) -> NDArray[np.float64]:
    angle = RADIANS_PER_LOG * math.log(min(max(length, SHORTEST), LONGEST) / _MIDDLE)
    return np.array([math.cos(angle), math.sin(angle)])


def length_at(point: NDArray[np.float64]) -> float:
    """Return the length in whose direction a point, or a sum of points, lies."""
    return _MIDDLE * math.exp(math.atan2(point[1], point[0]) / RADIANS_PER_LOG)


@dataclass(frozen=True)
class FieldOfViewInput(Input):
    @property
    def shape(self) -> tuple[int, ...]:
        return (2,)

    def embedder(self, machine: Machine, quick: bool) -> None:
        return None

    def layer(self, machine: Machine) -> Any:
        raise TypeError("No network takes a field of view.")

    def own_reader(self) -> type[InputReader]:
        return _Reader

    @property
    def summary_words(self) -> str:
        return "the field of view"


class _Reader(InputReader):
    def read(
        self,
        sources: Sequence[Source | str],
        *,
        hashes: Sequence[str] | None = None,
        private: bool = False,
        skip: Callable[[int, ImageError], None] | None = None,
        progress: Progress = silent,
    ) -> NDArray[np.float32]:
        """Return a point for each example, from its own headers alone."""
        points = np.zeros((len(sources), 2), np.float32)
        for index, source in enumerate(sources):
            progress(READING, index, len(sources))
            try:
                files = Files(Path(source) if isinstance(source, str) else source)
                lengths = acquisition_of(files, self._kind.per).fields_of_view
                if hashes is not None and joint_hash(files.hashes.values()) != hashes[index]:
                    raise ImageError(f"{source} has changed since the study was approved.")
            except ImageError as error:
                if skip is None:
                    raise
                skip(index, ImageError(str(error)))
                continue
            if lengths:
                points[index] = on_circle(max(lengths))
        progress(READING, len(sources), len(sources))
        return points
