"""The rows of a table that names no images.

Each such row counts as a file, so that no other code needs to know of them. It has the path TABLE/#KEY, where the key
is its patient and its exam. Its content is that name, and so stays the same when its cells change. It is there as long
as the table is.
"""

import os
from pathlib import Path
from urllib.parse import unquote

_MARK = "#"
_ESCAPES = {ord(letter): f"%{ord(letter):02X}" for letter in f"%/\\\0{_MARK}"}


def row_path(table: Path, patient: str, exam: str, repeat: int) -> Path:
    """Return a row's path. `repeat` is how many earlier rows have the same patient and no exam."""
    name = _MARK.join(part.translate(_ESCAPES) for part in ("", patient, exam, str(repeat + 1) if repeat else ""))
    return table / (name.rstrip(_MARK) or _MARK)


def is_table_row(path: Path) -> bool:
    """Return whether a path names one row of a table."""
    return path.name.startswith(_MARK) and os.path.isfile(path.parent)


def patient_and_exam(path: Path) -> tuple[str, str]:
    """Return what a row is known by. Without an id, its patient is its line in words."""
    _, patient, exam, *_ = *path.name.split(_MARK), "", ""
    return unquote(patient), unquote(exam)
