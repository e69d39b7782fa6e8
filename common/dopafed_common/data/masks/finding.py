"""Listing a dataset whose labels are masks.

The rows come from a label file, the folder's layout or all its images, and `pairing` finds each one's masks. The
sequences of a case are one exam, and each carries its masks. An image without a mask is a problem, unless the operator
says that such images are healthy or are to be left out.
"""

import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from dopafed_common.data.example_types import EXAM, Scope
from dopafed_common.data.files import is_volume_file
from dopafed_common.data.headers import Headers
from dopafed_common.data.labels import FoundRows
from dopafed_common.data.labels.cases import Channel, named
from dopafed_common.data.labels.columns import bare, required
from dopafed_common.data.labels.folders import without_labels
from dopafed_common.data.labels.layouts import declared_rows
from dopafed_common.data.labels.nnunet import FLAT_CHANNELS, UNLABELLED
from dopafed_common.data.labels.patients import with_patients
from dopafed_common.data.labels.references import is_mask
from dopafed_common.data.listing import Listing, label_file, listing_of
from dopafed_common.data.masks.pairing import SEGS, MaskFinder, all_cells, mask_cells
from dopafed_common.data.masks.unknown import split_cells
from dopafed_common.data.meanings import Meanings
from dopafed_common.data.read_options import IGNORE, NONE, ReadOptions
from dopafed_common.data.records import SPLITS, Layout, Row
from dopafed_common.data.text import class_key
from dopafed_common.errors import UserError

_OTHER_SEQUENCES = "unmarked sequences of scans that have a mask"
_SPLIT_FOLDER = re.compile(rf"(.*[_ -])?({'|'.join(SPLITS)})([_ -].*)?")
_ABOUT_MASKS = re.compile("^(has|is|n|num)[_ -]|(count|area|size|volume)$")


class _MaskColumns(Meanings):
    def __init__(self, options: ReadOptions) -> None:
        super().__init__({})
        self._asked = list(options.finding_columns)
        if not self._asked and options.label_column and options.label_column != NONE:
            self._asked = [options.label_column]

    def own_columns(self, header: Sequence[str], path: Path) -> list[int]:
        if self._asked:
            return [required(header, name, path) for name in self._asked]
        return [place for place, name in enumerate(header) if _is_of_masks(name)]


def _is_of_masks(column: str) -> bool:
    return (bare(column).startswith("mask") or is_mask(column, "")) and not _ABOUT_MASKS.search(column.casefold())


def list_with_masks(
    data: Path, options: ReadOptions, scope: Scope, extra_column: str | None = None, headers: Headers | None = None
) -> Listing:
    """List a dataset whose labels are masks."""
    found = _found_rows(Path(os.path.abspath(data)), options, extra_column, headers or Headers())
    found = _with_masks(found, options, scope)
    listing = listing_of(found, options, scope, Meanings({}))
    if listing.per == EXAM.name:
        raise UserError(f"{data} has exams of several images, and a mask fits one. Use --per image or --per volume.")
    used = {Path(mask.path) for row in found.rows for mask in row.masks}
    left_out = {kind: [path for path in paths if path not in used] for kind, paths in listing.left_out.items()}
    problems = list(listing.problems)
    marked = {found.header(row.path).study for row in found.rows if row.masks}
    lost = [*left_out.get("masks", ()), *(p for p in left_out.get(SEGS, ()) if found.header(p).study not in marked)]
    if found.scans:  # A label file may leave out some of a layout's cases.
        known = {mask.path for masks in found.scans.masks.values() for mask in masks}
        lost = [path for path in lost if str(path) not in known]
    if lost and class_key(options.aliases.get("", "")) == NONE:
        problem = f"{lost[0]} is no image's mask, so its image may pass for healthy; name it in a column 'mask'"
        problems = [problem, *problems]
    is_laid_out = bool(found.scans and (found.scans.left_out.get("masks") or found.scans.unfit_masks or used))
    return replace(listing, problems=problems, left_out=left_out, masks=sorted(used), is_laid_out_for_masks=is_laid_out)


