"""Reading a dataset: from a label file, its folders or a MedMNIST file to its rows, its examples and its problems.

`labels` finds the rows in whichever layout the data has. `list_examples` then settles what the study leaves open, gives
each row its patient and its label, and makes the examples. It collects every problem in the `Listing`, so that the
operator hears of them all at once. Examples without labels take the same path, as rows of the public split.

This code sees the whole dataset and may stop, so no approval and no release imports it.
"""

import functools
import logging
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from dopafed_common.data.channel_matching import case_of, match_exam, match_records, missing_counts
from dopafed_common.data.column_values import Flaws, ValueReader
from dopafed_common.data.decoding.pixels import CtWindow
from dopafed_common.data.example_types import ANY, EXAMPLE_TYPES, IMAGE, IMAGES, ExampleType, Scope
from dopafed_common.data.examples import LabelledRow, label_rows, labeller, place_in_words
from dopafed_common.data.files import TABLES, archive_images, is_archive
from dopafed_common.data.headers import Headers
from dopafed_common.data.identity import IdWarning
from dopafed_common.data.input_columns import Covariate
from dopafed_common.data.inspection import all_readable, inspect
from dopafed_common.data.labels import FoundRows, guesses
from dopafed_common.data.labels.cases import as_cases, cases_by_name
from dopafed_common.data.labels.exams import checked_examples, example_type_of
from dopafed_common.data.labels.folders import from_archive, from_folders, has_split_folders, without_labels
from dopafed_common.data.labels.layouts import declared_rows, scans_at
from dopafed_common.data.labels.patients import in_two_splits, rows_across_patients, why_no_id, with_patients
from dopafed_common.data.labels.unused import unused_files_and_splits, unused_ids
from dopafed_common.data.limits import ImageError
from dopafed_common.data.meanings import Meanings
from dopafed_common.data.read_options import AS_FOUND, NONE, ReadOptions
from dopafed_common.data.records import Exam, Layout, Record, Row, Source, files_of
from dopafed_common.display import harmless
from dopafed_common.errors import UserError, listed
from dopafed_common.privacy.assignment import draw

log = logging.getLogger(__name__)

LABEL_FILE = "labels.csv"
TEST_SHARE = 0.2
_LABEL_FILES = ("labels.tsv", "labels.xlsx", "labels.xls", "labels.ods")
# Python gives the bytes of a name in another encoding as surrogates, which JSON and CSV cannot hold.
_SURROGATE = re.compile("[\ud800-\udfff]")
_EACH_BY_ITSELF = AS_FOUND.without_patients().model_copy(update={"exam_column": NONE})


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
    is_laid_out_for_masks: bool = False
    """Whether the folder describes itself, as with a dataset.json, and has masks."""
    series: Mapping[str, int] = field(default_factory=dict)
    """By modality, body part and description, how many of the DICOM files that have been looked at are of each."""
    per: str = "image"
    """The name of the type of its examples."""
    cautions: Sequence[str] = ()
    """What may have been misread, with the option that settles it. Only the data's owner can tell."""
    ambiguities: Sequence[str] = ()
    """Choices about the whole dataset that a few records tip. A node does not take such data."""
    unused_ids: Sequence[IdWarning] = ()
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
        """Return the files of all the records."""
        return [path for record in self.records for path in files_of(record.path)]

    @property
    def every_file(self) -> list[Path]:
        """Return every image file, whatever its label and its series."""
        return [*self.files, *self.faulty, *self.ignored, *self.unwanted]

    def split(self, name: str) -> list[Record]:
        """Return the records of one split, or all of them if the data has no splits."""
        return [record for record in self.records if record.split in (name, None)]

    def with_own_splits(self, records: list[Record]) -> "Listing":
        """Return this listing with records that the caller has given their splits."""
        return replace(self, records=records, layout=self.layout.model_copy(update={"has_splits": True}))

    def with_channels(self, channels: Sequence[str], aliases: Mapping[str, str]) -> "Listing":
        """Return this listing with its examples' files matched to a study's channels, if it has any."""
        if not channels:
            return self
        matched = match_records(self.records, self.rows, self.header, channels, aliases)
        return replace(
            self,
            records=matched.records,
            problems=[*self.problems, *matched.problems],
            faulty=[*self.faulty, *matched.faulty],
            unwanted=[*self.unwanted, *matched.unused],
            cautions=[*self.cautions, *missing_counts([record.path for record in matched.records])],
        )

    def with_values(self, covariates: Sequence[Covariate], options: ReadOptions) -> "Listing":
        """Return this listing with its examples' values in a model's input columns, if it has any."""
        if not covariates:
            return self
        reader = ValueReader(covariates, options)
        records = [replace(record, path=reader.with_values(record.path, record.details)) for record in self.records]
        flaws = Flaws()
        for record in records:
            if record.split != "public":
                flaws.add(record.path)
        problems = flaws.in_words()
        for covariate in covariates:
            header = options.columns.get(covariate.name, covariate.name)
            if repr(header).casefold() in self.layout.origins.get("labels", "").casefold():
                problems.append(f"The column {header!r} is in the label, so it cannot be an input too")
        return replace(self, records=records, problems=[*self.problems, *problems])

    def require_training_images(self) -> None:
        """Raise a UserError if no record can be trained on."""
        if not self.split("train"):
            origin = self.layout.origins.get("splits")
            hint = f" Its splits come from {origin}. If those are none, give --split-column none." if origin else ""
            raise UserError(f"{self.source} has no images to train on.{hint}")


