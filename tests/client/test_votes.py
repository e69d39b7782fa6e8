"""What one patient can do to the teachers' votes, and the noise that hides it."""

import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from dp_accounting import get_epsilon_gaussian
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from dopafed_client.boundary.vector_sources import TeacherSource
from dopafed_client.contributions.table import OF_TEACHERS
from dopafed_client.contributions.votes import Heads
from dopafed_common.errors import UserError
from dopafed_common.privacy.assignment import teacher_of
from dopafed_common.privacy.integers import GRID, decode, sensitivity
from dopafed_common.reports.result import Span
from dopafed_common.study.guarantee import guarantee
from dopafed_common.study.plan import Plan
from dopafed_server.planning.proposal import propose
from dopafed_server.stages.statistics import Repeated
from hand_made import (
    CNN,
    Constant,
    clipped,
    distillation_of,
    head,
    make_hospitals,
    make_voting_study,
    random_cohort,
    run_round,
    stage,
    with_intruder,
)

KEY = bytes(32)
IMAGES = 40
TEACHERS = {
    "heads on a backbone": (head(), {}),
    "heads on pixels": (CNN, {}),
    "cnn": (CNN, {"teacher": "cnn", "teacher_epochs": 3, "image_size": 8}),
    "gat": (CNN, {"teacher": "gat", "teacher_epochs": 3, "image_size": 8}),
}


def pool_of(model, images=IMAGES):
    return random_cohort(model, [images], seed=9).inputs.numpy()


def votes_of(cohort, pool, terms, key):
    teach, count = OF_TEACHERS["voting"](terms, pool), terms.distillation.teachers.count
    return TeacherSource(cohort, teach, count, key, terms.stage("voting").dimension)


def rows_of(cohort, study):
    votes = votes_of(cohort, pool_of(study.terms.model), study.terms, KEY)
    return np.concatenate(list(votes.vectors(np.arange(votes.size))))


@pytest.mark.parametrize("kind", TEACHERS)
@pytest.mark.parametrize(("value", "images"), [(0.7, 90), (1e30, 1), (math.nan, 2)])
def test_one_patient_changes_one_teacher_and_moves_the_sum_by_at_most_the_bound(kind, value, images):
    model, options = TEACHERS[kind]
    study, _ = make_voting_study(IMAGES, model, teachers=5, **options)
    cohort = random_cohort(model, [1, 5, 40, 1, 2] * 4)
    with np.errstate(all="ignore"):
        before, after = rows_of(cohort, study), rows_of(with_intruder(cohort, value, images, place=1), study)

    changed = [teacher for teacher in range(5) if not np.array_equal(before[teacher], after[teacher])]
    assert set(changed) <= {teacher_of("intruder", KEY, 5)}
    assert changed or images < 90
    assert teacher_of("intruder", KEY, 5) < 4, "another teacher should be trained after the one that changed"
    voting = study.terms.stage("voting")
    assert voting.bound == math.sqrt(2 * IMAGES)
    assert np.linalg.norm(clipped([after], voting) - clipped([before], voting)) <= sensitivity(voting)


VOTING = stage(name="voting", dimension=6, bound=math.sqrt(6))


@settings(derandomize=True, max_examples=200, deadline=None)
@given(arrays(np.float64, (2, 6), elements=st.floats() | st.floats(-3, 3)))
def test_the_bound_holds_whatever_a_teacher_votes(rows):
    first, second = (clipped([row[None]], VOTING) for row in rows)
    assert np.linalg.norm(first - second) <= sensitivity(VOTING)


def test_a_teacher_that_changes_every_vote_reaches_the_bound_and_negative_votes_cannot_pass_it():
    yes, no = np.array([[1.0, 0] * 3]), np.array([[0, 1.0] * 3])
    assert clipped([yes], VOTING) * VOTING.bound / GRID == pytest.approx(yes[0])
    for first, second in ((yes, no), (9 * yes, 9 * no), (yes - no, no - yes)):
        moved = clipped([first], VOTING) - clipped([second], VOTING)
        assert np.linalg.norm(moved) == pytest.approx(GRID)


@pytest.mark.parametrize("changes", [{"sampling_rate": 0.5}, {"bound": 1.0}, {"dimension": 7}, {"name": "training"}])
def test_a_hospital_refuses_a_voting_stage_that_it_would_account_wrongly(changes):
    with pytest.raises(UserError, match="stages"):
        make_voting_study(IMAGES, changes=changes)


def test_teachers_are_chosen_evenly_and_by_the_key():
    first, second = ([teacher_of(str(n), key, 10) for n in range(5000)] for key in (KEY, b"\1" * 32))
    assert all(400 < count < 600 for count in Counter(first).values())
    assert np.mean(np.equal(first, second)) < 0.13


