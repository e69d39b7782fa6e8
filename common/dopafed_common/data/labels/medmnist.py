"""The splits and labels of a MedMNIST file. Its classes are numbers, which aliases can name."""

import sys
from pathlib import Path

import numpy as np

from dopafed_common.data.archive import IMAGES, archive_images, archive_labels
from dopafed_common.data.headers import Headers
from dopafed_common.data.labels.dataset import FoundRows
from dopafed_common.data.limits import MAX_COLUMNS
from dopafed_common.data.records import SPLITS
from dopafed_common.data.rows import Layout, Row
from dopafed_common.errors import UserError


def from_archive(archive: Path, headers: Headers) -> FoundRows:
    found, widths = [], set()
    for name, paths in archive_images(archive).items():
        part = name.removesuffix(IMAGES)
        split = SPLITS.get(part)
        if split is None:
            raise UserError(f"{archive} has {name}, and {part!r} is none of train, val, test and public.")
        if split == "public" or not paths:
            found += [Row(path, "", split) for path in paths]
            continue
        labels = archive_labels(archive, f"{part}_labels")
        if labels is None or labels.ndim not in (1, 2) or len(labels) != len(paths) or labels.dtype.kind not in "biufU":
            raise UserError(f"{archive} needs {part}_labels, with a row for each of the {len(paths):,} in {name}.")
        if not 0 < labels.size // len(paths) <= MAX_COLUMNS:
            raise UserError(f"{archive} needs from 1 to {MAX_COLUMNS:,} columns in {part}_labels.")
        rows = labels.reshape(len(paths), -1).astype(np.uint8 if labels.dtype.kind == "b" else labels.dtype)
        widths.add(rows.shape[1])
        for path, row in zip(paths, rows, strict=True):
            # In words, since the findings are numbers too, and an alias of one must not change the marks.
            marks = tuple({0: "no", 1: "yes"}.get(cell) or sys.intern(str(cell)) for cell in row.tolist())
            found.append(Row(path, str(row[0]) if len(row) == 1 else marks, split))
    if not found or len(widths) > 1:
        raise UserError(
            f"{archive} is not a MedMNIST file: it needs train_images and train_labels, and other splits alike."
        )
    columns = [str(number) for width in widths if width > 1 for number in range(width)]
    layout = Layout(has_splits=True, finding_columns=columns, origins={"labels": "the file's arrays"})
    return FoundRows(archive, found, layout, [], ["Labels are the numbers in the file."], header=headers)
