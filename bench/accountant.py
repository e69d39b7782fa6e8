"""Hold the accountant to independent lower bounds, over all that a study may ask.

    python bench/accountant.py [--cases N] [--seed N]

Any event E gives ε ≥ log((P(E) − δ) / Q(E)), where P and Q are its probabilities for two neighbouring datasets. The
bounds here use neither dp-accounting nor an FFT. The status is 1 if the accountant or its chart is ever below one.
"""

import argparse
import math
import resource
import sys
import time
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, special, stats

from dopafed_common.privacy import accounting
from dopafed_common.privacy.stage import Stage

Floats = NDArray[np.float64]


class Case(NamedTuple):
    stages: list[Stage]
    delta: float
    unknown_noise: float = 1.0
    replace: bool = False
    copies: int = 1

    def accounted(self) -> float:
        return accounting.epsilon(
            self.stages, self.delta, unknown_noise=self.unknown_noise, replace=self.replace, copies=self.copies
        )

    def __str__(self) -> str:
        return f"{[(s.rounds, s.sampling_rate, s.noise_multiplier) for s in self.stages]} {self[1:]}"


def random_case(random: np.random.Generator) -> Case:
    """Most have noise that suits a budget which a study may ask for. The rest have any noise that a stage may have."""

    def between(low: float, high: float) -> float:
        """One draw in five is at an end of the range."""
        share = float(random.uniform(-0.125, 1.125))
        return min(high, max(low, low * (high / low) ** share))

    delta, replace = between(1e-12, 0.01), bool(random.random() < 0.2)
    copies = 1 if replace or random.random() < 0.6 else round(between(2, 20))
    mu, stages = accounting.gaussian_mu(between(0.01, 1000), delta) / copies, []
    for _ in range(random.integers(1, 5)):
        rounds = round(between(1, 100_000))
        rate = float(random.choice([1, 1 - between(1e-16, 0.5), between(1e-5, 1), between(1e-5, 1)]))
        suited = 1 / math.sqrt(math.log1p(mu**2 / rounds / rate**2)) if rate < 0.5 else math.sqrt(rounds) / mu
        noise = min(1e8, max(0.01, suited * between(1, 3))) if random.random() < 0.85 else between(0.01, 1e8)
        stages.append(
            Stage(name="training", rounds=rounds, dimension=1, sampling_rate=rate, bound=1.0, noise_multiplier=noise)
        )
    hospitals = round(between(3, 500))
    observers = [1, math.sqrt(hospitals / (hospitals - 1)), math.sqrt(1 / (hospitals - 1)), math.sqrt(hospitals)]
    return Case(stages, delta, float(random.choice(observers, p=[0.5, 0.15, 0.3, 0.05])), replace, copies)


def gaussian_epsilon(mu: float, delta: float) -> float:
    """Of one Gaussian release whose sensitivity is `mu` standard deviations, in a form that cannot overflow."""

    def excess(t: float) -> float:
        return float(special.ndtr(-t) - math.exp(-(t**2) / 2) * special.erfcx((t + mu) / math.sqrt(2)) / 2 - delta)

    return 0.0 if excess(-mu / 2) <= 0 else mu * (optimize.brentq(excess, -mu / 2, 10, xtol=1e-13) + mu / 2)


def by_closed_form(case: Case) -> float:
    """From the runs in which the patient is in every round. It is exact without sampling."""
    log_chance = case.copies * sum(stage.rounds * math.log(stage.sampling_rate) for stage in case.stages)
    if log_chance < math.log(2 * case.delta) or (case.replace and log_chance < 0):
        return 0.0
    mu = math.sqrt(sum(stage.rounds / stage.noise_multiplier**2 for stage in case.stages)) / case.unknown_noise
    sensitivity = 2 if case.replace else case.copies
    return max(0.0, gaussian_epsilon(sensitivity * mu, case.delta / math.exp(log_chance)) + log_chance)


class Score(NamedTuple):
    """An attacker's whole-numbered score, which rises by one for about `step` of privacy loss."""

    step: float
    logs: Floats
    """Each score's log probability: a row for P, and a row for Q."""

    def halved(self) -> "Score":
        padded = np.pad(self.logs, ((0, 0), (0, self.logs.shape[1] % 2)), constant_values=-np.inf)
        return Score(2 * self.step, np.logaddexp(padded[:, ::2], padded[:, 1::2]))

    def plus(self, other: "Score", cells: int) -> "Score":
        """Only positive numbers are added, so small probabilities stay exact. The rarest scores are given up."""
        finer, coarser = sorted((self, other), key=lambda score: score.step)
        while finer.step < coarser.step:
            finer = finer.halved()
        length = coarser.logs.shape[1]
        logs = np.full((2, finer.logs.shape[1] + length - 1), -np.inf)
        for place, pair in enumerate(finer.logs.T):
            np.logaddexp(logs[:, place : place + length], coarser.logs + pair[:, None], logs[:, place : place + length])
        likely = np.flatnonzero(logs[0] > -55)
        total = Score(finer.step, logs[:, likely[0] : likely[-1] + 1])
        while total.logs.shape[1] > cells:
            total = total.halved()
        return total


