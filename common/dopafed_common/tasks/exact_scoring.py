"""Intervals and subgroups for exact scores. The intervals come from a bootstrap that draws whole patients.

A plain bootstrap sees no spread in a class that was always right, and too little in a small one. So each draw gets one
more patient, who by the toss of a coin is as wrong or as right as a patient can be. For a single proportion, that is
the idea of the mid-p interval. A score without bounds has no worst case. It takes two copies of its most extreme
patient instead, since one who was not seen may be more extreme still. bench/intervals.py measures how often the
intervals hold the truth.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dopafed_common.data.categories import Target, columns_of, group_names, groups_of
from dopafed_common.data.example_types import Scope
from dopafed_common.data.listing import Listing
from dopafed_common.data.read_options import ReadOptions
from dopafed_common.data.records import Record, files_of
from dopafed_common.errors import UserError
from dopafed_common.tasks.scores import ExactScores, Floats, Levels, Measure, Patients
from dopafed_common.tasks.task import Metrics, Outcomes, Targets, Task

RESAMPLES = 1000

_AT_ONCE = 100
_MAX_BLOCKS = 500


@dataclass(frozen=True)
class Resampled:
    """One score: its value, its bootstrap draws, and how far one more patient can lower and raise it."""

    measure: Measure
    value: float
    draws: Floats
    down: float
    up: float

    def interval(self) -> tuple[float, float]:
        """Return the 95% interval."""
        steps = extra_patients(len(self.draws))
        if self.measure.is_share:
            # A patient moves a share by a part of its distance from 0 or 1, so it never passes either.
            lowered = self.draws * np.exp(steps.clip(max=0) * self.down / max(self.value, 1e-12))
            raised = 1 - (1 - self.draws) * np.exp(-steps.clip(min=0) * self.up / max(1 - self.value, 1e-12))
            moved = np.where(steps < 0, lowered, raised)
        else:
            moved = self.draws + steps * np.where(steps < 0, self.down, self.up)
        low, high = np.nanquantile(np.append(moved, self.value), [0.025, 0.975])
        return min(float(low), self.value), max(float(high), self.value)


Draws = dict[str, dict[str, Resampled]]
"""The scores by model and by measure. A measure that the examples cannot give is left out."""


def extra_patients(count: int, seed: int = 1) -> Floats:
    """Return the weight of one more patient in each draw. It is negative for a patient who is wrong.

    The weights are exponential, as in Rubin's Bayesian bootstrap, and are spread evenly over their quantiles.
    """
    quantiles = np.random.default_rng(seed).permutation((np.arange(count) + 0.5) / count * 2 - 1)
    return -np.sign(quantiles) * np.log1p(-np.abs(quantiles))


def weightings(patients: Patients, resamples: int) -> Iterator[Floats]:
    """Yield rows of a weight for each example: first all alike, and then those of the draws."""
    known, owners = np.unique(patients, return_inverse=True)
    random, probabilities = np.random.default_rng(0), np.full(len(known), 1 / len(known))
    yield np.ones((1, len(owners)))
    for _ in range(resamples // _AT_ONCE):
        yield random.multinomial(len(known), probabilities, _AT_ONCE)[:, owners].astype(float)


def resampled(
    task: Task, targets: Targets, patients: Patients, outcomes: Mapping[str, Outcomes], resamples: int = 2000
) -> Draws:
    """Score each model on the same draws."""
    return {name: _resampled(task.metrics, own, targets, patients, resamples) for name, own in outcomes.items()}


def intervals(scores: Mapping[str, Resampled]) -> dict[str, list[float]]:
    """Return the 95% interval of each of a model's scores."""
    found = {}
    for measure, score in scores.items():
        ends = np.array(score.interval())
        # An error is never below 0, and the other scores are never above 1.
        ends = ends.clip(min=0) if score.measure.sign < 0 else ends.clip(max=1)
        found[measure] = [score.measure.rounded(end) for end in ends]
    return found


def _resampled(
    metrics: Metrics, outcomes: Outcomes, targets: Targets, patients: Patients, resamples: int
) -> dict[str, Resampled]:
    def scored(batches: Iterator[Floats]) -> dict[str, Floats]:
        parts = [metrics.weighted_scores(outcomes, targets, weights) for weights in batches]
        return {measure: np.concatenate([part[measure] for part in parts]) for measure in parts[0]}

    drawn = scored(weightings(patients, resamples))
    has_unbounded = not all(metrics.measures[measure].is_share for measure in drawn)
    tripled = scored(_each_tripled(patients)) if has_unbounded else {}
    by_class = metrics.leverage(outcomes, targets, patients)
    (count,) = effective_patients(np.ones((len(patients), 1)), patients)
    found = {}
    for measure, values in drawn.items():
        value = float(values[0])
        if not np.isfinite(value):
            continue
        if measure in by_class:
            down, up = by_class[measure]
        elif metrics.measures[measure].is_share:
            down, up = value / count, (1 - value) / count
        else:
            down, up = value - np.nanmin(tripled[measure]), np.nanmax(tripled[measure]) - value
        found[measure] = Resampled(metrics.measures[measure], value, values[1:], down, up)
    return found


