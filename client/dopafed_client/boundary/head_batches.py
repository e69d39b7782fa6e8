"""The walk that trains a head. Patients share batches, and cannot affect each other because the arithmetic is exact.

An image's gradient is the outer product of its error and its input. By image, the two are clipped and summed without
the product ever being written out.
"""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from opacus import GradSampleModule
from opacus.grad_sample import register_grad_sampler
from torch import Tensor, nn

from dopafed_client.boundary.cohort import Cohort, Places
from dopafed_common.models.networks import Head, weights_like
from dopafed_common.models.spec import HeadSpec
from dopafed_common.privacy.exact import exact_errors, exact_input, exact_weights
from dopafed_common.privacy.integers import Block, Products
from dopafed_common.study.terms import Terms
from dopafed_common.tasks.task import CLASS_WEIGHTS, PRIOR

_NUMBERS_IN_A_BATCH = 2**18
_TRAINED = "linear.weight"


class _ExactLinear(nn.Linear):
    def __init__(self, rounded: NDArray[np.float64]) -> None:
        super().__init__(rounded.shape[1], rounded.shape[0], bias=False)
        self.rounded = rounded
        """The weights on their grid."""

    def forward(self, input: Tensor) -> Tensor:
        """Backpropagation stops here, since a whole batch's gradient is of no use."""
        return torch.from_numpy(input.numpy().astype(np.float64) @ self.rounded.T).requires_grad_()


@register_grad_sampler(_ExactLinear)
def _first_factor(layer: _ExactLinear, activations: list[Tensor], backprops: Tensor) -> dict[Tensor, Tensor]:
    return {layer.weight: backprops.float()}


class HeadWalk:
    def __init__(self, cohort: Cohort, terms: Terms) -> None:
        spec = terms.model
        assert isinstance(spec, HeadSpec)
        self._link, self._wanted = spec.task.link, cohort.wanted(spec.task, len(terms.classes))
        self.size = len(cohort.groups)
        self._cohort = cohort
        self._by_image = terms.privacy.unit == "image"
        self._is_sampled = terms.stage("training").sampling_rate < 1
        self._head = head = Head(spec, len(terms.classes))
        self._rounded = np.zeros(head.linear.weight.shape)
        self._opacus: GradSampleModule | None = None
        """None after a failure, which leaves Opacus' hooks with a part of that batch."""
        numbers = head.linear.in_features if self._by_image else spec.parameters(len(terms.classes))
        self._batch_size = max(1, _NUMBERS_IN_A_BATCH // numbers)
        self._weights = {name: tensor.numpy() for name, tensor in head.state_dict().items()}
        """They share the head's memory. Loading it through torch would take a tenth of a release's time."""
        self._firsts = np.array([group[0] for group in cohort.groups], np.intp)
        self._inputs = np.zeros((len(cohort.inputs), head.linear.in_features), np.float32)
        """What the fixed layers give, where `_is_prepared`. It is kept until a query changes those layers."""
        self._is_prepared = np.zeros(len(cohort.inputs), bool)

    def take_query(self, query: bytes) -> None:
        given = weights_like(self._weights, query)
        if self._is_sampled:  # Otherwise a round's time would depend on who was sampled before.
            self._is_prepared[:] = False
        for name, values in given.items():
            if name != _TRAINED and values.tobytes() != self._weights[name].tobytes():
                self._is_prepared[:] = False
            self._weights[name][...] = values
        self._rounded[...] = exact_weights(given[_TRAINED])

    def vectors(self, chosen: NDArray[np.intp]) -> Iterator[Block]:
        if not self._by_image:
            return self._cohort.means(chosen, self._gradients, self._batch_size)
        starts = range(0, len(chosen), self._batch_size)
        return (self._factors(self._firsts[chosen[start : start + self._batch_size]]) for start in starts)

    def _gradients(self, places: Places) -> NDArray[np.float32]:
        errors, inputs = self._factors(places)
        return (errors[:, :, None] * inputs[:, None]).reshape(len(places), -1)

    def _factors(self, places: Places) -> Products:
        for place in places[~self._is_prepared[places]]:  # The fixed layers are not exact, so images go singly.
            self._inputs[place] = exact_input(self._head.inputs(self._cohort.inputs[place, None].clone())[0].numpy())
            self._is_prepared[place] = True
        inputs = self._inputs[places]
        opacus, self._opacus = self._opacus or GradSampleModule(_ExactLinear(self._rounded), loss_reduction="sum"), None
        logits = opacus(torch.from_numpy(inputs))
        shifted = logits.detach().numpy() + self._weights.get(PRIOR, 0)
        slopes = exact_errors(self._link, shifted, self._wanted(places), self._weights.get(CLASS_WEIGHTS))
        logits.backward(torch.from_numpy(slopes))
        weight = next(opacus.parameters())
        errors, weight.grad_sample, self._opacus = weight.grad_sample, None, opacus
        return Products(errors.numpy(), inputs)
