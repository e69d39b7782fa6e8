"""What is concluded from a label file's cells where nobody has said it, and which rows or columns made it so."""

import functools
import re
from collections.abc import Iterator

from dopafed_common.data.cells.meanings import Meanings, Unclear, marks_among, says_no
from dopafed_common.data.labels.columns import bare
from dopafed_common.data.labels.dataset import FoundRows
from dopafed_common.data.labels.joined import lists_of_findings
from dopafed_common.data.rows import Cells, Row

_FEW = 0.05
"""Rows that decide for all others are named if they are fewer than this share, or only one."""
_NO_FINDING = re.compile("(is)?(male|female|sex|gender|left|right|train|test|val|valid|holdout)")


def multi_label_rows(found: FoundRows, meanings: Meanings) -> list[Row]:
    """Those with columns of which not just one is marked, or with a list of findings in one cell."""
    labelled = [row for row in found.rows if row.split != "public"]
    lists = lists_of_findings({row.cells for row in labelled if isinstance(row.cells, str)}, meanings)

    @functools.cache
    def has_several(label: Cells) -> bool:
        if isinstance(label, str):
            return label in lists
        try:
            return meanings.class_in_columns(found.layout.finding_columns, label) is None
        except Unclear:
            return True

    return [row for row in labelled if has_several(row.cells)]


def task_tipped_by_few_rows(found: FoundRows, deciding: list[Row]) -> Iterator[str]:
    lines, rows = sorted({row.line for row in deciding if row.line}), len({row.line for row in found.rows})
    if 0 < len(lines) <= max(1, _FEW * rows) < rows:
        more = f", with {len(lines) - 1:,} more," if len(lines) > 1 else " alone"
        yield (
            f"In {found.source.name}, line {lines[0]}{more} makes the data multi-label, since it has not just one "
            "label. Mend it, or say what you mean with --multi-label or --single-label."
        )


def cautions_on_columns(found: FoundRows) -> Iterator[str]:
    """For columns that were taken as classes because of their cells alone."""
    labelled = [row for row in found.rows if row.split != "public"]
    marks = [dict(marks_among(cells)).keys() for cells in {row.cells for row in labelled}]
    columns, is_one_hot = found.layout.finding_columns, all(len(own) == 1 for own in marks)
    for place, name in enumerate(columns):
        if not is_one_hot and _NO_FINDING.fullmatch(bare(name)):
            yield f"The column {name!r} is read as a finding, since it holds 0 and 1. {_way_out(found, name)}"
        elif not is_one_hot and len(columns) > 2 and all(len(own - {place}) == 1 for own in marks):
            yield f"The column {name!r} alone makes the data multi-label. {_way_out(found, name)}"


def columns_tipped_by_one_patient(found: FoundRows) -> Iterator[str]:
    """Name each column that is taken as a class because of the cells of one patient, exam or line."""
    labelled = [row for row in found.rows if row.split != "public"]
    owners = [row.patient or row.exam or row.line for row in labelled]
    for place, name in enumerate(found.layout.finding_columns):
        filled = {owner: row.line for owner, row in zip(owners, labelled, strict=True) if row.cells[place]}
        if len(filled) == 1:
            (line,) = filled.values()
            yield f"The column {name!r} is read as a class only because of line {line}. {_way_out(found, name)}"


def _way_out(found: FoundRows, name: str) -> str:
    others = ",".join(other for other in found.layout.finding_columns if other != name)
    return f"If it is none, name the classes with --finding-columns {others!r}. If it is one, name it there too."


def repeats_of_unknown_patients(found: FoundRows) -> Iterator[str]:
    """Name a file that two lines label differently, where no column says that both mean one patient."""
    repeated = None if found.patient_origin else next((row for row in found.rows if row.repeats), None)
    if repeated:
        yield (
            f"Lines {repeated.line} and {repeated.repeats[0][0]} are both about {repeated.path.name!r}. Keep one, or "
            "if each row gives a finding, say so with --multi-label."
        )


def writes_out_absence(found: FoundRows) -> bool:
    """Return whether any column of findings says no in words or with a 0, and not only by an empty cell."""
    return bool(found.layout.finding_columns) and any(says_no(cell) for row in found.rows for cell in row.cells)


def unrecorded(found: FoundRows, meanings: Meanings) -> list[str]:
    """Name each of the study's findings that has no column."""
    columns = found.layout.finding_columns
    return [
        f"there is no column for the finding {name!r}; name it with --alias COLUMN=FINDING, or if it is not recorded "
        f"here, say so with --alias '{name}=ignore'"
        for name in (meanings.unrecorded(columns) if columns else ())
        if not meanings.is_ignored(name)
    ]
