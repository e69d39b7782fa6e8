"""The names of a study's classes, and what the two tasks share whose labels are such names."""

import itertools
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, Field

from dopafed_common.data.categories import Target, classes_of, targets_of
from dopafed_common.data.listing import Listing
from dopafed_common.data.meanings import Meanings
from dopafed_common.data.read_options import ReadOptions
from dopafed_common.data.records import Record
from dopafed_common.data.text import class_key
from dopafed_common.schema import Document, Text, absent
from dopafed_common.tasks.task import Answer, Labels, Predictor

if TYPE_CHECKING:
    from torch import Tensor

_Threshold = Annotated[float, Field(gt=0, le=1)]
_Line = Annotated[list[Annotated[float, Field(ge=-1e4, le=1e4)]], Field(min_length=2, max_length=2)]


def distinct(names: list[str]) -> list[str]:
    """Return the names, or raise ValueError if two of them mean the same class."""
    folded = Counter(map(class_key, names))
    repeated = [name for name in names if folded[class_key(name)] > 1]
    if repeated:
        raise ValueError(f"names {repeated[0]!r} more than once")
    return names


Classes = Annotated[list[Text], Field(min_length=1, max_length=1000), AfterValidator(distinct)]


class DecisionKeys(Document):
    """What `calibrate` adds to a finished model."""

    thresholds: Annotated[list[_Threshold | None] | None, Field(max_length=1000, exclude_if=absent)] = None
    """For each class, the probability from which the model names it, if one has been chosen."""
    calibration: Annotated[list[_Line] | None, Field(max_length=1000, exclude_if=absent)] = None
    """For each class, a slope and an intercept for its log-odds."""


@dataclass(frozen=True)
class ClassLabels(Labels):
    """Labels that are matched to the study's classes by their names."""

    keys: DecisionKeys
    multi_label: bool = False
    are_names = True

    def problem(self, classes: Sequence[str]) -> str | None:
        if any(own and len(own) != len(classes) for own in (self.keys.thresholds, self.keys.calibration)):
            return "thresholds and calibration: should have an item for each class"
        return "classes: should have at least 2 items" if len(classes) < 2 else None

    def meanings(self, reading: ReadOptions, classes: Sequence[str] | None, is_workbook: bool) -> Meanings:
        return Meanings(reading.aliases, classes, multi_label=self.multi_label)

    def targets(self, records: Sequence[Record], classes: Sequence[str], source: Path) -> list[Target]:
        return targets_of(records, classes, source)

    def groups(self, records: Sequence[Record], listing: Listing, classes: Sequence[str]) -> dict[str, list[Record]]:
        spellings = {class_key(name): name for name in [*classes_of(listing.records, listing.columns), *classes]}
        groups: dict[str, list[Record]] = {name: [] for name in spellings.values()}
        for record in records:
            for name in record.names:
                groups[spellings[class_key(name)]].append(record)
        return groups

    def infer(self, records: Sequence[Record], listing: Listing, reading: ReadOptions) -> dict[str, Any]:
        return {"classes": classes_of(records, listing.columns)}


@dataclass(frozen=True)
class ClassPredictor(Predictor):
    """Answers with a probability for each class, and with the names of the classes that it decides for."""

    keys: DecisionKeys
    values_key = "probabilities"
    style = ".6f"
    is_exclusive: ClassVar[bool]
    """Whether the probabilities add up to 1, so that each depends on the others."""

    @abstractmethod
    def decide(self, probabilities: NDArray[np.float32]) -> NDArray[np.bool_]:
        """Return which classes the model names, as examples × classes."""

    @abstractmethod
    def decide_in_export(self, probabilities: "Tensor") -> "Tensor":
        """Return what `decide` does, in operations that ONNX has."""

    def answer(self, outputs: NDArray[np.float32], classes: Sequence[str]) -> Answer:
        details: dict[str, Any] = {}
        if self.keys.thresholds:
            details["thresholds"] = dict(zip(classes, self.keys.thresholds, strict=True))
        decision = self._decision(classes)
        if decision:
            details["decision"] = decision
        label = "|".join(itertools.compress(classes, self.decide(outputs[None])[0]))
        return Answer(label, dict(zip(classes, outputs.tolist(), strict=True)), details)

    def further_outputs(self) -> dict[str, Callable[["Tensor"], "Tensor"]]:
        return {"named": self.decide_in_export} if self.keys.thresholds else {}

    def facts(self, subject: str, classes: Sequence[str]) -> dict[str, str]:
        """Return what a review says of the classes, under `subject`, and of any thresholds and recalibration."""
        facts = {subject: ", ".join(classes), "Decision": self._decision(classes)}
        return {key: words for key, words in facts.items() if words}

    def _decision(self, classes: Sequence[str]) -> str:
        thresholds = zip(classes, self.keys.thresholds or (), strict=False)
        words = [f"{name} from {threshold:.4g}" for name, threshold in thresholds if threshold]
        if self.keys.calibration:
            words.append("the probabilities are recalibrated")
        return "; ".join(words)

    def _recalibrated(self, log_odds: "Tensor") -> "Tensor":
        if not self.keys.calibration:
            return log_odds
        slopes, intercepts = log_odds.new_tensor(self.keys.calibration).T
        return slopes * log_odds + intercepts