@pytest.mark.parametrize("kind", TEACHERS)
def test_a_teacher_without_patients_abstains_and_the_others_use_their_whole_vote(kind):
    model, options = TEACHERS[kind]
    study, _ = make_voting_study(IMAGES, model, teachers=7, **options)
    lengths = np.linalg.norm(rows_of(random_cohort(model, [3]), study), axis=1)
    assert sorted(lengths) == pytest.approx([0] * 6 + [math.sqrt(IMAGES)])


def test_a_teacher_that_cannot_be_trained_abstains_and_only_the_log_says_so(monkeypatch, caplog):
    study, _ = make_voting_study(IMAGES, teachers=2)
    monkeypatch.setattr(Heads, "teach", lambda *_, **__: np.linalg.inv(np.zeros((2, 2))))
    assert not rows_of(random_cohort(CNN, [3]), study).any()
    assert "abstains" in caplog.text


@pytest.mark.parametrize("kind", ["heads on a backbone", "heads on pixels", "cnn"])
def test_a_hospital_that_lacks_a_class_votes_for_the_others_in_their_own_places(kind):
    model, options = TEACHERS[kind]
    study, _ = make_voting_study(60, model, teachers=2, **options | ({"teacher_epochs": 20} if options else {}))

    def clustered(labels, seed):
        cohort = random_cohort(model, [1] * len(labels), seed)
        for place, label in enumerate(labels):
            cohort.inputs[place] *= 0.2
            cohort.inputs[place, label] += 0.8
        return replace(cohort, labels=torch.tensor(labels))

    truth = np.arange(60) % 3
    votes = votes_of(clustered([1, 2] * 30, seed=1), clustered(truth, seed=2).inputs.numpy(), study.terms, KEY)
    totals = sum(votes.vectors(np.arange(2))).reshape(60, 3)
    assert np.array_equal(totals.argmax(axis=1)[truth > 0], truth[truth > 0])


@pytest.mark.parametrize("colluders", [0, 1])
def test_the_totals_have_the_planned_noise_and_the_server_knows_how_much(colluders, tmp_path):
    images, sizes = 50_000, [5, 5, 3]
    study, identities = make_voting_study(images, hospitals=5, colluders=colluders)
    hospitals, voting = make_hospitals(tmp_path, study, identities), study.terms.stage("voting")
    for hospital in hospitals:
        hospital.sources["voting"] = Constant(np.tile([0.0, 1, 0], (20, images)))
    server = Repeated(study.terms, voting, {}, history := [])
    for number, size in enumerate(sizes, 1):
        total = decode(run_round(hospitals[:size], number, stage="voting").view(np.uint64), voting)
        noise = total.reshape(images, 3) - [0, 20 * size, 0]
        assert np.mean(noise**2) == pytest.approx(2.0**2 * 2 * images * size / (size - colluders), rel=0.02)
        server.absorb(number, total)
        history.append(Span(stage="voting", first=number, last=number, hospitals=list(identities)[:size], lost=False))

    history.append(history[0].model_copy(update={"first": 4, "last": 4, "lost": True}))
    totals, deviation = server.mean()
    assert totals.reshape(images, 3).mean(axis=0) == pytest.approx([0, 20 * np.mean(sizes), 0], abs=10)
    assert totals.reshape(images, 3).var(axis=0).mean() == pytest.approx(deviation**2, rel=0.02)


@pytest.mark.parametrize("share", [0.01, 0.3, 0.95, 1.0])
@pytest.mark.parametrize("epsilon", [0.1, 3.0])
def test_training_and_votes_share_one_budget(share, epsilon):
    values = {"classes": ["a", "b"], "hospitals": ["x", "y", "z"], "privacy.epsilon": epsilon}
    plan = Plan().changed(values | {"distillation.share": share, "evaluation.share": 0.0})
    identities = {name: str(place) * 64 for place, name in enumerate(plan.hospitals)}
    terms = propose(plan, identities, head(), "0" * 64, distillation_of(IMAGES, head())).terms
    squares = {stage.name: stage.rounds / stage.noise_multiplier**2 for stage in terms.stages}
    assert list(squares) == (["voting"] if share == 1 else ["statistics", "training", "voting"])
    assert squares["voting"] / sum(squares.values()) == pytest.approx(share, rel=0.01)
    exact = get_epsilon_gaussian(sum(squares.values()) ** -0.5, 1e-5)
    assert 0.99 * epsilon < exact <= guarantee(terms).epsilon <= epsilon


def test_a_hospital_without_patients_casts_no_vote():
    for model in (head(), CNN):
        study, _ = make_voting_study(IMAGES, model, teachers=3)
        assert not rows_of(random_cohort(model, []), study).any()
