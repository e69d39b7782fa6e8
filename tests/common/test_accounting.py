import math

import dp_accounting
import numpy as np
import pytest
from opacus.accountants import PRVAccountant, RDPAccountant
from scipy import optimize, special, stats

from dopafed_client.boundary.caps import Measure
from dopafed_client.consent.charges import charge
from dopafed_common.errors import UserError
from dopafed_common.privacy.accounting import cases, epsilon, epsilon_over_rounds
from dopafed_common.study.guarantee import guarantee
from dopafed_common.study.plan import Plan
from dopafed_server.planning.proposal import propose
from hand_made import CNN, head, make_study, stage


def exact_epsilon(mu, delta=1e-5):
    """Of one Gaussian release whose sensitivity is `mu` deviations."""

    def excess(e):
        return special.ndtr(mu / 2 - e / mu) - math.exp(e + special.log_ndtr(-mu / 2 - e / mu)) - delta

    return optimize.brentq(excess, 0, 1e5)


def assert_just_above(found, exact):
    assert exact <= found <= exact * 1.002 + 0.001


@pytest.mark.parametrize("noise", [1.0, 5.0, 14.0, 150.0])
def test_full_batches_match_the_closed_form(noise):
    stages = [stage(rounds=3, noise_multiplier=2 * noise), stage(rounds=100, noise_multiplier=noise)]
    assert_just_above(epsilon(stages, 1e-5), exact_epsilon(math.sqrt(3 / 4 + 100) / noise))


@pytest.mark.filterwarnings("ignore:Optimal order")
@pytest.mark.parametrize(("noise", "rate", "rounds"), [(1.15, 0.03425, 3000), (2.0, 0.1, 150), (0.8, 0.005, 1000)])
def test_sampled_batches_match_opacus(noise, rate, rounds):
    prv, rdp = PRVAccountant(), RDPAccountant()
    prv.history = rdp.history = [(noise, rate, rounds)]
    ours = epsilon([stage(rounds=rounds, sampling_rate=rate, noise_multiplier=noise)], 1e-5)
    assert ours == pytest.approx(prv.get_epsilon(1e-5, eps_error=0.01), abs=0.02)
    assert ours < rdp.get_epsilon(1e-5)


@pytest.mark.parametrize("colluders", [0, 1, 4])
def test_each_observer_is_accounted_on_the_noise_that_they_do_not_know(colluders):
    study, _ = make_study(10, colluders=colluders, quorum=5, rounds=8, noise_multiplier=4.0)
    stated = guarantee(study.terms)
    assert_just_above(stated.epsilon, exact_epsilon(1))
    assert stated.observers.colluders_and_server == stated.epsilon
    assert_just_above(stated.observers.server, exact_epsilon(math.sqrt((10 - colluders) / 10)))
    assert_just_above(stated.observers.broken_masks, exact_epsilon(math.sqrt(10 - colluders)))


def test_a_study_that_claims_too_little_is_refused():
    study, _ = make_study(epsilon=exact_epsilon(1) * 0.99, rounds=8, noise_multiplier=4.0)
    with pytest.raises(UserError, match="claims"):
        guarantee(study.terms)


@pytest.mark.parametrize("model", [CNN, head()], ids=["cnn", "head"])
@pytest.mark.parametrize("budget", [0.01, 0.25, 3.0, 1000.0])
def test_calibration_spends_nearly_all_of_the_budget_and_no_more(model, budget):
    plan = Plan().changed({"classes": ["a", "b"], "hospitals": ["x", "y", "z"], "privacy.epsilon": budget})
    terms = propose(plan, {name: str(place) * 64 for place, name in enumerate("xyz")}, model, None).terms
    for side in terms.sides:
        assert 0.99 * budget < epsilon(side, 1e-5) <= guarantee(terms).epsilon <= budget


def cap(unit="patient", colluders=1):
    return Measure(unit, colluders, covered=False)


@pytest.mark.parametrize(
    ("study_colluders", "dataset", "mu"),
    [
        (1, cap(), 1),
        (0, cap(), math.sqrt(2)),  # A round may have two real hospitals, of which one colludes.
        (2, cap(), 1),
        (1, cap(colluders=9), 3),
        (1, cap(unit="image"), 2),
    ],
)
def test_a_study_is_charged_in_the_terms_of_the_cap(study_colluders, dataset, mu):
    study, _ = make_study(10, colluders=study_colluders, rounds=8, noise_multiplier=4.0)
    for covered in (False, True):
        assert_just_above(charge(study.terms, dataset._replace(covered=covered)).epsilon, exact_epsilon(mu))


def test_a_study_by_image_has_no_charge_by_patient():
    assert charge(make_study(unit="image")[0].terms, cap()) is None


