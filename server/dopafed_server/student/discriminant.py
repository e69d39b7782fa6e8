"""Placing the line between the classes, from the noisy totals of votes by likeness and the public images alone.

Each private image votes for its class on the public images that are like it. A class's mean total therefore grows with
the size of the class, and the slope of its totals along the components, over that mean, tells where the class lies. The
public images give the covariance. Those are the three things that linear discriminant analysis needs.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from dopafed_common.inputs.components import Components
from dopafed_common.reports.votes import NoisyVotes
from dopafed_common.stages.voting import head_variances
from dopafed_server.student.smoothing import signal_shares

_MAX_VOTERS = 256


@dataclass(frozen=True)
class Recipe:
    """bench/student_line.py compares others."""

    steepness: float = 1.0
    """A private image's votes are taken to be this many times as steep as a public one's would be."""
    tilt: float = 0.5
    """How far the discriminant leans to the components that the heads favour: 0 is not at all, and 1 as they do."""
    most_explained: float = 0.8
    """The largest part of the variance in any direction that is put down to the classes."""


DEFAULT_RECIPE = Recipe()


@dataclass(frozen=True)
class Discriminant:
    votes: NDArray[np.float64]
    """Each class's mean total. A class that the noise hides is taken to be as large as the noise."""
    weights: NDArray[np.float64]
    """A row for each component, and a column for each class."""
    offsets: NDArray[np.float64]
    """For classes that are equally common."""

    @classmethod
    def of(cls, noisy: NoisyVotes, components: Components, recipe: Recipe = DEFAULT_RECIPE) -> "Discriminant":
        images, classes = noisy.totals.shape
        noise = max(noisy.noise / math.sqrt(images), 1e-9)  # Of a mean, and of a slope.
        votes = np.maximum(noisy.totals.mean(axis=0), noise)
        if not len(components.variances):  # The public images are all alike.
            return cls(votes, np.zeros((0, classes)), np.zeros(classes))
        shares = votes / votes.sum()

        slopes = components.pool.T @ noisy.totals / (images * votes)
        common = slopes @ shares
        apart = _shrunk(slopes - common[:, None], noise / votes, shares, components)
        gains = recipe.steepness * _gains(components)
        centre, means = common / gains, apart / gains[:, None]

        axes = np.linalg.svd(means * gains[:, None] ** recipe.tilt, full_matrices=False)[0][:, : classes - 1]
        centre, means = axes.T @ centre, axes.T @ means
        # Heads with many images vote far more steeply than likeness does, which would leave the classes no variance.
        explained = float(np.linalg.norm(means * np.sqrt(shares), 2)) ** 2
        scale = math.sqrt(recipe.most_explained / max(explained, recipe.most_explained))
        centre, means = scale * centre, scale * means

        weights = np.linalg.solve(np.eye(len(means)) - (means * shares) @ means.T, means)
        return cls(votes, axes @ weights, -((centre[:, None] + means / 2) * weights).sum(axis=0))

    def probabilities(self, components: NDArray[np.float64], *, balanced: bool) -> NDArray[np.float64]:
        """If `balanced`, they are as if all classes were equally common."""
        return softmax(components @ self.weights + self.offsets + (0 if balanced else np.log(self.votes)), axis=1)


def _gains(components: Components) -> NDArray[np.float64]:
    """The slope over the mean of one image's votes, for each unit of that image's own component.

    It goes with the variance that heads give to the component. Its size depends on how the images cluster, so it is
    measured by letting public images vote. They are in the order of their hashes, so the first are a fair sample.
    """
    variances, pool = head_variances(components.variances), components.pool
    voters = pool[:_MAX_VOTERS] * variances
    votes = np.maximum(pool @ voters.T, 0)
    votes /= np.maximum(np.linalg.norm(votes, axis=0), 1e-9)
    slopes = votes.T @ pool / votes.sum(axis=0).mean()
    return variances * (slopes * voters).sum() / (voters**2).sum()


def _shrunk(
    apart: NDArray[np.float64], noises: NDArray[np.float64], shares: NDArray[np.float64], components: Components
) -> NDArray[np.float64]:
    """The classes' departures from the common slope, less what is likely to be noise. A rare class has more of that."""
    variances = noises**2 @ (np.eye(len(shares)) - shares[:, None]) ** 2
    kept = apart * np.array([signal_shares(one, components.variances) for one in (apart**2 / variances).T]).T
    return kept - (kept @ shares)[:, None]
