"""Dealing one dataset out to the server and the hospitals.

`share_out` does what a consortium would have agreed beforehand. It reads the data, fills in what the study file left
open, and warns of whatever it took from the data that ε does not cover. Where a patient goes depends only on their own
records and the seed, so one patient more moves nobody else.
"""

import csv
import json
import logging
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from dopafed.simulation.declarations import (
    SEGMENTATION,
    chosen_inputs,
    declared_type,
    found_channels,
    found_structures,
    list_for_any_task,
    unused_sequences,
)
from dopafed_common.data.categories import columns_of
from dopafed_common.data.column_values import declared_by
from dopafed_common.data.example_types import EXAMPLE_TYPES, IMAGE, SLIDE, Scope
from dopafed_common.data.files import content_hash
from dopafed_common.data.identity import IdWarning, id_warnings, images_in_common, refusal
from dopafed_common.data.inspection import Inspected, inspect_files
from dopafed_common.data.limits import ImageError
from dopafed_common.data.listing import (
    Listing,
    require_no_problems,
    seeded_draw,
    warn_of_guesses,
    with_splits,
)
from dopafed_common.data.masks.pairing import LABELS_OF
from dopafed_common.data.read_options import AS_FOUND, ReadOptions
from dopafed_common.data.records import Record, Row, channels_of, files_of, masks_of
from dopafed_common.data.text import class_key
from dopafed_common.display import harmless
from dopafed_common.errors import UserError
from dopafed_common.stages.design import DistillationPlan, EvaluationPlan, SurveyPlan
from dopafed_common.study.file import read_plan
from dopafed_common.study.plan import MAX_HOSPITALS, Plan, unit_problem
from dopafed_server.planning.earlier import continued

log = logging.getLogger(__name__)

_HOSPITALS, _MAX_NAMED = 10, 5


@dataclass(frozen=True)
class SharedData:
    """A complete plan, the dataset that it was made for, and each hospital's training records by name."""

    plan: Plan
    listing: Listing
    shares: dict[str, list[Record]]
    reading: ReadOptions = AS_FOUND
    """The aliases that still apply when a share is read. Those of labels and channels are in its cells."""

    @property
    def test_owners(self) -> dict[str, str]:
        """Each test example's hospital by the example's first file. It is empty unless a column makes the hospitals."""
        names = {records[0].extra: name for name, records in self.shares.items() if records and records[0].extra}
        return {str(files_of(r.path)[0]): names[r.extra] for r in self.listing.split("test") if r.extra in names}


def share_out(
    data: Path,
    study: Path | None,
    count: int | None,
    partition: str,
    changes: Mapping[str, Any],
    distill: bool = False,
    reading: ReadOptions = AS_FOUND,
    *,
    refuse_warnings: bool = False,
    surveyed: Sequence[str] | None = None,
) -> SharedData:
    """Complete a study's plan from the data, which a simulation may read, and deal it out to `count` hospitals.

    `changes` are dotted keys that override the `study` file, and `surveyed` are the columns of a survey. What the
    identity check finds is a warning, or with `refuse_warnings` an error.
    """
    method = Partition.parse(partition)
    plan = read_plan(study) if study else Plan(name="simulation")
    names = plan.hospitals
    plan = _with_stages(plan, changes, distill, has_survey=surveyed is not None)
    by = plan.stage_settings.evaluation.by
    columns = list(dict.fromkeys([*plan.columns, *(surveyed or ()), *([by] if by else [])]))
    reading = reading.offering([*columns, *plan.model.inputs])
    if count is not None and not 1 <= count <= MAX_HOSPITALS:
        raise UserError(f"hospitals should be from {plan.privacy.quorum} to {MAX_HOSPITALS} (found {count}).")

    plan, listing = _listed(plan, data, reading, method.column, changes)
    if listing.unused_ids and refuse_warnings:
        raise refusal(listing.unused_ids, listing.source)
    warn_of_guesses(listing)
    per = EXAMPLE_TYPES[listing.per]
    plan = plan.changed({"multi_label": listing.multi_label, "model.per": None if per.name == IMAGE.name else per.name})
    problem = unit_problem(plan.unit, per)
    if problem:
        raise UserError(problem)
    if not (per.has_images or listing.has_patients):
        listing = _with_a_patient_a_row(listing)
    listing = _with_usable_splits(listing, plan)
    unit = _protected_unit(listing, plan, refuse_warnings)
    plan = _completed(plan, listing, reading, columns)
    plan, listing = _with_inputs(plan, listing, reading)

    training = listing.split("train")
    if method.column:
        by_value = by_column(training, method.column, unit)
        if count not in (None, len(by_value)):
            raise UserError(f"The column {method.column!r} makes {len(by_value)} hospitals. Leave out --hospitals.")
        shares = list(by_value.values())
    else:
        shares = at_random(training, count or len(names or ()) or _HOSPITALS, method.concentration, plan.training.seed)
    if names is None or len(names) != len(shares):
        names = [f"hospital-{number:02}" for number in range(1, len(shares) + 1)]
    plan = plan.changed({"hospitals": names, "privacy.unit": unit})
    # Only the hospital that reads a mask sees the names of its segments.
    of_masks = {name: meaning for name, meaning in reading.aliases.items() if name and plan.task.labels.are_masks}
    inputs = set(map(class_key, plan.model.inputs))
    units = {name: unit for name, unit in reading.column_units.items() if class_key(name) in inputs}
    remaining = ReadOptions(series_aliases=reading.series_aliases, aliases=of_masks, column_units=units)
    return SharedData(plan, listing, dict(zip(names, shares, strict=True)), remaining)


