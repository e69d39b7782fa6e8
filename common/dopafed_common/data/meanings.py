"""What one cell of a label file means, whatever the other rows hold.

`Meanings` reads a cell as a class or as findings, after the operator's aliases, and `Numbers` reads it as a number.
`detail_reader` reads the columns that a dataset offers to studies. Each cell is read by itself, so no patient's row
changes what another's means.
"""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from pathlib import Path

from dopafed_common.data.read_options import IGNORE, NONE, ReadOptions
from dopafed_common.data.records import Details, Findings
from dopafed_common.data.text import ERROR_VALUE, class_key, without_marks
from dopafed_common.errors import UserError

_NO_FINDING = {NONE, "no finding", "no findings", "no_finding", "normal"}
_YES = {"1", "yes", "y", "true", "x", "present", "positive"}
_NO = {"0", "no", "n", "false", "", "absent", "negative"}
_UNCERTAIN = {"-1", "?", "uncertain"}
# What programs write for an empty cell. "None" and "unknown" are real classes too often to be among them.
_MISSING = {"", "-", "na", "n/a", "<na>", "n.a.", "nan", "null", "missing"}

_MARKS = {"point": ".", "comma": ","}
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]{1,3})?", re.IGNORECASE)
_GROUPED = re.compile(r"[-+]?[1-9][0-9]{0,2}([., '\u2019])[0-9]{3}(?:\1[0-9]{3})*(?:(?!\1)[.,][0-9]+)?")
EITHER = re.compile(r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_EITHER_IN_A_CELL = re.compile(rf"([<>≤≥= ]*)({EITHER.pattern})((?: ?[^0-9., ].*)?)")
_SAY_DECIMAL = "say which mark is the decimal one, with --decimal comma or --decimal point"


class Unclear(Exception):
    """A label cannot be read. The message gives the reason, in words that follow the image's name."""


class Meanings:
    """A reader of labels that are classes or findings."""

    are_names = True
    """Whether a label names classes or findings."""

    def __init__(
        self, aliases: Mapping[str, str], classes: Sequence[str] | None = None, multi_label: bool | None = None
    ) -> None:
        """Take the operator's aliases, and the study's `classes` and `multi_label` if there is a study."""
        self.classes = classes
        self.multi_label = multi_label
        self._aliases = {class_key(name): meaning for name, meaning in aliases.items()}
        self._keys = set(map(class_key, classes or ()))

    def own_columns(self, header: Sequence[str], path: Path) -> list[int] | None:
        """Return the columns of the labels if this kind of label has its own rule for them, as masks do."""
        return None

    def check_unused(self, column: str, cells: Callable[[], Sequence[str]], path: Path) -> None:
        """Raise UserError if a column that is not used shows that the labels are of another kind."""

    def warnings(self) -> Iterator[str]:
        """Say how the labels that have been read may have been misread, which only shows in all of them together."""
        return iter(())

    def key_of(self, name: str) -> str:
        """Return what all names with the same meaning have in common."""
        return class_key(self._aliased(name))

    def is_known(self, name: str) -> bool:
        """Return whether the study or an alias has this very name."""
        return class_key(name) in self._keys or class_key(name) in self._aliases

    def is_class(self, column: str) -> bool:
        """Return whether a column is named after one of the study's classes."""
        return self.key_of(column) in self._keys

    def are_marks(self, cells: Iterable[str]) -> bool:
        """Return whether most of a column says yes or no. Its other cells are then problems, and do not hide it."""
        marks = [self.key_of(cell) in _YES | _NO | _UNCERTAIN | {IGNORE} for cell in cells if cell]
        return 2 * sum(marks) > len(marks)

    def findings_of(self, columns: Sequence[str], multi_label: bool = True) -> list[str | None]:
        """Return the name of each column's finding, or None for a column that is passed over."""
        names = [self._aliased(column) for column in columns]
        return [None if class_key(n) == IGNORE or (multi_label and self._is_nothing(n)) else n for n in names]

    def unrecorded(self, columns: Sequence[str]) -> list[str]:
        """Return the study's findings that have no column."""
        recorded = {class_key(name) for name in self.findings_of(columns) if name}
        return [name for name in self.classes or () if class_key(name) not in recorded]

    def is_ignored(self, name: str) -> bool:
        """Return whether an alias says to ignore this label or column."""
        return class_key(self._aliases.get(class_key(name), "")) == IGNORE

    def class_of(self, cell: str) -> str | None:
        """Return the class that a cell names, or None if its image is left out."""
        if self.is_ignored(cell):
            return None
        name = self._aliased(cell)
        if not name:
            raise Unclear("has no label; give it one, or leave such images out with --alias =ignore")
        self._refuse_missing(cell)
        return name

    def class_in_columns(self, columns: Sequence[str], cells: Sequence[str]) -> str | None:
        """Return the class of the one column that a row marks, or None if its image is left out."""
        marks = [self._mark(column, cell) for column, cell in zip(columns, cells, strict=True)]
        marked = [column for column, mark in zip(columns, marks, strict=True) if mark]
        if None in marks:
            return None
        if len(marked) != 1:
            raise Unclear(f"is marked in {len(marked)} of the classes' columns, and the study is not multi-label")
        return self.class_of(marked[0])

    def findings_in_cell(self, cell: str) -> Findings:
        """Return the findings that one cell lists."""
        if not self._aliased(cell):
            raise Unclear("has no label; write 'none' for no finding, or say so for all with --alias =none")
        present, unknown, others_unknown = [], [], False
        for part in self.parts(cell):
            self._refuse_missing(part)
            meaning = self._aliased(part)
            word, _, finding = meaning.partition(":")
            if class_key(word) == IGNORE:
                if finding:
                    unknown.append(finding.strip())
                else:
                    others_unknown = True
            elif not self._is_nothing(meaning):
                present.append(meaning)
        return Findings(_each_once(present), _each_once(unknown), others_unknown)

    def findings_in_columns(self, columns: Sequence[str], cells: Sequence[str], writes_absence: bool) -> Findings:
        """Return the findings that a row marks.

        An empty cell is an absent finding. But if the table `writes_absence`, as 0 or in words, a wholly empty row is
        unlabelled.
        """
        if writes_absence and not any(cells) and not self._aliased(""):
            raise Unclear("has only empty cells; label it, or say what empty means with --alias =0 or --alias =ignore")
        named = zip(self.findings_of(columns), columns, cells, strict=True)
        marks = [(finding, self._mark(column, cell)) for finding, column, cell in named if finding]
        unknown = [finding for finding, mark in marks if mark is None] + self.unrecorded(columns)
        return Findings(_each_once(finding for finding, mark in marks if mark), _each_once(unknown))

    def parts(self, cell: str) -> list[str]:
        """Return a cell's findings as they are written. A known name may itself hold a separator."""
        parts = [cell]
        for separator in "|;,":
            parts = [p.strip() for part in parts for p in ([part] if self.is_known(part) else part.split(separator))]
        if re.fullmatch(r"\[.*\]", cell):  # A list as Python prints it.
            names = [part.strip("[]'\" ") for part in parts]
            return [name for name in names if name]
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
        """Return whether a cell says yes, or None if it is to be ignored."""
        for mark in self.key_of(cell), class_key(cell):
            if mark in _YES | _NO | {IGNORE}:
                return None if mark == IGNORE else mark in _YES
        raise Unclear(
            f"has {cell!r} for {column!r}, which is neither 1 nor 0; say what it means with --alias={cell}=ignore, "
            "or =1 or =0"
        )


def all_findings(several: Sequence[Findings]) -> Findings:
    """Return what several rows or images say together."""
    present = _each_once(name for one in several for name in one.present)
    known = set(map(class_key, present))
    unknown = _each_once(name for one in several for name in one.unknown if class_key(name) not in known)
    return Findings(present, unknown, any(one.others_unknown for one in several))


def is_missing(cell: str) -> bool:
    """Return whether a cell is empty, or holds what programs write in place of a value."""
    return class_key(cell) in _MISSING or bool(ERROR_VALUE.fullmatch(cell))


def marks_among(cells: Sequence[str]) -> tuple[tuple[int, bool], ...]:
    """Return the places of the cells that say yes (with True) or that they are uncertain (with False)."""
    keys = enumerate(map(class_key, cells))
    return tuple((place, key in _YES) for place, key in keys if key in _YES or key in _UNCERTAIN)


def says_no(cell: str) -> bool:
    """Return whether a cell says no in words or with a 0, and not only by being empty."""
    return bool(cell) and class_key(cell) in _NO


def _each_once(names: Iterable[str]) -> tuple[str, ...]:
    return tuple({class_key(name): name for name in names}.values())


class Numbers(Meanings):
    """A reader of labels that are numbers, as people and spreadsheets write them."""

    are_names = False

    def __init__(
        self, options: ReadOptions, bounds: Sequence[float] | None, unit: str | None, is_workbook: bool
    ) -> None:
        super().__init__(options.aliases)
        self._options, self._bounds, self._unit = options, bounds, unit or ""
        self._is_workbook = is_workbook
        self._seen: set[str] = set()

    def are_marks(self, cells: Iterable[str]) -> bool:
        return False

    def class_of(self, cell: str) -> str | None:
        text = super().class_of(cell)
        if text is None:
            return None
        value = self._value(text)
        if not math.isfinite(value):
            raise Unclear(f"has the label {text!r}, which is not a number; write a number alone, or give it an alias")
        low, high = self._bounds or (-math.inf, math.inf)
        if not low <= value <= high:
            raise Unclear(f"has {text}, which is outside the study's range of {low:g} to {high:g}")
        return repr(value)

    def warnings(self) -> Iterator[str]:
        return decimal_mark_warnings("the label", self._seen, self._options)

    def _value(self, written: str) -> float:
        text = " ".join(without_marks(written).removesuffix(self._unit).split()).replace("−", "-")
        if not self._is_workbook:  # In a workbook, the table's reader warns, since it can tell text from numbers.
            self._seen.add(text)
        grouped = _GROUPED.fullmatch(text)
        if EITHER.fullmatch(text):
            if "," in text and not self._options.decimal:
                raise Unclear(f"has {written}, whose comma may group thousands; {_SAY_DECIMAL}")
            if _MARKS[self._options.decimal or "point"] not in text:
                text = re.sub("[.,]", "", text)
        elif grouped:
            text = text.replace(grouped[1], "")
        text = text.replace(",", ".")
        return float(text) if _NUMBER.fullmatch(text) else math.nan


def decimal_mark_warnings(what: str, texts: Set[str], options: ReadOptions, has_numbers: bool = False) -> Iterator[str]:
    """Say if one column's texts suggest that a number such as 1.250 is misread.

    `has_numbers` says that the column has a workbook's own numbers too, and 1.250 was not taken for one.
    """
    either = {text for text in texts if EITHER.fullmatch(text)}
    if options.decimal:
        name = "comma" if options.decimal == "point" else "point"
        marked = sorted(text for text in texts if re.fullmatch(rf"[-+]?[0-9]+[{_MARKS[name]}][0-9]+", text))
        thousands, others = [one for one in marked if one in either], [one for one in marked if one not in either]
        if thousands and others:
            yield f"{what} {thousands[0]} is read as thousands, but {others[0]} has a decimal {name}; write all alike"
        return
    pointed = sorted(text for text in texts if "." in text and "," not in text)
    ambiguous = [text for text in pointed if text in either]
    has_commas = any(re.search(r",[0-9]+$|\..*\.", text) for text in texts)
    has_hundreds = any(re.fullmatch("[0-9]{3}", text) for text in texts)
    if ambiguous and has_numbers:
        yield f"{what} {ambiguous[0]} is text among numbers, so its point may group thousands; {_SAY_DECIMAL}"
    elif ambiguous and (has_commas or (has_hundreds and ambiguous == pointed)):
        yield f"{what} {ambiguous[0]} is read with a decimal point, but others suggest thousands; {_SAY_DECIMAL}"


def detail_reader(options: ReadOptions, is_workbook: bool) -> Callable[[str, str], str]:
    """Return a function from an offered column's name and a cell to the cell's value.

    A number that can be read in two ways gets the dataset's decimal mark.
    """
    pairs = ((spelling.split(":", 1), meaning) for spelling, meaning in options.column_aliases.items())
    meanings = {(class_key(column), class_key(value)): meaning for (column, value), meaning in pairs}
    named = {*(column for column, _ in meanings), *map(class_key, options.column_units)}
    unknown = sorted(named - set(map(class_key, options.columns)))
    if unknown:
        raise UserError(
            f"A column's alias or unit is for {unknown[0]!r}, which is not among the offered columns. See --columns."
        )
    numbers = Numbers(ReadOptions(decimal=options.decimal), None, None, is_workbook)

    def detail(column: str, cell: str) -> str:
        meaning = meanings.get((class_key(column), class_key(cell)))
        if meaning:
            return meaning
        either = options.decimal and _EITHER_IN_A_CELL.fullmatch(cell)
        return f"{either[1]}{numbers.class_of(either[2])}{either[3]}" if either else cell

    return detail


def agreed(rows: Sequence[Details]) -> Details:
    """Return the offered values of an example with several rows. One on which they differ is empty, and so "other"."""

    def value(cells: list[str]) -> str:
        given = [cell for cell in cells if not is_missing(cell)] or cells  # A study may declare "-" as a category.
        return given[0] if len(set(map(class_key, given))) == 1 else ""

    return tuple((own[0][0], value([cell for _, cell in own])) for own in zip(*rows, strict=True))
