"""Listing a dataset whose labels are masks.

A column of the label file may name each image's masks, and so may the folder's layout. Otherwise a mask belongs to the
image or the case that has the same path, once words such as 'images' and 'mask' are taken out, and a DICOM SEG or
RTSTRUCT belongs to the series that it refers to. The sequences of a case are one exam, and each carries its masks. An
image without a mask is a problem, unless the operator says that such images are healthy or are to be left out.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path

from pydantic import TypeAdapter

from dopafed_common.data.example_types import EXAM, Scope
from dopafed_common.data.files import is_volume_file, iter_files
from dopafed_common.data.headers import Headers
from dopafed_common.data.labels import FoundRows
from dopafed_common.data.labels.cases import Channel, by_number, by_sequence, is_surely_numbered, named
from dopafed_common.data.labels.columns import bare, required
from dopafed_common.data.labels.folders import without_labels
from dopafed_common.data.labels.layouts import declared_rows
from dopafed_common.data.labels.nnunet import FLAT_CHANNELS, UNLABELLED
from dopafed_common.data.labels.patients import with_patients
from dopafed_common.data.labels.references import FileFinder, is_mask, without_mask_words
from dopafed_common.data.listing import Listing, label_file, listing_of
from dopafed_common.data.masks.unknown import split_cells
from dopafed_common.data.meanings import Meanings
from dopafed_common.data.read_options import IGNORE, NONE, ReadOptions
from dopafed_common.data.records import SPLITS, Layout, Mask, Row
from dopafed_common.data.text import class_key
from dopafed_common.errors import UserError

LABELS_OF = " labels"
"""After the name of a column of masks, this names a column with the labels of their values, as JSON."""
_SEGS = "segmentations"
_HOLDER = re.compile(
    "(.*[_ -])?(images?|imgs?|scans?|volumes?|dicoms?)(?:tr|ts|va|val|[_ -](?P<split>train|val|test))?"
)
_IMAGE_WORD = re.compile("^(image|img|volume)[_-]?(?=[0-9])|[_-](image|img)$")
_OTHER_SEQUENCES = "unmarked sequences of scans that have a mask"
_EXTENSION = re.compile(r"(\.nii\.gz|\.[a-z][a-z0-9]+)$")
_SPLIT_FOLDER = re.compile(rf"(.*[_ -])?({'|'.join(SPLITS)})([_ -].*)?")
_ABOUT_MASKS = re.compile("^(has|is|n|num)[_ -]|(count|area|size|volume)$")
_Key = tuple[str, ...]
_Masks = tuple[Mask, ...]
_Labels = tuple[tuple[str, tuple[int, ...]], ...]
_LABELS = TypeAdapter(dict[str, list[int]])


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
    finder, problems = _MaskFinder(found), found.problems
    left_out = defaultdict(list, {kind: [*paths] for kind, paths in found.left_out.items()})
    meaning_of_none = class_key(options.aliases.get("", ""))
    listed = []
    for row in found.rows:
        try:
            listed.append(replace(row, masks=finder.masks_of(row)))
        except UserError as error:
            if meaning_of_none != IGNORE or _cells(row):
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
            is_unlabelled = not (row.masks or _cells(row) or row.is_faulty or row.split == "public")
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
            rows.append(replace(row, cells=split_cells(_all_cells(row))[1], repeats=(), is_faulty=is_faulty))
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


def _all_cells(row: Row) -> list[str]:
    lines = (row.cells, *(line for _, line in row.repeats))
    return [cell for line in lines for cell in line if cell and not cell.startswith("{")]


def _cells(row: Row) -> list[str]:
    """Return a row's cells that name its masks, or say that it has none."""
    return split_cells(_all_cells(row))[0]