def read_listing(data: Path, options: ReadOptions = AS_FOUND, **settings: Any) -> Listing:
    """List the examples at `data` as `list_examples` does with these settings, or name every problem with them."""
    return require_no_problems(list_examples(data, options, **settings))


def require_no_problems(listing: Listing) -> Listing:
    """Return the listing, or raise a UserError that names its problems."""
    if listing.problems:
        raise listed(f"{listing.source} has problems. `dopafed data check --json` lists them all:", listing.problems)
    return listing


def warn_of_guesses(listing: Listing) -> None:
    """Log what may have been misread, for a command that does not show all that `data check` does."""
    unused = [warning.words for warning in listing.unused_ids]
    for words in (*listing.ambiguities, *unused, *listing.cautions, *left_out_words(listing)):
        log.warning("%s", harmless(words))


def left_out_words(listing: Listing) -> list[str]:
    """Return a sentence for each kind of file that was left out."""
    kinds = {**listing.left_out, "files of other series than the study's": listing.unwanted}
    return [f"Left out: {len(paths):,} {kind}, such as {paths[0]}." for kind, paths in kinds.items() if paths]


def list_examples(
    data: Path,
    options: ReadOptions = AS_FOUND,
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
        multi_label = options.multi_label
    data, options = Path(os.path.abspath(data)), scope.reading(options)
    meanings = meanings or Meanings(options.aliases, classes, multi_label)
    found = _found_rows(data, options, meanings, extra_column, headers or Headers())
    if found.layout.finding_columns and not (classes or options.finding_columns or is_archive(data)):
        guesses.check_guessed_columns(found, with_patients(found, options).rows)
    if multi_label is None:
        multi_label = guesses.guess_multi_label(found, meanings)
    if meanings.are_names and not classes:  # A study's classes leave no room for a further one.
        guesses.check_joined_labels(found, meanings, multi_label)
    return listing_of(found, options, scope, meanings, multi_label)


def listing_of(
    found: FoundRows, options: ReadOptions, scope: Scope, meanings: Meanings, multi_label: bool = False
) -> Listing:
    """Give the rows their patients and labels, and make the examples that `scope` asks for."""
    found = with_patients(found, options)
    layout, columns = found.layout, found.layout.finding_columns
    label_of = functools.cache(labeller(columns, meanings, multi_label, guesses.writes_out_absence(found)))
    labelled = label_rows(found.rows, label_of, scope.series, options.series_aliases, found.header)
    problems = [*found.problems, *rows_across_patients(found), *labelled.problems]
    if multi_label:
        problems += guesses.unrecorded(found, meanings)
    rows = []
    for row, label in labelled.rows:
        flaw = _flaw(row, found)
        if flaw:
            problems.append(f"{place_in_words(row)} {flaw}")
        rows.append(LabelledRow(row, None if flaw else label))

    per = scope.per or example_type_of(found, rows)
    if per.has_images and not layout.has_images:
        raise UserError(
            f"No row of {found.source} names a file, a folder or a DICOM exam that is there, and images are needed. "
            "Name their column with --file-column."
        )
    checked = checked_examples(found, rows, per, options)
    examples = checked.examples
    problems = sorted([*problems, *checked.problems], key=_line)
    problems += [*examples.problems, *in_two_splits(examples.records)]
    if found.patient_origin:
        found.notes.append(f"Patients come from {found.patient_origin}.")
    headers = (found.header.if_read(row.path) for row in found.rows)
    listing = Listing(
        found.source,
        examples.records,
        layout,
        rows=[row for row, label in checked.rows if label is not None],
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
        cautions=[*found.cautions, *unused_files_and_splits(found, options), *checked.cautions],
        ambiguities=found.ambiguities,
        unused_ids=list(unused_ids(found, options)),
        notes=[*found.notes, *checked.notes],
        header=found.header,
    )
    return listing.with_channels(per.cut.channels, options.channel_aliases).with_values(per.cut.covariates, options)


def _flaw(row: Row, found: FoundRows) -> str | None:
    if _SURROGATE.search(str(row.path)):
        return "has a name that is not in this system's encoding. Rename it"
    if found.patient_origin and not row.patient and row.split != "public":
        return why_no_id(row, found)
    return None


def label_file(data: Path) -> Path | None:
    """Return the label file that `data` is or holds, or None for a folder without one."""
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
    data: Path, options: ReadOptions, meanings: Meanings, extra_column: str | None, headers: Headers
) -> FoundRows:
    if not data.exists():
        raise UserError(f"There is nothing at {data}. Give a folder of class folders, or one with a {LABEL_FILE}.")
    found = (
        None if is_archive(data) else declared_rows(data, label_file(data), options, meanings, extra_column, headers)
    )
    if found and not found.layout.table_format:
        raise UserError(
            f"{data} has no labels for its cases. Add a {LABEL_FILE} with the columns 'file' and 'label', in which a "
            "case's or a subject's name can stand for its files."
        )
    if found:
        return found
    names = [options.file_column, options.label_column, options.split_column, options.patient_column, extra_column]
    names += [options.exam_column, *options.finding_columns, options.sheet, *options.columns.values()]
    asked = [name for name in names if name and name != NONE]
    if options.file_column == NONE and not asked:
        raise UserError(f"{data} has no label file, and so no rows. Give a table.")
    if asked:
        raise UserError(f"{data} has no label file, and so no column or sheet {asked[0]!r}. Give that file's path.")
    return from_archive(data, headers) if is_archive(data) else from_folders(data, options, headers)


