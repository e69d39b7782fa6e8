"""From an example's cells to the values of a model's input columns.

Each cell is read by itself. An empty one is a missing value, which is ordinary. One that cannot be read, or that lies
outside what the study declares, is a *flaw*. It stops a simulation or a local score, and gives a prediction a warning.
At a node, where no record may stop a study, it counts as missing and the operator is told.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dopafed_common.data.input_columns import MAX_CATEGORIES, Covariate, InputColumn
from dopafed_common.data.meanings import Numbers, Unclear, is_missing
from dopafed_common.data.read_options import AS_FOUND, ReadOptions
from dopafed_common.data.records import Details, Exam, Record, Source
from dopafed_common.data.text import class_key
from dopafed_common.data.units import OwnUnit, unit_key
from dopafed_common.display import harmless
from dopafed_common.errors import UserError

# A study may declare one of these as a category, and it then is one.
_UNKNOWN = {"?", ".", "--", "unknown", "unk", "[unknown]", "[not available]", "[not applicable]", "[not evaluated]"}
# A laboratory writes <0.5 for a value below its limit, de-identification writes >89 or 90+, and DICOM writes 045Y.
_MEASUREMENT = re.compile(
    r"(?:[<>]=?|[≤≥])? ?(?P<number>[-+−]?[.,]?[0-9][0-9., '\u2019]{0,40}(?:[eE][-+]?[0-9]+)?)\+? ?(?P<unit>.*)"
)
_NO_UNIT = re.compile(r"[a-c]$|[-\u2013]|to ", re.IGNORECASE)
_NUMBERS = Numbers(AS_FOUND, None, None, is_workbook=True)


def own_unit(name: str, options: ReadOptions) -> OwnUnit | None:
    """Return the unit that the operator has stated for a column, if any."""
    stated = {class_key(column): unit for column, unit in options.column_units.items()}.get(class_key(name))
    return OwnUnit.parse(stated) if stated else None


def unit_problem(covariates: Iterable[Covariate], options: ReadOptions) -> str | None:
    """Name a column whose unit cannot be turned into the study's. No record bears on this."""
    for covariate in covariates:
        own = own_unit(covariate.name, options)
        if own and own.factor_to(covariate.unit) is None:
            return (
                f"The column {covariate.name!r} is in {own.name} here, and the study has it in {covariate.unit}. Say "
                f"how many of those one of yours is, as in: --column-unit '{covariate.name}=2.5 {covariate.unit}'"
            )
    return None


class ValueReader:
    """A reader of one study's input columns in one dataset."""

    def __init__(self, covariates: Sequence[Covariate], options: ReadOptions = AS_FOUND) -> None:
        problem = unit_problem(covariates, options)
        if problem:
            raise UserError(problem)
        self._covariates = covariates
        # A node's time must not depend on its cells, so the study's own texts are worked on only here, and cut short.
        self._keys = [class_key(one.name) for one in covariates]
        self._words = [f"{one.words:.120}" for one in covariates]
        self._units = [unit_key(one.unit or "") for one in covariates]
        self._factors = [1.0] * len(covariates)
        for place, covariate in enumerate(covariates):
            own = own_unit(covariate.name, options)
            if own:  # A unit that is given by its factor has no name that a cell could repeat.
                self._units[place] = unit_key(own.name) if own.factor == 1 else ""
                self._factors[place] = own.factor_to(covariate.unit) or 1
        self._indices = [{class_key(name): place for place, name in enumerate(one.categories)} for one in covariates]

    def with_values(self, source: Source, details: Details) -> Source:
        """Return an example that carries the values of these cells, and their flaws. This never raises."""
        if not self._covariates:
            return source
        cells = {class_key(name): cell for name, cell in details}
        values: list[float | None] = []
        flaws = []
        for place, covariate in enumerate(self._covariates):
            try:
                values.append(self._value(place, cells.get(self._keys[place], "")))
            except Unclear as unclear:
                values.append(None)
                flaws.append((covariate.name, str(unclear)))
        exam = source if isinstance(source, Exam) else Exam(source.name, (source,))
        return replace(exam, values=tuple(values), flaws=tuple(flaws))

    def with_given(self, source: Source, given: Mapping[str, object]) -> Source:
        """Return the same for the values of a form or a program. A column that is left out, or None, is missing.

        This raises UserError if one is left out and an unknown one is given, which may be a misspelling.
        """
        names, keys = {class_key(one.name): one.name for one in self._covariates}, set(map(class_key, given))
        lacking, unknown = names.keys() - keys, [name for name in given if class_key(name) not in names]
        if lacking and unknown:
            raise UserError(f"The model has no column {unknown[0][:80]!r}, and {names[min(lacking)]!r} is not given.")
        cells = tuple((name, "" if value is None else str(value).strip()) for name, value in given.items())
        return self.with_values(source, cells)

    def _value(self, place: int, cell: str) -> float | None:
        covariate, words, factor = self._covariates[place], self._words[place], self._factors[place]
        index = self._indices[place].get(class_key(cell))
        if index is not None:
            return float(index)
        if _is_unknown(cell):
            return None
        if covariate.categories:
            raise Unclear(f"{cell[:80]!r}, which is none of {words}")
        value = _number(cell, self._units[place])
        if factor != 1:
            value = float(f"{value * factor:.12g}")
        if not covariate.low <= value <= covariate.high:
            raise Unclear(f"{cell[:80]}, which is outside the range of {words}")
        return value


