"""Pictures of where a student looks."""

import io
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dopafed_common.data.files import read_file
from dopafed_common.data.images import decode, in_colour
from dopafed_common.errors import UserError
from dopafed_common.models.classifier import Classifier
from dopafed_common.storage import write_whole

_SIDE = 384
_HEAT = np.array([1.0, 0.85, 0.0], dtype=np.float32)
# The picture stays pale unless some cell has this many times an even share, so that even attention looks even.
_FULL_HEAT = 2.0


class AttentionPictures:
    def __init__(self, student: Classifier, folder: Path) -> None:
        if not student.has_attention:
            raise UserError("This student is a cnn, which has no attention. Leave out --attention.")
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise UserError(f"{folder} is not an empty folder. Choose another --attention.")
        self._student = student
        self._folder = folder
        self._count = 0

    def add(self, path: Path, inputs: NDArray[np.float32]) -> None:
        """Write the next picture. Its name starts with its number, since images in two folders can share a name."""
        self._count += 1
        content = io.BytesIO()
        image = in_colour(decode(read_file(path), str(path), self._student.spec.ct_window).pixels)
        picture(image, self._student.attention(inputs[None])[0]).save(content, "PNG")
        write_whole(self._folder / f"{self._count:04}-{path.stem[:50]}.png", content.getvalue())


def picture(image: NDArray[np.float32], shares: NDArray[np.float32]) -> Image.Image:
    """The image, and beside it a dimmed grey copy that is yellow where the attention is above an even share."""
    height, width = (max(1, round(_SIDE * length / max(image.shape[:2]))) for length in image.shape[:2])
    plain = Image.fromarray(_bytes(image)).resize((width, height), Image.Resampling.BICUBIC)
    above = shares * shares.size - 1
    heat = Image.fromarray(above / max(float(above.max()), _FULL_HEAT - 1))
    cover = 0.75 * np.asarray(heat.resize((width, height), Image.Resampling.BILINEAR)).clip(0, 1)[..., None]
    grey = 0.7 * np.asarray(plain.convert("L"), dtype=np.float32)[..., None] / 255
    return Image.fromarray(np.concatenate([np.asarray(plain), _bytes(grey + cover * (_HEAT - grey))], axis=1))


def _bytes(pixels: NDArray[np.floating]) -> NDArray[np.uint8]:
    return np.rint(255 * pixels).astype(np.uint8)
