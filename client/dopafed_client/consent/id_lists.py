"""Lists of patient ids, as an officer types or saves them."""

from collections.abc import Iterable
from pathlib import Path

from dopafed_common.data.labels.columns import bare, candidates
from dopafed_common.data.labels.patients import is_mangled
from dopafed_common.data.labels.sheets import read_rows
from dopafed_common.data.reading import AS_FOUND
from dopafed_common.errors import UserError

_ALONE = {"id", "ids", "patients", "patientids"}
"""Further names for the only column."""


def read_ids(path: Path) -> list[str]:
    """One id on each line, or a table with a column of patients."""
    if not path.is_file():
        raise UserError(f"There is no file at {path}.")
    rows = list(read_rows(path, _fitness, None))
    header = rows.pop(0)[1] if rows else []
    if len(places := candidates(header, "patient", AS_FOUND)) > 1:
        raise UserError(f"In {path}, several columns could hold the patients. Keep only one of them.")
    if sum(bool(name.strip()) for name in header) > 1:
        ids = [cells[places[0]] for _, cells in rows if len(cells) > places[0]]
    else:
        rows = rows if header else list(read_rows(path, lambda _: 1, None))
        ids = [_only_id(path, line, cells) for line, cells in rows if any(map(str.strip, cells))]
        ids = ids[1:] if ids and bare(ids[0]) in _ALONE else ids
    if not (ids := checked_ids(ids)):
        raise UserError(f"{path} has no patient ids. Write one on each line.")
    return ids


def checked_ids(ids: Iterable[str]) -> list[str]:
    found = [patient.strip() for patient in ids if patient.strip()]
    if mangled := list(filter(is_mangled, found)):
        raise UserError(f"{mangled[0]!r} is what a spreadsheet made of an id. Export the ids again, as text.")
    if several := [patient for patient in found if set(patient) & set(",;\t|")]:
        raise UserError(
            f"{several[0]!r} could be several ids. Give each by itself. If it is one id, write a space in place of "
            "the comma or other mark."
        )
    return found


def _fitness(header: list[str]) -> int:
    return len(header) if candidates(header, "patient", AS_FOUND) else 0


def _only_id(path: Path, line: int, cells: list[str]) -> str:
    first, *others = filter(str.strip, cells)
    if others:
        raise UserError(
            f"{path} has several cells in line {line}. Write one id on each line, or name a column patient."
        )
    return first
