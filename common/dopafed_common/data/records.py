"""What a dataset comes to once its folders and tables have been read.

A dataset is a `Row` for each image file, and one `Layout`. Every command reads data into this form, and a node keeps it
as its catalogue. No study bears on either. For a study, `examples` turns the rows into a `Record` for each example,
which has a label and a `Source`: one file, or the files of an `Exam`.
"""

import hashlib
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import Field

from dopafed_common.schema import Document

SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
    "public": "public",
}
Details = tuple[tuple[str, str], ...]
"""The name of each column that a study may ask for, with an example's value in it."""
Cells = str | tuple[str, ...]
"""A label as it is written, or the cell of each finding's column."""


class Mask(NamedTuple):
    """A file that marks structures in an example."""

    path: str
    sha256: str = ""
    """Once the hash is known, any other content is refused."""
    labels: tuple[tuple[str, tuple[int, ...]], ...] = ()
    """The name of each thing that it marks, with its values, if the dataset declares them."""
    aliases: tuple[tuple[str, str], ...] = ()
    """What the operator says that names mean, such as a segment's. An approval has them, and a catalogue does not."""


@dataclass(frozen=True, slots=True)
class Exam:
    """The files of one example, with any masks."""

    name: str
    files: tuple[Path, ...]
    """They are in the order of their paths."""
    masks: tuple[Mask, ...] = ()
    """The masks are the exam's label, and no part of its hash."""
    channels: tuple[tuple[str, ...], ...] = ()
    """For each file, the name of each channel in it. It is empty if no file has any."""
    declared: tuple[str, ...] = ()
    """The study's channels, once the files have been matched to them. `channels` then has the study's names."""
    values: tuple[float | None, ...] = ()
    """Its value in each of the model's input columns, or None where it has none. They are no part of its hash."""
    flaws: tuple[tuple[str, str], ...] = ()
    """The name of each of those columns whose cell is unfit, with the cell and the cause in words."""

    @property
    def missing_channels(self) -> list[str]:
        """The study's channels that no file has. A file that names none has them all, in their order."""
        present = {name for names in self.channels for name in names or self.declared}
        return [name for name in self.declared if name not in present]

    def __str__(self) -> str:
        place = str(place_of(self))
        if place.endswith(self.name):
            return place
        if place == ".":
            return f"the exam {self.name!r}"
        return f"the exam {self.name!r} in {place}"


Source = Path | Exam
"""Where one example comes from."""


def files_of(source: Source | str) -> tuple[Path, ...]:
    """Return an example's image files."""
    return source.files if isinstance(source, Exam) else (Path(source),)


def masks_of(source: Source | str) -> tuple[Mask, ...]:
    """Return an example's masks."""
    return source.masks if isinstance(source, Exam) else ()


def values_of(source: Source | str) -> tuple[float | None, ...]:
    """Return an example's values in the model's input columns, or nothing if it has not been given any."""
    return source.values if isinstance(source, Exam) else ()


def channels_of(source: Source) -> tuple[tuple[str, ...], ...]:
    """Return the names of the channels in each of an example's files."""
    if isinstance(source, Exam) and source.channels:
        return source.channels
    return ((),) * len(files_of(source))


def place_of(source: Source) -> Path:
    """Return an example's only file, or the folder that holds all its files."""
    files = files_of(source)
    if len(files) == 1:
        return files[0]
    return Path(os.path.commonpath(files) or ".")


def joint_hash(hashes: Iterable[str]) -> str:
    """Return one hash for several, in whatever order they come. A single hash stands for itself."""
    found = sorted(hashes)
    if len(found) == 1:
        return found[0]
    return hashlib.sha256(" ".join(found).encode()).hexdigest()


@dataclass(frozen=True, slots=True)
class Row:
    """One image file, with all that the dataset says of it."""

    path: Path
    cells: Cells
    split: str | None = None
    patient: str | None = None
    line: int | None = None
    """The row's line in the label file, for messages."""
    extra: str | None = None
    """The row's cell in the column by which a simulation shares the data out."""
    is_faulty: bool = False
    exam: str | None = None
    """The exam that the label file gives it."""
    folder: str | None = None
    """The folder that is its exam if neither the label file nor its header names one."""
    repeats: tuple[tuple[int, Cells], ...] = ()
    """Further lines about it that give another label, each with its number."""
    details: Details = ()
    masks: tuple[Mask, ...] = ()
    channels: tuple[str, ...] = ()
    """The dataset's own name for each channel in the file, in their order, if its layout gives them."""


class Layout(Document):
    """The choices that hold for a whole dataset."""

    has_patients: bool = False
    has_splits: bool = False
    has_exam_column: bool = False
    has_masks: bool = False
    """Whether the labels are masks."""
    has_images: Annotated[bool, Field(exclude_if=bool)] = True
    """Without any, each row of the label file stands for a file."""
    is_workbook: bool = False
    finding_columns: list[str] = Field(default=[])
    origins: dict[str, str] = Field(default={})
    """Where the files, labels, patients, splits and exams come from, in words."""
    table_format: str = ""
    """The label file's header row, separator and encoding, in words."""


@dataclass(frozen=True, slots=True)
class Findings:
    """One image's labels in a multi-label dataset. What is not named is absent."""

    present: tuple[str, ...] = ()
    unknown: tuple[str, ...] = ()
    others_unknown: bool = False

    def __str__(self) -> str:
        names = [*self.present, *(f"{name}?" for name in self.unknown)]
        if self.others_unknown:
            names.append("?")
        return "|".join(names) or "no finding"


@dataclass(frozen=True, slots=True)
class Record:
    """One example with its label."""

    path: Source
    label: str | Findings
    """The label is empty only in the public split."""
    patient: str | None = None
    split: str | None = None
    extra: str | None = field(default=None, compare=False)
    """The example's cell in the column by which a simulation shares the data out."""
    details: Details = field(default=(), compare=False)

    @property
    def names(self) -> tuple[str, ...]:
        """Return the example's class, or the findings that it has."""
        if isinstance(self.label, Findings):
            return self.label.present
        return (self.label,) if self.label else ()
