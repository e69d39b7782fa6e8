"""The student's labels, from the noisy totals of the votes and the public images alone.

Where teachers vote for the class that they predict, the labels follow each class's margin over the mean vote. Teachers
vote alike on images that look alike, and the noise does not, so regressing the margins on the images' principal
components takes most of the noise out.

Where they vote by similarity, each private image votes for its class on the public images that are like it. A class's
mean total therefore grows with the size of the class, and the slope of its totals along the components, over that mean,
tells where the class lies. The public images give the covariance. Those are the three things that linear discriminant
analysis needs.

For bags, either way gives a linear head on their means. That head then pools each public bag by its own scores.
"""

import itertools
import logging
import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import softmax

from dopafed_common.inputs.bags import Bags
from dopafed_common.inputs.fixed_features import Components
from dopafed_common.models.softmax_pooling import PublicBags
from dopafed_common.reports.result import NoisyVotes
from dopafed_common.stages.design import Distillation
from dopafed_common.stages.table import head_variances

log = logging.getLogger(__name__)

# The logit of a margin of typical size. In validation, students were insensitive to it.
_SHARPNESS = 3.0

_Estimates = tuple[NDArray[np.float64], NDArray[np.float64]]
"""For each image and class, the votes that a threshold applies to, and the probability."""


def labels_from(
    votes: NoisyVotes,
    distillation: Distillation,
    model_inputs: NDArray[np.float32] | Bags,
    model: NDArray[np.float32] | None,
) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
    """Return the places of the images to learn from, and their probabilities, as images × classes.

    `model` has the trained model's probabilities, if the study has one. It is private already, so it teaches for free.
    """
    training = distillation.student_training
    read = _from_similarity if distillation.teachers.votes_by_similarity else _from_margins
    if isinstance(model_inputs, Bags):
        means = model_inputs.means()
        values, probabilities = read(votes, distillation, means)
        if training.smoothing:
            probabilities = _pooled(probabilities, Components.fitted(means, distillation.components), model_inputs)
    else:
        values, probabilities = read(votes, distillation, model_inputs)
    if model is not None:
        probabilities += training.model_weight * (model - probabilities)
    if training.labels == "hard":
        probabilities = np.eye(probabilities.shape[1])[probabilities.argmax(axis=1)]
    places = _above(values, training.threshold or 0)
    return places, probabilities[places].astype(np.float32)


def _from_similarity(votes: NoisyVotes, distillation: Distillation, model_inputs: NDArray[np.float32]) -> _Estimates:
    components = Components.fitted(model_inputs, distillation.components)
    discriminant = Discriminant.of(votes, components)
    probabilities = discriminant.probabilities(components.pool, balanced=distillation.student.balanced)
    return discriminant.votes.sum() * probabilities, probabilities


def _from_margins(votes: NoisyVotes, distillation: Distillation, model_inputs: NDArray[np.float32]) -> _Estimates:
    if distillation.student_training.smoothing:
        values = smoothed_margins(votes, Components.fitted(model_inputs, distillation.components))
    else:
        values = margins(votes)
    probabilities = softmax(_SHARPNESS * values / max(float(values.std()), 1e-12), axis=1)
    if distillation.student.balanced:  # This is milder than the discriminant's way, and not measured on real images.
        # No class is taken to be rarer than one of the images.
        probabilities /= np.maximum(probabilities.sum(axis=0), 1)
        probabilities /= probabilities.sum(axis=1, keepdims=True)
    return values, probabilities


def _pooled(probabilities: NDArray[np.float64], components: Components, bags: Bags) -> NDArray[np.float64]:
    """Return the probabilities of the bags under soft-max pooling, given those that a linear head gives their means."""
    logits = np.log(probabilities.clip(1e-300))
    logits -= logits.mean(axis=1, keepdims=True)
    head = components.pool.T @ logits / len(logits)
    public = PublicBags(torch.from_numpy(components.of(bag)) for bag in bags)
    return softmax(logits.mean(axis=0) + public.logits(torch.from_numpy(head)).numpy(), axis=1)


def _above(values: NDArray[np.float64], threshold: float) -> NDArray[np.intp]:
    second, first = np.sort(values, axis=1)[:, -2:].T
    places = np.flatnonzero(first - second >= threshold)
    if len(places):
        return places
    log.warning(
        "No image's margin reaches the threshold of %g votes; the largest is %.1f. The budget is spent, so the student "
        "learns from every image.",
        threshold,
        (first - second).max(),
    )
    return np.arange(len(values))


