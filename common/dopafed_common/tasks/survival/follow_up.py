"""A study's spans of time, and the forms that a patient's follow-up takes in them.

A model gives a *hazard* for each span: the probability of the event in it, for a patient who has reached its start.
Within a span the rate is taken as constant, so the survival curve is known at any time up to the last span's end.

A target is two whole numbers: the time in *ticks*, and 1 for an event or 0 for censoring.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dopafed_common.tasks.scores import Floats
from dopafed_common.tasks.task import Targets

_TICKS, _MAX_TICKS = 2**30, 2**52
"""The last span ends after so many ticks. Later times keep their order, which the C-index needs."""


@dataclass(frozen=True)
class FollowUp:
    """The ends of the spans, the times at which a model is scored, and their unit."""

    spans: tuple[float, ...]
    horizons: tuple[float, ...]
    unit: str

    @cached_property
    def edges(self) -> Floats:
        """The start of the first span, and then the end of each."""
        return np.array([0, *self.spans], float)

    @cached_property
    def edge_ticks(self) -> NDArray[np.int64]:
        return self.ticks(self.edges)

    @property
    def quarters(self) -> list[float]:
        """The end of each quarter of the list of spans. With few spans, some are the same."""
        return [self.spans[max(0, len(self.spans) * quarter // 4 - 1)] for quarter in (1, 2, 3, 4)]

    def ticks(self, times: Any) -> NDArray[np.int64]:
        """Return times as targets have them."""
        return np.rint(np.minimum(np.asarray(times) / self.spans[-1] * _TICKS, _MAX_TICKS)).astype(np.int64)

    def in_words(self, time: float) -> str:
        """Return a time with its unit."""
        return f"{time:.10g} {self.unit}"

    def survival(self, hazards: Any, times: Sequence[float]) -> Any:
        """Return examples × times, for an array or a tensor of hazards that is examples × spans."""
        passed = ((np.array(times) - self.edges[:-1, None]) / np.diff(self.edges)[:, None]).clip(0, 1)
        exponents = passed if isinstance(hazards, np.ndarray) else hazards.new_tensor(passed)
        return ((1 - hazards)[..., None] ** exponents).prod(-2)


def ending_of(target: Targets, end_ticks: NDArray[np.int64]) -> int:
    """Return a patient's cell in a life table whose intervals have these ends.

    The table has the events of each interval, then those censored in each, and last those who outlast them all.
    """
    ticks, has_event = np.resize(target, 2)
    count, interval = len(end_ticks), int(np.searchsorted(end_ticks, ticks, side="left" if has_event else "right"))
    if interval == count:
        return 2 * count
    return interval if has_event else count + interval


def life_table(cells: Floats) -> tuple[Floats, Floats, Floats]:
    """Return each interval's events, its censored patients, and those who outlast it, along the last axis."""
    count = cells.shape[-1] // 2
    events, censored = cells[..., :count], cells[..., count : 2 * count]
    return events, censored, cells.sum(axis=-1, keepdims=True) - (events + censored).cumsum(axis=-1)


def at_risk(cells: Floats) -> Floats:
    """Return how many were at risk in each interval. One who is censored in it counts half, as in any life table."""
    events, censored, later = life_table(cells)
    return events + censored / 2 + later


def survival_of(cells: Floats) -> Floats:
    """Return the Kaplan-Meier estimate at each interval's end. Noisy counts may take it outside 0 to 1."""
    return (1 - life_table(cells)[0] / at_risk(cells).clip(1)).cumprod(axis=-1)
