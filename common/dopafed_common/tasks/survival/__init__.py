"""Survival: each example has a time, at which it either had the event or was censored.

Cox's partial likelihood compares patients with each other, so it cannot be clipped by patient. The model has a logistic
hazard for each of the study's spans of time instead. All the spans share one score, and each has its own bias. The
statistics give a constant rate of events, from which the biases start. `follow_up` has the spans, `reading` the cells,
`metrics` and `counts` the exact and the private scores, and `curves` a survey. bench/survival.py chose the constants.
"""

import decimal
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, Field

from dopafed_common.data.categories import Target
from dopafed_common.data.listing import Listing
from dopafed_common.data.meanings import Meanings
from dopafed_common.data.read_options import ReadOptions
from dopafed_common.data.records import Record
from dopafed_common.data.units import DAYS, unit_key
from dopafed_common.errors import UserError
from dopafed_common.schema import Document, Text, absent
from dopafed_common.tasks.scores import Floats
from dopafed_common.tasks.survival.follow_up import FollowUp
from dopafed_common.tasks.survival.metrics import SurvivalMetrics
from dopafed_common.tasks.survival.reading import UNKNOWN_UNIT, Times, own_unit, parsed_label
from dopafed_common.tasks.task import (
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

_SPANS = 8
_ROUNDED, _ROUNDED_UP = decimal.Context(prec=2), decimal.Context(prec=2, rounding=decimal.ROUND_CEILING)
_CONFLICTS = {
    "ordered": "ordered: survival has no grades; remove it",
    "balance": "training.balance: survival has no classes; remove it",
    "distillation": "distillation: teachers vote for a class, so survival cannot distil",
}
_METHODS = {
    "survey": " Kaplan-Meier curves were computed from noisy life tables, and groups were compared by a log-rank test "
    "whose variance includes the noise.",
    "training": " The model gave a logistic hazard for each span of time, from one score and a bias for each span. A "
    "censored patient counted as at risk in each span whose middle they had reached.",
    "evaluation": " They came from a life table in groups of predicted risk, and took censoring as independent of it.",
}


def _rising(times: list[float]) -> list[float]:
    if any(later <= earlier for earlier, later in itertools.pairwise(times)):
        raise ValueError("should be in rising order, with no time twice")
    return times


_Times = Annotated[list[Annotated[float, Field(ge=1e-6, le=1e9)]], AfterValidator(_rising)]


class SurvivalKeys(Document):
    """What a study declares of its follow-up."""

    spans: Annotated[Annotated[_Times, Field(min_length=1, max_length=32)] | None, Field(exclude_if=absent)] = None
    """For survival, the ends of up to 32 spans of time, such as `[1, 2, 3, 5, 8]`. Each has a hazard of its own, so
    choose about eight with equally many events. It is required, but a simulation can take it from the data."""
    horizons: Annotated[Annotated[_Times, Field(min_length=1, max_length=5)] | None, Field(exclude_if=absent)] = None
    """For survival, up to five times at which the model is scored. The risk is that by the last. By default they are
    the ends of the spans that lie a quarter, a half and three quarters along their list."""
    measured_in: Annotated[Text | None, Field(exclude_if=absent)] = None
    """For regression, the number's unit, which is only shown. For survival it is required, and is `days`, `weeks`,
    `months` or `years`. Each hospital's times are converted to it."""


class SurvivalLabels(Labels):
    """A label is a time and whether it ended in the event."""

    default_classes = ("event",)

    def __init__(self, keys: SurvivalKeys, follow_up: FollowUp) -> None:
        self._keys, self._follow_up = keys, follow_up
        if not keys.spans:
            self.undeclared = "spans = [1, 2, 3, 5, 8]"
        elif not keys.measured_in:
            self.undeclared = 'measured_in = "years"'

    def problem(self, classes: Sequence[str]) -> str | None:
        return 'classes: should be the name of the one event, such as ["death"]' if len(classes) != 1 else None

    def meanings(self, reading: ReadOptions, classes: Sequence[str] | None, is_workbook: bool) -> Meanings:
        return Times(reading, self._keys.measured_in, is_workbook)

    def list_examples(self, data: Path, reading: ReadOptions, *arguments: Any, **options: Any) -> Listing:
        found = super().list_examples(data, reading, *arguments, **options)
        unit = own_unit(found.layout.finding_columns, reading)
        if unit or self._keys.measured_in == UNKNOWN_UNIT:
            return replace(found, notes=[*found.notes, *[f"The times are read in {unit}."] * bool(unit)])
        taken = f"in {self._keys.measured_in}" if self._keys.measured_in else "in whatever unit a study declares"
        caution = f"Nothing says which unit the times are in, so they are taken to be {taken}. See --time-unit."
        return replace(found, cautions=[*found.cautions, caution])

    def targets(self, records: Sequence[Record], classes: Sequence[str], source: Path) -> list[Target]:
        times, events = _follow_ups(records)
        return list(zip(self._follow_up.ticks(times).tolist(), events.astype(int).tolist(), strict=True))

    def blank(self, classes: int) -> Targets:
        return np.array([0, 1])

    def groups(self, records: Sequence[Record], listing: Listing, classes: Sequence[str]) -> dict[str, list[Record]]:
        labelled = [record for record in records if record.label]
        _, events = _follow_ups(labelled)
        return {
            "event": list(itertools.compress(labelled, events)),
            "censored": list(itertools.compress(labelled, ~events)),
        }

    def infer(self, records: Sequence[Record], listing: Listing, reading: ReadOptions) -> dict[str, Any]:
        unit = own_unit(listing.layout.finding_columns, reading) or UNKNOWN_UNIT
        spans = self._keys.spans or _even_spans(records, listing, max(self._keys.horizons or [0]))
        return {"classes": list(self.default_classes), "spans": spans, "measured_in": unit}

    def about_inferred(self, taken: Mapping[str, Any]) -> str:
        if "spans" not in taken:
            return ""
        ends = ", ".join(f"{end:g}" for end in taken["spans"])
        return f"The spans of time end at {ends}. They are read from the data, which ε does not cover. See --spans."

    def columns(self, records: Sequence[Record], classes: Sequence[str], source: Path) -> list[Sequence[str]]:
        unit = unit_key(self._follow_up.unit)
        rows = ([f"{time:.17e}", str(int(event))] for time, event in zip(*_follow_ups(records), strict=True))
        return [[unit if unit in DAYS else "time", "event"], *rows]


def _follow_ups(records: Sequence[Record]) -> tuple[Floats, NDArray[np.bool_]]:
    found = np.array([parsed_label(record.label) for record in records], float).reshape(-1, 2)
    return found[:, 0], found[:, 1] > 0


def _even_spans(records: Sequence[Record], listing: Listing, horizon: float) -> list[float]:
    """Return round ends of spans with about equally many events. The last has them all, and the last horizon."""
    times, events = _follow_ups([record for record in records if record.split != "test"])
    seen = times[events & (times > 0)]
    if not len(seen):
        raise UserError(f"No patient who trains in {listing.source} has had the event. Check --event-column.")
    last = float(_ROUNDED_UP.create_decimal(repr(max(float(seen.max()), horizon))))
    ends = {float(_ROUNDED.create_decimal(end)) for end in np.quantile(seen, np.arange(1, _SPANS) / _SPANS)}
    return [*sorted(end for end in ends if end < last), last]


@dataclass(frozen=True)
class SurvivalObjective(Objective):
    """The cross-entropy of each span in which a patient was at risk. The statistics are the events and the time."""

    follow_up: FollowUp
    clip = 0.5
    shares_score = True
    buffers = (PRIOR,)

    def outputs(self, classes: int) -> int:
        return len(self.follow_up.spans)

    def output_targets(self, target: Targets, outputs: int) -> Floats:
        edges, (ticks, has_event) = self.follow_up.edge_ticks, np.resize(target, 2)
        if has_event:
            return np.where(np.maximum(ticks, 1) > edges[:-1], ticks <= edges[1:], np.nan)
        return np.where(2 * ticks >= edges[:-1] + edges[1:], 0.0, np.nan)

    def counts(self, target: Targets, classes: int) -> Floats:
        """Return the share of the spans that a patient was followed for, and the rest, if censored and if not."""
        end, (ticks, has_event) = self.follow_up.edge_ticks[-1], np.resize(target, 2)
        share = min(max(ticks / end, 0), 1)
        return np.kron(np.eye(2)[int(bool(has_event) and ticks <= end)], [share, 1 - share])

    def start(self, counts: Floats, noise: float, balance: Balance | None) -> Start:
        events, followed = max(counts[2:].sum(), noise, 1), max(counts[::2].sum(), noise, 1)
        edges = self.follow_up.edges
        expected = (events / followed * np.diff(edges) / edges[-1]).clip(1e-4, 2)
        return Start({PRIOR: np.log(np.expm1(expected))})


@dataclass(frozen=True)
class SurvivalPredictor(Predictor):
    """Answers with the risk by the last horizon, and with the survival at each horizon and each span's end."""

    follow_up: FollowUp
    style = ".6f"

    @property
    def _times(self) -> list[float]:
        return sorted({*self.follow_up.spans, *self.follow_up.horizons})

    def values(self, probabilities: Any) -> Any:
        survival = self.follow_up.survival(probabilities, [self.follow_up.horizons[-1], *self._times])
        first = np.eye(1 + len(self._times))[0]
        is_risk = first if isinstance(survival, np.ndarray) else survival.new_tensor(first)
        return is_risk + (1 - 2 * is_risk) * survival

    def columns(self, classes: Sequence[str]) -> Sequence[str]:
        return ["risk", *(f"survival at {self.follow_up.in_words(time)}" for time in self._times)]

    def answer(self, outputs: NDArray[np.float32], classes: Sequence[str]) -> Answer:
        (values,) = self.values(outputs.astype(float)[None]).tolist()
        horizon = self.follow_up.in_words(self.follow_up.horizons[-1])
        label = f"{values[0]:.1%} risk of {classes[0]} by {horizon}"
        return Answer(label, dict(zip(self.columns(classes), values, strict=True)))


def make_task(keys: SurvivalKeys) -> Task:
    """Return survival over a study's spans. Until those are declared, there is one."""
    spans = keys.spans or [max(keys.horizons or [1.0])]
    follow_up = FollowUp(tuple(spans), (), keys.measured_in or UNKNOWN_UNIT)
    follow_up = replace(follow_up, horizons=tuple(keys.horizons or sorted(set(follow_up.quarters[:3]))))
    if follow_up.horizons[-1] > spans[-1]:
        raise ValueError(f"horizons: should be at most {spans[-1]:g}, where the last of the spans ends")
    if unit_key(follow_up.unit) not in (*DAYS, UNKNOWN_UNIT):
        raise ValueError(f"measured_in: should be one of {', '.join(DAYS)} for survival")
    if np.diff(follow_up.edge_ticks).min() < 1:
        raise ValueError("spans: one is shorter than a billionth of them all; remove it")

    def facts(classes: Sequence[str]) -> dict[str, str]:
        ends, horizons = (", ".join(f"{time:g}" for time in times) for times in (spans, follow_up.horizons))
        return {
            "Survival": f"the time until {classes[0]}, in spans that end at {ends} {follow_up.unit}",
            "Horizons": f"{horizons} {follow_up.unit}",
        }

    return Task(
        name="survival",
        spelling={"task": "survival", **keys.model_dump()},
        labels=SurvivalLabels(keys, follow_up),
        objective=SurvivalObjective(follow_up),
        metrics=SurvivalMetrics(follow_up),
        predictor=SurvivalPredictor(follow_up),
        words=TaskWords(
            classes="Follow-up",
            facts=facts,
            decision="The output is the risk by the last horizon, and then the survival curve: see `output_columns`.",
            counted="the number of events and the time at risk",
            evaluated="a life table by predicted risk",
            typical="a third have the event, and the C-index is about 0.75",
            answers="values",
            verb="Assess",
            effect="the log odds of the hazard",
            methods=_METHODS,
        ),
        conflicts=_CONFLICTS,
    )