def _round_score(stage: Stage, case: Case, has_upper: bool, has_lower: bool, cells: int) -> Score:
    counts = np.arange(case.copies + 1)
    shifts = (counts / (stage.noise_multiplier * case.unknown_noise))[:, None]
    weights = stats.binom.logpmf(counts, case.copies, stage.sampling_rate)[:, None]
    sides = [shifts * has_upper, -shifts * has_lower]
    points = np.unique(sides[0][weights > -45][:, None] + np.linspace(-10, 10, 8 * cells))
    upper, lower = (special.logsumexp(weights + side * (points - side / 2), axis=0) for side in sides)
    loss = np.maximum.accumulate(upper - lower)
    step = 2.0 ** math.ceil(math.log2(max(loss[-1] - loss[0], 1e-15) / cells))
    scores, starts = np.unique(np.rint((loss - loss[0]) / step).astype(int), return_index=True)
    edges = np.array([-np.inf, *points[starts[1:]], np.inf])
    logs = np.full((2, scores[-1] + 1), -np.inf)
    for row, side in enumerate(sides):
        low, high = edges[:-1] - side, edges[1:] - side
        near, far = special.log_ndtr(np.where(low > 0, [-low, -high], [high, low]))
        with np.errstate(divide="ignore"):
            logs[row, scores] = special.logsumexp(weights + near + np.log(-np.expm1(far - near)), axis=0)
    return Score(step, logs)


def by_attack(case: Case, cells: int = 1024) -> float:
    """From an attacker who rounds each round's loss, adds them up, and takes the best threshold."""
    best = 0.0
    for sides in [(True, True)] if case.replace else [(True, False), (False, True)]:
        total = None
        for stage in case.stages:
            power = _round_score(stage, case, *sides, cells)
            for place, bit in enumerate(reversed(f"{stage.rounds:b}")):
                power = power.plus(power, cells) if place else power
                if bit == "1":
                    total = total.plus(power, cells) if total else power
        upper, lower = np.logaddexp.accumulate(total.logs[:, ::-1], axis=1)
        spare = np.exp(upper) - case.delta
        best = max(best, np.max(np.log(spare[spare > 0]) - lower[spare > 0], initial=0))
    return float(best)


def lower_bound(case: Case, cells: int = 1024) -> float:
    if all(stage.sampling_rate == 1 for stage in case.stages):
        return by_closed_form(case)
    return max(by_closed_form(case), by_attack(case, cells))


def charted(case: Case) -> list[tuple[float, Case]]:
    """The chart's first and last points, each with the rounds that it stands for."""
    points = accounting.epsilon_over_rounds(case.stages, case.delta, case.unknown_noise, case.copies)
    start = case._replace(stages=[case.stages[0].model_copy(update={"rounds": points[1][0]})])
    return [(points[1][1], start), (points[-1][1], case)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cases", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    random, below, gaps, slowest = np.random.default_rng(options.seed), 0, [], 0.0
    for _ in range(options.cases):
        case, start = random_case(random), time.process_time()
        found = case.accounted()
        slowest = max(slowest, time.process_time() - start)
        least = lower_bound(case)
        pairs = [(found, least)]
        if not case.replace:
            pairs += [(point, least if part is case else lower_bound(part)) for point, part in charted(case)]
        if not all(bound <= claimed < math.inf for claimed, bound in pairs):
            below += 1
            print(f"BELOW {pairs}: {case}", flush=True)
        if 0.01 <= least <= 1000:
            gaps.append(found / least - 1)
    median, most, worst = np.quantile(gaps, [0.5, 0.9, 1])
    print(f"{below} of {options.cases} cases are below a lower bound.")
    print(f"In the {len(gaps)} with ε from 0.01 to 1,000, the accountant is above it by {median:.2%} at the median,")
    print(f"by at most {most:.2%} in nine of ten, and by {worst:.0%} at worst.")
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"The slowest took {slowest:.1f} s, and the process took at most {memory:.0f} MB.")
    sys.exit(below > 0)


if __name__ == "__main__":
    main()
