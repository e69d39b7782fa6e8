"""Listing a dataset whose labels are masks: from a column, from a parallel folder, by a suffix or as DICOM SEG."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from dopafed_common.data.cells.meanings import Meanings
from dopafed_common.data.files import walk
from dopafed_common.data.headers import Headers
from dopafed_common.data.labels.columns import bare, required
from dopafed_common.data.labels.dataset import FoundRows
from dopafed_common.data.labels.finder import FileFinder
from dopafed_common.data.labels.folders import without_labels
from dopafed_common.data.labels.strays import is_mask, without_mask_words
from dopafed_common.data.labels.table import from_table
from dopafed_common.data.listing import Listing, label_file, listing_of
from dopafed_common.data.per import EXAM, Scope
from dopafed_common.data.reading import IGNORE, NONE, Reading
from dopafed_common.data.records import SPLITS
from dopafed_common.data.rows import Layout, Row
from dopafed_common.data.sources import Mask
from dopafed_common.data.text import class_key
from dopafed_common.errors import UserError

_OUTLINED, _SEGS = "outlined", "segmentations"
_HOLDER = re.compile("(.*[_ -])?(images?|imgs?|scans?|volumes?|dicoms?)(tr|ts)?")
_EXTENSION = re.compile(r"(\.nii\.gz|\.[a-z][a-z0-9]+)$")
_SPLIT_FOLDER = re.compile(rf"(.*[_ -])?({'|'.join(SPLITS)})([_ -].*)?")
_ABOUT_MASKS = re.compile("^(has|is|n|num)[_ -]|(count|area|size|volume)$")
_Key = tuple[str, ...]


class _MaskColumns(Meanings):
    def __init__(self, reading: Reading) -> None:
        super().__init__({}, None, multi_label=False)
        self._asked = reading.finding_columns or [name for name in [reading.label_column] if name and name != NONE]

    def own_columns(self, header: Sequence[str], path: Path) -> list[int]:
        if self._asked:
            return [required(header, name, path) for name in self._asked]
        return [place for place, name in enumerate(header) if _is_of_masks(name)]


def _is_of_masks(column: str) -> bool:
    return (bare(column).startswith("mask") or is_mask(column, "")) and not _ABOUT_MASKS.search(column.casefold())


def outlined(
    data: Path, reading: Reading, scope: Scope, extra_column: str | None = None, headers: Headers | None = None
) -> Listing:
    """List a dataset whose labels are masks."""
    found = _found_rows(Path(os.path.abspath(data)), reading, extra_column, headers or Headers())
    found = _with_masks(found, reading, scope)
    listing = listing_of(found, reading, scope, Meanings({}, None, multi_label=False))
    if listing.per == EXAM.name:
        raise UserError(
            f"{data} has exams of several pictures, and a mask outlines one. Use --per image or --per volume."
        )
    used = {Path(mask.path) for row in found.rows for mask in row.masks}
    left_out = {kind: [path for path in paths if path not in used] for kind, paths in listing.left_out.items()}
    problems = list(listing.problems)
    if (lost := left_out.get("masks")) and class_key(reading.aliases.get("", "")) == NONE:
        problems.append(f"{lost[0]} is no image's mask, so its image may pass for healthy; name it in a column 'mask'")
    return replace(listing, problems=problems, left_out=left_out, masks=sorted(used))


def has_masks(data: Path, reading: Reading, scope: Scope) -> bool:
    try:
        return bool(outlined(data, reading, scope).masks)
    except UserError:
        return False


@contextmanager
def naming_masks(data: Path, reading: Reading, scope: Scope) -> Iterator[None]:
    """For reading data as classes. If that fails and the data has masks, the error says how to use them."""
    try:
        yield
    except UserError as error:
        if has_masks(data, reading, scope):
            raise UserError(
                f"{error}\nThe data has masks. To learn to outline them, add --task segmentation."
            ) from None
        raise


def _found_rows(data: Path, reading: Reading, extra_column: str | None, headers: Headers) -> FoundRows:
    if not data.exists():
        raise UserError(f"There is nothing at {data}. Give a folder of images and masks, or one with a labels.csv.")
    if table := label_file(data):
        return from_table(table, reading, _MaskColumns(reading), extra_column, headers)
    if asked := extra_column or next(iter(reading.columns.values()), None):
        raise UserError(f"{data} has no label file, and so no column {asked!r}.")
    found = without_labels([data], headers)
    splits = [None if reading.split_column == NONE else _split(row.path, data) for row in found.rows]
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
    matches = (_SPLIT_FOLDER.fullmatch(part.casefold()) for part in path.parent.relative_to(root).parts)
    return next((SPLITS[match[2]] for match in matches if match), None)


def _with_masks(found: FoundRows, reading: Reading, scope: Scope) -> FoundRows:
    """An image's masks follow from its own row, path and header."""
    finder, masks, rows, problems = _MaskFinder(found), {}, [], list(found.problems)
    meaning_of_none = class_key(reading.aliases.get("", ""))
    for row in found.rows:
        where = f"line {row.line}: {row.path.name!r}" if row.line else str(row.path)
        cells = [cell for line in (row.cells, *(line for _, line in row.repeats)) for cell in line if cell]
        try:
            named = [mask for cell in cells if class_key(cell) != NONE for mask in finder.named(cell)]
            finder.take(named, row)
            masks[row.path] = named if found.layout.finding_columns else finder.beside(row)
        except UserError as error:
            problems.append(f"{where} {error}")
            row = replace(row, is_faulty=True)
        if not (masks.get(row.path) or cells or row.is_faulty or row.split == "public" or meaning_of_none == NONE):
            is_wanted = not scope.series or scope.series.includes(found.header(row.path), reading.series_aliases)
            if meaning_of_none != IGNORE and is_wanted:
                problems.append(
                    f"{where} has no mask; name it in a column 'mask', say that such images are healthy with "
                    "--alias =none, or leave them out with --alias =ignore"
                )
            row = replace(row, is_faulty=True)
        own = tuple(map(Mask, sorted(set(masks.get(row.path, ())))))
        rows.append(replace(row, cells=_OUTLINED, repeats=(), masks=own))
    origin = "the label file" if found.layout.finding_columns else "their names, folders and headers"
    notes = [*found.notes, f"Masks are matched to images by {origin}."]
    origins = {"labels": "masks beside the images"} | found.layout.origins
    layout = found.layout.model_copy(update={"has_masks": True, "finding_columns": [], "origins": origins})
    return replace(found, rows=rows, layout=layout, problems=[*problems, *finder.conflicts()], notes=notes)


