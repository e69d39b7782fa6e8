"""Dealing one dataset out to the server and the hospitals.

Where a patient goes depends only on their own records and the seed, so one patient more moves nobody else.
"""

import csv
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dopafed_common.data.files import content_hash
from dopafed_common.data.records import Record
from dopafed_common.data.sources import files_of
from dopafed_common.data.splits import seeded_draw
from dopafed_common.data.text import class_key
from dopafed_common.errors import UserError
from dopafed_common.study.plan import Plan


@dataclass(frozen=True)
class Partition:
    concentration: float | None = None
    column: str | None = None

    @classmethod
    def parse(cls, text: str) -> "Partition":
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


def by_chance(records: Sequence[Record], hospitals: int, concentration: float | None, seed: int) -> list[list[Record]]:
    """Even shares; or with `concentration`, shares of each class drawn from a Dirichlet distribution."""
    identities = [record.patient or content_hash(record.path) for record in records]
    labels = defaultdict(list)
    for identity, record in zip(identities, records, strict=True):
        labels[identity].append(class_key(str(record.label)))
    places = {}
    for identity, own in labels.items():
        weights = np.full(hospitals, 1 / hospitals)
        if concentration is not None:
            random = np.random.default_rng(int(seeded_draw(seed, "class", Counter(own).most_common(1)[0][0]) * 2**48))
            weights = random.dirichlet(np.full(hospitals, concentration))
        places[identity] = int(
            np.searchsorted(weights.cumsum()[:-1], seeded_draw(seed, "hospital", identity), side="right")
        )
    shares: list[list[Record]] = [[] for _ in range(hospitals)]
    for identity, record in zip(identities, records, strict=True):
        shares[places[identity]].append(record)
    return shares


def by_column(records: Sequence[Record], column: str, unit: str) -> dict[str, list[Record]]:
    """A share for each value of a column."""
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
    """In a share, these cannot be taken for any other column, whatever the study calls them."""
    return {name: f"offered {number}" for number, name in enumerate(plan.columns, 1)}


def write_share(path: Path, records: Sequence[Record], has_patients: bool, plan: Plan) -> Path:
    """A label file that lists these examples' files where they are."""
    classes, has_exams = plan.classes or [], plan.model.example.has_several_views
    header: Sequence[str]
    if records and records[0].split == "public":
        header, labels = ["label"], [["unlabelled"]] * len(records)
    else:
        header, labels = plan.task.label_columns(records, classes, path)
    with path.open("w", newline="", encoding="utf-8") as file:
        rows = csv.writer(file)
        rows.writerow(
            ["file", *["patient"] * has_patients, *["exam"] * has_exams, *header, *column_headers(plan).values()]
        )
        for number, (record, cells) in enumerate(zip(records, labels, strict=True), 1):
            others = [*[record.patient] * has_patients, *[f"exam {number}"] * has_exams, *cells]
            others += map(dict(record.details).get, plan.columns)
            rows.writerows([image, *others] for image in files_of(record.path))
    return path
