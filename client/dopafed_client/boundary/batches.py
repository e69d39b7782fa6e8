"""The only two vector sources in which patients share a batch: the gradients of a head, and those of a network.

Both run a batch through Opacus' `GradSampleModule` and call `backward()` on `ExactCrossEntropy`. Opacus' hooks then
leave each image's gradient in `grad_sample`. Opacus does not clip or add noise here, because `release` does both in
integers.

A kernel rounds by a batch's shape and a row's position in it, and the server can choose weights that magnify a last
bit. So each source needs an argument for why no patient can affect another.

- A head's arithmetic is exact (see `privacy.exact`), so the order of its additions does not matter. An entry of a
  per-sample gradient is a single product.
- A network has batches of one fixed shape, an image's slot comes from a hash of its own patient, and blanks fill the
  gaps. This holds only for layers that compute each row from that row alone, and whose gradients by Opacus do. A model
  that has no others says so by `treats_rows_apart`.
"""

import hashlib
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from opacus import GradSampleModule
from opacus.grad_sample import compute_linear_grad_sample, register_grad_sampler
from opacus.validators import ModuleValidator
from torch import Tensor, nn
from torch.nn import functional

from dopafed_client.boundary.cohort import Cohort, Places
from dopafed_client.boundary.faults import trying_the_machine
from dopafed_common.inputs.machine import Machine, device_named
from dopafed_common.models.model import Model, load_weights, weights_like
from dopafed_common.models.networks import Head, checked_network
from dopafed_common.models.spec import CnnSpec, HeadSpec
from dopafed_common.privacy.exact import Link, exact_input, exact_logit_gradients, exact_weights
from dopafed_common.privacy.integers import Block, Products
from dopafed_common.study.terms import Terms
from dopafed_common.tasks.task import CLASS_WEIGHTS, PRIOR

# torch warns of how Opacus hooks the first layer, whose input needs no gradient.
warnings.filterwarnings("ignore", message="Full backward hook is firing")

_NUMBERS_IN_A_HEAD_BATCH = 2**18
_NUMBERS_IN_A_CNN_BATCH = 2**17
_CNN_NUMBERS_AT_ONCE = 2**22
_GPU_SLOTS = 16
_MAX_PARAMETERS_IN_GPU_SLOTS = 2**20
"""The processor clips every patient's gradient in float64. With more parameters, a GPU would only wait for that."""
_BYTES_A_NUMBER = 12
"""An image's gradient is held in float32, and its patient's in float64."""
_HEAD_WEIGHTS = "linear.weight"


class ExactCrossEntropy(torch.autograd.Function):
    """The cross-entropy summed over a batch, whose gradient for a row has the same bits in any batch.

    The value comes from torch's own kernels. It is not exact, and neither the gradient nor any release depends on it.
    """

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, targets: NDArray[np.float64], link: Link, class_weights: NDArray[np.float32] | None
    ) -> Tensor:
        """Return the loss. `logits` and `targets` are examples × classes, and a target of NaN is unknown."""
        ctx.save_for_backward(logits)
        ctx.targets, ctx.link, ctx.class_weights = targets, link, class_weights
        truth = torch.from_numpy(targets).to(logits.dtype)
        if link == "softmax":
            losses = -truth * logits.log_softmax(dim=1)
        else:
            losses = functional.softplus(logits) - truth * logits
        if class_weights is not None:
            losses = losses * torch.from_numpy(class_weights[targets.argmax(axis=1), None])
        return losses.masked_fill(truth.isnan(), 0).sum()

    @staticmethod
    def backward(ctx: Any, *loss_gradients: Tensor) -> tuple[Tensor, None, None, None]:
        (logits,) = ctx.saved_tensors
        gradients = exact_logit_gradients(ctx.link, logits.detach().numpy(), ctx.targets, ctx.class_weights)
        return loss_gradients[0] * torch.from_numpy(gradients).to(logits.dtype), None, None, None


class _ExactLinear(nn.Linear):
    """A linear layer in float64, for inputs and weights that are on the grids of `privacy.exact`."""

    def forward(self, input: Tensor) -> Tensor:
        # The bias is on no grid. A fused kernel could add it part of the way through the sum, and round there.
        return input.double() @ self.weight.T + self.bias


@register_grad_sampler(_ExactLinear)
def _grad_sampler(layer: _ExactLinear, activations: list[Tensor], backprops: Tensor) -> Any:
    """Use Opacus' own rule for a linear layer, in float32, which halves the memory that it writes."""
    return compute_linear_grad_sample(layer, activations, backprops.float())


