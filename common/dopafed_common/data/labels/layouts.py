"""The table of folder layouts that describe themselves, and how a label file adds to one.

A layout says which files are scans, and gives each its case, its channels, its masks and perhaps its patient and split.
A label file in the same folder chooses among those scans, by their paths or by the names of their cases, and whatever
it says itself counts first. BIDS has a label file of its own, participants.tsv.
"""

import itertools
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from dopafed_common.data.files import is_volume_file
from dopafed_common.data.headers import Headers
from dopafed_common.data.labels import FoundRows, Scans, bids, nnunet
from dopafed_common.data.labels.cases import by_sequence, joined, named
from dopafed_common.data.labels.columns import bare
from dopafed_common.data.labels.guesses import are_few
from dopafed_common.data.labels.sheets import read_rows
from dopafed_common.data.labels.table import from_table
from dopafed_common.data.meanings import Meanings
from dopafed_common.data.read_options import NONE, ReadOptions
from dopafed_common.data.records import Layout, Row

LAYOUTS = (nnunet.scans_in, bids.scans_in)
"""Each returns the scans in a folder, or None if the folder has another layout."""
_DEPTH = 4
"""A scan lies at most so many folders below its dataset's."""


def scans_in(folder: Path) -> Scans | None:
    """Return the scans in a folder by the first layout that fits, or None if none does."""
    return next(filter(None, (layout(folder) for layout in LAYOUTS)), None) if os.path.isdir(folder) else None


def declared_rows(
    data: Path,
    table: Path | None,
    options: ReadOptions,
    meanings: Meanings | None,
    extra_column: str | None = None,
    headers: Headers | None = None,
) -> FoundRows | None:
    """Return the rows that a label file or a layout gives, or None if the data has neither."""
    headers = headers or Headers()
    scans = scans_in(table.parent if table else data)
    if scans is None:
        found = from_table(table, options, meanings, extra_column, headers) if table else None
        return found and _with_named_channels(found)
    if scans.participants and table in (None, scans.participants) and _has_columns(scans.participants):
        own = {"file_column": options.file_column or "participant_id", "exam_column": options.exam_column or NONE}
        own["patient_column"] = options.patient_column or NONE
        # The table often lists more people than have such scans.
        found = from_table(
            scans.participants,
            options.model_copy(update=own),
            meanings,
            extra_column,
            headers,
            lambda name: scans.cases.get(name, []),
        )
        found = _within(found, scans)
        found.source = data
    elif table:
        found = _within(from_table(table, options, meanings, extra_column, headers, scans.cases.get), scans)
    else:
        found = FoundRows(data, list(scans.rows), Layout(), [], header=headers)
    return _completed(found, scans, options)


def _has_columns(table: Path) -> bool:
    """Return whether a table says more than who takes part."""
    header = next(read_rows(table, lambda names: sum(bool(bare(name)) for name in names), None), (0, []))[1]
    return not set(map(bare, header)) <= {"", "participantid"}


def _with_named_channels(found: FoundRows) -> FoundRows:
    """Name the channels that the label file does not. Without exams, one patient's different channels are an exam."""
    patients = {
        row.path: row.patient for row in found.rows if row.patient and row.channels and is_volume_file(row.path)
    }
    volumes = [row.path for row in found.rows if row.exam and is_volume_file(row.path)]
    found.rows = named(joined(found.rows, patients), by_sequence(volumes, found.root))
    return found


def _within(found: FoundRows, scans: Scans) -> FoundRows:
    """Give a label file's rows the channels and the cases that the layout has for them."""
    known = {row.path: row for row in (*scans.rows, *scans.unlabelled)}
    rows = [replace(row, channels=row.channels or known.get(row.path, row).channels) for row in found.rows]
    found.rows = joined(rows, {path: str(row.folder) for path, row in known.items()})
    listed = {row.path for row in found.rows}
    unlisted = [row.path for row in scans.rows if row.path not in listed]
    found.left_out = {**found.left_out, f"scans that {found.source.name} does not list": unlisted}
    return found


