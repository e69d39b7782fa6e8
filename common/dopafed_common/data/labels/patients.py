"""Whose each image is: from a column, from its path, or from its DICOM header."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from dopafed_common.data.headers import PATIENT_FIELDS
from dopafed_common.data.labels import FoundRows
from dopafed_common.data.meanings import is_missing
from dopafed_common.data.read_options import NONE, ReadOptions
from dopafed_common.data.records import Record, Row
from dopafed_common.data.text import class_key, composed, how_mangled, is_mangled

# Taken as an id, such a word would part these images from their patients' others.
_PLACEHOLDERS = {"?", "none", "unknown"}


def with_patients(found: FoundRows, options: ReadOptions) -> FoundRows:
    """Give each row its id, or None if it has no usable one, and say in the layout where the ids come from."""
    ids, origin = _written_ids(found, options)
    if origin is None:
        return found
    rows, mangled = [], {}
    for row, written in zip(found.rows, ids, strict=True):
        if is_mangled(written):
            mangled[row.path] = written
        patient = None if is_mangled(written) or is_no_id(written) else written
        rows.append(row if row.patient == patient else replace(row, patient=patient))
    origins = found.layout.origins | {"patients": origin}
    layout = found.layout.model_copy(update={"has_patients": True, "origins": origins})
    return replace(found, rows=rows, layout=layout, patient_origin=origin, mangled_ids=mangled)


def _written_ids(found: FoundRows, options: ReadOptions) -> tuple[list[str], str | None]:
    if options.patient_pattern:
        pattern, root = re.compile(options.patient_pattern), found.root
        return [id_in_path(row.path, pattern, root) for row in found.rows], f"the pattern {pattern.pattern}"
    if found.patient_origin:
        return [composed(row.patient or "") for row in found.rows], found.patient_origin
    if options.patient_column == NONE:
        return [], None
    keyword = options.patient_field or "PatientID"
    field = PATIENT_FIELDS[keyword]
    ids = ["" if row.split == "public" else getattr(found.header(row.path), field) for row in found.rows]
    if options.patient_field or not all(map(is_no_id, ids)):
        return ids, f"DICOM's {keyword}"
    return [], None


def why_no_id(row: Row, found: FoundRows) -> str:
    """Say why a row has no id in a dataset that has them, in words that follow the row's name."""
    if row.path in found.mangled_ids:
        return f"has the patient {how_mangled(found.mangled_ids[row.path])}"
    return (
        f"has no patient in {found.patient_origin}, so it could not be protected by patient; give it one, or use no "
        "ids with --patient-column none"
    )


def is_no_id(text: str) -> bool:
    """Return whether a text is empty, or a word that stands for a missing id."""
    return class_key(text) in _PLACEHOLDERS or is_missing(text)


def id_in_path(path: Path, pattern: re.Pattern[str], root: Path) -> str:
    """Return what a --patient-pattern finds in a file's name, or with a slash in its path within the dataset."""
    text = os.path.relpath(path, root).replace(os.sep, "/") if "/" in pattern.pattern else path.name
    match = pattern.search(text)
    return (match[pattern.groups] or "") if match else ""


def in_two_splits(records: Sequence[Record]) -> Iterator[str]:
    """Name each patient who is in several splits."""
    first: dict[str, str] = {}
    several: dict[str, set[str]] = defaultdict(set)
    for record in records:
        if record.patient and record.split and first.setdefault(record.patient, record.split) != record.split:
            several[record.patient] |= {first[record.patient], record.split}
    for patient, names in several.items():
        yield f"patient {patient!r} is in the splits {' and '.join(sorted(names))}; keep each patient in one"


def rows_across_patients(found: FoundRows) -> Iterator[str]:
    """Name the lines that stand for several files, whose own names or headers give them to several patients."""
    ids: dict[int | None, set[str]] = defaultdict(set)
    for row in found.rows:
        if found.labels_exams and row.patient:
            ids[row.line].add(row.patient)
    for line, own in ids.items():
        if len(own) > 1:
            yield f"line {line}: it names files of {len(own):,} patients; give each patient's files a row of their own"
