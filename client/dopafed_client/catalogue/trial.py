"""Trying a study's examples before it is approved. A problem is told to the operator, and stops nothing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from dopafed_client.boundary.faults import DataAbsent, Presence
from dopafed_client.boundary.file_list import ApprovedFile, FileList
from dopafed_client.catalogue.selection import Selection, Skipped
from dopafed_client.catalogue.stored import CataloguedImage, hashed_files, stamp_of
from dopafed_common.data.files import content_hash, is_volume_file
from dopafed_common.data.inspection import TRIAL_SIZE
from dopafed_common.data.instances import Files
from dopafed_common.data.limits import ImageError
from dopafed_common.data.parallel import in_parallel
from dopafed_common.data.records import Record
from dopafed_common.display import CHECKING, Progress, silent
from dopafed_common.inputs.reader import Input
from dopafed_common.study.terms import Terms
from dopafed_common.tasks.task import Labels

Embed = Callable[[FileList, Progress], dict[str, str]]
"""It embeds some examples into the cache. It returns why each of the others failed, by its `first_path`."""


@dataclass(frozen=True)
class Trial:
    """The problems that a trial has found. Each is in words, by its example's `first_path`."""

    unreadable: dict[str, str]
    """These stay in the study, since a file that has gone or changed may be put back."""
    unembedded: dict[str, str]
    """The backbone fails on these. They leave the study, or the server could time it failing again and again."""
    cautions: list[str] = field(default_factory=list)
    """What the task says of the labels that were read from files."""

    def applied(self, selection: Selection) -> Selection:
        """Return the selection with these problems noted, and without the examples on which the backbone fails."""
        found = Selection(skipped=list(selection.skipped), notes=[*selection.notes, *self.cautions])
        for file, places in zip(selection.files, selection.places, strict=True):
            problem = self.unreadable.get(file.first_path) or self.unembedded.get(file.first_path)
            if problem:
                found.skipped.append(Skipped("unreadable", len(places), file.patient, problem))
            if file.first_path not in self.unembedded:
                found.files.append(file)
                found.places.append(places)
        return found


def try_examples(
    selection: Selection,
    images: Sequence[CataloguedImage],
    terms: Terms,
    embed: Embed | None = None,
    progress: Progress = silent,
) -> Trial:
    """Try what the catalogue cannot know: whether files have changed, and whether they fit the study's settings."""
    own = {
        file.first_path: [images[place] for place in places]
        for file, places in zip(selection.files, selection.places, strict=True)
    }

    kind, labels = terms.model.input, terms.model.task.labels
    inspected: dict[str, Record] = {}

    def unreadable_among(files: Sequence[ApprovedFile]) -> dict[str, str]:
        jobs = ((0, partial(_inspected, file, own[file.first_path], kind, labels, terms.classes)) for file in files)
        results, found = in_parallel(jobs, kind.per.threads), {}
        for done, (file, result) in enumerate(zip(files, results, strict=True), 1):
            progress(CHECKING, done, len(files))
            if isinstance(result, str):
                found[file.first_path] = result
            elif labels.are_masks:
                inspected[file.first_path] = result
        return found

    unreadable = unreadable_among(selection.files)
    targets = [tuple(map(int, np.ravel(file.target))) for file in selection.files if file.first_path in inspected]
    cautions = labels.cautions(list(inspected.values()), targets, terms.classes)
    readable = FileList(files=[file for file in selection.files if file.first_path not in unreadable])
    if embed is None or not _is_present(readable, images):  # The node waits for absent data, and embeds it then.
        return Trial(unreadable, {}, cautions)
    failed = embed(readable, progress)
    # A file may have failed because it has just gone.
    unreadable |= unreadable_among([file for file in readable.files if file.first_path in failed])
    return Trial(unreadable, {place: words for place, words in failed.items() if place not in unreadable}, cautions)


def _is_present(files: FileList, images: Sequence[CataloguedImage]) -> bool:
    try:
        Presence(files, lambda: hashed_files(images)).require()
    except DataAbsent:
        return False
    return True


def _inspected(
    file: ApprovedFile, images: Sequence[CataloguedImage], kind: Input, labels: Labels, classes: Sequence[str]
) -> Record | str:
    """Return an example as the task has inspected it, or its problem."""
    try:
        for image in images:
            if stamp_of(image.path) != image.stamp and content_hash(Path(image.path)) != image.sha256:
                return f"{image.path} has changed since the dataset was read."
        if _needs_decoding(images, kind):
            _try_decoding(file, kind)
        return labels.inspect(Record(file.source, ""), classes, kind.per)[0]
    except ImageError as error:
        return str(error)
    except Exception as error:  # The study will skip it too, and the approval must not depend on it.
        return f"{file.path} cannot be read: {error!r}"


def _needs_decoding(images: Sequence[CataloguedImage], kind: Input) -> bool:
    """Return whether an example could fail to decode, although the catalogue has decoded each of its files alone."""
    if kind.per.unit == "exam":  # Its files may not fit together.
        return True
    return any(is_volume_file(Path(image.path)) or (image.header and kind.ct_window) for image in images)


def _try_decoding(file: ApprovedFile, kind: Input) -> None:
    for source in kind.per.instance_sources(Files(file.source)):
        # A volume's file fails here if the study takes it for an image.
        if source.needs_trial(kind.ct_window) or is_volume_file(source.paths[0]):
            source.instances(kind.ct_window, TRIAL_SIZE)
