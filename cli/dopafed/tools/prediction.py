"""Using a finished model."""

import csv
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np
from numpy.typing import NDArray

from dopafed.places import home_folder
from dopafed.tools.attention import PictureFolder
from dopafed_client.home.folder import FOLDER
from dopafed_common.data.archive import archive_images, is_archive, is_in_archive
from dopafed_common.data.files import walk
from dopafed_common.data.limits import ImageError
from dopafed_common.errors import UserError, listed
from dopafed_common.inputs.backbones.files import BACKBONES
from dopafed_common.inputs.machine import Machine
from dopafed_common.models.classifier import Classifier
from dopafed_common.results.folder import MODEL, STUDENT

_ROWS_AT_ONCE = 64
_FORMULA = re.compile(r"""^(?=[\t\r])|(?:^|(?<=[;\t\r\n]))(?=[\s"]*[-+=@\uff0d\uff0b\uff1d\uff20])""")


def load_model(run_dir: str | os.PathLike[str], *, student: bool = False, device: str = "cpu") -> Classifier:
    """The model in a run folder. It has `classes`, and `predict(paths)` gives a probability for each.

    With `student`, or if the run has nothing else, it is the distilled student.
    """
    # A node keeps the backbones that it cannot fetch beside its runs.
    stores = Path(run_dir).resolve().parent.parent / BACKBONES, home_folder(None) / FOLDER / BACKBONES
    machine = Machine(device=device, backbones=next((store for store in stores if store.is_dir()), None))
    return Classifier.open(model_path(Path(run_dir), student), machine)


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


def classified(model: Classifier, files: Iterable[Path]) -> Iterator[tuple[Path, Answer | ImageError]]:
    """A few at a time, so that memory does not grow with their number."""
    waiting = iter(files)
    while batch := list(itertools.islice(waiting, _ROWS_AT_ONCE)):
        unreadable: dict[int, ImageError] = {}
        inputs = model.reader.read(batch, skip=unreadable.__setitem__)
        probabilities = model.classify(inputs)
        for place, answer in enumerate(map(Answer, model.labels(probabilities), probabilities, inputs)):
            yield batch[place], unreadable.get(place, answer)


def write_predictions(model: Classifier, paths: Sequence[Path], output: TextIO, attention: Path | None = None) -> None:
    """Write a CSV row for every readable image, and a picture in `attention`. Then name those that were not."""
    pictures = attention and PictureFolder(model, attention)
    if missing := [str(path) for path in paths if not path.exists() and not is_in_archive(path)]:
        raise listed("There is nothing at:", missing)
    files = (file for path in paths for file in _images_at(path))
    if attention:  # The pictures may lie in a folder that is still to be read.
        files = (file for file in files if file.parent.resolve() != attention.resolve())
    if (first := next(files, None)) is None:
        raise UserError(f"There are no images in {', '.join(map(str, paths))}.")
    rows = csv.writer(output, lineterminator="\n")
    rows.writerow(["file", "label", *map(as_text, model.classes)])
    problems: list[str] = []
    for path, found in classified(model, itertools.chain([first], files)):
        if isinstance(found, ImageError):
            problems.append(str(found))
            continue
        rows.writerow([as_text(str(path)), as_text(found.label), *(f"{chance:.6f}" for chance in found.probabilities)])
        output.flush()
        if pictures:
            pictures.add(path, found.inputs)
    if problems:
        raise listed("These files got no prediction:", problems)


def _images_at(path: Path) -> Iterable[Path]:
    if is_archive(path):
        return itertools.chain(*archive_images(path).values())
    return map(Path, walk(path)) if path.is_dir() else [path]


def as_text(cell: str) -> str:
    """Keep a spreadsheet from running a cell as a formula, even one that cuts its rows at semicolons or tabs."""
    return _FORMULA.sub("'", cell)
