"""The training stage for a head, by image.

An image's gradient is the outer product of its error and its input. Opacus gives the error, and the two are clipped and
summed without the product ever being written out.
"""

import hashlib
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from opacus import GradSampleModule
from opacus.grad_sample import register_grad_sampler
from torch import Tensor, nn

from dopafed_client.contributions.cohort import Cohort
from dopafed_client.contributions.gradients import even_for, loss, take_weights
from dopafed_common.models.batches import padded
from dopafed_common.models.networks import Head
from dopafed_common.models.spec import HeadSpec
from dopafed_common.privacy.integers import Products
from dopafed_common.study.frozen import Terms

_NUMBERS_IN_A_BATCH = 2**19


class _Factored(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        """NumPy adds up each row on its own. Backpropagation stops here: a whole batch's gradient is of no use."""
        return torch.from_numpy(np.einsum("if,kf->ik", input.numpy(), self.weight.detach().numpy())).requires_grad_()


@register_grad_sampler(_Factored)
def _errors(layer: _Factored, activations: list[Tensor], backprops: Tensor) -> dict[Tensor, Tensor]:
    return {layer.weight: backprops}


class HeadGradients:
    def __init__(self, cohort: Cohort, spec: HeadSpec, terms: Terms) -> None:
        self.size = len(cohort.groups)
        self._cohort = cohort
        self._places = torch.tensor([place for (place,) in cohort.groups], dtype=torch.long)
        self._head = head = Head(spec, len(terms.classes))
        head.linear = _Factored(head.linear.in_features, head.linear.out_features, bias=False)
        self._opacus = GradSampleModule(head.linear, loss_reduction="sum")
        self._batch_size = even_for(
            head, self._factors, terms, _NUMBERS_IN_A_BATCH // (spec.features + len(terms.classes))
        )
        self._fixed = b""
        self._batches: list[tuple[Tensor, Tensor]] | None = None

    def take_query(self, query: bytes) -> None:
        take_weights(self._head, query)
        fixed = hashlib.sha256(b"".join(buffer.numpy().tobytes() for buffer in self._head.buffers())).digest()
        if fixed != self._fixed:
            self._fixed, self._batches = fixed, None

    def vectors(self, chosen: NDArray[np.intp]) -> Iterator[Products]:
        if len(chosen) < self.size:
            batches = self._prepared(self._places[chosen])
        else:  # The fixed layers give the same in every round.
            self._batches = self._batches or list(self._prepared(self._places))
            batches = iter(self._batches)
        for start, (inputs, labels) in zip(range(0, len(chosen), self._batch_size), batches, strict=True):
            count = len(chosen) - start
            yield Products(self._errors(inputs, labels)[:count].numpy(), inputs[:count].numpy())

    def _prepared(self, places: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        for start in range(0, len(places), self._batch_size):
            batch = places[start : start + self._batch_size]
            features, labels = (
                padded(rows[batch], self._batch_size) for rows in (self._cohort.inputs, self._cohort.labels)
            )
            yield self._head.inputs(features), labels

    def _errors(self, inputs: Tensor, labels: Tensor) -> Tensor:
        loss(self._head.with_prior(self._opacus(inputs)), labels, self._head.emphasis).backward()
        errors: Tensor = self._head.linear.weight.grad_sample  # type: ignore[attr-defined]
        self._opacus.zero_grad(set_to_none=True)
        return errors

    def _factors(self, features: Tensor, labels: Tensor) -> Tensor:
        inputs = self._head.inputs(features)
        return torch.cat([self._errors(inputs, labels), inputs], dim=1)
