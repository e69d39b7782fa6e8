"""Lists of patient ids, as an officer types or saves them."""

import logging
import re
from collections.abc import Iterable
from pathlib import Path

from dopafed_common.data.cells.mangled import is_mangled
from dopafed_common.data.labels.columns import bare, candidates
from dopafed_common.data.labels.sheets import Rows, read_rows
from dopafed_common.data.reading import AS_FOUND
from dopafed_common.errors import UserError

log = logging.getLogger(__name__)

_Row = tuple[int, list[str]]
_ALONE = {"id", "ids", "patients", "patientids"}
"""Further names for the only column."""


def read_ids(path: Path, sheet: str | None = None) -> list[str]:
    """One id on each line, or a table with a column of patients. No line is passed over in silence."""
    if not path.is_file():
        raise UserError(f"There is no file at {path}.")
    lines = _filled(read_rows(path, lambda cells: any(map(str.strip, cells)), sheet))
    table = _filled(read_rows(path, _fitness, sheet))
    if table:
        _pass_over_title(path, [(line, cells) for line, cells in lines if line < table[0][0]])
        ids = _column(path, table[0][1], table[1:])
    else:
        ids = [_only_id(path, line, cells) for line, cells in lines]
        ids = ids[1:] if ids and bare(ids[0]) in _ALONE else ids
    ids = checked_ids(ids)
    if not ids:
        raise UserError(f"{path} has no patient ids. Write one on each line.")
    return ids


def checked_ids(ids: Iterable[str]) -> list[str]:
    found = [patient.strip() for patient in ids if patient.strip()]
    mangled = list(filter(is_mangled, found))
    if mangled:
        raise UserError(f"{mangled[0]!r} is what a spreadsheet made of an id. Export the ids again, as text.")
    list_numbers = [patient for patient in found if re.fullmatch(r"\(?\d{1,4}[.):]", patient)]
    if list_numbers:
        raise UserError(f"{list_numbers[0]!r} looks like the number of an item in a list. Give only the ids.")
    several = [patient for patient in found if set(patient) & set(",;\t|")]
    if several:
        raise UserError(
            f"{several[0]!r} could be several ids. Give each by itself. If it is one id, write a space in place of "
            "the comma or other mark."
        )
    return found


def _filled(rows: Rows) -> list[_Row]:
    return [(line, cells) for line, cells in rows if any(map(str.strip, cells))]


def _pass_over_title(path: Path, rows: list[_Row]) -> None:
    for line, cells in rows:
        if any(re.fullmatch(r"\S*\d\S*", cell.strip()) for cell in cells):
            raise UserError(
                f"Line {line} of {path} may hold an id, and comes before the header. Keep one header, on top."
            )
        log.warning("Passed over line %d of %s, before the header: %r", line, path, " ".join(cells).strip()[:80])


def _column(path: Path, header: list[str], rows: list[_Row]) -> list[str]:
    place, *others = candidates(header, "patient", AS_FOUND)
    if others:
        raise UserError(f"In {path}, several columns could hold the patients. Keep only one of them.")
    width = max(number for number, name in enumerate(header, 1) if name.strip())
    for line, cells in rows:
        runs_on = path.suffix.lower() != ".xlsx" and any("\n" in cell for cell in cells)
        if runs_on or any(map(str.strip, cells[width:])):
            raise UserError(f"Line {line} of {path} has more cells than the header, or a quote that runs on. Fix it.")
        if not "".join(cells[place : place + 1]).strip():
            raise UserError(f"Line {line} of {path} has no id in the column {header[place]!r}. Fix it or remove it.")
    return [cells[place] for _, cells in rows if cells != header]


def _fitness(header: list[str]) -> int:
    return len(header) if candidates(header, "patient", AS_FOUND) else 0


def _only_id(path: Path, line: int, cells: list[str]) -> str:
    first, *others = filter(str.strip, cells)
    if others:
        raise UserError(
            f"{path} has several cells in line {line}. Write one id on each line, or name a column patient."
        )
    return first