def has_masks(data: Path, options: ReadOptions, scope: Scope) -> bool:
    """Return whether any image of a dataset has a mask."""
    try:
        return bool(list_with_masks(data, options, scope).masks)
    except UserError:
        return False


def _found_rows(data: Path, options: ReadOptions, extra_column: str | None, headers: Headers) -> FoundRows:
    if not data.exists():
        raise UserError(f"There is nothing at {data}. Give a folder of images and masks, or one with a labels.csv.")
    found = declared_rows(data, label_file(data), options, _MaskColumns(options), extra_column, headers)
    asked = extra_column or next(iter(options.columns.values()), None)
    if asked and not (found and found.layout.table_format):
        raise UserError(f"{data} has no label file, and so no column {asked!r}.")
    if found:
        return found
    found = without_labels([data], headers)
    splits = [None if options.split_column == NONE else _split(row.path, data) for row in found.rows]
    # Any folder that is named like a split is one. If that took a folder 'train', one file could move all the others.
    has_splits = any(splits)
    rows = [
        replace(row, split=split, is_faulty=has_splits and not split, folder=None)
        for row, split in zip(found.rows, splits, strict=True)
    ]
    problems = [
        f"{row.path} is in no split's folder; move it into one, or if the folders are none, give --split-column none"
        for row in rows
        if row.is_faulty
    ]
    layout = Layout(has_splits=has_splits, origins={"splits": "the folders' names"} if has_splits else {})
    return replace(found, rows=rows, layout=layout, problems=problems)


def _split(path: Path, root: Path) -> str | None:
    folders = list(path.parent.relative_to(root).parts)
    if folders and re.search("[0-9]{3}$", folders[-1]) and path.name.startswith(folders[-1]):
        folders.pop()  # It is a case, such as BraTS20_Training_001.
    matches = (_SPLIT_FOLDER.fullmatch(part.casefold()) for part in folders)
    return next((SPLITS[match[2]] for match in matches if match), None)


def _with_masks(found: FoundRows, options: ReadOptions, scope: Scope) -> FoundRows:
    """Give each row its masks. One without any is a further channel of a case, a healthy case, or a problem.

    Sequences that have different masks stay apart, unless the study has channels.
    """
    finder, problems = MaskFinder(found), found.problems
    left_out = defaultdict(list, {kind: [*paths] for kind, paths in found.left_out.items()})
    meaning_of_none = class_key(options.aliases.get("", ""))
    listed = []
    for row in found.rows:
        try:
            listed.append(replace(row, masks=finder.masks_of(row)))
        except UserError as error:
            if meaning_of_none != IGNORE or mask_cells(row):
                problems.append(f"{_where(row)} {error}")
            listed.append(replace(row, is_faulty=True))
    are_masks_found = any(row.masks for row in listed)
    is_healthy = meaning_of_none == NONE and bool(are_masks_found or found.layout.finding_columns)
    has_channels = bool(scope.per and scope.per.cut.channels)
    takes_unmarked = meaning_of_none != IGNORE or has_channels
    patients = {row.path: row.patient for row in with_patients(found, options).rows}
    rows = []
    for case in _cases(listed, finder.channels, found.header):
        marked = next((row.path for row in case if row.masks), None)
        marked_series = {found.header(row.path).series for row in case if row.masks} - {""}
        has_one_label = len({row.masks for row in case} - {()}) < 2
        is_one_exam = has_one_label or has_channels
        for row in _joined(case, finder.channels, found.header, scope, takes_unmarked) if is_one_exam else case:
            header, channel = found.header(row.path), finder.channels.get(row.path)
            is_unlabelled = not (row.masks or mask_cells(row) or row.is_faulty or row.split == "public")
            is_selected = not scope.series or scope.series.includes(header, options.series_aliases)
            other = None if header.series in marked_series else marked
            kind = ""
            is_further = channel and channel.name.isdecimal() and int(channel.name) > 0
            if is_further and has_one_label and not is_volume_file(row.path):
                kind = FLAT_CHANNELS
            elif is_unlabelled and row.path.parent.name.casefold() == "imagests":
                kind = UNLABELLED
            elif is_unlabelled and other and is_selected and meaning_of_none in (NONE, IGNORE):
                kind = _OTHER_SEQUENCES
            if kind:
                left_out[kind].append(row.path)
                continue
            if is_unlabelled and is_selected and not is_healthy and meaning_of_none != IGNORE:
                problems.append(f"{_where(row)} has no mask{_advice(other, are_masks_found)}")
            is_faulty = row.is_faulty or (is_unlabelled and not is_healthy)
            finder.take(row, patients[row.path])
            rows.append(replace(row, cells=split_cells(all_cells(row))[1], repeats=(), is_faulty=is_faulty))
    origin = "their names, folders and headers"
    origins = {"labels": "masks beside the images"} | found.layout.origins
    if found.layout.finding_columns:
        origin = "the label file"
    elif found.scans:
        problems += found.scans.mask_problems
        origins["labels"] = found.scans.mask_origin or origins["labels"]
    found.notes.append(f"Masks are matched to images by {origin}.")
    layout = found.layout.model_copy(update={"has_masks": True, "finding_columns": [], "origins": origins})
    problems += finder.conflicts()
    order = {row.path: place for place, row in enumerate(found.rows)}
    return replace(found, rows=sorted(rows, key=lambda row: order[row.path]), layout=layout, left_out=left_out)


