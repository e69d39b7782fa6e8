"""How much noise is in a round's sum, and in the mean of several rounds."""

import math
from collections.abc import Sequence

from dopafed_common.privacy.integers import shares
from dopafed_common.privacy.stage import Stage
from dopafed_common.study.terms import Terms


def noise_factor(trusted: Sequence[int], colluders: int) -> float:
    """Return the standard deviation of a round's noise, relative to a round whose hospitals all trust each other.

    `trusted` says how many of the round's hospitals each one trusts, itself included.
    """
    if not trusted:
        return 1.0
    usual = shares(len(trusted), colluders)
    return math.sqrt(sum(usual / shares(count, colluders) for count in trusted) / len(trusted))


def noise_of_mean(
    terms: Terms, stage: Stage, round_sizes: Sequence[int], noise_factors: Sequence[float] | None = None
) -> float:
    """Return the standard deviation of each number in the mean of rounds with these numbers of hospitals."""
    rounds = zip(round_sizes, noise_factors or [1.0] * len(round_sizes), strict=True)
    variance = sum(factor**2 * size / shares(size, terms.privacy.colluders) for size, factor in rounds)
    return stage.noise_multiplier * stage.bound * math.sqrt(variance) / len(round_sizes)
