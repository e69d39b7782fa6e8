"""What may be right or wrong about a dataset, so that only its owner can tell."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path

from dopafed_common.data.archive import is_archive
from dopafed_common.data.decoding.picture import CtWindow
from dopafed_common.data.files import walk
from dopafed_common.data.records import Listing
from dopafed_common.errors import UserError

_SHOWN, _MOST_UNLISTED = 3, 10_003


def some(names: Sequence[object]) -> str:
    more = f", and {len(names) - _SHOWN:,} more" if len(names) > _SHOWN else ""
    return "; ".join(map(str, names[:_SHOWN])) + more


def remarks_on_patients(listing: Listing, patients: set[str]) -> Iterator[str]:
    images = sum(record.patient is not None for record in listing.records)
    if not listing.has_patients:
        yield "There are no patient ids, so a study can protect only single images."
    elif len(patients) == 1 < images:
        yield "All images have one patient id, so they would count as one patient. Was it replaced in the export?"
    elif len(patients) == images > 1:
        yield "No patient has two images. If the export gave each image a new id, only images are protected."


def remarks_on_files(listing: Listing, marked: Mapping[str, list[Path]], window: CtWindow | None) -> Iterator[str]:
    headings = {
        "blank": "Of one colour throughout",
        "frames": "With several frames, of which one is used (DICOM's middle one, otherwise the first)",
        "ct": "CT in the study's window" if window else "CT, each in its own window since no CT window is set",
    }
    for mark, heading in headings.items():
        if paths := marked.get(mark):
            yield f"{heading}: {some(paths)}."
    if window and not marked.get("ct"):
        yield "The CT window changes nothing here: it applies only to DICOM files of the modality CT."
    if listing.ignored:
        yield f"Left out by an alias: {some(listing.ignored)}."
    if listing.source.is_file() and not is_archive(listing.source):
        listed = {str(path) for path in (*(r.path for r in listing.records), *listing.faulty, *listing.ignored)}
        try:
            # A label file may lie in a home folder, which is not worth searching whole.
            unlisted = list(
                islice((path for path in walk(listing.source.parent) if path not in listed), _MOST_UNLISTED)
            )
        except UserError as error:
            yield str(error)
        else:
            if unlisted:
                at_least = " at least" * (len(unlisted) == _MOST_UNLISTED)
                yield f"Beside the label file but not in it, and so not used: {some(unlisted)}{at_least}."
