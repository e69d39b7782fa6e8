"""A linear layer and the gradient of a loss that give a row the same bits in any batch, on any kernel.

Libraries choose their order of addition, and their approximation of exp, by a batch's shape and a row's place in it.
Here every sum is of whole multiples of one power of two, and stays below 2⁵³ of them, so float64 holds it exactly in
any order. Every other step is a maximum or a single +, −, × or ÷, for which IEEE 754 allows only one result.
"""

import math
from typing import Literal

import numpy as np
from numpy.typing import NDArray

# An input is at most 2²⁵ of its steps long, and a row of weights little over 2²⁷ of theirs. By the Cauchy-Schwarz
# inequality, no part of their product's sum reaches 2⁵³.
_INPUT_STEP, _MAX_INPUT, _WEIGHT_BITS = 2.0**-24, 2.0, 27
# Each term of a softmax is at most 1, so up to 2¹³ classes sum exactly.
_TERM_STEP = 2.0**-40
_MIN_EXPONENT, _SQUARINGS, _TAYLOR_TERMS = -32.0, 6, 7

Link = Literal["softmax", "sigmoid"]
"""What turns logits into probabilities: a softmax over the classes, or a sigmoid for each."""


def exact_input(values: NDArray[np.float32]) -> NDArray[np.float32]:
    """Round one image's input to its grid. One that is too long or not finite becomes zero, as does its gradient."""
    rounded = _on_grid(values.astype(np.float64).clip(-1, 1), _INPUT_STEP)
    if rounded @ rounded <= _MAX_INPUT**2:
        return rounded.astype(np.float32)
    return np.zeros_like(rounded, np.float32)


def exact_weights(weights: NDArray[np.float32]) -> NDArray[np.float64]:
    """Round the weights, classes × inputs, to a grid that follows from the query alone."""
    wide = weights.astype(np.float64)
    _, exponent = math.frexp(float(np.linalg.norm(wide, axis=1).max()))
    return _on_grid(wide, 2.0 ** (exponent - _WEIGHT_BITS))


def exact_softmax(logits: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the softmax along the first axis, within 1e-9 of the true one."""
    small = np.maximum(logits - logits.max(axis=0), _MIN_EXPONENT) / 2**_SQUARINGS
    terms = np.ones_like(small)
    for power in range(_TAYLOR_TERMS, 0, -1):
        terms = 1 + terms * small / power
    for _ in range(_SQUARINGS):
        terms *= terms
    terms = _on_grid(terms, _TERM_STEP)
    return terms / terms.sum(axis=0)


def exact_logit_gradients(
    link: Link, logits: NDArray[np.floating], targets: NDArray[np.float64], class_weights: NDArray[np.float32] | None
) -> NDArray[np.float64]:
    """Return the gradient of each row's cross-entropy by its logits. Both arrays and the result are rows × classes.

    Where a target is NaN, the label is unknown and the gradient is zero. The server chooses `class_weights`. They come
    before the clipping, so no choice can raise a patient's effect.
    """
    with np.errstate(all="ignore"):  # Where warnings are errors, one row's overflow would stop the others too.
        wide = logits.astype(np.float64)
        if link == "softmax":
            probabilities = exact_softmax(wide.T.copy()).T
        else:
            probabilities = exact_softmax(np.stack([np.zeros_like(wide), wide]))[1]
        gradients = np.where(np.isnan(targets), 0, probabilities - targets)
        if class_weights is None:
            return gradients
        return gradients * class_weights[targets.argmax(axis=1), None]


def _on_grid(values: NDArray[np.float64], step: float) -> NDArray[np.float64]:
    return np.rint(values / step) * step
