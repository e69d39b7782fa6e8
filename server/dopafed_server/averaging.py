"""How much noise is left in the mean of several rounds."""

import math
from collections.abc import Sequence

from dopafed_common.privacy.stage import Stage
from dopafed_common.study.terms import Terms


def noise_of_mean(terms: Terms, stage: Stage, round_sizes: Sequence[int]) -> float:
    """The deviation of each number in the mean of rounds with these numbers of hospitals."""
    shares = sum(size / (size - terms.privacy.colluders) for size in round_sizes)
    return stage.noise_multiplier * stage.bound * math.sqrt(shares) / len(round_sizes)
