"""Which of a label file's columns is which."""

import functools
import re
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
    "exam": (
        "exam examid examination",
        "accession accessionnumber accessionno accno",
        "studyinstanceuid studyuid",
        "studyid",
    ),
}
# What names an exam's files where no column names single ones.
_FOR_FILES = (
    "folder directory dir volume scan",
    "seriesinstanceuid seriesuid seriesid",
    *_USUAL["exam"][1:3],
    _USUAL["exam"][0],
    "studyid study",
    *_USUAL["patient"],
)
_SIDE = "(left|right|od|os|frontal|lateral|[lr]?cc|[lr]?mlo)"
_IMAGE = "(file|image|img|path|fundus)(file|name|path)?"
_ONE_OF_SEVERAL = re.compile(f"{_SIDE}(eye)?{_IMAGE}|{_IMAGE}({_SIDE}|[0-9])")
LOOSE_SPLITS = _USUAL["split"][1].split()
"""Names that often mean something else, so the column's cells decide."""


@functools.lru_cache(maxsize=4096)
def bare(name: str) -> str:
    return "".join(letter for letter in name.casefold() if letter.isalnum())


def fitness(header: Sequence[str], reading: Reading) -> int:
    """More for a row that names the labels than for one that may have a column for each finding."""
    if not _file_candidates(header, reading)[0] or sum(bool(name.strip()) for name in header) < 2:
        return 0
    return 1 + bool(candidates(header, "label", reading)) + 2 * bool(candidates(header, "file", reading))


def file_places(header: Sequence[str], reading: Reading, path: Path) -> list[int]:
    found, are_together = _file_candidates(header, reading)
    return found if are_together else [_the_one(header, found, "file", path)]


def _file_candidates(header: Sequence[str], reading: Reading) -> tuple[list[int], bool]:
    """And whether each of them names a file of the row's exam. Only the header decides, and no patient's row."""
    usual = candidates(header, "file", reading)
    if reading.file_column:
        parts = [named(header, name.strip()) for name in reading.file_column.split(",")]
        return (usual, False) if usual or not all(parts) else ([places[0] for places in parts], True)
    names = list(map(bare, header))
    if usual and names[usual[0]] != "id":
        return usual, False
    several = [place for place, name in enumerate(names) if _ONE_OF_SEVERAL.fullmatch(name)]
    if len(several) > 1:
        return several, True
    if not usual and len(sides := [place for place, name in enumerate(names) if re.fullmatch(_SIDE, name)]) > 1:
        return sides, True
    others = ([place for place, name in enumerate(names) if name in group.split()] for group in _FOR_FILES)
    return usual or next(filter(None, others), []), False


def candidates(header: Sequence[str], role: str, reading: Reading) -> list[int]:
    asked = {other: getattr(reading, f"{other}_column") for other in _USUAL}
    name = asked[role]
    if name:
        return [] if name == NONE else named(header, name)
    taken = {place for name in [*asked.values(), *reading.finding_columns] if name for place in named(header, name)}
    for names in _USUAL[role]:
        found = [p for p, name in enumerate(header) if bare(name) in names.split() and p not in taken]
        if found:
            return found
    return []


def named(header: Sequence[str], name: str) -> list[int]:
    exact = [place for place, other in enumerate(header) if other.strip() == name]
    return exact or [place for place, other in enumerate(header) if bare(name) and bare(other) == bare(name)]


def place_of(header: Sequence[str], role: str, reading: Reading, path: Path) -> int | None:
    asked = getattr(reading, f"{role}_column")
    if asked not in (None, NONE):
        return required(header, asked, path)
    return _the_one(header, found, role, path) if (found := candidates(header, role, reading)) else None


def _the_one(header: Sequence[str], found: list[int], role: str, path: Path) -> int:
    if len(found) > 1:
        names = " and ".join(repr(header[place]) for place in found)
        raise UserError(f"In {path}, the columns {names} could each be the {role}. Choose one with --{role}-column.")
    return found[0]


def required(header: Sequence[str], name: str, path: Path) -> int:
    found = named(header, name)
    if len(found) > 1:
        raise UserError(f"{path} has more than one column {name!r}. Rename all but one.")
    if not found:
        raise UserError(f"{path} has no column {name!r}. It has {', '.join(repr(n) for n in header if n.strip())}.")
    return found[0]
