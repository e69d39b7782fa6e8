"""Where a student draws the line between uneven classes."""

import functools

import numpy as np
import pytest
import torch
from scipy.special import softmax

from dopafed_client.contributions.votes import teaching
from dopafed_common.errors import UserError
from dopafed_common.reports.result import NoisyVotes
from dopafed_common.study.describe import describe
from dopafed_common.study.plan import Plan
from dopafed_common.study.terms import Terms
from dopafed_server.planning.proposal import propose
from dopafed_server.student.labels import labels_from
from hand_made import CLASSES, distillation_of, head, make_voting_study

IMAGES, NOISE = 600, 40.0
MODEL = head(12)
BALANCED = MODEL.model_copy(update={"balanced": True})
MEANS = 1.3 * np.eye(12)[:3]
UNEVEN = np.array([0.8, 0.15, 0.05])


def drawn(count, shares, seed):
    random = np.random.default_rng(seed)
    labels = random.choice(3, count, p=shares)
    return (MEANS[labels] + random.normal(size=(count, 12))).astype(np.float32), labels


def votes_on(pool, shares=UNEVEN, each=1):
    """Of 2,400 images, with `each` of them to a teacher."""
    teach = teaching(make_voting_study(IMAGES, MODEL)[0].terms, pool)
    inputs, labels = (torch.from_numpy(part).split(each) for part in drawn(2400, shares, 1))
    totals = sum(teach(own, classes, 0)() for own, classes in zip(inputs, labels, strict=True))
    return NoisyVotes(np.random.default_rng(2).normal(totals, NOISE / each), NOISE / each)


@functools.cache
def uneven_vote():
    """Return public images with uneven classes, their labels, and the votes on them."""
    pool, truth = drawn(IMAGES, UNEVEN, 0)
    return pool, truth, votes_on(pool)


def answers(votes, pool, model=MODEL, **settings):
    return labels_from(votes, distillation_of(IMAGES, model, **settings), pool, None)[1].argmax(axis=1)


def best(pool, shares):
    return (pool @ MEANS.T + np.log(shares)).argmax(axis=1)


def recalls(found, truth):
    return np.array([np.mean(found[truth == place] == place) for place in range(3)])


@pytest.mark.parametrize("each", [1, 12])
@pytest.mark.parametrize("shares", [UNEVEN, np.full(3, 1 / 3)], ids=["uneven", "even"])
def test_the_labels_are_nearly_as_often_right_as_the_best_rules(shares, each):
    pool, truth = drawn(IMAGES, shares, 0)
    accuracy = np.mean(answers(votes_on(pool, shares, each), pool) == truth)
    assert accuracy > np.mean(best(pool, shares) == truth) - 0.025
    assert accuracy > np.bincount(truth).max() / IMAGES + 0.01


def test_the_line_follows_the_hospitals_mix_of_classes_and_not_the_public_images():
    pool, _ = drawn(IMAGES, np.full(3, 1 / 3), 0)
    found = answers(votes_on(pool), pool)
    assert np.mean(found == best(pool, UNEVEN)) > 0.8 > 0.7 > np.mean(found == best(pool, np.full(3, 1 / 3)))


def test_balance_finds_the_rare_classes():
    pool, truth, votes = uneven_vote()
    plain, balanced = (recalls(answers(votes, pool, model), truth) for model in (MODEL, BALANCED))
    assert plain[2] < 0.35 < 0.55 < balanced[2]
    assert balanced.mean() > plain.mean() + 0.15


@pytest.mark.parametrize("settings", [{"teacher": "cnn"}, {"smoothing": False}])
def test_balance_also_applies_to_labels_from_leads(settings):
    pool, truth = drawn(IMAGES, UNEVEN, 0)
    votes = NoisyVotes(100 * softmax(pool @ MEANS.T + np.log(UNEVEN), axis=1), 0.01)
    plain, balanced = (recalls(answers(votes, pool, model, **settings), truth) for model in (MODEL, BALANCED))
    assert balanced.mean() > plain.mean() + 0.05


def test_a_small_head_votes_only_for_classes_that_it_saw_and_a_large_one_is_a_regression():
    pool, _ = drawn(IMAGES, UNEVEN, 0)
    new, earlier = (teaching(make_voting_study(IMAGES, MODEL, smoothing=on)[0].terms, pool) for on in (True, False))

    def votes(teach, images):
        return teach(torch.from_numpy(pool[:images]), torch.ones(images).long(), 0)()

    assert votes(new, 16).any(axis=0).tolist() == [False, True, False]
    assert votes(earlier, 16).any(axis=0).all()
    assert np.array_equal(votes(new, 17), votes(earlier, 17))


@pytest.mark.parametrize("model", [MODEL, BALANCED], ids=["plain", "balanced"])
@pytest.mark.parametrize("level", [[0, 0, 0], [-500, -500, -500], [300, -40, 0]])
@pytest.mark.parametrize("alike", [False, True])
def test_totals_of_noise_alone_and_images_that_look_alike_still_give_probabilities(model, level, alike):
    pool = np.ones((IMAGES, 12), np.float32) if alike else drawn(IMAGES, UNEVEN, 0)[0]
    votes = NoisyVotes(np.random.default_rng(0).normal(level, NOISE, (IMAGES, 3)), NOISE)
    _, probabilities = labels_from(votes, distillation_of(IMAGES, model), pool, None)
    assert probabilities.sum(axis=1) == pytest.approx(np.ones(IMAGES), abs=1e-5)


def test_a_threshold_keeps_the_images_whose_labels_are_surest():
    pool, truth, votes = uneven_vote()
    places, kept = labels_from(votes, distillation_of(IMAGES, MODEL, threshold=1000.0), pool, None)
    assert 0.1 * IMAGES < len(places) < 0.9 * IMAGES
    assert np.mean(kept.argmax(axis=1) == truth[places]) > np.mean(answers(votes, pool) == truth) + 0.05


def proposed(balance=None, **settings):
    values = {"classes": CLASSES, "hospitals": ["x", "y", "z"], "evaluation": {"share": 0.0}}
    plan = Plan.checked(values | {"training": {"balance": balance}, "distillation": settings}, "The study")
    identities, model = {name: str(n) * 64 for n, name in enumerate(plan.hospitals)}, BALANCED if balance else MODEL
    return propose(plan, identities, model, "0" * 64, distillation_of(IMAGES, model, **settings)).terms


@pytest.mark.parametrize("settings", [{}, {"teacher": "cnn"}, {"teacher": "cnn", "balance": "weights"}])
def test_the_way_of_voting_changes_no_stage(settings):
    terms, unsmoothed = proposed(**settings), proposed(smoothing=False)
    assert terms.stages == unsmoothed.stages
    assert terms.distillation.teachers.votes_by_similarity == (settings == {})
    assert not unsmoothed.distillation.teachers.votes_by_similarity


def test_a_review_names_the_votes_and_the_balance_and_a_student_is_not_balanced_by_itself():
    terms = proposed("thresholds")
    review = " ".join(" ".join(describe(terms)).split())
    assert "vote by likeness with up to 16 images" in review
    assert "rare classes favoured" in review
    plain = dict(proposed()) | {"distillation": terms.distillation}
    with pytest.raises(UserError, match="balanced only in a study with balance"):
        Terms.checked(plain, "The study")
