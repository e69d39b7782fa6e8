"""Taking noise out of the totals. Teachers vote alike on images that look alike, and the noise does not."""

import itertools

import numpy as np
from numpy.typing import NDArray

from dopafed_common.inputs.components import Components
from dopafed_common.reports.votes import NoisyVotes

_DECAYS = (0, 0.5, 1, 1.5, 2, 3)
_STRENGTHS = np.logspace(-1, 9, 61)


def leads(votes: NoisyVotes) -> NDArray[np.float64]:
    """How far each class is above the mean of an image's totals."""
    return votes.totals - votes.totals.mean(axis=1, keepdims=True)


def smoothed_leads(votes: NoisyVotes, components: Components) -> NDArray[np.float64]:
    """The leads regressed on the public images' components, each shrunk by how much of it is likely to be noise."""
    values = leads(votes)
    images, classes = values.shape
    mean, slopes = values.mean(axis=0), components.pool.T @ values / images
    noise = votes.noise**2 * (classes - 1) / images
    kept = signal_shares((slopes**2).sum(axis=1) / noise, components.variances)
    return mean * max(0, 1 - noise / max(float(mean @ mean), noise)) + components.pool @ (kept[:, None] * slopes)


def signal_shares(energies: NDArray[np.float64], variances: NDArray[np.float64]) -> NDArray[np.float64]:
    """Empirical Bayes, for energies in units of the noise's, and a signal that is a power of a component's variance."""
    relative = variances / variances[:1]
    signals = [strength * relative**decay for strength, decay in itertools.product(_STRENGTHS, _DECAYS)]
    likeliest = min(signals, key=lambda signal: float((np.log1p(signal) + energies / (1 + signal)).sum()))
    return likeliest / (1 + likeliest)
