"""Finding the header and the rows of a label file."""

import csv
import io
from dataclasses import dataclass
from pathlib import Path

from dopafed_common.data.text import read_text
from dopafed_common.errors import UserError

_ROLES = {
    "file": ("file", "filename", "filepath", "path", "image", "imageid", "imagename", "imagepath"),
    "label": ("label", "class", "diagnosis"),
    "patient": ("patient", "patientid", "subject", "subjectid"),
    "split": ("split",),
}
_ROWS_BEFORE_HEADER = 20


@dataclass(frozen=True)
class Row:
    line: int
    cells: dict[str, str]
    """By `column_key`."""
    overflows: bool


def column_key(name: str) -> str:
    """A column's role if its name is a usual one for that, and otherwise its name without case and punctuation."""
    bare = "".join(letter for letter in name.casefold() if letter.isalnum())
    return next((role for role, names in _ROLES.items() if bare in names), bare)


def read_table(path: Path) -> tuple[set[str], list[Row]]:
    """The column keys and the rows that are not blank. Every cell stays text."""
    lines = read_text(path).split("\n")
    place, delimiter, header = _header(path, lines)
    keys = [column_key(name) for name in header]
    _refuse_ambiguous(path, header, keys)
    # Strict, or a quote that is never closed would swallow the rest of the file.
    body = io.StringIO("\n".join(lines[place:]))
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
    rows, line = [], place + 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                rows.append(_row(line, keys, cells))
            line = place + reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {line}, cannot be read ({error}). Check the quotes there.") from None
    return set(keys), rows


def _header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """Its line number, its delimiter and its names."""
    for number, line in enumerate(lines[:_ROWS_BEFORE_HEADER], 1):
        for delimiter in ",;\t|":
            header = next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True))
            if {"file", "label"} <= set(map(column_key, header)):
                return number, delimiter, header
    raise UserError(f"{path} needs a header with the columns 'file' and 'label', and optionally 'patient' and 'split'.")


def _refuse_ambiguous(path: Path, header: list[str], keys: list[str]) -> None:
    for role in _ROLES:
        if keys.count(role) > 1:
            names = " and ".join(repr(name) for name, key in zip(header, keys, strict=True) if key == role)
            raise UserError(f"In {path}, the columns {names} could each be the {role}. Rename all but one.")


def _row(line: int, keys: list[str], cells: list[str]) -> Row:
    values = dict.fromkeys(keys, "") | {key: cell.strip() for key, cell in zip(keys, cells, strict=False)}
    if any("\n" in values.get(role, "") for role in _ROLES):
        raise csv.Error("a cell runs over several lines")
    return Row(line, values, overflows=bool("".join(cells[len(keys) :]).strip()))
