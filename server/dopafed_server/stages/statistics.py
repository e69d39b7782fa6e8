"""Sums that are asked for several times and averaged, and the statistics stage, which is one of them.

A one-shot release is split into equal rounds, each with new noise, so that a lost round costs only its share.
`Repeated` keeps the mean of the complete rounds. `Statistics` reads from that mean roughly how many patients there are,
their shares of the classes, and where their features lie.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from dopafed_common.inputs.structure_profile import StructureProfile, profile_of
from dopafed_common.privacy.stage import Stage
from dopafed_common.reports.result import Span
from dopafed_common.stages.table import STATISTICS
from dopafed_common.study.guarantee import noise_of_mean
from dopafed_common.study.terms import Terms
from dopafed_common.tasks.task import Start
from dopafed_server.planning.domain import NoisyMean
from dopafed_server.rounds.journal import State


class Repeated:
    """The aggregator of a stage that asks for the same sum in each round."""

    def __init__(
        self, terms: Terms, stage: Stage, state: State, history: Sequence[Span], query: Callable[[], bytes] = bytes
    ) -> None:
        """`history` is the journal's own list, which grows as the rounds go by."""
        self.query = query
        self._terms = terms
        self._stage = stage
        self._history = history
        self._total = state.setdefault(f"{stage.name}.total", np.zeros(stage.dimension))

    def max_patients(self, total: NDArray[np.float64], noise: float, hospitals: set[str]) -> float:
        return math.inf

    def absorb(self, number: int, total: NDArray[np.float64], noise_factor: float = 1.0) -> None:
        self._total += total

    def mean(self) -> tuple[NDArray[np.float64], float] | None:
        """Return the mean of the complete sums and the standard deviation of its noise, or None if there are none."""
        rounds = [span for span in self._complete() for _ in range(span.length)]
        if not rounds:
            return None
        sizes, factors = [len(span.hospitals) for span in rounds], [span.noise_factor for span in rounds]
        return self._total / len(rounds), noise_of_mean(self._terms, self._stage, sizes, factors)

    def _complete(self) -> list[Span]:
        return [span for span in self._history if span.stage == self._stage.name and not span.lost]


class Statistics(Repeated):
    """The statistics' aggregator. With no complete sum, each count is as small as its noise and nothing is centred."""

    def patients(self) -> float:
        """Return the noisy number of patients in all hospitals."""
        return self._terms.model.task.objective.patients(*self._counts())

    def max_patients(self, total: NDArray[np.float64], noise: float, hospitals: set[str]) -> float:
        """Bound the patients behind a sum by its own count, and by the count of the rounds before it."""
        return min(self._upper_count(*self._counts_in(total, noise)), self.max_counted(hospitals))

    def max_counted(self, hospitals: set[str]) -> float:
        """Return how many patients these hospitals have at most. That is infinite if one of them missed a count."""
        complete = self._complete()
        if not complete or not all(hospitals <= set(span.hospitals) for span in complete):
            return math.inf
        return self._upper_count(*self._counts())

    def start(self) -> Start:
        """Return what the noisy counts set in the model and its training."""
        return self._terms.model.task.objective.start(*self._counts(), self._terms.optimiser.balance)

    def feature_sum(self) -> NDArray[np.float64]:
        """Return the noisy sum of the patients' features, up to a factor. It is empty if the study has none."""
        return self._part("features", self._total)

    def mean_descriptor(self) -> NoisyMean | None:
        """Return what the sums say of the patients' features or descriptors, if they have either."""
        return self._noisy_mean("features") or self._noisy_mean("descriptor")

    def mean_field_of_view(self) -> NoisyMean | None:
        """Return what the sums say of the volumes' points on the circle, if they have any."""
        return self._noisy_mean("field_of_view")

    def structure_profile(self) -> StructureProfile | None:
        """Return what the sums say of the structures, if the study asks. With no complete sum it is the usual one."""
        size = STATISTICS.parts(self._terms.design).get("profile")
        if size is None:
            return None
        mean = self._noisy_mean("profile")
        return profile_of(mean.total, mean.noise) if mean else profile_of(np.zeros(size), 1.0)

    def column_histograms(self) -> tuple[NDArray[np.float64], float] | None:
        """Return the input columns' noisy histograms and the standard deviation of a bin, if the study has them."""
        scale = STATISTICS.scales(self._terms.design).get("columns")
        if scale is None:
            return None
        total, noise = self.mean() or (self._total, 1.0)
        return self._part("columns", total) / scale, noise / scale

    def _noisy_mean(self, name: str) -> NoisyMean | None:
        design, mean = self._terms.design, self.mean()
        part = STATISTICS.layout(design).get(name)
        if mean is None or part is None:
            return None
        total, noise = mean
        counts, count_noise = self._counts()
        scale = math.sqrt(part.max_squared_length) * STATISTICS.scales(design)[name]
        patients_noise = design.task.objective.patients(np.zeros_like(counts), count_noise)
        return NoisyMean(self._part(name, total) / scale, noise / scale, self.patients(), patients_noise)

    def _part(self, name: str, total: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return one part of a sum. It is empty if the study has no such part."""
        sizes = STATISTICS.parts(self._terms.design)
        return total[np.repeat(list(sizes), list(sizes.values())) == name]

    def _counts(self) -> tuple[NDArray[np.float64], float]:
        """Return the counts in the mean sum, and the standard deviation of their noise."""
        mean = self.mean()
        if mean is None:
            return self._counts_in(self._total, noise_of_mean(self._terms, self._stage, [len(self._terms.hospitals)]))
        return self._counts_in(*mean)

    def _counts_in(self, total: NDArray[np.float64], noise: float) -> tuple[NDArray[np.float64], float]:
        scale = STATISTICS.scales(self._terms.design)["counts"]
        return self._part("counts", total) / scale, noise / scale

    def _upper_count(self, counts: NDArray[np.float64], noise: float) -> float:
        """Add ten standard deviations to the count, and double it for patients whose files were away at the time."""
        objective = self._terms.model.task.objective
        return 2 * (objective.patients(counts, noise) + 10 * objective.patients(np.zeros_like(counts), noise))
