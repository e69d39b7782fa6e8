"""The training stage for `cnn`: the mean of a patient's gradients, which Opacus computes image by image."""

import warnings
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from opacus import GradSampleModule
from opacus.validators import ModuleValidator
from torch import Tensor
from torch.nn.functional import cross_entropy

from dopafed_client.boundary.cnn_batches import Slots
from dopafed_client.boundary.cohort import Cohort
from dopafed_common.data.classes import UNKNOWN
from dopafed_common.errors import UserError
from dopafed_common.models.networks import Cnn, Model, load_weights
from dopafed_common.models.spec import CnnSpec
from dopafed_common.study.terms import Terms
from dopafed_common.wire.messages import Refusal, Refused

# torch warns of how Opacus hooks the first layer, whose input needs no gradient.
warnings.filterwarnings("ignore", message="Full backward hook is firing")

_NUMBERS_IN_A_BATCH, _NUMBERS_AT_ONCE = 2**17, 2**22


class Gradients:
    def __init__(self, cohort: Cohort, spec: CnnSpec, terms: Terms) -> None:
        self.size = len(cohort.groups)
        self._cohort = cohort
        self._new_network = partial(Cnn, spec, len(terms.classes))
        self._network = self._new_network()
        ModuleValidator.validate(self._network, strict=True)
        self._opacus: GradSampleModule | None = None
        """None after a failure, which leaves Opacus' hooks with a part of that batch."""
        numbers = spec.parameters(len(terms.classes)) + spec.width * spec.image_size**2 // 2
        self._slots = Slots(cohort, 1 << max(0, (_NUMBERS_IN_A_BATCH // numbers).bit_length() - 1))
        self._at_once = max(1, _NUMBERS_AT_ONCE // spec.parameters(len(terms.classes)))
        """The more images share out their slots, the fewer blanks there are."""

    def take_query(self, query: bytes) -> None:
        take_weights(self._network, query)

    def vectors(self, chosen: NDArray[np.intp]) -> Iterator[NDArray[np.float64]]:
        return self._cohort.means(chosen, partial(self._slots.rows, self._per_image), self._at_once)

    def _per_image(self, inputs: Tensor, labels: Tensor) -> Tensor:
        opacus, self._opacus = self._opacus or self._with_new_hooks(), None
        # The way back to the first bias passes all of Opacus' hooks, and skips the whole batch's other gradients.
        loss(opacus(inputs), labels, self._network.emphasis).backward(inputs=[self._network.first.bias])
        gradients = [parameter.grad_sample.flatten(1) for parameter in opacus.parameters()]
        opacus.zero_grad(set_to_none=True)
        self._opacus = opacus
        return torch.cat(gradients, dim=1) if len(gradients) > 1 else gradients[0]

    def _with_new_hooks(self) -> GradSampleModule:
        network = self._new_network()
        network.load_state_dict(self._network.state_dict())
        self._network = network
        return GradSampleModule(network, loss_reduction="sum")


def take_weights(network: Model, query: bytes) -> None:
    try:
        load_weights(network, query)
    except UserError:
        raise Refused(Refusal.MALFORMED) from None


def loss(scores: Tensor, labels: Tensor, emphasis: Tensor | None) -> Tensor:
    """The server chooses `emphasis`. It comes before the clipping, so no choice can raise a patient's effect."""
    if labels.dim() == 1:
        return cross_entropy(scores, labels, emphasis, reduction="sum")
    # Each finding is a choice of two, so that an unknown one can be ignored.
    pairs = torch.stack([torch.zeros_like(scores), scores], dim=2)
    return cross_entropy(pairs.flatten(0, 1), labels.flatten(), ignore_index=UNKNOWN, reduction="sum")
