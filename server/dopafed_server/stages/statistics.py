"""The statistics: roughly how many patients there are, and where their features lie."""

import math

import numpy as np
from numpy.typing import NDArray

from dopafed_common.stages.table import STATISTICS
from dopafed_server.averaging import noise_of_mean
from dopafed_server.planning.domain import NoisyMean
from dopafed_server.stages.repeated import Repeated


class Statistics(Repeated):
    """With no complete sum, every count is as small as its noise, and the features stay uncentred."""

    def patients(self) -> float:
        return self._terms.model.task.patients(*self._counts())

    def most_patients(self, total: NDArray[np.float64], noise: float, hospitals: set[str]) -> float:
        """A sum of the statistics has its own count, and must also fit the count of the rounds before it."""
        return min(self._upper_count(*self._counts_in(total, noise)), self.most_counted(hospitals))

    def most_counted(self, hospitals: set[str]) -> float:
        """How many patients these hospitals have at most. That is unknown if one of them missed a count."""
        complete = self._complete()
        if not complete or not all(hospitals <= set(span.hospitals) for span in complete):
            return math.inf
        return self._upper_count(*self._counts())

    def shares(self) -> NDArray[np.float64]:
        return self._terms.model.task.shares(*self._counts())

    def feature_sum(self) -> NDArray[np.float64]:
        return self._part("features", self._total)

    def mean_descriptor(self) -> NoisyMean | None:
        """Return what the sums say of the patients' features or descriptors, if they have either."""
        return self._noisy_mean("features") or self._noisy_mean("descriptor")

    def mean_field_of_view(self) -> NoisyMean | None:
        """Return what the sums say of the volumes' points on the circle, if they have any."""
        return self._noisy_mean("field_of_view")

    def _noisy_mean(self, name: str) -> NoisyMean | None:
        design, mean = self._terms.design, self.mean()
        part = STATISTICS.layout(design).get(name)
        if mean is None or part is None:
            return None
        (total, noise), (counts, count_noise) = mean, self._counts()
        scale = math.sqrt(part.max_squared_length) * STATISTICS.scales(design)[name]
        patients_noise = design.task.patients(np.zeros_like(counts), count_noise)
        return NoisyMean(self._part(name, total) / scale, noise / scale, self.patients(), patients_noise)

    def _part(self, name: str, total: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return one part of a sum. It is empty if the study has no such part."""
        sizes = STATISTICS.parts(self._terms.design)
        return total[np.repeat(list(sizes), list(sizes.values())) == name]

    def _counts(self) -> tuple[NDArray[np.float64], float]:
        """The first part of the mean sum, and the deviation of its noise."""
        terms = self._terms
        return self._counts_in(*self.mean() or (self._total, noise_of_mean(terms, self._stage, [len(terms.hospitals)])))

    def _counts_in(self, total: NDArray[np.float64], noise: float) -> tuple[NDArray[np.float64], float]:
        scale = STATISTICS.scales(self._terms.design)["counts"]
        return self._part("counts", total) / scale, noise / scale

    def _upper_count(self, counts: NDArray[np.float64], noise: float) -> float:
        """Ten deviations above the count, and twice that for patients whose files were away when it was made."""
        task = self._terms.model.task
        return 2 * (task.patients(counts, noise) + 10 * task.patients(np.zeros_like(counts), noise))
