"""The classes and the groups that a study declares, and the place of an example among them.

A dataset's labels are matched to the study's classes by name, which gives each example its target. Groups sort patients
by a column such as sex, age or scanner. A study declares both, so an example's place follows from its own record. Only
a simulation or a local score takes them from the data, with `classes_of` and `columns_of`.
"""

import bisect
import functools
import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, cast

import numpy as np
from pydantic import AfterValidator, Field

from dopafed_common.data.meanings import Numbers, Unclear, is_missing
from dopafed_common.data.read_options import AS_FOUND
from dopafed_common.data.records import Findings, Record
from dopafed_common.data.text import class_key
from dopafed_common.display import harmless
from dopafed_common.errors import listed
from dopafed_common.schema import Text

PRESENT, ABSENT, UNKNOWN = 1, 0, -1
Target = int | tuple[int, ...]
"""The index of a class; or in a multi-label study, PRESENT, ABSENT or UNKNOWN for each class."""

OTHER = "other"
MAX_VALUES = 50
_FEW_NUMBERS = 8
_AGE = re.compile(r"(?:>=?|≥)? *([0-9]+) *[+Yy]?")
"""An age as DICOM writes it, or as de-identification writes those of the oldest patients: 045Y, >89 and 90+."""


def classes_of(records: Iterable[Record], columns: Iterable[str] = ()) -> list[str]:
    """Return the classes that the records and `columns` name, sorted as text, or as numbers if all are integers."""
    spellings = {class_key(name): name for name in columns}
    for label in dict.fromkeys(record.label for record in records):
        for name in _names_in(label):
            spellings.setdefault(class_key(name), " ".join(name.split()))
    are_numbers = all(re.fullmatch("-?[0-9]{1,9}", key) for key in spellings)
    return [spellings[key] for key in (sorted(spellings, key=int) if are_numbers else sorted(spellings))]


def _names_in(label: str | Findings) -> Sequence[str]:
    if isinstance(label, Findings):
        return label.present + label.unknown
    return [label] if label else []


def unknown_classes(records: Iterable[Record], classes: Sequence[str]) -> list[str]:
    """Return the labels of some records that are not among `classes`."""
    known = set(map(class_key, classes))
    return [name for name in classes_of(records) if class_key(name) not in known]


def targets_of(records: Sequence[Record], classes: Sequence[str], source: Path) -> list[Target]:
    """Return each record's target. A label that is not among `classes` raises a UserError that names `source`."""
    places = {class_key(name): place for place, name in enumerate(classes)}
    unknown = unknown_classes(records, classes)
    if unknown:
        raise listed(
            f"{source} has labels that are not among the study's classes ({', '.join(classes)}). "
            "Give each a meaning with --alias NAME=CLASS, or pass over it with --alias NAME=ignore:",
            [repr(name) for name in unknown],
        )

    @functools.cache
    def target(label: str | Findings) -> Target:
        if isinstance(label, str):
            return places[class_key(label)]
        marks = [UNKNOWN if label.others_unknown else ABSENT] * len(classes)
        for names, mark in ((label.unknown, UNKNOWN), (label.present, PRESENT)):
            for name in names:
                marks[places[class_key(name)]] = mark
        return tuple(marks)

    return [target(record.label) for record in records]


def _check_column(column: list[str] | list[float]) -> list[str] | list[float]:
    if isinstance(column[0], str):
        if len({OTHER, *map(class_key, column)}) <= len(column):
            raise ValueError(f"should name each value once, and leave out {OTHER!r}, which every column has")
    elif column != sorted(set(column)) or len(set(group_names(column))) < len(column) + 2:
        raise ValueError("should be the edges of the bins, from the lowest to the highest")
    return column


Column = Annotated[list[Text] | list[float], Field(min_length=1, max_length=MAX_VALUES), AfterValidator(_check_column)]
"""A column is declared by its values, or by the edges between its bins."""
Columns = Annotated[dict[Text, Column], Field(max_length=20)]


def group_names(column: Sequence[str] | Sequence[float]) -> list[str]:
    """Return the names of a column's groups. The last is always `other`."""
    if isinstance(column[0], str):
        return [*map(str, column), OTHER]
    between = (f"{low:g} to under {high:g}" for low, high in itertools.pairwise(column))
    return [f"under {column[0]:g}", *between, f"{column[-1]:g} and over", OTHER]


def group_of(column: Sequence[str] | Sequence[float], cell: str) -> int:
    """Return the index among `group_names` of the group that a cell belongs to."""
    if isinstance(column[0], str):
        return [*(class_key(str(value)) for value in column), class_key(cell)].index(class_key(cell))
    number = _number(cell)
    if math.isnan(number):
        return len(column) + 1
    return bisect.bisect(cast(Sequence[float], column), number)


def groups_of(record: Record, columns: Mapping[str, Sequence[str] | Sequence[float]]) -> tuple[int, ...]:
    """Return the index of a record's group in each of the columns."""
    cells = {class_key(name): cell for name, cell in record.details}
    return tuple(group_of(column, cells.get(class_key(name), "")) for name, column in columns.items())


def columns_of(records: Sequence[Record], names: Iterable[str]) -> dict[str, list[str] | list[float]]:
    """Choose groups from the data, for a simulation or a local score: the commonest values, or round bins."""
    return {
        name: _column([cell for record in records for own, cell in record.details if own == name]) for name in names
    }


def _column(cells: Sequence[str]) -> list[str] | list[float]:
    spellings = {class_key(cell): harmless(" ".join(cell.split()))[:500] for cell in cells if not is_missing(cell)}
    spellings.pop(OTHER, None)
    numbers = [number for number in map(_number, cells) if not math.isnan(number)]
    if len(set(numbers)) > _FEW_NUMBERS and 2 * len(numbers) > len(cells):
        quartiles = np.quantile(numbers, [0.25, 0.5, 0.75])
        digits = -math.floor(math.log10(np.ptp(quartiles) or np.ptp(numbers)))
        return sorted({float(round(edge, digits)) for edge in quartiles})
    keys, counts = np.unique([key for key in map(class_key, cells) if key in spellings], return_counts=True)
    return sorted(spellings[key] for key in keys[np.argsort(-counts, kind="stable")][:MAX_VALUES]) or ["any"]


def _number(cell: str) -> float:
    age = _AGE.fullmatch(cell)
    if age:
        return float(age[1])
    try:
        return float(Numbers(AS_FOUND, None, None, is_workbook=False).class_of(cell) or "nan")
    except Unclear:
        return math.nan
