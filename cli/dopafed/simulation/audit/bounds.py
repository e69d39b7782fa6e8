"""From the scores of canaries, each of which was included by a fair coin, to lower bounds on ε.

Nothing here uses the accountant whose claim is being checked.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, special, stats

MOST = 1000.0
"""No bound goes higher."""
# The shares of the canaries on which to guess. They are fixed beforehand, and split the chance of error.
_GUESSED = (0.01, 0.03, 0.1, 0.3, 1.0)


def by_gaussian_fit(scores: NDArray[np.float64], included: NDArray[np.bool_], delta: float, error: float) -> float:
    """ε of a Gaussian release whose two outputs lie as far apart as the scores at least do.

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
    """Guess "in" for the highest scores and "out" for the lowest. It assumes nothing, and is far from tight."""
    ranked, bounds = included[np.argsort(scores)], []
    for share in _GUESSED:
        each = max(1, int(share * len(ranked)) // 2)
        right = int(ranked[-each:].sum() + (~ranked[:each]).sum())
        bounds.append(from_guesses(len(ranked), 2 * each, right, delta, error / len(_GUESSED)))
    return max(bounds)


def from_guesses(canaries: int, guesses: int, right: int, delta: float, error: float) -> float:
    """The largest ε that so many right guesses refute: Steinke, Nasr and Jagielski, arXiv:2305.08846."""
    fewer = np.arange(1, right + 1)

    def room(epsilon: float) -> float:
        # No (ε, 0)-private release lets a guess be right more often than randomised response does.
        luck = stats.binom(guesses, special.expit(epsilon))
        steepest = (luck.pmf(right - fewer).cumsum() / fewer).max(initial=0)
        return float(error - luck.sf(right - 1) - 2 * canaries * delta * steepest)

    return _last_positive(room)


def _last_positive(falling: Callable[[float], float]) -> float:
    if falling(0) <= 0:
        return 0.0
    return MOST if falling(MOST) > 0 else float(optimize.brentq(falling, 0, MOST, xtol=1e-6))
