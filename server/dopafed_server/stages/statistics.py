"""The statistics stage: roughly how many patients there are, and where their features lie."""

import math

import numpy as np
from numpy.typing import NDArray

from dopafed_common.privacy.stage import Stage
from dopafed_common.study.terms import STATISTICS_SCALES, Terms, finding_scales
from dopafed_server.rounds.journal_files import State


class Statistics:
    def __init__(self, terms: Terms, stage: Stage, state: State) -> None:
        self._terms = terms
        self._stage = stage
        self._state = state
        self._counted = len(terms.classes) + terms.model.multi_label
        state.setdefault("statistics.total", np.zeros(stage.dimension))
        state.setdefault("statistics.sums", np.zeros(1))

    def query(self) -> bytes:
        return b""

    def absorb(self, number: int, total: NDArray[np.float64]) -> None:
        self._state["statistics.total"] += total
        self._state["statistics.sums"] += 1

    def patients(self) -> float:
        """The noisy count, but never less than its own noise. With no complete sum it is that noise alone."""
        counts, noise = self._counts()
        if self._terms.model.multi_label:
            return max(float(counts[0]), noise) / finding_scales(len(self._terms.classes))[0]
        return max(float(counts.sum()), noise * math.sqrt(len(counts)))

    def shares(self) -> NDArray[np.float64]:
        """The share of patients with each class or finding. One that the noise hides counts as large as the noise."""
        counts, noise = self._counts()
        if not self._terms.model.multi_label:
            return np.maximum(counts, noise) / np.maximum(counts, noise).sum()
        scale = finding_scales(len(self._terms.classes))[1]
        having = np.maximum(counts[1:], noise) / scale
        return having / (having + np.maximum(self.patients() - having, noise / scale))

    def feature_sum(self) -> NDArray[np.float64]:
        """With no complete sum it is zero, and the features stay uncentred."""
        return self._state["statistics.total"][self._counted :]

    def _counts(self) -> tuple[NDArray[np.float64], float]:
        """The first part of the mean sum, and the deviation of its noise."""
        sums = max(float(self._state["statistics.sums"][0]), 1)
        scale = STATISTICS_SCALES[0] if self._terms.sums_features else 1
        noise = self._stage.noise_multiplier * self._stage.bound / math.sqrt(sums)
        return self._state["statistics.total"][: self._counted] / sums / scale, noise / scale
