"""A dataset's catalogue as it is stored: a row for each image file, with the hashes of its content.

The catalogue is one file that the ledger names by its hash. `node update` replaces it, and this module also works out
what has changed between the two versions. Where files were renamed or the dataset was moved, it follows them to their
new paths, in the catalogue and in the open studies' lists of files.

A catalogue's capacity is a set of rough upper bounds on its size, by which a node paces itself and reserves room.
"""

import functools
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from dopafed_client.boundary.file_list import ApprovedFile, FileList
from dopafed_client.boundary.pacing import MIN_CAPACITY, Capacity
from dopafed_client.boundary.pseudonyms import keyed_hash
from dopafed_client.boundary.standing import Standing
from dopafed_client.home.folder import CATALOGUES, NodeFolder
from dopafed_common.data.examples import HeaderOf, exam_key
from dopafed_common.data.headers import NOT_DICOM, Header
from dopafed_common.data.read_options import LABEL_OPTIONS, OPTIONS_OF_A_TASK, PATIENT_OPTIONS
from dopafed_common.data.records import Cells, Details, Layout, Mask, Row, joint_hash
from dopafed_common.data.sources import FRAMES_OF_A_LOOP
from dopafed_common.data.volume_instances import INSTANCES_OF_A_VOLUME
from dopafed_common.errors import UserError
from dopafed_common.formats.documents import CATALOGUE, Stored
from dopafed_common.privacy.stage import Unit

NewPath = Callable[[str | None, str, str], str]
"""A function that returns a file's present path, from its patient, its earlier path and its content's hash."""

_FIX = "Read the dataset with: dopafed node update"
_OPTIONS = {
    "files": ("file_column",),
    "labels": (*LABEL_OPTIONS, *OPTIONS_OF_A_TASK, "task", "columns"),
    "patients": PATIENT_OPTIONS,
    "splits": ("split_column",),
    "exams": ("exam_column",),
}


class CataloguedImage(NamedTuple):
    """One image file: its `Row`, and what reading the file has found."""

    path: str
    stamp: str
    """The file's size and times when it was read. While they stay the same, an update does not read it again."""
    sha256: str
    pixels: str
    """The hash of its decoded image, without any study's CT window."""
    is_blank: bool
    header: Header | None
    patient: str | None
    split: str | None
    cells: Cells
    repeats: tuple[tuple[int, Cells], ...]
    line: int | None
    exam: str | None
    folder: str | None
    details: Details
    masks: tuple[Mask, ...]
    slices: int = 1
    """How many slices or frames the file has."""
    seconds: float = 0.0
    """Its part of the time that it took to decode the dataset."""
    channels: tuple[str, ...] = ()

    def row(self, *, is_faulty: bool = False) -> Row:
        """Return the row from which a study makes its examples."""
        return Row(
            Path(self.path),
            self.cells,
            self.split,
            self.patient,
            self.line,
            is_faulty=is_faulty,
            exam=self.exam,
            folder=self.folder,
            repeats=self.repeats,
            details=self.details,
            masks=self.masks,
            channels=self.channels,
        )


class Catalogue(Stored):
    """One version of a dataset."""

    FORMAT = CATALOGUE
    format: int = CATALOGUE.version
    images: list[CataloguedImage]


def stamp_of(path: str) -> str:
    """Return a file's size and times, which change with its content. An image in an archive has the archive's."""
    try:
        status = os.stat(path)
    except NotADirectoryError:
        return stamp_of(os.path.dirname(path))
    except OSError:
        return ""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def has_catalogue(home: NodeFolder, ledger: Standing, name: str) -> bool:
    """Return whether the home has a dataset's current catalogue. A backup has none."""
    sha256 = ledger.catalogues().get(name)
    return sha256 is not None and home.stored_path(CATALOGUES, sha256).exists()


