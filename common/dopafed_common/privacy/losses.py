"""One round's privacy loss distribution (PLD), on a grid."""

import math
from typing import NamedTuple

import numpy as np
from dp_accounting.pld import pld_pmf
from numpy.typing import NDArray
from scipy import special, stats

Floats = NDArray[np.float64]

# A table ends where the chance of a greater loss is about e⁻⁵⁰. What lies beyond counts as an infinite loss.
_LOG_TAIL = -50


class Losses(NamedTuple):
    """The chance of the loss `(first + i) * step` is `probabilities[i]`."""

    step: float
    first: int
    probabilities: Floats
    infinite: float
    """The chance of an infinite loss."""

    @property
    def values(self) -> Floats:
        return (self.first + np.arange(len(self.probabilities), dtype=np.float64)) * self.step


class Mixture(NamedTuple):
    """A round's sum along the patient's vector, in deviations of the noise: unit Gaussians at these shifts."""

    shifts: Floats
    log_weights: Floats

    @classmethod
    def sampled(cls, rate: float, shift: float, copies: int) -> "Mixture":
        """Each hospital samples the patient on its own, and at worst their vectors all point one way in the one sum."""
        counts = np.arange(copies + 1) if rate < 1 else np.array([copies])
        return cls(counts.astype(np.float64) * shift, stats.binom.logpmf(counts, copies, rate))

    def log_density(self, points: Floats) -> Floats:
        """Relative to the unit Gaussian at zero."""
        shifts = self.shifts[:, None]
        return np.logaddexp.reduce(self.log_weights[:, None] + shifts * (points - shifts / 2))

    def log_chance_above(self, points: Floats) -> Floats:
        return np.logaddexp.reduce(self.log_weights[:, None] + special.log_ndtr(self.shifts[:, None] - points))


NO_PATIENT = Mixture(np.zeros(1), np.zeros(1))


def losses(upper: Mixture, lower: Mixture, step: float) -> Losses:
    """A pessimistic table of log(upper / lower), where no shift of `lower` is above any of `upper`.

    The loss then rises with the sum, so δ(ε) is a difference of two tails beyond the sum whose loss is ε. dp-accounting
    connects those points into a distribution whose δ is nowhere lower (Doroshenko et al., arXiv:2207.04380). Its own
    formulas for the points are not used, since they fail where the chance of leaving a patient out rounds to zero.
    """

    def loss(points: Floats) -> Floats:
        return upper.log_density(points) - lower.log_density(points)

    likely = upper.log_weights > _LOG_TAIL
    shifts, reach = upper.shifts[likely], np.sqrt(2 * (upper.log_weights[likely] - _LOG_TAIL))
    ends = np.array([min(shifts - reach), max(shifts + reach)])
    least, most = loss(ends) / step
    first, last = math.floor(least), math.ceil(most)
    epsilons = np.arange(first, last + 1) * step

    # Forty deviations out, a tail is too small for a float. An error in a threshold changes δ only by its square.
    thresholds, width = np.full(len(epsilons), ends.mean()), (ends[1] - ends[0]) / 2 + 40
    for _ in range(36):
        width /= 2
        thresholds += np.where(loss(thresholds) < epsilons, width, -width)
    deltas = np.exp(upper.log_chance_above(thresholds)) - np.exp(epsilons + lower.log_chance_above(thresholds))
    deltas = np.maximum.accumulate(deltas.clip(0, 1)[::-1])[::-1]
    table = pld_pmf.create_pmf_pessimistic_connect_dots_fixed_gap(step, first, last, deltas).to_dense_pmf()
    return Losses(step, first, table._probs, float(deltas[-1]))  # dp-accounting is pinned, and has no getter for them.
