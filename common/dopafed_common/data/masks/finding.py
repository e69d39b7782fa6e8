"""Listing a dataset whose labels are masks.

A column of the label file may name each image's masks. Otherwise a mask belongs to the image that has the same path,
once words such as 'images' and 'mask' are taken out, and a DICOM SEG belongs to the series that it refers to. An image
without a mask is a problem, unless the operator says that such images are healthy or are to be left out.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from dopafed_common.data.channels import case_of, first_channel, in_nnunet_folder, without_sequence
from dopafed_common.data.example_types import EXAM, IMAGE, Scope
from dopafed_common.data.files import is_volume_file, iter_files
from dopafed_common.data.headers import Headers
from dopafed_common.data.labels import FoundRows
from dopafed_common.data.labels.columns import bare, required
from dopafed_common.data.labels.folders import without_labels
from dopafed_common.data.labels.references import FileFinder, is_mask, without_mask_words
from dopafed_common.data.labels.table import from_table
from dopafed_common.data.listing import Listing, label_file, listing_of
from dopafed_common.data.meanings import Meanings
from dopafed_common.data.read_options import IGNORE, NONE, ReadOptions
from dopafed_common.data.records import SPLITS, Layout, Mask, Row
from dopafed_common.data.text import class_key
from dopafed_common.errors import UserError

_HAS_MASK, _SEGS = "outlined", "segmentations"
_HOLDER = re.compile(
    "(.*[_ -])?(images?|imgs?|scans?|volumes?|dicoms?)(?:tr|ts|va|val|[_ -](?P<split>train|val|test))?"
)
_IMAGE_WORD = re.compile("^(image|img|volume)[_-]?(?=[0-9])|[_-](image|img)$")
_FURTHER_CHANNELS, _OTHER_SEQUENCES = "further channels", "unmarked sequences of scans that have a mask"
_EXTENSION = re.compile(r"(\.nii\.gz|\.[a-z][a-z0-9]+)$")
_SPLIT_FOLDER = re.compile(rf"(.*[_ -])?({'|'.join(SPLITS)})([_ -].*)?")
_ABOUT_MASKS = re.compile("^(has|is|n|num)[_ -]|(count|area|size|volume)$")
_Key = tuple[str, ...]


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
    lost = [*left_out.get("masks", ()), *(p for p in left_out.get(_SEGS, ()) if found.header(p).study not in marked)]
    if lost and class_key(options.aliases.get("", "")) == NONE:
        problem = f"{lost[0]} is no image's mask, so its image may pass for healthy; name it in a column 'mask'"
        problems = [problem, *problems]
    return replace(listing, problems=problems, left_out=left_out, masks=sorted(used))


def has_masks(data: Path, options: ReadOptions, scope: Scope) -> bool:
    """Return whether any image of a dataset has a mask."""
    try:
        return bool(list_with_masks(data, options, scope).masks)
    except UserError:
        return False


@contextmanager
def naming_masks(data: Path, options: ReadOptions, scope: Scope) -> Iterator[None]:
    """Add to an error in reading data as classes that the data has masks, if it does, and how to use them."""
    try:
        yield
    except UserError as error:
        if has_masks(data, options, scope):
            advice = "The data has masks. To learn to segment them, add --task segmentation."
            raise UserError(f"{error}\n{advice}") from None
        raise


def _found_rows(data: Path, options: ReadOptions, extra_column: str | None, headers: Headers) -> FoundRows:
    if not data.exists():
        raise UserError(f"There is nothing at {data}. Give a folder of images and masks, or one with a labels.csv.")
    table = label_file(data)
    if table:
        return from_table(table, options, _MaskColumns(options), extra_column, headers)
    asked = extra_column or next(iter(options.columns.values()), None)
    if asked:
        raise UserError(f"{data} has no label file, and so no column {asked!r}.")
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
    matches = (_SPLIT_FOLDER.fullmatch(part.casefold()) for part in path.parent.relative_to(root).parts)
    return next((SPLITS[match[2]] for match in matches if match), None)


def _with_masks(found: FoundRows, options: ReadOptions, scope: Scope) -> FoundRows:
    """Give each row its masks. One without any is a part of another's scan, a healthy case, or a problem."""
    finder, problems = _MaskFinder(found), found.problems
    masks: dict[Path, list[str]] = {}
    listed = []
    for row in found.rows:
        try:
            named = [mask for cell in _cells(row) if class_key(cell) != NONE for mask in finder.named(cell)]
            masks[row.path] = sorted(set(named if found.layout.finding_columns else finder.beside(row)))
            listed.append(row)
        except UserError as error:
            problems.append(f"{_where(row)} {error}")
            listed.append(replace(row, is_faulty=True))
    meaning_of_none = class_key(options.aliases.get("", ""))
    marked_scans = {_scan_of(row, found.header): row.path for row in listed if masks.get(row.path)}
    marked_series = {found.header(path).series for path, own in masks.items() if own} - {""}
    rows, channels, left_out = [], [], defaultdict(list, {kind: [*paths] for kind, paths in found.left_out.items()})
    for row in listed:
        header, own = found.header(row.path), masks.get(row.path, [])
        first = _first_channel(row.path, masks)
        is_selected = not scope.series or scope.series.includes(header, options.series_aliases)
        is_unlabelled = not (own or _cells(row) or row.is_faulty or row.split == "public")
        if first and (
            meaning_of_none == IGNORE or (scope.per and scope.per.name == IMAGE.name) or not is_volume_file(row.path)
        ):
            left_out[_FURTHER_CHANNELS].append(row.path)
            continue
        if first:
            channels.append(row.path)
            own = masks[first]
            row = replace(row, folder=str(first))  # The first channel's exam is known by that path too.
        elif is_unlabelled:
            marked = None if header.series in marked_series else marked_scans.get(_scan_of(row, found.header))
            if marked and is_selected and meaning_of_none in (NONE, IGNORE):
                left_out[_OTHER_SEQUENCES].append(row.path)
                continue
            is_healthy = meaning_of_none == NONE and (marked_scans or found.layout.finding_columns)
            if is_selected and not is_healthy and meaning_of_none != IGNORE:
                problems.append(f"{_where(row)} has no mask{_advice(marked, bool(marked_scans))}")
            row = replace(row, is_faulty=not is_healthy)
        finder.take(own, row, first)
        rows.append(replace(row, cells=_HAS_MASK, repeats=(), masks=tuple(map(Mask, own))))
    origin = "the label file" if found.layout.finding_columns else "their names, folders and headers"
    found.notes.append(f"Masks are matched to images by {origin}.")
    if channels:
        found.cautions.append(
            f"Further channels of an exam ({len(channels):,}), such as {channels[0]}, stay with its first channel. "
            "A model learns from the first alone."
        )
    origins = {"labels": "masks beside the images"} | found.layout.origins
    layout = found.layout.model_copy(update={"has_masks": True, "finding_columns": [], "origins": origins})
    problems += finder.conflicts()
    return replace(found, rows=rows, layout=layout, left_out=left_out)


