"""ε from stages and noise from ε, both with dp-accounting's PLD accountant and both rounded towards safety."""

import functools
import math
from collections.abc import Callable, Sequence

import dp_accounting
import numpy as np
from dp_accounting.pld import PLDAccountant, privacy_loss_distribution

from dopafed_common.privacy.stage import LEAST_NOISE, Stage

# Calibration aims this far below the budget, so that a hospital with other numerical libraries still finds it met.
_HEADROOM = 1e-3
_PRECISION = 1e-4


def epsilon(stages: Sequence[Stage], delta: float, *, unknown_noise: float = 1.0, replace: bool = False) -> float:
    """The ε of all `stages` together.

    `unknown_noise` scales the deviation to what a given observer cannot subtract. Neighbouring datasets add or remove
    one patient, or with `replace`, change one patient's records.
    """
    rounds = tuple((s.rounds, s.sampling_rate, s.noise_multiplier * unknown_noise) for s in stages)
    return _epsilon(rounds, delta, replace)


@functools.lru_cache(maxsize=64)
def _epsilon(stages: tuple[tuple[int, float, float], ...], delta: float, replace: bool) -> float:
    relation = dp_accounting.NeighboringRelation
    events = []
    for rounds, rate, noise in stages:
        event = dp_accounting.GaussianDpEvent(noise)
        events.append(
            dp_accounting.SelfComposedDpEvent(
                event if rate == 1 else dp_accounting.PoissonSampledDpEvent(rate, event), rounds
            )
        )
    # Every step size gives an upper bound. This one keeps the bound close and the accountant's tables small.
    step = max(_step(rounds, rate, noise / (2 if replace else 1)) for rounds, rate, noise in stages)
    accountant = PLDAccountant(relation.REPLACE_ONE if replace else relation.ADD_OR_REMOVE_ONE, step)
    return float(accountant.compose(dp_accounting.ComposedDpEvent(events)).get_epsilon(delta))


def epsilon_over_rounds(
    stages: Sequence[Stage], delta: float, unknown_noise: float, pieces: int = 10
) -> list[tuple[int, float]]:
    """An upper bound on ε after some numbers of rounds, for a chart. Its grid is coarser than `epsilon`'s."""
    step = 8 * max(_step(s.rounds, s.sampling_rate, s.noise_multiplier * unknown_noise) for s in stages)
    points, so_far = [(0, 0.0)], privacy_loss_distribution.identity(step)

    @functools.cache
    def gaussian(noise: float, rate: float) -> privacy_loss_distribution.PrivacyLossDistribution:
        return privacy_loss_distribution.from_gaussian_mechanism(
            noise, value_discretization_interval=step, sampling_prob=rate
        )

    for stage in stages:
        noise, rate, length = stage.noise_multiplier * unknown_noise, stage.sampling_rate, -(-stage.rounds // pieces)
        for start in range(0, stage.rounds, length):
            rounds = min(length, stage.rounds - start)
            piece = gaussian(noise / math.sqrt(rounds), 1) if rate == 1 else gaussian(noise, rate).self_compose(rounds)
            so_far = so_far.compose(piece)
            with np.errstate(over="ignore"):  # Beyond about 700, the bound comes out infinite.
                points.append((points[-1][0] + rounds, float(so_far.get_epsilon_for_delta(delta))))
    return points


def _step(rounds: int, rate: float, noise: float) -> float:
    """A step for the accountant's grid of privacy losses: a fixed fraction of the span that it has to cover."""
    if rate == 1:
        mu = math.sqrt(rounds) / noise
        return (20 * mu + mu**2) / 4_000
    unsampled = 10 / noise + 0.5 / noise**2
    one_round = max(math.log1p(rate * math.expm1(min(unsampled, 50))), unsampled + math.log(rate))
    mu = math.sqrt(rounds * min(1 / noise**2, rate**2 * math.expm1(min(1 / noise**2, 50))))
    return max(one_round / 10_000, min(20 * mu + mu**2, rounds * rate * one_round + one_round) / 200_000)


def gaussian_mu(target: float, delta: float) -> float:
    """μ of the single Gaussian release that spends the whole budget. Squares of μ add up, so they can be shared out."""
    return 1 / float(dp_accounting.get_sigma_gaussian(target, delta))


def calibrate(stages_for: Callable[[float], Sequence[Stage]], target: float, delta: float, guess: float) -> list[Stage]:
    """The stages with the least noise multiplier whose ε is within `target`. `stages_for` makes them from one."""

    def within(noise: float) -> bool:
        return epsilon(stages_for(noise), delta) <= target * (1 - _HEADROOM)

    high = max(guess, LEAST_NOISE)
    while not within(high):
        high *= 1.5
    while (low := max(high / 1.5, LEAST_NOISE)) < high and within(low):
        high = low
    while high / low > 1 + _PRECISION:
        middle = math.sqrt(low * high)
        low, high = (low, middle) if within(middle) else (middle, high)
    return list(stages_for(high))


def round_up(value: float, places: int = 3) -> float:
    return math.ceil(value * 10**places) / 10**places