def _cases(rows: Sequence[Row], channels: Mapping[Path, Channel], header: Headers) -> list[list[Row]]:
    """Return together the rows that may be the sequences of one scan."""
    cases: dict[object, list[Row]] = defaultdict(list)
    for row in rows:
        own, exam = header(row.path), is_volume_file(row.path) and (row.exam or row.folder)
        key: object = row.path
        if own.is_slice and own.study:
            key = row.exam, own.patient, own.study
        elif exam:
            key = exam
        elif row.path in channels:
            key = channels[row.path].case
        elif row.channels and row.masks:
            key = row.masks
        cases[row.patient, row.split, key].append(row)
    return list(cases.values())


def _joined(
    case: list[Row], channels: Mapping[Path, Channel], header: Headers, scope: Scope, takes_unmarked: bool
) -> list[Row]:
    """Return a case's volumes as the channels of one exam, each with its own masks or else the case's."""
    masks = max(row.masks for row in case)
    is_by_volume = bool(scope.per and scope.per.unit == "exam")
    if all(is_volume_file(row.path) for row in case):
        case = named(case, channels)
        if not all(row.channels for row in case) or len({row.channels for row in case}) < len(case):
            return case
        if len(case) > 1 and not case[0].exam and not case[0].folder:
            name = channels[case[0].path].case if case[0].path in channels else str(case[0].path)
            case = [replace(row, folder=name) for row in case]
    elif not (is_by_volume and all(header(row.path).is_slice for row in case)):
        return case
    return [replace(row, masks=row.masks or masks) for row in case] if takes_unmarked else case


def _where(row: Row) -> str:
    return f"line {row.line}: {row.path.name!r}" if row.line else str(row.path)


def _advice(marked: Path | None, are_masks_found: bool) -> str:
    """Offer to call an image healthy only where nothing speaks against it."""
    if marked:
        return f", and is another sequence of {marked}, which has one; leave such images out with --alias =ignore"
    if not are_masks_found:
        return (
            ", and no other image has one; put the masks in a folder 'masks' under their images' names, or name them "
            "in a column 'mask' of a labels.csv, with 'none' for a healthy case"
        )
    return (
        "; name it in a column 'mask', leave such images out with --alias =ignore, or if they are all healthy cases, "
        "say so with --alias =none"
    )
