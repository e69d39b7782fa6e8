"""ε from stages and noise from ε, both rounded towards safety.

Rounds without sampling add up to one Gaussian release, whose ε has a closed form. Sampling never raises ε, so that
form bounds every study. With sampling, `composition` adds up the rounds' privacy loss distributions,
which gives a second and usually far lower bound.

A patient whom a hospital holds out is in none of its other sums. A study's ε is therefore that of its worst case:
the patient trains, is held out, or if they are at several hospitals, is held out at some and trains at the others.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple, TypeVar

import dp_accounting
import numpy as np
from scipy import optimize
from scipy.optimize import elementwise

from dopafed_common.errors import UserError
from dopafed_common.privacy.composition import NO_PATIENT, GridTooFine, Losses, Mixture, losses, totals
from dopafed_common.privacy.stage import MAX_NOISE, MIN_NOISE, Stage

# Calibration aims this far below the budget, so that a hospital with other numerical libraries still finds it met.
HEADROOM = 1e-3
_PRECISION, _MAX_DOUBLINGS = 1e-4, 6
# The closed form is solved to 1e-12, and the noise that goes into it has been rounded a few times.
_MARGIN = 1e-9
# A table holds exp(step). A grid is this coarse only for losses in the millions.
_MAX_STEP = 500
_CHART_COARSENESS = 8

Tables = list[tuple[Losses, int]]
"""Privacy loss distributions, each with its number of rounds."""
_Found = TypeVar("_Found")


class _Rounds(NamedTuple):
    number: int
    rate: float
    noise: float
    copies: int
    """At how many hospitals these rounds read the patient."""


Case = tuple[_Rounds, ...]
"""All the rounds that read one patient."""


def epsilon(
    stages: Sequence[Stage],
    delta: float,
    *,
    held_out: Sequence[Stage] = (),
    unknown_noise: float = 1.0,
    replace: bool = False,
    copies: int = 1,
) -> float:
    """Return a finite upper bound on the ε of `stages` and `held_out` together. No hospital has a patient in both.

    `unknown_noise` scales the noise to what a given observer cannot subtract. Neighbouring datasets add or remove
    one patient at up to `copies` hospitals, or with `replace`, change one patient's records at one.
    """
    found = cases(stages, held_out, unknown_noise, replace, copies)
    return max(_epsilons(case, delta, replace, chart=False)[-1] for case in found)


def cases(
    stages: Sequence[Stage], held_out: Sequence[Stage], unknown_noise: float, replace: bool, copies: int
) -> list[Case]:
    """Return a case for each number of the patient's hospitals that hold them out, from none to all."""
    if replace and copies > 1:
        raise ValueError("A change of records is accounted at one hospital.")
    return [
        tuple(
            _Rounds(stage.rounds, stage.sampling_rate, stage.noise_multiplier * unknown_noise, hospitals)
            for group, hospitals in ((stages, copies - holding), (held_out, holding))
            for stage in group
            if hospitals
        )
        for holding in range(copies + 1 if held_out else 1)
    ]


def epsilon_over_rounds(
    stages: Sequence[Stage], delta: float, unknown_noise: float, copies: int = 1, pieces: int = 10
) -> list[tuple[int, float]]:
    """Return numbers of rounds, each with an upper bound on ε, for a chart. The grid is coarser than `epsilon`'s."""
    parts = []
    for stage in stages:
        length = math.ceil(stage.rounds / pieces)
        noise = stage.noise_multiplier * unknown_noise
        for start in range(0, stage.rounds, length):
            parts.append(_Rounds(min(length, stage.rounds - start), stage.sampling_rate, noise, copies))
    ends = itertools.accumulate(part.number for part in parts)
    return [(0, 0.0), *zip(ends, map(round_up, _epsilons(tuple(parts), delta, False, chart=True)), strict=True)]


@functools.lru_cache(maxsize=256)
def _epsilons(parts: Case, delta: float, replace: bool, *, chart: bool) -> list[float]:
    """Return ε after the last of `parts`, or for a chart after each of them."""
    ends = range(1, len(parts) + 1) if chart else [len(parts)]
    bounds = [gaussian_epsilon(mu_without_sampling(parts[:end], replace), delta) for end in ends]

    def of_direction(tables: Tables) -> list[float]:
        return [total.epsilon(delta) for end, total in enumerate(totals(tables, delta), 1) if end in ends]

    found = with_sampling(parts, replace, of_direction, _CHART_COARSENESS if chart else 1)
    if not found:
        return bounds
    return [min(bound, max(directions)) for bound, *directions in zip(bounds, *found, strict=True)]


