"""Small teachers. Each learns from its own patients and the public images alone."""

import functools
import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import one_hot, pad

from dopafed_client.contributions.contribution import Ballot
from dopafed_common.inputs.components import Components, fixed_features

# docs/distillation.md says how these were chosen.
_WHITENING = 0.75
_BIAS = 0.1
_RIDGE = 0.3


class Heads:
    """Ridge regressions on the public images' principal components.

    The algebra is torch's, which aligns every tensor alike in memory. NumPy's alignment follows from whatever was
    allocated before, other patients' arrays included, and a kernel may round by it.
    """

    def __init__(self, pool: NDArray[np.float32], components: int, classes: int) -> None:
        self._classes = classes
        fitted = Components.fitted(pool, components)
        variances = fitted.variances ** (1 - _WHITENING)
        scales = np.sqrt(variances / variances.sum())
        self._centre, self._axes = torch.tensor(fitted.centre), torch.tensor(fitted.axes * scales)
        self._pool = _with_bias(torch.tensor(fitted.pool * scales))
        self._ridge = _RIDGE * torch.eye(self._pool.shape[1], dtype=torch.float64)

    def teach(self, inputs: Tensor, labels: Tensor, seed: int) -> Ballot:
        features = _with_bias((torch.tensor(fixed_features(inputs.numpy())) - self._centre) @ self._axes)
        targets = one_hot(labels, self._classes).double() - 1 / self._classes
        weights = torch.linalg.solve(features.T @ features + self._ridge, features.T @ targets)
        return functools.partial(self._votes, weights)

    def _votes(self, weights: Tensor) -> NDArray[np.float64]:
        """A teacher spreads its votes by how sure it is, to the same length as one whole vote on every image."""
        votes = (self._pool @ weights).clamp(min=0)
        return (votes * (math.sqrt(len(votes)) / max(float(votes.norm()), 1e-9))).numpy()


def _with_bias(components: Tensor) -> Tensor:
    return pad(components, (0, 1), value=_BIAS)
