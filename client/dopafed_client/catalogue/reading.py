"""Reading a dataset into a catalogue. This is strict: any problem stops it, since no study may be stopped later."""

import functools
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dopafed_client.boundary.pseudonyms import keyed_hash
from dopafed_client.catalogue.stored import CataloguedImage, by_unit, stamp_of
from dopafed_common.data.example_types import EXAM, IMAGE, SLIDE, VOLUME, Scope, example_type_named
from dopafed_common.data.files import content_hash, is_volume_file
from dopafed_common.data.headers import NOT_DICOM, PATIENT_FIELDS, Header, Headers, read_header
from dopafed_common.data.identity import is_placeholder
from dopafed_common.data.inspection import FIX_FILES, Inspected, inspect_files
from dopafed_common.data.instances import Files
from dopafed_common.data.limits import ImageError
from dopafed_common.data.listing import Listing, list_examples, require_no_problems
from dopafed_common.data.masks.canvas import canvas_of
from dopafed_common.data.masks.finding import has_masks
from dopafed_common.data.read_options import ReadOptions
from dopafed_common.data.records import Row, joint_hash
from dopafed_common.data.slide_formats import is_slide_file
from dopafed_common.display import Progress
from dopafed_common.errors import UserError, listed
from dopafed_common.tasks.table import named_task

# The identity check only compares these, so the catalogue keeps keyed hashes of them.
_PERSONAL_FIELDS = ("birth_date", "sex", "patient_name", "other_id")
_HASHED = "\0"


class KnownFiles:
    """What the last catalogue says of the files, as far as it still holds."""

    def __init__(self, earlier: Sequence[CataloguedImage], options: ReadOptions, key: bytes) -> None:
        self._by_path = {image.path: image for image in earlier}
        self._by_content = {image.sha256: image for image in earlier}
        self._key = key
        id_field = PATIENT_FIELDS.get(options.patient_field or "")
        self._hashed_fields = [field for field in _PERSONAL_FIELDS if field != id_field]
        # Each file's stamp is taken once, and before it is read, so a change meanwhile shows at the next update.
        self.stamp = functools.cache(stamp_of)

    def unchanged(self, path: str) -> CataloguedImage | None:
        """Return the earlier image at a path, if its file has not been touched since."""
        image = self._by_path.get(path)
        return image if image and image.stamp == self.stamp(path) else None

    def same_content(self, path: str) -> CataloguedImage | None:
        """Return the earlier image that a file is, even if it has been renamed or copied since."""
        if not self._by_path:
            return None
        try:
            return self.unchanged(path) or self._by_content.get(content_hash(Path(path)))
        except ImageError:
            return None

    def header(self, path: Path) -> Header:
        """Return a file's DICOM header without its personal fields, from the last catalogue if possible."""
        image = self.unchanged(str(path))
        if image:
            return image.header or NOT_DICOM
        return self.without_personal_fields(read_header(path))

    def without_personal_fields(self, header: Header) -> Header:
        """Return a header with keyed hashes in place of its personal fields."""
        if header is NOT_DICOM:
            return header
        hashed: dict[str, Any] = {field: self._hashed(getattr(header, field)) for field in self._hashed_fields}
        return header._replace(**hashed)

    def _hashed(self, value: str) -> str:
        if value.startswith(_HASHED):
            return value
        return "" if is_placeholder(value) else _HASHED + keyed_hash(self._key, "header", value)


def with_its_task(
    data: Path, options: ReadOptions, task: str | None, per: str | None, unit: str | None
) -> tuple[Listing, ReadOptions]:
    """Read a new dataset. Data that is no classes and has masks is for segmentation, even if nobody says so."""
    options = options.model_copy(update={"task": task if named_task(task) else None})
    try:
        return read_dataset(data, options, per, unit), options
    except UserError:
        if task is not None or not has_masks(data, options, Scope(example_type_named(per))):
            raise
    options = options.model_copy(update={"task": "segmentation"})
    return read_dataset(data, options, per, unit), options