@pytest.mark.parametrize("rate", [1.0, 0.1])
def test_the_chart_of_epsilon_is_never_below_the_accountant_and_close_to_it(rate):
    stages = [stage(name="statistics", rounds=3, noise_multiplier=20.0), stage(rounds=45, sampling_rate=rate)]
    points = dict(epsilon_over_rounds(stages, 1e-5, 0.8))
    assert (min(points), max(points)) == (0, 48)
    for rounds in (8, 28, 48):
        exact = epsilon([stages[0], stage(rounds=rounds - 3, sampling_rate=rate)], 1e-5, unknown_noise=0.8)
        assert exact <= points[rounds] < 1.02 * exact


def test_a_patient_at_three_hospitals_has_three_times_the_sensitivity():
    """Three compositions would give only √3 times."""
    study, _ = make_study(5, copies=3, rounds=8, noise_multiplier=4.0)
    assert_just_above(guarantee(study.terms).epsilon, exact_epsilon(3))
    assert guarantee(study.terms).hospitals_per_patient == 3


def test_under_sampling_such_a_patient_is_a_binomial_mixture():
    """The reference integrates one round's two densities."""
    noise, rate, points = 1.5, 0.2, np.linspace(-20, 25, 200_001)
    without = stats.norm.pdf(points, 0, noise)
    having = sum(stats.binom.pmf(count, 3, rate) * stats.norm.pdf(points, count, noise) for count in range(4))
    exact = optimize.brentq(lambda e: np.trapezoid((having - math.exp(e) * without).clip(0), points) - 1e-5, 0, 50)
    found = epsilon([stage(rounds=1, sampling_rate=rate, noise_multiplier=noise)], 1e-5, copies=3)
    assert exact <= found <= 1.005 * exact
    assert found > 1.5 * epsilon([stage(rounds=3, sampling_rate=rate, noise_multiplier=noise)], 1e-5)

    stages = [
        stage(name="statistics", rounds=3, noise_multiplier=30.0),
        stage(sampling_rate=rate, noise_multiplier=6.0),
    ]
    whole = epsilon(stages, 1e-5, copies=3)
    assert whole <= epsilon_over_rounds(stages, 1e-5, 1.0, 3)[-1][1] <= 1.1 * whole


def test_calibration_and_the_charge_cover_every_hospital_of_a_patient():
    def study(copies):
        plan = Plan().changed(
            {"classes": ["a", "b"], "hospitals": list("abc"), "privacy.hospitals_per_patient": copies}
        )
        return propose(plan, {name: name * 64 for name in "abc"}, head(), None).terms

    one, three = study(1), study(3)
    assert [s.noise_multiplier for s in three.stages] == pytest.approx(
        [3 * s.noise_multiplier for s in one.stages], 1e-3
    )
    assert 2.99 < charge(three, cap("image")).epsilon <= 3 < charge(one, cap("image")).epsilon
    with pytest.raises(UserError, match="at most the number of hospitals"):
        study(4)


@pytest.mark.parametrize(("training", "scoring"), [(4.0, 8.0), (8.0, 4.0)])
@pytest.mark.parametrize(("copies", "replace", "mu"), [(1, False, 1), (3, False, 3), (1, True, 2)])
def test_a_patient_pays_for_the_dearer_side_alone(training, scoring, copies, replace, mu):
    sides = [[stage(rounds=16, noise_multiplier=noise)] for noise in (training, scoring)]
    assert_just_above(epsilon(sides[0], 1e-5, held_out=sides[1], copies=copies, replace=replace), exact_epsilon(mu))


def test_a_patient_who_trains_at_one_hospital_and_is_held_out_at_another_can_be_the_dearest_case():
    """A rare draw tells nearly as much at one hospital as at two. The reference is dp-accounting's own accountant."""
    training, scoring = (
        stage(rounds=200, sampling_rate=1e-4, noise_multiplier=0.45),
        stage(rounds=1, noise_multiplier=3.0),
    )
    both_train, both_held_out = (epsilon([one], 1e-5, copies=2) for one in (training, scoring))
    reference = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3)
    reference.compose(dp_accounting.PoissonSampledDpEvent(1e-4, dp_accounting.GaussianDpEvent(0.45)), 200)
    split = reference.compose(dp_accounting.GaussianDpEvent(3.0)).get_epsilon(1e-5)
    found = epsilon([training], 1e-5, held_out=[scoring], copies=2)
    assert found == pytest.approx(max(both_train, both_held_out, split), rel=0.005)
    assert [[part.copies for part in case] for case in cases([training], [scoring], 1, False, 2)] == [[2], [1, 1], [2]]


def test_an_evaluation_that_is_not_parallel_is_added_to_the_training():
    plan = Plan().changed({"classes": ["a", "b"], "hospitals": list("abc")})
    terms = propose(plan, {name: name * 64 for name in "abc"}, head(), None).terms
    older = terms.model_copy(update={"evaluation": terms.evaluation.model_copy(update={"parallel": False})})
    assert guarantee(terms).epsilon == 2.997
    with pytest.raises(UserError, match=r"its noise gives ε = 4\.4"):
        guarantee(older)
