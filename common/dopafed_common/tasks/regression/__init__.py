"""Regression: each example has one number, within a range that the study declares.

The model's sigmoid gives the number's place in that range. The statistics hold a histogram. Its median is the model's
first guess, and its spread scales the errors and the step, so the recipe is the same at any scale. Clipping then makes
the loss Huber's. bench/regression.py chose the constants.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from scipy.special import logit

from dopafed_common.data.categories import Target
from dopafed_common.data.column_values import round_range
from dopafed_common.data.listing import Listing
from dopafed_common.data.meanings import Meanings, Numbers, is_missing
from dopafed_common.data.read_options import NONE, ReadOptions
from dopafed_common.data.records import Record
from dopafed_common.errors import UserError
from dopafed_common.schema import Document, Text, absent
from dopafed_common.tasks.private_scoring import nearest_histogram
from dopafed_common.tasks.regression.metrics import (
    SPREAD,
    STEPS,
    RegressionMetrics,
    Scale,
    probability_of,
    share_of_range,
)
from dopafed_common.tasks.scores import Floats
from dopafed_common.tasks.survival.reading import event_in, is_called_an_event
from dopafed_common.tasks.task import (
    CLASS_WEIGHTS,
    PRIOR,
    Answer,
    Balance,
    Labels,
    Objective,
    Predictor,
    Start,
    Targets,
    Task,
    TaskWords,
)

_BINS, _GROUPS = 16, 5
_QUARTILES_IN_STDS = 1.349
_LOOSE = 8
"""A range that is this many times wider than the labels gets a warning."""
_CONFLICTS = {
    "ordered": "ordered: a number has its order already; remove it",
    "balance": "training.balance: a number has no rare classes; remove it",
    "distillation": "distillation: teachers vote for a class, so regression cannot distil",
}
_End = Annotated[float, Field(ge=-1e15, le=1e15)]


class RegressionKeys(Document):
    """What a study declares of its number."""

    range: Annotated[list[_End] | None, Field(min_length=2, max_length=2, exclude_if=absent)] = None
    """For regression, the lowest and the highest value, such as `[0, 100]`. Every prediction lies within it. It is
    required, but a simulation can take it from the data, which ε does not cover."""
    measured_in: Annotated[Text | None, Field(exclude_if=absent)] = None
    """For regression, the number's unit. It is shown with every figure, and nothing is converted."""


class _NumbersWithoutEvents(Numbers):
    """Refuses times to an event, whose censoring a regression would ignore."""

    def check_unused(self, column: str, cells: Callable[[], Sequence[str]], path: Path) -> None:
        if self._options.event_column == NONE or not is_called_an_event(column):
            return
        given = [cell for cell in cells() if not is_missing(cell)]
        # R's survival package writes 1 and 2.
        if 2 * sum(event_in(cell) is not None or cell == "2" for cell in given) > len(given):
            raise UserError(
                f"{path} has the column {column!r}, which looks like an event and is not used. If the labels are times "
                "until it, a regression would take censored patients for events, so give --task survival. If they are "
                "not, give --event-column none."
            )


class RegressionLabels(Labels):
    """A label is a number, as people and spreadsheets write it."""

    default_classes = ("value",)

    def __init__(self, keys: RegressionKeys, scale: Scale) -> None:
        self._range, self._scale = keys.range, scale
        self.undeclared = None if keys.range else "range = [0, 100]"

    def problem(self, classes: Sequence[str]) -> str | None:
        return 'classes: should be the name of the one number, such as ["age"]' if len(classes) != 1 else None

    def meanings(self, reading: ReadOptions, classes: Sequence[str] | None, is_workbook: bool) -> Meanings:
        return _NumbersWithoutEvents(reading, self._range, self._scale.unit, is_workbook)

    def list_examples(self, *arguments: Any, **options: Any) -> Listing:
        found = super().list_examples(*arguments, **options)
        values = _values(found.records)
        if not self._range or len(values) < 2 or _LOOSE * np.ptp(values) >= self._scale.span:
            return found
        caution = (
            f"The labels lie between {values.min():g} and {values.max():g}, a small part of the study's range. "
            "Check their unit. A model learns less in a range that is far too wide."
        )
        return replace(found, cautions=[*found.cautions, caution])

    def targets(self, records: Sequence[Record], classes: Sequence[str], source: Path) -> list[Target]:
        return np.rint((_values(records) - self._scale.low) / self._scale.span * STEPS).astype(int).tolist()

    def groups(self, records: Sequence[Record], listing: Listing, classes: Sequence[str]) -> dict[str, list[Record]]:
        labelled = [record for record in records if record.label]
        if not labelled:
            return {}
        values = _values(labelled)
        first, last = round_range(values)
        edges = np.linspace(first, last, _GROUPS + 1)
        places = np.digitize(values, edges[1:-1])
        return {
            f"{low:.10g} to {high:.10g}": list(itertools.compress(labelled, places == place))
            for place, (low, high) in enumerate(itertools.pairwise(edges))
        }

    def infer(self, records: Sequence[Record], listing: Listing, reading: ReadOptions) -> dict[str, Any]:
        name = reading.label_column if reading.label_column != NONE else None
        return {"classes": [name] if name else list(self.default_classes), "range": round_range(_values(records))}

    def about_inferred(self, taken: Mapping[str, Any]) -> str:
        if "range" not in taken:
            return ""
        low, high = taken["range"]
        return f"The range {low:g} to {high:g} is read from the data, which ε does not cover. See --range."

    def columns(self, records: Sequence[Record], classes: Sequence[str], source: Path) -> list[Sequence[str]]:
        return [["label"], *([f"{value:.17e}"] for value in _values(records))]


