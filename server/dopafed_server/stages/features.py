"""The fixed layers before a head, fitted to the public pool or to the noisy sum of features."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import normalize

from dopafed_common.inputs.fixed_features import principal_axes
from dopafed_common.models.networks import centred


def fit_inputs(head: Any, pool: NDArray[np.float32], noisy_sum: NDArray[np.float64]) -> None:
    """Set a head's direction and projection from the public features, or from the noisy sum if there are none."""
    features = torch.from_numpy(pool).double()
    direction = normalize(features.sum(dim=0) if len(pool) else torch.from_numpy(noisy_sum), dim=0)
    head.direction.copy_(direction)
    if head.projection is None:
        return
    stds, axes = principal_axes(centred(features, direction).numpy(), len(head.projection))
    # This is half of a whitening. All of it would raise the noise in the weak components too far.
    scales = (stds / max(stds[0], 1e-9)).clip(1e-3) ** -0.5
    head.projection.copy_(torch.from_numpy(axes * scales[:, None]))
