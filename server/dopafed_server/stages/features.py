"""The fixed layers before a head, fitted to the public pool or to the noisy sum of features."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import normalize

from dopafed_common.models.networks import Head, centred


def fit_inputs(head: Head, pool: NDArray[np.float32], noisy_sum: NDArray[np.float64]) -> None:
    features = torch.from_numpy(pool).double()
    direction = normalize(features.sum(dim=0) if len(pool) else torch.from_numpy(noisy_sum), dim=0)
    head.direction.copy_(direction)
    if head.projection is None:
        return
    inputs, count = centred(features, direction), head.projection.shape[0]
    variances, axes = torch.linalg.eigh(inputs.T @ inputs)
    variances, axes = variances.flip(0)[:count], axes.flip(1)[:, :count]
    # Half of a whitening: all of it would raise the noise in the weak components too far.
    scales = (variances / variances[0].clamp(min=1e-12)).clamp(min=1e-6) ** -0.25
    head.projection.copy_((axes * scales).T)
