"""What `serve` answers for one upload: the JSON, and the picture that its page shows."""

import base64
import io
from typing import Any, NamedTuple

from dopafed.tools.outlining.mask_files import mask_file
from dopafed.tools.outlining.predicting import outline_of
from dopafed.tools.prediction import explained
from dopafed_common.data.images import as_png
from dopafed_common.data.pieces import Files
from dopafed_common.models.classifier import Classifier
from dopafed_common.results.overlays import fullest, legend, overlay


class Reply(NamedTuple):
    answer: dict[str, Any]
    png: bytes
    caption: str | None
    """Unless the upload's name says enough."""


def reply_to(model: Classifier, files: Files) -> Reply:
    return (_outlined if model.spec.outlines else _classified)(model, files)


def _classified(model: Classifier, files: Files) -> Reply:
    found, by_exam = explained(model, files), model.spec.input.per.has_several_views
    assert found.view is not None
    answers = dict(zip(model.classes, model.task.answers(found.probabilities.astype(float)).tolist(), strict=True))
    answer = {"label": found.label, model.task.words.answers: answers}
    answer |= {"measured_in": model.spec.measured_in} if model.spec.measured_in else {}
    answer |= {"most_important": found.view.name} if by_exam else {}
    return Reply(
        answer,
        as_png(found.view.pixels.transpose(1, 2, 0)),
        f"What mattered most: {found.view.name}" if by_exam else None,
    )


def _outlined(model: Classifier, files: Files) -> Reply:
    found = outline_of(model, files)
    canvas, number = found.scan.canvas, fullest(found.flags)
    extension, content = mask_file(model, files, canvas, found.flags)
    overlay(canvas, found.scan.pixels, found.flags, number).save(picture := io.BytesIO(), "PNG")
    mask = {"name": f"mask{extension}", "base64": base64.b64encode(content).decode()}
    where = f"Slice {number + 1} of {canvas.shape[0]}" if canvas.geometry else "The image"
    answer = {"label": found.label, "sizes": found.sizes, "measured_in": found.unit, "mask": mask}
    return Reply(answer, picture.getvalue(), f"{where}, with {legend(model.classes)}")
