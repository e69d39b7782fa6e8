"""Dealing one dataset out to the server and the hospitals.

Where a patient goes depends only on their own records and the seed, so one patient more moves nobody else.
"""

import csv
import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from dopafed_common.data.chance import draw
from dopafed_common.data.files import content_hash
from dopafed_common.data.images import load_image
from dopafed_common.data.listing import Listing, Record
from dopafed_common.data.table import column_key
from dopafed_common.data.text import class_key
from dopafed_common.errors import UserError

_TEST_SHARE = 0.2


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


def _draw(seed: int, purpose: str, identity: str) -> float:
    """A number in [0, 1) that is fixed for one patient."""
    return draw(f"{seed} {purpose}".encode(), identity)


def with_splits(listing: Listing, seed: int) -> Listing:
    """The data's own splits, or else a fifth of the patients held out. Without ids, equal pictures stay together."""
    if listing.has_splits:
        return listing

    def split(record: Record) -> str:
        identity = record.patient or hashlib.sha256(load_image(record.path).tobytes()).hexdigest()
        return "test" if _draw(seed, "split", identity) < _TEST_SHARE else "train"

    return replace(listing, records=[replace(r, split=split(r)) for r in listing.records], has_splits=True)


def by_chance(records: Sequence[Record], hospitals: int, concentration: float | None, seed: int) -> list[list[Record]]:
    """Even shares; or with `concentration`, shares of each class drawn from a Dirichlet distribution."""
    patients = defaultdict(list)
    for record in records:
        patients[record.patient or content_hash(record.path)].append(record)
    shares: list[list[Record]] = [[] for _ in range(hospitals)]
    for identity, images in patients.items():
        chances = np.full(hospitals, 1 / hospitals)
        if concentration is not None:
            label = Counter(class_key(image.label) for image in images).most_common(1)[0][0]
            random = np.random.default_rng(int(_draw(seed, "class", label) * 2**48))
            chances = random.dirichlet(np.full(hospitals, concentration))
        shares[int(np.searchsorted(chances.cumsum()[:-1], _draw(seed, "hospital", identity), side="right"))] += images
    return shares


def by_column(records: Sequence[Record], column: str, unit: str) -> dict[str, list[Record]]:
    """A share for each value of a column."""
    key = column_key(column)
    shares: dict[str, list[Record]] = defaultdict(list)
    places: dict[str | None, str] = {}
    for record in records:
        if key not in record.columns:
            raise UserError(f"partition: the data has no column {column!r}.")
        if not (value := record.columns[key]):
            raise UserError(f"partition: {record.path} has no value in the column {column!r}.")
        if unit == "patient" and places.setdefault(record.patient, value) != value:
            raise UserError(
                f"partition: patient {record.patient!r} has the {column} {places[record.patient]!r} and {value!r}. "
                "A patient at two hospitals would not get the stated ε, so give each patient one value."
            )
        shares[value].append(record)
    return dict(sorted(shares.items()))


def write_share(path: Path, records: Sequence[Record], has_patients: bool) -> Path:
    """A label file that lists these images where they are."""
    with path.open("w", newline="", encoding="utf-8") as file:
        rows = csv.writer(file)
        rows.writerow(["file", "label", "patient"] if has_patients else ["file", "label"])
        for record in records:
            rows.writerow([record.path, record.label, record.patient] if has_patients else [record.path, record.label])
    return path
