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
    text = read_text(path)
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            for header in reader:
                keys = [column_key(name) for name in header]
                if {"file", "label"} <= set(keys):
                    _refuse_ambiguous(path, header, keys)
                    rows = [_row(reader.line_num, keys, cells) for cells in reader if "".join(cells).strip()]
                    return set(keys), rows
                if reader.line_num > _ROWS_BEFORE_HEADER:
                    break
        except csv.Error as error:
            raise UserError(f"{path}, line {reader.line_num}, cannot be read: {error}") from None
    raise UserError(f"{path} needs a header with the columns 'file' and 'label', and optionally 'patient' and 'split'.")


def _refuse_ambiguous(path: Path, header: list[str], keys: list[str]) -> None:
    for role in _ROLES:
        if keys.count(role) > 1:
            names = " and ".join(repr(name) for name, key in zip(header, keys, strict=True) if key == role)
            raise UserError(f"In {path}, the columns {names} could each be the {role}. Rename all but one.")


def _row(line: int, keys: list[str], cells: list[str]) -> Row:
    values = dict.fromkeys(keys, "") | {key: cell.strip() for key, cell in zip(keys, cells, strict=False)}
    return Row(line, values, overflows=bool("".join(cells[len(keys) :]).strip()))
