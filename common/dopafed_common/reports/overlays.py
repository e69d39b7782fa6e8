"""Images with something drawn on them: a student's attention, or the contours of masks.

The report, `predict`, `serve` and the contact sheet of `data check` all draw with these functions.
"""

import base64
import io
import itertools
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from dopafed_common.data.categories import UNKNOWN, Target
from dopafed_common.data.channels import as_colours
from dopafed_common.data.files import read_file
from dopafed_common.data.images import decode, in_colour
from dopafed_common.data.instances import Files
from dopafed_common.data.masks.canvas import Canvas
from dopafed_common.data.masks.structures import Flags, decided
from dopafed_common.data.records import Source, place_of
from dopafed_common.inputs.segmentation import Scan
from dopafed_common.models.classifier import Classifier
from dopafed_common.reports.result import ReportImage, ReportImages
from dopafed_common.tasks.segmentation.metrics import agreement, dice

SHOWN = 6
"""How many images a report shows. They are the first in their order, so that nobody picks them."""
_ATTENTION_SIDE = 384
_HEAT = np.array([1.0, 0.85, 0.0], dtype=np.float32)
# The image stays pale unless some cell has this many times an even share, so that even attention looks even.
_FULL_HEAT = 2.0
_COLOURS = {
    "yellow": (255, 225, 0),
    "cyan": (0, 230, 255),
    "green": (40, 255, 90),
    "pink": (255, 90, 220),
    "orange": (255, 140, 0),
    "blue": (70, 110, 255),
}
_MASK_SIDE = 320


def attention_figures(
    student: Classifier, public: Sequence[Source], inputs: NDArray[np.float32]
) -> ReportImages | None:
    """Draw where a student looks in public examples, whose `inputs` are given. Return None if it has no attention."""
    if not student.has_attention:
        return None
    probabilities = student.classify(inputs)
    figures = []
    for source, own, row in zip(public, inputs, probabilities, strict=True):
        label = student.task.predictor.answer(row, student.classes).label
        jpeg = as_jpeg(draw_attention(student, source, own), quality=85)
        figures.append(ReportImage(label=label, probability=float(row.max()), jpeg=jpeg))
    return ReportImages(images=figures)


def draw_attention(student: Classifier, source: Source, inputs: NDArray[np.float32]) -> Image.Image:
    """Return one example beside the student's attention on it.

    A student sees each cell of its grid in all of an exam's images at once, so those are shown one over another.
    """
    if student.spec.input.per.unit == "exam":
        instances = [one.pixels for one in student.reader.kind.instances(Files(source))]
        image = student.spec.input.pooling.before_export(instances).mean(axis=0).transpose(1, 2, 0)
    else:
        image = in_colour(decode(read_file(place_of(source)), str(source), student.spec.ct_window).pixels)
    return beside_heat_map(image, student.attention(inputs[None])[0])


def beside_heat_map(image: NDArray[np.float32], shares: NDArray[np.float32]) -> Image.Image:
    """Return an H×W×3 image beside a dim grey copy, which is yellow where the grid `shares` is above an even share."""
    height, width = (max(1, round(_ATTENTION_SIDE * length / max(image.shape[:2]))) for length in image.shape[:2])
    plain = Image.fromarray(_bytes(image)).resize((width, height), Image.Resampling.BICUBIC)
    above = shares * shares.size - 1
    heat = Image.fromarray(above / max(float(above.max()), _FULL_HEAT - 1))
    cover = 0.75 * np.asarray(heat.resize((width, height), Image.Resampling.BILINEAR)).clip(0, 1)[..., None]
    grey = 0.7 * np.asarray(plain.convert("L"), dtype=np.float32)[..., None] / 255
    return Image.fromarray(np.concatenate([np.asarray(plain), _bytes(grey + cover * (_HEAT - grey))], axis=1))


def legend(structures: Sequence[str]) -> str:
    """Return which colour each structure is drawn in, in words."""
    return ", ".join(f"{name} in {colour}" for name, colour in zip(structures, itertools.cycle(_COLOURS)))


def fullest(flags: Flags) -> int:
    """Return the index of the slice that has most of the structures, or else that of the middle one."""
    sizes = [np.count_nonzero(decided(one)) for one in flags]
    return int(np.argmax(sizes)) if any(sizes) else len(flags) // 2


def overlay(
    canvas: Canvas, pixels: NDArray[np.float32], flags: Flags, number: int, side: int = _MASK_SIDE
) -> Image.Image:
    """Return the slice `number` of a canvas in its true proportions, with the contour of each structure in `flags`.

    `pixels` are slices × channels × H × W, as a network sees them. `side` is the length of the result's longer side.
    """
    own = pixels[int(canvas.edges[number : number + 2].mean() * len(pixels))]
    lengths = np.multiply(canvas.shape, canvas.spacing or 1)[:0:-1]
    width, height = (max(1, round(side * length / lengths.max())) for length in lengths)
    seen = _bytes(as_colours(own)).transpose(1, 2, 0)
    image = np.array(Image.fromarray(np.ascontiguousarray(seen)).resize((width, height), Image.Resampling.BICUBIC))
    marks = np.asarray(
        Image.fromarray(decided(flags[number]).astype(np.int32)).resize((width, height), Image.Resampling.NEAREST)
    )
    for place, colour in zip(range(int(marks.max()).bit_length()), itertools.cycle(_COLOURS.values())):
        inside = marks >> place & 1 == 1
        image[inside & ~ndimage.binary_erosion(inside, iterations=2)] = colour
    return Image.fromarray(image)


def mask_figures(model: Classifier, test: Iterable[Scan], targets: Sequence[Target]) -> ReportImages | None:
    """Draw the true and the predicted masks of the first test scans side by side. Return None if there are no scans."""
    figures = []
    for scan, target in zip(itertools.islice(test, SHOWN), targets, strict=False):
        is_known = np.broadcast_to(np.not_equal(target, UNKNOWN), len(model.classes))
        if not is_known.any():
            continue
        predicted, number = model.network.segment(scan), fullest(scan.truth)
        pair = [np.asarray(overlay(scan.canvas, scan.pixels, flags, number)) for flags in (scan.truth, predicted)]
        counts = np.array(agreement(predicted, scan.truth, len(model.classes), scan.canvas, False))
        score = float(dice(*counts[is_known, :2].T).mean())
        jpeg = as_jpeg(Image.fromarray(np.hstack(pair)), quality=88)
        figures.append(ReportImage(label=legend(model.classes)[:500].strip(), probability=score, jpeg=jpeg))
    return ReportImages(images=figures) if figures else None


def as_jpeg(image: Image.Image, quality: int) -> str:
    """Return an image as a JPEG file in base 64, as a report keeps it."""
    content = io.BytesIO()
    image.save(content, "JPEG", quality=quality)
    return base64.b64encode(content.getvalue()).decode()


def _bytes(pixels: NDArray[np.floating]) -> NDArray[np.uint8]:
    return np.rint(255 * pixels).astype(np.uint8)
