"""Fitting a hospital's own head, alone and on top of the shared model's logits.

Each setting is a weight for those logits and a penalty on the head. All settings are fitted side by side, and are
judged by cross-validation over patients. A small hospital cannot tell close settings apart, so their heads are
averaged, each weighted by how well it did. bench/adaptation.py chose the constants.
"""

import itertools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from dopafed_client.adaptation.examples import Examples
from dopafed_common.tasks.task import Task

MIN_PATIENTS = _FOLDS = 5
_STEPS = 50
_MAX_COMPONENTS = 256
_MAX_NUMBERS = 2**24


@dataclass(frozen=True)
class Recipe:
    weights_of_shared: tuple[float, ...] = (0.0, 0.5, 1.0, 1.5)
    penalties: tuple[float, ...] = (0.01, 0.04, 0.16, 0.64, 2.5, 10.0, 160.0)
    whitening: float = 0.25
    """The power of its deviation by which each principal component is divided."""
    bias: float = 1.0
    temperature: float = 2.0
    """A setting whose squared error over all patients is larger by this much weighs e times less."""
    caution: float = 1.5
    """The squared error that each unit of weight on the shared logits must save, since validation overrates them."""


DEFAULT_RECIPE = Recipe()


@dataclass(frozen=True)
class OwnHead:
    weight_of_shared: float
    weight: Tensor
    """Classes × features."""
    bias: Tensor

    def logits(self, examples: Examples) -> Tensor:
        return self.weight_of_shared * examples.logits + examples.features @ self.weight.T + self.bias


def fit_heads(
    task: Task, examples: Examples, balanced: bool, recipe: Recipe = DEFAULT_RECIPE
) -> tuple[OwnHead, OwnHead]:
    """The head alone, and the adapted one. If `balanced`, they answer as if all classes were equally common."""
    centre, axes = _axes(examples.features, recipe.whitening)
    inputs = pad((examples.features - centre) @ axes, (0, 1), value=recipe.bias)
    wanted, usual = (
        torch.from_numpy(examples.wanted).float(),
        torch.from_numpy(task.usual_logits(examples.wanted)).float(),
    )
    settings = torch.tensor(list(itertools.product(recipe.weights_of_shared, recipe.penalties)))
    folds = torch.from_numpy(_folds(examples))
    errors, heads = [], []
    for some in settings.split(max(_MAX_NUMBERS // wanted.numel(), 1)):
        # Images × classes × settings. What the shared logits do not say of the classes' sizes, the hospital's own do.
        own_sizes = usual[:, None] * (1 if balanced else (1 - some[:, 0]).clamp(min=0))
        offsets = examples.logits[:, :, None] * some[:, 0] + own_sizes
        error = torch.zeros(len(some))
        for held in (folds == fold for fold in folds.unique()):
            head = _descend(task, inputs[~held], offsets[~held], wanted[~held], some[:, 1])
            answers = task.probabilities(offsets[held] + torch.tensordot(inputs[held], head, 1))
            error += (answers - wanted[held, :, None]).square().nansum(dim=(0, 1))
        head = _descend(task, inputs, offsets, wanted, some[:, 1])
        head[-1] = recipe.bias * head[-1] + (0 if balanced else own_sizes)
        errors.append(error)
        heads.append(head)
    images_each = len(examples) / len(np.unique(examples.patients))
    merits = (
        -(task.error_weight(examples.wanted) * torch.cat(errors) / images_each + recipe.caution * settings[:, 0])
        / recipe.temperature
    )

    def averaged(merits: Tensor) -> OwnHead:
        shares = merits.softmax(0)
        head = torch.cat(heads, dim=2) @ shares
        weight = (axes @ head[:-1]).T
        return OwnHead(float(settings[:, 0] @ shares), weight, head[-1] - weight @ centre)

    return averaged(merits.masked_fill(settings[:, 0] > 0, -torch.inf)), averaged(merits)


def _axes(features: Tensor, whitening: float) -> tuple[Tensor, Tensor]:
    """The features' mean, and their strongest directions, scaled so that an image is 1 long on average."""
    centre = features.double().mean(dim=0)
    _, singular, axes = torch.linalg.svd(features - centre, full_matrices=False)
    deviations = singular[:_MAX_COMPONENTS] / len(features) ** 0.5
    deviations = deviations[deviations > max(1e-4 * float(deviations[0]), 1e-6)]
    scales = deviations**-whitening
    return centre.float(), (axes[: len(scales)].T * scales / (deviations * scales).norm()).float()


def _folds(examples: Examples) -> np.ndarray:
    """Patients are dealt out in the order of their labels, so that each fold has its share of a rare class."""
    _, firsts, owners = np.unique(examples.patients, return_index=True, return_inverse=True)
    order = np.lexsort(np.nan_to_num(examples.wanted[firsts]).T)
    return (np.argsort(order) % _FOLDS)[owners]


def _descend(task: Task, inputs: Tensor, offsets: Tensor, wanted: Tensor, penalties: Tensor) -> Tensor:
    """Inputs × classes × settings: the heads that minimise the summed loss plus half the penalty times their square.

    It is Nesterov's descent, in steps that are scaled by the most that the loss can curve (Böhning's bound).
    """
    curvatures, basis = torch.linalg.eigh(inputs.T @ inputs / 2)
    inputs, steps = inputs @ basis, 1 / (curvatures.clamp(min=0)[:, None, None] + penalties)
    head = ahead = torch.zeros(inputs.shape[1], *offsets.shape[1:])
    for number in range(_STEPS):
        errors = (task.probabilities(offsets + torch.tensordot(inputs, ahead, 1)) - wanted[:, :, None]).nan_to_num()
        moved = ahead - steps * (torch.tensordot(inputs.T, errors, 1) + penalties * ahead)
        head, ahead = moved, moved + number / (number + 3) * (moved - head)
    return torch.tensordot(basis, head, 1)
