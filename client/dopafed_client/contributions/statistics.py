"""The statistics stage: a patient's shares of the classes and, if the study needs it, their mean feature."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import one_hot, pad

from dopafed_client.boundary.cohort import Cohort, Places
from dopafed_common.data.classes import PRESENT
from dopafed_common.study.terms import STATISTICS_SCALES, Terms, finding_scales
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
        return self._cohort.means(chosen, self._rows, 64)

    def _rows(self, places: Places) -> NDArray[np.float32]:
        """Each number is a single product, so no kernel can round it by its place in the batch."""
        labels = self._cohort.labels[places]
        if self._terms.model.multi_label:
            count_scale, finding_scale = finding_scales(len(self._terms.classes))
            classes = pad(finding_scale * (labels == PRESENT), (1, 0), value=count_scale)
        else:
            classes = one_hot(labels, len(self._terms.classes)).float()
        if not self._terms.sums_features:
            return classes.numpy()
        class_scale, feature_scale = STATISTICS_SCALES
        return torch.cat([class_scale * classes, feature_scale * self._cohort.inputs[places]], dim=1).numpy()