def _listed(
    plan: Plan, data: Path, reading: ReadOptions, column: str | None, changes: Mapping[str, Any]
) -> tuple[Plan, Listing]:
    """List the data, and give the plan the task, the channels and the structures that it leaves to the data."""
    scope = Scope(declared_type(plan, plan.model.per), plan.model.series)
    if plan.classes or plan.task.spelling or changes.get("multi_label") is not None:
        listing = plan.task.labels.list_examples(data, reading, plan.classes, scope, column)
    else:
        listing = list_for_any_task(data, reading, scope, extra_column=column, may_segment=not changes.get("task"))
    found: dict[str, Any] = {}
    if listing.layout.has_masks and not plan.task.labels.are_masks:
        found["task"] = SEGMENTATION.name
    if not (plan.model.channels or plan.training.start_from or plan.validates):
        channels = found_channels(listing, reading.channel_aliases)
        listing = listing.with_channels(channels, reading.channel_aliases)
        found |= {"model.per": listing.per, "model.channels": channels} if channels else {}
    listing = require_no_problems(replace(listing, cautions=[*listing.cautions, *unused_sequences(listing)]))
    if listing.layout.has_masks and not (plan.classes or plan.mask_values):
        found |= found_structures(SEGMENTATION, listing, reading)
    for key, words in (("model.channels", "channels"), ("classes", "structures")):
        if len(found.get(key, ())) > 1:
            log.info("The %s are read from the data: %s.", words, harmless(", ".join(found[key])))
    return plan.changed(found), listing


def _with_stages(plan: Plan, changes: Mapping[str, Any], distill: bool, has_survey: bool) -> Plan:
    """Return the plan with the stages and the changes that the flags ask for, and without its hospitals' names."""
    stages: dict[str, Any] = {}
    if distill and not plan.distillation:
        stages["distillation"] = DistillationPlan()
    if has_survey and not plan.survey:
        stages["survey"] = SurveyPlan()
    if not plan.evaluation:
        # The server has a test set, which costs nothing, so the hospitals score only if the flags need them to.
        is_needed = changes.get("evaluation.by") or changes.get("evaluation.validate")
        stages["evaluation"] = EvaluationPlan() if is_needed else EvaluationPlan(share=0.0)
    changes = {**changes, "model.inputs": chosen_inputs(plan, changes.get("model.inputs"))}
    return continued(plan.model_copy(update={"hospitals": None, **stages}).changed(changes))


def _with_a_patient_a_row(listing: Listing) -> Listing:
    """Give ids to a table that has none. A node would refuse it, but a simulation keeps no budgets for later."""
    log.warning("The table has no patient ids, so the stated ε holds only if each example is another patient's.")
    records = [replace(record, patient=f"row {content_hash(record.path)[:16]}") for record in listing.records]
    return replace(listing, records=records, layout=listing.layout.model_copy(update={"has_patients": True}))


def _with_usable_splits(listing: Listing, plan: Plan) -> Listing:
    """Give the data splits if it has none, and refuse data that lacks what the plan's stages need."""
    if listing.has_patients and len(listing.records) > 1 == len({record.patient for record in listing.records}):
        raise UserError(
            f"All images of {listing.source} have one patient id, so they cannot be shared out. If an export replaced "
            "the ids, give the real ones in a column, or protect single images with --patient-column none."
        )
    if plan.training.start_from and not listing.has_splits:
        log.warning("The data has no splits. Use the earlier run's seed, or its model has trained on the test images.")
    if plan.learns:
        listing = with_splits(listing, plan.training.seed, plan.model.ct_window, plan.model.example)
    elif not listing.has_splits:
        listing = listing.with_own_splits([replace(record, split="train") for record in listing.records])
    listing.require_training_images()
    if plan.distillation and not plan.data.public and not listing.split("public"):
        raise UserError(
            f"Distillation needs public images for the teachers to vote on, and {listing.source} has none. Give some "
            "images the split 'public', or name a folder of unlabelled images as data.public in a study file."
        )
    return listing


