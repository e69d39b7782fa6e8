"""What has changed between two readings of a dataset, and following its files to their new paths."""

import functools
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from dopafed_client.boundary.file_list import ApprovedFile, FileList
from dopafed_client.catalogue.stored import CataloguedImage, identities
from dopafed_common.data.reading import LABEL_OPTIONS, PATIENT_OPTIONS
from dopafed_common.data.rows import Layout
from dopafed_common.data.sources import Mask
from dopafed_common.privacy.stage import Unit

NewPath = Callable[[str | None, str, str], str]
"""Gives the present path of a file, from its patient, its earlier path and the hash of its content."""

_OPTIONS = {
    "files": ("file_column",),
    "labels": (*LABEL_OPTIONS, "task", "columns"),
    "patients": PATIENT_OPTIONS,
    "splits": ("split_column",),
    "exams": ("exam_column",),
}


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
        records[identity].add((image.sha256, image.patient, image.split, image.cells, image.details, others))
    return records


def by_content(images: Sequence[CataloguedImage]) -> NewPath:
    """Find a file among its own patient's files by its hash, if it is no longer at its path."""

    @functools.cache
    def paths() -> dict[tuple[str | None, str], list[str]]:
        found = defaultdict(list)
        for image in images:
            for path, sha256 in ((image.path, image.sha256), *image.masks):
                found[image.patient, sha256].append(path)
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
    path = new_path(image.patient, image.path, image.sha256)
    return image._replace(path=path, masks=_moved_masks(image.patient, image.masks, new_path))


def moved_list(files: FileList, new_path: NewPath) -> FileList:
    return FileList(files=[_moved_file(file, new_path) for file in files.files])


def _moved_file(file: ApprovedFile, new_path: NewPath) -> ApprovedFile:
    parts = tuple(part._replace(path=new_path(file.patient, part.path, part.sha256)) for part in file.parts)
    path = (
        os.path.commonpath([part.path for part in parts]) if parts else new_path(file.patient, file.path, file.sha256)
    )
    return replace(file, path=path, parts=parts, masks=_moved_masks(file.patient, file.masks, new_path))


def _moved_masks(patient: str | None, masks: Sequence[Mask], new_path: NewPath) -> tuple[Mask, ...]:
    return tuple(Mask(new_path(patient, path, sha256), sha256) for path, sha256 in masks)
