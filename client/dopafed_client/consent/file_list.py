"""The files that an approval covers, frozen with their content, labels and patients."""

import io
import logging
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from dopafed_common.data.chance import draw
from dopafed_common.data.classes import ABSENT, PRESENT, UNKNOWN, targets_of
from dopafed_common.data.inspection import inspect_or_refuse
from dopafed_common.data.records import Listing
from dopafed_common.errors import UserError
from dopafed_common.privacy.integers import MOST_PATIENTS
from dopafed_common.progress import Progress, silent
from dopafed_common.schema import Document, Hex32, absent, unset
from dopafed_common.study.frozen import Terms

log = logging.getLogger(__name__)

_LETTERS = {PRESENT: "1", ABSENT: "0", UNKNOWN: "?"}
_MARKS = {letter: mark for mark, letter in _LETTERS.items()}


@dataclass(frozen=True, slots=True, kw_only=True)
class FrozenFile:
    """Not a Document, which would take three times the memory."""

    path: str
    sha256: Hex32
    pixels: Annotated[Hex32 | None, Field(exclude_if=absent)] = None
    """The hash of its picture. Format 1 has none."""
    label: int | Annotated[str, Field(pattern="^[01?]+$")]
    """A place among the classes, or a letter for each finding."""
    patient: str | None
    held_out: Annotated[bool, Field(exclude_if=unset)] = False

    @property
    def target(self) -> int | list[int]:
        return self.label if isinstance(self.label, int) else [_MARKS[letter] for letter in self.label]


_FILE = TypeAdapter(FrozenFile)
_START, _END = b'{"format": 2, "files": [\n', b"]}\n"


class FileList(Document):
    format: Literal[1, 2] = 2
    files: list[FrozenFile]

    @classmethod
    def read(cls, content: bytes, what: str) -> "FileList":
        if not content.startswith(_START):
            return cls.checked(content, what)
        lines = (line.rstrip(b",\n") for line in io.BytesIO(content) if line not in (_START, _END, b"\n"))
        return cls(files=list(map(_FILE.validate_json, lines)))

    def encoded(self) -> bytes:
        """JSON with a line for each file, so that it is written and read without a tree of it in memory."""
        content = io.BytesIO()
        content.write(_START)
        for place, file in enumerate(self.files):
            content.write(b",\n" * bool(place) + _FILE.dump_json(file))
        content.write(b"\n" + _END)
        return content.getvalue()

    def part(self, *, held_out: bool) -> "FileList":
        return FileList(files=[file for file in self.files if file.held_out == held_out])

    def groups(self, unit: str) -> list[list[int]]:
        """The places of each protected unit's files."""
        groups: dict[str | int | None, list[int]] = defaultdict(list)
        for place, file in enumerate(self.files):
            groups[file.patient if unit == "patient" else place].append(place)
        return list(groups.values())


def freeze_files(listing: Listing, terms: Terms, key: bytes, progress: Progress = silent) -> FileList:
    """Every image is decoded here, so that a bad one is found while the operator can still mend it."""
    if terms.privacy.unit == "patient" and not listing.has_patients:
        raise UserError(
            f"The study protects by patient, but {listing.source} has no patient ids. Add a 'patient' column to it."
        )
    records = listing.split("train") + (listing.split("test") if terms.evaluation and listing.has_splits else [])
    targets = targets_of(records, terms.classes, listing.source)
    inspected = inspect_or_refuse([record.path for record in records], terms.model.ct_window, progress)
    files = []
    for record, target, found in zip(records, targets, inspected, strict=True):
        held_out = record.split == "test"
        if terms.evaluation and not listing.has_splits:
            held_out = draw(key, f"split {record.patient or found.pixels}") < terms.evaluation.held_out
        files.append(
            FrozenFile(
                path=str(record.path),
                sha256=found.sha256,
                pixels=found.pixels,
                label=target if isinstance(target, int) else "".join(_LETTERS[mark] for mark in target),
                patient=record.patient,
                held_out=held_out,
            )
        )
    frozen = FileList(files=files)
    groups = frozen.groups(terms.privacy.unit)
    if len(groups) > MOST_PATIENTS:
        raise UserError(f"One hospital can bring at most {MOST_PATIENTS:,} {terms.privacy.unit}s to a study.")
    _report_duplicates(frozen, groups, terms.privacy.unit)
    if terms.evaluation and not any(file.held_out for file in files):
        cause = "The data has no split 'test'" if listing.has_splits else "By chance, no patient is held out"
        log.warning("%s, so this hospital adds only noise to the study's scores.", cause)
    return frozen


def _report_duplicates(frozen: FileList, groups: list[list[int]], unit: str) -> None:
    # They are kept: dropping one would let one patient's records decide whether another's are used.
    first: dict[str | None, int] = {}
    holders: dict[str | None, dict[int, str]] = defaultdict(dict)
    for group, places in enumerate(groups):
        for file in (frozen.files[place] for place in places):
            if (other := first.setdefault(file.pixels, group)) != group:
                twin = next(frozen.files[p].path for p in groups[other] if frozen.files[p].pixels == file.pixels)
                holders[file.pixels] |= {other: twin, group: file.path}
    if shared := [list(paths.values()) for paths in holders.values()]:
        log.warning(
            "Identical pictures count as different %ss, which protects them less: %s (%d such sets). All are kept.",
            unit,
            " = ".join(Path(path).name for path in shared[0][:3]),
            len(shared),
        )
