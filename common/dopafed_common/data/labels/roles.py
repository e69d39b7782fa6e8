"""The part that each column of one label file plays, by its header and, where that cannot say, by its cells."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from dopafed_common.data.cells.meanings import Meanings
from dopafed_common.data.labels import columns
from dopafed_common.data.reading import NONE, Reading
from dopafed_common.data.records import SPLITS
from dopafed_common.errors import UserError

Columns = Callable[[Sequence[int]], list[list[str]]]
"""Gives the cells of whole columns."""


@dataclass(frozen=True)
class Roles:
    header: list[str]
    files: list[int]
    places: dict[str, int]
    """Of the label, the patient, the split and the exam, as far as the file has them."""
    findings: list[int]

    @property
    def unused(self) -> list[int]:
        used = {*self.files, *self.places.values(), *self.findings}
        return [place for place, name in enumerate(self.header) if name and place not in used]

    @property
    def origins(self) -> dict[str, str]:
        """The columns that the files, labels, patients, splits and exams come from, in words."""
        places = {"files": self.files} | {f"{role}s": [place] for role, place in self.places.items()}
        if self.findings:
            places["labels"] = self.findings
        return {
            subject: f"the column{'s' * (len(own) > 1)} {', '.join(sorted(repr(self.header[place]) for place in own))}"
            for subject, own in places.items()
        }

    @property
    def words(self) -> str:
        files = " and ".join(repr(self.header[place]) for place in self.files)
        others = [
            f"{role} is {self.header[p]!r}" for role, p in self.places.items() if role != "label" or not self.findings
        ]
        labels = f"label is {self.header[self.findings[0]]!r}" if len(self.findings) == 1 else "one for each finding"
        return f"Columns: {', '.join([f'file is {files}', *others, *[labels] * bool(self.findings)])}."


def roles_of(path: Path, header: list[str], reading: Reading, meanings: Meanings | None, cells_of: Columns) -> Roles:
    """Without `meanings`, no labels are looked for."""
    files, places = columns.file_places(header, reading, path), _places(path, header, reading, cells_of)
    if meanings is None:
        return Roles(header, files, {role: place for role, place in places.items() if role in ("patient", "exam")}, [])
    own = meanings.own_columns(header, path)
    if own is not None:
        return Roles(header, files, {role: place for role, place in places.items() if role != "label"}, own)
    return Roles(header, files, places, _findings(path, Roles(header, files, places, []), reading, meanings, cells_of))


def _places(path: Path, header: list[str], reading: Reading, cells_of: Columns) -> dict[str, int]:
    is_elsewhere = {
        "label": reading.finding_columns,
        "patient": reading.patient_pattern or reading.patient_field,
        "split": False,
    }
    loose = [] if reading.split_column else columns.candidates(header, "split", reading)
    if loose and columns.bare(header[loose[0]]) in columns.LOOSE_SPLITS:
        are_splits = [any(cell.casefold() in SPLITS for cell in cells) for cells in cells_of(loose)]
        header = ["" if place in loose and not are_splits[loose.index(place)] else n for place, n in enumerate(header)]
    found = {role: columns.place_of(header, role, reading, path) for role, given in is_elsewhere.items() if not given}
    if reading.exam_column not in (None, NONE):
        found["exam"] = columns.place_of(header, "exam", reading, path)
    else:  # A study by image must not be stopped by two columns that it does not need.
        found["exam"] = next(iter(columns.candidates(header, "exam", reading)), None)
    return {role: place for role, place in found.items() if place is not None}


def _findings(path: Path, roles: Roles, reading: Reading, meanings: Meanings, cells_of: Columns) -> list[int]:
    header, label = roles.header, roles.places.get("label")
    if reading.finding_columns:
        return list(dict.fromkeys(columns.required(header, name, path) for name in reading.finding_columns))
    offered = {place for name in reading.columns.values() for place in columns.named(header, name)}
    unused = [place for place in roles.unused if place not in offered or meanings.classes is not None]
    others = unused if label is None else sorted([*unused, label])
    by_name = [place for place in others if meanings.is_class(header[place])]
    if label is not None:
        return by_name if meanings.are_findings(by_name) and not reading.label_column else []
    if meanings.classes is None:
        by_name = [p for p, cells in zip(others, cells_of(others), strict=True) if meanings.are_marks(cells)]
    if len(by_name) < 2 and not (by_name and meanings.classes):
        raise UserError(
            f"{path} has no column 'label', and no column for each class or finding. It has "
            f"{', '.join(map(repr, filter(None, header)))}. Name yours with --label-column or --finding-columns."
        )
    return by_name
