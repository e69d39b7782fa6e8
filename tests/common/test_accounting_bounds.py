"""The accountant at the edges of what a study may ask. bench/accountant.py makes the wide sweep."""

import json
import math

import dp_accounting
import numpy as np
import pytest

from accountant import Case, by_attack, by_closed_form, charted, gaussian_epsilon, lower_bound, random_case
from dopafed_common.errors import UserError
from dopafed_common.privacy import accounting, composition
from dopafed_common.reports.report import report
from dopafed_common.reports.result import Outcome, Result, result_of
from dopafed_common.study.describe import describe
from dopafed_common.study.guarantee import accounted, guarantee, in_words
from dopafed_common.study.plan import Plan
from dopafed_server.planning.proposal import propose
from hand_made import CNN, head, make_study, stage

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def case(rounds, rate, noise, delta, **others):
    return Case([stage(rounds=rounds, sampling_rate=rate, noise_multiplier=noise)], delta, **others)


def proposed(model, hospitals, **changes):
    identities = {f"h{number}": f"{number:064x}" for number in range(hospitals)}
    values = {key.replace("__", "."): value for key, value in changes.items()}
    plan = Plan().changed({"classes": ["a", "b"], "hospitals": list(identities)} | values)
    return propose(plan, identities, model, None)


@pytest.mark.parametrize("noise", [447.0, 461.0])
def test_the_rounding_of_many_rounds_does_not_hide_a_tiny_delta(noise):
    nearly_full = case(99_989, 1 - 1e-9, noise, 1e-12)
    assert by_closed_form(nearly_full) <= nearly_full.accounted() <= 1.0001 * by_closed_form(nearly_full)


def test_a_tiny_delta_is_bounded_closely_under_real_sampling_too():
    sampled = case(1000, 0.01, 0.7, 1e-12)
    least = by_attack(sampled)
    assert least <= sampled.accounted() <= 1.005 * least


@pytest.mark.parametrize("delta", [1e-12, 1e-5, 0.01])
@pytest.mark.parametrize("noise", [0.01, 0.3, 10.0, 1e4, 1e8])
@pytest.mark.parametrize("rounds", [1, 100_000])
def test_without_sampling_it_is_the_closed_form(rounds, noise, delta):
    for others in ({}, {"replace": True}, {"copies": 20, "unknown_noise": 499**-0.5}, {"unknown_noise": 500**0.5}):
        full = case(rounds, 1.0, noise, delta, **others)
        assert by_closed_form(full) <= full.accounted() <= by_closed_form(full) * (1 + 1e-8) + 1e-8


@pytest.mark.parametrize("seed", range(12))
def test_no_attack_beats_the_accountant_or_its_chart(seed):
    drawn = random_case(np.random.default_rng(seed))
    assert lower_bound(drawn, 128) <= drawn.accounted() < math.inf
    for point, part in [] if drawn.replace else charted(drawn):
        assert lower_bound(part, 128) <= point < math.inf


@pytest.mark.parametrize(
    "edge",
    [
        case(10, 1 - 1e-16, 0.2, 1e-5),
        case(1, 0.9, 1.5, 1e-5, copies=20),
        case(1, 0.1, 1.0, 1e-12, replace=True),
        case(150, 0.1, 0.1, 1e-5),
        case(1, 0.5, 0.01, 0.01, unknown_noise=499**-0.5, copies=20),
    ],
    ids=str,
)
def test_it_is_close_where_chances_round_to_zero_or_losses_overflow(edge):
    least = lower_bound(edge, 512)
    assert least <= edge.accounted() <= (1.01 if least < 1e6 else 2) * least


@pytest.mark.parametrize("replace", [False, True])
def test_an_ordinary_study_has_the_figure_of_the_library_accountant(replace):
    relation = dp_accounting.NeighboringRelation["REPLACE_ONE" if replace else "ADD_OR_REMOVE_ONE"]
    event = dp_accounting.PoissonSampledDpEvent(0.1, dp_accounting.GaussianDpEvent(2.0))
    expected = dp_accounting.pld.PLDAccountant(relation, 5e-4).compose(event, 150).get_epsilon(1e-5)
    assert case(150, 0.1, 2.0, 1e-5, replace=replace).accounted() == pytest.approx(expected, rel=1e-4)


def test_a_convolution_that_would_be_too_long_gets_a_coarser_grid(monkeypatch):
    sampled = case(2000, 0.02, 1.1, 1e-6)
    fine = sampled.accounted()
    monkeypatch.setattr(composition, "_MAX_POINTS", 2**13)
    monkeypatch.setattr(accounting, "_epsilons", accounting._epsilons.__wrapped__)
    assert fine < sampled.accounted() < 1.1 * fine


@pytest.mark.parametrize(("model", "hospitals", "budget"), [(head(), 27, 50.0), (CNN, 27, 50.0), (head(), 500, 1000.0)])
def test_an_enormous_epsilon_is_printed_stored_and_charted(model, hospitals, budget):
    study = proposed(model, hospitals, privacy__epsilon=budget)
    result = result_of(study, Outcome(history=[], test=None))
    broken = result.privacy.observers.broken_masks
    assert (
        max(lower_bound(Case(side, 1e-5, (hospitals - 1) ** -0.5), 128) for side in study.terms.sides) <= broken < 1e6
    )
    assert f"ε = {broken:.3f} against someone who breaks the masks" in "\n".join(describe(study.terms))
    assert json.loads(result.encoded())["privacy"]["observers"]["broken_masks"] == broken
    assert Result.checked(result.encoded(), "The result") == result
    assert f"{broken:.3f}" in report(study, result)


def test_a_claim_that_is_too_low_is_refused_but_can_still_be_accounted():
    exact = gaussian_epsilon(1, 1e-5)
    study, _ = make_study(epsilon=exact - 0.01, rounds=8, noise_multiplier=4.0)
    with pytest.raises(UserError, match=f"its noise gives ε = {accounting.round_up(exact)}"):
        guarantee(study.terms)
    assert accounted(study.terms).epsilon == accounting.round_up(exact)


def test_a_budget_with_many_places_is_not_printed_too_low():
    stated = guarantee(proposed(head(), 3, privacy__epsilon=0.0124).terms)
    assert stated.epsilon == 0.0124
    assert "ε = 0.013" in in_words(stated)[1]


def test_rounding_up_never_lowers_a_figure_and_leaves_a_rounded_one():
    for thousandths in range(1, 5000):
        figure = thousandths / 1000
        assert accounting.round_up(figure) == figure
        assert accounting.round_up(math.nextafter(figure, math.inf)) == (thousandths + 1) / 1000


def test_a_budget_that_the_least_noise_meets_gets_that_noise():
    study = proposed(CNN, 3, privacy__delta=0.01, training__rounds=1, training__sampling_rate=0.001)
    assert study.terms.stage("training").noise_multiplier == 0.01
