"""The files that an approval covers, with the hashes of their content, their labels and their patients."""

import io
import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import Field, TypeAdapter

from dopafed_common.data.categories import ABSENT, PRESENT, UNKNOWN, Target
from dopafed_common.data.records import Exam, Mask, Source
from dopafed_common.formats.documents import FILE_LIST, Stored
from dopafed_common.privacy.assignment import grouped
from dopafed_common.privacy.stage import Unit
from dopafed_common.schema import Hex32, absent, unset

_LETTERS = {PRESENT: "1", ABSENT: "0", UNKNOWN: "?"}
_MARKS = {letter: mark for mark, letter in _LETTERS.items()}


class Part(NamedTuple):
    """One file of an example, with the hashes of its content and of its pixels."""

    path: str
    sha256: Hex32
    pixels: Hex32


@dataclass(frozen=True, slots=True, kw_only=True)
class ApprovedFile:
    """One example. It is not a Document, which would take three times the memory."""

    path: str
    sha256: Hex32
    pixels: Annotated[Hex32 | None, Field(exclude_if=absent)] = None
    """The hash of its pixels, as they are shown without a study's CT window. An upgraded list may lack it."""
    label: int | Annotated[str, Field(pattern="^[01?]+$")] | tuple[int, ...]
    """Its target. Several numbers are written as a letter each if they can be, as those of findings can."""
    patient: str | None
    held_out: Annotated[bool, Field(exclude_if=unset)] = False
    parts: Annotated[tuple[Part, ...], Field(exclude_if=unset)] = ()
    """The files of an exam that has several. `path` then names the exam, and the hashes are of them all."""
    masks: Annotated[tuple[Mask, ...], Field(exclude_if=unset)] = ()
    groups: Annotated[tuple[int, ...], Field(exclude_if=unset)] = ()
    """Its group in each of the study's columns."""
    channels: Annotated[tuple[tuple[str, ...], ...], Field(exclude_if=unset)] = ()
    """Which of the study's channels each of its files holds. This and `declared` are those of its `Exam`."""
    declared: Annotated[tuple[str, ...], Field(exclude_if=unset)] = ()
    values: Annotated[tuple[float | None, ...], Field(exclude_if=unset)] = ()
    """Its value in each of the model's input columns."""

    @property
    def files(self) -> tuple[Part, ...]:
        """Return the example's one file, or all those of its exam."""
        return self.parts or (Part(self.path, self.sha256, self.pixels or ""),)

    @property
    def first_path(self) -> str:
        """Return the path of the example's first file, which no other example has."""
        return self.files[0].path

    @property
    def source(self) -> Source:
        files = tuple(Path(part.path) for part in self.parts or [self])
        if self.parts or self.masks or self.declared or self.values:
            return Exam(self.path, files, self.masks, self.channels, self.declared, self.values)
        return files[0]

    @property
    def target(self) -> int | list[int]:
        if isinstance(self.label, str):
            return [_MARKS[letter] for letter in self.label]
        return self.label if isinstance(self.label, int) else list(self.label)


def stored_label(target: Target) -> int | str | tuple[int, ...]:
    """Return a target in the form of `ApprovedFile.label`."""
    if isinstance(target, int) or not all(mark in _LETTERS for mark in target):
        return target
    return "".join(_LETTERS[mark] for mark in target)


_FILE = TypeAdapter(ApprovedFile)
_START = b'{"format": %d, "files": [\n' % FILE_LIST.version
_END = b"]}\n"


class FileList(Stored):
    """All the examples of one approval."""

    FORMAT = FILE_LIST
    format: int = FILE_LIST.version
    files: list[ApprovedFile]

    @classmethod
    def read(cls, content: bytes, what: str) -> "FileList":
        """Parse a stored list. One that `encoded` wrote is read line by line, which takes far less memory."""
        if not content.startswith(_START):
            return cls.checked(content, what)
        lines = (line.rstrip(b",\n") for line in io.BytesIO(content) if line not in (_START, _END, b"\n"))
        return cls(files=list(map(_FILE.validate_json, lines)))

    def encoded(self) -> bytes:
        """Return JSON with a line for each file, so that it is written and read without a tree of it in memory."""
        content = io.BytesIO()
        content.write(_START)
        for place, file in enumerate(self.files):
            if place:
                content.write(b",\n")
            content.write(_FILE.dump_json(file))
        content.write(b"\n" + _END)
        return content.getvalue()

    def part(self, unit: Unit, *, held_out: bool) -> "FileList":
        """Return the files that are held out, or those that train. A patient with files on both sides is on neither.

        So one patient more or less changes only one side, and so does one image more or less of any patient.
        """
        whole = (group for group in self.groups(unit) if all(self.files[place].held_out == held_out for place in group))
        return FileList(files=[self.files[place] for place in sorted(itertools.chain.from_iterable(whole))])

    def groups(self, unit: Unit) -> list[list[int]]:
        """Return the places of each unit's examples."""
        return grouped((file.patient for file in self.files), unit)
