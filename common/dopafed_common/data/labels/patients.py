"""Whose each image is: from a column, from its name, or from its DICOM header."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from dopafed_common.data.decoding.picture import DICOM_MARK, is_dicom
from dopafed_common.data.labels.entry import Entries
from dopafed_common.data.reading import NONE, Reading
from dopafed_common.data.records import Record

# Taken as an id, such a word would part these images from their patients' others.
_PLACEHOLDERS = {"", "-", "?", "na", "n/a", "#n/a", "nan", "none", "null", "unknown", "#ref!", "#value!"}
_MANGLED = re.compile(r"[0-9]([.,][0-9]+)?E\+[0-9]+|[0-9]{4}-[0-9]{2}-[0-9]{2} 00:00:00")


def patients_of(found: Entries, reading: Reading) -> tuple[list[str], str] | None:
    """Each entry's id, which may be empty, and where they come from. None if the data has no ids."""
    if reading.patient_pattern:
        pattern, root = (
            re.compile(reading.patient_pattern),
            found.source if found.source.is_dir() else found.source.parent,
        )
        return [_from_name(entry.path, pattern, root) for entry in found.entries], f"the pattern {pattern.pattern}"
    if found.patient_column:
        ids = [unicodedata.normalize("NFC", entry.patient or "") for entry in found.entries]
        return ids, f"the column {found.patient_column!r}"
    if reading.patient_column == NONE:
        return None
    ids = ["" if entry.split == "public" else _from_header(entry.path) for entry in found.entries]
    return (ids, "DICOM's PatientID") if any(name.casefold() not in _PLACEHOLDERS for name in ids) else None


def flaw(patient: str, origin: str) -> str | None:
    if patient.casefold() in _PLACEHOLDERS:
        return f"has no patient in {origin}, so it could not be protected by patient"
    if _MANGLED.fullmatch(patient):
        return f"has the patient {patient!r}, which a spreadsheet made of an id; export the ids again, as text"
    return None


def in_two_splits(records: Sequence[Record]) -> list[str]:
    first: dict[str, str] = {}
    several: dict[str, set[str]] = defaultdict(set)
    for record in records:
        if record.patient and record.split and first.setdefault(record.patient, record.split) != record.split:
            several[record.patient] |= {first[record.patient], record.split}
    return [
        f"patient {patient!r} is in the splits {' and '.join(sorted(names))}; keep each patient in one"
        for patient, names in several.items()
    ]


def _from_name(path: Path, pattern: re.Pattern[str], root: Path) -> str:
    text = os.path.relpath(path, root).replace(os.sep, "/") if "/" in pattern.pattern else path.name
    match = pattern.search(text)
    return (match[pattern.groups] or "") if match else ""


def _from_header(path: Path) -> str:
    try:
        if not os.path.isfile(path):
            return ""
        with open(path, "rb") as file:
            if not is_dicom(file.read(DICOM_MARK)):
                return ""
    except OSError:
        return ""
    from dopafed_common.data.decoding.dicom_file import patient_id  # pydicom is slow to import.

    return patient_id(path)