def _each_tripled(patients: Patients) -> Iterator[Floats]:
    """Yield weights in which one patient counts three times, or one block of them where they are many."""
    blocks = np.unique(patients, return_inverse=True)[1] % _MAX_BLOCKS
    for start in range(0, blocks.max() + 1, _AT_ONCE):
        yield 1.0 + 2 * (blocks == np.arange(start, start + _AT_ONCE)[:, None])


def effective_patients(members: Floats, patients: Patients) -> Floats:
    """Return, for each column of examples × groups, how many equal patients its examples are worth (Kish)."""
    owners = np.unique(patients, return_inverse=True)[1]
    sizes = np.array([np.bincount(owners, column) for column in members.T])
    return ratio(sizes.sum(axis=1) ** 2, (sizes**2).sum(axis=1))


def ratio(parts: Floats, wholes: Floats) -> Floats:
    """Return the quotients, with NaN where the whole is not positive."""
    return np.divide(parts, wholes, out=np.full(parts.shape, np.nan), where=wholes > 0)


@dataclass(frozen=True)
class Subjects:
    """Whose the scored examples are."""

    patients: Sequence[str | None] = ()
    column: str | None = None
    groups: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """The indices of the examples in each group of the column."""


def subjects_of(
    task: Task,
    listing: Listing,
    records: Sequence[Record],
    reading: ReadOptions,
    classes: Sequence[str],
    scope: Scope,
    by: str | None = None,
    columns: Mapping[str, Any] | None = None,
) -> Subjects:
    """Return each record's patient, and its group in the column `by`.

    Scoring needs no ids, so the data is listed again for them, and a fault in them stops nothing. A column that
    `columns` does not declare has its groups from the data. Data that lacks the column has no groups.
    """
    for offered in ([by] if by else [], []):
        with suppress(UserError):
            again = task.labels.list_examples(listing.source, reading.offering(offered), classes, scope)
            owners = {row.path: row.patient for row in again.identified}
            patients = [owners.get(files_of(record.path)[0]) for record in records]
            if not (by and offered):
                return Subjects(patients)
            details = {files_of(record.path)[0]: record.details for record in again.records}
            detailed = [replace(record, details=details.get(files_of(record.path)[0], ())) for record in records]
            column = (columns or {}).get(by) or columns_of(detailed, [by])[by]
            found = np.array([groups_of(record, {by: column})[0] for record in detailed])
            groups = {name: np.flatnonzero(found == n).tolist() for n, name in enumerate(group_names(column))}
            return Subjects(patients, by, groups)
    return Subjects()


def complete_scores(
    task: Task,
    scores: ExactScores,
    outcomes: Outcomes,
    targets: Sequence[Target],
    classes: Sequence[str],
    subjects: Subjects,
    levels: Levels,
) -> ExactScores:
    """Return `scores` with their intervals, details and subgroups. An example without an id is a patient of its own."""
    metrics, all_targets = task.metrics, np.asarray(targets)
    ids = [patient or place for place, patient in enumerate(subjects.patients or [None] * len(targets))]
    numbers = {patient: number for number, patient in enumerate(dict.fromkeys(ids))}
    patients = np.array([numbers[patient] for patient in ids])

    def completed(own: ExactScores, places: Sequence[int], levels: Levels | None) -> ExactScores:
        examples = outcomes[places], all_targets[places], patients[places]
        found = {
            "per": scores.per,
            "patients": float(len(set(patients[places]))) if any(subjects.patients) else None,
            "intervals": intervals(_resampled(metrics, *examples, RESAMPLES)),
        }
        return own.model_copy(update=found | metrics.details(*examples, classes, levels))

    whole = completed(scores, list(range(len(targets))), levels)
    groups = {
        name: completed(metrics.score(outcomes[places], [targets[n] for n in places], classes, name), places, None)
        for name, places in subjects.groups.items()
        if places
    }
    return whole.with_groups(subjects.column, groups) if subjects.column else whole
