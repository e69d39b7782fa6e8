"""The student's labels."""

import logging

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from dopafed_common.inputs.components import Components
from dopafed_common.reports.votes import NoisyVotes
from dopafed_common.stages.design import Distillation
from dopafed_server.student.discriminant import Discriminant
from dopafed_server.student.smoothing import leads, smoothed_leads

log = logging.getLogger(__name__)

# The logit of a lead of typical size. docs/distillation.md says how it was chosen.
_SHARPNESS = 3.0

_Reading = tuple[NDArray[np.float64], NDArray[np.float64]]
"""For each image and class, the votes that a threshold applies to, and the probability."""


def labels_from(
    votes: NoisyVotes, distillation: Distillation, model_inputs: NDArray[np.float32], model: NDArray[np.float32] | None
) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
    """The places of the images to learn from, and their class probabilities.

    `model` has the trained model's probabilities, if the study has one. It is private already, so it teaches for free.
    """
    training = distillation.student_training
    read = _from_likeness if distillation.teachers.votes_by_likeness else _from_leads
    values, probabilities = read(votes, distillation, model_inputs)
    if model is not None:
        probabilities += training.model_weight * (model - probabilities)
    if training.labels == "hard":
        probabilities = np.eye(probabilities.shape[1])[probabilities.argmax(axis=1)]
    places = _above(values, training.threshold or 0)
    return places, probabilities[places].astype(np.float32)


def _from_likeness(votes: NoisyVotes, distillation: Distillation, model_inputs: NDArray[np.float32]) -> _Reading:
    components = Components.fitted(model_inputs, distillation.components)
    discriminant = Discriminant.of(votes, components)
    probabilities = discriminant.probabilities(components.pool, balanced=distillation.student.balanced)
    return discriminant.votes.sum() * probabilities, probabilities


def _from_leads(votes: NoisyVotes, distillation: Distillation, model_inputs: NDArray[np.float32]) -> _Reading:
    if distillation.student_training.smoothing:
        values = smoothed_leads(votes, Components.fitted(model_inputs, distillation.components))
    else:
        values = leads(votes)
    probabilities = softmax(_SHARPNESS * values / max(float(values.std()), 1e-12), axis=1)
    if distillation.student.balanced:  # No class is taken to be rarer than one of the images.
        probabilities /= np.maximum(probabilities.sum(axis=0), 1)
        probabilities /= probabilities.sum(axis=1, keepdims=True)
    return values, probabilities


def _above(values: NDArray[np.float64], threshold: float) -> NDArray[np.intp]:
    second, first = np.sort(values, axis=1)[:, -2:].T
    places = np.flatnonzero(first - second >= threshold)
    if len(places):
        return places
    log.warning(
        "No image's lead reaches the threshold of %g votes; the largest is %.1f. The budget is spent, so the student "
        "learns from every image.",
        threshold,
        (first - second).max(),
    )
    return np.arange(len(values))
