"""Training: the mean of a patient's gradients, by ordinary backpropagation.

A few of the patient's images go through the network at once, so memory does not depend on how many they have.
"""

import hashlib
import itertools
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dopafed_client.contributions.contribution import Patient, VectorOf
from dopafed_client.contributions.views import views
from dopafed_common.inputs.machine import Machine, device_named
from dopafed_common.models.model import load_weights
from dopafed_common.models.networks import checked_network
from dopafed_common.privacy.exact import exact_logit_gradients
from dopafed_common.study.terms import Terms

_PIXELS_AT_ONCE = {"cpu": 4 * 224**2, "cuda": 16 * 224**2}


class Gradients:
    def __init__(self, terms: Terms, machine: Machine) -> None:
        self._terms = terms
        self._row = np.zeros(terms.stage("training").dimension)
        self._device = device_named(machine.device)
        self._micro_batch = max(1, _PIXELS_AT_ONCE[self._device] // terms.model.image_size**2)
        self._network = checked_network(terms.model, len(terms.classes), machine.backbones).placed(self._device)

    def __call__(self, query: bytes) -> VectorOf:
        load_weights(self._network, query)
        return partial(self._gradient, hashlib.sha256(query).digest() if self._terms.augmentation else b"")

    def _gradient(self, query_hash: bytes, patient: Patient) -> NDArray[np.float64]:
        """Every number of the one row is overwritten, since fresh memory would cost more than the network."""
        network, shown, augmentation = self._network, self._shown(query_hash, patient), self._terms.augmentation
        task, count = self._terms.model.task, patient.size * (augmentation.views if augmentation else 1)
        network.zero_grad(set_to_none=True)
        while batch := list(itertools.islice(shown, self._micro_batch)):
            logits = network(torch.stack([image for image, _ in batch]).to(self._device))
            wanted = np.stack([task.wanted(target.numpy(), logits.shape[1]) for _, target in batch])
            errors = exact_logit_gradients(task.link, logits.numpy(force=True), wanted, network.class_weights)
            logits.backward(torch.from_numpy(errors / count).to(logits))
        row, weights = torch.from_numpy(self._row), list(network.parameters())
        for part, weight in zip(row.split([weight.numel() for weight in weights]), weights, strict=True):
            part.view(weight.shape).copy_(0 if weight.grad is None else weight.grad)
        return self._row

    def _shown(self, query_hash: bytes, patient: Patient) -> Iterator[tuple[Tensor, Tensor]]:
        """The views follow from the query and the patient's own identity."""
        random = np.random.default_rng(int.from_bytes(hashlib.sha256(query_hash + patient.identity.encode()).digest()))
        for (image,), target, _ in patient.examples:
            for view in views(image, self._terms.augmentation, random) if self._terms.augmentation else [image]:
                yield view, target
