"""Made-up clinical tables, and a quick trainer for models of columns alone."""

import csv
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dopafed.simulation.comparison.data import ComparisonData
from dopafed.simulation.comparison.training import Trainer
from dopafed_client.contributions.gradients import clipped_by_group
from dopafed_common.models.model import load_weights
from dopafed_common.models.networks import build
from dopafed_common.study.terms import Terms


class Chart(NamedTuple):
    """A made-up cohort. A third of its columns matter, and a tenth of the values are missing."""

    patients: int
    columns: int
    events: float
    """The share of the patients whose event is seen."""

    @property
    def names(self) -> list[str]:
        return [f"column {number}" for number in range(self.columns)]

    def write(self, path: Path, seed: int = 0) -> Path:
        """Write the table. The columns are in turn a normal number, a skewed one, a rare mark and a stage."""
        random = np.random.default_rng(seed)
        hidden = 0.5 * random.normal(size=(self.patients, 1)) + 0.87 * random.normal(size=(self.patients, self.columns))
        kinds = (
            (lambda z: 60 + 12 * z),
            (lambda z: np.exp(0.7 * z)),
            (lambda z: z > 1.2),
            (lambda z: z.clip(-1.5, 1.5) // 1),
        )
        values = np.column_stack([kinds[number % 4](own) for number, own in enumerate(hidden.T)]).astype(float)
        weights = random.normal(size=self.columns) * (np.arange(self.columns) % 3 == 0)
        scores = (values - values.mean(axis=0)) / values.std(axis=0) @ weights
        scores /= scores.std()
        times, lost = (
            (random.exponential(size=self.patients) / np.exp(scores)) ** (1 / 1.3),
            random.random(self.patients),
        )
        lost *= np.quantile(times / lost, self.events)
        with path.open("w", newline="") as file:
            rows = csv.writer(file)
            rows.writerow(["patient", "split", "years", "event", *self.names])
            for number, own in enumerate(values):
                cells = [f"stage {value:g}" if place % 4 == 3 else f"{value:.4g}" for place, value in enumerate(own)]
                cells = [cell if random.random() > 0.1 else "" for cell in cells]
                time, has_event = min(times[number], lost[number]), times[number] <= lost[number]
                rows.writerow([f"p{number}", "train", f"{time:.4e}", int(has_event), *cells])
        return path


class _AllAtOnce:
    """The training contribution of patients with one row each, computed for them all together."""

    def __init__(self, compared: ComparisonData, terms: Terms) -> None:
        self._terms, self._network = terms, build(terms.model, terms.outputs)
        self._inputs = compared.cohort.inputs.numpy()
        self._targets = compared.cohort.targets(terms.model.task, terms.outputs)
        self._groups = terms.model.parameter_groups(terms.outputs)

    def take_query(self, query: bytes) -> None:
        load_weights(self._network, query)

    def vectors(self, chosen: NDArray[np.intp]) -> Iterator[NDArray[np.float64]]:
        gradients = self._network.closed_form().gradients(self._inputs[chosen], self._targets(chosen))
        yield clipped_by_group(gradients, self._groups, self._terms.stage("training").bound)


def quick_trainer(compared: ComparisonData, terms: Terms, trainer: Trainer | None = None) -> Trainer:
    """Return `compare`'s trainer with the same gradients, which it takes a hundred times as quickly."""
    trainer = trainer or compared.trainer(terms)
    trainer._gradients = _AllAtOnce(compared, terms)
    return trainer
