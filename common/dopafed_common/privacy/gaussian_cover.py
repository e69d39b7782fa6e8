"""The Gaussian release that tells at least as much as a study, but for a small chance. A cap's filter adds these up.

Take a mechanism that reveals the patient with the chance `tail`, and is otherwise a Gaussian release with this μ. Its
δ at ε is tail + (1 − tail)·δ_μ(ε). If a study's δ is no higher at any ε ≥ 0, in either direction, then the study can be
simulated from that mechanism (Dong, Roth and Su, arXiv:1905.02383). A study without sampling is such a release, with no
tail. With sampling, the two curves are compared. No central limit is taken.
"""

import functools
import math

import numpy as np
from scipy import optimize, special

from dopafed_common.privacy.accounting import Case, Tables, mu_without_sampling, with_sampling
from dopafed_common.privacy.composition import totals
from dopafed_common.privacy.losses import Floats

TAIL_SHARE = 0.1
"""A sampled study's tail, as a share of its δ."""
_STEPS = 4000
_MARGIN = 1e-6


@functools.lru_cache(maxsize=256)
def covering_mu(case: Case, delta: float, replace: bool) -> float:
    """Sampling never tells more, so the answer is at most the μ without it."""
    most, tail = mu_without_sampling(case, replace), delta * TAIL_SHARE

    def of_direction(tables: Tables) -> float:
        """δ falls as ε rises, so on each step the study's δ at the start is held against the cover's at the end."""
        tilted = [list(totals(tables, aim))[-1] for aim in (tail, math.sqrt(tail), 0.5)]
        epsilons = np.linspace(0, tilted[0].epsilon(tail), _STEPS + 1)  # From there on, the tail alone covers it.
        needed = (np.min([total.deltas(epsilons[:-1]) for total in tilted], axis=0) - tail) / (1 - tail)

        def shortfall(mu: float) -> float:
            return float(np.max(needed - _gaussian_deltas(mu, epsilons[1:])))

        least = most * _MARGIN
        if not shortfall(most) <= 0:
            return most
        found = least if shortfall(least) <= 0 else optimize.brentq(shortfall, least, most, xtol=least * _MARGIN)
        return found * (1 + _MARGIN) if shortfall(found * (1 + _MARGIN / 2)) <= 0 else most

    return min(most, max(with_sampling(case, replace, of_direction), default=most))


def _gaussian_deltas(mu: float, epsilons: Floats) -> Floats:
    return special.ndtr(mu / 2 - epsilons / mu) - np.exp(epsilons + special.log_ndtr(-mu / 2 - epsilons / mu))