def _where(row: Row) -> str:
    return f"line {row.line}: {row.path.name!r}" if row.line else str(row.path)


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
        self._columns, self._scans = found.layout.finding_columns, found.scans

    @cached_property
    def channels(self) -> dict[Path, Channel]:
        """The files whose names make them channels of a case."""
        paths = [row.path for row in self._rows if not row.folder and not self._header(row.path).is_slice]
        found = by_sequence(paths, self._root)
        named_in_cells = {_stem(cell) for row in self._rows for cell in _cells(row)}

        def has_mask(path: Path) -> bool:
            return _stem(path) in named_in_cells if self._columns else self._key(path) in self._by_key

        # Some datasets number their cases in the same way. Those have masks of their very names.
        numbered = by_number(paths)
        apart = {channel.case for path, channel in numbered.items() if has_mask(path)}
        for path, channel in numbered.items():
            if channel.case not in apart and (is_surely_numbered(path, channel) or has_mask(_as_file(channel))):
                found[path] = channel
        return found

    def masks_of(self, row: Row) -> _Masks:
        """Return a row's masks, or raise UserError in words that follow its name."""
        if self._columns:
            labels = self._labels_in(row)
            paths = {path: cell for cell in _cells(row) if class_key(cell) != NONE for path in self._named(cell)}
            return tuple(
                Mask(path, labels=labels.get(paths[path]) or self._declared.get(path, ())) for path in sorted(paths)
            )
        if self._scans and row.path in self._scans.unfit_masks:
            raise UserError(self._scans.unfit_masks[row.path])
        if self._scans and row.path in self._scans.masks:
            return self._scans.masks[row.path]
        found = self._beside(row.path)
        channel = self.channels.get(row.path)
        if channel and is_volume_file(row.path):
            found += self._by_key.get(self._key(_as_file(channel)), ())
        return tuple(Mask(path, labels=self._declared.get(path, ())) for path in sorted(set(found)))

    @cached_property
    def _declared(self) -> dict[str, _Labels]:
        return {mask.path: mask.labels for own in self._scans.masks.values() for mask in own} if self._scans else {}

    def _labels_in(self, row: Row) -> dict[str, _Labels]:
        """Return the labels that a row gives for each of its cells of masks."""
        cells = dict(zip(self._columns, row.cells, strict=True))
        return {cell: _labels(cells[name + LABELS_OF]) for name, cell in cells.items() if cells.get(name + LABELS_OF)}

    def _named(self, cell: str) -> list[str]:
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
        return [mask for part in parts for mask in self._named(part)]

    def _beside(self, image: Path) -> list[str]:
        """Return the masks that belong to an image by their paths or their DICOM headers."""
        *folders, name = self._key(image)
        header = self._header(image)
        # A mask that has no name of its own, such as mask.png, is of the image in its folder. nnU-Net numbers channels.
        keys = [(*folders, name), (*folders, ""), (*folders, name.removesuffix("_0000"))]
        keys += [("", header.patient, "", header.series), ("", header.patient, header.study, "")]
        masks = [mask for key in keys for mask in self._by_key.get(key, ())]
        # A folder of organs is named after its image, or lies beside an image that has the case's folder to itself.
        masks += self._organs.get((*folders, name), ())
        is_named_by_folder = name in folders or not re.search("[0-9]", name)
        if folders and is_named_by_folder and self._cases_in[tuple(folders)] == 1:
            masks += self._organs.get(tuple(folders), ())
        return masks

    def take(self, row: Row, patient: str | None) -> None:
        """Record that a patient's row uses its masks.

        Only the slices or channels of one scan, and the images that one SEG refers to, can share a mask.
        """
        header = self._header(row.path)
        for mask in row.masks:
            scan: object = (row.channels and (row.exam or row.folder)) or row.path
            if header.is_slice or self._header(Path(mask.path)).no_example == _SEGS:
                scan = header.patient, header.study
            self._takers[mask.path].setdefault((patient, row.exam, scan), row.path)

    def conflicts(self) -> Iterator[str]:
        """Yield a problem for each mask that is ambiguous, fits several images, or is an image itself."""
        yield from self._unclear
        for mask, takers in self._takers.items():
            images = list(takers.values())
            if len(images) > 1:
                yield (
                    f"the mask {mask} fits both {images[0]} and {images[1]}; give each image its own in a column "
                    "'mask', and if they are sequences of one scan, name each in a column 'channel'"
                )
            elif mask in self._images:
                yield f"{mask} is an image, and also the mask of {images[0]}; name the mask by its path"

    @cached_property
    def _by_key(self) -> dict[_Key, list[str]]:
        found: dict[_Key, list[str]] = defaultdict(list)
        for path in self._files.files:
            header = self._header(Path(path))
            if header.no_example == _SEGS and header.study:
                # A planning system often saves its contours under a study of its own.
                study = "" if header.referenced_series else header.study
                found["", header.patient, study, header.referenced_series].append(path)
            elif is_mask(path, self._root):
                found[self._key(Path(path))].append(path)
        return dict(found)

    @cached_property
    def _organs(self) -> dict[_Key, list[str]]:
        """Return, by their folder, the files in folders of masks that are named after no image."""
        images = {self._key(row.path) for row in self._rows}
        images |= {self._key(_as_file(channel)) for channel in self.channels.values()}
        found: dict[_Key, list[str]] = defaultdict(list)
        for key, masks in self._by_key.items():
            if key[0] and key[-1][:1].isalpha() and key not in images:
                found[key[:-1]] += [mask for mask in masks if is_mask(Path(mask).with_name("0"), self._root)]
        return dict(found)

    @cached_property
    def _cases_in(self) -> Counter[_Key]:
        cases = {(self._key(row.path)[:-1], self.channels.get(row.path, [row.path])[0]) for row in self._rows}
        return Counter(folder for folder, _ in cases)

    def _key(self, path: Path) -> _Key:
        """Return the parts of a path without the words that tell an image from its mask."""
        *folders, name = os.path.relpath(path, self._root).casefold().split(os.sep)
        kept = (_without_role(folder).strip("_ -") for folder in folders)
        return *filter(None, kept), _stem(name)


def _as_file(channel: Channel) -> Path:
    """Return the path that a channel's case would have as one file."""
    return Path(f"{channel.case}.nii")


@lru_cache(maxsize=64)
def _labels(cell: str) -> _Labels:
    try:
        return tuple((name, tuple(values)) for name, values in _LABELS.validate_json(cell).items())
    except ValueError:
        raise UserError(f'has the labels {cell!r:.60}, which should be written as {{"liver": [1, 2]}}') from None


def _without_role(folder: str) -> str:
    holder = _HOLDER.fullmatch(folder)
    if holder:
        return (holder[1] or "") + (holder["split"] or "")
    return without_mask_words(folder, is_folder=True)