def read_dataset(
    data: Path, options: ReadOptions, per: str | None, unit: str | None, known: KnownFiles | None = None
) -> Listing:
    """List a dataset with no study in view. The listing may have problems."""
    task, scope = named_task(options.task), Scope(example_type_named(per))
    headers = Headers(known.header if known else None)
    if task:
        listing = task.labels.list_examples(data, options, None, scope, headers=headers)
    else:
        listing = list_examples(data, options, scope=scope, headers=headers)
    if unit == "exam" and listing.per == IMAGE.name:
        return read_dataset(data, options, EXAM.name, unit, known)
    return listing


def require_unambiguous(listing: Listing) -> None:
    """Raise a UserError if the listing has problems, or if a few records would decide how the others are read."""
    require_no_problems(listing)
    if listing.ambiguities:
        raise listed(
            f"In {listing.source}, a few records would decide how all the others are read:", listing.ambiguities
        )


def catalogued(listing: Listing, known: KnownFiles, progress: Progress) -> list[CataloguedImage]:
    """Decode each file that is not known yet, or name all that cannot be read. The public split is not kept."""
    rows = [row for row in listing.rows if row.split != "public"]
    paths = [str(row.path) for row in rows]
    stamps = list(map(known.stamp, paths))
    earlier = _without_changed_slides(rows, list(map(known.same_content, paths)), listing)
    decoded = inspect_files([row.path for row, image in zip(rows, earlier, strict=True) if image is None], progress)
    mask_hash = functools.cache(content_hash)
    images, problems = [], []
    for row, path, stamp, image in zip(rows, paths, stamps, earlier, strict=True):
        start = time.monotonic()
        found = image or next(decoded)
        seconds = time.monotonic() - start
        try:
            if isinstance(found, ImageError):
                raise found
            masks = tuple(mask._replace(sha256=mask_hash(Path(mask.path))) for mask in row.masks)
            slices = found.slices if isinstance(found, CataloguedImage) else _slices(row.path, found)
        except ImageError as error:
            problems.append(str(error))
            continue
        seconds = found.seconds if isinstance(found, CataloguedImage) else round(seconds + found.further_seconds, 6)
        header = image.header if image else known.without_personal_fields(listing.header(row.path))
        images.append(
            CataloguedImage(
                path,
                stamp,
                found.sha256,
                found.pixels,
                found.is_blank,
                None if header is NOT_DICOM else header,
                row.patient,
                row.split,
                row.cells,
                row.repeats,
                row.line,
                row.exam,
                row.folder,
                row.details,
                masks,
                slices,
                seconds,
                row.channels,
            )
        )
    next(decoded, None)  # This lets it report that it has finished.
    if problems:
        raise listed(FIX_FILES, problems)
    return images


def _without_changed_slides(
    rows: Sequence[Row], earlier: Sequence[CataloguedImage | None], listing: Listing
) -> list[CataloguedImage | None]:
    """Forget what is known of a DICOM slide that has gained or lost a level, since its levels are read together."""
    levels: dict[tuple[str, str], list[int]] = defaultdict(list)
    for place, row in enumerate(rows):
        header = listing.header(row.path)
        if header.modality == "SM":
            levels[header.patient, header.series].append(place)
    known = list(earlier)
    for places in levels.values():
        images = [earlier[place] for place in places]
        # Only one level has the slide's size and the hash of its pixels.
        if not (all(images) and any(image and image.pixels != image.sha256 for image in images)):
            for place in places:
                known[place] = None
    return known


def as_compared(images: Sequence[CataloguedImage], per: str) -> Sequence[CataloguedImage]:
    """Return the images that the identity check compares. A folder of ready tiles is one, as slides share tiles."""
    if per != SLIDE.name:
        return images
    compared = []
    for places in by_unit(images, "exam"):
        own = [images[place] for place in places if not images[place].is_blank]
        if own and not is_slide_file(Path(own[0].path)):
            own = [own[0]._replace(pixels=joint_hash(image.pixels for image in own))]
        compared += own
    return compared


def _slices(path: Path, inspected: Inspected) -> int:
    if inspected.squares:
        return inspected.squares
    if not is_volume_file(path):
        return inspected.frames
    files = Files(path)
    return sum(canvas_of(files, volume).shape[0] for volume in VOLUME.instance_sources(files))
