"""What may be right or wrong about a dataset, so that only its owner can tell."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice

from dopafed_common.data.decoding.pixels import CtWindow
from dopafed_common.data.example_types import EXAMPLE_TYPES
from dopafed_common.data.files import is_archive, iter_files
from dopafed_common.data.inspection import Inspected
from dopafed_common.data.listing import Listing
from dopafed_common.data.records import Source
from dopafed_common.errors import UserError

_SHOWN, _SERIES_SHOWN, _MAX_UNLISTED = 3, 20, 10_003


def some(names: Sequence[object], shown: int = _SHOWN) -> str:
    more = f", and {len(names) - shown:,} more" if len(names) > shown else ""
    return "; ".join(map(str, names[:shown])) + more


def remarks_on_patients(listing: Listing, patients: set[str]) -> Iterator[str]:
    count, unit = sum(record.patient is not None for record in listing.records), EXAMPLE_TYPES[listing.per].unit
    if not listing.has_patients:
        yield f"There are no patient ids, so a study can protect only single {unit}s."
    elif len(patients) == 1 < count:
        yield f"All {unit}s have one patient id, so they would count as one patient. Was it replaced in the export?"
    elif len(patients) == count > 1:
        yield f"No patient has two {unit}s. If the export gave each {unit} a new id, only {unit}s are protected."


def marks_of(found: Inspected) -> dict[str, bool]:
    return {
        "blank": found.is_blank,
        "faint": found.is_faint,
        "frames": found.frames > 1,
        "ct": found.is_ct,
        "unused": found.unused > 0,
    }


def remarks_on_files(listing: Listing, marked: Mapping[str, list[Source]], window: CtWindow | None) -> Iterator[str]:
    own_scale = EXAMPLE_TYPES[listing.per].wording.own_scale
    headings = {
        "blank": "Of one colour throughout",
        "faint": "Nearly black or nearly white, which a wrong window, table or bit depth can cause",
        "frames": "With several frames, of which one is used (DICOM's middle one, otherwise the first)",
        "ct": "CT in the study's window" if window else f"CT, each in its {own_scale} since no CT window is set",
        "unused": "With pictures that are no part of a volume, and are used only with --per exam",
    }
    for mark, heading in headings.items():
        paths = marked.get(mark)
        if paths:
            yield f"{heading}: {some(paths)}."
    series = listing.series
    if len(series) > 1:
        kinds = [f"{name} ({count:,} files)" for name, count in sorted(series.items(), key=lambda item: -item[1])]
        yield f"DICOM series, among which --modality, --body-part and --series choose: {some(kinds, _SERIES_SHOWN)}."
    if window and not marked.get("ct"):
        yield "The CT window changes nothing here: it applies only to DICOM files of the modality CT, and to NIfTI."
    if listing.ignored:
        yield f"Left out by an alias: {some(listing.ignored)}."
    if listing.source.is_file() and not is_archive(listing.source):
        listed = {str(path) for path in chain(listing.every_file, listing.masks, *listing.left_out.values())}
        try:
            # A label file may lie in a home folder, which is not worth searching whole.
            unlisted = list(
                islice((path for path in iter_files(listing.source.parent) if path not in listed), _MAX_UNLISTED)
            )
        except UserError as error:
            yield str(error)
        else:
            if unlisted:
                at_least = " at least" * (len(unlisted) == _MAX_UNLISTED)
                yield f"Beside the label file but not in it, and so not used: {some(unlisted)}{at_least}."
