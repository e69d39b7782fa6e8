"""Using a finished model."""

import csv
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

from dopafed.attention import AttentionPictures
from dopafed_common.data.archive import archive_images, is_archive
from dopafed_common.data.files import files_under
from dopafed_common.data.limits import ImageError
from dopafed_common.errors import UserError, listed
from dopafed_common.models.backbone_files import BACKBONES
from dopafed_common.models.classifier import Classifier
from dopafed_common.models.machine import Machine
from dopafed_common.results.folder import MODEL, STUDENT

_ROWS_AT_ONCE = 64


def load_model(run_dir: str | os.PathLike[str], *, student: bool = False, device: str = "cpu") -> Classifier:
    """The model in a run folder. It has `classes`, and `predict(paths)` gives a probability for each.

    With `student`, or if the run has nothing else, it is the distilled student.
    """
    found = [path for name in (MODEL, STUDENT) if (path := Path(run_dir) / name).is_file()]
    if not found:
        raise UserError(f"{run_dir} has no {MODEL} and no {STUDENT}. Give the folder of a finished run.")
    if student and found[-1].name != STUDENT:
        raise UserError(f"{run_dir} has no student. Use its model, or make a run with --distill.")
    kept = Path(run_dir).resolve().parent.parent / BACKBONES  # Beside a node's runs.
    machine = Machine(device=device, backbones=kept if kept.is_dir() else None)
    return Classifier.open(found[-1] if student else found[0], machine)


def write_predictions(model: Classifier, paths: Sequence[Path], output: TextIO, attention: Path | None = None) -> None:
    """Write a CSV row for every readable image, and a picture in `attention`. Then name those that were not."""
    pictures = attention and AttentionPictures(model, attention)
    if missing := [str(path) for path in paths if not path.exists()]:
        raise listed("There is nothing at:", missing)
    files = [file for path in paths for file in _images_at(path)]
    if not files:
        raise UserError(f"There are no images in {', '.join(map(str, paths))}.")
    rows = csv.writer(output, lineterminator="\n")
    rows.writerow(["file", "label", *map(_as_text, model.classes)])
    problems: list[str] = []
    for start in range(0, len(files), _ROWS_AT_ONCE):
        batch = files[start : start + _ROWS_AT_ONCE]
        unreadable: dict[int, ImageError] = {}
        inputs = model.reader.read(batch, skip=unreadable.__setitem__)
        chances = model.classify(inputs)
        for place, (row, label) in enumerate(zip(chances, model.labels(chances), strict=True)):
            if place not in unreadable:
                rows.writerow([_as_text(str(batch[place])), _as_text(label), *(f"{chance:.6f}" for chance in row)])
                if pictures:
                    pictures.add(batch[place], inputs[place])
        problems += map(str, unreadable.values())
    if problems:
        raise listed("These files got no prediction:", problems)


def _images_at(path: Path) -> list[Path]:
    if is_archive(path):
        return [image for images in archive_images(path).values() for image in images]
    return files_under(path) if path.is_dir() else [path]


def _as_text(cell: str) -> str:
    """Keep a spreadsheet from running a cell as a formula."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r")) else cell
