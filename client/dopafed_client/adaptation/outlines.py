"""A hospital's own outlines. The study's network trains without noise, from nothing and from the shared weights.

The weights after some numbers of steps are judged by cross-validation over patients, and averaged by how well they did.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import normalize

from dopafed_common.data.classes import Target
from dopafed_common.data.sources import Source
from dopafed_common.inputs.reader import InputReader
from dopafed_common.models.classifier import Classifier
from dopafed_common.models.networks import weights_of
from dopafed_common.models.outliner import Outliner
from dopafed_common.models.spec import AdaptedSpec, OutlineSpec
from dopafed_common.progress import Progress, silent
from dopafed_common.tasks.overlaps import dice
from dopafed_common.tasks.task import Outcomes

_FOLDS, _STEP, _MOMENTUM = 3, 2.0, 0.9
_STOPS = (8, 20, 50, 120)
_TEMPERATURE = 0.1
"""Weights whose Dice, summed over the patients, is lower by this much count e times less."""


@dataclass(frozen=True)
class Outlined:
    inputs: Any
    """Samples to train on, or scans to score."""
    targets: NDArray[np.int64]
    wanted: NDArray[np.float64]
    patients: NDArray[np.intp]

    def __len__(self) -> int:
        return len(self.patients)


def examples_of(
    model: Classifier, inputs: Any, fixed_inputs: Any, targets: Sequence[Target], patients: NDArray[np.intp]
) -> Outlined:
    return Outlined(inputs, np.asarray(targets), np.zeros((len(targets), 0)), patients)


def read_examples(
    model: Classifier,
    paths: Sequence[Source],
    targets: Sequence[Target],
    patients: NDArray[np.intp],
    *,
    quick: bool,
    private: bool = True,
    progress: Progress = silent,
) -> Outlined:
    """As at a node, the examples that train are read `quick`, and those that are scored are not."""
    reader = InputReader(model.spec.input if quick else model.spec.scored_input, model.machine, quick=quick)
    return examples_of(model, reader.read(paths, private=private, progress=progress), None, targets, patients)


@dataclass(frozen=True)
class _Own:
    model: Classifier
    weight_of_shared: float

    def outcomes(self, examples: Outlined) -> Outcomes:
        return self.model.outcomes(examples.inputs)

    def saved(self) -> Classifier:
        return self.model


@torch.no_grad()
def own_outliners(shared: Classifier, training: Outlined, *_: object) -> dict[str, Any]:
    spec, samples = shared.spec, torch.from_numpy(training.inputs)
    assert isinstance(spec, OutlineSpec)
    network, owners = Outliner(spec), np.unique(training.patients, return_inverse=True)[1]
    shares = torch.from_numpy(1 / np.bincount(owners)[owners]).float()
    mean = torch.from_numpy(spec.input.mean_features(training.inputs)).sum(dim=0)
    own = normalize(mean, dim=0) * bool(spec.centred_features)
    starts = (own, torch.zeros_like(network.linear.weight)), (shared.network.direction, shared.network.linear.weight)

    def descents(kept: NDArray[np.bool_]) -> Tensor:
        own = torch.from_numpy(kept)
        return torch.cat([_descend(network, mean, first, samples[own], shares[own]) for mean, first in starts])

    merits = torch.zeros(len(starts) * (len(_STOPS) + 1))
    for held in (owners % _FOLDS == fold for fold in range(_FOLDS)):
        for place, weights in enumerate(descents(~held)):
            found = _with(network, weights).outcomes(training.inputs[held]).astype(float)
            merits[place] += float(dice(found[..., 0], found[..., 1]).mean(axis=1) @ shares[held].numpy())
    candidates, is_from_shared = descents(np.ones(len(owners), bool)), torch.arange(len(merits)) > len(_STOPS)

    def averaged(merits: Tensor) -> _Own:
        parts = (merits / _TEMPERATURE).softmax(0)
        weights = weights_of(_with(network, torch.tensordot(parts, candidates, 1)))
        model = Classifier(AdaptedSpec.on(spec), shared.classes, weights, shared.machine)
        model.domain = shared.domain
        return _Own(model, float(parts[is_from_shared].sum()))

    alone = averaged(merits.masked_fill(is_from_shared, -torch.inf))
    return {"alone": alone, "shared": _Own(shared, 1.0), "adapted": averaged(merits)}


def _with(network: Outliner, weights: Tensor) -> Outliner:
    """For weights that have had their direction projected out."""
    network.direction.zero_()
    network.linear.weight.copy_(weights)
    return network


def _descend(network: Outliner, direction: Tensor, first: Tensor, samples: Tensor, shares: Tensor) -> Tensor:
    """The first weights, and for each stop the mean of those since the one before."""
    _with(network, first).direction.copy_(direction)
    weights, velocity, found = network.linear.weight, torch.zeros_like(first), [first]
    for steps in np.diff(_STOPS, prepend=0).tolist():
        found.append(torch.zeros_like(first))
        for _ in range(steps):
            velocity = _MOMENTUM * velocity + (
                shares @ normalize(network.gradients(samples), dim=1, eps=0.005)
            ).view_as(first)
            weights -= _STEP / shares.sum() * velocity
            found[-1] += weights / steps
    return network.projected(torch.stack(found))
