"""The table that says which exams to pull, and the label file that is made from it."""

import csv
import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dopafed_client.pacs.archive import is_uid
from dopafed_common.data.identity import is_placeholder
from dopafed_common.data.labels.columns import bare, candidates, required
from dopafed_common.data.labels.patients import is_no_id
from dopafed_common.data.labels.sheets import TableFormat, read_rows
from dopafed_common.data.read_options import NONE, ReadOptions
from dopafed_common.data.text import composed, how_mangled, is_mangled, without_marks
from dopafed_common.display import as_text
from dopafed_common.errors import UserError

STUDY, ACCESSION, PATIENT = "StudyInstanceUID", "AccessionNumber", "PatientID"
_USUAL = {
    STUDY: ["studyinstanceuid", "studyuid"],
    ACCESSION: ["accession", "accessionnumber", "accessionno", "accessionnr", "accno", "accnum"],
    PATIENT: ["patient", "patientid", "mrn", "pid", "patid", "patientno", "patientnr", "patientnumber"],
}
"""The usual headers of each key. Of those that a table has, the first is used, since it is the most exact."""
KEYS = {"study": STUDY, "accession": ACCESSION, "patient": PATIENT}
_MAX_KEY = 64
_FILE, _EXAM = "file", ("exam", "examid", "examination")


@dataclass(frozen=True)
class WantedRow:
    """One row of the table."""

    line: int
    key: str
    patient: str
    """It is empty if the table has no column of patients."""
    cells: list[str]
    problem: str


@dataclass(frozen=True)
class Wanted:
    """The table, and the DICOM field by which its rows name exams."""

    header: list[str]
    keyword: str
    rows: list[WantedRow]
    key_place: int
    patient_place: int | None

    @property
    def words(self) -> str:
        return f"The column {self.header[self.key_place]!r} is taken as DICOM's {self.keyword}."

    def label_file(self, listed: Sequence[tuple[WantedRow, str, str, str]]) -> bytes:
        """Return labels.csv for some rows, each with one series' folder, its patient and its study.

        The table's own columns stay as they are. An accession number names the exam, even if it has several studies.
        """
        has_exam = any(bare(name) in _EXAM for name in self.header)
        own = [place for place in range(len(self.header)) if place != self.patient_place]
        rows = [[_FILE, "patient", *["exam"] * (not has_exam), *(self.header[place] for place in own)]]
        for row, folder, patient, study in listed:
            exam = row.key if self.keyword == ACCESSION else study
            rows.append([f"{folder}/", patient, *[exam] * (not has_exam), *(row.cells[place] for place in own)])
        text = io.StringIO()
        csv.writer(text).writerows(map(_protected, row) for row in rows)
        return text.getvalue().encode("utf-8-sig")


def _protected(cell: str) -> str:
    """Keep a spreadsheet from running a cell or dropping its zeros, in a form that dopafed reads back unchanged."""
    is_at_risk = as_text(cell) != cell or (cell.isdecimal() and cell != cell.lstrip("0") and cell != "0")
    if is_at_risk and not any(mark in cell for mark in '";\t\r\n'):
        return f'="{cell}"'
    return as_text(cell)


