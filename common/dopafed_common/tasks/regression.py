"""Each example has one number, within a range that the study declares.

The model's sigmoid gives the number's place in that range. The statistics hold a histogram. Its median is the model's
first guess, and its spread scales the errors and the step, so the recipe is the same at any scale. Clipping then makes
the loss Huber's. bench/regression.py chose the constants.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, logit

from dopafed_common.data.categories import Target
from dopafed_common.data.example_types import Scope
from dopafed_common.data.headers import Headers
from dopafed_common.data.listing import Listing, label_file, list_examples
from dopafed_common.data.meanings import Meanings, Numbers
from dopafed_common.data.read_options import NONE, ReadOptions
from dopafed_common.data.records import Layout, Record
from dopafed_common.privacy.exact import Link
from dopafed_common.tasks.errors import ErrorTally
from dopafed_common.tasks.figures import Figures
from dopafed_common.tasks.private_scoring import nearest_histogram
from dopafed_common.tasks.task import CLASS_WEIGHTS, PRIOR, Balance, Buffers, Outcomes, Task, TaskWords
from dopafed_common.tasks.weighted import ratio

if TYPE_CHECKING:
    from torch import Tensor

_STEPS = 2**30
"""A target is a whole number of these parts of the range."""
_MARGIN = 0.05
"""The range ends this far from a sigmoid's 0 and 1, which no logit reaches."""
_BINS, _GROUPS, _PLOTTED = 16, 5, 10
_QUARTILES_IN_DEVIATIONS = 1.349
_SPREAD = "spread"
_LOOSE = 8


