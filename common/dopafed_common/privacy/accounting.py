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


def epsilon(
    stages: Sequence[Stage], delta: float, *, unknown_noise: float = 1.0, replace: bool = False, copies: int = 1
) -> float:
    """The ε of all `stages` together.

    `unknown_noise` scales the deviation to what a given observer cannot subtract. Neighbouring datasets add or remove
    one patient at up to `copies` hospitals, or with `replace`, change one patient's records at one.
    """
    if replace and copies > 1:
        raise ValueError("A change of records is accounted at one hospital.")
    rounds = tuple((s.rounds, s.sampling_rate, s.noise_multiplier * unknown_noise) for s in stages)
    return _epsilon(rounds, delta, replace, copies)


@functools.lru_cache(maxsize=64)
def _epsilon(stages: tuple[tuple[int, float, float], ...], delta: float, replace: bool, copies: int) -> float:
    relation = dp_accounting.NeighboringRelation
    events = [dp_accounting.SelfComposedDpEvent(_round(rate, noise, copies), rounds) for rounds, rate, noise in stages]
    # Every step size gives an upper bound. This one keeps the bound close and the accountant's tables small.
    step = max(_step(rounds, rate, noise / (2 if replace else 1), copies) for rounds, rate, noise in stages)
    accountant = PLDAccountant(relation.REPLACE_ONE if replace else relation.ADD_OR_REMOVE_ONE, step)
    return float(accountant.compose(dp_accounting.ComposedDpEvent(events)).get_epsilon(delta))


def _round(rate: float, noise: float, copies: int) -> dp_accounting.DpEvent:
    if rate == 1:
        return dp_accounting.GaussianDpEvent(noise / copies)
    if copies == 1:
        return dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(noise))
    return dp_accounting.dp_event.MixtureOfGaussiansDpEvent(noise, *_mixture(rate, copies))


def _mixture(rate: float, copies: int) -> tuple[list[int], list[float]]:
    """Each hospital samples the patient on its own, and at worst their vectors all point one way in the one sum."""
    counts = list(range(copies + 1))
    return counts, [math.comb(copies, count) * rate**count * (1 - rate) ** (copies - count) for count in counts]


def epsilon_over_rounds(
    stages: Sequence[Stage], delta: float, unknown_noise: float, copies: int = 1, pieces: int = 10
) -> list[tuple[int, float]]:
    """An upper bound on ε after some numbers of rounds, for a chart. Its grid is coarser than `epsilon`'s."""
    step = 8 * max(_step(s.rounds, s.sampling_rate, s.noise_multiplier * unknown_noise, copies) for s in stages)
    points, so_far = [(0, 0.0)], privacy_loss_distribution.identity(step)

    @functools.cache
    def gaussian(noise: float, rate: float) -> privacy_loss_distribution.PrivacyLossDistribution:
        if rate < 1 < copies:
            return privacy_loss_distribution.from_mixture_gaussian_mechanism(
                noise, *_mixture(rate, copies), value_discretization_interval=step
            )
        return privacy_loss_distribution.from_gaussian_mechanism(
            noise / copies, value_discretization_interval=step, sampling_prob=rate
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


def _step(rounds: int, rate: float, noise: float, copies: int) -> float:
    """A step for the accountant's grid of privacy losses: a fixed fraction of the span that it has to cover."""
    if rate == 1:
        mu = copies * math.sqrt(rounds) / noise
        return (20 * mu + mu**2) / 4_000
    if copies > 1:  # A mixture's table is a hundred times slower to fill, so its grid is coarser.
        return 8 * _step(rounds, rate, noise / copies, 1)
    unsampled = 10 / noise + 0.5 / noise**2
    one_round = max(math.log1p(rate * math.expm1(min(unsampled, 50))), unsampled + math.log(rate))
    mu = math.sqrt(rounds * min(1 / noise**2, rate**2 * math.expm1(min(1 / noise**2, 50))))
    return max(one_round / 10_000, min(20 * mu + mu**2, rounds * rate * one_round + one_round) / 200_000)


def gaussian_mu(target: float, delta: float) -> float:
    """μ of the single Gaussian release that spends the whole budget. Squares of μ add up, so they can be shared out."""
    return 1 / float(dp_accounting.get_sigma_gaussian(target, delta))


def calibrate(
    stages_for: Callable[[float], Sequence[Stage]], target: float, delta: float, guess: float, copies: int = 1
) -> list[Stage]:
    """The stages with the least noise multiplier whose ε is within `target`. `stages_for` makes them from one."""

    def within(noise: float) -> bool:
        return epsilon(stages_for(noise), delta, copies=copies) <= target * (1 - _HEADROOM)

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
