"""All that is reported of a model on labelled examples at hand: intervals, operating points and subgroups."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dopafed_common.data.classes import Target
from dopafed_common.data.groups import columns_of, group_names, groups_of
from dopafed_common.data.listing import Listing
from dopafed_common.data.per import Scope
from dopafed_common.data.reading import Reading
from dopafed_common.data.records import Record
from dopafed_common.data.sources import files_of
from dopafed_common.errors import UserError
from dopafed_common.tasks.bootstrap import intervals, resampled, weightings
from dopafed_common.tasks.clinical import clinical
from dopafed_common.tasks.figures import AnyScores
from dopafed_common.tasks.of_classes import OfClasses
from dopafed_common.tasks.readings import Asked, Clinical
from dopafed_common.tasks.subgroups import with_groups
from dopafed_common.tasks.task import Outcomes, Task

_RESAMPLES, _BINS, _MOST_CLASSES = 600, 200, 40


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
    reading: Reading,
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
        return own.model_copy(
            update={
                "intervals": intervals(draws, count),
                "patients": 1.0 * count if any(who.patients) else None,
                "per": scores.per,
            }
        )

    whole = with_intervals(scores, list(range(len(targets))))
    if isinstance(task, OfClasses) and len(classes) <= _MOST_CLASSES:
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


def _clinical(
    scores: Outcomes, wanted: NDArray[np.float64], patients: NDArray[np.intp], asked: Asked
) -> Clinical | None:
    from scipy import sparse

    if not ((wanted == 0).any() and (wanted == 1).any()):
        return None
    known = np.flatnonzero(~np.isnan(wanted))
    values = np.unique(np.quantile(scores[known], np.linspace(0, 1, _BINS + 1), method="lower")).astype(float)
    places = np.searchsorted(values, scores[known], side="right") - 1
    cells = sparse.csr_array(
        (np.ones(len(known)), (known, places + len(values) * wanted[known].astype(int))), (len(wanted), 2 * len(values))
    )
    counts = np.concatenate([weights @ cells for weights in weightings(patients, _RESAMPLES)]).reshape(
        -1, 2, len(values)
    )
    middles = np.bincount(places, scores[known]) / np.bincount(places)
    ends = np.append(values, min(np.nextafter(np.float32(values[-1]), np.float32(2)), 1))
    return clinical(counts[0], counts[:1], counts[1:][counts[1:].sum(axis=2).all(axis=1)], ends, middles, asked)
