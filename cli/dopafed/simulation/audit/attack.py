"""The attack on the canaries, and its verdict on the claim."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from dopafed.simulation.audit.bounds import by_gaussian_fit, by_guesses
from dopafed.simulation.audit.canaries import CANARIES, ROUTES, CanaryStudies, Observation, Route
from dopafed_common.progress import Progress
from dopafed_common.schema import Document
from dopafed_common.study.plan import Plan

# The fit is nearly tight, so at the usual 95% an honest hospital would often be accused. Guesses stay far from the
# claim, and at a higher confidence δ alone could explain them.
_FIT_CONFIDENCE, _GUESSES_CONFIDENCE = 0.999, 0.95


class Bound(Document):
    epsilon: float
    confidence: float


class RouteAudit(Document):
    claimed: float
    gaussian_fit: Bound
    guesses: Bound

    @property
    def lower_bound(self) -> float:
        return max(self.gaussian_fit.epsilon, self.guesses.epsilon)


class Audit(Document):
    """The claim and the bounds are those of the route that does worst. The settings are those of training."""

    format: Literal[1] = 1
    claimed: float
    lower_bound: float
    """The larger of the next two."""
    gaussian_fit: Bound
    guesses: Bound
    refuted: bool
    delta: float
    canaries: int
    """On each route."""
    hospitals: int
    colluders: int
    hospitals_per_patient: int
    rounds: int
    sampling_rate: float
    noise_multiplier: float
    routes: dict[str, RouteAudit]


def audit(
    plan: Plan, canaries: int, random: np.random.Generator, progress: Progress, routes: Sequence[type[Route]] = ROUTES
) -> Audit:
    count, studies, found = math.ceil(canaries / CANARIES), {}, {}
    for route in routes:
        studies[route] = CanaryStudies(plan, route())
        found[route] = _attacked(
            studies[route], count, len(routes), random, partial(progress, f"Canaries as {route.name}")
        )
    worst = max(routes, key=lambda route: found[route].lower_bound - found[route].claimed)
    terms, stated = studies[routes[0]].terms, studies[worst].guarantee
    stage = terms.stage(routes[0].stage)
    return Audit(
        **dict(found[worst]),
        lower_bound=found[worst].lower_bound,
        refuted=found[worst].lower_bound > stated.epsilon,
        delta=stated.delta,
        canaries=count * CANARIES,
        hospitals=len(terms.hospitals),
        colluders=stated.colluders,
        hospitals_per_patient=stated.hospitals_per_patient,
        rounds=stage.rounds,
        sampling_rate=stage.sampling_rate,
        noise_multiplier=stage.noise_multiplier,
        routes={route.name: one for route, one in found.items()},
    )


def _attacked(
    studies: CanaryStudies, count: int, routes: int, random: np.random.Generator, progress: Callable[[int, int], None]
) -> RouteAudit:
    """A canary is in one study only, so the studies together are as private as each.

    The routes split the chance of error, so each confidence holds for all of them at once.
    """
    observations, stated = [], studies.guarantee
    for done in range(count):
        progress(done, count)
        observations.append(studies.observation(random))
    progress(count, count)
    scores, included = _scores(observations), np.concatenate([observation.included for observation in observations])
    fit, guesses = (
        Bound(
            epsilon=math.floor(1000 * method(scores, included, stated.delta, (1 - level) / routes)) / 1000,
            confidence=level,
        )
        for method, level in ((by_gaussian_fit, _FIT_CONFIDENCE), (by_guesses, _GUESSES_CONFIDENCE))
    )
    return RouteAudit(claimed=stated.epsilon, gaussian_fit=fit, guesses=guesses)


def _scores(observations: Sequence[Observation]) -> NDArray[np.float64]:
    """Generalised least squares, fitted without knowing who is included.

    It takes out whatever noise can be predicted: the colluders', and any that two rounds or two hospitals share.
    """
    features = np.concatenate([observation.features for observation in observations], axis=1)
    scales = features.std(axis=1).clip(1)
    standard = (features - features.mean(axis=1, keepdims=True)) / scales[:, None]
    correlations = standard @ standard.T / standard.shape[1] + 1e-9 * np.eye(len(standard))
    return np.linalg.solve(correlations, observations[0].signal / scales) @ standard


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
            f"On each route, {found.canaries:,} canaries took {found.rounds} rounds of clipping, noise and masks.",
            f"Against {observer if found.colluders else 'the server alone'}, at δ = {found.delta:g}:",
            f"  claimed        ε ≤ {found.claimed:.3f}",
            f"  lower bound    ε ≥ {found.lower_bound:.3f}, the larger of",
            f"    {fit.epsilon:.3f} from a Gaussian fit to the scores, with {fit.confidence:.1%} confidence",
            f"    {guesses.epsilon:.3f} from counting right guesses, with {guesses.confidence:.0%} confidence",
            "By route: " + ", ".join(f"{name} ε ≥ {one.lower_bound:.3f}" for name, one in found.routes.items()),
            verdict,
        ]
    )