def _protected_unit(listing: Listing, plan: Plan, refuse_warnings: bool) -> str:
    """Return the unit of privacy. If it is the patient, check that the ids can stand for people."""
    per = EXAMPLE_TYPES[listing.per]
    unit = plan.privacy.unit or ("patient" if listing.has_patients else per.unit)
    if unit == "patient" and not listing.has_patients:
        raise UserError(
            f"The unit is the patient, but {listing.source} has no patient ids. Add a 'patient' column, "
            f"or protect single {per.unit}s with --unit {per.unit}."
        )
    warnings = _identity_warnings(listing) if unit == "patient" else []
    if warnings:
        if refuse_warnings:
            raise refusal(warnings, listing.source, f" Or protect single {per.unit}s, with --unit {per.unit}.")
        log.warning(
            "The stated ε holds only if each id is one person, and %s (1 of %d).", warnings[0].words, len(warnings)
        )
    return unit


def _completed(plan: Plan, listing: Listing, reading: ReadOptions, columns: Sequence[str]) -> Plan:
    """Read from the data what a real study must declare: its classes, its range and the groups of its `columns`."""
    if plan.ordered and not plan.classes:
        raise UserError("ordered needs the classes in their order. List them in the study file.")
    training = listing.split("train")
    labelled = training + listing.split("test")
    declared = plan.model_dump()
    has_structures = plan.task.labels.are_masks and plan.classes
    found = {} if has_structures else plan.task.labels.infer(labelled, listing, reading)
    taken = {key: value for key, value in found.items() if not declared.get(key)}
    caution = plan.task.labels.about_inferred(taken)
    if caution:
        log.warning("%s", caution)
    plan = plan.changed(taken)
    undeclared = [name for name in columns if name not in plan.columns]
    if undeclared:
        log.warning("The groups of %s are read from the data, which ε does not cover.", ", ".join(undeclared))
        plan = plan.changed({"columns": plan.columns | columns_of(training, undeclared)})
    plan.task.labels.targets(labelled, plan.classes or [], listing.source)
    return plan


def _with_inputs(plan: Plan, listing: Listing, reading: ReadOptions) -> tuple[Plan, Listing]:
    """Declare the input columns that the study leaves to the data, and give each example its values."""
    undeclared = [name for name, column in plan.model.inputs.items() if not column.is_declared]
    if undeclared:
        labelled = listing.split("train") + listing.split("test")
        plan = plan.changed({"model.inputs": declared_by(labelled, plan.model.inputs, reading)})
        names = ", ".join(undeclared) if len(undeclared) <= _MAX_NAMED else f"{len(undeclared)} input columns"
        log.warning("The ranges or categories of %s are read from the data, which ε does not cover.", harmless(names))
    return plan, require_no_problems(listing.with_values(plan.model.scope.covariates, reading))


def _identity_warnings(listing: Listing) -> list[IdWarning]:
    """Return the signs that an id is not one person.

    Each hospital checks its own share's images, but a file that two patients have may go to two hospitals.
    """
    copies = _equal_slides(listing) if listing.per == SLIDE.name else _equal_images(listing)
    return [*id_warnings(listing.identified, listing.header), *images_in_common(copies)]


def _equal_slides(listing: Listing) -> list[tuple[str, str, Path]]:
    """Return the hash, patient and file of each slide that may be another's copy. Equal tiles say nothing."""
    by_size: dict[int, list[Record]] = defaultdict(list)
    for record in (record for record in listing.records if record.patient):
        with suppress(OSError):
            by_size[sum(path.stat().st_size for path in files_of(record.path))].append(record)
    slides = []
    for record in (record for records in by_size.values() if len(records) > 1 for record in records):
        with suppress(ImageError):
            slides.append((content_hash(record.path), str(record.patient), files_of(record.path)[0]))
    return slides


def _equal_images(listing: Listing) -> list[tuple[str, str, Path]]:
    """Return the hash of the pixels, the patient and the path of each file that has a copy."""
    by_size: dict[int, list[Row]] = defaultdict(list)
    for row in listing.identified:
        with suppress(OSError):
            by_size[row.path.stat().st_size].append(row)
    by_content: dict[str, list[Row]] = defaultdict(list)
    for row in (row for rows in by_size.values() if len(rows) > 1 for row in rows):
        with suppress(ImageError):
            by_content[content_hash(row.path)].append(row)
    copies = [row for rows in by_content.values() if len(rows) > 1 for row in rows]
    return [
        (found.pixels, str(row.patient), row.path)
        for row, found in zip(copies, inspect_files([row.path for row in copies]), strict=True)
        if isinstance(found, Inspected) and not found.is_blank
    ]


