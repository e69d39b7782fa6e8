"""Pictures with their structures outlined."""

import base64
import io
import itertools
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from dopafed_common.data.masks.canvas import Canvas
from dopafed_common.data.masks.structures import Flags
from dopafed_common.inputs.scans import Scan
from dopafed_common.models.classifier import Classifier
from dopafed_common.reports.attention import SHOWN
from dopafed_common.reports.pictures import AttentionPicture, AttentionPictures
from dopafed_common.tasks.overlaps import dice
from dopafed_common.tasks.surfaces import agreement

_COLOURS = {
    "yellow": (255, 225, 0),
    "cyan": (0, 230, 255),
    "green": (40, 255, 90),
    "pink": (255, 90, 220),
    "orange": (255, 140, 0),
    "blue": (70, 110, 255),
}
_SIDE = 320


def legend(structures: Sequence[str]) -> str:
    return ", ".join(f"{name} in {colour}" for name, colour in zip(structures, itertools.cycle(_COLOURS)))


def fullest(flags: Flags) -> int:
    """The slice with most of the structures, or else the middle one."""
    sizes = [np.count_nonzero(one) for one in flags]
    return int(np.argmax(sizes)) if any(sizes) else len(flags) // 2


def overlay(canvas: Canvas, pixels: NDArray[np.float32], flags: Flags, number: int, side: int = _SIDE) -> Image.Image:
    """One of a canvas's slices, in its true proportions. `pixels` are as a network sees them."""
    own = pixels[int(canvas.edges[number : number + 2].mean() * len(pixels))]
    lengths = np.multiply(canvas.shape, canvas.spacing or 1)[:0:-1]
    width, height = (max(1, round(side * length / lengths.max())) for length in lengths)
    seen = np.broadcast_to(np.rint(255 * own).astype(np.uint8), (3, *own.shape[1:])).transpose(1, 2, 0)
    picture = np.array(Image.fromarray(np.ascontiguousarray(seen)).resize((width, height), Image.Resampling.BICUBIC))
    marks = np.asarray(
        Image.fromarray(flags[number].astype(np.int32)).resize((width, height), Image.Resampling.NEAREST)
    )
    for place, colour in zip(range(int(marks.max()).bit_length()), itertools.cycle(_COLOURS.values())):
        inside = marks >> place & 1 == 1
        picture[inside & ~ndimage.binary_erosion(inside, iterations=2)] = colour
    return Image.fromarray(picture)


def outline_pictures(model: Classifier, test: Iterable[Scan]) -> AttentionPictures | None:
    pictures = []
    for scan in itertools.islice(test, SHOWN):
        said, number = model.network.outline(scan), fullest(scan.truth)
        pair = np.hstack([np.asarray(overlay(scan.canvas, scan.pixels, flags, number)) for flags in (scan.truth, said)])
        Image.fromarray(pair).save(content := io.BytesIO(), "JPEG", quality=88)
        score = dice(*np.array(agreement(said, scan.truth, len(model.classes), scan.canvas, False))[:, :2].T).mean()
        jpeg = base64.b64encode(content.getvalue()).decode()
        pictures.append(
            AttentionPicture(label=legend(model.classes)[:500].strip(), probability=float(score), jpeg=jpeg)
        )
    return AttentionPictures(images=pictures) if pictures else None
