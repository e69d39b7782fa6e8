"""The one method by which a hospital fits its own model, whatever the task.

An own model's logits are a multiple of the shared model's, plus a linear head. A setting is that multiple and a ridge
penalty on the head. All settings are fitted side by side, by Nesterov's descent on the task's loss, and are judged by
cross-validation over patients. A small hospital cannot tell close settings apart, so their heads are averaged, each
weighted by how well it did. The settings that give the shared model no weight make the model that is trained alone.

A `Problem` supplies the loss and the validation error. `ExampleProblem` has one row of logits for an example,
`SharedScoreProblem` one score, and `PixelProblem` a row for each sampled pixel. bench/adaptation.py chose the
constants.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import normalize, pad, softplus

from dopafed_common.data.input_columns import Covariate
from dopafed_common.inputs.covariates import Slots
from dopafed_common.models.segmentation_spec import SegmentationSpec
from dopafed_common.models.segmenter import Segmenter, overlaps
from dopafed_common.tasks.segmentation.metrics import dice
from dopafed_common.tasks.task import Task

MIN_PATIENTS = 5
_STEPS = 50
_MAX_COMPONENTS = 256
_MAX_NUMBERS = 2**24
_SAMPLES_AT_ONCE = 8
# This makes a patient's loss of Dice count about as much as their squared error does for classes.
_DICE_WEIGHT = 20.0

Rows = NDArray[np.intp]
"""The indices of some of a hospital's examples."""


@dataclass(frozen=True)
class Examples:
    """A hospital's labelled examples as a fit sees them. Each field has a row for each example."""

    features: Any
    """Fixed features. In segmentation they are samples of pixels to train on, or whole scans to score."""
    logits: Tensor
    """The shared model's logits. A segmentation's are computed when they are needed, so it has no columns here."""
    labels: NDArray[np.int64]
    targets: NDArray[np.float64]
    """The probabilities that would be right, with NaN for those that are unknown."""
    patients: NDArray[np.intp]
    """Examples of one patient have the same number."""

    def __len__(self) -> int:
        return len(self.patients)

    def only(self, rows: Rows | NDArray[np.bool_]) -> "Examples":
        """Return the examples at these indices, or under this mask."""
        return Examples(*(getattr(self, field.name)[rows] for field in fields(self)))


def numbered(identities: Sequence[object]) -> NDArray[np.intp]:
    """Return a number for each identity, which is the same for equal ones."""
    numbers: dict[object, int] = {}
    return np.array([numbers.setdefault(identity, len(numbers)) for identity in identities], np.intp)


@dataclass(frozen=True)
class Recipe:
    """The settings to try, and how they are weighted."""

    weights_of_shared: tuple[float, ...] = (0.0, 0.5, 1.0, 1.5)
    penalties: tuple[float, ...] = (0.01, 0.04, 0.16, 0.64, 2.5, 10.0, 160.0)
    folds: int = MIN_PATIENTS
    whitening: float = 0.25
    """The power of its standard deviation by which each principal component of an example's features is divided."""
    bias: float = 1.0
    temperature: float = 2.0
    """A setting whose error over all patients is larger by this much weighs e times less."""
    caution: float = 1.5
    """The error that each unit of weight on the shared logits must save, since validation overrates them."""


DEFAULT_RECIPE = Recipe()
PIXEL_RECIPE = Recipe(weights_of_shared=(0.0, 1.0), penalties=(0.16, 2.5, 40.0), folds=3)
"""Each setting costs hundreds of rows for an example here, so there are fewer settings and folds."""


@dataclass(frozen=True)
class OwnHead:
    """A fitted head, and the multiple of the shared logits to which it is added."""

    weight_of_shared: float
    weight: Tensor
    """Classes × features."""
    bias: Tensor

    def logits(self, examples: Examples) -> Tensor:
        """Return the logits, examples × classes, where each example has one row of features."""
        return self.weight_of_shared * examples.logits + examples.features @ self.weight.T + self.bias


class Loss(NamedTuple):
    """The task's loss, summed over some examples, in coordinates that suit the descent."""

    gradient: Callable[[Tensor], Tensor]
    """It takes heads in those coordinates, and returns their gradients."""
    basis: Tensor
    """Its columns are the coordinates' axes, which are orthonormal."""
    curvatures: Tensor
    """The inverse of the step along each axis."""


class Problem(Protocol):
    """What the method needs of a task. Heads are inputs × scores × settings, and `weights` is by setting."""

    examples: Examples
    scores: int
    numbers: int
    """How many logits one setting has over all examples."""

    def loss(self, rows: Rows, weights: Tensor) -> Loss:
        """Return the loss on some examples, where the shared logits have these weights."""

    def errors(self, rows: Rows, weights: Tensor, heads: Tensor) -> Tensor:
        """Return each setting's validation error, summed over some examples."""

    def mean_head(self, weights: Tensor, heads: Tensor, shares: Tensor) -> OwnHead:
        """Return the mean of the settings' models, in which each has its share."""


