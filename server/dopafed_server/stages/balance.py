"""What the noisy class counts change in a model. docs/training.md says how the powers were chosen."""

import torch
from torch import Tensor

from dopafed_common.study.terms import Terms

_WEIGHT_POWER = 0.5
# Above 1 in all, since clipping favours the common classes beyond their share.
_SHIFT = 1.25


def for_training(terms: Terms, shares: Tensor) -> dict[str, Tensor]:
    """The model's buffers while it trains."""
    if terms.model.multi_label:  # Aggregation that a finding is rare would use up the clipped gradients.
        return {"prior": shares.logit()}
    if terms.optimiser.balance != "weights":
        return {}
    weights = shares**-_WEIGHT_POWER
    return {"prior": shares.log(), "emphasis": weights / (weights * shares).sum()}


def for_use(terms: Terms, shares: Tensor) -> dict[str, Tensor]:
    """Those that change when it is finished, so that it answers as if all classes were equally common."""
    if terms.optimiser.balance is None:
        return {}
    if terms.model.multi_label:
        return {"prior": torch.zeros_like(shares)}
    return {"prior": ((terms.optimiser.balance == "weights") - _SHIFT) * shares.log()}
