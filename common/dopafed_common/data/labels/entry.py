"""What each form of dataset gives, before patients, aliases and exams."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from dopafed_common.data.headers import Headers
from dopafed_common.data.records import Details

Cells = str | tuple[str, ...]
"""A label as it is written, or the cell of each finding's column."""


@dataclass(frozen=True, slots=True)
class Entry:
    path: Path
    cells: Cells
    split: str | None = None
    patient: str | None = None
    line: int | None = None
    extra: str | None = None
    is_faulty: bool = False
    exam: str | None = None
    """As the label file says it."""
    folder: str | None = None
    """The folder that is its exam if nothing else says so."""
    repeats: tuple[tuple[int, Cells], ...] = ()
    """Further rows about it that give another label, each with its line."""
    details: Details = ()


@dataclass(frozen=True)
class Entries:
    source: Path
    entries: list[Entry]
    has_splits: bool
    problems: list[str]
    notes: Iterable[str] = ()
    patient_column: str | None = None
    finding_columns: Sequence[str] = ()
    cautions: Sequence[str] = ()
    tangles: Sequence[str] = ()
    """Rows that cannot simply be skipped, because they change how another patient's rows are read.

    They are the same for every study.
    """
    left_out: Mapping[str, list[Path]] = field(default_factory=dict)
    doubt: str = ""
    """Why the folders may not be the classes that they are read as."""
    labels_exams: bool = False
    """Whether a row names several files at once."""
    has_exam_column: bool = False
    incomplete: Collection[tuple[str | None, str]] = ()
    """The exams of rows whose file is missing, each after its patient if a column names that."""
    header: Headers = field(default_factory=Headers)

    @property
    def root(self) -> Path:
        return self.source if self.source.is_dir() else self.source.parent
