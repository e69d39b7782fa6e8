"""Cells that hold several labels, and would otherwise pass for one further class."""

import re
from collections.abc import Set
from dataclasses import replace

from dopafed_common.data.cells.meanings import Meanings, is_missing
from dopafed_common.data.labels.dataset import FoundRows
from dopafed_common.data.rows import Cells

_SEPARATOR = re.compile(r"[|;,/\\+&،؛、，；]| (?:and|und|et|or) ", re.IGNORECASE)  # noqa: RUF001
_DECIMAL = re.compile("[-+]?[0-9][0-9. ]*(,[0-9]+)+")


def lists_of_findings(cells: Set[str], meanings: Meanings) -> set[str]:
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


def without_joined_labels(found: FoundRows, meanings: Meanings, multi_label: bool) -> FoundRows:
    """Make a problem of each row whose class or finding is several of the others, and warn of those that may be."""
    cells = {row.cells for row in found.rows if isinstance(row.cells, str) and row.line and row.split != "public"}
    names_in: dict[Cells, list[str]] = {cell: meanings.parts(cell) if multi_label else [cell] for cell in cells}
    joined, doubtful = _joined_and_doubtful({name for own in names_in.values() for name in own}, meanings)
    rows, problems = [], {}
    for row in found.rows:
        names = [name for name in names_in.get(row.cells, ()) if name in joined and row.split != "public"]
        if names:
            problems[row.line] = f"line {row.line}: {names[0]!r} is several labels; {_way_out(names[0], multi_label)}"
        rows.append(replace(row, is_faulty=True) if names else row)
    cautions = list(found.cautions)
    if doubtful:
        more = f", like {len(doubtful) - 1:,} more," if len(doubtful) > 1 else ""
        way_out = _way_out(doubtful[0], multi_label)
        cautions.append(f"{doubtful[0]!r}{more} is read as one label. If it is several, {way_out}.")
    return replace(found, rows=rows, problems=[*found.problems, *problems.values()], cautions=cautions)


def _joined_and_doubtful(names: Set[str], meanings: Meanings) -> tuple[set[str], list[str]]:
    """Return the names that are made of others, and those that only may be."""
    alone = {meanings.key_of(name.strip("[]'\" ")) for name in names}
    joined, doubtful, numbers = set(), [], {}
    for name in sorted(names):
        if meanings.is_known(name) or is_missing(name):
            continue
        parts = [part.strip("[]'\" ") for part in _SEPARATOR.split(name)]
        stand_alone = [meanings.key_of(part) in alone for part in parts if part]
        is_list = bool(re.search(r"[|;]|^\[.*\]$", name))
        if len(stand_alone) < 2:
            if len(name.split()) > 1 and all(meanings.key_of(word) in alone for word in name.split()):
                doubtful.append(name)
        elif _DECIMAL.fullmatch(name):
            numbers[name] = all(stand_alone)
        elif all(stand_alone):
            joined.add(name)
        elif is_list or any(stand_alone):
            doubtful.append(name)
    if all(numbers.values()):  # Otherwise their commas are decimal ones.
        doubtful += numbers
    return joined, doubtful


def _way_out(name: str, multi_label: bool) -> str:
    several = "put a bar between them" if multi_label else "keep one, or put a bar between them and give --multi-label"
    return f"{several}; if it is one, say so with --alias {f'{name}={name}'!r}"