def _cells(row: Row) -> list[str]:
    return [cell for line in (row.cells, *(line for _, line in row.repeats)) for cell in line if cell]


def _where(row: Row) -> str:
    return f"line {row.line}: {row.path.name!r}" if row.line else str(row.path)


def _scan_of(row: Row, header: Headers) -> tuple[str | None, ...]:
    """Return what the sequences of one scan have in common."""
    own = header(row.path)
    return (own.patient, own.study) if own.is_slice and own.study else (without_sequence(row.path),)


def _first_channel(path: Path, masks: Mapping[Path, list[str]]) -> Path | None:
    """Return the image that this one is a further channel of. Some datasets number their cases in the same way."""
    first = first_channel(path)
    if first is None or first not in masks or masks.get(path) not in ([], masks[first]):
        return None
    names = {_stem(mask) for mask in masks[first]}
    is_channel = _stem(case_of(path)) in names or in_nnunet_folder(path)
    return first if is_channel and _stem(first) not in names else None


def _stem(path: Path | str) -> str:
    """Return a file's name in lower case, without its extension and the words that tell an image from its mask."""
    return _IMAGE_WORD.sub("", without_mask_words(_EXTENSION.sub("", os.path.basename(path).casefold())))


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


class _MaskFinder:
    def __init__(self, found: FoundRows) -> None:
        self._root, self._header, self._files = found.root, found.header, FileFinder(found.root)
        self._takers: dict[str, dict[object, Path]] = defaultdict(dict)
        self._images = {str(row.path) for row in found.rows}
        self._rows = found.rows
        self._unclear: dict[str, None] = {}

    def named(self, cell: str) -> list[str]:
        """Return the masks that a cell names: a file, a folder, or several with a bar or a semicolon between."""
        found = self._files.matches(cell)
        if len(found) > 1:  # A mask often has its image's name.
            found = [path for path in found if is_mask(path, self._root)] or found
        found = found or self._files.folders(cell)
        if len(found) > 1:
            self._unclear[f"the mask {cell!r} could mean {found[0]} or {found[1]}; give its path"] = None
            raise UserError(f"has a mask {cell!r} that could mean several files")
        if found:
            masks = list(iter_files(found[0])) if found[0].is_dir() else [str(found[0])]
            if masks:
                return masks
        parts = [part.strip() for part in re.split("[|;]", cell) if part.strip()]
        if len(parts) < 2:
            raise UserError(f"has the mask {cell!r}, and there is no such file")
        return [mask for part in parts for mask in self.named(part)]

    def beside(self, row: Row) -> list[str]:
        """Return the masks that belong to a row's image by their paths or their DICOM headers."""
        *folders, name = self._key(row.path)
        header = self._header(row.path)
        # A mask that has no name of its own, such as mask.png, is of the image in its folder. nnU-Net numbers channels.
        keys = [(*folders, name), (*folders, ""), (*folders, name.removesuffix("_0000"))]
        keys += [("", header.patient, header.study, series) for series in (header.series, "")]
        masks = [mask for key in keys for mask in self._by_key.get(key, ())]
        # A folder of organs is named after its image, or lies beside an image that has the case's folder to itself.
        masks += self._organs.get((*folders, name), ())
        is_named_by_folder = name in folders or not re.search("[0-9]", name)
        if folders and is_named_by_folder and self._images_in[tuple(folders)] == 1:
            masks += self._organs.get(tuple(folders), ())
        return masks

    def take(self, masks: Sequence[str], row: Row, first_channel: Path | None) -> None:
        """Record that a row uses these masks.

        Only the slices or channels of one scan, and the images that one SEG refers to, can share a mask.
        """
        header = self._header(row.path)
        for mask in masks:
            is_shared = header.is_slice or self._header(Path(mask)).no_example == _SEGS
            scan = (header.patient, header.study) if is_shared else first_channel or row.path
            self._takers[mask].setdefault((row.patient, row.exam, scan), row.path)

    def conflicts(self) -> Iterator[str]:
        """Yield a problem for each mask that is ambiguous, fits several images, or is an image itself."""
        yield from self._unclear
        for mask, takers in self._takers.items():
            images = list(takers.values())
            if len(images) > 1:
                yield (
                    f"the mask {mask} fits both {images[0]} and {images[1]}; give each image its own in a column "
                    "'mask', and if they are sequences of one scan, list only one of them"
                )
            elif mask in self._images:
                yield f"{mask} is an image, and also the mask of {images[0]}; name the mask by its path"

    @cached_property
    def _by_key(self) -> dict[_Key, list[str]]:
        found: dict[_Key, list[str]] = defaultdict(list)
        for path in self._files.files:
            header = self._header(Path(path))
            if header.no_example == _SEGS and header.study:
                found["", header.patient, header.study, header.referenced_series].append(path)
            elif is_mask(path, self._root):
                found[self._key(Path(path))].append(path)
        return dict(found)

    @cached_property
    def _organs(self) -> dict[_Key, list[str]]:
        """Return, by their folder, the files in folders of masks that are named after no image."""
        images = {self._key(row.path) for row in self._rows}
        found: dict[_Key, list[str]] = defaultdict(list)
        for key, masks in self._by_key.items():
            if key[0] and key[-1][:1].isalpha() and key not in images:
                found[key[:-1]] += [mask for mask in masks if is_mask(Path(mask).with_name("0"), self._root)]
        return dict(found)

    @cached_property
    def _images_in(self) -> Counter[_Key]:
        return Counter(self._key(row.path)[:-1] for row in self._rows)

    def _key(self, path: Path) -> _Key:
        """Return the parts of a path without the words that tell an image from its mask."""
        *folders, name = os.path.relpath(path, self._root).casefold().split(os.sep)
        kept = (_without_role(folder).strip("_ -") for folder in folders)
        return *filter(None, kept), _stem(name)


def _without_role(folder: str) -> str:
    holder = _HOLDER.fullmatch(folder)
    if holder:
        return (holder[1] or "") + (holder["split"] or "")
    return without_mask_words(folder, is_folder=True)
