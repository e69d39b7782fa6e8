"""The rows of a CSV, TSV or xlsx file, as text.

The header is the best fitting of the first rows, which also chooses the separator or the sheet. A workbook's cell reads
as the spreadsheet shows it.
"""

import csv
import datetime
import itertools
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dopafed_common.data import limits
from dopafed_common.data.limits import MAX_CELL_LENGTH, MAX_ROWS, NotReadable
from dopafed_common.data.links import refuse_loop
from dopafed_common.data.text import read_text_and_encoding
from dopafed_common.errors import UserError

Rows = Iterator[tuple[int, list[str]]]
"""Each row's cells, after its line number. The first row is the header."""
Fitness = Callable[[list[str]], int]
"""A function that says how well a row would do as the header, or 0 if not at all."""

_ROWS_BEFORE_HEADER = 20
_SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
_ZIP, _OLD_EXCEL = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
# A spreadsheet keeps this many digits of a number.
_DIGITS = 15
_FIRST_ROUNDED = 10**11  # From here on, it shows six digits, and writes no more to a CSV file.
_MAX_SHEET_ROWS = 2**20  # Excel's own limit.
_FIX = "Keep only the rows and columns that label images."

warnings.filterwarnings("ignore", module=r"openpyxl\.")


class NumberCell(str):
    """A cell that a workbook stores as a number. Its point is a decimal one, however the workbook shows it."""

    __slots__ = ()


@dataclass
class TableFormat:
    """How a label file turned out to be written."""

    words: str = ""
    ambiguities: list[str] = field(default_factory=list)

    def choose_header(self, first_rows: list[list[str]], fitness: Fitness, kind: str) -> int:
        """Return how many of the first rows come before the header."""
        fits = list(map(fitness, first_rows)) or [0]
        best = fits.index(max(fits))
        self.words = f"{kind}, with its header in line {best + 1}"
        self.ambiguities = [
            f"Lines {place + 1} and {best + 1} could each be the header. Remove one, or name the columns with "
            "--file-column and --label-column."
            for place in range(best)
            if fits[place] and len(first_rows[place]) == len(first_rows[best])
        ]
        return best


def read_rows(path: Path, fitness: Fitness, sheet: str | None, found: TableFormat | None = None) -> Rows:
    """Yield a table's header and its rows, or nothing if none of the first rows will do as a header.

    `found` is filled in once the header has been yielded.
    """
    found = found or TableFormat()
    refuse_loop(path)
    with path.open("rb") as file:
        start = file.read(4)
    if start == _OLD_EXCEL:
        raise UserError(f"{path} is an old or a password-protected Excel file. Save it as xlsx or CSV, unprotected.")
    if start != _ZIP and sheet:
        raise UserError(f"{path} is not an xlsx file, so it has no sheets. Leave out --sheet.")
    try:
        if start == _ZIP:
            yield from _workbook_rows(path, fitness, sheet, found)
        else:
            yield from _within_limits(_text_rows(path, fitness, found))
    except NotReadable as reason:
        raise UserError(f"{path} {reason}") from None


def _within_limits(rows: Rows, max_rows: int = MAX_ROWS) -> Rows:
    """Pass rows on until the table is beyond a limit.

    A short row counts as wide as the header, and a workbook's shared string counts each time that it is used.
    """
    width = cells = letters = 0
    for line, row in rows:
        width = width or len(row)
        cells, length = cells + max(width, len(row)), sum(map(len, row))
        letters += length
        _check_size(line, cells, max_rows)
        if len(row) > limits.MAX_COLUMNS:
            raise NotReadable(f"has more than the limit of {limits.MAX_COLUMNS:,} columns in line {line}. {_FIX}")
        if length > MAX_CELL_LENGTH and max(map(len, row)) > MAX_CELL_LENGTH:
            raise NotReadable(f"has a cell of more than the limit of {MAX_CELL_LENGTH:,} characters in line {line}.")
        if letters > limits.MAX_TABLE_BYTES:
            raise NotReadable(f"has more than the limit of {limits.MAX_TABLE_BYTES:,} characters. {_FIX}")
        yield line, row


def _check_size(rows: int, cells: int, max_rows: int = MAX_ROWS) -> None:
    if rows > max_rows or cells > limits.MAX_CELLS:
        raise NotReadable(
            f"has more than the limit of {max_rows:,} rows or {limits.MAX_CELLS:,} cells, counting empty ones. {_FIX}"
        )


def _lines(text: str) -> Iterator[str]:
    return (match[0] for match in re.finditer("[^\n]*\n|[^\n]+", text))


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))


