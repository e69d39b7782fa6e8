"""Exact scores say what the examples show, and no more."""

import numpy as np
import pytest

from dopafed_common.reports.scores import in_lines, tables_of
from dopafed_common.tasks.exact_scoring import Subjects, complete_scores
from dopafed_common.tasks.scores import Levels, Scores
from dopafed_common.tasks.table import FINDINGS, SINGLE_LABEL
from intervals import CASES, coverage


def scored(task, probabilities, targets, who=None):
    probabilities = np.asarray(probabilities, np.float32)
    classes = list("abcd"[: probabilities.shape[1]])
    plain = task.metrics.score(probabilities, targets, classes, "some")
    found = complete_scores(task, plain, probabilities, targets, classes, who or Subjects(), Levels(prevalence=0.1))
    return Scores.checked(found.encoded(), "The scores")


def test_a_model_that_finds_nothing_is_as_good_as_a_guess_though_a_finding_has_no_case():
    scores = scored(FINDINGS, np.full((20, 3), 0.1), [[1, 0, 0], [0, 1, 0]] * 10)
    assert (scores.balanced_accuracy, scores.auc) == (0.5, 0.5)
    assert "leave out c, for lack of examples" in "\n".join(in_lines("", scores))


@pytest.mark.parametrize(("task", "target"), [(FINDINGS, [0, 1]), (SINGLE_LABEL, 1)])
def test_examples_that_are_all_alike_give_no_balanced_accuracy(task, target):
    scores = scored(task, [[0.1, 0.9]] * 12, [target] * 12)
    assert (scores.accuracy, scores.balanced_accuracy, list(scores.intervals)) == (1, None, ["accuracy"])


def test_classes_that_are_each_always_right_or_always_wrong_leave_doubt():
    scores = scored(SINGLE_LABEL, np.eye(4)[[0, 1, 2, 2] * 12], [0, 1, 2, 3] * 12)
    low, high = scores.intervals["balanced_accuracy"]
    assert scores.balanced_accuracy == 0.75
    assert 0.6 < low < 0.71
    assert 0.79 < high < 0.9


def test_a_group_gets_only_the_scores_that_can_be_compared():
    groups = {"one": [0], "most": list(range(1, 31)), "only a": list(range(32, 60, 2)), "rest": [31, *range(33, 60, 2)]}
    scores = scored(SINGLE_LABEL, np.eye(2)[[0, 1, 0, 0] * 15], [0, 1] * 30, Subjects((), "site", groups))
    by, gaps = scores.by["site"], scores.gaps["site"]
    assert (by["one"].images, by["one"].accuracy, by["one"].recall) == (1, None, {"a": None, "b": None})
    assert (by["only a"].accuracy, by["only a"].balanced_accuracy) == (1, None)
    assert {name: list(own) for name, own in gaps.items()} == {"only a": ["accuracy"], "rest": ["accuracy"]}
    rows = tables_of(scores, "")["By site"]
    assert (rows[1][2:4], rows[2][3]) == (["too few to tell", ""], "reference")


def test_many_images_of_one_patient_are_too_few_for_a_group():
    who = Subjects(["p"] * 20 + [f"q{n}" for n in range(20)], "site", {"x": list(range(20)), "y": list(range(20, 40))})
    scores = scored(SINGLE_LABEL, np.eye(2)[[0, 1] * 20], [0, 1] * 20, who)
    assert [own.accuracy for own in scores.by["site"].values()] == [None, 1]


def test_a_private_group_of_two_has_no_score_however_small_the_noise():
    layout = SINGLE_LABEL.metrics.layout(2, 1)
    many, few = (layout.scores(layout.typical(count), 1e-3, ["a", "b"]) for count in (200, 2))
    assert few.accuracy is not None
    scores = many.with_groups("site", {"many": many, "few": few})
    scores = scores.checked(scores.encoded(), "The scores")
    assert (scores.by["site"]["few"].accuracy, scores.gaps["site"]) == (None, {})


@pytest.mark.parametrize(("size", "scale", "digits"), [(34, 1, 7), (900, 1, 7), (60, 1, 1), (200, 9, 12), (4, 1, 7)])
def test_an_operating_point_has_the_rates_that_its_printed_threshold_gives(size, scale, digits):
    """The cases have few examples, more than there are bins, many ties, and scores that float32 rounds to 1."""
    has = np.arange(size) % 2 == 0
    log_odds = scale * (np.random.default_rng(0).normal(size=size) + has + 0.5)
    first = (1 / (1 + np.exp(-log_odds))).round(digits).astype(np.float32)
    scores = scored(SINGLE_LABEL, np.stack([first, 1 - first], axis=1), 1 - has)
    points = scores.clinical["a"].at_specificity, scores.clinical["a"].at_sensitivity
    for point, row in zip(points, tables_of(scores, "")["Operating points"][1:], strict=False):
        named = first >= np.float32(row[1])
        sensitivity, specificity = named[has].mean(), 1 - named[~has].mean()
        assert (point.sensitivity.value, point.specificity.value) == pytest.approx((sensitivity, specificity))
        if named.any():
            assert point.ppv.value == pytest.approx(sensitivity / (sensitivity + 9 * (1 - specificity)))
        else:
            assert point.ppv is None
        assert all(np.ptp(rate.interval) > 0.02 for rate in (point.sensitivity, point.specificity))
    assert points[1].sensitivity.value >= 0.9 - 1e-9
    assert points[0].specificity.value >= 0.9 - 1e-9 or points[0].threshold == 1


@pytest.mark.parametrize(
    "name",
    [
        "exact, a class of 8%, 100 patients",
        "exact, masks with failures, 25 patients",
        "private, 2 classes, 250 patients",
    ],
)
def test_every_interval_holds_the_truth(name):
    """An interval that holds 95% of the time holds in fewer than 85% of 60 runs about once in a thousand."""
    found = coverage(next(case for case in CASES if case.name == name), 60)
    assert any(figure.startswith("gap in") for figure in found)
    assert {figure: held for figure, (held, _, _) in found.items() if held < 0.85} == {}
