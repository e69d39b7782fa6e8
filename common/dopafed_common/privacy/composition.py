"""An upper bound on the ε of many sampled rounds, which holds in spite of the rounding in their convolution.

`losses` tabulates one round's privacy loss distribution (PLD) on a grid, pessimistically. `totals` convolves such
tables.

An FFT errs by a fixed amount, which can exceed a δ of 1e-12. So each round's probabilities p(l) are first tilted to
p(l)·exp(λl)/M, where M makes them sum to 1. Tilting commutes with convolution, so with t for the tilted total,

    δ(ε) = ΠM · exp(−λε) · Σ t(l)·w(l − ε),   where w(x) = exp(−λx)·(1 − exp(−x)) for x > 0, and 0 otherwise.

The sum is at most the peak of w, and putting that in its place gives the Rényi bound of order λ + 1. We take the λ with
the best such bound, and then use the computed sum, plus the peak of w times the most that t can be wrong by. The error
is then a small share of the Rényi bound's δ, however tiny. Where even that is too much, the Rényi bound remains.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from dp_accounting.pld import common, pld_pmf
from numpy.typing import NDArray
from scipy import optimize, signal, special, stats

Floats = NDArray[np.float64]

# A table ends where the probability of a greater loss is about e⁻⁵⁰. What lies beyond counts as an infinite loss.
_LOG_TAIL = -50
_MAX_POINTS = 2**22
_ROUNDING = 2.0**-53
# Of the tilted probabilities, a convolution's window may leave out this much.
_TRUNCATION = 1e-15
# A table's δ and its losses come from logarithms and Gaussian tails, and are right to some hundred roundings. Each
# round is allowed this relative error in both.
_TABLE_ERROR = 2.0**-38
# A running sum of up to 2²² terms is rounded once for each, and is kept as a logarithm of up to some thousands.
_TAIL_ERROR = 2.0**-17


class Losses(NamedTuple):
    """A privacy loss distribution on a grid. The loss `(first + i) * step` has the probability `probabilities[i]`."""

    step: float
    first: int
    probabilities: Floats
    infinite: float
    """The probability of an infinite loss."""

    @property
    def values(self) -> Floats:
        return (self.first + np.arange(len(self.probabilities), dtype=np.float64)) * self.step


class Mixture(NamedTuple):
    """A round's sum along the patient's vector, in units of the noise: unit Gaussians at these shifts."""

    shifts: Floats
    log_weights: Floats

    @classmethod
    def sampled(cls, rate: float, shift: float, copies: int) -> "Mixture":
        """Return the mixture for a patient at `copies` hospitals.

        Each hospital samples the patient independently, and at worst their vectors all point one way in the one sum.
        """
        counts = np.arange(copies + 1) if rate < 1 else np.array([copies])
        return cls(counts.astype(np.float64) * shift, stats.binom.logpmf(counts, copies, rate))

    def log_density(self, points: Floats) -> Floats:
        """Return the log of the density at each point, relative to the unit Gaussian at zero."""
        shifts = self.shifts[:, None]
        return np.logaddexp.reduce(self.log_weights[:, None] + shifts * (points - shifts / 2))

    def log_survival(self, points: Floats) -> Floats:
        """Return the log of the probability above each point."""
        return np.logaddexp.reduce(self.log_weights[:, None] + special.log_ndtr(self.shifts[:, None] - points))


NO_PATIENT = Mixture(np.zeros(1), np.zeros(1))


def losses(upper: Mixture, lower: Mixture, step: float) -> Losses:
    """Return a pessimistic table of log(upper / lower), where no shift of `lower` is above any of `upper`.

    The loss then rises with the sum, so δ(ε) is a difference of two tails beyond the sum whose loss is ε. dp-accounting
    connects those points into a distribution whose δ is nowhere lower (Doroshenko et al., arXiv:2207.04380). Its own
    formulas for the points are not used, since they fail where the probability of leaving a patient out rounds to zero.
    """

    def loss(points: Floats) -> Floats:
        return upper.log_density(points) - lower.log_density(points)

    likely = upper.log_weights > _LOG_TAIL
    shifts, reach = upper.shifts[likely], np.sqrt(2 * (upper.log_weights[likely] - _LOG_TAIL))
    ends = np.array([min(shifts - reach), max(shifts + reach)])
    lowest, highest = loss(ends) / step
    first, last = math.floor(lowest), math.ceil(highest)
    epsilons = np.arange(first, last + 1) * step

    # Forty standard deviations out, a tail is too small for a float.
    # An error in a threshold changes δ only by its square.
    thresholds, width = np.full(len(epsilons), ends.mean()), (ends[1] - ends[0]) / 2 + 40
    for _ in range(36):
        width /= 2
        thresholds += np.where(loss(thresholds) < epsilons, width, -width)
    deltas = np.exp(upper.log_survival(thresholds)) - np.exp(epsilons + lower.log_survival(thresholds))
    deltas = np.maximum.accumulate(deltas.clip(0, 1)[::-1])[::-1]
    table = pld_pmf.create_pmf_pessimistic_connect_dots_fixed_gap(step, first, last, deltas).to_dense_pmf()
    return Losses(step, first, table._probs, float(deltas[-1]))  # dp-accounting is pinned, and has no getter for them.


class GridTooFine(Exception):
    """The convolution would take too much memory."""


@dataclass(frozen=True)
class Total:
    """The privacy loss distribution of some rounds together, tilted by λ = `tilt`."""

    tilt: float
    tilted: Losses
    """The tilted distribution. Its probability of an infinite loss is not tilted."""
    log_scale: float
    """log ΠM."""
    parts: int
    rounds: int
    reach: float
    """The sum over the rounds of 1 plus the round's largest loss."""

    def epsilon(self, delta: float) -> float:
        """Return an upper bound on ε at this δ."""
        tilt, values, probabilities = self.tilt, self.tilted.values, self.tilted.probabilities.clip(0)
        allowed = delta * self._shrinkage - self.tilted.infinite
        log_excess, peak = self.log_scale - math.log(allowed), math.exp(_log_peak(tilt))

        def excess(epsilon: float) -> float:
            start = np.searchsorted(values, epsilon)
            above = values[start:] - epsilon
            weighted = (probabilities[start:] * np.exp(-tilt * above) * -np.expm1(-above)).sum()
            return log_excess - tilt * epsilon + math.log(weighted + self._error * peak)

        best = max(0.0, (log_excess + _log_peak(tilt)) / tilt)
        if excess(0) <= 0:
            best = 0.0
        elif excess(best) < 0:
            found = optimize.brentq(excess, 0, best, xtol=1e-10, rtol=1e-10, disp=False) * (1 + 1e-9) + 1e-9
            best = found if excess(found) <= 0 else best
        return best + _TABLE_ERROR * self.reach

    def deltas(self, epsilons: Floats) -> Floats:
        """Return an upper bound on δ at each ε. It is close only near the δ that chose the tilt."""
        values, epsilons = self.tilted.values, epsilons - _TABLE_ERROR * self.reach
        starts = np.searchsorted(values, epsilons)
        with np.errstate(divide="ignore", over="ignore", invalid="ignore"):
            logs = self.log_scale + np.log(self.tilted.probabilities.clip(0)) - self.tilt * values
            upper, lower = (
                np.append(np.logaddexp.accumulate(terms[::-1])[::-1], -np.inf)[starts]
                for terms in (logs, logs - values)
            )
            wrong = self._error * np.exp(self.log_scale + _log_peak(self.tilt) - self.tilt * epsilons)
            bounds = np.exp(upper) * (1 + _TAIL_ERROR) - np.exp(lower + epsilons) + wrong
        return np.fmin((bounds + self.tilted.infinite) / self._shrinkage, 1)

    @property
    def _shrinkage(self) -> float:
        """How far the tables may understate δ. Connecting the dots divides by the step, which magnifies rounding."""
        return 1 - self.rounds * (_TABLE_ERROR + 8 * _ROUNDING / self.tilted.step)

    @property
    def _error(self) -> float:
        """The most that the tilted probabilities can be wrong by, all together."""
        # An FFT of n points errs by under 7·log₂n roundings in length (Higham, Accuracy and Stability of Numerical
        # Algorithms, theorem 24.2), and 8 covers the products and the truncation too. A power multiplies its FFT's
        # error by the rounds, and each part has four more FFTs. The sum of n errors is at most √n times their length.
        transform = 8 * math.log2(2 * _MAX_POINTS) * _ROUNDING * math.sqrt(2 * len(self.tilted.probabilities))
        return (self.rounds + 4 * self.parts) * transform


