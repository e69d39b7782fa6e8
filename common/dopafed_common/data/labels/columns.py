"""Which of a label file's columns is which."""

from collections.abc import Sequence
from pathlib import Path

from dopafed_common.data.reading import NONE, Reading
from dopafed_common.errors import UserError

# Without case and punctuation. A later group counts only if the file has no name from an earlier one.
_USUAL = {
    "file": (
        "file filename filepath path image imageid imagename imagepath",
        "imagefile imagefilename imageindex img imgid imgname imgpath fname idcode dicomid sopinstanceuid isicid",
        "id",
    ),
    "label": (
        "label class diagnosis",
        "labels classname labelname finding findings findinglabels diagnoses dx",
        "target category grade level",
    ),
    "patient": (
        "patient patientid subject subjectid",
        "mrn pid patid patientno patientnr patientnumber participant participantid",
    ),
    "split": ("split", "set subset partition phase dataset"),
}
LOOSE_SPLITS = _USUAL["split"][1].split()
"""Names that often mean something else, so the column's cells decide."""


def bare(name: str) -> str:
    return "".join(letter for letter in name.casefold() if letter.isalnum())


def fitness(header: Sequence[str], reading: Reading) -> int:
    """2 for a row that names the files and the labels, and 1 for one that may have a column for each finding."""
    if not candidates(header, "file", reading):
        return 0
    return 2 if candidates(header, "label", reading) else int(sum(bool(name.strip()) for name in header) > 1)


def candidates(header: Sequence[str], role: str, reading: Reading) -> list[int]:
    asked = {other: getattr(reading, f"{other}_column") for other in _USUAL}
    if name := asked[role]:
        return [] if name == NONE else named(header, name)
    taken = {place for name in [*asked.values(), *reading.finding_columns] if name for place in named(header, name)}
    for names in _USUAL[role]:
        if found := [p for p, name in enumerate(header) if bare(name) in names.split() and p not in taken]:
            return found
    return []


def named(header: Sequence[str], name: str) -> list[int]:
    exact = [place for place, other in enumerate(header) if other.strip() == name]
    return exact or [place for place, other in enumerate(header) if bare(name) and bare(other) == bare(name)]


def place_of(header: Sequence[str], role: str, reading: Reading, path: Path) -> int | None:
    if (asked := getattr(reading, f"{role}_column")) not in (None, NONE):
        return required(header, asked, path)
    if len(found := candidates(header, role, reading)) > 1:
        names = " and ".join(repr(header[place]) for place in found)
        raise UserError(f"In {path}, the columns {names} could each be the {role}. Choose one with --{role}-column.")
    return found[0] if found else None


def required(header: Sequence[str], name: str, path: Path) -> int:
    if len(found := named(header, name)) > 1:
        raise UserError(f"{path} has more than one column {name!r}. Rename all but one.")
    if not found:
        raise UserError(f"{path} has no column {name!r}. It has {', '.join(repr(n) for n in header if n.strip())}.")
    return found[0]
