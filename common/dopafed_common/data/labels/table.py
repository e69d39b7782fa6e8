"""A label file's rows, matched to their image files."""

import itertools
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from dopafed_common.data.labels import columns
from dopafed_common.data.labels.entry import Entries, Entry
from dopafed_common.data.labels.finder import FileFinder
from dopafed_common.data.labels.meanings import Meanings
from dopafed_common.data.labels.sheets import Rows, read_rows
from dopafed_common.data.reading import Reading
from dopafed_common.data.records import SPLITS
from dopafed_common.errors import UserError

_ROLES = ("file", "label", "patient", "split")
Columns = Callable[[Sequence[int]], list[list[str]]]


def from_table(path: Path, reading: Reading, meanings: Meanings, extra_column: str | None) -> Entries:
    def rows() -> Rows:
        return read_rows(path, lambda header: columns.fitness(header, reading), reading.sheet)

    if (first := next(rows(), None)) is None:
        wanted = reading.file_column or "file"
        raise UserError(
            f"{path} needs a header with the columns {wanted!r} and 'label', and optionally 'patient' and 'split'. "
            "If yours have other names, give them with --file-column and --label-column."
        )
    header = [name.strip() for name in first[1]]

    def cells_of(places: Sequence[int]) -> list[list[str]]:
        """Whole columns, for a decision that the header alone cannot make."""
        found: list[list[str]] = [[] for _ in places]
        for _, cells in itertools.islice(rows(), 1, None) if places else ():
            for column, place in zip(found, places, strict=True):
                column += [sys.intern(cell.strip()) for cell in cells[place : place + 1]]
        return found

    places = _places(path, header, reading, cells_of)
    findings = _finding_columns(path, header, places, reading, meanings, cells_of)
    extra = columns.required(header, extra_column, path) if extra_column else None
    finder, problems = FileFinder(path.parent), []
    entries: dict[Path, Entry] = {}
    for line, cells in itertools.islice(rows(), 1, None):
        if not "".join(cells).strip():
            continue
        if "\n" in "".join(cells) and (name := _swallowed(cells, places["file"], finder)):
            raise UserError(
                f"In {path}, a quote in line {line} runs on into the row of {name!r}. Remove that quote, or close it."
            )
        overflows = bool("".join(cells[len(header) :]).strip())
        cells = [cell.strip() for cell in cells] + [""] * (len(header) - len(cells))
        row = {role: cells[place] for role, place in places.items()}
        matches = finder.matches(row["file"]) if row["file"] else []
        found = _problems(row, matches, overflows)
        problems += [f"line {line}: {problem}" for problem in found]
        if len(matches) != 1:
            continue
        label = tuple(sys.intern(cells[place]) for place in findings) if findings else sys.intern(row["label"])
        split = SPLITS.get(row.get("split", "").casefold())
        entry = Entry(
            matches[0], label, split, row.get("patient"), line, None if extra is None else cells[extra], bool(found)
        )
        if (earlier := entries.setdefault(entry.path, entry)) is not entry:
            labels = f", as {earlier.cells!r} and as {label!r}" if not findings and earlier.cells != label else ""
            problems.append(f"lines {earlier.line} and {line}: both are about {row['file']!r}{labels}; keep one")
            entries[entry.path] = replace(earlier, is_faulty=True)
    used = [f"{role} is {header[place]!r}" for role, place in places.items() if role != "label" or not findings]
    return Entries(
        path,
        list(entries.values()),
        "split" in places,
        problems,
        [f"Columns: {', '.join(used + ['one for each finding'] * bool(findings))}."],
        header[places["patient"]] if "patient" in places else None,
        [header[place] for place in findings],
    )


def _swallowed(cells: list[str], file_place: int, finder: FileFinder) -> str | None:
    """The file of a row that two stray quotes have made a part of this one. A note of several lines names none."""
    own = cells[file_place : file_place + 1] if "\n" in cells[0] else []
    for separator in ",;\t|":
        for line in separator.join(cells).split("\n")[1:]:
            parts = [part.strip(' "') for part in line.split(separator)]
            name = parts[file_place] if len(parts) > max(file_place, 1) else ""
            if name and name not in own and finder.matches(name):
                return name
    return None


def _places(path: Path, header: list[str], reading: Reading, cells_of: Columns) -> dict[str, int]:
    roles = [
        role
        for role in _ROLES
        if not (role == "patient" and reading.patient_pattern) and not (role == "label" and reading.finding_columns)
    ]
    loose = [] if reading.split_column else columns.candidates(header, "split", reading)
    if loose and columns.bare(header[loose[0]]) in columns.LOOSE_SPLITS:
        are_splits = [any(cell.casefold() in SPLITS for cell in cells) for cells in cells_of(loose)]
        header = ["" if place in loose and not are_splits[loose.index(place)] else n for place, n in enumerate(header)]
    found = {role: columns.place_of(header, role, reading, path) for role in roles}
    return {role: place for role, place in found.items() if place is not None}


def _finding_columns(
    path: Path, header: list[str], places: dict[str, int], reading: Reading, meanings: Meanings, cells_of: Columns
) -> list[int]:
    if reading.finding_columns:
        return list(dict.fromkeys(columns.required(header, name, path) for name in reading.finding_columns))
    taken = {place for role, place in places.items() if role != "label"}
    others = [place for place, name in enumerate(header) if name and place not in taken]
    by_name = [place for place in others if meanings.is_class(header[place])]
    if "label" in places:
        return by_name if meanings.are_findings(by_name) and not reading.label_column else []
    if meanings.classes is None:
        by_name = [p for p, cells in zip(others, cells_of(others), strict=True) if meanings.are_marks(cells)]
    if len(by_name) < 2 and not (by_name and meanings.classes):
        raise UserError(
            f"{path} has no column 'label', and no column for each class or finding. It has "
            f"{', '.join(map(repr, filter(None, header)))}. Name yours with --label-column or --finding-columns."
        )
    return by_name


def _problems(row: dict[str, str], matches: list[Path], overflows: bool) -> list[str]:
    name, split, problems = row["file"], row.get("split"), []
    if overflows:
        problems.append("more cells than the header has; put quotes around a cell that holds the separator")
    if any("\n" in cell for cell in row.values()):
        problems.append("a cell runs over several lines; check the quotes there")
    if not matches:
        problems.append(f"there is no file {name!r}")
    if len(matches) > 1:
        problems.append(f"{name!r} could mean {' or '.join(map(str, matches))}; give its path")
    if split is not None and split.casefold() not in SPLITS:
        problems.append(f"the split {split!r} is none of train, val, test and public")
    return problems