def _text_rows(path: Path, fitness: Fitness, found: TableFormat) -> Rows:
    text, encoding = read_text_and_encoding(path, limits.MAX_TABLE_BYTES)
    first_lines = [line[:MAX_CELL_LENGTH].rstrip("\n") for line in itertools.islice(_lines(text), _ROWS_BEFORE_HEADER)]
    trials = [(line, delimiter) for line in first_lines or [""] for delimiter in _SEPARATORS]
    _, delimiter = max(trials, key=lambda trial: fitness(_cells(*trial)))
    first_rows = [_cells(line, delimiter) for line in first_lines or [""]]
    before = found.choose_header(first_rows, fitness, f"{encoding} text, separated by {_SEPARATORS[delimiter]}")
    header = first_rows[before]
    if not fitness(header):
        return
    _check_size(text.count("\n"), text.count(delimiter))
    yield before + 1, header
    # Strict, or a quote that is never closed would swallow the rest of the file.
    body = itertools.islice(_lines(text), before + 1, None)
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = before + 2
    try:
        for cells in reader:
            # ="007" is how an export keeps a spreadsheet from dropping the zeros.
            yield line, [cell[2:-1] if cell.startswith('="') and cell.endswith('"') else cell for cell in cells]
            line = before + 2 + reader.line_num
    except csv.Error as error:
        raise UserError(f"{path}, line {line}, cannot be read ({error}). Check the quotes there.") from None


def _workbook_rows(path: Path, fitness: Fitness, sheet_name: str | None, found: TableFormat) -> Rows:
    from dopafed_common.data.labels.workbook import open_workbook  # openpyxl is slow to import.

    try:
        with path.open("rb") as file, closing(open_workbook(file)) as book:
            if sheet_name and sheet_name not in book.sheetnames:
                raise UserError(f"{path} has no sheet {sheet_name!r}. It has {', '.join(map(repr, book.sheetnames))}.")
            sheets = [book[sheet_name]] if sheet_name else [s for s in book.worksheets if s.sheet_state == "visible"]
            starts = {sheet: itertools.islice(_sheet_rows(sheet), _ROWS_BEFORE_HEADER) for sheet in sheets}
            first_rows = {sheet: [cells for _, cells in rows] for sheet, rows in starts.items()}
            fits = {sheet: max(map(fitness, rows), default=0) for sheet, rows in first_rows.items()}
            fitting = [sheet for sheet in sheets if 0 < fits[sheet] == max(fits.values())]
            if len(fitting) > 1:
                names = " and ".join(repr(sheet.title) for sheet in fitting)
                raise UserError(f"In {path}, the sheets {names} could each hold the labels. Choose one with --sheet.")
            for sheet in fitting:
                before = found.choose_header(first_rows[sheet], fitness, f"the sheet {sheet.title!r} of a workbook")
                yield from itertools.islice(_sheet_rows(sheet), before, None)
    except (UserError, NotReadable):
        raise
    except Exception as error:  # zipfile, the XML parser and openpyxl each raise their own.
        raise UserError(
            f"{path} cannot be read as an xlsx file ({error!s:.300}). Save it again, as xlsx or CSV."
        ) from None


def _sheet_rows(sheet: Any) -> Rows:
    sheet.reset_dimensions()  # Some programs write a wrong size, and rows beyond it would be lost.
    rows = ([_as_shown(cell) for cell in row] for row in sheet.iter_rows())
    return _within_limits(enumerate(rows, 1), _MAX_SHEET_ROWS)


def _as_shown(cell: Any) -> str:
    """Return a workbook's cell as text.

    A number with the format 000 is the id 007. One that has lost digits comes as 1.2E+17, which is no id.
    """
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ")
    if isinstance(value, int | float) and not abs(value) <= sys.float_info.max:
        raise NotReadable(f"has a number in the cell {cell.coordinate} that is too large for a spreadsheet. Fix it.")
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value)
    return NumberCell(_number_as_shown(value, cell.number_format or ""))


def _number_as_shown(value: float, number_format: str) -> str:
    if value != int(value):
        return str(value)
    rounded = f"{value:.5E}"
    # This is what 2.02E+11 becomes when a CSV file is opened and saved as a workbook.
    was_rounded = "E+" in number_format and abs(value) >= _FIRST_ROUNDED and float(rounded) == value
    if was_rounded or abs(value) >= 10**_DIGITS:
        return rounded
    return str(int(value)).zfill(len(number_format) if re.fullmatch("0+", number_format) else 0)
