"""The three forms of a number in regression: its value, its target and the probability that stands for it.

Each is a linear function of the number's *share*, which is its place in the study's range, from 0 to 1.
"""

from typing import Any, NamedTuple

STEPS = 2**30
"""A target is a whole number of these parts of the range."""
SPREAD = "spread"
"""The buffer that holds the numbers' standard deviation, as a share, which the statistics have estimated."""
_MARGIN = 0.05
"""The range ends this far from a sigmoid's 0 and 1, which no logit reaches."""


class Scale(NamedTuple):
    """A study's range and unit."""

    low: float
    span: float
    unit: str | None = None

    def value(self, share: Any) -> Any:
        """Return the number at this share of the range."""
        return self.low + self.span * share


def probability_of(share: Any) -> Any:
    """Return the output that stands for this share of the range."""
    return _MARGIN + (1 - 2 * _MARGIN) * share


def share_of_range(probability: Any) -> Any:
    """Return the share of the range that an output stands for."""
    return ((probability - _MARGIN) / (1 - 2 * _MARGIN)).clip(0, 1)
