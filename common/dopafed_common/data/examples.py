"""From a dataset's rows to a study's examples.

A row's label follows from that row, the layout and the study. An exam is made of one patient's rows, or without ids of
the rows that name it. So these functions give a patient the same examples whichever other rows they are given, and a
node gives them one patient's rows at a time.
"""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import Field

from dopafed_common.data.headers import NOT_DICOM, Header
from dopafed_common.data.meanings import Meanings, Unclear, agreed, all_findings
from dopafed_common.data.records import Cells, Exam, Findings, Layout, Record, Row
from dopafed_common.data.text import class_key
from dopafed_common.schema import Document, Text, absent

HeaderOf = Callable[[Path], Header]
Labeller = Callable[[Cells], str | Findings | None]
"""It returns the label that some cells mean, or None if an alias leaves the image out, or raises Unclear."""
Pattern = Annotated[Text | None, Field(exclude_if=absent)]
"""Case and spacing play no part in a pattern, * stands for any text, and | separates alternatives."""


class Series(Document):
    """The DICOM series that a study uses."""

    modality: Pattern = None
    """A pattern for DICOM's modality, such as `CT`. By default any is used."""
    body_part: Pattern = None
    """A pattern for the body part, such as `chest`. By default any is used."""
    description: Pattern = None
    """A pattern for the series description, such as `lung|*b70*`. By default any is used."""

    def includes(self, header: Header, aliases: Mapping[str, str]) -> bool:
        """Return whether a file is of these series. A file that is not DICOM names no series, and always is.

        `aliases` give a hospital's own names their meanings.
        """
        return header is NOT_DICOM or all(
            fits(_meaning(getattr(header, field), aliases), pattern) for field, pattern in self if pattern
        )

    @property
    def words(self) -> str:
        return ", ".join(f"{field.replace('_', ' ')} {pattern!r}" for field, pattern in self if pattern) or "any"


def _meaning(name: str, aliases: Mapping[str, str]) -> str:
    return next((meaning for pattern, meaning in aliases.items() if fits(name, pattern)), name)


def fits(name: str, pattern: str) -> bool:
    """Return whether a name fits a `Pattern`."""
    literal = re.sub(r"[\[?]", r"[\g<0>]", pattern)
    return any(fnmatch.fnmatchcase(_folded(name), _folded(choice)) for choice in literal.split("|"))


def _folded(text: str) -> str:
    return " ".join(text.casefold().split())


class LabelledRow(NamedTuple):
    """A row with the label that its cells mean in a study."""

    row: Row
    label: str | Findings | None
    """The label is None if the row has a problem."""


@dataclass
class LabelledRows:
    """Some rows with their labels, and the files that were left out."""

    rows: list[LabelledRow] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    ignored: list[Path] = field(default_factory=list)
    """Files that an alias leaves out."""
    unwanted: list[Path] = field(default_factory=list)
    """Files of other series than the study's."""


@dataclass
class Examples:
    """The examples that some rows make, and the problems that were found."""

    records: list[Record] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    faulty: list[Path] = field(default_factory=list)
    """Files that a problem keeps out of `records`."""


def labeller(columns: Sequence[str], meanings: Meanings, multi_label: bool, writes_absence: bool = False) -> Labeller:
    """Return the function that reads a row's cells. `columns` are the layout's columns of findings."""

    def label(cells: Cells) -> str | Findings | None:
        if isinstance(cells, str):
            return meanings.findings_in_cell(cells) if multi_label else meanings.class_of(cells)
        if multi_label:
            return meanings.findings_in_columns(columns, cells, writes_absence)
        return meanings.class_in_columns(columns, cells)

    return label


def label_rows(
    rows: Iterable[Row], label_of: Labeller, series: Series | None, series_aliases: dict[str, str], header: HeaderOf
) -> LabelledRows:
    """Give each row its label, unless it is of other series than `series`."""
    found = LabelledRows()
    for row in rows:
        if series and not series.includes(header(row.path), series_aliases):
            found.unwanted.append(row.path)
            continue
        try:
            label = "" if row.split == "public" else _label_of_all_lines(row, label_of)
        except Unclear as unclear:
            found.problems.append(f"{place_in_words(row)} {unclear}")
            found.rows.append(LabelledRow(row, None))
            continue
        if label is None:
            found.ignored.append(row.path)
        else:
            found.rows.append(LabelledRow(row, None if row.is_faulty else label))
    return found


