"""Reading a dataset: from a label file, class folders or a MedMNIST file to its rows, its examples and its problems."""

import functools
import logging
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from dopafed_common.data.archive import is_archive
from dopafed_common.data.cells.meanings import Meanings
from dopafed_common.data.examples import LabelledRow, label_rows, labeller, place_in_words
from dopafed_common.data.headers import Headers
from dopafed_common.data.identity import Doubt
from dopafed_common.data.labels import exams, guesses, patients
from dopafed_common.data.labels.dataset import FoundRows
from dopafed_common.data.labels.folders import from_folders
from dopafed_common.data.labels.joined import without_joined_labels
from dopafed_common.data.labels.medmnist import from_archive
from dopafed_common.data.labels.table import from_table
from dopafed_common.data.labels.unused import unused_files_and_splits, unused_ids
from dopafed_common.data.per import ANY, Scope
from dopafed_common.data.reading import AS_FOUND, NONE, Reading
from dopafed_common.data.records import Record
from dopafed_common.data.rows import Layout, Row
from dopafed_common.data.sources import files_of
from dopafed_common.errors import UserError, grouped, listed
from dopafed_common.terminal import harmless

log = logging.getLogger(__name__)

LABEL_FILE = "labels.csv"
_LABEL_FILES = ("labels.tsv", "labels.xlsx", "labels.xls", "labels.ods")
# Python gives the bytes of a name in another encoding as surrogates, which JSON and CSV cannot hold.
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Listing:
    """All that reading a dataset has found."""

    source: Path
    records: list[Record]
    layout: Layout
    rows: Sequence[Row] = ()
    """The rows that have a sound label and id, which are what a node keeps."""
    identified: Sequence[Row] = ()
    """Every row that has an id and is not public, whatever its label and its series."""
    multi_label: bool = False
    columns: Sequence[str] = ()
    """The findings that have a column."""
    problems: Sequence[str] = ()
    faulty: Sequence[Path] = ()
    """Files that a problem keeps out of `records`."""
    unwanted: Sequence[Path] = ()
    """Files of other series than the study's."""
    ignored: Sequence[Path] = ()
    """Files that an alias keeps out."""
    left_out: Mapping[str, Sequence[Path]] = field(default_factory=dict)
    """By what they are called, the files that are no examples for any study, such as masks and localizers."""
    masks: Sequence[Path] = ()
    series: Mapping[str, int] = field(default_factory=dict)
    """By modality, body part and description, how many of the DICOM files that have been looked at are of each."""
    per: str = "image"
    """What each record is."""
    cautions: Sequence[str] = ()
    """What may have been misread, with the option that settles it. Only the data's owner can tell."""
    ambiguities: Sequence[str] = ()
    """Choices about the whole dataset that a few records tip. A node does not take such data."""
    unused_ids: Sequence[Doubt] = ()
    """What looks like a patient id and is not used. Neither a node nor a simulation takes such data unasked."""
    notes: Sequence[str] = ()
    """Where the labels and the patients were taken from."""
    header: Headers = field(default_factory=Headers)

    @property
    def has_patients(self) -> bool:
        return self.layout.has_patients

    @property
    def has_splits(self) -> bool:
        return self.layout.has_splits

    @property
    def files(self) -> list[Path]:
        return [path for record in self.records for path in files_of(record.path)]

    @property
    def every_file(self) -> list[Path]:
        """Whatever its label and its series."""
        return [*self.files, *self.faulty, *self.ignored, *self.unwanted]

    def split(self, name: str) -> list[Record]:
        """Return the records of one split, or all of them if the data has no splits."""
        return [record for record in self.records if record.split in (name, None)]

    def with_own_splits(self, records: list[Record]) -> "Listing":
        """Return this listing with records that the caller has given their splits."""
        return replace(self, records=records, layout=self.layout.model_copy(update={"has_splits": True}))

    def require_training_images(self) -> None:
        if not self.split("train"):
            origin = self.layout.origins.get("splits")
            hint = f" Its splits come from {origin}. If those are none, give --split-column none." if origin else ""
            raise UserError(f"{self.source} has no images to train on.{hint}")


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
        raise listed(f"{listing.source} has problems. `dopafed data check --json` lists them all:", listing.problems)
    return listing


def warn_of_guesses(listing: Listing) -> None:
    """For the commands that use a dataset without showing all that `data check` does."""
    unused = [doubt.words for doubt in listing.unused_ids]
    for words in (*listing.ambiguities, *unused, *listing.cautions, *left_out_words(listing)):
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
    headers: Headers | None = None,
) -> Listing:
    """Return the sound records and the problems. The data decides what the study's settings leave open.

    `meanings` is for labels that are not classes, and `headers` for a caller that knows some of them already.
    """
    if multi_label is None:
        multi_label = reading.multi_label
    data, meanings = Path(os.path.abspath(data)), meanings or Meanings(reading.aliases, classes, multi_label)
    found = _found_rows(data, reading, meanings, extra_column, headers or Headers())
    if found.doubt:
        raise UserError(found.doubt)
    cautions, ambiguities = list(found.cautions), list(found.ambiguities)
    if found.layout.finding_columns and not (classes or reading.finding_columns or is_archive(data)):
        cautions += guesses.cautions_on_columns(found)
        ambiguities += guesses.columns_tipped_by_one_patient(patients.with_patients(found, reading))
    if multi_label is None:
        deciding = guesses.multi_label_rows(found, meanings)
        multi_label = bool(deciding)
        ambiguities += guesses.task_tipped_by_few_rows(found, deciding)
        ambiguities += guesses.repeats_of_unknown_patients(found) if multi_label else ()
    found = replace(found, cautions=cautions, ambiguities=ambiguities)
    if meanings.are_names and not classes:  # A study's classes leave no room for a further one.
        found = without_joined_labels(found, meanings, multi_label)
    return listing_of(found, reading, scope, meanings, multi_label)


