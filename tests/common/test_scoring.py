import numpy as np
import pytest

from dopafed_common.tasks.table import SINGLE_LABEL


def test_scores_with_a_class_missing_from_the_test_set():
    probabilities = np.array([[0.8, 0.1, 0.1], [0.6, 0.3, 0.1], [0.2, 0.7, 0.1], [0.3, 0.6, 0.1]])
    scores = SINGLE_LABEL.metrics.score(probabilities, [0, 0, 0, 1], ["a", "b", "c"], "test")
    assert (scores.accuracy, scores.balanced_accuracy, scores.auc) == pytest.approx((3 / 4, 5 / 6, 2 / 3))
    assert scores.recall == {"a": 2 / 3, "b": 1, "c": None}


def test_one_class_has_no_auc():
    assert SINGLE_LABEL.metrics.score(np.array([[0.8, 0.2]]), [0], ["a", "b"], "test").auc is None
