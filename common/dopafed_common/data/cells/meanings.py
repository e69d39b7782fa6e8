"""What a label, as it is written, means: a class, or findings, after the owner's aliases."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from dopafed_common.data.cells.mangled import is_error_value
from dopafed_common.data.reading import IGNORE, NONE
from dopafed_common.data.records import Findings
from dopafed_common.data.text import class_key

_NO_FINDING = {NONE, "no finding", "no findings", "no_finding", "normal"}
_YES = {"1", "yes", "y", "true", "x", "present", "positive"}
_NO = {"0", "no", "n", "false", "", "absent", "negative"}
_UNCERTAIN = {"-1", "?", "uncertain"}
# What programs write for an empty cell. "None" and "unknown" are real classes too often to be among them.
_MISSING = {"", "-", "na", "n/a", "<na>", "n.a.", "nan", "null", "missing"}


class Unclear(Exception):
    """What is wrong with a label, in words that follow the image's name."""


class Meanings:
    are_names = True
    """Whether a label names classes or findings."""

    def __init__(self, aliases: Mapping[str, str], classes: Sequence[str] | None, multi_label: bool | None) -> None:
        """`classes` and `multi_label` are the study's, or None if there is no study to ask."""
        self.classes = classes
        self._multi_label = multi_label
        self._aliases = {class_key(name): meaning for name, meaning in aliases.items()}
        self._keys = set(map(class_key, classes or ()))

    def own_columns(self, header: Sequence[str], path: Path) -> list[int] | None:
        """The columns that hold labels of another kind than classes, if these meanings are of such a kind."""
        return None

    def doubts(self) -> Iterator[str]:
        """Say how the labels that have been read may have been misread, which only shows in all of them together."""
        return iter(())

    def key_of(self, name: str) -> str:
        """Return what all names with the same meaning have in common."""
        return class_key(self._aliased(name))

    def is_known(self, name: str) -> bool:
        """Return whether the study or an alias has this very name."""
        return class_key(name) in self._keys or class_key(name) in self._aliases

    def is_class(self, column: str) -> bool:
        return self.key_of(column) in self._keys

    def are_findings(self, class_columns: Sequence[int]) -> bool:
        """Whether the columns that are named after classes hold the labels, even though there is a label column."""
        return bool(self._multi_label) and len(class_columns) > 1

    def are_marks(self, cells: Iterable[str]) -> bool:
        """Whether most of a column says yes or no. Its other cells are then problems, and do not hide it."""
        marks = [self.key_of(cell) in _YES | _NO | _UNCERTAIN | {IGNORE} for cell in cells if cell]
        return 2 * sum(marks) > len(marks)

    def findings_of(self, columns: Sequence[str], multi_label: bool = True) -> list[str | None]:
        """The name of each column's finding, or None for a column that is passed over."""
        names = [self._aliased(column) for column in columns]
        return [None if class_key(n) == IGNORE or (multi_label and self._is_nothing(n)) else n for n in names]

    def unrecorded(self, columns: Sequence[str]) -> list[str]:
        """The study's findings that have no column."""
        recorded = {class_key(name) for name in self.findings_of(columns) if name}
        return [name for name in self.classes or () if class_key(name) not in recorded]

    def is_ignored(self, name: str) -> bool:
        return class_key(self._aliases.get(class_key(name), "")) == IGNORE

    def class_of(self, cell: str) -> str | None:
        """None for an image that is left out."""
        if self.is_ignored(cell):
            return None
        name = self._aliased(cell)
        if not name:
            raise Unclear("has no label; give it one, or leave such images out with --alias =ignore")
        self._refuse_missing(cell)
        return name

    def class_in_columns(self, columns: Sequence[str], cells: Sequence[str]) -> str | None:
        marks = [self._mark(column, cell) for column, cell in zip(columns, cells, strict=True)]
        marked = [column for column, mark in zip(columns, marks, strict=True) if mark]
        if None in marks:
            return None
        if len(marked) != 1:
            raise Unclear(f"is marked in {len(marked)} of the classes' columns, and the study is not multi-label")
        return self.class_of(marked[0])

    def findings_in_cell(self, cell: str) -> Findings:
        if not self._aliased(cell):
            raise Unclear("has no label; write 'none' for no finding, or say so for all with --alias =none")
        present, unknown, others_unknown = [], [], False
        for part in self.parts(cell):
            self._refuse_missing(part)
            meaning = self._aliased(part)
            word, _, finding = meaning.partition(":")
            if class_key(word) == IGNORE:
                unknown += [finding.strip()] * bool(finding)
                others_unknown |= not finding
            elif not self._is_nothing(meaning):
                present.append(meaning)
        return Findings(_each_once(present), _each_once(unknown), others_unknown)

    def findings_in_columns(self, columns: Sequence[str], cells: Sequence[str], writes_absence: bool) -> Findings:
        """An empty cell is an absent finding. But where others are written out, an empty row is an unlabelled one."""
        if writes_absence and not any(cells) and not self._aliased(""):
            raise Unclear("has only empty cells; label it, or say what empty means with --alias =0 or --alias =ignore")
        named = zip(self.findings_of(columns), columns, cells, strict=True)
        marks = [(finding, self._mark(column, cell)) for finding, column, cell in named if finding]
        unknown = [finding for finding, mark in marks if mark is None] + self.unrecorded(columns)
        return Findings(_each_once(finding for finding, mark in marks if mark), _each_once(unknown))

    def parts(self, cell: str) -> list[str]:
        """A cell's findings as they are written. A known name may itself hold a separator."""
        parts = [cell]
        for separator in "|;,":
            parts = [p.strip() for part in parts for p in ([part] if self.is_known(part) else part.split(separator))]
        if re.fullmatch(r"\[.*\]", cell):  # A list as Python prints it.
            return [name for part in parts if (name := part.strip("[]'\" "))]
        return [part for part in parts if part] or [cell]

    def _refuse_missing(self, name: str) -> None:
        if is_missing(name) and not self.is_known(name):
            raise Unclear(
                f"has no label, only {name!r}; give it one, leave such images out with --alias '{name}=ignore', or "
                "name a class with an alias"
            )

    def _aliased(self, name: str) -> str:
        return self._aliases.get(class_key(name), name)

    def _is_nothing(self, name: str) -> bool:
        return class_key(name) in _NO_FINDING and class_key(name) not in self._keys

    def _mark(self, column: str, cell: str) -> bool | None:
        """None if it is to be ignored."""
        for mark in self.key_of(cell), class_key(cell):
            if mark in _YES | _NO | {IGNORE}:
                return None if mark == IGNORE else mark in _YES
        raise Unclear(
            f"has {cell!r} for {column!r}, which is neither 1 nor 0; say what it means with --alias={cell}=ignore, "
            "or =1 or =0"
        )


def all_findings(several: Sequence[Findings]) -> Findings:
    """What several rows or images say together."""
    present = _each_once(name for one in several for name in one.present)
    known = set(map(class_key, present))
    unknown = _each_once(name for one in several for name in one.unknown if class_key(name) not in known)
    return Findings(present, unknown, any(one.others_unknown for one in several))


def is_missing(cell: str) -> bool:
    return class_key(cell) in _MISSING or is_error_value(cell)


def marks_among(cells: Sequence[str]) -> tuple[tuple[int, bool], ...]:
    """The places of the cells that say yes or that they are uncertain, each with which it is."""
    keys = enumerate(map(class_key, cells))
    return tuple((place, key in _YES) for place, key in keys if key in _YES or key in _UNCERTAIN)


def says_no(cell: str) -> bool:
    return bool(cell) and class_key(cell) in _NO


def _each_once(names: Iterable[str]) -> tuple[str, ...]:
    return tuple({class_key(name): name for name in names}.values())
