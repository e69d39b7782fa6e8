"""What `serve` answers for one upload: the JSON, and the images that its page steps through."""

import base64
import io
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from dopafed_common.data.images import as_png
from dopafed_common.data.instances import Files, Instance
from dopafed_common.data.text import csv_for_excel
from dopafed_common.inference.prediction import answer_for
from dopafed_common.inference.segmenting import outline_of, scan_of
from dopafed_common.models.classifier import Classifier
from dopafed_common.reports.overlays import fullest, overlay


class Frame(NamedTuple):
    """An image or a slice, as the model sees it."""

    name: str
    png: bytes


@dataclass
class Reply:
    answer: dict[str, Any]
    """Its `label` is None if there is a `warning` in place of an answer."""
    warning: str = ""
    frames: list[Frame] = field(default_factory=list)
    first: int = 0
    """The place of the frame that the page opens with."""


def reply_to(model: Classifier, files: Files, with_frames: bool) -> Reply:
    if model.spec.outlines:
        return _segmented(model, files, with_frames)
    return _classified(model, files, with_frames)


def as_csv(model: Classifier, name: str, reply: Reply) -> bytes:
    """Return the answer as one row under a header, for a spreadsheet."""
    answer = reply.answer
    figures = answer.get("sizes") or answer.get(model.task.words.answers) or dict.fromkeys(model.classes)
    columns = [("file", name), ("label", answer["label"]), *figures.items()]
    columns += [(key, answer[key]) for key in ("measured_in", "most_important", "decision") if key in answer]
    return csv_for_excel(zip(*columns, ("warning", reply.warning), strict=True))


def _classified(model: Classifier, files: Files, with_frames: bool) -> Reply:
    views = model.reader.kind.instances(files)
    found = answer_for(model, files, views)
    reply = Reply({"label": None}, found.warning)
    if with_frames:
        taken = [view for view in views if view.is_as_taken] or views
        reply.frames = [_frame(one) for view in taken for one in _slices(view)]
        reply.first = len(reply.frames) // 2
    if found.warning:
        return reply
    answers = model.task.answers(found.probabilities.astype(float)).tolist()
    reply.answer = {"label": found.label, model.task.words.answers: dict(zip(model.classes, answers, strict=True))}
    if model.spec.measured_in:
        reply.answer["measured_in"] = model.spec.measured_in
    if model.spec.thresholds:
        reply.answer["thresholds"] = dict(zip(model.classes, model.spec.thresholds, strict=True))
    if model.decision:
        reply.answer["decision"] = model.decision
    if found.view:
        reply.answer["most_important"] = found.view.name
        if with_frames:
            reply.first = reply.frames.index(_frame(found.view))
    return reply


def _frame(view: Instance) -> Frame:
    return Frame(view.name, as_png(view.pixels.transpose(1, 2, 0)))


def _slices(view: Instance) -> Iterator[Instance]:
    """Yield a volume's slices in their order, or else the view itself."""
    halves = view.halves()
    if not halves:
        yield view
    for half in halves:
        yield from _slices(half)


def _segmented(model: Classifier, files: Files, with_frames: bool) -> Reply:
    scan, warning = scan_of(model, files)
    reply, flags = Reply({"label": None}, warning), np.zeros(scan.canvas.shape, np.uint16)
    if not warning:
        found = outline_of(model, files, scan)
        mask = {"name": f"mask{found.mask.extension}", "base64": base64.b64encode(found.mask.content).decode()}
        if found.mask.note:
            mask["note"] = found.mask.note
        reply.answer = {"label": found.label, "sizes": found.sizes, "measured_in": found.unit, "mask": mask}
        flags = found.flags
    if with_frames:
        reply.first = fullest(flags)
        for number in range(len(flags)):
            image = io.BytesIO()
            overlay(scan.canvas, scan.pixels, flags, number).save(image, "PNG")
            reply.frames.append(Frame(scan.canvas.slice_name(number), image.getvalue()))
    return reply