def _is_unknown(cell: str) -> bool:
    return is_missing(cell) or class_key(cell) in _UNKNOWN


def _number(cell: str, unit: str) -> float:
    """Return the number in a cell, which may be followed by the unit with this key, or raise Unclear."""
    match = _MEASUREMENT.fullmatch(" ".join(cell.split()))
    if not match:
        raise Unclear(f"{cell[:80]!r}, which is no number")
    if match["unit"] and unit_key(match["unit"]) != unit:
        raise Unclear(f"{cell[:80]!r}, which is no number in the column's unit (see --column-unit)")
    try:
        return float(str(_NUMBERS.class_of(match["number"].strip())))
    except Unclear as unclear:
        is_ambiguous = "--decimal" in str(unclear)
        words = str(unclear).removeprefix("has ") if is_ambiguous else f"{cell[:80]!r}, which is no number"
        raise Unclear(words) from None


def flaws_of(source: Source) -> tuple[tuple[str, str], ...]:
    """Return the name of each input column whose cell is unfit, with the cell and the cause in words."""
    return source.flaws if isinstance(source, Exam) else ()


class Flaws:
    """For each input column, the number of unfit cells and the first of them."""

    def __init__(self) -> None:
        self._counts, self._firsts = Counter[str](), dict[str, str]()

    def add(self, source: Source) -> None:
        for name, words in flaws_of(source):
            self._counts[name] += 1
            self._firsts.setdefault(name, f"{source} has {words}")

    def in_words(self) -> list[str]:
        """Return a sentence for each column that has any."""
        return [
            f"In the column {name!r}, {count:,} of the values cannot be used: {self._firsts[name]}. Say what such a "
            f"value means with --column-alias '{name}:VALUE=MEANING', where the meaning may be 'missing'"
            for name, count in self._counts.items()
        ]


def round_range(values: Sequence[float] | Any) -> list[float]:
    """Return a range with round ends that holds all the values."""
    lowest, highest = float(np.min(values)), float(np.max(values))
    digits = 1 - math.ceil(math.log10(highest - lowest or abs(lowest) or 1))
    step = 10.0**-digits
    low, high = round(math.floor(lowest / step) * step, digits), round(math.ceil(highest / step) * step, digits)
    return [min(low, lowest), max(high, highest, low + step)]


def declared_by(
    records: Sequence[Record], columns: Mapping[str, InputColumn], options: ReadOptions
) -> dict[str, InputColumn]:
    """Return each column's declaration, with what it lacks taken from the data. Only a simulation may do that."""
    cells: dict[str, list[str]] = {class_key(name): [] for name in columns}
    for record in records:
        for name, cell in record.details:
            if class_key(name) in cells:
                cells[class_key(name)].append(cell)
    return {
        name: column if column.is_declared else _found(name, cells[class_key(name)], column.unit, options)
        for name, column in columns.items()
    }


def _found(name: str, cells: Sequence[str], unit: str | None, options: ReadOptions) -> InputColumn:
    """A column is of numbers if most of its cells are, and if they have more than two values or a unit."""
    has_signs = "+" in cells  # A dash is then a negative result.
    cells = [cell for cell in cells if not _is_unknown(cell) or (has_signs and cell == "-")]
    if not cells:
        raise UserError(f"The column {name!r} has no values. Take it out of the inputs, or declare it in a study file.")
    own, counts = own_unit(name, options), Counter(cells)
    suffixes = Counter(match["unit"] for match in map(_MEASUREMENT.fullmatch, cells) if match)
    usual_suffix, with_it = (suffixes.most_common(1) or [("", 0)])[0]
    unit = unit or (own and own.name) or usual_suffix or None
    spellings = {class_key(cell): harmless(" ".join(cell.split()))[:500] for cell in counts}
    # Stages such as 1, 2a and 2b begin with a number too, and differ in what follows it.
    # So do bands such as 40-49.
    are_numbers = 2 * with_it > len(cells) and not any(map(_NO_UNIT.match, suffixes))
    if own or (are_numbers and len(spellings) > 2):
        reader = ValueReader([Covariate(name, (), -1e15, 1e15, unit)], options)
        exams: list[Any] = [reader.with_values(Exam("", ()), ((name, cell),)) for cell in counts]
        values = [exam.values[0] for exam in exams if not exam.flaws]
        return InputColumn.checked({"range": round_range(values or [0]), "unit": unit}, f"The column {name!r}")
    if len(spellings) > MAX_CATEGORIES:
        raise UserError(
            f"The column {name!r} has {len(spellings):,} different values that are no numbers, and the limit is "
            f"{MAX_CATEGORIES}. Join them with --column-alias, or take it out of the inputs."
        )
    return InputColumn.checked({"categories": [spellings[key] for key in sorted(spellings)]}, f"The column {name!r}")
