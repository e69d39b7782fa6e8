"""What a dataset comes to once its folders and tables have been read: a row for each image file, and one layout.

Every command reads data into this form, and a node keeps it as its catalogue. Nothing here depends on a study.
`examples` turns rows into a study's examples.
"""

from dataclasses import dataclass
from pathlib import Path

from pydantic import Field

from dopafed_common.data.records import Details
from dopafed_common.data.sources import Mask
from dopafed_common.schema import Document

Cells = str | tuple[str, ...]
"""A label as it is written, or the cell of each finding's column."""


@dataclass(frozen=True, slots=True)
class Row:
    """One image file, with all that the dataset says of it."""

    path: Path
    cells: Cells
    split: str | None = None
    patient: str | None = None
    line: int | None = None
    """In the label file, for messages."""
    extra: str | None = None
    """Its cell in the column by which a simulation shares the data out."""
    is_faulty: bool = False
    exam: str | None = None
    """The exam that the label file gives it."""
    folder: str | None = None
    """The folder that is its exam if neither the label file nor its header names one."""
    repeats: tuple[tuple[int, Cells], ...] = ()
    """Further lines about it that give another label, each with its number."""
    details: Details = ()
    masks: tuple[Mask, ...] = ()


class Layout(Document):
    """The choices that hold for a whole dataset."""

    has_patients: bool = False
    has_splits: bool = False
    has_exam_column: bool = False
    has_masks: bool = False
    """Whether the labels are masks."""
    is_workbook: bool = False
    finding_columns: list[str] = Field(default=[])
    origins: dict[str, str] = Field(default={})
    """Where the files, labels, patients, splits and exams come from, in words."""
    table_format: str = ""
    """The label file's header row, separator and encoding, in words."""
