"""A one-shot release that is split into equal rounds: the same sum each time, with new noise."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from dopafed_common.privacy.stage import StageName
from dopafed_common.results.result import Span
from dopafed_common.study.terms import Terms
from dopafed_server.rounds.journal_files import State


class Repeated:
    def __init__(self, terms: Terms, name: StageName, state: State, query: Callable[[], bytes] = bytes) -> None:
        self.query = query
        self._terms = terms
        self._name = name
        self._total = state.setdefault(f"{name}.total", np.zeros(terms.stage(name).dimension))

    def absorb(self, number: int, total: NDArray[np.float64]) -> None:
        self._total += total

    def mean(self, history: Sequence[Span]) -> tuple[NDArray[np.float64], float] | None:
        """The mean of the complete sums and the deviation of its noise, if there are any."""
        done = [span for span in history if span.stage == self._name and not span.lost]
        sizes = [len(span.hospitals) for span in done for _ in range(span.first, span.last + 1)]
        return (self._total / len(sizes), noise_of_mean(self._terms, self._name, sizes)) if sizes else None


def noise_of_mean(terms: Terms, name: StageName, round_sizes: Sequence[int]) -> float:
    """The deviation of each number in the mean of rounds with these numbers of hospitals."""
    stage, colluders = terms.stage(name), terms.privacy.colluders
    shares = sum(size / (size - colluders) for size in round_sizes)
    return stage.noise_multiplier * stage.bound * math.sqrt(shares) / len(round_sizes)
