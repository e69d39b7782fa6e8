"""A sampled study's cover, against privacy curves that are worked out without our accountant."""

import math
from fractions import Fraction

import dp_accounting
import numpy as np
import pytest
from dp_accounting.pld import privacy_loss_distribution
from scipy import stats

from dopafed_common.privacy.accounting import cases, gaussian_mu
from dopafed_common.privacy.rules import RULES, TAIL_SHARE, Charge, covering_mu, decimal, room_for
from hand_made import stage

EPSILONS = np.linspace(0, 12, 241)
CAP = decimal(8.0), decimal(1e-4)


def cover_of(stages, delta, copies=1, replace=False):
    (case,) = cases(stages, [], 1.0, replace, copies)
    return covering_mu(case, delta, replace)


def allowed(mu, tail):
    gaussian = stats.norm.cdf(mu / 2 - EPSILONS / mu) - np.exp(EPSILONS) * stats.norm.cdf(-mu / 2 - EPSILONS / mu)
    return tail + (1 - tail) * gaussian


@pytest.mark.parametrize(
    ("noise", "rate", "rounds", "delta"),
    [(2.03, 0.1, 150, 1e-5), (0.7, 0.002, 300, 1e-5), (1.0, 0.5, 2, 1e-8), (30.0, 0.1, 100, 1e-3)],
)
def test_the_cover_is_above_the_whole_curve_and_close_to_it(noise, rate, rounds, delta):
    mu = cover_of([stage(rounds=rounds, sampling_rate=rate, noise_multiplier=noise)], delta)
    reference = privacy_loss_distribution.from_gaussian_mechanism(
        noise, sampling_prob=rate, value_discretization_interval=1e-4
    )
    curve = reference.self_compose(rounds).get_delta_for_epsilon(EPSILONS)
    assert (curve <= allowed(mu * 1.0005, delta * TAIL_SHARE)).all()  # The reference itself rounds up.
    assert (curve > allowed(mu * 0.99, delta * TAIL_SHARE)).any()


@pytest.mark.parametrize(("copies", "replace"), [(3, False), (1, True)])
def test_the_cover_holds_for_a_patient_at_several_hospitals_and_for_a_change_of_records(copies, replace):
    noise, rate, points = 1.5, 0.2, np.linspace(-20, 25, 20_001)
    having, other = (
        sum(stats.binom.pmf(k, copies, rate) * stats.norm.pdf(points, sign * k, noise) for k in range(copies + 1))
        for sign in (1, -replace)
    )
    curve = np.max(
        [
            [np.trapezoid((p - math.exp(e) * q).clip(0), points) for e in EPSILONS]
            for p, q in ((having, other), (other, having))
        ],
        axis=0,
    )
    mu = cover_of([stage(rounds=1, sampling_rate=rate, noise_multiplier=noise)], 1e-5, copies, replace)
    assert (curve <= allowed(mu, 1e-6)).all()
    assert (curve > allowed(mu * 0.98, 1e-6)).any()


def test_the_central_limit_would_be_no_bound():
    noise, rate, rounds = 0.7, 0.002, 300
    central = rate * math.sqrt(rounds * math.expm1(noise**-2))
    assert cover_of([stage(rounds=rounds, sampling_rate=rate, noise_multiplier=noise)], 1e-5) > 2 * central


@pytest.mark.parametrize(("epsilon", "by_sums", "by_filter"), [(3.0, 2, 6), (1.0, 8, 44)])
def test_a_full_filter_is_within_the_cap_and_one_more_study_is_not_let_in(epsilon, by_sums, by_filter):
    study = Charge(decimal(epsilon), decimal(1e-5), False)
    assert [room_for(rule, CAP, [], study) for rule in ("sums", "filter", "both")] == [by_sums, by_filter, by_sums]
    together = [math.sqrt(count) * gaussian_mu(epsilon, 1e-5) for count in (by_filter, by_filter + 1)]
    within, beyond = (dp_accounting.get_epsilon_gaussian(1 / mu, 5e-5) for mu in together)
    assert within <= 8 < beyond
    assert room_for("filter", CAP, [study] * by_filter, study) == 0


def test_sampled_studies_also_pay_for_their_tails():
    small = Charge(decimal(0.1), decimal(1e-5), True)
    assert room_for("filter", CAP, [], small) == 50
    assert room_for("filter", CAP, [small] * 50, small._replace(is_sampled=False)) > 1000


def test_what_is_said_to_be_left_is_the_largest_study_that_fits():
    spent = [Charge(decimal(3.0), decimal(1e-5), False)] * 2
    epsilon, delta = RULES["filter"].left(CAP, spent)
    assert room_for("filter", CAP, spent, Charge(epsilon, delta, False)) == 1
    assert room_for("filter", CAP, spent, Charge(epsilon + Fraction(2, 1000), delta, False)) == 0
