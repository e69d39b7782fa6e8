"""Examples without labels: a server's public ones, and those that a model is asked about."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from dopafed_common.data.archive import archive_images, is_archive
from dopafed_common.data.cells.meanings import Meanings
from dopafed_common.data.files import TABLES
from dopafed_common.data.labels.dataset import FoundRows
from dopafed_common.data.labels.folders import has_split_folders, without_labels
from dopafed_common.data.labels.table import from_table
from dopafed_common.data.limits import ImageError
from dopafed_common.data.listing import Listing, label_file, listing_of, read_listing
from dopafed_common.data.per import IMAGE, IMAGES, Scope
from dopafed_common.data.reading import AS_FOUND, NONE, Reading
from dopafed_common.data.sources import Exam, Source
from dopafed_common.errors import UserError

_EACH_BY_ITSELF = AS_FOUND.without_patients().model_copy(update={"exam_column": NONE})


def read_pool(data: Path, scope: Scope = IMAGES) -> list[Source]:
    """The public split of a labelled dataset, or everything in a folder. Labels are never returned.

    Pictures that lie in the folder itself are each an exam, and so is each folder in it.
    """
    if data.is_dir() and not label_file(data) and not has_split_folders(data):
        found = without_labels([data])
        rows = [replace(row, folder=None) if row.path.parent == data else row for row in found.rows]
        listing = _listing(replace(found, rows=rows), _EACH_BY_ITSELF, scope)
    else:
        listing = read_listing(data, (scope.per or IMAGE).for_scoring(AS_FOUND), scope=scope)
    records = listing.split("public")
    if not records:
        raise UserError(f"{data} has no public images. Where there are splits, only the split 'public' counts.")
    return [record.path for record in records]


def unlabelled(paths: Sequence[Path], reading: Reading, scope: Scope) -> list[Listing]:
    """Files, folders and archives, and label files for their rows alone. Files of one folder stay together."""
    listings, plain = [], []
    for path in (Path(os.path.abspath(path)) for path in paths):
        if is_archive(path):
            plain += [image for images in archive_images(path).values() for image in images]
        elif (table := label_file(path)) and table.suffix.lower() in TABLES:
            listings.append(_listing(from_table(table, reading, None), reading, scope))
        else:
            plain.append(path)
    by_folder = _EACH_BY_ITSELF.model_copy(update={"series_aliases": reading.series_aliases})
    return listings + ([_listing(without_labels(plain), by_folder, scope)] if plain else [])


def one_exam(paths: Sequence[Path], scope: Scope) -> Exam:
    """All that the study would use of these files and folders."""
    found = without_labels([Path(os.path.abspath(path)) for path in paths]) if paths else None
    files = _listing(found, _EACH_BY_ITSELF, replace(scope, per=IMAGE)).files if found else []
    if not files:
        raise ImageError(f"There are no images for this model in {', '.join(map(str, paths)) or 'an empty list'}.")
    return Exam(str(paths[0]), tuple(sorted(files)))


def _listing(found: FoundRows, reading: Reading, scope: Scope) -> Listing:
    rows = [replace(row, split="public") for row in found.rows]
    public = replace(found, rows=rows, layout=found.layout.model_copy(update={"has_splits": True}))
    return listing_of(public, reading, scope, Meanings({}, None, None))
