"""The training stage for large networks: one patient at a time, so that no computation ever holds two.

A few of the patient's images go through the network at once, and ordinary backpropagation adds up their gradients.
Memory therefore depends neither on how many patients are sampled nor on how many images one has.
"""

import hashlib
import itertools
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dopafed_client.boundary.cohort import Cohort
from dopafed_client.contributions.gradients import loss, take_weights
from dopafed_client.contributions.views import views
from dopafed_common.inputs.machine import Machine, device_named
from dopafed_common.models.networks import checked_network
from dopafed_common.study.terms import Terms

_PIXELS_AT_ONCE = {"cpu": 4 * 224**2, "cuda": 16 * 224**2}


class PatientGradients:
    def __init__(self, cohort: Cohort, terms: Terms, machine: Machine) -> None:
        self.size = len(cohort.groups)
        self._cohort = cohort
        self._augmentation = terms.augmentation
        self._row = np.zeros(terms.stage("training").dimension)
        self._device = device_named(machine.device)
        self._micro_batch = max(1, _PIXELS_AT_ONCE[self._device] // terms.model.image_size**2)
        self._network = checked_network(terms.model, len(terms.classes), machine.backbones).placed(self._device)
        self._query_hash = b""

    def take_query(self, query: bytes) -> None:
        take_weights(self._network, query)
        self._query_hash = hashlib.sha256(query).digest() if self._augmentation else b""

    def vectors(self, chosen: NDArray[np.intp]) -> Iterator[NDArray[np.float64]]:
        for patient in chosen:
            self._fill_row(patient)
            yield self._row[None]

    def _fill_row(self, patient: int) -> None:
        """With their mean gradient. Every number is overwritten, and fresh memory would cost more than the network."""
        network, shown = self._network, self._shown(patient)
        count = len(self._cohort.groups[patient]) * (self._augmentation.views if self._augmentation else 1)
        network.zero_grad(set_to_none=True)
        while batch := list(itertools.islice(shown, self._micro_batch)):
            pixels, labels = (torch.stack(part).to(self._device) for part in zip(*batch, strict=True))
            (loss(network(pixels), labels, network.emphasis) / count).backward()
        row, weights = torch.from_numpy(self._row), list(network.parameters())
        for part, weight in zip(row.split([weight.numel() for weight in weights]), weights, strict=True):
            part.view(weight.shape).copy_(0 if weight.grad is None else weight.grad)

    def _shown(self, patient: int) -> Iterator[tuple[Tensor, Tensor]]:
        """The views follow from the query and the patient's own identity, so they depend on nobody else."""
        cohort = self._cohort
        seed = hashlib.sha256(self._query_hash + cohort.identities[patient].encode()).digest()
        random = np.random.default_rng(int.from_bytes(seed))
        for place in cohort.groups[patient]:
            image = cohort.inputs[place]
            for view in views(image, self._augmentation, random) if self._augmentation else [image]:
                yield view, cohort.labels[place]