@torch.no_grad()
def fit_heads(problem: Problem, recipe: Recipe = DEFAULT_RECIPE) -> tuple[OwnHead, OwnHead]:
    """Return the head that is trained alone, and the adapted one."""
    examples = problem.examples
    settings = torch.tensor(list(itertools.product(recipe.weights_of_shared, recipe.penalties)))
    folds = _folds(examples, recipe.folds)
    errors, heads = [], []
    for some in settings.split(max(_MAX_NUMBERS // problem.numbers, 1)):
        weights, penalties = some.T
        error = torch.zeros(len(some))
        for fold in np.unique(folds):
            held, kept = np.flatnonzero(folds == fold), np.flatnonzero(folds != fold)
            error += problem.errors(held, weights, _descend(problem, kept, weights, penalties))
        errors.append(error)
        heads.append(_descend(problem, np.arange(len(examples)), weights, penalties))

    weights, fitted = settings[:, 0], torch.cat(heads, dim=2)
    examples_each = len(examples) / len(np.unique(examples.patients))
    merits = -(torch.cat(errors) / examples_each + recipe.caution * weights) / recipe.temperature
    alone = problem.mean_head(weights, fitted, merits.masked_fill(weights > 0, -torch.inf).softmax(0))
    return alone, problem.mean_head(weights, fitted, merits.softmax(0))


def _folds(examples: Examples, count: int) -> NDArray[np.intp]:
    """Deal the patients out in the order of their labels, so that each fold has its share of a rare class."""
    _, firsts, owners = np.unique(examples.patients, return_index=True, return_inverse=True)
    order = np.lexsort(np.nan_to_num(examples.targets[firsts]).T)
    return (np.argsort(order) % count)[owners]


def _descend(problem: Problem, rows: Rows, weights: Tensor, penalties: Tensor) -> Tensor:
    """Return the heads that minimise the loss on `rows` plus half the penalty times their squared norm."""
    loss = problem.loss(rows, weights)
    steps = 1 / (loss.curvatures[:, None, None] + penalties)
    heads = ahead = torch.zeros(len(loss.basis), problem.scores, len(weights))
    for number in range(_STEPS):
        moved = ahead - steps * (loss.gradient(ahead) + penalties * ahead)
        ahead = moved + number / (number + 3) * (moved - heads)
        heads = moved
    return torch.tensordot(loss.basis, heads, 1)


class ExampleProblem:
    """A head on the principal components of each example's features, validated by its squared error.

    If `balanced`, the model answers as if all classes were equally common.
    """

    def __init__(
        self,
        task: Task,
        examples: Examples,
        balanced: bool,
        recipe: Recipe = DEFAULT_RECIPE,
        covariates: Sequence[Covariate] = (),
    ) -> None:
        self.examples, self.scores = examples, examples.targets.shape[1]
        self.numbers = examples.targets.size
        self._task = task
        self._balanced = balanced
        self._bias = recipe.bias
        self._centre, self._axes = _axes_of(examples.features, covariates, recipe.whitening)
        self._inputs = pad((examples.features - self._centre) @ self._axes, (0, 1), value=recipe.bias)
        self._targets = torch.from_numpy(examples.targets).float()[:, :, None]
        self._usual_logits = torch.from_numpy(_usual_logits(task, examples.targets)).float()[:, None]
        # This makes the squared errors of a number as large as those of classes.
        self._error_weight = (
            1.0 if _are_binary(examples.targets) else 0.5 / max(float(np.nanvar(examples.targets)), 1e-9)
        )

    def loss(self, rows: Rows, weights: Tensor) -> Loss:
        # The cross-entropy curves by at most half the inputs' second moments (Böhning's bound).
        curvatures, basis = torch.linalg.eigh(self._inputs[rows].T @ self._inputs[rows] / 2)
        inputs, offsets, targets = self._inputs[rows] @ basis, self._offsets(rows, weights), self._targets[rows]

        def gradient(heads: Tensor) -> Tensor:
            return torch.tensordot(inputs.T, self._residuals(inputs, heads, offsets, targets), 1)

        return Loss(gradient, basis, curvatures.clamp(min=0))

    def errors(self, rows: Rows, weights: Tensor, heads: Tensor) -> Tensor:
        residuals = self._residuals(self._inputs[rows], heads, self._offsets(rows, weights), self._targets[rows])
        return self._error_weight * residuals.square().sum(dim=(0, 1))

    def mean_head(self, weights: Tensor, heads: Tensor, shares: Tensor) -> OwnHead:
        head = heads @ shares
        weight = (self._axes @ head[:-1]).T
        bias = self._bias * head[-1] - weight @ self._centre
        if not self._balanced:
            bias += self._priors(weights) @ shares
        return OwnHead(float(weights @ shares), weight, bias)

    def _residuals(self, inputs: Tensor, heads: Tensor, offsets: Tensor, targets: Tensor) -> Tensor:
        """Return the probabilities less the known targets, which is the loss's gradient by the logits."""
        return (self._task.predictor.probabilities(offsets + torch.tensordot(inputs, heads, 1)) - targets).nan_to_num()

    def _offsets(self, rows: Rows, weights: Tensor) -> Tensor:
        """Return the logits without the head, as examples × classes × settings."""
        return self.examples.logits[rows][:, :, None] * weights + self._priors(weights)

    def _priors(self, weights: Tensor) -> Tensor:
        """Return the logits of the hospital's own class sizes, as far as the shared logits do not hold such sizes."""
        if self._balanced:
            return self._usual_logits
        return self._usual_logits * (1 - weights).clamp(min=0)


class SharedScoreProblem(ExampleProblem):
    """The same for a task whose outputs share one score. A head ends with a bias for each output.

    It is validated by its cross-entropy, since squared errors say little where most probabilities are small.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._outputs, self.scores = self.scores, 1

    def loss(self, rows: Rows, weights: Tensor) -> Loss:
        inputs, is_known = self._inputs[rows], (~self._targets[rows, :, 0].isnan()).float()
        # Each known output is like a row of its own, with the inputs and a 1 for its bias.
        across = inputs.T @ is_known
        top = torch.cat([inputs.T @ (inputs * is_known.sum(dim=1, keepdim=True)), across], dim=1)
        curvatures, basis = torch.linalg.eigh(torch.cat([top, torch.cat([across.T, is_known.sum(0).diag()], 1)]) / 4)

        def gradient(heads: Tensor) -> Tensor:
            logits = self._logits(rows, weights, torch.tensordot(basis, heads, 1))
            residuals = (logits.sigmoid() - self._targets[rows]).nan_to_num()
            return (basis.T @ torch.cat([inputs.T @ residuals.sum(dim=1), residuals.sum(dim=0)]))[:, None]

        return Loss(gradient, basis, curvatures.clamp(min=0))

    def errors(self, rows: Rows, weights: Tensor, heads: Tensor) -> Tensor:
        logits = self._logits(rows, weights, heads)
        return (softplus(logits) - self._targets[rows] * logits).nansum(dim=(0, 1))

    def mean_head(self, weights: Tensor, heads: Tensor, shares: Tensor) -> OwnHead:
        of_inputs, biases = heads.split([len(heads) - self._outputs, self._outputs])
        head = super().mean_head(weights, of_inputs.expand(-1, self._outputs, -1), shares)
        return replace(head, bias=head.bias + biases[:, 0] @ shares)

    def _logits(self, rows: Rows, weights: Tensor, heads: Tensor) -> Tensor:
        of_inputs, biases = heads[:, 0].split([len(heads) - self._outputs, self._outputs])
        return self._offsets(rows, weights) + (self._inputs[rows] @ of_inputs)[:, None] + biases


def _are_binary(targets: NDArray[np.float64]) -> bool:
    return bool(np.isin(np.nan_to_num(targets), (0, 1)).all())


def _usual_logits(task: Task, targets: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the logits that say only what the targets are on average. Half a made-up example keeps them finite."""
    made_up = 0.5 if _are_binary(targets) else 0
    having = np.nansum(targets, axis=0) + made_up
    if task.objective.link == "softmax":
        return np.log(having / having.sum())
    return np.log(having / (np.nansum(1 - targets, axis=0) + made_up))


def _axes_of(features: Tensor, covariates: Sequence[Covariate], whitening: float) -> tuple[Tensor, Tensor]:
    """Return the features' mean, and a matrix from their distances from it to a head's inputs.

    The images and the columns are each brought to unit length, so that neither drowns the other.
    """
    if not covariates:
        return _principal_axes(features, whitening)
    slots = Slots.of(covariates)
    sizes = [len(slots.column), len(covariates)]
    images, values, missing = features.split([features.shape[1] - sum(sizes), *sizes], dim=1)
    # A missing value is 0 with a mark. This matrix puts its column's mean in its place, and drops the mark.
    is_given = 1 - missing[:, slots.column]
    means = values.sum(dim=0) / is_given.sum(dim=0).clamp(min=1)
    imputing = torch.cat([torch.eye(len(means)), means * torch.eye(len(covariates))[:, slots.column]])
    stds = ((values - means) * is_given).square().mean(dim=0).sqrt()
    imputing *= torch.where(torch.from_numpy(slots.is_number > 0) & (stds > 1e-4), 0.5**0.5 / stds, 1)
    columns = torch.cat([values, missing], dim=1)
    axes = [imputing @ _principal_axes(columns @ imputing, whitening)[1]]
    if images.shape[1]:
        axes.insert(0, _principal_axes(images, whitening)[1])
    return features.mean(dim=0), torch.block_diag(*axes)


def _principal_axes(features: Tensor, whitening: float) -> tuple[Tensor, Tensor]:
    """Return the features' mean, and their strongest directions, scaled so that an example is 1 long on average."""
    centre = features.double().mean(dim=0)
    _, singular, axes = torch.linalg.svd(features - centre, full_matrices=False)
    stds = singular[:_MAX_COMPONENTS] / len(features) ** 0.5
    stds = stds[stds > max(1e-4 * float(stds[0]), 1e-6)]
    scales = stds**-whitening
    return centre.float(), (axes[: len(scales)].T * scales / (stds * scales).norm()).float()


class PixelProblem:
    """A head on each sampled pixel, with the study's own features and loss, validated by its Dice.

    As in a study, each example's gradient is scaled to unit length. The descent therefore never settles, and one
    hospital's Dice moves by a few hundredths with the last step. `network` has the features and no mean token, and
    `shared_weight` is the shared model's weight matrix, structures × inputs, with its mean token projected out.
    """

    def __init__(self, spec: SegmentationSpec, network: Segmenter, examples: Examples, shared_weight: Tensor) -> None:
        self.examples, self.scores = examples, examples.targets.shape[1]
        self.numbers = examples.targets.size * spec.points
        self._objective = spec.task.objective
        self._network = network
        self._shared_weight = shared_weight
        samples = torch.from_numpy(examples.features)
        self._inputs = [network.features(sample[None])[0] for sample in samples]
        self._masks = samples[:, :, None, -len(spec.structures) - 1 :].contiguous()
        self._targets = torch.from_numpy(examples.targets).float()[:, None]
        if spec.centred_features:
            mean = torch.from_numpy(spec.input.mean_features(examples.features)).sum(dim=0)
            network.direction.copy_(normalize(mean, dim=0))

    def loss(self, rows: Rows, weights: Tensor) -> Loss:
        def gradient(heads: Tensor) -> Tensor:
            total = torch.zeros(heads.shape[::-1])
            for some, outputs in self._outputs(rows, weights, heads):
                with torch.enable_grad():
                    logits = self._network.structure_logits(outputs.requires_grad_())
                    losses = self._objective.loss(logits, self._targets[some], self._masks[some], None)
                    (errors,) = torch.autograd.grad(losses.sum(), outputs)
                each = torch.stack(
                    [own.flatten(1).T @ self._inputs[row] for row, own in zip(some, errors, strict=True)]
                )
                each = self._network.projected(each).view(len(some), len(weights), -1)
                total += normalize(each, dim=2, eps=self._objective.clip or 0).sum(dim=0).view(total.shape)
            return total.permute(2, 1, 0)

        inputs = self._shared_weight.shape[1]
        return Loss(gradient, torch.eye(inputs), torch.full((inputs,), len(rows) / self._network.own_step))

    def errors(self, rows: Rows, weights: Tensor, heads: Tensor) -> Tensor:
        total = torch.zeros(len(weights))
        for some, outputs in self._outputs(rows, weights, heads):
            shared, in_all = overlaps(self._network.structure_logits(outputs), self._masks[some]).unbind(dim=-1)
            missed = 1 - torch.from_numpy(dice(shared.double().numpy(), in_all.double().numpy()))
            total += (missed * self._targets[some]).nanmean(dim=2).nansum(dim=0)
        return _DICE_WEIGHT * total

    def mean_head(self, weights: Tensor, heads: Tensor, shares: Tensor) -> OwnHead:
        # The network's last input is constant, so the weights hold the bias.
        return OwnHead(float(weights @ shares), (heads @ shares).T, torch.zeros(heads.shape[1]))

    def _outputs(self, rows: Rows, weights: Tensor, heads: Tensor) -> Iterator[tuple[Rows, Tensor]]:
        """Yield a few examples at a time, with their outputs as examples × points × settings × structures."""
        matrix = weights[:, None, None] * self._shared_weight + heads.permute(2, 1, 0)
        columns = matrix.flatten(0, 1).T.contiguous()
        for start in range(0, len(rows), _SAMPLES_AT_ONCE):
            some = rows[start : start + _SAMPLES_AT_ONCE]
            yield some, torch.stack([self._inputs[row] @ columns for row in some]).unflatten(2, matrix.shape[:2])