class HeadSource:
    """The gradients of a head. The layer's bias is the model's prior, which no study trains.

    By patient, Opacus gives each image's gradient for the weights. By image, it gives the gradient for the bias. The
    gradient for the weights is the outer product of that and the input, and `release` clips and sums those two factors
    without writing the product out.
    """

    def __init__(self, cohort: Cohort, terms: Terms) -> None:
        spec, outputs = terms.model, terms.outputs
        assert isinstance(spec, HeadSpec)
        self.size = len(cohort.groups)
        self._cohort = cohort
        self._link = spec.task.objective.link
        self._targets = cohort.targets(spec.task, outputs)
        self._by_image = terms.privacy.unit == "image"
        self._is_sampled = terms.stage("training").sampling_rate < 1
        self._first_images = np.array([group[0] for group in cohort.groups], np.intp)

        self._head = Head(spec, outputs)
        # These arrays share the head's memory. Loading it through torch would take a tenth of a release's time.
        self._weights = {name: tensor.numpy() for name, tensor in self._head.state_dict().items()}
        self._rounded_weights = np.zeros(self._head.linear.weight.shape)
        self._prior = np.zeros(outputs)
        self._opacus: GradSampleModule | None = None

        width = self._head.linear.in_features
        numbers_of_an_image = width if self._by_image else spec.parameters(outputs)
        self._batch_size = max(1, _NUMBERS_IN_A_HEAD_BATCH // numbers_of_an_image)
        # What the fixed layers give for an image is kept until a query changes those layers.
        self._inputs = np.zeros((len(cohort.inputs), width), np.float32)
        self._is_prepared = np.zeros(len(cohort.inputs), bool)

    def take_query(self, query: bytes) -> None:
        given = weights_like(self._weights, query)
        if self._is_sampled:  # Otherwise a round's time would depend on who was sampled before.
            self._is_prepared[:] = False
        for name, values in given.items():
            if name != _HEAD_WEIGHTS and values.tobytes() != self._weights[name].tobytes():
                self._is_prepared[:] = False
            self._weights[name][...] = values
        self._rounded_weights[...] = exact_weights(given[_HEAD_WEIGHTS])
        self._prior[...] = given.get(PRIOR, 0)

    def vectors(self, chosen: NDArray[np.intp]) -> Iterator[Block]:
        if not self._by_image:
            yield from self._cohort.means(chosen, self._gradients, self._batch_size)
            return
        for start in range(0, len(chosen), self._batch_size):
            places = self._first_images[chosen[start : start + self._batch_size]]
            inputs = self._prepared_inputs(places)
            yield Products(self._grad_sample(inputs, places).numpy(), inputs)

    def _gradients(self, places: Places) -> NDArray[np.float32]:
        return self._grad_sample(self._prepared_inputs(places), places).flatten(1).numpy()

    def _prepared_inputs(self, places: Places) -> NDArray[np.float32]:
        for place in places[~self._is_prepared[places]]:  # The fixed layers are not exact, so images go singly.
            features = self._cohort.inputs[place, None].clone()
            self._inputs[place] = exact_input(self._head.inputs(features)[0].numpy())
            self._is_prepared[place] = True
        return self._inputs[places]

    def _grad_sample(self, inputs: NDArray[np.float32], places: Places) -> Tensor:
        """Return Opacus' per-sample gradients for the weights, or by image for the bias."""
        opacus = self._opacus or self._new_opacus()
        self._opacus = None  # A failure leaves a part of its batch in Opacus' hooks, so they must not be used again.
        logits = opacus(torch.from_numpy(inputs))
        loss = ExactCrossEntropy.apply(logits, self._targets(places), self._link, self._weights.get(CLASS_WEIGHTS))
        weight, bias = opacus.parameters()
        # The way back to the bias passes Opacus' hook, and skips the whole batch's gradient for the weights.
        loss.backward(inputs=[bias])
        gradients: Tensor = bias.grad_sample if self._by_image else weight.grad_sample
        weight.grad_sample = bias.grad_sample = bias.grad = None
        self._opacus = opacus
        return gradients

    def _new_opacus(self) -> GradSampleModule:
        """Return the hooked layer. It shares the memory of the arrays that `take_query` fills."""
        layer = _ExactLinear(self._head.linear.in_features, self._head.linear.out_features)
        layer.weight = nn.Parameter(torch.from_numpy(self._rounded_weights), requires_grad=not self._by_image)
        layer.bias = nn.Parameter(torch.from_numpy(self._prior))
        return GradSampleModule(layer, loss_reduction="sum")


def takes_slots(terms: Terms, machine: Machine) -> bool:
    """Say whether a study's gradients come from a `SlottedSource`. A large network gains by that only on a GPU."""
    spec = terms.model
    if terms.augmentation or not spec.treats_rows_apart:
        return False
    if not spec.is_large:
        return True
    return spec.parameters(terms.outputs) <= _MAX_PARAMETERS_IN_GPU_SLOTS and device_named(machine.device) == "cuda"


class SlottedSource:
    """The gradients of a network, in batches of one fixed shape."""

    def __init__(self, cohort: Cohort, terms: Terms, machine: Machine) -> None:
        spec, parameters = terms.model, terms.model.parameters(terms.outputs)
        self.size = len(cohort.groups)
        self._cohort, self._terms, self._backbones = cohort, terms, machine.backbones
        self._link = spec.task.objective.link
        self._targets = cohort.targets(spec.task, terms.outputs)

        # The more images are dealt into batches together, the fewer slots are left blank.
        if spec.is_large:
            self._device, self._batch_size = device_named(machine.device), _GPU_SLOTS
            self._images_at_once = 2 * _GPU_SLOTS
        else:
            assert isinstance(spec, CnnSpec)
            numbers_of_an_image = parameters + spec.width * spec.image_size**2 // 2
            self._device = "cpu"
            self._batch_size = 1 << max(0, (_NUMBERS_IN_A_CNN_BATCH // numbers_of_an_image).bit_length() - 1)
            self._images_at_once = max(1, _CNN_NUMBERS_AT_ONCE // parameters)
        with trying_the_machine():  # A machine that is too small for so many images must fail without them.
            np.ones(_BYTES_A_NUMBER * parameters * self._images_at_once, np.uint8)
        self._network = self._new_network()
        ModuleValidator.validate(self._network, strict=True)
        self._opacus: GradSampleModule | None = GradSampleModule(self._network, loss_reduction="sum")
        self._slots = np.zeros(len(cohort.inputs), np.intp)
        for identity, group in zip(cohort.identities, cohort.groups, strict=True):
            first = int.from_bytes(hashlib.sha256(identity.encode()).digest()) % self._batch_size
            self._slots[group] = (first + np.arange(len(group))) % self._batch_size

    def take_query(self, query: bytes) -> None:
        load_weights(self._network, query)

    def vectors(self, chosen: NDArray[np.intp]) -> Iterator[Block]:
        return self._cohort.means(chosen, self._gradients, self._images_at_once)

    def _gradients(self, places: Places) -> list[NDArray[np.float32]]:
        """Return each image's gradient. An image whose slot is taken goes in a later batch."""
        batches, taken = defaultdict(list), Counter[int]()
        for place, slot in zip(places, self._slots[places], strict=True):
            batches[taken[slot]].append(place)
            taken[slot] += 1
        rows: dict[int, NDArray[np.float32]] = {}
        for members in batches.values():
            rows |= dict(zip(members, self._grad_sample(np.array(members)), strict=True))
        return [rows[place] for place in places]

    def _grad_sample(self, members: Places) -> NDArray[np.float32]:
        """Return Opacus' per-sample gradients for images that all have different slots."""
        slots = self._slots[members]
        # Kernels also round by alignment in memory. The batch is a new tensor, and torch aligns all of those alike.
        batch = torch.zeros(self._batch_size, *self._cohort.inputs.shape[1:])
        batch[slots] = self._cohort.inputs[members]
        opacus = self._opacus or self._new_opacus()
        self._opacus = None  # A failure leaves a part of its batch in Opacus' hooks, so they must not be used again.
        logits = opacus(batch.to(self._device)).cpu()[slots]
        class_weights = self._network.class_weights
        loss = ExactCrossEntropy.apply(logits, self._targets(members), self._link, class_weights)
        # The way back to the first bias, if any is trained, passes all of Opacus' hooks and skips the other gradients.
        biases = [parameter for parameter in opacus.parameters() if parameter.dim() == 1]
        loss.backward(inputs=biases[:1] or None)
        gradients = torch.cat([parameter.grad_sample.flatten(1) for parameter in opacus.parameters()], dim=1)
        opacus.zero_grad(set_to_none=True)
        self._opacus = opacus
        return gradients[slots].cpu().numpy()

    def _new_opacus(self) -> GradSampleModule:
        network = self._new_network()
        network.load_state_dict(self._network.state_dict())
        self._network = network
        return GradSampleModule(network, loss_reduction="sum")

    def _new_network(self) -> Model:
        network = checked_network(self._terms.model, self._terms.outputs, self._backbones).placed(self._device)
        for layer in network.modules():
            if isinstance(layer, nn.Conv2d):  # Opacus reads its input as if the channels came first in memory.
                layer.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
        return network
