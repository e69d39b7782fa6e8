"""Small teachers. Each learns from its own patients and the public images alone."""

import functools
import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import one_hot, pad

from dopafed_client.contributions.contribution import Ballot
from dopafed_common.inputs.fixed_features import Components, fixed_features
from dopafed_common.stages.table import head_variances

# docs/distillation.md says how these were chosen.
_BIAS = 0.1
_RIDGE = 0.3


class Heads:
    """Ridge regressions on the public images' principal components, or with few images, votes by likeness.

    A regression on one image votes against its class on unlike images. Those votes of the common class's many teachers
    would bury the rare class's own, so a teacher with up to `by_likeness` images votes only for classes that it saw.

    The algebra is torch's, which aligns every tensor alike in memory. NumPy's alignment follows from whatever was
    allocated before, other patients' arrays included, and a kernel may round by it.
    """

    def __init__(self, pool: NDArray[np.float32], components: int, classes: int, by_likeness: int | None) -> None:
        self._classes = classes
        self._by_likeness = by_likeness or 0
        fitted = Components.fitted(pool, components)
        scales = np.sqrt(head_variances(fitted.variances))
        self._centre, self._axes = torch.tensor(fitted.centre), torch.tensor(fitted.axes * scales)
        self._pool = _with_bias(torch.tensor(fitted.pool * scales))
        self._ridge = _RIDGE * torch.eye(self._pool.shape[1], dtype=torch.float64)

    def teach(self, inputs: Tensor, labels: Tensor, seed: int) -> Ballot:
        components = (torch.tensor(fixed_features(inputs.numpy())) - self._centre) @ self._axes
        classes = one_hot(labels, self._classes).double()
        if len(labels) <= self._by_likeness:
            return functools.partial(self._votes_by_likeness, components, classes)
        features, targets = _with_bias(components), classes - 1 / self._classes
        weights = torch.linalg.solve(features.T @ features + self._ridge, features.T @ targets)
        return functools.partial(self._votes, weights)

    def _votes(self, weights: Tensor) -> NDArray[np.float64]:
        """A teacher spreads its votes by how sure it is."""
        return _at_full_length((self._pool @ weights).clamp(min=0))

    def _votes_by_likeness(self, components: Tensor, classes: Tensor) -> NDArray[np.float64]:
        """Each of the teacher's images has an equal say."""
        likeness = (self._pool[:, :-1] @ components.T).clamp(min=0)
        return _at_full_length((likeness / likeness.norm(dim=0).clamp(min=1e-9)) @ classes)


def _at_full_length(votes: Tensor) -> NDArray[np.float64]:
    """As long as one whole vote on every image."""
    return (votes * (math.sqrt(len(votes)) / max(float(votes.norm()), 1e-9))).numpy()


def _with_bias(components: Tensor) -> Tensor:
    return pad(components, (0, 1), value=_BIAS)
