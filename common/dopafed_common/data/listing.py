"""A dataset's list of images, from a label file, from class folders or from a MedMNIST file."""

import functools
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from dopafed_common.data.archive import is_archive
from dopafed_common.data.files import files_under
from dopafed_common.data.labels import patients
from dopafed_common.data.labels.entry import Entries
from dopafed_common.data.labels.folders import from_folders, has_split_folders
from dopafed_common.data.labels.meanings import Meanings, Unclear, says_no
from dopafed_common.data.labels.medmnist import from_archive
from dopafed_common.data.labels.table import from_table
from dopafed_common.data.labels.tangles import tangled_rows
from dopafed_common.data.reading import AS_FOUND, NONE, Reading
from dopafed_common.data.records import Findings, Listing, Record
from dopafed_common.errors import UserError, listed

LABEL_FILE = "labels.csv"
_LABEL_FILES = ("labels.tsv", "labels.xlsx", "labels.xls", "labels.ods")

Label = Callable[[str | tuple[str, ...]], str | Findings | None]


def read_listing(
    data: Path,
    reading: Reading = AS_FOUND,
    *,
    classes: Sequence[str] | None = None,
    multi_label: bool | None = None,
    extra_column: str | None = None,
) -> Listing:
    """List the labelled images at `data`, or name every problem with them."""
    listing = survey(data, reading, classes=classes, multi_label=multi_label, extra_column=extra_column)
    if listing.problems:
        raise listed(f"{listing.source} has problems. `dopafed data check` lists them all:", listing.problems)
    return listing


def survey(
    data: Path,
    reading: Reading = AS_FOUND,
    *,
    classes: Sequence[str] | None = None,
    multi_label: bool | None = None,
    extra_column: str | None = None,
) -> Listing:
    """The sound records and the problems. `classes` and `multi_label` are the study's; else the data decides."""
    data, meanings = Path(os.path.abspath(data)), Meanings(reading.aliases, classes, multi_label)
    found = _entries(data, reading, meanings, extra_column)
    multi_label = _seems_multi_label(found, meanings) if multi_label is None else multi_label
    return _listing(found, reading, meanings, multi_label, _writes_absence(found), needs_ids=True)


def survey_by_row(
    data: Path, reading: Reading, classes: Sequence[str], *, multi_label: bool, by_patient: bool
) -> Listing:
    """As `survey`, for a hospital's approval: one patient's records never decide whether or how another's are used.

    It raises only for faults that no study's choices can bring about or hide. The other problems are in the listing.
    """
    data, meanings = Path(os.path.abspath(data)), Meanings(reading.aliases, classes, multi_label)
    try:
        found = _entries(data, reading, meanings, None)
    except UserError as error:
        # If the data can be listed without the study, then the study's classes fit none of its columns.
        found = _entries(data, reading, Meanings(reading.aliases, None, None), None)
        found = replace(found, entries=[replace(e, is_faulty=True) for e in found.entries], problems=[str(error)])
    if found.problems and (tangled := tangled_rows(found, reading)):
        heading = f"In {found.source}, these rows change how other patients' rows are read. Mend them for any study:"
        raise listed(heading, tangled)
    listing = _listing(found, reading, meanings, multi_label, writes_absence=False, needs_ids=by_patient)
    empty = sum(not any(entry.cells) and entry.split != "public" for entry in found.entries)
    if multi_label and empty and _writes_absence(found) and "" not in reading.aliases:
        words = f"{empty:,} rows have only empty cells, and count as no finding; --alias =ignore makes them unknown"
        listing = replace(listing, problems=[*listing.problems, words])
    if by_patient:
        torn = patients.in_two_splits(listing.records)
        kept = [record for record in listing.records if record.patient and record.patient not in torn]
        others = [record.path for record in listing.records if not record.patient or record.patient in torn]
        no_ids = [f"{found.source} has no patient ids; add a 'patient' column to it"] * (not listing.has_patients)
        listing = replace(
            listing, records=kept, faulty=[*listing.faulty, *others], problems=[*no_ids, *listing.problems]
        )
    return listing


