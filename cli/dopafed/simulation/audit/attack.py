"""The attack on the canaries, and its verdict on the claim.

Each canary is included by a fair coin. The attacker scores every canary from what the server and the colluders see, and
two methods turn the scores into lower bounds on ε: a Gaussian fit, and a count of right guesses. Neither uses the
accountant whose claim is being checked. A bound above the claim refutes it. A sound installation is wrongly accused
less than about once in a thousand audits. The bound is looser at low sampling rates.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, special, stats

from dopafed.simulation.audit.canaries import CANARIES, ROUTES, CanaryStudies, Observation, Route
from dopafed_common.display import Progress, Shown
from dopafed_common.errors import UserError
from dopafed_common.schema import Document
from dopafed_common.study.plan import Plan

# The fit is nearly tight, so at the usual 95% an honest hospital would often be accused. Guesses stay far from the
# claim, and at a higher confidence δ alone could explain them.
_FIT_CONFIDENCE, _GUESSES_CONFIDENCE = 0.999, 0.95
_ROUNDS, _MAX_EPSILON = 20, 1000.0
# The shares of the canaries on which to guess. They are fixed beforehand, and split the probability of error.
_GUESSED = (0.01, 0.03, 0.1, 0.3, 1.0)


class Bound(Document):
    """A lower bound on ε, and the confidence with which it holds."""

    epsilon: float
    confidence: float


class RouteAudit(Document):
    """The claim and the lower bounds on one route."""

    claimed: float
    gaussian_fit: Bound
    guesses: Bound

    @property
    def lower_bound(self) -> float:
        return max(self.gaussian_fit.epsilon, self.guesses.epsilon)


class Audit(Document):
    """The verdict. Its claim and bounds are those of the route that does worst, and its settings those of training."""

    format: Literal[1] = 1
    claimed: float
    lower_bound: float
    """The larger of `gaussian_fit` and `guesses`."""
    gaussian_fit: Bound
    guesses: Bound
    refuted: bool
    delta: float
    canaries: int
    """The number of canaries on each route."""
    hospitals: int
    colluders: int
    hospitals_per_patient: int
    rounds: int
    sampling_rate: float
    noise_multiplier: float
    routes: dict[str, RouteAudit]


def audit_canaries(hospitals: int, changes: Mapping[str, Any], canaries: int, progress: Progress) -> Shown:
    """Audit a study of so many hospitals, with `changes` by their dotted keys in a study file."""
    plan = Plan().changed({"training.rounds": _ROUNDS, "classes": ["a", "b"]}).changed(changes)
    names = [f"h{number}" for number in range(hospitals)]
    plan = plan.changed({"hospitals": names, "privacy.min_hospitals": hospitals})
    if plan.privacy.hospitals_per_patient + plan.privacy.colluders > hospitals:
        raise UserError("The canaries' hospitals and the colluders are more than there are. Raise --hospitals.")
    found = audit(plan, canaries, np.random.default_rng(), progress)
    return Shown(found.model_dump(mode="json"), words=_in_words(found))


def audit(
    plan: Plan, canaries: int, random: np.random.Generator, progress: Progress, routes: Sequence[type[Route]] = ROUTES
) -> Audit:
    """Send at least so many canaries along each route, and hold the attack's lower bounds against the claim."""
    count = math.ceil(canaries / CANARIES)
    studies, found = {}, {}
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
    """Attack `count` studies on one route. A canary is in one study only, so together they are as private as each.

    The routes split the probability of error, so each confidence holds for all of them at once.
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
    """Score each canary by generalised least squares, fitted without knowing who is included.

    This takes out whatever noise can be predicted: the colluders', and any that two rounds or two hospitals share.
    """
    features = np.concatenate([observation.features for observation in observations], axis=1)
    scales = features.std(axis=1).clip(1)
    standard = (features - features.mean(axis=1, keepdims=True)) / scales[:, None]
    correlations = standard @ standard.T / standard.shape[1] + 1e-9 * np.eye(len(standard))
    return np.linalg.solve(correlations, observations[0].signal / scales) @ standard


def _in_words(found: Audit) -> str:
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


def by_gaussian_fit(scores: NDArray[np.float64], included: NDArray[np.bool_], delta: float, error: float) -> float:
    """Return ε of a Gaussian release whose two outputs lie as far apart as the scores at least do.

    It is nearly tight, and assumes that the scores' tails are no lighter than a Gaussian's.
    """
    inside, outside = scores[included], scores[~included]
    mu = (inside.mean() - outside.mean()) / max(math.sqrt((inside.var(ddof=1) + outside.var(ddof=1)) / 2), 1e-100)
    mu -= stats.norm.isf(error) * math.sqrt(1 / len(inside) + 1 / len(outside) + mu**2 / (2 * len(scores)))
    if not mu > 0:
        return 0.0

    def excess(epsilon: float) -> float:  # Balle and Wang, arXiv:1805.06530, theorem 8.
        beyond = math.exp(epsilon + special.log_ndtr(-mu / 2 - epsilon / mu))
        return float(special.ndtr(mu / 2 - epsilon / mu) - beyond - delta)

    return _last_positive(excess)


def by_guesses(scores: NDArray[np.float64], included: NDArray[np.bool_], delta: float, error: float) -> float:
    """Bound ε by guessing "in" for the highest scores and "out" for the lowest.

    This assumes nothing, and is far from tight.
    """
    ranked, bounds = included[np.argsort(scores)], []
    for share in _GUESSED:
        each = max(1, int(share * len(ranked)) // 2)
        right = int(ranked[-each:].sum() + (~ranked[:each]).sum())
        bounds.append(from_guesses(len(ranked), 2 * each, right, delta, error / len(_GUESSED)))
    return max(bounds)


def from_guesses(canaries: int, guesses: int, right: int, delta: float, error: float) -> float:
    """Return the largest ε that so many right guesses refute: Steinke, Nasr and Jagielski, arXiv:2305.08846."""
    fewer = np.arange(1, right + 1)

    def room(epsilon: float) -> float:
        # No (ε, 0)-private release lets a guess be right more often than randomised response does.
        luck = stats.binom(guesses, special.expit(epsilon))
        steepest = (luck.pmf(right - fewer).cumsum() / fewer).max(initial=0)
        return float(error - luck.sf(right - 1) - 2 * canaries * delta * steepest)

    return _last_positive(room)


def _last_positive(falling: Callable[[float], float]) -> float:
    """Return the ε at which a falling function reaches zero."""
    if falling(0) <= 0:
        return 0.0
    return _MAX_EPSILON if falling(_MAX_EPSILON) > 0 else float(optimize.brentq(falling, 0, _MAX_EPSILON, xtol=1e-6))
