"""The training stage for `cnn`: the mean of a patient's gradients, which Opacus computes image by image."""

import itertools
import warnings
from collections.abc import Callable, Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from opacus import GradSampleModule
from opacus.grad_sample import compute_linear_grad_sample, register_grad_sampler
from opacus.validators import ModuleValidator
from torch import Tensor
from torch.nn.functional import cross_entropy

from dopafed_client.contributions.cohort import Cohort
from dopafed_common.data.classes import UNKNOWN
from dopafed_common.errors import UserError
from dopafed_common.models.batches import RowwiseLinear, even_batch_size
from dopafed_common.models.inputs import input_shape
from dopafed_common.models.networks import Model, build, load_weights
from dopafed_common.models.spec import CnnSpec
from dopafed_common.study.frozen import Terms
from dopafed_common.wire.messages import Refusal, Refused

# torch warns of how Opacus hooks the first layer, whose input needs no gradient.
warnings.filterwarnings("ignore", message="Full backward hook is firing")

register_grad_sampler(RowwiseLinear)(compute_linear_grad_sample)

_NUMBERS_IN_A_BATCH = 2**18


class Gradients:
    def __init__(self, cohort: Cohort, spec: CnnSpec, terms: Terms) -> None:
        self.size = len(cohort.groups)
        self._cohort = cohort
        self._network = build(spec, len(terms.classes))
        ModuleValidator.validate(self._network, strict=True)
        self._opacus = GradSampleModule(self._network, loss_reduction="sum")
        numbers = spec.parameters(len(terms.classes)) + spec.width * spec.image_size**2 // 2
        self._batch_size = even_for(self._network, self._per_image, terms, _NUMBERS_IN_A_BATCH // numbers)

    def take_query(self, query: bytes) -> None:
        take_weights(self._network, query)

    def vectors(self, chosen: NDArray[np.intp]) -> Iterator[NDArray[np.float64]]:
        return self._cohort.means(chosen, self._per_image, self._batch_size)

    def _per_image(self, inputs: Tensor, labels: Tensor) -> Tensor:
        loss(self._opacus(inputs), labels, self._network.emphasis).backward()
        gradients = [parameter.grad_sample.flatten(1) for parameter in self._opacus.parameters()]
        self._opacus.zero_grad(set_to_none=True)
        return torch.cat(gradients, dim=1) if len(gradients) > 1 else gradients[0]


def even_for(network: Model, per_image: Callable[[Tensor, Tensor], Tensor], terms: Terms, most: int) -> int:
    """A batch size at which `per_image` gives an image one result wherever it is. It follows from no patient."""
    generator, scales = torch.Generator().manual_seed(0), itertools.cycle((0.1, 0.3, 1.0, 3.0))

    def with_random_weights(inputs: Tensor) -> Tensor:
        scale = next(scales)
        for tensor in network.state_dict().values():  # Every query replaces them.
            tensor.normal_(std=scale, generator=generator)
        shape = (len(inputs), len(terms.classes)) if terms.model.multi_label else (len(inputs),)
        return per_image(inputs, torch.zeros(shape, dtype=torch.long))

    wanted = min(512, 1 << max(0, most.bit_length() - 1))
    return even_batch_size(with_random_weights, input_shape(terms.model), wanted, trials=24)


def take_weights(network: Model, query: bytes) -> None:
    try:
        load_weights(network, query)
    except UserError:
        raise Refused(Refusal.MALFORMED) from None


def loss(scores: Tensor, labels: Tensor, emphasis: Tensor | None) -> Tensor:
    """The server chooses `emphasis`. It comes before the clipping, so no choice can raise a patient's effect."""
    if labels.dim() == 1:
        return cross_entropy(scores, labels, emphasis, reduction="sum")
    # Each finding is a choice of two. torch's sigmoid would round a batch's last rows in another way.
    pairs = torch.stack([torch.zeros_like(scores), scores], dim=2)
    return cross_entropy(pairs.flatten(0, 1), labels.flatten(), ignore_index=UNKNOWN, reduction="sum")