class RegressionObjective(Objective):
    """The cross-entropy between a sigmoid and the number's place in the range. The statistics are a histogram."""

    clip: float = 0.5
    knee = 0.5
    """The error at which a gradient reaches the bound, in spreads."""
    step = 0.2
    """The scale of the step, for each spread of the targets' logits."""
    buffers = PRIOR, SPREAD, CLASS_WEIGHTS

    def output_targets(self, target: Targets, outputs: int) -> Floats:
        return np.full(outputs, probability_of(np.clip(np.sum(target) / STEPS, 0, 1)))

    def counts(self, target: Targets, classes: int) -> Floats:
        return np.eye(_BINS)[min(int(target) * _BINS // STEPS, _BINS - 1)]

    def start(self, counts: Floats, noise: float, balance: Balance | None) -> Start:
        # What the noise could hide is spread evenly over the range.
        below = np.pad((nearest_histogram(counts, counts.sum().clip(0)) + noise / _BINS + 1e-9).cumsum(), (1, 0))
        quartiles = np.interp([0.25, 0.5, 0.75], below / below[-1], np.linspace(0, 1, _BINS + 1))
        logits = logit(probability_of(quartiles))
        spread = np.ptp(quartiles, keepdims=True) / _QUARTILES_IN_STDS
        buffers = {PRIOR: logits[1:2], SPREAD: spread, CLASS_WEIGHTS: self.clip / (self.knee * spread)}
        return Start(buffers, step_scale=self.step * float(np.ptp(logits)) / _QUARTILES_IN_STDS)


@dataclass(frozen=True)
class RegressionPredictor(Predictor):
    """Answers with the number, in the study's unit."""

    scale: Scale

    def values(self, probabilities: Any) -> Any:
        return self.scale.value(share_of_range(probabilities))

    def answer(self, outputs: NDArray[np.float32], classes: Sequence[str]) -> Answer:
        value = float(self.values(outputs.astype(float))[0])
        decimals = max(0, 3 - math.floor(math.log10(self.scale.span)))
        details = {"measured_in": self.scale.unit} if self.scale.unit else {}
        return Answer(f"{value:.{decimals}f}", {classes[0]: value}, details)


def make_task(keys: RegressionKeys) -> Task:
    """Return regression over a study's range. Until one is declared, the range is 0 to 1."""
    low, high = keys.range or (0.0, 1.0)
    if not low < high:
        raise ValueError("range: should be the lowest value and then the highest, such as [0, 100]")
    scale = Scale(low, high - low, keys.measured_in)
    unit = f" {scale.unit}" if scale.unit else ""
    return Task(
        name="regression",
        spelling={"task": "regression", **keys.model_dump()},
        labels=RegressionLabels(keys, scale),
        objective=RegressionObjective(),
        metrics=RegressionMetrics(scale),
        predictor=RegressionPredictor(scale),
        words=TaskWords(
            classes="Values",
            facts=lambda classes: {"Number": f"{classes[0]}, from {low:g} to {high:g}{unit}"},
            decision="The output is the number itself, in the study's unit.",
            counted="a histogram of the number",
            evaluated="errors",
            typical="the model explains half of the variance, and the numbers spread over the range",
            answers="values",
            verb="Measure",
            effect="the logit of the number's place in its range",
        ),
        conflicts=_CONFLICTS,
    )


def _values(records: Sequence[Record]) -> Floats:
    return np.array([float(str(record.label)) for record in records if record.label])
