"""What the tasks share whose labels are the names of classes."""

import copy
import itertools
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from dopafed_common.data.categories import Target, classes_of, targets_of, unknown_classes
from dopafed_common.data.example_types import Scope
from dopafed_common.data.headers import Headers
from dopafed_common.data.listing import Listing, list_examples
from dopafed_common.data.read_options import ReadOptions
from dopafed_common.data.records import Record
from dopafed_common.data.text import class_key
from dopafed_common.tasks.confusion import ConfusionTally
from dopafed_common.tasks.task import PRIOR, Buffers, Outcomes, Task
from dopafed_common.tasks.weighted import Floats, Weighted, effective_patients

if TYPE_CHECKING:
    from torch import Tensor

DECISION = "thresholds", "calibration"


class OfClasses(Task):
    measures = "accuracy", "balanced_accuracy", "auc"

    thresholds: Sequence[float | None] | None = None
    """For each class, the probability from which a model names it, if one has been chosen."""
    calibration: Sequence[Sequence[float]] | None = None
    """For each class, a slope and an intercept for its log-odds."""

    def declared(self, keys: Mapping[str, Any]) -> Task:
        super().declared({key: value for key, value in keys.items() if key not in DECISION})
        if not keys:
            return self
        vars(own := copy.copy(self)).update(keys, spelling={**self.spelling, **keys})
        return own

    def problem(self, classes: Sequence[str]) -> str | None:
        if any(own and len(own) != len(classes) for own in (self.thresholds, self.calibration)):
            return "thresholds and calibration: should have an item for each class"
        return "classes: should have at least 2 items" if len(classes) < 2 else None

    def facts(self, classes: Sequence[str]) -> dict[str, str]:
        limits = [f"{name} from {one:.4g}" for name, one in zip(classes, self.thresholds or (), strict=False) if one]
        words = limits + ["the probabilities are recalibrated"] * bool(self.calibration)
        return super().facts(classes) | ({"Decision": "; ".join(words)} if words else {})

    def recalibrated(self, log_odds: "Tensor") -> "Tensor":
        if not self.calibration:
            return log_odds
        slopes, intercepts = log_odds.new_tensor(self.calibration).T
        return slopes * log_odds + intercepts

    @abstractmethod
    def named(self, probabilities: "Tensor") -> "Tensor":
        """`decide`, as the last layer of an export."""

    def tally_for(self, tally: ConfusionTally, fixed: Buffers) -> ConfusionTally:
        return replace(tally, guess=tuple(self.guess(fixed.get(PRIOR), tally.classes).tolist()))

    def survey(
        self,
        data: Path,
        reading: ReadOptions,
        classes: Sequence[str] | None,
        scope: Scope,
        extra_column: str | None = None,
        headers: Headers | None = None,
    ) -> Listing:
        return list_examples(
            data,
            reading,
            classes=classes,
            multi_label=self.multi_label,
            extra_column=extra_column,
            scope=scope,
            headers=headers,
        )

    def unknown(self, records: Sequence[Record], classes: Sequence[str]) -> list[str]:
        return unknown_classes(records, classes)

    def read_from(self, records: Sequence[Record], listing: Listing, reading: ReadOptions) -> dict[str, Any]:
        return {"classes": classes_of(records, listing.columns)}

    def grouped(self, records: Sequence[Record], listing: Listing, classes: Sequence[str]) -> dict[str, list[Record]]:
        spellings = {class_key(name): name for name in [*classes_of(listing.records, listing.columns), *classes]}
        groups: dict[str, list[Record]] = {name: [] for name in spellings.values()}
        for record in records:
            for name in record.names:
                groups[spellings[class_key(name)]].append(record)
        return groups

    def targets(self, records: Sequence[Record], classes: Sequence[str], source: Path) -> list[Target]:
        return targets_of(records, classes, source)

    @abstractmethod
    def decide(self, probabilities: NDArray[np.float32]) -> NDArray[np.bool_]:
        """For each row of probabilities, the classes that the model names."""

    def labels(self, outcomes: Outcomes, classes: Sequence[str]) -> list[str]:
        return ["|".join(itertools.compress(classes, row)) for row in self.decide(outcomes)]

    def guess(self, prior: NDArray[np.floating] | None, classes: int) -> NDArray[np.float32]:
        """The probabilities that a model gives when an image tells it nothing."""
        return np.full(classes, 1 / classes, np.float32)

    def tallied(
        self, tally: ConfusionTally, outcome: Outcomes, target: NDArray[np.int64], fixed: Buffers
    ) -> NDArray[np.float64]:
        return tally.of_image(
            outcome, self.decide(outcome[None])[0], self.guess(fixed.get(PRIOR), len(outcome)), target
        )

    def weighted_scores(
        self, outcomes: Outcomes, wanted: NDArray[np.float64], weights: NDArray[np.float64]
    ) -> dict[str, NDArray[np.float64]]:
        return self.of_weighted(Weighted(wanted, outcomes, self.decide(outcomes), weights))

    @abstractmethod
    def of_weighted(self, weighted: Weighted) -> dict[str, NDArray[np.float64]]: ...

    def leverage(
        self, outcomes: Outcomes, wanted: NDArray[np.float64], patients: NDArray[np.intp]
    ) -> dict[str, tuple[float, float]]:
        own = Weighted(wanted, outcomes, self.decide(outcomes), np.ones((1, len(wanted))))
        is_scored = np.isfinite(own.areas[0])
        if not is_scored.any():
            return {}
        without, having = (effective_patients(1.0 * (wanted[:, is_scored] == side), patients) for side in (0, 1))
        areas, rates, sizes = own.areas[0, is_scored], own.recalls[0, is_scored], having
        if self.multi_label:
            rates, sizes = np.append(rates, own.specificities[0, is_scored]), np.append(having, without)

        def on_mean_rate(room: Floats) -> float:
            return float((room / sizes).max()) / len(rates)

        def on_mean_area(room: Floats) -> float:
            """The patient has one class at most, and so counts among those without each of the others."""
            return float((room / without).sum() + (room / having - room / without).max(initial=0)) / len(areas)

        return {
            "balanced_accuracy": (on_mean_rate(rates), on_mean_rate(1 - rates)),
            "auc": (on_mean_area(areas), on_mean_area(1 - areas)),
        }

    def lacking(self, wanted: NDArray[np.float64], classes: Sequence[str]) -> list[str]:
        return list(itertools.compress(classes, ~(wanted == 1).any(axis=0)))

    @abstractmethod
    def confidence(self, probabilities: NDArray[np.float64], targets: NDArray[np.int64]) -> NDArray[np.float64]:
        """For each image, the log-odds that a model gives its true labels."""
