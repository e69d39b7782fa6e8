"""The statistics stage: a patient's shares of the classes and, if the study needs it, their mean feature."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import one_hot

from dopafed_client.contributions.cohort import Cohort
from dopafed_common.study.frozen import STATISTICS_SCALES, Terms
from dopafed_common.wire.messages import Refusal, Refused


class Statistics:
    def __init__(self, cohort: Cohort, terms: Terms) -> None:
        self.size = len(cohort.groups)
        self._cohort = cohort
        self._terms = terms

    def take_query(self, query: bytes) -> None:
        if query:
            raise Refused(Refusal.MALFORMED)

    def vectors(self, chosen: NDArray[np.intp]) -> Iterator[NDArray[np.float64]]:
        return self._cohort.means(chosen, self._per_image, 64)

    def _per_image(self, inputs: Tensor, labels: Tensor) -> Tensor:
        classes = one_hot(labels, len(self._terms.classes)).float()
        if not self._terms.sums_features:
            return classes
        class_scale, feature_scale = STATISTICS_SCALES
        return torch.cat([class_scale * classes, feature_scale * inputs], dim=1)