@dataclass(frozen=True)
class Partition:
    """How patients are dealt out: evenly, by a Dirichlet distribution with this concentration, or by this column."""

    concentration: float | None = None
    column: str | None = None

    @classmethod
    def parse(cls, text: str) -> "Partition":
        """Read the value of --partition."""
        kind, _, value = text.partition(":")
        if text == "iid":
            return cls()
        if kind == "column" and value:
            return cls(column=value)
        try:
            if kind == "dirichlet" and 0 < float(value) < math.inf:
                return cls(concentration=float(value))
        except ValueError:
            pass
        raise UserError(f"partition should be iid, dirichlet:A with A above 0, or column:NAME (found {text!r}).")


def at_random(records: Sequence[Record], hospitals: int, concentration: float | None, seed: int) -> list[list[Record]]:
    """Return even shares, or with `concentration` draw each class's shares from a Dirichlet distribution."""
    identities = [record.patient or content_hash(record.path) for record in records]
    labels = defaultdict(list)
    for identity, record in zip(identities, records, strict=True):
        labels[identity].append(class_key(str(record.label)))
    places = {}
    for identity, own in labels.items():
        weights = np.full(hospitals, 1 / hospitals)
        if concentration is not None:
            commonest = Counter(own).most_common(1)[0][0]
            random = np.random.default_rng(int(seeded_draw(seed, "class", commonest) * 2**48))
            weights = random.dirichlet(np.full(hospitals, concentration))
        draw = seeded_draw(seed, "hospital", identity)
        places[identity] = int(np.searchsorted(weights.cumsum()[:-1], draw, side="right"))
    shares: list[list[Record]] = [[] for _ in range(hospitals)]
    for identity, record in zip(identities, records, strict=True):
        shares[places[identity]].append(record)
    return shares


def by_column(records: Sequence[Record], column: str, unit: str) -> dict[str, list[Record]]:
    """Return a share for each value of a column, and refuse a patient who has two values."""
    shares: dict[str, list[Record]] = defaultdict(list)
    places: dict[str | None, str] = {}
    for record in records:
        value = record.extra
        if not value:
            raise UserError(f"partition: {record.path} has no value in the column {column!r}.")
        if unit == "patient" and places.setdefault(record.patient, value) != value:
            raise UserError(
                f"partition: patient {record.patient!r} has the {column} {places[record.patient]!r} and {value!r}. "
                "A patient at two hospitals would not get the stated ε, so give each patient one value."
            )
        shares[value].append(record)
    return dict(sorted(shares.items()))


def column_headers(plan: Plan) -> dict[str, str]:
    """Return a header for each of the study's columns, which a share's reader cannot take for any other column."""
    names = {class_key(name): name for name in [*plan.columns, *plan.model.inputs]}.values()
    return {name: f"offered {number}" for number, name in enumerate(names, 1)}


def write_share(path: Path, records: Sequence[Record], has_patients: bool, plan: Plan) -> Path:
    """Write a label file that lists these examples' files where they are, and return its path."""
    classes, has_exams = plan.classes or [], plan.model.example.unit == "exam"
    header: Sequence[str]
    labels: Sequence[Sequence[str]]
    if records and records[0].split == "public":
        header, labels = ["label"], [["unlabelled"]] * len(records)
    else:
        header, *labels = plan.task.labels.columns(records, classes, path)
        header, labels = _with_mask_labels(header, labels, records)
    offered = column_headers(plan)
    has_channels = any(any(channels_of(record.path)) for record in records)
    with path.open("w", newline="", encoding="utf-8") as file:
        rows = csv.writer(file)
        roles = [*["channel"] * has_channels, *["patient"] * has_patients, *["exam"] * has_exams]
        rows.writerow(["file", *roles, *header, *offered.values()])
        for number, (record, cells) in enumerate(zip(records, labels, strict=True), 1):
            others = [*[record.patient] * has_patients, *[f"exam {number}"] * has_exams, *cells]
            details = {class_key(name): cell for name, cell in record.details}
            others += (details.get(class_key(name)) for name in offered)
            for image, channels in zip(files_of(record.path), channels_of(record.path), strict=True):
                rows.writerow([image, *["|".join(channels)] * has_channels, *others])
    return path


def _with_mask_labels(
    header: Sequence[str], rows: Sequence[Sequence[str]], records: Sequence[Record]
) -> tuple[Sequence[str], Sequence[Sequence[str]]]:
    """Add to each column of masks one with the labels of their values, if the dataset declares any."""
    labels = {mask.path: mask.labels for record in records for mask in masks_of(record.path) if mask.labels}
    if not labels:
        return header, rows
    cells = {path: json.dumps(dict(own)) for path, own in labels.items()}
    longer = [[*row, *(cells.get(cell, "") for cell in row)] for row in rows]
    return [*header, *(name + LABELS_OF for name in header)], longer