def with_sampling(parts: Case, replace: bool, work: Callable[[Tables], _Found], coarseness: int = 1) -> list[_Found]:
    """Return what `work` makes of each direction's tables, or nothing if no round is sampled or no grid will do."""
    if all(part.rate == 1 for part in parts):
        return []
    # Every step gives an upper bound. This one keeps the bound close, the tables small and their rounding slight.
    rounds = sum(part.number for part in parts)
    step = max(_step(part.number, part.rate, part.noise / (2 if replace else 1), part.copies) for part in parts)
    step = max(step * coarseness, max(rounds, 1000) * 2.0**-37)
    while step <= _MAX_STEP:
        try:
            return [work(tables) for tables in _directions(parts, replace, step)]
        except GridTooFine:
            step *= 2
    return []


def mu_without_sampling(parts: Case, replace: bool) -> float:
    """Return μ of the one Gaussian release that these rounds would be if none were sampled."""
    return (2 if replace else 1) * math.sqrt(sum(part.number * (part.copies / part.noise) ** 2 for part in parts))


def gaussian_epsilon(mu: float, delta: float) -> float:
    """Return an upper bound on the ε of a Gaussian release whose sensitivity is `mu` standard deviations."""
    with np.errstate(divide="ignore"):  # Far above the answer, δ rounds to zero.
        return float(dp_accounting.get_epsilon_gaussian(1 / mu, delta)) * (1 + _MARGIN) + _MARGIN


def _directions(parts: Case, replace: bool, step: float) -> list[Tables]:
    """Return the parts' tables for removing a patient and for adding one, or else for changing their records."""

    @functools.cache
    def table(rate: float, noise: float, copies: int, has_upper: bool, has_lower: bool) -> Losses:
        upper = Mixture.sampled(rate, 1 / noise, copies) if has_upper else NO_PATIENT
        return losses(upper, Mixture.sampled(rate, -1 / noise, copies) if has_lower else NO_PATIENT, step)

    @functools.cache
    def repeated(part: _Rounds, *sides: bool) -> tuple[Losses, int]:
        if part.rate == 1:
            return table(1.0, part.noise / math.sqrt(part.number), part.copies, *sides), 1
        return table(part.rate, part.noise, part.copies, *sides), part.number

    directions = [(True, True)] if replace else [(True, False), (False, True)]
    return [[repeated(part, *sides) for part in parts] for sides in directions]


def _step(rounds: int, rate: float, noise: float, copies: int) -> float:
    """Return a step for the grid of privacy losses: a fixed fraction of the span that it has to cover."""
    if rate == 1:
        mu = copies * math.sqrt(rounds) / noise
        return (20 * mu + mu**2) / 4_000
    if copies > 1:  # A mixture's table is slower to fill, so its grid is coarser.
        return 8 * _step(rounds, rate, noise / copies, 1)
    unsampled = 10 / noise + 0.5 / noise**2
    one_round = max(math.log1p(rate * math.expm1(min(unsampled, 50))), unsampled + math.log(rate))
    mu = math.sqrt(rounds * min(1 / noise**2, rate**2 * math.expm1(min(1 / noise**2, 50))))
    return max(one_round / 10_000, min(20 * mu + mu**2, rounds * rate * one_round + one_round) / 200_000)


@functools.lru_cache(maxsize=1024)
def gaussian_mu(target: float, delta: float) -> float:
    """Return μ of the one Gaussian release that spends the whole budget. Squares of μ add up, so they can be shared."""
    return 1 / float(dp_accounting.get_sigma_gaussian(target, delta))


def calibrate(
    stages_for: Callable[[float], Sequence[Stage]],
    target: float,
    delta: float,
    guess: float,
    copies: int = 1,
    held_out: Sequence[Stage] = (),
) -> list[Stage]:
    """Return the stages with the least noise multiplier whose ε is within `target`. `stages_for` makes them from one.

    `held_out` must be within the target by itself, since their noise is not changed.
    """

    @functools.cache
    def excess(log_noise: float) -> float:
        training = cases(stages_for(noise_of(log_noise)), held_out, 1.0, False, copies)[:copies]
        return max(_epsilons(case, delta, False, chart=False)[-1] for case in training) - target * (1 - HEADROOM)

    def noise_of(log_noise: float) -> float:
        return min(max(math.exp(log_noise), MIN_NOISE), MAX_NOISE)

    start, lowest = math.log(max(guess, MIN_NOISE)), math.log(MIN_NOISE)
    # Below the least noise the excess stays the same, so a budget that even this meets has no root.
    search = elementwise.bracket_root(np.vectorize(excess), start, start + 0.4, xmin=lowest - 1, maxiter=_MAX_DOUBLINGS)
    log_noise = lowest - 1
    if search.success:
        log_noise = optimize.brentq(excess, *map(float, search.bracket), xtol=_PRECISION)
        while excess(log_noise) > 0:  # The solver's answer may lie on either side.
            log_noise += _PRECISION
    if excess(log_noise) > 0:
        raise UserError("No noise is enough for this budget. Raise privacy.epsilon, or run fewer rounds.")
    return list(stages_for(noise_of(log_noise)))


def round_up(value: float, places: int = 3) -> float:
    """Round up to so many decimal places. A value that has no more places stays the same."""
    return math.ceil(Fraction(str(value)) * 10**places) / 10**places