def require_catalogue(home: NodeFolder, ledger: Standing, name: str) -> None:
    """Raise UserError unless the home has a dataset's current catalogue."""
    if not has_catalogue(home, ledger, name):
        raise UserError(f"This node has no catalogue of {name!r}, as after an upgrade or a restore. {_FIX} {name}")


def read_catalogue(home: NodeFolder, ledger: Standing, name: str) -> list[CataloguedImage]:
    """Return a dataset's current catalogue. It raises UserError if the node has none."""
    require_catalogue(home, ledger, name)
    content = home.stored(CATALOGUES, ledger.catalogues()[name], f"{_FIX} {name}")
    return Catalogue.checked(content, f"The catalogue of {name!r}").images


def keep_catalogue(home: NodeFolder, images: list[CataloguedImage]) -> str:
    """Store a catalogue, and return its hash."""
    return home.keep(CATALOGUES, Catalogue.model_construct(images=images).model_dump_json().encode())


def hashed_files(images: Sequence[CataloguedImage]) -> Iterator[tuple[Path, str]]:
    """Yield each image's path, with the hash that its content should have."""
    return ((Path(image.path), image.sha256) for image in images)


def headers_of(images: Sequence[CataloguedImage]) -> HeaderOf:
    """Return a function that gives the stored DICOM header of any of these images by its path."""
    headers = {Path(image.path): image.header for image in images if image.header}
    return lambda path: headers.get(path, NOT_DICOM)


def by_unit(images: Sequence[CataloguedImage], unit: Unit) -> list[list[int]]:
    """Return the indices of each patient's images, or of each exam's, or each index alone.

    An image's own row says where it belongs. One without an id is alone even if the unit is the patient.
    """
    indices: dict[object, list[int]] = defaultdict(list)
    for index, image in enumerate(images):
        owner: object = index
        if unit == "patient" and image.patient:
            owner = image.patient
        elif unit == "exam":
            owner = exam_key(image.row(), headers_of([image]))
        indices[owner].append(index)
    return list(indices.values())


def identities(images: Sequence[CataloguedImage], unit: Unit) -> list[str]:
    """Return, for each image, what its unit is known by: the patient's id, or the hash of the exam's or its pixels."""
    if unit == "patient":
        return [str(image.patient) for image in images]
    found = [""] * len(images)
    for indices in by_unit(images, unit):
        identity = joint_hash(images[index].pixels for index in indices)
        for index in indices:
            found[index] = identity
    return found


def changes_of_layout(before: Layout, now: Layout, given: Collection[str]) -> Iterator[str]:
    """Name each choice that has changed, although none of its options is among those `given`."""
    for subject, options in _OPTIONS.items():
        old, new = before.origins.get(subject), now.origins.get(subject)
        if old != new and not set(options) & set(given):
            flag = "--" + options[0].replace("_", "-")
            if subject == "labels" and before.finding_columns:
                flag = f"--finding-columns {','.join(before.finding_columns)!r}"
            way = flag if old else f"{flag} none"
            yield f"its {subject} came from {old or 'nowhere'}, and would now come from {new or 'nowhere'}; see {way}"


def changed_and_renamed(
    before: Sequence[CataloguedImage], now: Sequence[CataloguedImage], unit: Unit
) -> tuple[int, int]:
    """Count the patients whose records have changed, and the files that have only been renamed."""
    old, new = _records(before, unit), _records(now, unit)
    changed = sum(own != old[identity] for identity, own in new.items() if identity in old)
    old_paths, new_paths = {image.path for image in before}, {image.path for image in now}
    gone = {image.sha256 for image in before if image.path not in new_paths}
    return changed, sum(image.sha256 in gone for image in now if image.path not in old_paths)


def _records(images: Sequence[CataloguedImage], unit: Unit) -> dict[str, set[object]]:
    records: dict[str, set[object]] = defaultdict(set)
    for identity, image in zip(identities(images, unit), images, strict=True):
        others = tuple(cells for _, cells in image.repeats), frozenset(mask.sha256 for mask in image.masks)
        content = image.sha256, image.channels
        records[identity].add((content, image.patient, image.split, image.cells, image.details, others))
    return records


