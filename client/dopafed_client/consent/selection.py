"""Choosing the files of a study. Whether an image is left out follows from that image alone, and stops nothing."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from dopafed_client.boundary.file_list import ApprovedFile, FileList, Part, stored_label
from dopafed_common.data.groups import group_names, groups_of
from dopafed_common.data.inspection import Inspected, inspect
from dopafed_common.data.limits import ImageError
from dopafed_common.data.records import Listing, Record
from dopafed_common.data.sources import Source, files_of, masks_of, place_of
from dopafed_common.inputs.kinds import Input
from dopafed_common.privacy.assignment import is_held_out
from dopafed_common.privacy.stage import Unit
from dopafed_common.progress import Progress, silent
from dopafed_common.study.terms import Terms

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Selection:
    files: FileList
    skipped: int
    """How many images were left out."""
    problems: list[str]
    """For the operator alone."""


def select_files(listing: Listing, terms: Terms, key: bytes, progress: Progress = silent) -> Selection:
    uses_all = terms.evaluation or not (terms.trains or terms.distillation)
    wanted = listing.split("train") + (listing.split("test") if uses_all and listing.has_splits else [])
    records, problems = _of_the_classes(wanted, terms)
    problems += listing.problems
    targets = terms.model.task.targets(records, terms.classes, listing.source)
    inspected = _inspected([record.path for record in records], terms.model.input, progress)
    files, pictures = [], []
    for record, target, (found, plain) in zip(records, targets, inspected, strict=True):
        if isinstance(found, ImageError) or isinstance(plain, ImageError):
            problems.append(str(found if isinstance(found, ImageError) else plain))
            continue
        try:
            masks = masks_of(terms.model.task.examined(record, terms.classes, terms.model.input.per).path)
        except ImageError as error:
            problems.append(str(error))
            continue
        pictures.append(plain.pieces if plain.files else (plain.pixels,))
        held_out = bool(terms.validation or (terms.evaluation and record.split == "test"))
        if terms.evaluation and not (listing.has_splits or terms.validation):
            held_out = is_held_out(record.patient or plain.pixels, key, terms.evaluation.held_out)
        files.append(
            ApprovedFile(
                path=str(place_of(record.path)),
                sha256=found.sha256,
                pixels=plain.pixels,
                label=stored_label(target),
                patient=record.patient,
                held_out=held_out,
                parts=_parts(record.path, plain),
                masks=masks,
                groups=groups_of(record, terms.columns),
            )
        )
    chosen = FileList(files=files)
    for place, (name, column) in enumerate(terms.columns.items()):
        if others := sum(file.groups[place] == len(group_names(column)) - 1 for file in files):
            log.warning(
                "In the column %s, %d examples fall under 'other'. The server is told only by the noisy sums.",
                name,
                others,
            )
    _report_duplicates(chosen, pictures, terms.privacy.unit)
    if terms.evaluation and not any(file.held_out for file in files):
        cause = "No image of the split 'test' is used" if listing.has_splits else "By chance, no patient is held out"
        log.warning("%s, so this hospital adds only noise to the study's scores.", cause)
    return Selection(chosen, len(wanted) - len(files) + len(listing.faulty), problems)


def _parts(source: Source, found: Inspected) -> tuple[Part, ...]:
    files = zip(files_of(source), found.files, strict=True) if len(found.files) > 1 else ()
    return tuple(Part(str(path), one.sha256, one.pixels) for path, one in files)


def _of_the_classes(records: Sequence[Record], terms: Terms) -> tuple[list[Record], list[str]]:
    """The records whose labels the study has, and a problem for each other label."""
    examples = {record.label: record for record in records}
    unknown = {label: terms.model.task.unknown([record], terms.classes) for label, record in examples.items()}
    counts = Counter(name for record in records for name in unknown[record.label])
    nothing = terms.model.task.words.pass_over
    problems = [
        f"the label {name!r}, on {count:,} of the images, is not among the study's classes; give it a meaning with "
        f"--alias '{name}=CLASS', or pass over it with --alias '{name}={nothing}'"
        for name, count in counts.most_common()
    ]
    return [record for record in records if not unknown[record.label]], problems


def _inspected(
    paths: Sequence[Source], kind: Input, progress: Progress
) -> Iterator[tuple[Inspected | ImageError, Inspected | ImageError]]:
    """Each image in the study's window, and without it.

    A picture is known by the second, since the server could choose a window in which two patients' pictures are equal.
    """
    found = list(inspect(paths, kind.ct_window, progress, kind.per))
    changed = [
        place
        for place, one in enumerate(found)
        if kind.ct_window and isinstance(one, Inspected) and one.is_ct and not one.files  # An exam's is plain already.
    ]
    plain = dict(zip(changed, inspect([paths[place] for place in changed]), strict=True))
    return ((one, plain.get(place, one)) for place, one in enumerate(found))


def _report_duplicates(chosen: FileList, pictures: Sequence[Sequence[str]], unit: Unit) -> None:
    # They are kept: dropping one would let one patient's records decide whether another's are used.
    first: dict[str, tuple[int, str]] = {}
    holders: dict[str, dict[int, str]] = defaultdict(dict)
    for group, places in enumerate(chosen.groups(unit)):
        for path, picture in ((chosen.files[place].path, one) for place in places for one in pictures[place]):
            other, twin = first.setdefault(picture, (group, path))
            if other != group:
                holders[picture] |= {other: twin, group: path}
    if shared := [list(paths.values()) for paths in holders.values()]:
        log.warning(
            "Identical pictures count as different %ss, which protects them less: %s (%d such sets). All are kept.",
            unit,
            " = ".join(Path(path).name for path in shared[0][:3]),
            len(shared),
        )
