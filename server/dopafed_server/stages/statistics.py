"""The statistics: roughly how many patients there are, and where their features lie."""

import numpy as np
from numpy.typing import NDArray

from dopafed_common.stages.table import STATISTICS
from dopafed_server.averaging import noise_of_mean
from dopafed_server.stages.repeated import Repeated


class Statistics(Repeated):
    """With no complete sum, every count is as small as its noise, and the features stay uncentred."""

    def patients(self) -> float:
        return self._terms.model.task.patients(*self._counts())

    def shares(self) -> NDArray[np.float64]:
        return self._terms.model.task.shares(*self._counts())

    def feature_sum(self) -> NDArray[np.float64]:
        return self._total[STATISTICS.parts(self._terms.design)["counts"] :]

    def _counts(self) -> tuple[NDArray[np.float64], float]:
        """The first part of the mean sum, and the deviation of its noise."""
        terms, design = self._terms, self._terms.design
        mean, noise = self.mean() or (self._total, noise_of_mean(terms, self._stage, [len(terms.hospitals)]))
        scale, _ = STATISTICS.scales(design)
        return mean[: STATISTICS.parts(design)["counts"]] / scale, noise / scale
