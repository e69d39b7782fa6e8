"""A one-shot release that is split into equal rounds: the same sum each time, with new noise."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from dopafed_common.privacy.stage import Stage
from dopafed_common.reports.result import Span
from dopafed_common.study.terms import Terms
from dopafed_server.averaging import noise_of_mean
from dopafed_server.rounds.journal_files import State


class Repeated:
    def __init__(
        self, terms: Terms, stage: Stage, state: State, history: Sequence[Span], query: Callable[[], bytes] = bytes
    ) -> None:
        """`history` is the journal's own list, which grows as the rounds go by."""
        self.query = query
        self._terms = terms
        self._stage = stage
        self._history = history
        self._total = state.setdefault(f"{stage.name}.total", np.zeros(stage.dimension))

    def most_patients(self, total: NDArray[np.float64], noise: float, hospitals: set[str]) -> float:
        return math.inf

    def absorb(self, number: int, total: NDArray[np.float64], noise_factor: float = 1.0) -> None:
        self._total += total

    def mean(self) -> tuple[NDArray[np.float64], float] | None:
        """The mean of the complete sums and the deviation of its noise, if there are any."""
        rounds = [span for span in self._complete() for _ in range(span.length)]
        if not rounds:
            return None
        sizes, factors = [len(span.hospitals) for span in rounds], [span.noise_factor for span in rounds]
        return self._total / len(rounds), noise_of_mean(self._terms, self._stage, sizes, factors)

    def _complete(self) -> list[Span]:
        return [span for span in self._history if span.stage == self._stage.name and not span.lost]
