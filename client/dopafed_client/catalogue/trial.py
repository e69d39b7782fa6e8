"""Telling the operator which of a study's files will not be readable. Nothing here changes the study or stops it."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from dopafed_client.boundary.file_list import ApprovedFile
from dopafed_client.catalogue.selection import Selection, Skipped
from dopafed_client.catalogue.stored import CataloguedImage, stamp_of
from dopafed_common.data.files import content_hash, is_volume_file
from dopafed_common.data.limits import ImageError
from dopafed_common.data.parallel import in_parallel
from dopafed_common.data.pieces import Files, VolumePiece
from dopafed_common.data.records import Record
from dopafed_common.progress import CHECKING, Progress
from dopafed_common.study.terms import Terms

_TRIAL_SIZE = 16


def unreadable(
    selection: Selection, images: Sequence[CataloguedImage], terms: Terms, progress: Progress
) -> Iterator[Skipped]:
    """Try what the catalogue cannot know: whether files have changed, and whether they fit the study's settings."""
    examples = [
        (file, [images[place] for place in places])
        for file, places in zip(selection.files, selection.places, strict=True)
    ]
    jobs = ((0, partial(_problem, file, own, terms)) for file, own in examples)
    # Two volumes at once could take too much memory.
    problems = in_parallel(jobs, 1 if terms.model.input.per.has_several_views else None)
    for done, ((file, own), problem) in enumerate(zip(examples, problems, strict=True), 1):
        progress(CHECKING, done, len(examples))
        if problem:
            yield Skipped("unreadable", len(own), file.patient, problem)


def _problem(file: ApprovedFile, images: Sequence[CataloguedImage], terms: Terms) -> str | None:
    kind, task = terms.model.input, terms.model.task
    try:
        for image in images:
            if stamp_of(image.path) != image.stamp and content_hash(Path(image.path)) != image.sha256:
                return f"{image.path} has changed since the dataset was read."
        # The catalogue has decoded each file by itself, so a plain image needs no second trial.
        if any(image.header or is_volume_file(Path(image.path)) for image in images) or kind.per.has_several_views:
            _try_pieces(file, terms)
        if task.has_masks:
            task.examined(Record(file.source, ""), terms.classes, kind.per)
    except ImageError as error:
        return str(error)
    except Exception as error:  # The study will skip it too, and the approval must not depend on it.
        return f"{file.path} cannot be read: {error!r}"
    return None


def _try_pieces(file: ApprovedFile, terms: Terms) -> None:
    kind = terms.model.input
    is_misplaced_volume = not kind.per.has_several_views and is_volume_file(Path(file.path))
    if not (kind.per.has_several_views or kind.ct_window or is_misplaced_volume):
        return
    for piece in kind.per.pieces(Files(file.source)):
        is_new = isinstance(piece, VolumePiece) or (piece.takes_window and (kind.ct_window or piece.count > 1))
        if is_new or is_misplaced_volume:
            piece.views(kind.ct_window, _TRIAL_SIZE)
