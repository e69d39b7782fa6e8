"""A label file's rows, matched to their image files.

Each line becomes one `Row` for each file that it refers to. Lines about the same file are merged. A line's problem is
recorded and reading goes on, so that the operator sees all the problems at once.
"""

import itertools
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from dopafed_common.data.headers import NOT_DICOM, Headers
from dopafed_common.data.labels import FoundRows, columns
from dopafed_common.data.labels.columns import Roles, roles_of
from dopafed_common.data.labels.patients import is_no_id
from dopafed_common.data.labels.references import CaseNamed, FileFinder, References
from dopafed_common.data.labels.sheets import NumberCell, Rows, TableFormat, read_rows
from dopafed_common.data.labels.unused import SAMPLE, id_columns, unused_columns
from dopafed_common.data.meanings import EITHER, Meanings, agreed, decimal_mark_warnings, detail_reader, is_missing
from dopafed_common.data.read_options import NONE, ReadOptions
from dopafed_common.data.records import SPLITS, Cells, Layout, Row
from dopafed_common.data.table_rows import is_table_row, row_path
from dopafed_common.data.text import class_key, composed, how_mangled, is_mangled, without_marks
from dopafed_common.errors import UserError

_MAX_PADDED_DIGITS, _MAX_VAIN_SEARCHES = 12, 100
_MEASURE = re.compile(r"([-+−]?[0-9][0-9.,]*)\s*(?:[^\s0-9.,]\S{0,9})?")
"""A number, perhaps with a unit."""


def from_table(
    path: Path,
    options: ReadOptions,
    meanings: Meanings | None,
    extra_column: str | None = None,
    headers: Headers | None = None,
    case_named: CaseNamed | None = None,
) -> FoundRows:
    """Return the rows of a label file.

    Without `meanings`, the file needs no labels. `extra_column` names a further column whose cells the rows keep. A
    row is passed over if `case_named` knows its case and has no scans for it.
    """
    table_format, headers = TableFormat(), headers or Headers()

    def rows() -> Rows:
        return read_rows(path, lambda header: columns.fitness(header, options), options.sheet, table_format)

    first = next(rows(), None)
    if first is None:
        if options.file_column == NONE:
            raise UserError(f"{path} needs a header that names its columns.")
        file_name = options.file_column or "file"
        raise UserError(
            f"{path} needs a header with the columns {file_name!r} and 'label', and optionally 'patient' and 'split'. "
            "If yours have other names, give them with --file-column and --label-column."
        )
    header = [name.strip() for name in first[1]]

    def cells_of(places: Sequence[int]) -> list[list[str]]:
        found: list[list[str]] = [[] for _ in places]
        for _, cells in itertools.islice(rows(), 1, None) if places else ():
            for column, place in zip(found, places, strict=True):
                column += [sys.intern(cell.strip()) for cell in cells[place : place + 1]]
        return found

    references = References(path.parent, headers, case_named)

    def names_files(place: int) -> bool:
        """A table has no images if no row names any, and if it has columns to learn from or no file beside it."""
        if any(references.of(cell, header[place]) for cell in cells_of([place])[0] if cell):
            return True
        return not options.columns and bool(references.finder.files)

    roles = roles_of(path, header, options, meanings, cells_of, names_files)
    extra = columns.required(header, extra_column, path) if extra_column else None
    table = _Table(path, roles, options, extra, references, headers)
    for line, cells in itertools.islice(rows(), 1, None):
        if "".join(cells).strip():
            table.add(line, cells)
    return table.finished(table_format)


class _Values:
    """A column that may hold numbers. In a workbook, some of them may be text, whose marks mean what they do in CSV."""

    def __init__(self, options: ReadOptions) -> None:
        self._options = options
        self._texts: set[str] = set()
        self._has_numbers = False

    def read(self, cell: str) -> str:
        """Return the cell, with the dataset's decimal mark if it is a workbook's number that needs it."""
        if not isinstance(cell, NumberCell):
            measure = _MEASURE.fullmatch(without_marks(cell).strip())
            if measure:
                self._texts.add(measure[1].replace("−", "-"))
            return cell
        self._has_numbers = True
        return cell.replace(".", ",") if self._options.decimal == "comma" and EITHER.fullmatch(cell) else cell

    def warnings(self, what: str) -> Iterator[str]:
        return decimal_mark_warnings(what, self._texts, self._options, self._has_numbers)


