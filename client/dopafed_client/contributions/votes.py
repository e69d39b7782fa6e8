"""Voting: how a teacher is trained and how it votes. It learns from its own patients and the public images alone."""

import functools
import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import one_hot, pad

from dopafed_client.contributions.contribution import Ballot, Teach
from dopafed_common.inputs.bags import Bags
from dopafed_common.inputs.fixed_features import Components, fixed_features
from dopafed_common.models.softmax_pooling import PublicBags
from dopafed_common.stages.design import NetworkTeachers
from dopafed_common.stages.table import head_variances
from dopafed_common.study.terms import Terms

# Without the bias feature, data with uneven classes lost 12 points.
_BIAS = 0.1
_RIDGE = 0.3


def teaching(terms: Terms, pool: NDArray[np.float32] | Bags) -> Teach:
    """Return the function that trains one of this study's teachers. `pool` has the inputs of the public images."""
    assert terms.distillation is not None
    teachers, classes = terms.distillation.teachers, len(terms.classes)
    if isinstance(teachers, NetworkTeachers):
        assert not isinstance(pool, Bags)
        return Networks(pool, teachers, classes).teach
    settings = terms.distillation.components, classes, teachers.by_likeness
    return (BagHeads(pool, *settings) if isinstance(pool, Bags) else Heads(pool, *settings)).teach


class Heads:
    """Ridge regressions on the public images' principal components, or with few images, votes by similarity.

    A regression on one image votes against its class on unlike images. Those votes of the common class's many teachers
    would bury the rare class's own, so a teacher with up to `by_similarity` images votes only for classes it saw.
    Regressions did better on the many images of a malaria patient.

    The algebra is torch's, which aligns every tensor alike in memory. NumPy's alignment follows from whatever was
    allocated before, other patients' arrays included, and a kernel may round by it.
    """

    def __init__(self, pool: NDArray[np.float32], components: int, classes: int, by_similarity: int | None) -> None:
        self._classes = classes
        self._by_similarity = by_similarity or 0
        fitted = Components.fitted(pool, components)
        scales = np.sqrt(head_variances(fitted.variances))
        self._centre, self._axes = torch.tensor(fitted.centre), torch.tensor(fitted.axes * scales)
        self._pool = _with_bias(torch.tensor(fitted.pool * scales))
        self._ridge = _RIDGE * torch.eye(self._pool.shape[1], dtype=torch.float64)

    def teach(self, inputs: Tensor, labels: Tensor, seed: int) -> Ballot:
        """Fit one teacher, as a `Teach` does."""
        components = (torch.tensor(fixed_features(inputs.numpy())) - self._centre) @ self._axes
        classes = one_hot(labels, self._classes).double()
        if len(labels) <= self._by_similarity:
            return functools.partial(self._votes_by_similarity, components, classes)
        features, targets = _with_bias(components), classes - 1 / self._classes
        weights = torch.linalg.solve(features.T @ features + self._ridge, features.T @ targets)
        return functools.partial(self._votes, weights)

    def _votes(self, weights: Tensor) -> NDArray[np.float64]:
        """Return votes that are spread over the classes by how sure the teacher is, which gained up to 2 points."""
        return _at_full_length((self._pool @ weights).clamp(min=0))

    def _votes_by_similarity(self, components: Tensor, classes: Tensor) -> NDArray[np.float64]:
        """Return votes in which each of the teacher's images has an equal say."""
        similarity = (self._pool[:, :-1] @ components.T).clamp(min=0)
        return _at_full_length((similarity / similarity.norm(dim=0).clamp(min=1e-9)) @ classes)


class BagHeads(Heads):
    """Heads that are fitted to the means of their own bags, and pool each public bag by their own scores.

    A teacher that votes by similarity has no head, and compares the means. Letting it pool gave worse labels.
    """

    def __init__(self, pool: Bags, components: int, classes: int, by_similarity: int | None) -> None:
        super().__init__(pool.means(), components, classes, by_similarity)
        self._bags = PublicBags(_with_bias((torch.tensor(bag).double() - self._centre) @ self._axes) for bag in pool)

    def teach(self, inputs: Any, labels: Tensor, seed: int) -> Ballot:
        """Fit one teacher to its `HeldBags`, which are read one at a time."""
        return super().teach(torch.tensor(inputs.numpy().means()), labels, seed)

    def _votes(self, weights: Tensor) -> NDArray[np.float64]:
        return _at_full_length(self._bags.logits(weights).clamp(min=0))


def _at_full_length(votes: Tensor) -> NDArray[np.float64]:
    """Scale the votes to the norm of one whole vote on every image."""
    return (votes * (math.sqrt(len(votes)) / max(float(votes.norm()), 1e-9))).numpy()


def _with_bias(components: Tensor) -> Tensor:
    return pad(components, (0, 1), value=_BIAS)


class Networks:
    """Teachers that are networks trained whole, each with one vote for each public image."""

    def __init__(self, pool: NDArray[np.float32], teachers: NetworkTeachers, classes: int) -> None:
        # torch-geometric is slow to import. It is imported here, so that no teacher's time includes that.
        from dopafed_common.models.students import networks as fitting

        self._fitting = fitting
        self._pool = torch.from_numpy(pool)
        self._teachers = teachers
        self._classes = classes

    def teach(self, inputs: Tensor, labels: Tensor, seed: int) -> Ballot:
        """Train one teacher, as a `Teach` does."""
        targets = one_hot(labels, self._classes).float()
        network = self._fitting.fitted(self._teachers.spec, inputs, targets, self._teachers.epochs, seed)
        choices = self._fitting.probabilities(network, self._pool).argmax(dim=1)
        return lambda: one_hot(choices, self._classes).double().numpy()
