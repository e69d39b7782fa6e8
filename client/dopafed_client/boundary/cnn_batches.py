"""The walk that trains `cnn`, in batches of one fixed shape. An image's slot comes from its own patient.

A kernel rounds by a batch's shape and a row's place in it, and neither then depends on another patient. This holds only
for layers that compute each row from that row alone, as all of `Cnn`'s and their gradients by Opacus do.
"""

import hashlib
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from opacus import GradSampleModule
from opacus.validators import ModuleValidator

from dopafed_client.boundary.cohort import Cohort, Places
from dopafed_common.models.networks import Cnn, load_weights
from dopafed_common.models.spec import CnnSpec
from dopafed_common.privacy.exact import exact_errors
from dopafed_common.privacy.integers import Block
from dopafed_common.study.terms import Terms

# torch warns of how Opacus hooks the first layer, whose input needs no gradient.
warnings.filterwarnings("ignore", message="Full backward hook is firing")

_NUMBERS_IN_A_BATCH, _NUMBERS_AT_ONCE = 2**17, 2**22


class CnnWalk:
    def __init__(self, cohort: Cohort, terms: Terms) -> None:
        spec, classes = terms.model, len(terms.classes)
        assert isinstance(spec, CnnSpec)
        self.size = len(cohort.groups)
        self._cohort = cohort
        self._link, self._wanted = spec.task.link, cohort.wanted(spec.task, classes)
        self._new_network = partial(Cnn, spec, classes)
        self._network = self._new_network()
        ModuleValidator.validate(self._network, strict=True)
        self._opacus: GradSampleModule | None = None
        """None after a failure, which leaves Opacus' hooks with a part of that batch."""
        numbers = spec.parameters(classes) + spec.width * spec.image_size**2 // 2
        self._batch_size = 1 << max(0, (_NUMBERS_IN_A_BATCH // numbers).bit_length() - 1)
        self._at_once = max(1, _NUMBERS_AT_ONCE // spec.parameters(classes))
        """The more images share out their slots, the fewer are left blank."""
        self._slots = np.zeros(len(cohort.inputs), np.intp)
        for identity, group in zip(cohort.identities, cohort.groups, strict=True):
            first = int.from_bytes(hashlib.sha256(identity.encode()).digest()) % self._batch_size
            self._slots[group] = (first + np.arange(len(group))) % self._batch_size

    def take_query(self, query: bytes) -> None:
        load_weights(self._network, query)

    def vectors(self, chosen: NDArray[np.intp]) -> Iterator[Block]:
        return self._cohort.means(chosen, self._gradients, self._at_once)

    def _gradients(self, places: Places) -> list[NDArray[np.float32]]:
        """An image whose slot is taken goes in a later batch."""
        batches, taken = defaultdict(list), Counter[int]()
        rows: dict[int, NDArray[np.float32]] = {}
        for place, slot in zip(places, self._slots[places], strict=True):
            batches[taken[slot]].append(place)
            taken[slot] += 1
        for members in batches.values():
            rows |= dict(zip(members, self._of_batch(np.array(members)), strict=True))
        return [rows[place] for place in places]

    def _of_batch(self, members: Places) -> NDArray[np.float32]:
        # The batch is a new tensor, and torch aligns all of those alike in memory, which kernels also go by.
        slots, batch = self._slots[members], torch.zeros(self._batch_size, *self._cohort.inputs.shape[1:])
        batch[slots] = self._cohort.inputs[members]
        opacus, self._opacus = self._opacus or self._with_new_hooks(), None
        logits, network = opacus(batch), self._network
        errors = np.zeros(logits.shape, np.float32)
        errors[slots] = exact_errors(
            self._link, logits.detach().numpy()[slots], self._wanted(members), network.class_weights
        )
        # The way back to the first bias passes all of Opacus' hooks, and skips the whole batch's other gradients.
        logits.backward(torch.tensor(errors), inputs=[network.first.bias])
        gradients = torch.cat([parameter.grad_sample.flatten(1) for parameter in opacus.parameters()], dim=1)
        opacus.zero_grad(set_to_none=True)
        self._opacus = opacus
        return gradients.numpy()[slots]

    def _with_new_hooks(self) -> GradSampleModule:
        network = self._new_network()
        network.load_state_dict(self._network.state_dict())
        self._network = network
        return GradSampleModule(network, loss_reduction="sum")
