"""From noisy totals to the student's labels."""

import numpy as np
import pytest

from dopafed_common.reports.result import NoisyVotes
from dopafed_server.student.labels import labels_from
from hand_made import distillation_of

IMAGES = 2000
FEATURES = (np.random.default_rng(0).normal(size=(IMAGES, 100)) / np.sqrt(np.arange(1, 101))).astype(np.float32)
CLEAN = 50 + 30 * FEATURES[:, :4].astype(float)


def noisy(noise, clean=CLEAN):
    return NoisyVotes(np.random.default_rng(1).normal(clean, noise), noise)


def labels(votes, model=None, features=FEATURES, **settings):
    """These totals are leads, as those of networks are, and those of heads in a study from before votes by likeness."""
    return labels_from(votes, distillation_of(len(features), teacher="cnn", **settings), features, model)


def right(probabilities):
    return np.mean(probabilities.argmax(axis=1) == CLEAN.argmax(axis=1))


def test_smoothing_recovers_labels_that_the_noise_has_buried():
    assert right(labels(noisy(100), smoothing=False)[1]) < 0.4
    assert right(labels(noisy(100))[1]) > 0.75
    assert right(labels(noisy(0.01))[1]) > 0.97


def test_smoothing_keeps_a_class_that_leads_everywhere():
    assert np.mean(labels(noisy(100, CLEAN + np.array([0, 0, 200, 0])))[1].argmax(axis=1) == 2) > 0.99


def test_soft_labels_are_probabilities_and_hard_ones_the_largest_total():
    votes = noisy(20)
    places, soft = labels(votes, smoothing=False)
    assert len(places) == IMAGES
    assert soft.sum(axis=1) == pytest.approx(np.ones(IMAGES), abs=1e-5)
    assert soft.max(axis=1).min() < 0.5
    assert np.array_equal(labels(votes, smoothing=False, labels="hard")[1], np.eye(4)[votes.totals.argmax(axis=1)])


def test_a_threshold_keeps_the_images_whose_noisy_lead_reaches_it(caplog):
    votes = noisy(20)
    ordered = np.sort(votes.totals, axis=1)
    places, probabilities = labels(votes, smoothing=False, threshold=25.0)
    assert np.array_equal(places, np.flatnonzero(ordered[:, -1] - ordered[:, -2] >= 25))
    assert np.array_equal(probabilities.argmax(axis=1), votes.totals[places].argmax(axis=1))
    assert 0 < len(places) < IMAGES / 2
    assert not caplog.text
    assert len(labels(votes, threshold=1e6)[0]) == IMAGES
    assert "learns from every image" in caplog.text


def test_a_trained_model_joins_the_teachers_with_its_weight():
    votes, model = noisy(20), np.tile(np.float32([0, 0, 0, 1]), (IMAGES, 1))
    alone = labels(votes)[1]
    assert np.allclose(labels(votes, model, share=0.5)[1], (alone + model) / 2, atol=1e-6)
    assert np.array_equal(labels(votes, model, share=0.5, model_weight=0.0)[1], alone)


@pytest.mark.parametrize("shape", [(12, 100), (12, 3, 8, 8)])
def test_public_images_that_all_look_alike_still_get_labels(shape):
    _, probabilities = labels(noisy(20, CLEAN[:12]), features=np.ones(shape, dtype=np.float32))
    assert probabilities.sum(axis=1) == pytest.approx(np.ones(12), abs=1e-5)