class Regression(Task):
    name = "regression"
    study_format = 5
    conflicts = MappingProxyType(
        {
            "ordered": "ordered: a number has its order already; remove it",
            "balance": "training.balance: a number has no rare classes; remove it",
            "distillation": "distillation: teachers vote for a class, so regression cannot distil",
        }
    )
    default_classes = ("value",)
    link: Link = "sigmoid"
    clip = 0.5
    knee = 0.5
    """The error at which a gradient reaches the bound, in spreads."""
    step = 0.2
    """For each spread of the targets' logits."""
    starts_from_shares = True
    own_buffers = _SPREAD, CLASS_WEIGHTS
    measures = "mae", "rmse", "r2"
    words = TaskWords(
        classes="Values",
        in_review="Number",
        decision="The output is the number itself, in the study's unit.",
        counted="a histogram of the number",
        tallied="errors",
        typical="the model explains half of the variance, and the numbers spread over the range",
        answers="values",
    )

    def __init__(self, bounds: Sequence[float] | None = None, unit: str | None = None) -> None:
        self._bounds, self._unit = bounds, unit
        self._low, self._span = (bounds[0], bounds[1] - bounds[0]) if bounds else (0.0, 1.0)
        declared = {"task": self.name, "range": bounds and list(bounds), "measured_in": unit}
        self.spelling = {key: value for key, value in declared.items() if value}

    def declared(self, keys: Mapping[str, Any]) -> Task:
        super().declared({key: value for key, value in keys.items() if key not in ("range", "measured_in")})
        bounds = keys.get("range")
        if bounds and not bounds[0] < bounds[1]:
            raise ValueError("range: should be the lowest value and then the highest, such as [0, 100]")
        return Regression(bounds, keys.get("measured_in"))

    def problem(self, classes: Sequence[str]) -> str | None:
        return 'classes: should be the name of the one number, such as ["age"]' if len(classes) != 1 else None

    @property
    def undeclared(self) -> str | None:
        return None if self._bounds else "range = [0, 100]"

    def facts(self, classes: Sequence[str]) -> dict[str, str]:
        unit = f" {self._unit}" if self._unit else ""
        return {"Number": f"{classes[0]}, from {self._low:g} to {self._low + self._span:g}{unit}"}

    def survey(
        self,
        data: Path,
        reading: ReadOptions,
        classes: Sequence[str] | None,
        scope: Scope,
        extra_column: str | None = None,
        headers: Headers | None = None,
    ) -> Listing:
        table = label_file(data)
        numbers = Numbers(reading, self._bounds, self._unit, table is not None and table.suffix.lower() == ".xlsx")
        found = list_examples(
            data, reading, multi_label=False, extra_column=extra_column, scope=scope, meanings=numbers, headers=headers
        )
        values, cautions = _values(found.records), list(found.cautions)
        if self._bounds and len(values) > 1 and _LOOSE * np.ptp(values) < self._span:
            cautions.append(
                f"The labels lie between {values.min():g} and {values.max():g}, a small part of the study's range. "
                "Check their unit. A model learns less in a range that is far too wide."
            )
        return replace(found, problems=[*found.problems, *numbers.warnings()], cautions=cautions)

    def meanings(self, reading: ReadOptions, classes: Sequence[str], layout: Layout) -> Meanings:
        return Numbers(reading, self._bounds, self._unit, layout.is_workbook)

    def read_from(self, records: Sequence[Record], listing: Listing, reading: ReadOptions) -> dict[str, Any]:
        name = reading.label_column if reading.label_column != NONE else None
        return {"classes": [name] if name else list(self.default_classes), "range": _round_range(_values(records))}

    def grouped(self, records: Sequence[Record], listing: Listing, classes: Sequence[str]) -> dict[str, list[Record]]:
        labelled = [record for record in records if record.label]
        if not labelled:
            return {}
        first, last = _round_range(values := _values(labelled))
        edges = np.linspace(first, last, _GROUPS + 1)
        places = np.digitize(values, edges[1:-1])
        return {
            f"{low:.10g} to {high:.10g}": list(itertools.compress(labelled, places == place))
            for place, (low, high) in enumerate(itertools.pairwise(edges))
        }

    def targets(self, records: Sequence[Record], classes: Sequence[str], source: Path) -> list[Target]:
        return np.rint((_values(records) - self._low) / self._span * _STEPS).astype(int).tolist()

    def label_columns(
        self, records: Sequence[Record], classes: Sequence[str], source: Path
    ) -> tuple[Sequence[str], list[list[str]]]:
        return ["label"], [[f"{value:.17e}"] for value in _values(records)]

    def surveyed(self, classes: Sequence[str]) -> Sequence[str]:
        edges = self._low + self._span * np.linspace(0, 1, _PLOTTED + 1)
        return [f"{classes[0][:400]} {low:.10g} to {high:.10g}" for low, high in itertools.pairwise(edges)]

    def survey_row(self, target: NDArray[np.int64], classes: int) -> NDArray[np.float64]:
        return np.eye(_PLOTTED)[min((int(target) + 1) * _PLOTTED // _STEPS, _PLOTTED - 1)]

    def wanted(self, target: NDArray[np.int64], classes: int) -> NDArray[np.float64]:
        return np.full(classes, _inside(np.clip(np.sum(target) / _STEPS, 0, 1)))

    def probabilities(self, logits: "Tensor") -> "Tensor":
        return logits.sigmoid()

    def counts(self, target: NDArray[np.int64], classes: int) -> NDArray[np.float64]:
        return np.eye(_BINS)[min(int(target) * _BINS // _STEPS, _BINS - 1)]

    def counted(self, classes: int) -> int:
        return _BINS

    def shares(self, counts: NDArray[np.float64], noise: float) -> NDArray[np.float64]:
        """The quartiles, as shares of the range. What the noise could hide is spread evenly over it."""
        below = np.pad((nearest_histogram(counts, counts.sum().clip(0)) + noise / _BINS + 1e-9).cumsum(), (1, 0))
        return np.interp([0.25, 0.5, 0.75], below / below[-1], np.linspace(0, 1, _BINS + 1))

    def buffers_in_training(self, shares: NDArray[np.float64], balance: Balance | None) -> Buffers:
        spread = np.ptp(shares, keepdims=True) / _QUARTILES_IN_DEVIATIONS
        return {PRIOR: logit(_inside(shares[1:2])), _SPREAD: spread, CLASS_WEIGHTS: self.clip / (self.knee * spread)}

    def step_scale(self, shares: NDArray[np.float64]) -> float:
        return self.step * float(np.ptp(logit(_inside(shares)))) / _QUARTILES_IN_DEVIATIONS

    def answers(self, probabilities: Any) -> Any:
        return self._low + self._span * _share(probabilities)

    def written(self, answer: float) -> str:
        return f"{answer:.7g}"

    def support(self, probabilities: NDArray[np.float64], whole: NDArray[np.float64]) -> float:
        return -float(abs(probabilities - whole).sum())

    def labels(self, outcomes: Outcomes, classes: Sequence[str]) -> list[str]:
        decimals = max(0, 3 - math.floor(math.log10(self._span)))
        return [f"{value:.{decimals}f}" for value in self.answers(outcomes[:, 0].astype(float))]

    def tally(self, classes: int, classifiers: int, *, counts_answers: bool = True) -> ErrorTally:
        return ErrorTally(self._low, self._span, self._unit)

    def tallied(
        self, tally: ErrorTally, outcome: Outcomes, target: NDArray[np.int64], fixed: Buffers
    ) -> NDArray[np.float64]:
        return tally.of_example(_share(outcome[0]), int(target) / _STEPS)

    def tally_for(self, tally: ErrorTally, fixed: Buffers) -> ErrorTally:
        return replace(tally, guess=float(_share(expit(fixed[PRIOR][0]))), spread=float(fixed[_SPREAD][0]))

    def score(
        self, outcomes: Outcomes, targets: Sequence[Target], classes: Sequence[str], source: str, ordered: bool = False
    ) -> Figures:
        shares = np.array(targets, float) / _STEPS
        found = self.weighted_scores(outcomes, _inside(shares)[:, None], np.ones((1, len(shares))))
        true, predicted = self._low + self._span * shares, self.answers(outcomes[:, 0].astype(float))
        groups = np.array_split(np.argsort(true, kind="stable"), min(_PLOTTED, len(true)))
        known: dict[str, Any] = {key: float(value) for key, (value,) in found.items() if np.isfinite(value)}
        return Figures(
            source=source,
            images=len(true),
            **known,
            measured_in=self._unit,
            constant_guess={"mae": float(np.abs(true - np.median(true)).mean()), "rmse": float(true.std()), "r2": 0.0},
            plot=[
                [
                    float(true[one].mean()),
                    float(predicted[one].mean()),
                    *np.quantile(predicted[one], [0.1, 0.9]).tolist(),
                ]
                for one in groups
            ],
        )

    def weighted_scores(
        self, outcomes: Outcomes, wanted: NDArray[np.float64], weights: NDArray[np.float64]
    ) -> dict[str, NDArray[np.float64]]:
        true, total = self._span * (_share(wanted[:, 0]) - _share(wanted[0, 0])), weights.sum(axis=1)
        errors = self._span * (_share(outcomes[:, 0].astype(float)) - _share(wanted[:, 0]))
        mae, square, mean, second = (ratio(weights @ one, total) for one in (abs(errors), errors**2, true, true**2))
        return {"mae": mae, "rmse": np.sqrt(square), "r2": 1 - ratio(square, second - mean**2)}

    def usual_logits(self, wanted: NDArray[np.float64]) -> NDArray[np.float64]:
        return logit(wanted.mean(axis=0))

    def error_weight(self, wanted: NDArray[np.float64]) -> float:
        return 0.5 / max(float(wanted.var()), 1e-9)


def _inside(share: Any) -> Any:
    return _MARGIN + (1 - 2 * _MARGIN) * share


def _share(probabilities: Any) -> Any:
    return ((probabilities - _MARGIN) / (1 - 2 * _MARGIN)).clip(0, 1)


def _values(records: Sequence[Record]) -> NDArray[np.float64]:
    return np.array([float(str(record.label)) for record in records if record.label])


def _round_range(values: NDArray[np.float64]) -> list[float]:
    digits = 1 - math.ceil(math.log10(np.ptp(values) or abs(values[0]) or 1))
    step = 10.0**-digits
    low, high = (
        round(math.floor(values.min() / step) * step, digits),
        round(math.ceil(values.max() / step) * step, digits),
    )
    return [float(min(low, values.min())), float(max(high, values.max(), low + step))]
