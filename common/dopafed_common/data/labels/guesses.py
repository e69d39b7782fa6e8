"""What is concluded from a label file's cells where nobody has said it, and which rows or columns made it so.

The cells can show that the labels are findings, that a column is a class, or that one cell holds several labels and
would otherwise pass for a further class. Where a few rows tip such a conclusion for all the others, they are named,
with the option that settles it.
"""

import functools
import re
from collections.abc import Set
from dataclasses import replace

from dopafed_common.data.labels import FoundRows
from dopafed_common.data.labels.columns import bare
from dopafed_common.data.meanings import Meanings, Unclear, is_missing, marks_among, says_no
from dopafed_common.data.records import Cells, Row

_FEW = 0.05
"""Rows that decide for all others are named if they are fewer than this share, or only one."""
_NO_FINDING = re.compile("(is)?(male|female|sex|gender|left|right|train|test|val|valid|holdout)")

_SEPARATOR = re.compile(r"[|;,/\\+&،؛、，；]| (?:and|und|et|or) ", re.IGNORECASE)  # noqa: RUF001
_DECIMAL = re.compile("[-+]?[0-9][0-9. ]*(,[0-9]+)+")


def guess_multi_label(found: FoundRows, meanings: Meanings) -> bool:
    """Return whether any row does not mark exactly one column, or lists findings in one cell."""
    labelled = [row for row in found.rows if row.split != "public"]
    lists = _lists_of_findings({row.cells for row in labelled if isinstance(row.cells, str)}, meanings)

    @functools.cache
    def has_several(label: Cells) -> bool:
        if isinstance(label, str):
            return label in lists
        try:
            return meanings.class_in_columns(found.layout.finding_columns, label) is None
        except Unclear:
            return True

    deciding = [row for row in labelled if has_several(row.cells)]
    if not deciding:
        return False
    lines, rows = sorted({row.line for row in deciding if row.line}), len({row.line for row in found.rows})
    if are_few(len(lines), rows):
        more = f", with {len(lines) - 1:,} more," if len(lines) > 1 else " alone"
        found.ambiguities.append(
            f"In {found.source.name}, line {lines[0]}{more} makes the data multi-label, since it has not just one "
            "label. Fix it, or say what you mean with --multi-label or --single-label."
        )
    repeated = next((row for row in found.rows if row.repeats), None)
    if repeated and not found.patient_origin:  # No column says that both lines mean one patient.
        found.ambiguities.append(
            f"Lines {repeated.line} and {repeated.repeats[0][0]} are both about {repeated.path.name!r}. Keep one, or "
            "if each row gives a finding, say so with --multi-label."
        )
    return True


def check_guessed_columns(found: FoundRows, rows_with_ids: list[Row]) -> None:
    """Warn of columns that were taken as classes for their cells alone, or for those of one patient, exam or line."""
    labelled = [row for row in rows_with_ids if row.split != "public"]
    marks = [dict(marks_among(cells)).keys() for cells in {row.cells for row in labelled}]
    columns, is_one_hot = found.layout.finding_columns, all(len(own) == 1 for own in marks)

    def about(name: str, words: str) -> str:
        others = ",".join(other for other in columns if other != name)
        advice = f"If it is none, name the classes with --finding-columns {others!r}. If it is one, name it there too."
        return f"The column {name!r} {words}. {advice}"

    for place, name in enumerate(columns):
        if not is_one_hot and _NO_FINDING.fullmatch(bare(name)):
            found.cautions.append(about(name, "is read as a finding, since it holds 0 and 1"))
        elif not is_one_hot and len(columns) > 2 and all(len(own - {place}) == 1 for own in marks):
            found.cautions.append(about(name, "alone makes the data multi-label"))
        filled = {row.patient or row.exam or row.line: row.line for row in labelled if row.cells[place]}
        if len(filled) == 1:
            (line,) = filled.values()
            found.ambiguities.append(about(name, f"is read as a class only because of line {line}"))


def are_few(count: int, of: int) -> bool:
    """Return whether some records are too few to decide how all the others are read."""
    return 0 < count <= max(1, _FEW * of) < of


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


def _lists_of_findings(cells: Set[str], meanings: Meanings) -> set[str]:
    """Return the cells that show the labels to be findings.

    A comma can be part of a name, as in "pneumonia, viral", so it counts only if each part also stands alone.
    """
    alone, lists = set(map(meanings.key_of, cells)), set()
    for cell in cells:
        parts = meanings.parts(cell)
        stand_alone = [meanings.key_of(part) in alone for part in parts if part != cell]
        if re.fullmatch(r"\[.*\]", cell):
            is_list = True
        elif re.search("[|;]", cell):
            is_list = any(stand_alone)
        else:
            is_list = len(stand_alone) > 1 and all(stand_alone) and not _DECIMAL.fullmatch(cell)
        if is_list:
            lists.add(cell)
    return lists


def check_joined_labels(found: FoundRows, meanings: Meanings, multi_label: bool) -> None:
    """Make a problem of each row whose class or finding is several of the others, and warn of those that may be."""
    cells = {row.cells for row in found.rows if isinstance(row.cells, str) and row.line and row.split != "public"}
    names_in: dict[Cells, list[str]] = {cell: meanings.parts(cell) if multi_label else [cell] for cell in cells}
    joined, ambiguous = _joined_and_ambiguous({name for own in names_in.values() for name in own}, meanings)
    problems = {}
    for place, row in enumerate(found.rows):
        names = [name for name in names_in.get(row.cells, ()) if name in joined and row.split != "public"]
        if names:
            advice = _joined_advice(names[0], multi_label)
            problems[row.line] = f"line {row.line}: {names[0]!r} is several labels; {advice}"
            found.rows[place] = replace(row, is_faulty=True)
    found.problems += problems.values()
    if ambiguous:
        more = f", like {len(ambiguous) - 1:,} more," if len(ambiguous) > 1 else ""
        advice = _joined_advice(ambiguous[0], multi_label)
        found.cautions.append(f"{ambiguous[0]!r}{more} is read as one label. If it is several, {advice}.")


def _joined_and_ambiguous(names: Set[str], meanings: Meanings) -> tuple[set[str], list[str]]:
    """Return the names that are made of others, and those that only may be."""
    alone = {meanings.key_of(name.strip("[]'\" ")) for name in names}
    joined, ambiguous, numbers = set(), [], {}
    for name in sorted(names):
        if meanings.is_known(name) or is_missing(name):
            continue
        parts = [part.strip("[]'\" ") for part in _SEPARATOR.split(name)]
        stand_alone = [meanings.key_of(part) in alone for part in parts if part]
        is_list = bool(re.search(r"[|;]|^\[.*\]$", name))
        if len(stand_alone) < 2:
            if len(name.split()) > 1 and all(meanings.key_of(word) in alone for word in name.split()):
                ambiguous.append(name)
        elif _DECIMAL.fullmatch(name):
            numbers[name] = all(stand_alone)
        elif all(stand_alone):
            joined.add(name)
        elif is_list or any(stand_alone):
            ambiguous.append(name)
    if all(numbers.values()):  # Otherwise their commas are decimal ones.
        ambiguous += numbers
    return joined, ambiguous


def _joined_advice(name: str, multi_label: bool) -> str:
    several = "put a bar between them" if multi_label else "keep one, or put a bar between them and give --multi-label"
    return f"{several}; if it is one, say so with --alias {f'{name}={name}'!r}"
