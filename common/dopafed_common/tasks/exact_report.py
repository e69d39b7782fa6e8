"""All that is reported of a model on labelled examples at hand: intervals, operating points and subgroups."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dopafed_common.data.categories import Target, columns_of, group_names, groups_of
from dopafed_common.data.example_types import Scope
from dopafed_common.data.listing import Listing
from dopafed_common.data.read_options import ReadOptions
from dopafed_common.data.records import Record, files_of
from dopafed_common.errors import UserError
from dopafed_common.tasks.bootstrap import Resampled, intervals, resampled, weightings
from dopafed_common.tasks.clinical import DrawnBins
from dopafed_common.tasks.figures import AnyScores
from dopafed_common.tasks.of_classes import OfClasses
from dopafed_common.tasks.readings import Asked, Clinical
from dopafed_common.tasks.scores import Scores
from dopafed_common.tasks.subgroups import with_groups
from dopafed_common.tasks.task import Outcomes, Task
from dopafed_common.tasks.weighted import effective_patients, ratio

_RESAMPLES, _BINS, _MAX_CLASSES = 1000, 200, 40


@dataclass(frozen=True)
class Who:
    """Whose the scored examples are."""

    patients: Sequence[str | None] = ()
    column: str | None = None
    groups: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """The places of each group's examples."""


def who_of(
    task: Task,
    listing: Listing,
    records: Sequence[Record],
    reading: ReadOptions,
    classes: Sequence[str],
    scope: Scope,
    by: str | None = None,
    columns: Mapping[str, Any] | None = None,
) -> Who:
    """Scoring needs no ids, so the data is listed again for them, and a fault in them stops nothing.

    A column that `columns` does not declare has its groups from the data. Data that lacks it has none.
    """
    for wanted in ([by] if by else [], []):
        with suppress(UserError):
            again = task.survey(listing.source, reading.offering(wanted), classes, scope)
            owners = {row.path: row.patient for row in again.identified}
            patients = [owners.get(files_of(record.path)[0]) for record in records]
            if not (by and wanted):
                return Who(patients)
            details = {files_of(record.path)[0]: record.details for record in again.records}
            detailed = [replace(record, details=details.get(files_of(record.path)[0], ())) for record in records]
            column = (columns or {}).get(by) or columns_of(detailed, [by])[by]
            found = np.array([groups_of(record, {by: column})[0] for record in detailed])
            return Who(
                patients, by, {name: np.flatnonzero(found == n).tolist() for n, name in enumerate(group_names(column))}
            )
    return Who()


def reported(
    task: Task,
    scores: AnyScores,
    outcomes: Outcomes,
    targets: Sequence[Target],
    classes: Sequence[str],
    who: Who,
    asked: Asked,
) -> AnyScores:
    """`scores` with all the rest. Without ids, each example is taken as a patient of its own."""
    wanted = np.array([task.wanted(target, len(classes)) for target in np.asarray(targets)])
    ids = [patient or place for place, patient in enumerate(who.patients or [None] * len(targets))]
    numbers = {patient: number for number, patient in enumerate(dict.fromkeys(ids))}
    patients = np.array([numbers[patient] for patient in ids])

    def with_intervals(own: AnyScores, places: Sequence[int]) -> AnyScores:
        draws = resampled(task, wanted[places], patients[places], {"": outcomes[places]}, _RESAMPLES)[""]
        count = len(set(patients[places]))
        found = {"intervals": intervals(draws), "patients": 1.0 * count if any(who.patients) else None}
        if isinstance(task, OfClasses) and isinstance(own, Scores) and count < len(places):
            named = task.decide(outcomes[places])
            found["recall_interval"] = _recall_intervals(named, wanted[places], patients[places], classes)
        return own.model_copy(update=found | {"per": scores.per})

    whole = with_intervals(scores, list(range(len(targets))))
    if isinstance(task, OfClasses) and len(classes) <= _MAX_CLASSES:
        each = (_clinical(outcomes[:, n], wanted[:, n], patients, asked) for n in range(len(classes)))
        whole = whole.model_copy(
            update={"clinical": {name: one for name, one in zip(classes, each, strict=True) if one}}
        )
    groups = {
        name: with_intervals(task.score(outcomes[places], [targets[place] for place in places], classes, name), places)
        for name, places in who.groups.items()
        if places
    }
    return with_groups(whole, who.column, groups) if who.column else whole