def _completed(found: FoundRows, scans: Scans, options: ReadOptions) -> FoundRows:
    """Take the patients and the splits from the layout, unless the label file or an option gives others."""
    known = {row.path: row for row in scans.rows}
    are_all_known = all(row.path in known for row in found.rows)
    has_other_ids = found.patient_origin or options.patient_column or options.patient_field or options.patient_pattern
    has_splits = are_all_known and any(row.split for row in scans.rows) and options.split_column != NONE
    if not found.layout.has_splits and options.split_column != NONE:
        found.ambiguities = [*found.ambiguities, *_tipped_splits(found.rows, known)]
    if not found.layout.has_splits:
        found.rows = [replace(row, split=known[row.path].split if has_splits else None) for row in found.rows]
        if has_splits:
            origins = found.layout.origins | {"splits": "the folders' names"}
            found.layout = found.layout.model_copy(update={"has_splits": True, "origins": origins})
    if not found.patient_origin:
        has_ids = scans.patient_origin and not has_other_ids
        found.patient_origin = scans.patient_origin if has_ids else None
        found.rows = [replace(row, patient=_subject_of(row, known) if has_ids else None) for row in found.rows]
    listed = {row.path for row in found.rows}
    own = {kind: [path for path in paths if path not in listed] for kind, paths in scans.left_out.items()}
    found.left_out = {**found.left_out, **own}
    found.problems += scans.problems
    if scans.origin:
        found.layout = found.layout.model_copy(update={"origins": found.layout.origins | {"files": scans.origin}})
    found.notes.insert(0, scans.words)
    found.scans = scans
    return found


def _tipped_splits(rows: Sequence[Row], known: dict[Path, Row]) -> Iterator[str]:
    """Say if a few cases decide whether the folders are the splits, and so who is held out of all the others."""
    splits = {row.folder or row.path: row.split for row in known.values()}
    tested = sum(split == "test" for split in splits.values())
    advice = "Give --split-column none, or give every case its split in a label file."
    unknown = next((row.path for row in rows if row.path not in known), None)
    if tested and unknown:
        yield f"The folders give the splits, but {unknown} lies in none of them. {advice}"
    elif are_few(tested, len(splits)):
        yield f"The folders would give the splits only because of {tested:,} of {len(splits):,} cases. {advice}"


def _subject_of(row: Row, known: dict[Path, Row]) -> str | None:
    """Return a row's subject. A label file may also name a file that the layout leaves out, such as one in dwi."""
    if row.path in known:
        return known[row.path].patient
    return next((name for name in reversed(row.path.parent.parts) if name.startswith("sub-")), None)


def scans_at(paths: Sequence[Path]) -> tuple[FoundRows, list[Path]]:
    """Return the scans, labelled or not, at the paths that are in a dataset with a layout, and the other paths."""
    scans_of = cache(scans_in)
    by_dataset: dict[Path, set[Path]] = defaultdict(set)
    for path in paths:
        for dataset in itertools.islice(filter(scans_of, [path, *path.parents[:_DEPTH]]), 1):
            by_dataset[dataset].add(path)
    rows, problems, covered = [], [], set()
    left_out: dict[str, list[Path]] = defaultdict(list)
    for dataset, wanted in by_dataset.items():
        scans = scans_of(dataset)
        assert scans
        for row in (*scans.rows, *scans.unlabelled):
            # A pipeline's scans may lie outside its folder.
            holders = wanted.intersection([dataset, row.path, *row.path.parents])
            rows += [replace(row, patient=None)] if holders else []
            covered |= holders
        used = {row.path for row in rows}
        for kind, own in scans.left_out.items():
            left_out[kind] += [path for path in own if path not in used and not covered.isdisjoint(path.parents)]
        problems += scans.problems if dataset in wanted else []
    others = [path for path in paths if path not in covered]
    return FoundRows(paths[0], rows, Layout(), problems, left_out=left_out), others
