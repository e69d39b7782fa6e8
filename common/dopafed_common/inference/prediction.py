"""Using a finished model."""

import csv
import itertools
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np
from numpy.typing import NDArray

from dopafed_common.data.example_types import IMAGES, Scope
from dopafed_common.data.files import archive_images, is_archive, is_in_archive, iter_files
from dopafed_common.data.instances import Files, Instance
from dopafed_common.data.limits import ImageError
from dopafed_common.data.listing import left_out_words, unlabelled
from dopafed_common.data.parallel import in_parallel
from dopafed_common.data.read_options import AS_FOUND, ReadOptions
from dopafed_common.data.records import Source, files_of, place_of
from dopafed_common.display import as_text, harmless
from dopafed_common.errors import UserError, listed
from dopafed_common.inference.attention import PictureFolder
from dopafed_common.inference.importance import most_important
from dopafed_common.inputs.backbones.files import BACKBONES
from dopafed_common.inputs.machine import Machine
from dopafed_common.models.classifier import Classifier
from dopafed_common.places import NODE_FOLDER, home_folder
from dopafed_common.reports.folder import MODEL, STUDENT


def load_model(run_dir: str | os.PathLike[str], *, student: bool = False, device: str = "cpu") -> Classifier:
    """The model in a run folder. It has `classes`, and `predict(paths)` gives a probability for each.

    With `student`, or if the run has nothing else, it is the distilled student.
    """
    return Classifier.open(model_path(Path(run_dir), student), machine_beside(Path(run_dir), device))


def machine_beside(run_dir: Path, device: str = "cpu") -> Machine:
    """A node keeps the backbones that it cannot fetch beside its runs."""
    stores = run_dir.resolve().parent.parent / BACKBONES, home_folder(None) / NODE_FOLDER / BACKBONES
    return Machine(device=device, backbones=next((store for store in stores if store.is_dir()), None))


def model_path(run_dir: Path, student: bool = False) -> Path:
    found = [path for name in (MODEL, STUDENT) if (path := run_dir / name).is_file()]
    if not found:
        raise UserError(f"{run_dir} has no {MODEL} and no {STUDENT}. Give the folder of a finished run.")
    if student and found[-1].name != STUDENT:
        raise UserError(f"{run_dir} has no student. Use its model, or make a run with --distill.")
    return found[-1] if student else found[0]


class Answer(NamedTuple):
    label: str
    probabilities: NDArray[np.float32]
    inputs: NDArray[np.float32]
    view: Instance | None
    """The image or slice of an exam that mattered most."""
    warning: str
    """Why the example is outside the model's domain, if it is. The rest is then not to be relied on."""


def answer_for(model: Classifier, files: Files, views: Sequence[Instance]) -> Answer:
    rows = model.inputs_of(views)
    inputs = model.spec.input.pooling.pool(rows)
    probabilities = model.classify(inputs[None])
    view = most_important(model, views, rows) if model.spec.input.per.unit == "exam" else None
    warning = model.warning_for(files, views, inputs)
    return Answer(model.labels(probabilities)[0], probabilities[0], inputs, view, warning)


def _answers(model: Classifier, sources: Iterable[Source]) -> Iterator[tuple[Source, Answer | ImageError]]:
    """Answer for one example after another. Images are decoded a little ahead, on several threads."""
    reader = model.reader

    def decoded(files: Files) -> tuple[Files, list[Instance] | ImageError]:
        try:
            return files, reader.kind.instances(files)
        except ImageError as error:
            return files, ImageError(str(error))  # Without the traceback, which holds the file.

    jobs = ((_bytes_held(model, source), partial(decoded, Files(source))) for source in sources)
    for files, views in in_parallel(jobs, model.spec.input.per.threads):
        try:
            yield files.source, views if isinstance(views, ImageError) else answer_for(model, files, views)
        except ImageError as error:
            yield files.source, ImageError(str(error))


def _bytes_held(model: Classifier, source: Source) -> int:
    size = 12 * model.spec.image_size**2
    with suppress(OSError):
        size += files_of(source)[0].stat().st_size
    return size


def write_predictions(
    model: Classifier,
    paths: Sequence[Path],
    output: TextIO,
    attention: Path | None = None,
    reading: ReadOptions = AS_FOUND,
    always_answer: bool = False,
) -> int:
    """Write a CSV row for every readable example, and a picture in `attention`. Then name those that were not.

    Return how many rows have a warning. Those have no answer, unless `always_answer` is set.
    """
    pictures, by_exam = attention and PictureFolder(model, attention), model.spec.input.per.unit == "exam"
    problems: list[str] = []
    sources = sources_at(paths, reading, model.spec.scope, problems)
    if attention:  # The pictures may lie in a folder that is still to be read.
        sources = (one for one in sources if files_of(one)[0].parent.resolve() != attention.resolve())
    first = next(sources, None)
    if first is None:
        raise listed(f"There are no images in {', '.join(map(str, paths))}.", problems)
    rows, warned = csv.writer(output, lineterminator="\n"), 0
    rows.writerow(["file", "label", *map(as_text, model.classes), *["exam", "most_important"] * by_exam, "warning"])
    for source, found in _answers(model, itertools.chain([first], sources)):
        if isinstance(found, ImageError):
            problems.append(str(found))
            continue
        warned += bool(found.warning)
        label, figures, view = "", [""] * len(model.classes), ""
        if always_answer or not found.warning:
            label = found.label if re.fullmatch(r"-[0-9.]+", found.label) else as_text(found.label)
            figures = list(map(model.task.written, model.task.answers(found.probabilities.astype(float))))
            view = found.view.name if found.view else ""
            if pictures:
                pictures.add(source, found.inputs)
        texts = [*[source.name, view] * by_exam, found.warning]
        rows.writerow([as_text(str(place_of(source))), label, *figures, *map(as_text, texts)])
        output.flush()
    if problems:
        raise listed("These files got no prediction:", problems)
    return warned


def sources_at(paths: Sequence[Path], reading: ReadOptions, scope: Scope, problems: list[str]) -> Iterator[Source]:
    """Plain images need no list, so their rows begin at once."""
    missing = [str(path) for path in paths if not path.exists() and not is_in_archive(path)]
    if missing:
        raise listed("There is nothing at:", missing)
    if scope == IMAGES:
        yield from (file for path in paths for file in _images_at(path))
        return
    for listing in unlabelled(paths, reading, scope):
        for words in left_out_words(listing):
            print(harmless(words), file=sys.stderr)
        problems += listing.problems
        yield from (record.path for record in listing.records)


def _images_at(path: Path) -> Iterable[Path]:
    if is_archive(path):
        return itertools.chain(*archive_images(path).values())
    return map(Path, iter_files(path)) if path.is_dir() else [path]
