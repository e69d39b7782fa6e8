"""The statistics stage: roughly how many patients there are, and where their features lie."""

import math

import numpy as np
from numpy.typing import NDArray

from dopafed_common.privacy.stage import Stage
from dopafed_common.study.frozen import STATISTICS_SCALES, Terms
from dopafed_server.rounds.journal import State


class Statistics:
    def __init__(self, terms: Terms, stage: Stage, state: State) -> None:
        self._terms = terms
        self._stage = stage
        self._state = state
        state.setdefault("statistics.total", np.zeros(stage.dimension))
        state.setdefault("statistics.sums", np.zeros(1))

    def query(self) -> bytes:
        return b""

    def absorb(self, number: int, total: NDArray[np.float64]) -> None:
        self._state["statistics.total"] += total
        self._state["statistics.sums"] += 1

    def patients(self) -> float:
        """The noisy count, but never less than its own noise. With no complete sum it is that noise alone."""
        classes = len(self._terms.classes)
        sums = max(float(self._state["statistics.sums"][0]), 1)
        count = float(self._state["statistics.total"][:classes].sum()) / sums
        noise = self._stage.noise_multiplier * self._stage.bound * math.sqrt(classes / sums)
        return max(count, noise) / (STATISTICS_SCALES[0] if self._terms.sums_features else 1)

    def feature_sum(self) -> NDArray[np.float64]:
        """With no complete sum it is zero, and the features stay uncentred."""
        return self._state["statistics.total"][len(self._terms.classes) :]
