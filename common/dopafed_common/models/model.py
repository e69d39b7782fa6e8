"""What every network that a study trains has."""

from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from dopafed_common.inputs.backbones.embedding import Embedding
from dopafed_common.models.spec import ModelSpec
from dopafed_common.tasks.task import CLASS_WEIGHTS, PRIOR


class Model(nn.Module):
    """What the hospitals train."""

    prior: Tensor | None
    """It is added to the logits. The server sets it from the noisy counts, like `class_weights`."""
    embedding: Embedding | None = None
    """A backbone that is part of the network, but of no query and no saved model."""

    def __init__(self, spec: ModelSpec, classes: int) -> None:
        super().__init__()
        has_weights = spec.balanced and "class_weights" not in spec.task.conflicts
        self.register_buffer(PRIOR, torch.zeros(classes) if spec.task.starts_from_shares or spec.balanced else None)
        self.register_buffer(CLASS_WEIGHTS, torch.ones(classes) if has_weights else None)
        for name in spec.task.own_buffers:
            self.register_buffer(name, torch.zeros(classes))

    @property
    def class_weights(self) -> NDArray[np.float32] | None:
        """Each class's weight in the loss."""
        weights = self._buffers[CLASS_WEIGHTS]
        return None if weights is None else weights.numpy(force=True)

    def require_trainable(self) -> None:
        """Refuse a layer that cannot be trained privately. Only a backbone's layers are not ours."""

    def with_prior(self, logits: Tensor) -> Tensor:
        return logits if self.prior is None else logits + self.prior

    def placed(self, device: str) -> Self:
        return self.to(device)
