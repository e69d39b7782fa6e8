"""Operating points, calibration and subgroups, against a model whose true figures are known."""

import numpy as np
import pytest
from scipy.special import expit, ndtr, ndtri

from dopafed_common.tasks.clinical import of_noisy_bins, recalibration
from dopafed_common.tasks.exact_scoring import Subjects, complete_scores
from dopafed_common.tasks.private_scoring import _smooth_area
from dopafed_common.tasks.scores import Levels, ScoreBins
from dopafed_common.tasks.table import SINGLE_LABEL

APART, ASKED, NAMES = 1.6, Levels(prevalence=0.1), ["ill", "well"]
SENSITIVITY = ndtr(APART - ndtri(0.9))
TRUTH = {"sensitivity": SENSITIVITY, "ppv": 0.1 * SENSITIVITY / (0.1 * SENSITIVITY + 0.09)}


def drawn(random, size, scale=1.0, shift=0.0):
    """Even classes. With the default scale and shift, the model is calibrated."""
    targets = random.integers(2, size=size)
    ill = expit(shift + scale * APART * (random.normal(size=size) + APART * (0.5 - targets)))
    return np.stack([ill, 1 - ill], axis=1).astype(np.float32), targets


def privately(random, probabilities, targets, noise):
    """As the evaluation's four rounds go."""
    planned = SINGLE_LABEL.metrics.layout(2, 1)

    def released(layout, rounds):
        total = sum(layout.row(row, target) for row, target in zip(probabilities, targets, strict=True))
        return rounds * total + random.normal(0, 2 * noise * rounds**0.5, layout.size)

    moved = planned.with_edges(planned.better_edges(first := released(planned, 1)))
    layout, mean = moved.averaged(first, released(moved, 3), 3)
    return layout.scores(mean, noise, NAMES)


def holds(clinical):
    point = clinical.at_specificity
    figures = [(getattr(point, key), truth) for key, truth in TRUTH.items()] + [(clinical.calibration_error, 0)]
    assert all(0 <= figure.interval[0] <= figure.interval[1] <= 1 for figure, _ in figures)
    return [figure.interval[0] <= truth <= figure.interval[1] for figure, truth in figures]


def test_private_intervals_hold_the_truth():
    random = np.random.default_rng(0)
    held = [holds(of_noisy_bins(privately(random, *drawn(random, 400), 1.5).bins["ill"], ASKED)) for _ in range(40)]
    assert np.mean(held, axis=0).min() >= 0.875


def test_exact_intervals_hold_the_truth_though_each_patient_has_copies():
    random, held = np.random.default_rng(0), []
    for _ in range(40):
        probabilities, targets = (np.repeat(one, 3, axis=0) for one in drawn(random, 200))
        plain = SINGLE_LABEL.metrics.score(probabilities, targets, NAMES, "x")
        who = Subjects(
            [f"p{place // 3}" for place in range(600)], "half", {"a": list(range(300)), "b": list(range(300, 600))}
        )
        scores = complete_scores(SINGLE_LABEL, plain, probabilities, targets, NAMES, who, ASKED)
        (low, high), gap = scores.intervals["auc"], scores.gaps["half"]["b"]["accuracy"].interval
        held.append([*holds(scores.clinical["ill"]), low <= ndtr(APART / 2**0.5) <= high, gap[0] <= 0 <= gap[1]])
    assert np.mean(held, axis=0).min() >= 0.875


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (0.02, 0), (0.05, 1.2), (4, 0)])
def test_the_bins_cost_little_auc_however_unsure_the_model_is(scale, shift):
    random = np.random.default_rng(0)
    probabilities, targets = drawn(random, 3000, scale, shift)
    exact = SINGLE_LABEL.metrics.score(probabilities, targets, NAMES, "x").auc
    assert privately(random, probabilities, targets, 1e-3).auc.value == pytest.approx(exact, abs=0.005)


def test_recalibration_undoes_a_distortion():
    random = np.random.default_rng(0)
    bins = privately(random, *drawn(random, 6000, 0.5, 0.6), 1.5).bins["ill"]
    assert recalibration(bins) == pytest.approx([2, -1.2], rel=0.15)
    assert of_noisy_bins(bins, ASKED).calibration_error.interval[0] > 0.05


def test_recalibration_finds_the_same_line_from_either_end_when_the_scores_lie_close_together():
    edges = [0.815, 0.831, 0.846, 0.86, 0.872, 0.884, 0.895, 0.905, 0.914, 0.922, 0.967]
    without = [0.0, 0.0, 3.0, 0.0, 0.0, 8.0, 31.0, 64.0, 90.0, 61.0, 37.0, 4.0]
    having = [2.0, 0.0, 12.0, 0.0, 3.0, 1.0, 9.0, 45.0, 109.0, 86.0, 32.0, 2.0]
    bins = ScoreBins(edges=edges, without=without, having=having, noise=6.0)
    mirrored = ScoreBins(
        edges=[1 - edge for edge in edges[::-1]], without=having[::-1], having=without[::-1], noise=6.0
    )
    assert recalibration(bins) == pytest.approx([0.01, -0.014], abs=0.002)
    assert recalibration(mirrored) == pytest.approx([0.01, 0.014], abs=0.002)


def test_an_auc_is_a_number_whatever_bins_are_empty():
    random = np.random.default_rng(0)
    for _ in range(300):
        without, having = random.random((2, 12)) * (random.random((2, 12)) < 0.7) * 50 + np.eye(12)[5]
        assert 0 <= _smooth_area(without, having) <= 1