_DECAYS = (0, 0.5, 1, 1.5, 2, 3)
_STRENGTHS = np.logspace(-1, 9, 61)


def margins(votes: NoisyVotes) -> NDArray[np.float64]:
    """Return how far each class is above the mean of an image's totals, as images × classes."""
    return votes.totals - votes.totals.mean(axis=1, keepdims=True)


def smoothed_margins(votes: NoisyVotes, components: Components) -> NDArray[np.float64]:
    """Return the margins regressed on the components, each shrunk by how much of it is likely to be noise."""
    values = margins(votes)
    images, classes = values.shape
    mean, slopes = values.mean(axis=0), components.pool.T @ values / images
    noise = votes.noise**2 * (classes - 1) / images
    kept = signal_shares((slopes**2).sum(axis=1) / noise, components.variances)
    return mean * max(0, 1 - noise / max(float(mean @ mean), noise)) + components.pool @ (kept[:, None] * slopes)


def signal_shares(energies: NDArray[np.float64], variances: NDArray[np.float64]) -> NDArray[np.float64]:
    """Estimate the share of each component's energy that is signal, by empirical Bayes.

    The energies are in units of the noise's, and the signal is taken to be a power of a component's variance.
    """
    relative = variances / variances[:1]
    signals = [strength * relative**decay for strength, decay in itertools.product(_STRENGTHS, _DECAYS)]
    likeliest = min(signals, key=lambda signal: float((np.log1p(signal) + energies / (1 + signal)).sum()))
    return likeliest / (1 + likeliest)


_MAX_VOTERS = 256


@dataclass(frozen=True)
class Recipe:
    """The constants of the discriminant. bench/student_line.py compares others."""

    steepness: float = 1.0
    """A private image's votes are taken to be this many times as steep as a public one's would be."""
    tilt: float = 0.5
    """How far the discriminant leans to the components that the heads favour: 0 is not at all, and 1 as they do.
    Leaning less suits fracture X-rays, and leaning more suits malaria."""
    max_explained: float = 0.8
    """The largest part of the variance in any direction that is put down to the classes."""


DEFAULT_RECIPE = Recipe()


@dataclass(frozen=True)
class Discriminant:
    """A linear classifier on the public images' principal components."""

    votes: NDArray[np.float64]
    """Each class's mean total. A class that the noise hides is taken to be as large as the noise."""
    weights: NDArray[np.float64]
    """These have a row for each component, and a column for each class."""
    offsets: NDArray[np.float64]
    """The intercepts for classes that are equally common."""

    @classmethod
    def of(cls, noisy: NoisyVotes, components: Components, recipe: Recipe = DEFAULT_RECIPE) -> "Discriminant":
        """Fit the discriminant to the noisy totals of votes by similarity."""
        images, classes = noisy.totals.shape
        noise = max(noisy.noise / math.sqrt(images), 1e-9)  # That is the noise of a mean, and of a slope.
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
        # Heads with many images vote far more steeply than by similarity, which would leave the classes no variance.
        explained = float(np.linalg.norm(means * np.sqrt(shares), 2)) ** 2
        scale = math.sqrt(recipe.max_explained / max(explained, recipe.max_explained))
        centre, means = scale * centre, scale * means

        weights = np.linalg.solve(np.eye(len(means)) - (means * shares) @ means.T, means)
        return cls(votes, axes @ weights, -((centre[:, None] + means / 2) * weights).sum(axis=0))

    def probabilities(self, components: NDArray[np.float64], *, balanced: bool) -> NDArray[np.float64]:
        """Return images × classes. If `balanced`, they are as if all classes were equally common."""
        return softmax(components @ self.weights + self.offsets + (0 if balanced else np.log(self.votes)), axis=1)


def _gains(components: Components) -> NDArray[np.float64]:
    """Return the slope over the mean of one image's votes, for each unit of that image's own component.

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
    """Return the classes' departures from the common slope, less the likely noise. A rare class has more noise."""
    variances = noises**2 @ (np.eye(len(shares)) - shares[:, None]) ** 2
    kept = apart * np.array([signal_shares(one, components.variances) for one in (apart**2 / variances).T]).T
    return kept - (kept @ shares)[:, None]
