"""Small teachers. Each learns from its own patients and the public images alone."""

import functools
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from dopafed_common.distillation.features import Components

Ballot = Callable[[], NDArray[np.float64]]
"""Gives a trained teacher's votes: a row for each public image, and a column for each of the study's classes."""

# docs/distillation.md says how these were chosen.
_WHITENING = 0.75
_BIAS = 0.1
_RIDGE = 0.3


class Heads:
    """Ridge regressions on the public images' principal components."""

    def __init__(self, pool: NDArray[np.float32], components: int, classes: int) -> None:
        self._classes = classes
        self._components = Components.fitted(pool, components)
        variances = self._components.variances ** (1 - _WHITENING)
        self._scales = np.sqrt(variances / variances.sum())
        self._pool = self._scaled(self._components.pool)

    def teach(self, inputs: Tensor, labels: Tensor, seed: int) -> Ballot:
        features = self._scaled(self._components.of(inputs.numpy()))
        targets = np.eye(self._classes)[labels.numpy()] - 1 / self._classes
        weights = np.linalg.solve(features.T @ features + _RIDGE * np.eye(features.shape[1]), features.T @ targets)
        return functools.partial(self._votes, weights)

    def _votes(self, weights: NDArray[np.float64]) -> NDArray[np.float64]:
        """A teacher spreads its votes by how sure it is, to the same length as one whole vote on every image."""
        votes = np.maximum(self._pool @ weights, 0)
        return votes * (np.sqrt(len(votes)) / max(float(np.linalg.norm(votes)), 1e-9))

    def _scaled(self, components: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.pad(components * self._scales, ((0, 0), (0, 1)), constant_values=_BIAS)
