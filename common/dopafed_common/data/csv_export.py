"""Writing CSV that a spreadsheet shows as it was meant."""

import csv
import io
import re
from collections.abc import Iterable

from dopafed_common.terminal import as_text

Cell = str | int | float | None

# Excel shows a whole number of 12 digits as 1.23E+11.
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,10}|[1-9][0-9]{0,2}(,[0-9]{3}){1,3})(\.[0-9]+)?%?")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
# What Excel takes for a number, a date, a time or a truth value. None of it has a quote, so it cannot leave ="...".
_CONVERTED = re.compile(
    rf"[0-9][-0-9.,/: ]*(e[-+]?[0-9]+|[ap]m?)?|\.[0-9]+|\([0-9]+\)|true|false"
    rf"|[0-9]{{1,4}}[-/ ]?{_MONTH}[-/ 0-9]*|{_MONTH}[-/ ]?[0-9][-/, 0-9]*",
    re.IGNORECASE,
)


def csv_for_excel(rows: Iterable[Iterable[Cell]]) -> bytes:
    """Return the content of a CSV file that people open in a spreadsheet.

    The byte order mark tells Excel that the file is UTF-8. Text that it would change, such as 00099 or 1-2, is written
    as ="00099", and text that it would run as a formula gets an apostrophe. Plain numbers stay numbers.
    """
    text = io.StringIO()
    csv.writer(text).writerows(map(_protected, row) for row in rows)
    return text.getvalue().encode("utf-8-sig", errors="backslashreplace")


def _protected(cell: Cell) -> Cell:
    if not isinstance(cell, str) or _PLAIN_NUMBER.fullmatch(cell):
        return cell
    if _CONVERTED.fullmatch(cell):
        return f'="{cell}"'
    return as_text(cell)
