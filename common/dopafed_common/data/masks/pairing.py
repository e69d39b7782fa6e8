"""Pairing each image of a dataset with its masks, by a label file's cells, the folder's layout, paths or headers.

A path is compared without the words that tell an image from its mask, such as 'images' and 'seg'. A mask that is named
after a case belongs to all its channels. A DICOM SEG or RTSTRUCT belongs to the series that it refers to. The finder
also notes who takes each mask, since one patient must not bear on another.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cached_property, lru_cache
from pathlib import Path

from pydantic import TypeAdapter

from dopafed_common.data.files import is_volume_file, iter_files
from dopafed_common.data.labels import FoundRows
from dopafed_common.data.labels.cases import Channel, by_number, by_sequence, is_surely_numbered
from dopafed_common.data.labels.references import FileFinder, is_mask, without_mask_words
from dopafed_common.data.masks.unknown import split_cells
from dopafed_common.data.read_options import NONE
from dopafed_common.data.records import Mask, Row
from dopafed_common.data.text import class_key
from dopafed_common.errors import UserError

LABELS_OF = " labels"
"""After the name of a column of masks, this names a column with the labels of their values, as JSON."""
SEGS = "segmentations"
_HOLDER = re.compile(
    "(.*[_ -])?(images?|imgs?|scans?|volumes?|dicoms?)(?:tr|ts|va|val|[_ -](?P<split>train|val|test))?"
)
_IMAGE_WORD = re.compile("^(image|img|volume)[_-]?(?=[0-9])|[_-](image|img)$")
_EXTENSION = re.compile(r"(\.nii\.gz|\.[a-z][a-z0-9]+)$")
_Key = tuple[str, ...]
_Masks = tuple[Mask, ...]
_Labels = tuple[tuple[str, tuple[int, ...]], ...]
_LABELS = TypeAdapter(dict[str, list[int]])
_LABELS_CELL = re.compile(r'\{\s*"')


def all_cells(row: Row) -> list[str]:
    """Return a row's cells in the columns of masks, from all the lines that are about its file."""
    lines = (row.cells, *(line for _, line in row.repeats))
    return [cell for line in lines for cell in line if cell and not _LABELS_CELL.match(cell)]


def mask_cells(row: Row) -> list[str]:
    """Return a row's cells that name its masks, or say that it has none."""
    return split_cells(all_cells(row))[0]


class MaskFinder:
    """An index of one dataset's masks."""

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
        named_in_cells = {_stem(cell) for row in self._rows for cell in mask_cells(row)}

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
            paths = {path: cell for cell in mask_cells(row) if class_key(cell) != NONE for path in self._named(cell)}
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
            if header.is_slice or self._header(Path(mask.path)).no_example == SEGS:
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
            if header.no_example == SEGS and header.study:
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


def _stem(path: Path | str) -> str:
    """Return a file's name in lower case, without its extension and the words that tell an image from its mask."""
    return _IMAGE_WORD.sub("", without_mask_words(_EXTENSION.sub("", os.path.basename(path).casefold())))