def by_content(images: Sequence[CataloguedImage]) -> NewPath:
    """Find a file among its own patient's files by its hash, if it is no longer at its path."""

    @functools.cache
    def paths() -> dict[tuple[str | None, str], list[str]]:
        found = defaultdict(list)
        for image in images:
            for file in (Mask(image.path, image.sha256), *image.masks):
                found[image.patient, file.sha256].append(file.path)
        return found

    def new_path(patient: str | None, path: str, sha256: str) -> str:
        found = paths().get((patient, sha256), [path])
        return path if path in found else found[0]

    return new_path


def by_folder(old: Path, new: Path) -> NewPath:
    """Find a file at the same place within another folder. A file outside the folder may have stayed where it was."""

    def new_path(patient: str | None, path: str, sha256: str) -> str:
        there = os.path.normpath(new / os.path.relpath(path, old))
        return there if Path(path).is_relative_to(old) or os.path.exists(there) else path

    return new_path


def moved_image(image: CataloguedImage, new_path: NewPath) -> CataloguedImage:
    """Return a catalogue's image with the present paths of its file and its masks."""
    path = new_path(image.patient, image.path, image.sha256)
    return image._replace(path=path, masks=_moved_masks(image.patient, image.masks, new_path))


def moved_list(files: FileList, new_path: NewPath) -> FileList:
    """Return a list of approved files with their present paths."""
    return FileList(files=[_moved_file(file, new_path) for file in files.files])


def _moved_file(file: ApprovedFile, new_path: NewPath) -> ApprovedFile:
    parts = tuple(part._replace(path=new_path(file.patient, part.path, part.sha256)) for part in file.parts)
    if parts:
        path = os.path.commonpath([part.path for part in parts])
    else:
        path = new_path(file.patient, file.path, file.sha256)
    return replace(file, path=path, parts=parts, masks=_moved_masks(file.patient, file.masks, new_path))


def _moved_masks(patient: str | None, masks: Sequence[Mask], new_path: NewPath) -> tuple[Mask, ...]:
    return tuple(mask._replace(path=new_path(patient, mask.path, mask.sha256)) for mask in masks)


def capacity_of(images: Sequence[CataloguedImage], key: bytes) -> Capacity:
    """Return the capacity of a catalogue with these images. `key` is the node's secret for its patients."""
    exams = [[images[place] for place in places] for places in by_unit(images, "exam")]
    sizes = {
        "files": len(images),
        "exams": len(exams),
        "views": sum(map(_max_instances, exams)),
        "slices": sum(image.slices for image in images),
        "milliseconds": 1000 * sum(image.seconds for image in images),
    }
    return Capacity(**{name: rough_bound(size, name, key) for name, size in sizes.items()})


def rough_bound(size: float, name: str, key: bytes) -> int:
    """Return a power of two that `size` does not exceed.

    Each power serves up to a secret point in its last quarter, which stays the same from one study to the next. So a
    patient changes the result with a probability of at most four times their share of it.
    """
    bound = MIN_CAPACITY
    while True:
        secret = int(keyed_hash(key, "capacity", f"{name} {bound}"), 16) / 2**128
        if size <= bound * (1 - secret / 4):
            return bound
        bound *= 2


def _max_instances(exam: Sequence[CataloguedImage]) -> int:
    """Return the most instances of an exam. The files of a series are one volume."""
    in_series, others = Counter[str](), 0
    for image in exam:
        if image.header and image.header.is_slice and image.slices == 1:
            in_series[image.header.series] += 1
        else:
            others += min(image.slices, FRAMES_OF_A_LOOP)
    return others + sum(INSTANCES_OF_A_VOLUME if count > 1 else 1 for count in in_series.values())
