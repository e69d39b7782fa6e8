"""The network that adds up three scores: that of the images, that of the input columns, and a bias for each output.

It may lack the images or the columns. If the task has one score for all its outputs, they differ only in their biases.
The columns are centred and scaled by what the statistics say, so each takes about the same part of a gradient whatever
its unit. Their score is linear, so each weight can be reported. bench/survival.py chose the constants.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import expit, softmax
from torch import Tensor, nn

from dopafed_common.data.input_columns import Covariate
from dopafed_common.inputs.covariates import KNOTS, Slots, histogram_sizes, split
from dopafed_common.models.model import Model
from dopafed_common.models.spec import AdditiveSpec
from dopafed_common.tasks.private_scoring import MIN_SIGNAL_TO_NOISE, nearest_counts
from dopafed_common.tasks.scores import Floats

NUMBER_GAIN = 1.5
"""A number is scaled to this many times the standard deviation of a column with two even categories.

Categories are not scaled, since a rare one would then add as much noise to a score as a common one.
"""
_EVEN_STD = 0.5**0.5


class ColumnScaling(NamedTuple):
    """What is taken from each slot, and what it is then multiplied by."""

    centre: Floats
    scale: Floats

    @classmethod
    def of(cls, covariates: Sequence[Covariate], histograms: Floats, noise: float, patients: float) -> "ColumnScaling":
        """Return the scaling that makes a patient's slots about 1 long, from the columns' noisy histograms."""
        centres, scales, squared_length = [], [], 0.0
        parts = np.split(histograms, np.cumsum(histogram_sizes(covariates))[:-1])
        for covariate, noisy in zip(covariates, parts, strict=True):
            shares = _shares(noisy, noise, patients)
            if covariate.categories:
                centre, variance, scale = shares, float(shares @ (1 - shares)), 1.0
            else:
                knots = np.linspace(0, 1, KNOTS)
                centre = np.array([shares @ knots])
                variance = max(float(shares @ (knots - centre) ** 2), (knots[1] / 3) ** 2)
                scale = NUMBER_GAIN * _EVEN_STD / variance**0.5
            centres.append(centre)
            scales.append(np.full(len(centre), scale))
            squared_length += variance * scale**2
        return cls(np.concatenate(centres), np.concatenate(scales) / max(squared_length, 0.1) ** 0.5)


def _shares(noisy: Floats, noise: float, patients: float) -> Floats:
    """Return a histogram's shares. Everybody is taken to have a value, unless the noise cannot explain the gap."""
    total = float(noisy.sum())
    if total > patients - MIN_SIGNAL_TO_NOISE * noise * len(noisy) ** 0.5:
        total = patients
    counts = nearest_counts(noisy, total) + (noise / 4 + 1e-9) / len(noisy)
    return counts / counts.sum()


class Additive(Model):
    """A network on images, if there is one, beside a linear layer on the columns."""

    centre: Tensor
    scale: Tensor

    def __init__(self, spec: AdditiveSpec, outputs: int, images: Model | None) -> None:
        super().__init__(spec, outputs)
        self._covariates, self._link = spec.example.cut.covariates, spec.task.objective.link
        self._slots = Slots.of(self._covariates)
        self._slot_tensors = Slots(*map(torch.from_numpy, self._slots))
        self.register_buffer("centre", torch.zeros(len(self._slots.column)))
        self.register_buffer("scale", torch.ones(len(self._slots.column)))
        self.weight = nn.Parameter(torch.zeros(spec.scores(outputs), len(self._slots.column)))
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.images = images

    def forward(self, inputs: Tensor) -> Tensor:
        images, shares = split(inputs, len(self._covariates))
        scores = (self._slot_tensors.centred(shares.float(), self.centre) * self.scale) @ self.weight.T
        if self.images is not None:
            scores = scores + self.images(images)
        return self.with_prior(scores + self.bias)

    def image_network(self) -> Model:
        return self if self.images is None else self.images

    def scale_columns(self, histograms: Floats, noise: float, patients: float, length: float) -> None:
        scaling = ColumnScaling.of(self._covariates, histograms, noise, patients)
        self.centre.copy_(torch.from_numpy(scaling.centre))
        self.scale.copy_(torch.from_numpy(length * scaling.scale))

    def require_trainable(self) -> None:
        if self.images is not None:
            self.images.require_trainable()

    def set_progress(self, share: float) -> None:
        if self.images is not None:
            self.images.set_progress(share)

    def placed(self, device: str) -> Self:
        """Stay on the CPU unless there are images, since the rest is too small for a GPU."""
        if self.images is None:
            return self
        self.images.placed(device)
        self._slot_tensors = Slots(*(part.to(device) for part in self._slot_tensors))
        return self.to(device)

    def closed_form(self) -> "ClosedForm | None":
        return ClosedForm(self, self._slots, self._link) if self.images is None else None

    def column_weights(self, noise: float) -> Iterator[tuple[str, Floats, float]]:
        """Yield what each row is about, its effect on each score, and the standard deviation of that effect.

        `noise` is that of a trained weight. A category is compared with the column's first.
        """
        weights, scale = self.weight.double().numpy(force=True), self.scale.double().numpy(force=True)
        if self._link == "softmax":  # What all classes' weights have in common changes no answer.
            weights, noise = weights - weights.mean(axis=0), noise * (1 - 1 / len(weights)) ** 0.5
        for place, covariate in enumerate(self._covariates):
            first, *others = np.flatnonzero(self._slots.column == place)
            factor = float(scale[first])
            for slot, name in zip(others, covariate.categories[1:], strict=True):
                words = f"{covariate.name}: {name}, against {covariate.categories[0]}"
                yield words, factor * (weights[:, slot] - weights[:, first]), factor * noise * 2**0.5
            if not covariate.categories:
                span = covariate.high - covariate.low
                step = 10.0 ** np.floor(np.log10(span / 4))
                words = f"{covariate.name}: {step:g} {covariate.unit or ''}".strip() + " more"
                yield words, factor * step / span * weights[:, first], factor * step / span * noise


class ClosedForm:
    """The gradients of the default loss for a network without images, which are several times quicker in NumPy."""

    def __init__(self, network: Additive, slots: Slots, link: str) -> None:
        self._slots, self._link = slots, link
        self._centre, self._scale, self._weight, self._bias = (
            one.double().numpy(force=True) for one in (network.centre, network.scale, network.weight, network.bias)
        )
        self._bias = network.with_prior(torch.from_numpy(self._bias)).numpy()
        self._class_weights = network.class_weights

    def gradients(self, shares: NDArray[np.floating], targets: Floats) -> Floats:
        """Return examples × parameters, for examples × columns and the targets of their outputs."""
        features: Any = self._slots.centred(shares, self._centre) * self._scale
        logits = features @ self._weight.T + self._bias
        errors = (softmax(logits, axis=1) if self._link == "softmax" else expit(logits)) - targets
        errors[np.isnan(targets)] = 0
        if self._class_weights is not None:
            errors *= self._class_weights[targets.argmax(axis=1), None]
        of_scores = errors.reshape(len(errors), len(self._weight), -1).sum(axis=2)
        return np.concatenate([(of_scores[:, :, None] * features[:, None]).reshape(len(errors), -1), errors], axis=1)
