"""The rules by which a cap adds up its studies. Each holds when every study is chosen in view of the earlier ones.

docs/privacy.md has the proof for the filter. Neither rule composes the studies' privacy loss distributions, which is
not valid for studies that are chosen so.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Literal, NamedTuple, Protocol

from dopafed_common.privacy.accounting import gaussian_epsilon, gaussian_mu
from dopafed_common.privacy.gaussian_cover import TAIL_SHARE
from dopafed_common.privacy.stage import Stage

Budget = tuple[Fraction, Fraction]
"""ε and δ."""
RuleName = Literal["sums", "filter", "both"]

# The closed form is solved to 1e-12.
_MARGIN = 1e-9


class Charge(NamedTuple):
    """Under the filter, `epsilon` is that of the study's Gaussian cover."""

    epsilon: Fraction
    delta: Fraction
    is_sampled: bool

    @classmethod
    def of(cls, epsilon: float, delta: float, stages: Sequence[Stage]) -> "Charge":
        return cls(decimal(epsilon), decimal(delta), any(stage.sampling_rate < 1 for stage in stages))


class Rule(Protocol):
    def used(self, cap: Budget, charges: Sequence[Charge]) -> tuple[Fraction, ...]:
        """The share that the charges take of each thing that the cap has a fixed amount of. None may exceed 1."""

    def left(self, cap: Budget, charges: Sequence[Charge]) -> Budget:
        """What one more study, without sampling, could cost."""


class _Sums:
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
    """For a node that was restored from a backup, and cannot know which of the two its cap had chosen."""

    def used(self, cap: Budget, charges: Sequence[Charge]) -> tuple[Fraction, ...]:
        return RULES["sums"].used(cap, charges) + RULES["filter"].used(cap, charges)

    def left(self, cap: Budget, charges: Sequence[Charge]) -> Budget:
        sums, filtered = RULES["sums"].left(cap, charges), RULES["filter"].left(cap, charges)
        return min(sums[0], filtered[0]), min(sums[1], filtered[1])


RULES: dict[RuleName, Rule] = {"sums": _Sums(), "filter": _GaussianFilter(), "both": _Both()}


def room_for(rule: RuleName, cap: Budget, charges: Sequence[Charge], study: Charge) -> int:
    """How many times `study` fits in what the charges leave."""
    shares = list(zip(RULES[rule].used(cap, charges), RULES[rule].used(cap, [study]), strict=True))
    if any(used > 1 for used, _ in shares):
        return 0
    return min(((1 - used) // each for used, each in shares if each), default=10**6)


def decimal(value: float) -> Fraction:
    """The number as it was typed, so that ten studies at 1e-5 fit a cap of 1e-4."""
    return Fraction(repr(value))


def _mu(epsilon: Fraction, delta: Fraction) -> float:
    """An operator can enter a δ that no study has, and that the closed form cannot take."""
    return gaussian_mu(float(epsilon), min(max(float(delta), 1e-13), 0.999))
