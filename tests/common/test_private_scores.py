"""What the server makes of the evaluation's noisy counts."""

import math

import numpy as np
import pytest
from sklearn.metrics import cohen_kappa_score

from dopafed_common.reports.scores import estimated
from dopafed_common.study.guarantee import noise_of_mean
from dopafed_common.study.plan import Plan
from dopafed_common.tasks.table import FINDINGS, SINGLE_LABEL
from dopafed_server.planning.proposal import propose
from hand_made import head


def population(task, classes, lead, size=4000):
    """Each image's vector, with classes of falling size."""
    random, layout = np.random.default_rng(0), task.metrics.layout(classes, 1)
    shares = 0.6 ** np.arange(classes) / (0.6 ** np.arange(classes)).sum()
    if task is FINDINGS:
        targets = marks = (random.random((size, classes)) < shares).astype(int)
        probabilities = 1 / (1 + np.exp(lead / 2 - lead * marks - random.normal(size=marks.shape)))
    else:
        targets = random.choice(classes, size, p=shares)
        odds = np.exp(lead * np.eye(classes)[targets] + random.normal(size=(size, classes)))
        probabilities = odds / odds.sum(axis=1, keepdims=True)
    return layout, np.array(list(map(layout.row, probabilities, targets)))


@pytest.mark.parametrize(("classes", "hospitals"), [(2, 3), (5, 3), (20, 10)])
@pytest.mark.parametrize("lead", [0.5, 2.0, 8.0])
def test_250_patients_at_epsilon_3_give_accuracy_to_two_and_a_half_points(classes, hospitals, lead):
    names, sites = [f"c{n}" for n in range(classes)], [f"h{n}" for n in range(hospitals)]
    keys = {name: f"{number:064}" for number, name in enumerate(sites)}
    terms = propose(Plan().changed({"classes": names, "hospitals": sites}), keys, head(), None).terms
    layout, rows = population(SINGLE_LABEL, classes, lead, 250)
    noise = noise_of_mean(terms, stage := terms.stage("evaluation"), [hospitals] * stage.rounds)
    assert layout == terms.design.counts_layout
    assert layout.scores(rows.sum(axis=0), noise, names).accuracy.margin <= 0.025


@pytest.mark.parametrize(
    ("task", "classes", "lead"), [(SINGLE_LABEL, 2, 1.5), (SINGLE_LABEL, 5, 2), (SINGLE_LABEL, 3, 5), (FINDINGS, 3, 2)]
)
def test_intervals_hold_the_truth_about_19_times_in_20_and_stay_in_range(task, classes, lead):
    (layout, rows), random, names = population(task, classes, lead), np.random.default_rng(1), list("abcde"[:classes])

    def estimates(total, noise):
        scores = layout.scores(total, noise, names, ordered=task is SINGLE_LABEL)
        return [
            scores.accuracy,
            scores.balanced_accuracy,
            scores.auc,
            scores.recall["b"],
            scores.kappa or scores.accuracy,
        ]

    truth = estimates(rows.sum(axis=0), 1e-9)
    drawn = [
        estimates(random.normal(rows[random.integers(len(rows), size=200 * classes)].sum(axis=0), 1.5), 1.5)
        for _ in range(300)
    ]
    for exact, found in zip(truth, zip(*drawn, strict=True), strict=True):
        known = [one for one in found if one]
        assert len(known) > 100
        assert np.mean([one.interval[0] <= exact.value <= one.interval[1] for one in known]) > 0.91
        assert (
            np.mean([one.interval[1] - one.interval[0] for one in known])
            < 8 * np.std([one.value for one in known]) + 0.06
        )
        assert all(one.interval[0] <= one.value <= one.interval[1] <= 1 for one in known)


def test_all_scores_come_from_the_one_table_that_is_shown():
    (layout, rows), random, names = population(SINGLE_LABEL, 3, 4, 150), np.random.default_rng(0), list("abc")
    complete = 0
    for _ in range(100):
        total = random.normal(rows.sum(axis=0), 2)
        scores, (_, bins) = layout.scores(total, 2, names, ordered=True), layout.counts(total)
        table = np.array(scores.confusion)
        assert min(table.min(), bins.min()) >= 0
        assert bins[:, 1].sum(axis=1) == pytest.approx(table.sum(axis=1), abs=0.02)
        assert (scores.patients, scores.accuracy.value) == pytest.approx(
            (table.sum(), table.trace() / table.sum()), rel=1e-3
        )
        true, named = np.indices(table.shape).reshape(2, -1)
        kappa = cohen_kappa_score(true, named, weights="quadratic", sample_weight=table.ravel())
        assert scores.kappa.value == pytest.approx(kappa, abs=1e-3)
        if scores.balanced_accuracy:
            complete += 1
            recalls = [recall.value for recall in scores.recall.values()]
            assert recalls == pytest.approx(table.diagonal() / table.sum(axis=1), abs=1e-3)
            assert scores.balanced_accuracy.value == pytest.approx(np.mean(recalls))
    assert complete > 50


def test_a_perfect_score_is_shown_with_an_interval_that_ends_at_100():
    layout, rows = population(SINGLE_LABEL, 2, 20, 60)
    scores = layout.scores(rows.sum(axis=0), 2, ["a", "b"])
    assert estimated(scores.accuracy, "patient").startswith("100.0% (8")
    stored_without_interval = scores.accuracy.model_copy(update={"interval": None})
    assert estimated(stored_without_interval, "patient").endswith("to 100.0%)")


def test_a_sum_that_is_all_noise_gives_no_scores():
    layout = SINGLE_LABEL.metrics.layout(3, 1)
    for total in (np.zeros(layout.size), -np.ones(layout.size)):
        scores = layout.scores(total, math.sqrt(2), list("abc"), ordered=True)
        assert (scores.patients, scores.accuracy, scores.auc, scores.kappa) == (0, None, None, None)
