"""Which of a label file's columns is which.

A column's role is file, label, patient, split, exam, channel or finding. The operator's options decide first, then the
usual names in the header, and the cells only where the header cannot say. Two columns that could have one role are
refused.
"""

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from dopafed_common.data.meanings import Meanings
from dopafed_common.data.read_options import NONE, OPTIONS_OF_A_TASK, ReadOptions
from dopafed_common.data.records import SPLITS
from dopafed_common.data.sequences import split_sequence
from dopafed_common.errors import UserError

# Without case and punctuation. A later group counts only if the file has no name from an earlier one.
_USUAL = {
    "file": (
        "file filename filepath path image imageid imagename imagepath",
        "imagefile imagefilename imageindex img imgid imgname imgpath fname idcode dicomid sopinstanceuid isicid",
        "id",
        "slide slideid slidename wsi",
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
        "slide slideid slidename wsi",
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
_CHANNELS = ("channel", "channels", "sequence", "modality")
_AROUND_A_SEQUENCE = re.compile("(image|img|scan)?(file|path|filename|filepath)?")
_LOOSE_SPLITS = _USUAL["split"][1].split()
"""Names for a column of splits that often mean something else, so that the column's cells decide."""

Columns = Callable[[Sequence[int]], list[list[str]]]
"""A function from the places of columns to all their cells."""


@functools.lru_cache(maxsize=4096)
def bare(name: str) -> str:
    """Return a column's name in lower case, with only its letters and digits."""
    return "".join(letter for letter in name.casefold() if letter.isalnum())


def fitness(header: Sequence[str], options: ReadOptions) -> int:
    """Return how well a row would do as the header, or 0 if not at all.

    A row that names the labels does better than one that may have a column for each finding.
    """
    names = sum(bool(name.strip()) for name in header)
    has_offered = any(_named(header, name) for name in options.columns.values())
    has_files = bool(_file_candidates(header, options)[0])
    if not (has_offered or (names > 1 and (has_files or options.file_column == NONE))):
        return 0
    has_label, has_file_column = (bool(candidates(header, role, options)) for role in ("label", "file"))
    return 1 + has_offered + has_files + has_label + 2 * has_file_column


def _file_candidates(header: Sequence[str], options: ReadOptions) -> tuple[list[int], bool]:
    """Return the columns that may name files, and whether each names another file of the row's exam.

    Only the header decides, and no patient's row.
    """
    if options.file_column == NONE:  # Such a column may still tell the rows apart.
        options = options.model_copy(update={"file_column": None})
    usual = candidates(header, "file", options)
    if options.file_column:
        parts = [_named(header, name.strip()) for name in options.file_column.split(",")]
        return (usual, False) if usual or not all(parts) else ([places[0] for places in parts], True)
    names = list(map(bare, header))
    if usual and names[usual[0]] != "id":
        return usual, False
    several = [place for place, name in enumerate(names) if _ONE_OF_SEVERAL.fullmatch(name)]
    sequences = [place for place, name in enumerate(header) if _sequence_in(name)]
    for together in (several, sequences):
        if len(together) > 1:
            return together, True
    sides = [place for place, name in enumerate(names) if re.fullmatch(_SIDE, name)]
    if not usual and len(sides) > 1:
        return sides, True
    others = ([place for place, name in enumerate(names) if name in group.split()] for group in _FOR_FILES)
    return usual or next(filter(None, others), sequences), False


def _sequence_in(column: str) -> str:
    """Return the sequence whose files a column is named for, as in `flair` or `T1_path`, or an empty text."""
    rest, word = split_sequence(column)
    return word if _AROUND_A_SEQUENCE.fullmatch(bare(rest)) else ""


def candidates(header: Sequence[str], role: str, options: ReadOptions) -> list[int]:
    """Return the places of the columns that could have a role, by the options or else by their usual names."""
    asked = {other: getattr(options, f"{other}_column") for other in _USUAL}
    name = asked[role]
    if name:
        return [] if name == NONE else _named(header, name)
    taken = {place for name in [*asked.values(), *options.finding_columns] if name for place in _named(header, name)}
    for names in _USUAL[role]:
        found = [p for p, name in enumerate(header) if bare(name) in names.split() and p not in taken]
        if found:
            return found
    return []


def _named(header: Sequence[str], name: str) -> list[int]:
    """Return the places of the columns with this name, or else with this name but for case and punctuation."""
    exact = [place for place, other in enumerate(header) if other.strip() == name]
    return exact or [place for place, other in enumerate(header) if bare(name) and bare(other) == bare(name)]


def _place_of(header: Sequence[str], role: str, options: ReadOptions, path: Path) -> int | None:
    """Return the place of the one column that has a role, or None if there is none."""
    asked = getattr(options, f"{role}_column")
    if asked not in (None, NONE):
        return required(header, asked, path)
    found = candidates(header, role, options)
    return _the_one(header, found, role, path) if found else None


def _the_one(header: Sequence[str], found: list[int], role: str, path: Path) -> int:
    if len(found) > 1:
        names = " and ".join(repr(header[place]) for place in found)
        raise UserError(f"In {path}, the columns {names} could each be the {role}. Choose one with --{role}-column.")
    return found[0]


def required(header: Sequence[str], name: str, path: Path) -> int:
    """Return the place of the one column with this name, or raise UserError."""
    found = _named(header, name)
    if len(found) > 1:
        raise UserError(f"{path} has more than one column {name!r}. Rename all but one.")
    if not found:
        raise UserError(f"{path} has no column {name!r}. It has {', '.join(repr(n) for n in header if n.strip())}.")
    return found[0]


@dataclass(frozen=True)
class Roles:
    """The places of a label file's columns, by their roles."""

    header: list[str]
    files: list[int]
    places: dict[str, int]
    """The places of the label, the patient, the split, the exam and the channel, as far as the file has them."""
    findings: list[int]
    are_own: bool = False
    """Whether `findings` are the columns of a kind of label that has its own rule for them."""
    key: int | None = None
    """In a table without images, the column that names the rows, if there is one."""

    @property
    def channels(self) -> dict[int, str]:
        """By its place, the channel of each column of files, if the file has a column for each sequence."""
        names = {place: _sequence_in(self.header[place]) for place in self.files}
        return {place: name or self.header[place] for place, name in names.items()} if any(names.values()) else {}

    @property
    def unused(self) -> list[int]:
        """The places of the named columns that have no role."""
        used = {*self.files, *self.places.values(), *self.findings}
        return [place for place, name in enumerate(self.header) if name and place not in used]

    @property
    def origins(self) -> dict[str, str]:
        """The columns that the files, labels, patients, splits and exams come from, in words."""
        places = {"files": self.files} | {f"{role}s": [place] for role, place in self.places.items()}
        places.pop("channels", None)
        if not self.files:
            del places["files"]
        if self.findings:
            places["labels"] = self.findings
        return {
            subject: f"the column{'s' * (len(own) > 1)} {', '.join(sorted(repr(self.header[place]) for place in own))}"
            for subject, own in places.items()
        }

    @property
    def words(self) -> str:
        """A sentence that tells the operator which columns were chosen."""
        files = " and ".join(repr(self.header[place]) for place in self.files)
        parts = [f"file is {files}" if files else "none names images"]
        for role, place in self.places.items():
            if role != "label" or not self.findings:
                parts.append(f"{role} is {self.header[place]!r}")
        if len(self.findings) == 1:
            parts.append(f"label is {self.header[self.findings[0]]!r}")
        elif self.findings and not self.are_own:
            parts.append("one for each finding")
        elif self.findings:
            parts.append(f"label is {' with '.join(repr(self.header[place]) for place in self.findings)}")
        return f"Columns: {', '.join(parts)}."


def roles_of(
    path: Path,
    header: list[str],
    options: ReadOptions,
    meanings: Meanings | None,
    cells_of: Columns,
    names_files: Callable[[int], bool],
) -> Roles:
    """Return the role of each column. Without `meanings`, no labels are looked for.

    `names_files` says whether a column that is not called a file's, such as that of the patients, stands for files.
    """
    files, are_together = _file_candidates(header, options)
    key = files[0] if files else None
    is_by_name = are_together or options.file_column or any(map(_is_called_a_file, (header[place] for place in files)))
    if key is None or options.file_column == NONE or not (is_by_name or names_files(key)):
        files = []
    elif not are_together:
        files = [_the_one(header, files, "file", path)]
    own = meanings.own_columns(header, path) if meanings else []
    for option, task in OPTIONS_OF_A_TASK.items():
        if own is None and getattr(options, option) not in (None, NONE):
            raise UserError(f"--{option.replace('_', '-')} is for {task}. Add --task {task}, or leave it out.")
    places = _places(path, header, options, cells_of, has_label=own is None)
    if files == [places.get("exam")] and bare(header[files[0]]).startswith(("slide", "wsi")):
        del places["exam"]  # The column names whole slides, and not the slide that each tile is of.
    taken = {*files, *places.values()}
    channels = [place for name in _CHANNELS for place in _named(header, name) if place not in taken]
    if channels and len(files) == 1:
        places["channel"] = channels[0]
    if meanings is None:
        places.pop("split", None)
    roles = Roles(header, files, places, own or [], are_own=own is not None, key=key)
    if meanings is None or own is not None:
        return roles
    roles = replace(roles, findings=_findings(path, roles, options, meanings, cells_of))
    offered = _offered(header, options)
    for place in roles.unused:
        if place not in offered:
            meanings.check_unused(header[place], lambda place=place: cells_of([place])[0], path)  # type: ignore[misc]
    return roles


def _is_called_a_file(column: str) -> bool:
    return bare(column) in " ".join([*_USUAL["file"][:2], _FOR_FILES[0]]).split()


def _offered(header: Sequence[str], options: ReadOptions) -> set[int]:
    return {place for name in options.columns.values() for place in _named(header, name)}


def _places(path: Path, header: list[str], options: ReadOptions, cells_of: Columns, has_label: bool) -> dict[str, int]:
    is_elsewhere = {
        "label": options.finding_columns or not has_label,
        "patient": options.patient_pattern or options.patient_field,
        "split": False,
    }
    loose = [] if options.split_column else candidates(header, "split", options)
    if loose and bare(header[loose[0]]) in _LOOSE_SPLITS:
        are_splits = [any(cell.casefold() in SPLITS for cell in cells) for cells in cells_of(loose)]
        header = ["" if place in loose and not are_splits[loose.index(place)] else n for place, n in enumerate(header)]
    found = {role: _place_of(header, role, options, path) for role, given in is_elsewhere.items() if not given}
    if options.exam_column not in (None, NONE):
        found["exam"] = _place_of(header, "exam", options, path)
    else:  # A study by image must not be stopped by two columns that it does not need.
        found["exam"] = next(iter(candidates(header, "exam", options)), None)
    return {role: place for role, place in found.items() if place is not None}


def _findings(path: Path, roles: Roles, options: ReadOptions, meanings: Meanings, cells_of: Columns) -> list[int]:
    header, label = roles.header, roles.places.get("label")
    if options.finding_columns:
        return list(dict.fromkeys(required(header, name, path) for name in options.finding_columns))
    offered = _offered(header, options)
    unused = [place for place in roles.unused if place not in offered or meanings.classes is not None]
    others = unused if label is None else sorted([*unused, label])
    by_name = [place for place in others if meanings.is_class(header[place])]
    if label is not None:  # Columns that are named after a study's findings hold them, despite a label column.
        return by_name if meanings.multi_label and len(by_name) > 1 and not options.label_column else []
    if meanings.classes is None:
        by_name = [p for p, cells in zip(others, cells_of(others), strict=True) if meanings.are_marks(cells)]
    if len(by_name) < 2 and not (by_name and meanings.classes):
        raise UserError(
            f"{path} has no column 'label', and no column for each class or finding. It has "
            f"{', '.join(map(repr, filter(None, header)))}. Name yours with --label-column or --finding-columns."
        )
    return by_name