def read_wanted(
    path: Path,
    by: str | None = None,
    key_column: str | None = None,
    patient_column: str | None = None,
    sheet: str | None = None,
) -> Wanted:
    """Read the table. `by` is one of KEYS, and the columns are found by their usual headers unless they are named."""
    if by not in (None, *KEYS):
        raise UserError(f"--by should be one of {', '.join(KEYS)}.")
    if key_column and not by:
        raise UserError(f"--key-column needs --by, to say what the column has: {', '.join(KEYS)}.")
    if not path.is_file():
        raise UserError(f"There is no table at {path}.")
    keywords = [KEYS[by]] if by else list(_USUAL)

    def keys_in(header: list[str]) -> list[tuple[str, int]]:
        names = {keyword: [bare(key_column)] if key_column else _USUAL[keyword] for keyword in keywords}
        return [(one, place) for one in keywords for place, name in enumerate(header) if bare(name) in names[one]]

    table_format = TableFormat()
    rows = read_rows(path, lambda header: bool(keys_in(header)) * sum(map(bool, header)), sheet, table_format)
    first = next(rows, None)
    if first is None:
        wish = repr(key_column) if key_column else " or ".join(keywords)
        raise UserError(f"{path} needs a header with the column {wish}. Name yours with --key-column and --by.")
    if table_format.ambiguities:
        raise UserError(f"In {path}, several of the first lines could be the header. Remove all but one.")
    header = [name.strip() for name in first[1]]
    (keyword, key_place), *others = keys_in(header)
    if others and others[0][0] == keyword:
        names = f"{header[key_place]!r} and {header[others[0][1]]!r}"
        raise UserError(f"In {path}, the columns {names} could each be the key. Choose one with --key-column and --by.")
    if _FILE in map(bare, header):
        raise UserError(f"{path} has a column {_FILE!r}, which the pulled folder's own table needs. Rename it.")
    patient_place = _patient_place(path, header, patient_column, key_place if keyword == PATIENT else None)
    found = [
        _row(line, cells, header, keyword, key_place, patient_place) for line, cells in rows if "".join(cells).strip()
    ]
    if not found:
        raise UserError(f"{path} has a header and no rows.")
    return Wanted(header, keyword, found, key_place, patient_place)


def _patient_place(path: Path, header: list[str], name: str | None, by_key: int | None) -> int | None:
    usual = candidates(header, "patient", ReadOptions())
    place = by_key
    if name not in (None, NONE):
        place = required(header, str(name), path)
    elif by_key is None and name is None and usual:
        place = usual[0]
    if name is None and by_key is None and len(usual) > 1:
        names = " and ".join(repr(header[one]) for one in usual)
        raise UserError(f"In {path}, the columns {names} could each be the patient. Choose one with --patient-column.")
    if any(
        bare(title) in ("patient", "patientid", "subject", "subjectid") and other != place
        for other, title in enumerate(header)
    ):
        raise UserError(f"{path} has a column that is called like the patient's, and is not used as that. Rename it.")
    return place


def _row(
    line: int, cells: list[str], header: list[str], keyword: str, key_place: int, patient_place: int | None
) -> WantedRow:
    overflows = bool("".join(cells[len(header) :]).strip())
    cells = [cell.strip() for cell in (cells + [""] * len(header))[: len(header)]]
    key = composed(without_marks(cells[key_place])).strip()
    patient = "" if patient_place is None else composed(without_marks(cells[patient_place])).strip()
    problem = _key_problem(key, keyword)
    if overflows:
        problem = "it has more cells than the header; put quotes around a cell that holds the separator"
    elif any(cell.count(mark) >= len(header) - 1 for cell in cells if "\n" in cell for mark in ",;\t|"):
        problem = "a cell runs over several lines, and may hold other rows; check the quotes there"
    elif not problem and patient_place is not None and (is_no_id(patient) or is_mangled(patient)):
        problem = f"it has {patient!r:.80} as its patient, which is no id"
    return WantedRow(line, key, patient, cells, problem)


def _key_problem(key: str, keyword: str) -> str:
    """Say why a cell cannot go into a query. DICOM has no way to ask for a * or a ? itself, and a \\ makes a list."""
    if is_mangled(key):
        return f"it has the {keyword} {how_mangled(key)}"
    if is_no_id(key) or (is_placeholder(key) and not key.strip("0").isdecimal()):
        return f"it has no {keyword}"
    if keyword == STUDY:
        return "" if is_uid(key) else f"{key!r:.80} is no UID"
    if len(key) > _MAX_KEY or not key.isprintable() or any(mark in key for mark in "*?\\"):
        return f"{key!r:.80} is too long, or has a character that a PACS would take as a wildcard or a list"
    return ""