class _MaskFinder:
    def __init__(self, found: FoundRows) -> None:
        self._root, self._header, self._files = found.root, found.header, FileFinder(found.root)
        self._takers: dict[str, dict[object, Path]] = defaultdict(dict)
        self._images = {str(row.path) for row in found.rows}
        self._unclear: dict[str, None] = {}

    def named(self, cell: str) -> list[str]:
        """A file, a folder of masks, or several of them with a bar or a semicolon between."""
        found = self._files.matches(cell)
        found = found if len(found) == 1 else [path for path in found if is_mask(path, self._root)] or found
        if len(found := found or self._files.folders(cell)) > 1:
            self._unclear[f"the mask {cell!r} could mean {found[0]} or {found[1]}; give its path"] = None
            raise UserError(f"has a mask {cell!r} that could mean several files")
        if found and (masks := list(walk(found[0])) if found[0].is_dir() else [str(found[0])]):
            return masks
        if len(parts := [part.strip() for part in re.split("[|;]", cell) if part.strip()]) < 2:
            raise UserError(f"has the mask {cell!r}, and there is no such file")
        return [mask for part in parts for mask in self.named(part)]

    def beside(self, row: Row) -> list[str]:
        *folders, name = self._key(row.path)
        header = self._header(row.path)
        # A mask that has no name of its own, such as mask.png, is of the image in its folder. nnU-Net numbers channels.
        keys = [(*folders, name), (*folders, ""), (*folders, name.removesuffix("_0000"))]
        keys += [("", header.patient, header.study, series) for series in (header.series, "")]
        self.take(masks := list(dict.fromkeys(mask for key in keys for mask in self._by_key.get(key, ()))), row)
        return masks

    def take(self, masks: Sequence[str], row: Row) -> None:
        """Only the slices of one scan, and the pictures that one SEG outlines, can have a mask in common."""
        header = self._header(row.path)
        for mask in masks:
            is_shared = header.is_slice or self._header(Path(mask)).no_example == _SEGS
            scan = (header.patient, header.study, row.exam) if is_shared else row.path
            self._takers[mask].setdefault((row.patient, scan), row.path)

    def conflicts(self) -> Iterator[str]:
        yield from self._unclear
        for mask, takers in self._takers.items():
            if len(images := list(takers.values())) > 1:
                yield (
                    f"the mask {mask} fits both {images[0]} and {images[1]}; name each image's own in a column 'mask', "
                    "or write 'none' there"
                )
            elif mask in self._images:
                yield f"{mask} is an image, and also the mask of {images[0]}; name the mask by its path"

    @cached_property
    def _by_key(self) -> dict[_Key, list[str]]:
        found: dict[_Key, list[str]] = defaultdict(list)
        for path in self._files.files:
            if (header := self._header(Path(path))).no_example == _SEGS and header.study:
                found["", header.patient, header.study, header.outlined_series].append(path)
            elif is_mask(path, self._root):
                found[self._key(Path(path))].append(path)
        return dict(found)

    def _key(self, path: Path) -> _Key:
        """A path without the words that tell an image from its mask."""
        *folders, name = os.path.relpath(path, self._root).casefold().split(os.sep)
        kept = (
            (match[1] or "") if (match := _HOLDER.fullmatch(folder)) else without_mask_words(folder, is_folder=True)
            for folder in folders
        )
        return *filter(None, (folder.strip("_ -") for folder in kept)), without_mask_words(_EXTENSION.sub("", name))
