"""The head's arithmetic is exact, and so the same in any order."""

from fractions import Fraction

import numpy as np
import pytest
from scipy.special import softmax

from dopafed_common.privacy.exact import exact_input, exact_softmax, exact_weights


@pytest.mark.parametrize("size", [3, 385, 65_537])
@pytest.mark.parametrize("scale", [1e-44, 1.0, 1e37])
def test_a_logit_is_the_true_sum_even_where_input_and_weights_point_the_same_way(size, scale):
    direction = np.random.default_rng(0).random(size) + 1
    inputs = exact_input((1.7 * direction / np.linalg.norm(direction)).astype(np.float32))
    (weights,) = exact_weights((scale * direction[None]).astype(np.float32))
    true = sum(Fraction(float(value)) * Fraction(weight) for value, weight in zip(inputs, weights, strict=True))
    assert true > 0
    assert {Fraction(float(total)) for total in (inputs @ weights, (inputs * weights)[::-1].cumsum()[-1])} == {true}


@pytest.mark.parametrize("values", [[1, 1, 1, 1, 1], [np.nan, 0, 0, 0, 0]])
def test_an_input_for_which_that_would_not_hold_is_zero(values):
    assert not exact_input(np.array(values, np.float32)).any()


def test_the_softmax_is_close_to_the_true_one_and_the_same_in_any_order():
    logits = np.random.default_rng(0).normal(size=(1000, 50)) * np.logspace(-2, 3, 50)
    assert np.abs(exact_softmax(logits) - softmax(logits, axis=0)).max() < 1e-9
    assert np.array_equal(exact_softmax(logits[::-1].copy())[::-1], exact_softmax(logits))
