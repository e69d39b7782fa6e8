"""Columns that sort patients into groups, such as sex, age and scanner. A study declares the groups, never the data."""

import bisect
import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, cast

import numpy as np
from pydantic import AfterValidator, Field

from dopafed_common.data.cells.meanings import Unclear, is_missing
from dopafed_common.data.cells.numbers import Numbers
from dopafed_common.data.reading import AS_FOUND
from dopafed_common.data.records import Record
from dopafed_common.data.text import class_key
from dopafed_common.schema import Text
from dopafed_common.terminal import harmless

OTHER = "other"
MAX_VALUES = 50
_FEW_NUMBERS = 8
_AGE = re.compile(r"(?:>=?|≥)? *([0-9]+) *[+Yy]?")
"""As DICOM writes years, and as de-identification writes the oldest: 045Y, >89 and 90+."""


def _sound(column: list[str] | list[float]) -> list[str] | list[float]:
    if isinstance(column[0], str):
        if len({OTHER, *map(class_key, column)}) <= len(column):
            raise ValueError(f"should name each value once, and leave out {OTHER!r}, which every column has")
    elif column != sorted(set(column)) or len(set(group_names(column))) < len(column) + 2:
        raise ValueError("should be the edges of the bins, from the lowest to the highest")
    return column


Column = Annotated[list[Text] | list[float], Field(min_length=1, max_length=MAX_VALUES), AfterValidator(_sound)]
"""Its values, or the edges between its bins."""
Columns = Annotated[dict[Text, Column], Field(max_length=20)]


def group_names(column: Sequence[str] | Sequence[float]) -> list[str]:
    if isinstance(column[0], str):
        return [*map(str, column), OTHER]
    between = (f"{low:g} to under {high:g}" for low, high in itertools.pairwise(column))
    return [f"under {column[0]:g}", *between, f"{column[-1]:g} and over", OTHER]


def group_of(column: Sequence[str] | Sequence[float], cell: str) -> int:
    """A place among `group_names`."""
    if isinstance(column[0], str):
        return [*(class_key(str(value)) for value in column), class_key(cell)].index(class_key(cell))
    number = _number(cell)
    return len(column) + 1 if math.isnan(number) else bisect.bisect(cast(Sequence[float], column), number)


def groups_of(record: Record, columns: Mapping[str, Sequence[str] | Sequence[float]]) -> tuple[int, ...]:
    cells = {class_key(name): cell for name, cell in record.details}
    return tuple(group_of(column, cells.get(class_key(name), "")) for name, column in columns.items())


def columns_of(records: Sequence[Record], names: Iterable[str]) -> dict[str, list[str] | list[float]]:
    """What a simulation or a local score takes from the data: the commonest values, or round bins for many numbers."""
    return {
        name: _column([cell for record in records for own, cell in record.details if own == name]) for name in names
    }


def _column(cells: Sequence[str]) -> list[str] | list[float]:
    spellings = {class_key(cell): harmless(" ".join(cell.split()))[:500] for cell in cells if not is_missing(cell)}
    spellings.pop(OTHER, None)
    numbers = [number for cell in cells if not math.isnan(number := _number(cell))]
    if len(set(numbers)) > _FEW_NUMBERS and 2 * len(numbers) > len(cells):
        quartiles = np.quantile(numbers, [0.25, 0.5, 0.75])
        digits = -math.floor(math.log10(np.ptp(quartiles) or np.ptp(numbers)))
        return sorted({float(round(edge, digits)) for edge in quartiles})
    keys, counts = np.unique([key for cell in cells if (key := class_key(cell)) in spellings], return_counts=True)
    return sorted(spellings[key] for key in keys[np.argsort(-counts, kind="stable")][:MAX_VALUES]) or ["any"]


def _number(cell: str) -> float:
    age = _AGE.fullmatch(cell)
    if age:
        return float(age[1])
    try:
        return float(Numbers(AS_FOUND, None, None, is_workbook=False).class_of(cell) or "nan")
    except Unclear:
        return math.nan