def listing_of(
    found: FoundRows, reading: Reading, scope: Scope, meanings: Meanings, multi_label: bool = False
) -> Listing:
    """Give the rows their patients and labels, and make the examples that `scope` asks for."""
    found = patients.with_patients(found, reading)
    layout, columns = found.layout, found.layout.finding_columns
    label_of = functools.cache(labeller(columns, meanings, multi_label, guesses.writes_out_absence(found)))
    labelled = label_rows(found.rows, label_of, scope.series, reading.series_aliases, found.header)
    problems = [*found.problems, *patients.rows_across_patients(found), *labelled.problems]
    if multi_label:
        problems += guesses.unrecorded(found, meanings)
    rows = []
    for row, label in labelled.rows:
        flaw = _flaw(row, found)
        if flaw:
            problems.append(f"{place_in_words(row)} {flaw}")
        rows.append(LabelledRow(row, None if flaw else label))

    per = scope.per or exams.per_as_found(found, rows)
    rows, mangled_exams = exams.without_mangled_exams(found, rows, per)
    if per.has_several_views:
        problems += mangled_exams
        rows = exams.without_incomplete_exams(found, rows, layout.has_patients)
        problems += exams.problems_of_exams(found, rows, reading)
    examples = per.examples(rows, layout, found.header)
    problems = [*sorted(problems, key=_line), *examples.problems, *patients.in_two_splits(examples.records)]
    notes, cautions = list(found.notes), [*found.cautions, *unused_files_and_splits(found, reading)]
    if found.patient_origin:
        notes.append(f"Patients come from {found.patient_origin}.")
    if per.has_several_views:
        cautions += exams.cautions_on_exams(found, examples.records)
    else:
        notes += exams.notes_on_single_images(found, rows)
        cautions += [f"A study by exam could not use this id: {words}." for words in grouped(mangled_exams, limit=3)]
    headers = (found.header.if_read(row.path) for row in found.rows)
    return Listing(
        found.source,
        examples.records,
        layout,
        rows=[row for row, label in rows if label is not None],
        identified=[row for row in found.rows if row.patient and row.split != "public"],
        multi_label=multi_label,
        columns=[name for name in meanings.findings_of(columns, multi_label) if name],
        problems=problems,
        faulty=examples.faulty,
        unwanted=labelled.unwanted,
        ignored=labelled.ignored,
        left_out=found.left_out,
        series=Counter(header.series_words for header in headers if header),
        per=per.name,
        cautions=cautions,
        ambiguities=found.ambiguities,
        unused_ids=list(unused_ids(found, reading)),
        notes=notes,
        header=found.header,
    )


def _flaw(row: Row, found: FoundRows) -> str | None:
    if _SURROGATE.search(str(row.path)):
        return "has a name that is not in this system's encoding. Rename it"
    if found.patient_origin and not row.patient and row.split != "public":
        return patients.why_no_id(row, found)
    return None


def label_file(data: Path) -> Path | None:
    if not data.is_dir():
        return data
    names = {name.lower(): name for name in sorted(os.listdir(data), reverse=True)}
    if LABEL_FILE in names:
        return data / names[LABEL_FILE]
    found = [names[name] for name in _LABEL_FILES if name in names]
    if len(found) > 1:
        raise UserError(f"{data} has {' and '.join(found)}. Give the path of the one to use.")
    return data / found[0] if found else None


def _found_rows(
    data: Path, reading: Reading, meanings: Meanings, extra_column: str | None, headers: Headers
) -> FoundRows:
    if not data.exists():
        raise UserError(f"There is nothing at {data}. Give a folder of class folders, or one with a {LABEL_FILE}.")
    table = label_file(data)
    if table and not is_archive(data):
        return from_table(table, reading, meanings, extra_column, headers)
    names = [reading.file_column, reading.label_column, reading.split_column, reading.patient_column, extra_column]
    names += [reading.exam_column, *reading.finding_columns, reading.sheet, *reading.columns.values()]
    asked = [name for name in names if name and name != NONE]
    if asked:
        raise UserError(f"{data} has no label file, and so no column or sheet {asked[0]!r}. Give that file's path.")
    return from_archive(data, headers) if is_archive(data) else from_folders(data, reading, headers)


def _line(problem: str) -> int:
    match = re.match("lines? ([0-9]+)", problem)
    return int(match[1]) if match else 0