def _line(problem: str) -> int:
    match = re.match("lines? ([0-9]+)", problem)
    return int(match[1]) if match else 0


def read_pool(data: Path, scope: Scope = IMAGES) -> list[Source]:
    """Return a server's public examples: the public split of a labelled dataset, or everything in a folder.

    Labels are never returned. Each image in the folder itself is an exam, and so is each folder in it.
    """
    if scope.per:  # Public images need no columns.
        scope = replace(scope, per=scope.per.with_cut(replace(scope.per.cut, covariates=())))
    if data.is_dir() and not label_file(data) and not has_split_folders(data):
        found = _without_labels([data], scope, {})
        rows = [replace(row, folder=None) if row.folder == str(data) else row for row in found.rows]
        listing = _public_listing(replace(found, rows=rows), _EACH_BY_ITSELF, scope)
    else:
        listing = read_listing(data, (scope.per or IMAGE).for_scoring(AS_FOUND), scope=scope)
    records = listing.split("public")
    if not records:
        raise UserError(f"{data} has no public images. Where there are splits, only the split 'public' counts.")
    return [record.path for record in records]


def unlabelled(paths: Sequence[Path], options: ReadOptions, scope: Scope) -> list[Listing]:
    """List the examples in files, folders, archives and label files, and read no label. A folder stays together."""
    listings, plain, options = [], [], scope.reading(options)
    for path in (Path(os.path.abspath(path)) for path in paths):
        table = label_file(path)
        if is_archive(path):
            plain += [image for images in archive_images(path).values() for image in images]
        elif table and table.suffix.lower() in TABLES:
            found = declared_rows(path, table, options, None)
            assert found
            listings.append(_public_listing(found, options, scope))
        else:
            plain.append(path)
    if plain and scope.covariates:
        names = ", ".join(one.name for one in scope.covariates)
        raise UserError(
            f"{plain[0]} is no table, and the model takes the columns {names:.300}. Give a table with them."
        )
    if plain:
        by_folder = _EACH_BY_ITSELF.with_aliases({}, options.series_aliases, options.channel_aliases)
        listings.append(_public_listing(_without_labels(plain, scope, options.channel_aliases), by_folder, scope))
    return listings


