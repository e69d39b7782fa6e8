"""A dataset's list of examples, from a label file, from class folders or from a MedMNIST file."""

import functools
import logging
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from dopafed_common.data.archive import is_archive
from dopafed_common.data.exams import Image, with_and_without_id
from dopafed_common.data.labels import guesses, patients
from dopafed_common.data.labels.entry import Entries
from dopafed_common.data.labels.folders import from_folders
from dopafed_common.data.labels.labelling import Contradiction, labeller, of_all_rows, unrecorded, writes_out_absence
from dopafed_common.data.labels.meanings import Meanings, Unclear
from dopafed_common.data.labels.medmnist import from_archive
from dopafed_common.data.labels.table import from_table
from dopafed_common.data.labels.unused import unused_in_files
from dopafed_common.data.per import ANY, Scope, per_as_found
from dopafed_common.data.reading import AS_FOUND, NONE, Reading
from dopafed_common.data.records import Listing
from dopafed_common.data.sources import files_of
from dopafed_common.errors import UserError, listed
from dopafed_common.terminal import harmless

log = logging.getLogger(__name__)

LABEL_FILE = "labels.csv"
_LABEL_FILES = ("labels.tsv", "labels.xlsx", "labels.xls", "labels.ods")


def read_listing(
    data: Path,
    reading: Reading = AS_FOUND,
    *,
    classes: Sequence[str] | None = None,
    multi_label: bool | None = None,
    extra_column: str | None = None,
    scope: Scope = ANY,
) -> Listing:
    """List the labelled examples at `data`, or name every problem with them."""
    return sound(
        survey(data, reading, classes=classes, multi_label=multi_label, extra_column=extra_column, scope=scope)
    )


def sound(listing: Listing) -> Listing:
    if listing.problems:
        raise listed(f"{listing.source} has problems. `dopafed data check` lists them all:", listing.problems)
    return listing


def warn_of_guesses(listing: Listing) -> None:
    """For the commands that use a dataset without showing all that `data check` does."""
    for words in (*listing.cautions, *left_out_words(listing)):
        log.warning("%s", harmless(words))


def left_out_words(listing: Listing) -> list[str]:
    kinds = {**listing.left_out, "files of other series than the study's": listing.unwanted}
    return [f"Left out: {len(paths):,} {kind}, such as {paths[0]}." for kind, paths in kinds.items() if paths]


def survey(
    data: Path,
    reading: Reading = AS_FOUND,
    *,
    classes: Sequence[str] | None = None,
    multi_label: bool | None = None,
    extra_column: str | None = None,
    scope: Scope = ANY,
    meanings: Meanings | None = None,
) -> Listing:
    """The sound records and the problems. The data decides what the study's settings leave open.

    `meanings` is for labels that are not classes.
    """
    multi_label = (reading.multi_label or None) if multi_label is None else multi_label
    data, meanings = Path(os.path.abspath(data)), meanings or Meanings(reading.aliases, classes, multi_label)
    found = _entries(data, reading, meanings, extra_column)
    if found.doubt:
        raise UserError(found.doubt)
    cautions = list(found.cautions)
    if found.finding_columns and not (classes or reading.finding_columns or is_archive(data)):
        cautions += guesses.cautions_on_columns(found)
    if multi_label is None:
        multi_label = bool(deciding := guesses.multi_label_rows(found, meanings))
        cautions += guesses.cautions_on_task(found, deciding)
    found = replace(found, cautions=cautions)
    return listing_of(found, reading, scope, meanings, multi_label, writes_out_absence(found))


def survey_by_row(
    data: Path,
    reading: Reading,
    classes: Sequence[str],
    scope: Scope,
    *,
    multi_label: bool,
    by_patient: bool,
    meanings: Meanings | None = None,
) -> Listing:
    """As `survey`, for a hospital's approval: one patient's records never decide whether or how another's are used.

    It raises only for faults that no study's choices can bring about or hide. The other problems are in the listing.
    """
    assert scope.per is not None
    data, meanings = Path(os.path.abspath(data)), meanings or Meanings(reading.aliases, classes, multi_label)
    try:
        found = _entries(data, reading, meanings, None)
    except UserError as error:
        # If the data can be listed without the study, then the study's classes fit none of its columns.
        found = _entries(data, reading, Meanings(reading.aliases, None, None), None)
        found = replace(found, entries=[replace(e, is_faulty=True) for e in found.entries], problems=[str(error)])
    return listing_by_row(found, reading, scope, meanings, multi_label=multi_label, by_patient=by_patient)


def listing_by_row(
    found: Entries, reading: Reading, scope: Scope, meanings: Meanings, *, multi_label: bool, by_patient: bool
) -> Listing:
    if found.tangles:
        heading = f"In {found.source}, these rows change how other patients' rows are read. Mend them for any study:"
        raise listed(heading, found.tangles)
    listing = listing_of(found, reading, scope, meanings, multi_label, writes_absence=False, needs_ids=by_patient)
    if not by_patient and (halves := with_and_without_id(listing.records)):
        raise listed(f"In {found.source}, only some images of these exams have a patient id. Give it to all:", halves)
    empty = sum(not any(entry.cells) and entry.split != "public" for entry in found.entries)
    if multi_label and empty and writes_out_absence(found) and "" not in reading.aliases:
        words = f"{empty:,} rows have only empty cells, and count as no finding; --alias =ignore makes them unknown"
        listing = replace(listing, problems=[*listing.problems, words])
    if by_patient:
        torn = patients.in_two_splits(listing.records)
        kept = [record for record in listing.records if record.patient and record.patient not in torn]
        others = [path for r in listing.records if not r.patient or r.patient in torn for path in files_of(r.path)]
        no_ids = [f"{found.source} has no patient ids; add a 'patient' column to it"] * (not listing.has_patients)
        listing = replace(
            listing, records=kept, faulty=[*listing.faulty, *others], problems=[*no_ids, *listing.problems]
        )
    return listing


