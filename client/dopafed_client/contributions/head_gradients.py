"""The training stage for a head.

An image's gradient is the outer product of its error and its input. Opacus gives the error. By image, the two are
clipped and summed without the product ever being written out.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from opacus import GradSampleModule
from opacus.grad_sample import register_grad_sampler
from torch import Tensor, nn

from dopafed_client.contributions.cohort import Cohort
from dopafed_client.contributions.gradients import even_for, loss
from dopafed_common.errors import UserError
from dopafed_common.models.batches import padded
from dopafed_common.models.networks import Head, weights_like
from dopafed_common.models.spec import HeadSpec
from dopafed_common.privacy.integers import Block, Products
from dopafed_common.study.frozen import Terms
from dopafed_common.wire.messages import Refusal, Refused

_NUMBERS_IN_A_BATCH = 2**19
_ALIGNMENT = 64


class _Factored(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        """NumPy adds up each row on its own. Backpropagation stops here: a whole batch's gradient is of no use."""
        with np.errstate(all="ignore"):  # Where warnings are errors, an overflow would tell of a patient.
            scores = np.vecdot(input.numpy()[:, None], self.weight.detach().numpy())
        return torch.from_numpy(scores).requires_grad_()


@register_grad_sampler(_Factored)
def _errors(layer: _Factored, activations: list[Tensor], backprops: Tensor) -> dict[Tensor, Tensor]:
    return {layer.weight: backprops}


class HeadGradients:
    def __init__(self, cohort: Cohort, spec: HeadSpec, terms: Terms) -> None:
        self.size = len(cohort.groups)
        self._cohort = cohort
        self._by_image = terms.privacy.unit == "image"
        self._head = head = Head(spec, len(terms.classes))
        head.linear = _Factored(head.linear.in_features, head.linear.out_features, bias=False)
        self._opacus = GradSampleModule(head.linear, loss_reduction="sum")
        numbers = spec.features + (len(terms.classes) if self._by_image else spec.parameters(len(terms.classes)))
        self._batch_size = even_for(head, self._factors, terms, _NUMBERS_IN_A_BATCH // numbers)
        self._weights = {name: tensor.numpy() for name, tensor in head.state_dict().items()}
        """They share the head's memory. Loading it through torch would take a tenth of a release's time."""
        self._prepared: Cohort | None = None

    def take_query(self, query: bytes) -> None:
        try:
            given = weights_like(self._weights, query)
        except UserError:
            raise Refused(Refusal.MALFORMED) from None
        for name, values in given.items():
            if name != "linear.weight" and values.tobytes() != self._weights[name].tobytes():
                self._prepared = None
            self._weights[name][...] = values

    def vectors(self, chosen: NDArray[np.intp]) -> Iterator[Block]:
        self._prepared = cohort = self._prepared or self._through_the_fixed_layers()
        if not self._by_image:
            yield from cohort.means(chosen, self._products, self._batch_size)
            return
        size = self._batch_size
        # A slice must be aligned in memory like the new tensors on which the batch size was tried.
        in_place = len(chosen) == self.size and size * cohort.inputs.element_size() % _ALIGNMENT == 0
        for start in range(0, len(chosen), size):
            batch = chosen[start : start + size]
            inputs, labels = (
                rows[start : start + size] if in_place else padded(rows[batch], size)
                for rows in (cohort.inputs, cohort.labels)
            )
            yield Products(self._errors(inputs, labels).numpy()[: len(batch)], inputs.numpy()[: len(batch)])

    def _through_the_fixed_layers(self) -> Cohort:
        """They give the same in every round. The images are put in the patients' order, and padded to whole batches."""
        cohort, size = self._cohort, self._batch_size
        places = [place for group in cohort.groups for place in group]
        inputs = torch.empty(size * math.ceil(len(places) / size), self._head.linear.in_features)
        for start in range(0, len(places), size):
            inputs[start : start + size] = self._head.inputs(padded(cohort.inputs[places[start : start + size]], size))
        new_places = itertools.count()
        groups = [[next(new_places) for _ in group] for group in cohort.groups]
        return Cohort(inputs, padded(cohort.labels[places], len(inputs)), groups, cohort.identities, paths=[])

    def _errors(self, inputs: Tensor, labels: Tensor) -> Tensor:
        loss(self._head.with_prior(self._opacus(inputs)), labels, self._head.emphasis).backward()
        weight: Any = self._head.linear.weight
        errors, weight.grad_sample = weight.grad_sample, None
        return errors

    def _products(self, inputs: Tensor, labels: Tensor) -> Tensor:
        return (self._errors(inputs, labels)[:, :, None] * inputs[:, None]).flatten(1)

    def _factors(self, features: Tensor, labels: Tensor) -> Tensor:
        inputs = self._head.inputs(features)
        return torch.cat([self._errors(inputs, labels), inputs], dim=1)