def _recall_intervals(
    named: NDArray[np.bool_], wanted: NDArray[np.float64], patients: NDArray[np.intp], classes: Sequence[str]
) -> dict[str, list[float]]:
    """Return intervals that respect patients, where Wilson's would take all their examples as independent."""
    has = 1.0 * (wanted == 1)
    draws = np.concatenate([ratio(one @ (has * named), one @ has) for one in weightings(patients, _RESAMPLES)])
    found = {}
    for name, values, count in zip(classes, draws.T, effective_patients(has, patients), strict=True):
        if np.isfinite(values[0]):
            recall = Resampled(values[0], values[1:], values[0] / count, (1 - values[0]) / count)
            found[name] = [round(float(end), 4) for end in recall.interval(is_share=True)]
    return found


def _clinical(
    scores: Outcomes, wanted: NDArray[np.float64], patients: NDArray[np.intp], asked: Asked
) -> Clinical | None:
    from scipy import sparse

    if not ((wanted == 0).any() and (wanted == 1).any()):
        return None
    known = np.flatnonzero(~np.isnan(wanted))
    scores, sides = scores[known].astype(np.float32), wanted[known].astype(int)
    thresholds = _threshold(scores, sides, 0, asked.specificity), _threshold(scores, sides, 1, asked.sensitivity)
    # Each threshold begins a bin, and is compared in float32 as the model compares it, so its rates are exact.
    quantiles = np.quantile(scores, np.linspace(0, 1, _BINS + 1), method="lower")
    starts = np.unique(np.append(quantiles, thresholds).astype(np.float32))
    places = np.searchsorted(starts, scores, side="right") - 1
    cells = sparse.csr_array(
        (np.ones(len(known)), (known, places + len(starts) * sides)), (len(wanted), 2 * len(starts))
    )
    counts = np.concatenate([weights @ cells for weights in weightings(patients, _RESAMPLES)])
    counts = counts.reshape(-1, 2, len(starts))
    drawn = DrawnBins(
        counts=counts[0],
        noisy=counts[:1],
        sampled=counts[1:][counts[1:].sum(axis=2).all(axis=1)],
        middles=np.bincount(places, scores, len(starts)) / counts[0].sum(axis=0).clip(1),
        patient_sizes=counts[0].sum(axis=1) / effective_patients(np.eye(2)[sides], patients[known]),
    )

    def place(side: int, level: float) -> tuple[float, float]:
        return thresholds[side], float(np.searchsorted(starts, np.float32(thresholds[side])))

    return drawn.clinical(asked, place)


def _threshold(scores: Outcomes, sides: NDArray[np.intp], side: int, level: float) -> float:
    """Return the threshold that just gives this side at least this rate, as far as one from 0 to 1 can.

    It is a short decimal near the middle between two neighbouring scores, so it gives the same rates when it is typed.
    """
    own = np.sort(scores[sides == side])
    needed = max(math.ceil(level * len(own) - 1e-9), 1)
    if side:
        high = float(own[-needed])
        low = float(scores[scores < high].max(initial=0))
    else:
        low = float(own[needed - 1])
        high = float(scores[scores > low].min(initial=1))
    middle = (low + high) / 2
    for digits in range(3, 10):
        short = float(f"{middle:.{digits}g}")
        if abs(short - middle) <= (high - low) / 4 and low < float(np.float32(short)) <= high:
            return short
    return high
