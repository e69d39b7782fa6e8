"""`predict --attention`."""

import io
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dopafed_common.data.records import Source, place_of
from dopafed_common.errors import UserError
from dopafed_common.models.classifier import Classifier
from dopafed_common.reports.overlays import draw_attention
from dopafed_common.storage import write_whole


class PictureFolder:
    def __init__(self, student: Classifier, folder: Path) -> None:
        if not student.has_attention:
            raise UserError("This model is a cnn or an adapted one, which has no attention. Leave out --attention.")
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise UserError(f"{folder} is not an empty folder. Choose another --attention.")
        self._student = student
        self._folder = folder
        self._count = 0

    def add(self, source: Source, inputs: NDArray[np.float32]) -> None:
        """Write the next picture. Its name starts with its number, since images in two folders can share a name."""
        self._count += 1
        content = io.BytesIO()
        draw_attention(self._student, source, inputs).save(content, "PNG")
        write_whole(self._folder / f"{self._count:04}-{place_of(source).stem[:50]}.png", content.getvalue())