def listing_of(
    found: Entries,
    reading: Reading,
    scope: Scope,
    meanings: Meanings,
    multi_label: bool = False,
    writes_absence: bool = False,
    *,
    needs_ids: bool = True,
) -> Listing:
    """With `needs_ids`, an image without an id is faulty where others have one."""
    label_of = functools.cache(labeller(found, meanings, multi_label, writes_absence))
    ids, origin = patients.patients_of(found, reading) or (None, "")
    problems = found.problems + [found.doubt] * bool(found.doubt) + (unrecorded(found, meanings) if multi_label else [])
    images, ignored, unwanted, owners = [], [], [], []
    for place, entry in enumerate(found.entries):
        patient, flaws = ids[place].patient if ids else None, []
        flaw = None if patient is None else patients.flaw(patient, origin)
        if ids and not flaw and entry.split != "public":
            owners.append(ids[place])
        if scope.series and not scope.series.includes(found.header(entry.path), reading.series_aliases):
            unwanted.append(entry.path)
            continue
        where = f"line {entry.line}: {entry.path.name!r}" if entry.line else repr(str(entry.path))
        try:
            label = "" if entry.split == "public" else of_all_rows(entry, label_of)
        except Unclear as unclear:
            label, flaws = "", [f"{where} {unclear}"]
        except Contradiction as contradiction:
            label, flaws = "", [str(contradiction)]
        if label is None:
            ignored.append(entry.path)
            continue
        if flaw:
            patient, flaws = None, flaws + [f"{where} {flaw}"] * (needs_ids and entry.split != "public")
        # Python gives the bytes of a name in another encoding as surrogates, which JSON and CSV cannot hold.
        if re.search("[\ud800-\udfff]", str(entry.path)):
            flaws.append(f"{where} has a name that is not in this system's encoding. Rename it")
        problems += flaws
        images.append(Image(entry, patient, None if flaws or entry.is_faulty else label))
    per = scope.per or per_as_found(found, images)
    listing = Listing(
        found.source,
        [],
        has_patients=ids is not None,
        has_splits=found.has_splits,
        multi_label=multi_label,
        columns=[name for name in meanings.findings_of(found.finding_columns, multi_label) if name],
        problems=sorted(problems, key=_line),
        unwanted=unwanted,
        left_out=found.left_out,
        series=Counter(header.series_words for entry in found.entries if (header := found.header.if_read(entry.path))),
        per=per.name,
        cautions=[*found.cautions, *unused_in_files(found, ids, reading)],
        ignored=ignored,
        notes=[*found.notes, *[f"Patients come from {origin}."] * bool(origin)],
        owners=[replace(owner, header=owner.header or found.header.if_read(owner.path)) for owner in owners],
    )
    listing = per.records(listing, images, found, reading)
    return replace(listing, problems=[*listing.problems, *patients.in_two_splits(listing.records).values()])


def label_file(data: Path) -> Path | None:
    if not data.is_dir():
        return data
    files = {path.name.lower(): path for path in sorted(data.iterdir(), reverse=True)}
    if LABEL_FILE in files:
        return files[LABEL_FILE]
    if len(found := [files[name] for name in _LABEL_FILES if name in files]) > 1:
        raise UserError(f"{data} has {' and '.join(path.name for path in found)}. Give the path of the one to use.")
    return found[0] if found else None


def _entries(data: Path, reading: Reading, meanings: Meanings, extra_column: str | None) -> Entries:
    if not data.exists():
        raise UserError(f"There is nothing at {data}. Give a folder of class folders, or one with a {LABEL_FILE}.")
    if (table := label_file(data)) and not is_archive(data):
        return table_entries(table, reading, meanings, extra_column)
    names = [reading.file_column, reading.label_column, reading.split_column, reading.patient_column, extra_column]
    names += [reading.exam_column, *reading.finding_columns, reading.sheet, *reading.columns.values()]
    if asked := [name for name in names if name and name != NONE]:
        raise UserError(f"{data} has no label file, and so no column or sheet {asked[0]!r}. Give that file's path.")
    return from_archive(data) if is_archive(data) else from_folders(data, reading)


def table_entries(table: Path, reading: Reading, meanings: Meanings, extra_column: str | None) -> Entries:
    found = from_table(table, reading, meanings, extra_column)
    across = list(patients.rows_across_patients(found, reading))
    return replace(found, problems=found.problems + across, tangles=[*found.tangles, *across])


def _line(problem: str) -> int:
    match = re.match("lines? ([0-9]+)", problem)
    return int(match[1]) if match else 0
