"""A dataset's catalogue as it is stored: a row for each image file, with the hashes of its content."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from dopafed_client.boundary.standing import Standing
from dopafed_client.home.folder import CATALOGUES, NodeFolder
from dopafed_common.data.examples import HeaderOf, exam_key
from dopafed_common.data.headers import NOT_DICOM, Header
from dopafed_common.data.records import Details
from dopafed_common.data.rows import Cells, Row
from dopafed_common.data.sources import Mask, joint_hash
from dopafed_common.errors import UserError
from dopafed_common.privacy.stage import Unit
from dopafed_common.schema import Document


class CataloguedImage(NamedTuple):
    """A `Row`, and what reading its file has found."""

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

    def row(self, *, is_faulty: bool = False) -> Row:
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
        )


class Catalogue(Document):
    format: Literal[1] = 1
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
    sha256 = ledger.catalogues().get(name)
    return sha256 is not None and home.stored_path(CATALOGUES, sha256).exists()


def require_catalogue(home: NodeFolder, ledger: Standing, name: str) -> None:
    if not has_catalogue(home, ledger, name):
        raise UserError(f"This node has no catalogue of {name!r}, as after an upgrade or a restore. {_fix(name)}")


def _fix(name: str) -> str:
    return f"Read the dataset with: dopafed node update {name}"


def read_catalogue(home: NodeFolder, ledger: Standing, name: str) -> list[CataloguedImage]:
    """Return a dataset's current catalogue. It raises UserError if the node has none."""
    require_catalogue(home, ledger, name)
    content = home.stored(CATALOGUES, ledger.catalogues()[name], _fix(name))
    return Catalogue.checked(content, f"The catalogue of {name!r}").images


def keep_catalogue(home: NodeFolder, images: list[CataloguedImage]) -> str:
    """Store a catalogue, and return its hash."""
    return home.keep(CATALOGUES, Catalogue.model_construct(images=images).model_dump_json().encode())


def hashed_files(images: Sequence[CataloguedImage]) -> Iterator[tuple[Path, str]]:
    return ((Path(image.path), image.sha256) for image in images)


def headers_of(images: Sequence[CataloguedImage]) -> HeaderOf:
    headers = {Path(image.path): image.header for image in images if image.header}
    return lambda path: headers.get(path, NOT_DICOM)


def by_unit(images: Sequence[CataloguedImage], unit: Unit) -> list[list[int]]:
    """Return the places of each patient's images, or of each exam's, or each place alone.

    An image's own row says where it belongs. One without an id is alone even if the unit is the patient.
    """
    places: dict[object, list[int]] = defaultdict(list)
    for place, image in enumerate(images):
        owner: object = place
        if unit == "patient" and image.patient:
            owner = image.patient
        elif unit == "exam":
            owner = exam_key(image.row(), headers_of([image]))
        places[owner].append(place)
    return list(places.values())


def identities(images: Sequence[CataloguedImage], unit: Unit) -> list[str]:
    """Return, for each image, what its unit is known by: the patient's id, or the hash of the exam's or its pixels."""
    if unit == "patient":
        return [str(image.patient) for image in images]
    found = [""] * len(images)
    for places in by_unit(images, unit):
        identity = joint_hash(images[place].pixels for place in places)
        for place in places:
            found[place] = identity
    return found
