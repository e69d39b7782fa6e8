"""The attack on the canaries, and its verdict on the claim."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from dopafed.audit.bounds import by_gaussian_fit, by_guesses
from dopafed.audit.canaries import CANARIES, CanaryStudies, Sighting
from dopafed_common.progress import Progress
from dopafed_common.schema import Document
from dopafed_common.study.plan import Plan

# The fit is nearly tight, so at the usual 95% an honest hospital would often be accused. Guesses stay far from the
# claim, and at a higher confidence δ alone could explain them.
_FIT_CONFIDENCE, _GUESSES_CONFIDENCE = 0.999, 0.95


class Bound(Document):
    epsilon: float
    confidence: float


class Audit(Document):
    format: Literal[1] = 1
    claimed: float
    lower_bound: float
    """The larger of the next two."""
    gaussian_fit: Bound
    guesses: Bound
    refuted: bool
    delta: float
    canaries: int
    hospitals: int
    colluders: int
    hospitals_per_patient: int
    rounds: int
    sampling_rate: float
    noise_multiplier: float


def audit(plan: Plan, canaries: int, random: np.random.Generator, progress: Progress) -> Audit:
    """A canary is in one study only, so the studies together are as private as each."""
    studies, count, sightings = CanaryStudies(plan), math.ceil(canaries / CANARIES), []
    for done in range(count):
        progress("Studies of canaries", done, count)
        sightings.append(studies.sighting(random))
    progress("Studies of canaries", count, count)
    scores, included = _scores(sightings), np.concatenate([sighting.included for sighting in sightings])
    stated, stage = studies.guarantee, studies.terms.stage("training")
    fit, guesses = (
        Bound(epsilon=math.floor(1000 * method(scores, included, stated.delta, 1 - level)) / 1000, confidence=level)
        for method, level in ((by_gaussian_fit, _FIT_CONFIDENCE), (by_guesses, _GUESSES_CONFIDENCE))
    )
    return Audit(
        claimed=stated.epsilon,
        lower_bound=max(fit.epsilon, guesses.epsilon),
        gaussian_fit=fit,
        guesses=guesses,
        refuted=max(fit.epsilon, guesses.epsilon) > stated.epsilon,
        delta=stated.delta,
        canaries=len(scores),
        hospitals=len(studies.terms.hospitals),
        colluders=stated.colluders,
        hospitals_per_patient=stated.hospitals_per_patient,
        rounds=stage.rounds,
        sampling_rate=stage.sampling_rate,
        noise_multiplier=stage.noise_multiplier,
    )


def _scores(sightings: Sequence[Sighting]) -> NDArray[np.float64]:
    """Generalised least squares, fitted without knowing who is included.

    It takes out whatever noise can be predicted: the colluders', and any that two rounds or two hospitals share.
    """
    features = np.concatenate([sighting.features for sighting in sightings], axis=1)
    scales = features.std(axis=1).clip(1)
    standard = (features - features.mean(axis=1, keepdims=True)) / scales[:, None]
    correlations = standard @ standard.T / standard.shape[1] + 1e-9 * np.eye(len(standard))
    return np.linalg.solve(correlations, sightings[0].signal / scales) @ standard


def in_words(found: Audit) -> str:
    fit, guesses = found.gaussian_fit, found.guesses
    observer = f"the server together with {found.colluders} of {found.hospitals} hospitals"
    verdict = (
        "THE CLAIM IS REFUTED. Release nothing with this installation, and report it."
        if found.refuted
        else "The attack does not refute the claim. That is evidence, and not a proof."
    )
    return "\n".join(
        [
            f"{found.canaries:,} canaries went through {found.rounds} rounds of clipping, noise and masks.",
            f"Against {observer if found.colluders else 'the server alone'}, at δ = {found.delta:g}:",
            f"  claimed        ε ≤ {found.claimed:.3f}",
            f"  lower bound    ε ≥ {found.lower_bound:.3f}, the larger of",
            f"    {fit.epsilon:.3f} from a Gaussian fit to the scores, with {fit.confidence:.1%} confidence",
            f"    {guesses.epsilon:.3f} from counting right guesses, with {guesses.confidence:.0%} confidence",
            verdict,
        ]
    )