def totals(parts: Sequence[tuple[Losses, int]], delta: float) -> Iterator[Total]:
    """Yield the total after each of `parts`, which are a round's losses and a number of rounds, all on one grid."""
    tilt = _best_tilt(parts, delta)
    total = Total(tilt, Losses(parts[0][0].step, 0, np.ones(1), 0.0), 0.0, 0, 0, 0.0)
    last, power = None, total.tilted
    for part in parts:
        table, rounds = part
        tilted, log_scale = _tilted(table, tilt)
        if part is not last:  # A chart repeats one part many times.
            last, power = part, _power(table._replace(probabilities=tilted), rounds)
        before = total.tilted
        if len(before.probabilities) + len(power.probabilities) > _MAX_POINTS:
            raise GridTooFine
        together = signal.fftconvolve(before.probabilities, power.probabilities)
        total = Total(
            tilt,
            Losses(table.step, before.first + power.first, together, before.infinite + power.infinite),
            total.log_scale + rounds * log_scale,
            total.parts + 1,
            total.rounds + rounds,
            total.reach + rounds * (1 + float(np.abs(table.values).max())),
        )
        yield total


def _power(table: Losses, rounds: int) -> Losses:
    """Convolve a table with itself. The result is never shorter than the table, so its length is that of the FFT."""
    if rounds == 1:
        return table
    if rounds * len(table.probabilities) > _MAX_POINTS:
        low, high = common.compute_self_convolve_bounds(table.probabilities, rounds, _TRUNCATION)
        if high - low > _MAX_POINTS:
            raise GridTooFine
    offset, power = common.self_convolve(table.probabilities, rounds, _TRUNCATION)
    power = np.pad(power, (0, max(0, len(table.probabilities) - len(power))))
    return Losses(table.step, rounds * table.first + offset, power, rounds * table.infinite)


def _tilted(table: Losses, tilt: float) -> tuple[Floats, float]:
    """Return the tilted probabilities, and log M."""
    with np.errstate(divide="ignore"):
        logs = np.log(table.probabilities) + tilt * table.values
    scaled = np.exp(logs - logs.max())
    scaled[scaled < 1e-100] = 0  # These are far within the allowance, and would overflow the search for a window.
    return scaled / scaled.sum(), float(logs.max() + math.log(scaled.sum()))


def _log_peak(tilt: float) -> float:
    """Return the log of the peak of w."""
    return -tilt * math.log1p(1 / tilt) - math.log1p(tilt)


def _best_tilt(parts: Sequence[tuple[Losses, int]], delta: float) -> float:
    """Return the λ with the best Rényi bound. Every tilt gives an upper bound, so this search need not be exact."""

    def renyi_bound(log_tilt: float) -> float:
        tilt = math.exp(log_tilt)
        log_scale = sum(rounds * _tilted(table, tilt)[1] for table, rounds in parts)
        return (log_scale + _log_peak(tilt) - math.log(delta)) / tilt

    return math.exp(optimize.minimize_scalar(renyi_bound, bounds=(-20, 14), options={"xatol": 0.02}).x)
