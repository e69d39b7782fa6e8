"""Training: the mean gradient of the task's loss over a patient's examples, by ordinary backpropagation.

A batch holds one example, or some of its augmented views. It therefore has the same shape for a patient with many
examples as in the trial on blanks, from which a node knows the memory and the time that a round needs.
"""

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from dopafed_client.contributions.contribution import Example, Patient, VectorOf
from dopafed_common.inputs.machine import Machine, device_named
from dopafed_common.models.additive import ClosedForm
from dopafed_common.models.model import load_weights
from dopafed_common.models.networks import checked_network
from dopafed_common.models.spec_fields import ParameterGroup
from dopafed_common.stages.design import Augmentation
from dopafed_common.study.terms import Terms
from dopafed_common.tasks.task import CLASS_WEIGHTS

_PIXELS_AT_ONCE = {"cpu": 4 * 224**2, "cuda": 16 * 224**2}


class Gradients:
    """The training stage's contribution, for any network and any task's loss."""

    def __init__(self, terms: Terms, machine: Machine) -> None:
        self._objective, self._augmentation = terms.model.task.objective, terms.augmentation
        self._views = terms.augmentation.views if terms.augmentation else 1
        self._row, self._outputs = np.zeros(terms.stage("training").dimension), terms.outputs
        self._groups, self._bound = terms.model.parameter_groups(terms.outputs), terms.stage("training").bound
        network = checked_network(terms.model, terms.outputs, machine.backbones)
        self._network = network.placed(device_named(machine.device))
        self._weights = list(self._network.parameters())
        self._device = self._weights[0].device.type
        self._micro_batch = max(1, _PIXELS_AT_ONCE[self._device] // terms.model.image_size**2)

    def __call__(self, query: bytes) -> VectorOf:
        load_weights(self._network, query)
        closed_form = self._network.closed_form()
        if closed_form:
            gradient = partial(self._by_formula, closed_form)
        else:
            gradient = partial(self._gradient, hashlib.sha256(query).digest() if self._augmentation else b"")
        if len(self._groups) == 1:
            return gradient
        return lambda patient: clipped_by_group(gradient(patient), self._groups, self._bound)

    def _by_formula(self, closed_form: ClosedForm, patient: Patient) -> NDArray[np.float64]:
        def gradient(example: Example) -> NDArray[np.float64]:
            targets = self._objective.output_targets(example.target.numpy(), self._outputs)
            return closed_form.gradients(example.inputs[0].numpy()[None], targets[None])[0]

        return patient.mean(gradient)

    def _gradient(self, query_hash: bytes, patient: Patient) -> NDArray[np.float64]:
        """Return the gradient in one reused row, all of which is overwritten. Fresh memory would cost more time."""
        network, objective = self._network, self._objective
        count = patient.size * self._views
        for weight in self._weights:
            weight.grad = None
        for inputs, target in self._batches(query_hash, patient):
            logits = network(inputs).double()
            targets = np.stack([objective.output_targets(target.numpy(), logits.shape[-1])] * len(inputs))
            losses = objective.loss(logits, logits.new_tensor(targets), inputs, getattr(network, CLASS_WEIGHTS))
            (losses.sum() / count).backward()
        row, weights = torch.from_numpy(self._row), self._weights
        for part, weight in zip(row.split([weight.numel() for weight in weights]), weights, strict=True):
            part.view(weight.shape).copy_(0 if weight.grad is None else weight.grad)
        return self._row

    def _batches(self, query_hash: bytes, patient: Patient) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each batch with its target. Any random views follow from the query and the patient's own identity."""
        if not self._augmentation:  # The boundary has made each example a tensor of its own, which needs no copy.
            yield from ((inputs[None].to(self._device), target) for (inputs,), target, _ in patient.examples)
            return
        random = np.random.default_rng(int.from_bytes(hashlib.sha256(query_hash + patient.identity.encode()).digest()))
        for (image,), target, _ in patient.examples:
            shown = views(image, self._augmentation, random)
            for _ in range(0, self._views, self._micro_batch):
                yield torch.stack(list(itertools.islice(shown, self._micro_batch))).to(self._device), target


def clipped_by_group(
    gradients: NDArray[np.float64], groups: Sequence[ParameterGroup], bound: float
) -> NDArray[np.float64]:
    """Clip each group along the last axis, in place, and scale it to its part of the bound.

    This only shares the bound out. The boundary clips the whole vector afterwards, whatever it is.
    """
    start = 0
    for group in groups:
        own = gradients[..., start : start + group.size]
        norms = np.sqrt(np.einsum("...i,...i->...", own, own))[..., None]
        own *= bound * group.part / np.maximum(norms, group.threshold or bound)
        start += group.size
    return gradients


def views(image: Tensor, augmentation: Augmentation, random: np.random.Generator) -> Iterator[Tensor]:
    """Yield random views, whose gradients are averaged before clipping (De et al., arXiv:2204.13650).

    Each is shifted by up to an eighth of the side, with the edge reflected, and may be mirrored left to right.
    """
    side = image.shape[-2]
    image, columns = image[..., :side], image[..., side:]
    padded = pad(image, (side // 8,) * 4, mode="reflect")
    for _ in range(augmentation.views):
        top, left = random.integers(padded.shape[-1] - side + 1, size=2)
        view = padded[:, top : top + side, left : left + side]
        is_mirrored = augmentation.flips and random.random() < 0.5
        yield torch.cat([view.flip(2) if is_mirrored else view, columns], dim=2)