class _Table:
    def __init__(
        self,
        path: Path,
        roles: Roles,
        options: ReadOptions,
        extra: int | None,
        references: References,
        headers: Headers,
    ) -> None:
        self._path, self._roles, self._options, self._extra = path, roles, options, extra
        self._headers = headers
        self._offered = {
            name: _offered_place(roles.header, name, own, path) for name, own in options.columns.items() if own != NONE
        }
        self._detail = detail_reader(options, path.suffix.lower() == ".xlsx")
        label = [roles.places["label"]] if "label" in roles.places else []
        own = roles.findings if roles.are_own else []
        self._values = {place: _Values(options) for place in (*label, *own, *self._offered.values())}
        self._repeats = Counter[str]()
        self._references, self._channels = references, roles.channels
        self._without_scans: list[int] = []
        self._entries: dict[Path, Row] = {}
        self._problems: list[str] = []
        self._vain_searches = 0
        self._id_columns: dict[int, dict[int, str]] = {place: {} for place in id_columns(roles)}
        self._sample: list[list[str]] = []
        self._incomplete: set[tuple[str | None, str]] = set()
        self._labels_exams = len(roles.files) > 1

    def add(self, line: int, cells: list[str]) -> None:
        roles, places = self._roles, self._roles.places
        swallowed = roles.files and _swallowed(cells, roles.files[0], self._references.finder)
        if swallowed:
            raise UserError(
                f"In {self._path}, a quote in line {line} runs on into the row of {swallowed!r}. Remove that quote, or "
                "close it."
            )
        overflows = bool("".join(cells[len(roles.header) :]).strip())
        cells = cells + [""] * (len(roles.header) - len(cells))
        for place, values in self._values.items():
            cells[place] = values.read(cells[place])
        cells = [cell.strip() for cell in cells]
        if len(self._sample) < SAMPLE:
            self._sample.append(cells)
        row = {role: cells[place] for role, place in places.items()}
        exam, names = row.pop("exam", ""), [cells[place] for place in roles.files]
        if names and self._references.case_named(names[0]) == []:
            self._without_scans.append(line)
            return
        if self._channels:
            names = ["" if is_missing(name) or class_key(name) == NONE else name for name in names]
        problems = list(_problems(row, names, overflows))
        if names:
            files, own_exam = self._files(line, names, problems)
        else:
            files, own_exam = {self._row_path(line, cells, row.get("patient", ""), exam): 0}, None
            problems += ["a cell runs over several lines; check the quotes there"] * _holds_rows(cells)
        self._problems += [f"line {line}: {problem}" for problem in problems]
        label: Cells = sys.intern(row.get("label", ""))
        for place, ids in self._id_columns.items():
            ids[line] = cells[place]
        if roles.findings:
            label = tuple(sys.intern(cells[place]) for place in roles.findings)
        split = SPLITS.get(row.get("split", "").casefold())
        extra = None if self._extra is None else cells[self._extra]
        if is_mangled(exam) or not is_no_id(exam):  # Whether a mangled one is a problem depends on the study.
            own_exam = exam
        if not files and own_exam:
            self._incomplete.add((composed(row["patient"]) if "patient" in row else None, own_exam))
        details = tuple((name, sys.intern(self._detail(name, cells[place]))) for name, place in self._offered.items())
        for path, column in files.items():
            entry = Row(
                path,
                label,
                split,
                row.get("patient"),
                line,
                extra,
                bool(problems),
                own_exam,
                details=details,
                channels=self._channels_of(path, column, row.get("channel", "")),
            )
            earlier = self._entries.setdefault(path, entry)
            if earlier is not entry:
                self._entries[path] = self._merged(
                    earlier, entry, names[0] if len(files) == 1 == len(names) else path.name
                )

    def _row_path(self, line: int, cells: list[str], patient: str, exam: str) -> Path:
        """Return the path of a row without images. A simulation's shares name the rows of the table they are from."""
        key = "" if self._roles.key is None else cells[self._roles.key]
        if self._options.file_column == NONE and Path(key).is_absolute() and is_table_row(Path(key)):
            return Path(key)
        if not is_no_id(exam):
            return row_path(self._path, composed(patient), class_key(exam), 0)
        name = composed(patient or key) or f"line {line}"
        self._repeats[name] += 1
        return row_path(self._path, name, "", self._repeats[name] - 1)

    def _channels_of(self, path: Path, column: int, cell: str) -> tuple[str, ...]:
        """Return a file's channels, by its column or else by its row's cell. A 4-D file's have a bar between them."""
        if column in self._channels:
            return (self._channels[column],)
        if is_missing(cell):
            return ()
        title = columns.bare(self._roles.header[self._roles.places["channel"]])
        # A header has the modality and the sequence too, and a number in sequence is no name.
        if (title == "modality" and self._headers(path) is not NOT_DICOM) or (title == "sequence" and cell.isdecimal()):
            return ()
        return tuple(sys.intern(name.strip()) for name in cell.split("|"))

    def _files(self, line: int, names: list[str], problems: list[str]) -> tuple[dict[Path, int], str | None]:
        """Return the files that a row names, each with its column, and their exam if it names several at once."""
        files: dict[Path, int] = {}
        exams = []
        given = [(name, place) for name, place in zip(names, self._roles.files, strict=True) if name]
        for name, place in given:
            column = self._roles.header[place]
            found = self._references.of(name, column)
            if len(found) > 1:
                problems.append(f"{name!r} could mean {' or '.join(one.words for one in found)}; give its path")
            elif not found:
                problems.append(self._why_not_found(name, column))
            else:
                own = found[0].files()
                if not own:
                    problems.append(f"{name!r} holds no images")
                    continue
                if found[0].is_keyed and self._are_of_several_people(own):
                    problems.append(f"{name!r} is in DICOM studies that are not one patient's; name each")
                if self._channels and not files.keys().isdisjoint(own):
                    problems.append(f"{name!r} is given for two channels; leave the cell of a missing one empty")
                files |= dict.fromkeys(own, place)
                exams.append(found[0].exam)
        if not given:
            problems.append("there is no file ''")
        self._labels_exams |= any(exams)
        return files, " + ".join(name for name, _ in given) if len(names) > 1 else next(iter(exams), None)

    def _why_not_found(self, name: str, column: str) -> str:
        kinds = "file" if columns.bare(column).startswith(("file", "im")) else "file, folder or DICOM exam"
        if is_mangled(name):
            return f"there is no {kinds} {how_mangled(name)}"
        if re.fullmatch(r"[0-9]+(\.0)?", name) and self._vain_searches < _MAX_VAIN_SEARCHES:
            digits = name.removesuffix(".0")
            for padded in map(digits.zfill, range(len(digits), _MAX_PADDED_DIGITS + 1)):
                if self._references.of(padded, column):
                    return (
                        f"there is no {kinds} {name!r}, but there is {padded!r}; if a spreadsheet has made numbers of "
                        "the names, export them again, as text"
                    )
            self._vain_searches += 1
        return f"there is no {kinds} {name!r}"

    def _are_of_several_people(self, files: list[Path]) -> bool:
        headers = list(map(self._headers, files))
        patients = {header.patient for header in headers}
        return len({header.study for header in headers}) > 1 and (len(patients) > 1 or patients == {""})

    def _merged(self, earlier: Row, entry: Row, name: str) -> Row:
        """Return two rows about one file as one. What it means if their labels differ depends on the task."""
        assert earlier.line
        assert entry.line
        lines = f"lines {earlier.line} and {entry.line}"
        others = {
            "patient": composed(earlier.patient or "") != composed(entry.patient or ""),
            "split": earlier.split != entry.split,
            "exam": earlier.exam != entry.exam,
            "channel": earlier.channels != entry.channels,
        }
        differing = [role for role, differs in others.items() if differs]
        if differing:
            self._problems.append(f"{lines}: both are about {name!r}, and give it another {differing[0]}; keep one")
        is_new = entry.cells not in (earlier.cells, *(cells for _, cells in earlier.repeats))
        return replace(
            earlier,
            is_faulty=earlier.is_faulty or entry.is_faulty or bool(differing),
            details=agreed([earlier.details, entry.details]),
            repeats=(*earlier.repeats, (entry.line, entry.cells)) if is_new else earlier.repeats,
        )

    def finished(self, table_format: TableFormat) -> FoundRows:
        roles, header = self._roles, self._roles.header
        layout = Layout(
            has_splits="split" in roles.places,
            has_exam_column="exam" in roles.places,
            has_images=bool(roles.files),
            is_workbook=self._path.suffix.lower() == ".xlsx",
            finding_columns=[header[place] for place in roles.findings],
            origins=roles.origins,
            table_format=table_format.words,
        )
        problems, cautions, notes = self._problems, [], [roles.words]
        if problems and roles.files == [roles.places.get("patient")]:
            problems.insert(
                0, "the patients' ids are taken to name files; if there are no images, give --file-column none"
            )
        if self._without_scans:
            count, first = len(self._without_scans), self._without_scans[0]
            notes.append(f"{count:,} rows of {self._path.name}, such as line {first}, have no scans, and are not used.")
        repeated = [name for name, count in self._repeats.items() if count > 1]
        if repeated:
            cautions.append(
                f"{len(repeated):,} patients, such as {repeated[0]!r}, have several rows. Each row is an example with "
                "its own label, so it must not be one stretch of a longer follow-up."
            )
        for place, values in self._values.items():
            if place != roles.places.get("label"):
                cautions += [f"In the column {header[place]!r}, {warning}." for warning in values.warnings("the value")]
            elif layout.is_workbook:  # In other tables, only a study of numbers gets such warnings.
                problems += values.warnings("the label")
        return FoundRows(
            self._path,
            list(self._entries.values()),
            layout,
            problems,
            notes,
            patient_origin=roles.origins.get("patients"),
            cautions=[*cautions, *unused_columns(roles, self._sample, self._options), *self._references.cautions()],
            ambiguities=table_format.ambiguities,
            id_columns={header[place]: ids for place, ids in self._id_columns.items()},
            incomplete=self._incomplete,
            left_out=self._references.example_filter.left_out,
            labels_exams=self._labels_exams,
            header=self._headers,
        )