def _listing(
    found: Entries, reading: Reading, meanings: Meanings, multi_label: bool, writes_absence: bool, *, needs_ids: bool
) -> Listing:
    """With `needs_ids`, an image without an id is faulty where others have one."""
    label_of = functools.cache(_labeller(found, meanings, multi_label, writes_absence))
    ids, origin = patients.patients_of(found, reading) or (None, "")
    problems = found.problems + (_unrecorded(found, meanings) if multi_label else [])
    records, faulty, ignored, owners = [], [], [], []
    for place, entry in enumerate(found.entries):
        patient, flaws = ids[place].patient if ids else None, []
        flaw = None if patient is None else patients.flaw(patient, origin)
        if ids and not flaw and entry.split != "public":
            owners.append(ids[place])
        try:
            label = "" if entry.split == "public" else label_of(entry.cells)
        except Unclear as unclear:
            label, flaws = "", [str(unclear)]
        if label is None:
            ignored.append(entry.path)
            continue
        if flaw:
            patient, flaws = None, flaws + [flaw] * (needs_ids and entry.split != "public")
        # Python gives the bytes of a name in another encoding as surrogates, which JSON and CSV cannot hold.
        if re.search("[\ud800-\udfff]", str(entry.path)):
            flaws.append("has a name that is not in this system's encoding. Rename it")
        where = f"line {entry.line}: {entry.path.name!r}" if entry.line else repr(str(entry.path))
        problems += [f"{where} {flaw}" for flaw in flaws]
        if flaws or entry.is_faulty:
            faulty.append(entry.path)
        else:
            records.append(Record(entry.path, label, patient, entry.split, entry.extra))
    return Listing(
        found.source,
        records,
        has_patients=ids is not None,
        has_splits=found.has_splits,
        multi_label=multi_label,
        columns=[name for name in meanings.findings_of(found.finding_columns, multi_label) if name],
        problems=[*sorted(problems, key=_line), *patients.in_two_splits(records).values()],
        faulty=faulty,
        ignored=ignored,
        notes=[*found.notes, *[f"Patients come from {origin}."] * bool(origin)],
        owners=owners,
    )


def label_file(data: Path) -> Path | None:
    if not data.is_dir():
        return data
    files = {path.name.lower(): path for path in sorted(data.iterdir(), reverse=True)}
    if LABEL_FILE in files:
        return files[LABEL_FILE]
    if len(found := [files[name] for name in _LABEL_FILES if name in files]) > 1:
        raise UserError(f"{data} has {' and '.join(path.name for path in found)}. Give the path of the one to use.")
    return found[0] if found else None


def read_pool(data: Path) -> list[Path]:
    """Public images: the public split of a labelled dataset, or every image in a folder. Labels are never returned."""
    if data.is_dir() and not label_file(data) and not has_split_folders(data):
        paths = files_under(data)
    else:
        paths = [record.path for record in read_listing(data, AS_FOUND.without_patients()).split("public")]
    if not paths:
        raise UserError(f"{data} has no public images. Where there are splits, only the split 'public' counts.")
    return paths


def _entries(data: Path, reading: Reading, meanings: Meanings, extra_column: str | None) -> Entries:
    if not data.exists():
        raise UserError(f"There is nothing at {data}. Give a folder of class folders, or one with a {LABEL_FILE}.")
    if (table := label_file(data)) and not is_archive(data):
        return from_table(table, reading, meanings, extra_column)
    names = [reading.file_column, reading.label_column, reading.split_column, reading.patient_column, extra_column]
    if asked := [name for name in (*names, *reading.finding_columns, reading.sheet) if name and name != NONE]:
        raise UserError(f"{data} has no label file, and so no column or sheet {asked[0]!r}. Give that file's path.")
    return from_archive(data) if is_archive(data) else from_folders(data)


def _writes_absence(found: Entries) -> bool:
    return bool(found.finding_columns) and any(says_no(cell) for entry in found.entries for cell in entry.cells)


def _labeller(found: Entries, meanings: Meanings, multi_label: bool, writes_absence: bool) -> Label:
    columns = found.finding_columns

    def label(cells: str | tuple[str, ...]) -> str | Findings | None:
        if isinstance(cells, str):
            return meanings.findings_in_cell(cells) if multi_label else meanings.class_of(cells)
        if multi_label:
            return meanings.findings_in_columns(columns, cells, writes_absence)
        return meanings.class_in_columns(columns, cells)

    return label


def _seems_multi_label(found: Entries, meanings: Meanings) -> bool:
    """Columns of which not just one is marked, or a cell with several labels of which one also stands alone."""
    labels = {entry.cells for entry in found.entries if entry.split != "public"}
    for label in labels:
        if isinstance(label, str):
            if re.search(r"[|;]|^\[.*\]$", label) and (
                label[0] == "[" or labels & set(meanings.parts(label)) - {label}
            ):
                return True
            continue
        try:
            if meanings.class_in_columns(found.finding_columns, label) is None:
                return True
        except Unclear:
            return True
    return False


def _unrecorded(found: Entries, meanings: Meanings) -> list[str]:
    return [
        f"there is no column for the finding {name!r}; name it with --alias COLUMN=FINDING, or if it is not recorded "
        f"here, say so with --alias '{name}=ignore'"
        for name in (meanings.unrecorded(found.finding_columns) if found.finding_columns else ())
        if not meanings.is_ignored(name)
    ]


def _line(problem: str) -> int:
    match = re.match("lines? ([0-9]+)", problem)
    return int(match[1]) if match else 0
