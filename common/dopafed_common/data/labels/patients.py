"""Whose each image is: from a column, from its name, or from its DICOM header."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from dopafed_common.data.headers import NOT_DICOM, PATIENT_FIELDS
from dopafed_common.data.labels.entry import Entries
from dopafed_common.data.reading import NONE, Reading
from dopafed_common.data.records import Owner, Record
from dopafed_common.data.text import composed

# Taken as an id, such a word would part these images from their patients' others.
_PLACEHOLDERS = {"", "-", "?", "na", "n/a", "#n/a", "nan", "none", "null", "unknown", "#ref!", "#value!"}
_MANGLED = re.compile(r"[0-9]([.,][0-9]+)?E\+[0-9]+|[0-9]{4}-[0-9]{2}-[0-9]{2} 00:00:00")


def patients_of(found: Entries, reading: Reading) -> tuple[list[Owner], str] | None:
    """Each entry with its id, which may be empty, and where the ids come from. None if the data has no ids."""

    def owners(ids: Iterable[str]) -> list[Owner]:
        paths = (entry.path for entry in found.entries)
        return [Owner(path, patient, found.header.if_read(path)) for patient, path in zip(ids, paths, strict=True)]

    if reading.patient_pattern:
        pattern, root = re.compile(reading.patient_pattern), found.root
        return owners(
            _from_name(entry.path, pattern, root) for entry in found.entries
        ), f"the pattern {pattern.pattern}"
    if found.patient_column:
        return owners(composed(entry.patient or "") for entry in found.entries), f"the column {found.patient_column!r}"
    if reading.patient_column == NONE:
        return None
    keyword, named = reading.patient_field or "PatientID", []
    for entry in found.entries:
        header = NOT_DICOM if entry.split == "public" else found.header(entry.path)
        named.append(Owner(entry.path, getattr(header, PATIENT_FIELDS[keyword]), header))
    has_ids = reading.patient_field or any(owner.patient.casefold() not in _PLACEHOLDERS for owner in named)
    return (named, f"DICOM's {keyword}") if has_ids else None


def flaw(patient: str, origin: str) -> str | None:
    if patient.casefold() in _PLACEHOLDERS:
        return f"has no patient in {origin}, so it could not be protected by patient"
    if is_mangled(patient):
        return f"has the patient {patient!r}, which a spreadsheet made of an id; export the ids again, as text"
    return None


def is_mangled(patient: str) -> bool:
    """Whether it is a rounded number or a date, which a spreadsheet has made of an id."""
    return bool(_MANGLED.fullmatch(patient))


def in_two_splits(records: Sequence[Record]) -> dict[str, str]:
    """Each such patient, with the problem in words."""
    first: dict[str, str] = {}
    several: dict[str, set[str]] = defaultdict(set)
    for record in records:
        if record.patient and record.split and first.setdefault(record.patient, record.split) != record.split:
            several[record.patient] |= {first[record.patient], record.split}
    return {
        patient: f"patient {patient!r} is in the splits {' and '.join(sorted(names))}; keep each patient in one"
        for patient, names in several.items()
    }


def _from_name(path: Path, pattern: re.Pattern[str], root: Path) -> str:
    text = os.path.relpath(path, root).replace(os.sep, "/") if "/" in pattern.pattern else path.name
    match = pattern.search(text)
    return (match[pattern.groups] or "") if match else ""


def rows_across_patients(found: Entries, reading: Reading) -> Iterator[str]:
    """Rows that name several files, whose own names or headers give them to several patients."""
    ids: dict[int | None, set[str]] = defaultdict(set)
    if found.labels_exams and (patients := patients_of(found, reading)):
        for entry, owner in zip(found.entries, patients[0], strict=True):
            ids[entry.line] |= {owner.patient} - {""}
    for line, own in ids.items():
        if len(own) > 1:
            yield f"line {line}: it names files of {len(own):,} patients; give each patient's files a row of their own"