def _offered_place(header: Sequence[str], name: str, own: str, path: Path) -> int:
    try:
        return columns.required(header, own, path)
    except UserError as error:
        advice = f"Give your header with --columns '{name}=HEADER', or if you lack it, '{name}=none'."
        raise UserError(f"{error} {advice}") from None


def _holds_rows(cells: list[str]) -> bool:
    """Return whether two stray quotes have made later rows a part of one cell. A note has fewer separators."""
    lines = [line for cell in cells for line in cell.split("\n")[1:]]
    breaks = [cell for cell in cells if "\n" in cell]
    return any(sum(cell.count(mark) for cell in breaks) >= len(lines) * (len(cells) - 1) > 0 for mark in ",;\t|")


def _swallowed(cells: list[str], file_place: int, finder: FileFinder) -> str | None:
    """Return the file of a row that two stray quotes have made a part of this one. A note of many lines names none."""
    if "\n" not in "".join(cells):
        return None
    own = cells[file_place : file_place + 1] if "\n" in cells[0] else []
    for separator in ",;\t|":
        for line in separator.join(cells).split("\n")[1:]:
            parts = [part.strip(' "') for part in line.split(separator)]
            name = parts[file_place] if len(parts) > max(file_place, 1) else ""
            if name and name not in own and finder.matches(name):
                return name
    return None


def _problems(row: dict[str, str], names: list[str], overflows: bool) -> Iterator[str]:
    if overflows:
        yield "more cells than the header has; put quotes around a cell that holds the separator"
    if any("\n" in cell for cell in (*names, *row.values())):
        yield "a cell runs over several lines; check the quotes there, and put a bar between several labels"
    split = row.get("split")
    if split is not None and split.casefold() not in SPLITS:
        yield f"the split {split!r} is none of train, val, test and public; if there are none, give --split-column none"