def place_in_words(row: Row) -> str:
    """Say where the operator finds a row."""
    return f"line {row.line}: {row.path.name!r}" if row.line else repr(str(row.path))


def _label_of_all_lines(row: Row, label_of: Labeller) -> str | Findings | None:
    first = label_of(row.cells)
    if not row.repeats:
        return first
    others = [(line, label_of(cells)) for line, cells in row.repeats]
    if isinstance(first, Findings):
        return all_findings([first, *(other for _, other in others if isinstance(other, Findings))])
    for line, other in others:
        if class_key(str(other or "")) != class_key(str(first or "")):
            raise Unclear(
                f"is in lines {row.line} and {line}, as {first or 'ignored'!r} and as {other or 'ignored'!r}; keep "
                "one, or if each row gives a finding, say so with --multi-label"
            )
    return first


def as_images(rows: Sequence[LabelledRow], layout: Layout, header: HeaderOf) -> Examples:
    """Make an example of each row."""
    found = Examples()
    for row, label in rows:
        if label is None:
            found.faulty.append(row.path)
            continue
        source = Exam(row.path.name, (row.path,), row.masks) if layout.has_masks else row.path
        found.records.append(Record(source, label, row.patient, row.split, row.extra, row.details))
    return found


def exam_name(row: Row, header: HeaderOf) -> str | None:
    """Return the exam that a row's cell, its DICOM header or its folder puts it in."""
    return row.exam or header(row.path).study or row.folder


def exam_key(row: Row, header: HeaderOf) -> tuple[str | None, str]:
    """Return what the rows of one exam have in common. An exam never reaches across two patients."""
    if row.exam:
        return row.patient, class_key(row.exam)
    return row.patient, exam_name(row, header) or str(row.path)


def as_exams(rows: Sequence[LabelledRow], layout: Layout, header: HeaderOf) -> Examples:
    """Make an example of each exam. One row with a problem keeps its whole exam out."""
    found = Examples()
    exams: dict[tuple[str | None, str], list[LabelledRow]] = defaultdict(list)
    for labelled in rows:
        if layout.has_exam_column and not exam_name(labelled.row, header):
            found.problems.append(f"{labelled.row.path} has no exam; give it one in the label file")
            found.faulty.append(labelled.row.path)
        else:
            exams[exam_key(labelled.row, header)].append(labelled)
    for own in exams.values():
        first = own[0].row
        names = {row.path: row.channels for row, _ in own}
        files = tuple(sorted(row.path for row, _ in own))
        channels = tuple(names[path] for path in files) if any(names.values()) else ()
        masks = tuple(sorted({mask for row, _ in own for mask in row.masks}))
        exam = Exam(exam_name(first, header) or str(first.path), files, masks, channels)
        labels = [label for _, label in own if label is not None]
        conflicts = list(_conflicts(exam, own, labels))
        found.problems += conflicts
        if conflicts or len(labels) < len(own):
            found.faulty += files
            continue
        details = agreed([row.details for row, _ in own])
        found.records.append(Record(exam, _joined(labels), first.patient, first.split, first.extra, details))
    return found


def _conflicts(exam: Exam, rows: Sequence[LabelledRow], labels: Sequence[str | Findings]) -> Iterator[str]:
    classes = {class_key(label): label for label in labels if isinstance(label, str)}
    splits = {row.split for row, _ in rows if row.split}
    if len(classes) > 1:
        yield (
            f"{exam} has images with the labels {' and '.join(map(repr, sorted(classes.values())))}; give an exam one "
            "label, or learn from single images with --per image"
        )
    elif len(splits) > 1:
        yield f"{exam} is in the splits {' and '.join(sorted(splits))}; keep each exam in one"


def _joined(labels: Sequence[str | Findings]) -> str | Findings:
    """Return an exam's label. A finding in any of its images is the exam's."""
    findings = [label for label in labels if isinstance(label, Findings)]
    return all_findings(findings) if findings else labels[0]
