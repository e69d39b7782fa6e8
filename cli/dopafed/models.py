"""Using a finished model."""

import csv
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

from dopafed_common.data.files import files_under
from dopafed_common.data.images import ImageError
from dopafed_common.errors import UserError, listed
from dopafed_common.models.classifier import Classifier
from dopafed_common.results.folder import MODEL

_ROWS_AT_ONCE = 64


def load_model(run_dir: str | os.PathLike[str], *, device: str = "cpu") -> Classifier:
    """The model in a run folder. It has `classes`, and `predict(paths)` gives a probability for each."""
    path = Path(run_dir) / MODEL
    if not path.is_file():
        raise UserError(f"{run_dir} has no {MODEL}. Give the folder of a finished run.")
    return Classifier.open(path, device)


def write_predictions(model: Classifier, paths: Sequence[Path], output: TextIO) -> None:
    """Write a CSV row for every readable image, and then name those that were not."""
    if missing := [str(path) for path in paths if not path.exists()]:
        raise listed("There is nothing at:", missing)
    files = [file for path in paths for file in (files_under(path) if path.is_dir() else [path])]
    if not files:
        raise UserError(f"There are no images in {', '.join(map(str, paths))}.")
    rows = csv.writer(output, lineterminator="\n")
    rows.writerow(["file", "label", *map(_as_text, model.classes)])
    problems: list[str] = []
    for start in range(0, len(files), _ROWS_AT_ONCE):
        batch = files[start : start + _ROWS_AT_ONCE]
        unreadable: dict[int, ImageError] = {}
        for place, row in enumerate(model.classify(model.reader.read(batch, skip=unreadable.__setitem__))):
            if place not in unreadable:
                label = model.classes[int(row.argmax())]
                rows.writerow([_as_text(str(batch[place])), _as_text(label), *(f"{chance:.6f}" for chance in row)])
        problems += map(str, unreadable.values())
    if problems:
        raise listed("These files got no prediction:", problems)


def _as_text(cell: str) -> str:
    """Keep a spreadsheet from running a cell as a formula."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r")) else cell
