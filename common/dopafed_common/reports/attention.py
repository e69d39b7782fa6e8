"""Pictures of where a student looks."""

import base64
import io
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dopafed_common.data.files import read_file
from dopafed_common.data.images import decode, in_colour
from dopafed_common.data.pieces import Files
from dopafed_common.data.sources import Source, place_of
from dopafed_common.models.classifier import Classifier
from dopafed_common.reports.pictures import AttentionPicture, AttentionPictures

SHOWN = 6
"""How many public images a report shows: the first in the pool's order, so that nobody picks them."""
_SIDE = 384
_HEAT = np.array([1.0, 0.85, 0.0], dtype=np.float32)
# The picture stays pale unless some cell has this many times an even share, so that even attention looks even.
_FULL_HEAT = 2.0


def pictures_of(student: Classifier, public: Sequence[Source], inputs: NDArray[np.float32]) -> AttentionPictures | None:
    if not student.has_attention:
        return None
    probabilities, pictures = student.classify(inputs), []
    for path, own, label, row in zip(public, inputs, student.labels(probabilities), probabilities, strict=True):
        attention_picture(student, path, own).save(content := io.BytesIO(), "JPEG", quality=85)
        pictures.append(
            AttentionPicture(
                label=label, probability=float(row.max()), jpeg=base64.b64encode(content.getvalue()).decode()
            )
        )
    return AttentionPictures(images=pictures)


def attention_picture(student: Classifier, source: Source, inputs: NDArray[np.float32]) -> Image.Image:
    """A student sees each cell of its grid in all of an exam's views at once, so they are shown one over another."""
    if student.spec.input.per.has_several_views:
        views = [view.pixels for view in student.reader.views(Files(source))]
        image = student.spec.input.for_export(views).mean(axis=0).transpose(1, 2, 0)
    else:
        image = in_colour(decode(read_file(place_of(source)), str(source), student.spec.ct_window).pixels)
    return picture(image, student.attention(inputs[None])[0])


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
