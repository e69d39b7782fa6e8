"""The voting stage: the same votes in every round, each time with new noise."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from dopafed_common.results.result import Span
from dopafed_common.results.votes import NoisyVotes
from dopafed_common.study.frozen import Terms
from dopafed_server.rounds.journal import State


class Voting:
    def __init__(self, terms: Terms, state: State) -> None:
        self._terms = terms
        self._state = state
        state.setdefault("voting.total", np.zeros(terms.stage("voting").dimension))

    def query(self) -> bytes:
        return b""

    def absorb(self, number: int, total: NDArray[np.float64]) -> None:
        self._state["voting.total"] += total

    def votes(self, history: Sequence[Span]) -> NoisyVotes | None:
        """The mean of the complete sums, if there are any."""
        done = [span for span in history if span.stage == "voting" and not span.lost]
        sizes = [len(span.hospitals) for span in done for _ in range(span.first, span.last + 1)]
        if not sizes:
            return None
        totals = self._state["voting.total"].reshape(-1, len(self._terms.classes)) / len(sizes)
        return NoisyVotes(totals, noise_of_mean(self._terms, sizes))


def noise_of_mean(terms: Terms, round_sizes: Sequence[int]) -> float:
    """The deviation, in votes, of each total in the mean of rounds with these numbers of hospitals."""
    stage, colluders = terms.stage("voting"), terms.privacy.colluders
    shares = sum(size / (size - colluders) for size in round_sizes)
    return stage.noise_multiplier * stage.bound * math.sqrt(shares) / len(round_sizes)