def _without_labels(paths: Sequence[Path], scope: Scope, aliases: Mapping[str, str]) -> FoundRows:
    """Return the images at some paths. A case's volumes are one exam for a model of channels, and else each is one."""
    found, others = scans_at(paths)
    plain = without_labels(others) if others else FoundRows(paths[0], [], Layout(), [])
    cases = cases_by_name(plain.rows, plain.root, with_numbers=True)
    channels = scope.per.cut.channels if scope.per else ()
    rows = {}
    for row in (*found.rows, *as_cases(plain.rows, cases)):
        rows[row.path] = row
        if row.channels and not channels:
            rows[row.path] = replace(row, folder=None)
        elif channels and not row.folder:  # The study or an alias may know a word that marks a channel here.
            case = cases[row.path].case if row.path in cases else case_of(row.path, channels, aliases)
            rows[row.path] = replace(row, folder=case)
    kinds = {**found.left_out, **plain.left_out}
    left_out = {kind: [*found.left_out.get(kind, ()), *plain.left_out.get(kind, ())] for kind in kinds}
    return replace(plain, rows=list(rows.values()), problems=found.problems, left_out=left_out)


def one_exam(paths: Sequence[Path], scope: Scope) -> Exam:
    """Return all that a study would use of some files and folders, as one exam."""
    per, listing = scope.per or IMAGE, None
    if paths:
        whole = [Path(os.path.abspath(path)) for path in paths]
        found = _without_labels(whole, IMAGES, {}) if per.cut.channels else without_labels(whole)
        listing = _public_listing(found, _EACH_BY_ITSELF, replace(scope, per=IMAGE))
    if not listing or not listing.files:
        raise ImageError(f"There are no images for this model in {', '.join(map(str, paths)) or 'an empty list'}.")
    exam = Exam(str(paths[0]), tuple(sorted(listing.files)))
    if not per.cut.channels:
        return exam
    names = {row.path: row.channels for row in listing.rows}
    named = replace(exam, channels=tuple(names[path] for path in exam.files))
    return match_exam(named, listing.header, per.cut.channels, {})


def _public_listing(found: FoundRows, options: ReadOptions, scope: Scope) -> Listing:
    found.rows = [replace(row, split="public") for row in found.rows]
    found.layout = found.layout.model_copy(update={"has_splits": True})
    return listing_of(found, options, scope, Meanings({}))


def seeded_draw(seed: int, purpose: str, identity: str) -> float:
    """Return a number in [0, 1) that is fixed for one patient, seed and purpose."""
    return draw(f"{seed} {purpose}".encode(), identity)


def with_splits(
    listing: Listing, seed: int, ct_window: CtWindow | None = None, per: ExampleType | None = None
) -> Listing:
    """Return the listing with its own splits, or else with a fifth of the patients held out.

    A patient's split depends only on their own records and the seed. Without ids, equal images stay together.
    """
    if listing.has_splits:
        return listing
    identities = [str(record.patient) for record in listing.records]
    if not listing.has_patients:
        sources = [record.path for record in listing.records]
        inspected = inspect(sources, ct_window, per=per or EXAMPLE_TYPES[listing.per])
        identities = [one.pixels for one in all_readable(inspected)]
    records = [
        replace(record, split="test" if seeded_draw(seed, "split", identity) < TEST_SHARE else "train")
        for record, identity in zip(listing.records, identities, strict=True)
    ]
    return listing.with_own_splits(records)
