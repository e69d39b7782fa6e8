"""What the researcher and the server make of hospitals that lack each other's cards."""

import math

import numpy as np
import pytest

from dopafed import plan_study
from dopafed_client.consent.cards import trust
from dopafed_client.consent.review import review
from dopafed_common.reports.summary import summary
from dopafed_server.stages.training import Training
from dopafed_server.status import status_of, status_words
from hand_made import make_study, server_statistics
from local_site import card_of, exchange_cards
from programs import eventually, in_process


def test_the_review_the_status_and_the_plan_say_which_cards_are_missing(site, few_cells, tmp_path):
    site.enrol("abcd", few_cells, cards=False)
    (study := tmp_path / "study.toml").write_text(
        'classes = ["x", "y"]\nhospitals = ["a", "b", "c", "d"]\nmodel.name = "cnn"'
    )
    unknown = plan_study(study, patients=5000, home=site.folder)
    assert unknown["cards"] == {"missing": {}, "unknown": list("abcd"), "noise_factor": 1, "without_any": math.sqrt(3)}

    exchange_cards([site.nodes[name] for name in "bcd"])
    trust(site.nodes["a"], [card_of(site.nodes["b"])])
    site.nodes["a"].keep_proposal(site.study())
    assert "no card for c, d. It therefore adds 1.73 times its usual noise" in " ".join(review(site.nodes["a"]).split())
    for name in "abcd":
        site.connect(name)
    eventually(lambda: "unknown" not in status_of(site.server)["cards"])
    factor = math.sqrt((1 + 3 / 2) / (4 / 3))
    known = plan_study(study, patients=5000, home=site.folder)
    for words in (status_words(site.server), in_process("study", "plan", study, "--home", site.folder).out):
        assert "a has no card for c, d.\nb has no card for a." in words
        assert f"make the noise {factor:.2f} times as large" in words
    assert known["privacy"] == unknown["privacy"]
    assert known["training"]["signal_to_noise"] == pytest.approx(unknown["training"]["signal_to_noise"] / factor)

    exchange_cards(site.nodes.values())
    eventually(lambda: not status_of(site.server)["cards"]["missing"])


def test_a_study_without_cards_finishes_and_its_margins_have_the_noise_that_was_added(site, few_cells):
    site.enrol("abcde", few_cells, cards=False)
    for name in site.nodes:
        site.connect(name)
    results = []
    for name in ("without", "with"):
        job = site.job(name=name, training__rounds=2, survey__share=0.2)
        site.approve(job.study)
        results.append(site.run(job))
        job.folder.rename(job.folder.with_name(name))
        exchange_cards(site.nodes.values())
    without, with_cards = results
    assert {span.noise_factor for span in without.history} == {2}
    assert {span.noise_factor for span in with_cards.history} == {1}
    assert without.survey.patients.margin == pytest.approx(2 * with_cards.survey.patients.margin, rel=0.01)
    assert without.privacy == with_cards.privacy
    assert "up to 2.00 times as large" in summary(without)
    assert "cards" not in summary(with_cards)


def test_a_noisier_round_takes_a_shorter_step():
    terms = make_study(noise_multiplier=1000.0)[0].terms
    terms = terms.model_copy(update={"optimiser": terms.optimiser.model_copy(update={"learning_rate": None})})
    steps = []
    for factor in (1.0, 2.0):
        training = Training(
            terms, terms.stage("training"), state := {}, server_statistics(terms, state), np.zeros((0, 1))
        )
        training.query()
        before = state["training.weights"].copy()
        training.absorb(1, np.ones_like(before), factor)
        steps.append(np.linalg.norm(state["training.weights"] - before))
    assert steps[0] == pytest.approx(2 * steps[1])
