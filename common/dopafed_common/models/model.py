"""What every network that a study trains has, and how its weights are written and read as safetensors."""

from collections.abc import Iterable
from typing import Any, Self

import numpy as np
import safetensors.numpy
import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from dopafed_common.errors import UserError
from dopafed_common.inputs.backbones.embedding import Embedding
from dopafed_common.inputs.structure_profile import StructureProfile
from dopafed_common.models.spec import ModelSpec
from dopafed_common.tasks.task import CLASS_WEIGHTS, PRIOR

Weights = dict[str, np.ndarray]


class Model(nn.Module):
    """A network that the hospitals train, with the buffers that its task needs."""

    prior: Tensor | None
    """It is added to the logits. The server sets it from the noisy counts, like `class_weights`."""
    embedding: Embedding | None = None
    """A backbone that is part of the network, but of no query and no saved model."""

    def __init__(self, spec: ModelSpec, outputs: int) -> None:
        super().__init__()
        objective = spec.task.objective
        names = [*objective.buffers, *(objective.balanced_buffers if spec.balanced else ())]
        for name in dict.fromkeys([PRIOR, CLASS_WEIGHTS, *names]):
            start = torch.ones(outputs) if name == CLASS_WEIGHTS else torch.zeros(outputs)
            self.register_buffer(name, start if name in names else None)

    @property
    def class_weights(self) -> NDArray[np.float32] | None:
        """Return each class's weight in the loss, or None if all count alike."""
        weights = self._buffers[CLASS_WEIGHTS]
        return None if weights is None else weights.numpy(force=True)

    def require_trainable(self) -> None:
        """Refuse a layer that cannot be trained privately. Only a backbone's layers are not ours."""

    def set_progress(self, share: float) -> None:
        """Set any buffer that follows a schedule, for the share of the training that is done."""

    def image_network(self) -> "Model":
        """Return the part of the network that takes the images."""
        return self

    def choose_features(self, found: StructureProfile) -> None:
        """Set any buffers that follow from what the statistics say of the structures."""

    def scale_columns(self, histograms: NDArray[np.float64], noise: float, patients: float, length: float) -> None:
        """Centre any input columns by their noisy histograms, and make a patient's about this long."""

    def column_weights(self, noise: float) -> Iterable[tuple[str, NDArray[np.float64], float]]:
        """Return what a report says of the input columns, if there are any."""
        return ()

    def closed_form(self) -> Any:
        """Return what gives the gradients at the present weights without autograd, or None."""
        return None

    def with_prior(self, logits: Tensor) -> Tensor:
        """Add the prior to logits of the shape examples × outputs."""
        return logits if self.prior is None else logits + self.prior

    def placed(self, device: str) -> Self:
        """Move the network to a device, together with any backbone."""
        return self.to(device)


def weights_of(network: nn.Module, metadata: dict[str, str] | None = None) -> bytes:
    """Return a network's state as a safetensors file."""
    state = {name: tensor.cpu().contiguous().clone() for name, tensor in network.state_dict().items()}
    return safetensors.torch.save(state, metadata)


def load_weights(network: nn.Module, content: bytes) -> None:
    """Copy the weights of a safetensors file into a network, or refuse them if they do not fit."""
    state = network.state_dict()
    for name, values in weights_like({name: t.numpy(force=True) for name, t in state.items()}, content).items():
        state[name].copy_(torch.from_numpy(values))


def weights_like(ours: Weights, content: bytes) -> Weights:
    """Parse weights from outside. Refuse them unless they are finite, with the names, shapes and types of `ours`."""
    try:
        given = safetensors.numpy.load(content)
    except Exception as error:  # The reader raises KeyError for a type that NumPy lacks, beside its own errors.
        raise UserError(f"The weights are not a safetensors file: {error}") from None

    def layout(weights: Weights) -> dict[str, tuple[tuple[int, ...], np.dtype]]:
        return {name: (values.shape, values.dtype) for name, values in weights.items()}

    if layout(given) != layout(ours) or not all(np.isfinite(values).all() for values in given.values()):
        raise UserError("The weights do not fit the model, or are not finite.")
    return given
