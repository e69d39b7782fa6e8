"""What each form of dataset gives, before patients and aliases."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, slots=True)
class Entry:
    path: Path
    cells: str | tuple[str, ...]
    """The label as it is written, or the cell of each finding's column."""
    split: str | None = None
    patient: str | None = None
    line: int | None = None
    extra: str | None = None
    is_faulty: bool = False


@dataclass(frozen=True)
class Entries:
    source: Path
    entries: list[Entry]
    has_splits: bool
    problems: list[str]
    notes: Iterable[str] = ()
    patient_column: str | None = None
    finding_columns: Sequence[str] = ()
