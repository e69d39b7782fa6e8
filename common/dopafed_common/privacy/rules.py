"""The rules by which a cap adds up its studies. Each holds when every study is chosen in view of the earlier ones.

One rule adds up ε and δ. The other is a Gaussian filter, whose proof is in docs/privacy.md. Neither composes the
studies' privacy loss distributions, which is not valid for studies that are chosen so.

The filter charges a study by its cover: the Gaussian release that tells at least as much, but for a small probability.
Take a mechanism that reveals the patient with the probability `tail`, and is otherwise a Gaussian release with some μ.
Its δ at ε is tail + (1 − tail)·δ_μ(ε). If a study's δ is no higher at any ε ≥ 0, in either direction, then the study
can be simulated from that mechanism (Dong, Roth and Su, arXiv:1905.02383). A study without sampling is such a release,
with no tail. With sampling, the two curves are compared. No central limit is taken.
"""

import functools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Literal, NamedTuple, Protocol

import numpy as np
from scipy import optimize, special

from dopafed_common.privacy.accounting import (
    Case,
    Tables,
    gaussian_epsilon,
    gaussian_mu,
    mu_without_sampling,
    with_sampling,
)
from dopafed_common.privacy.composition import Floats, totals
from dopafed_common.privacy.stage import Stage

Budget = tuple[Fraction, Fraction]
"""ε and δ."""
RuleName = Literal["sums", "filter", "both"]

TAIL_SHARE = 0.1
"""A sampled study's tail, as a share of its δ."""
_COVER_STEPS = 4000
_COVER_MARGIN = 1e-6
# The closed form is solved to 1e-12.
_MARGIN = 1e-9


class Charge(NamedTuple):
    """What one study costs. Under the filter, `epsilon` is that of the study's Gaussian cover."""

    epsilon: Fraction
    delta: Fraction
    is_sampled: bool

    @classmethod
    def of(cls, epsilon: float, delta: float, stages: Sequence[Stage]) -> "Charge":
        """Return the charge for a study with these stages."""
        return cls(decimal(epsilon), decimal(delta), any(stage.sampling_rate < 1 for stage in stages))


class Rule(Protocol):
    """A way to add up charges against a cap."""

    def used(self, cap: Budget, charges: Sequence[Charge]) -> tuple[Fraction, ...]:
        """Return the share that the charges take of each quantity that the cap limits. None may exceed 1."""

    def left(self, cap: Budget, charges: Sequence[Charge]) -> Budget:
        """Return the most that one more study, without sampling, could cost."""


class _Sums:
    """The studies' ε add up, and so do their δ."""

    def used(self, cap: Budget, charges: Sequence[Charge]) -> tuple[Fraction, ...]:
        return tuple(1 - left / whole for left, whole in zip(self.left(cap, charges), cap, strict=True))

    def left(self, cap: Budget, charges: Sequence[Charge]) -> Budget:
        return cap[0] - sum(one.epsilon for one in charges), cap[1] - sum(one.delta for one in charges)


class _GaussianFilter:
    """The squares of the covers' μ add up. Half of the cap's δ gives their limit, and half pays for their tails."""

    def used(self, cap: Budget, charges: Sequence[Charge]) -> tuple[Fraction, ...]:
        # Spending that an operator entered may lack its δ. The largest that the cap allows gives the largest μ.
        mus = (_mu(one.epsilon, one.delta or cap[1]) for one in charges if one.epsilon)
        squares = sum(Fraction(mu * (1 + _MARGIN)) ** 2 for mu in mus)
        tails = sum(one.delta for one in charges if one.is_sampled) * decimal(TAIL_SHARE)
        return squares / Fraction(_mu(cap[0], cap[1] / 2)) ** 2, tails / (cap[1] / 2)

    def left(self, cap: Budget, charges: Sequence[Charge]) -> Budget:
        squares, tails = self.used(cap, charges)
        if squares >= 1 or tails > 1:
            return Fraction(0), Fraction(0)
        mu = _mu(cap[0], cap[1] / 2) * math.sqrt(1 - squares)
        thousandths = math.floor(1000 * gaussian_epsilon(mu, float(cap[1] / 2)) * (1 - 1e-6))
        return Fraction(thousandths, 1000), cap[1] / 2


class _Both:
    """Both rules at once, for a node that was restored from a backup and cannot know which its cap had chosen."""

    def used(self, cap: Budget, charges: Sequence[Charge]) -> tuple[Fraction, ...]:
        return RULES["sums"].used(cap, charges) + RULES["filter"].used(cap, charges)

    def left(self, cap: Budget, charges: Sequence[Charge]) -> Budget:
        sums, filtered = RULES["sums"].left(cap, charges), RULES["filter"].left(cap, charges)
        return min(sums[0], filtered[0]), min(sums[1], filtered[1])


RULES: dict[RuleName, Rule] = {"sums": _Sums(), "filter": _GaussianFilter(), "both": _Both()}


def room_for(rule: RuleName, cap: Budget, charges: Sequence[Charge], study: Charge) -> int:
    """Return how many times `study` fits in what the charges leave of the cap."""
    shares = list(zip(RULES[rule].used(cap, charges), RULES[rule].used(cap, [study]), strict=True))
    if any(used > 1 for used, _ in shares):
        return 0
    return min(((1 - used) // each for used, each in shares if each), default=10**6)


def decimal(value: float) -> Fraction:
    """Return the number as it was typed, so that ten studies at 1e-5 fit a cap of 1e-4."""
    return Fraction(repr(value))


def _mu(epsilon: Fraction, delta: Fraction) -> float:
    """Return μ for a budget. An operator can enter a δ that the closed form cannot take, so δ is kept in range."""
    return gaussian_mu(float(epsilon), min(max(float(delta), 1e-13), 0.999))


@functools.lru_cache(maxsize=256)
def covering_mu(case: Case, delta: float, replace: bool) -> float:
    """Return μ of a case's Gaussian cover. Sampling never tells more, so it is at most the μ without sampling."""
    unsampled, tail = mu_without_sampling(case, replace), delta * TAIL_SHARE

    def of_direction(tables: Tables) -> float:
        """δ falls as ε rises, so on each step the study's δ at the start is held against the cover's at the end."""
        tilted = [list(totals(tables, aim))[-1] for aim in (tail, math.sqrt(tail), 0.5)]
        epsilons = np.linspace(0, tilted[0].epsilon(tail), _COVER_STEPS + 1)  # From there on, the tail alone covers it.
        needed = (np.min([total.deltas(epsilons[:-1]) for total in tilted], axis=0) - tail) / (1 - tail)

        def shortfall(mu: float) -> float:
            return float(np.max(needed - _gaussian_deltas(mu, epsilons[1:])))

        lowest = unsampled * _COVER_MARGIN
        if not shortfall(unsampled) <= 0:
            return unsampled
        found = lowest
        if not shortfall(lowest) <= 0:
            found = optimize.brentq(shortfall, lowest, unsampled, xtol=lowest * _COVER_MARGIN)
        if shortfall(found * (1 + _COVER_MARGIN / 2)) <= 0:
            return found * (1 + _COVER_MARGIN)
        return unsampled

    return min(unsampled, max(with_sampling(case, replace, of_direction), default=unsampled))


def _gaussian_deltas(mu: float, epsilons: Floats) -> Floats:
    return special.ndtr(mu / 2 - epsilons / mu) - np.exp(epsilons + special.log_ndtr(-mu / 2 - epsilons / mu))
