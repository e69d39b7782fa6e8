"""What `serve` answers for one upload: the JSON, and the images that its page steps through.

The page's recent uploads stay in memory for a while with their answers, so that a page can be loaded again.
"""

import asyncio
import base64
import io
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from dopafed.web.uploads import Upload
from dopafed_common.data.channel_matching import with_missing_channels
from dopafed_common.data.images import as_png
from dopafed_common.data.instances import Files, Instance, spread
from dopafed_common.data.records import values_of
from dopafed_common.data.text import csv_for_excel
from dopafed_common.inference.prediction import Prediction, predict_example
from dopafed_common.models.classifier import Classifier
from dopafed_common.reports.overlays import fullest, overlay
from dopafed_common.reports.weight_maps import weight_map

KEPT_MINUTES = 30
_MAX_BYTES, _MAX_COUNT = 2**29, 200
_MAX_SHOWN = 256
"""Of a larger bag, such as a slide's, the page steps through `_HEAVIEST` instances."""
_HEAVIEST = 32


class Frame(NamedTuple):
    """An image or a slice, as the model sees it."""

    name: str
    png: bytes


@dataclass
class Reply:
    """The reply to one upload."""

    answer: dict[str, Any]
    """The JSON. Its `label` is None if there is a `warning` in place of an answer."""
    warning: str = ""
    frames: list[Frame] = field(default_factory=list)
    first: int = 0
    """The index of the frame that the page opens with."""
    heat_map: bytes = b""
    """A PNG of where the model looked, if its pooling has weights."""


def reply_to(model: Classifier, files: Files, with_frames: bool) -> Reply:
    """Return the model's reply for one example. Raise ImageError if the example is unfit."""
    prediction = predict_example(model, model.read(files, model.decode(files)))
    example, answer, most_important, weights = prediction
    reply = Reply({"label": None}, with_missing_channels(example.warning, files.source))
    if answer:
        reply.answer = {"label": answer.label, model.task.predictor.values_key: answer.values, **answer.details}
    if answer and answer.mask:
        content = base64.b64encode(answer.mask.content).decode()
        reply.answer["mask"] = {"name": f"mask{answer.mask.extension}", "base64": content}
        if answer.mask.note:
            reply.answer["mask"]["note"] = answer.mask.note
    if most_important:
        reply.answer["most_important"] = most_important.name
    if model.spec.inputs:
        values = zip(model.spec.inputs, values_of(files.source), strict=True)
        reply.answer["missing"] = [name for name, value in values if value is None]
    if with_frames and model.spec.example.has_images:
        reply.frames, reply.first = _instance_frames(prediction) if example.instances else _overlay_frames(prediction)
    if with_frames and weights is not None:
        image = io.BytesIO()
        weight_map(model, example, weights).save(image, "PNG")
        reply.heat_map = image.getvalue()
    return reply


def as_csv(model: Classifier, name: str, reply: Reply) -> bytes:
    """Return the answer as one row under a header, for a spreadsheet."""
    answer, predictor = reply.answer, model.task.predictor
    values = answer.get(predictor.values_key) or dict.fromkeys(predictor.columns(model.classes))
    columns = [("file", name), ("label", answer["label"]), *values.items()]
    columns += [(key, answer[key]) for key in ("measured_in", "most_important", "decision") if key in answer]
    return csv_for_excel(zip(*columns, ("warning", reply.warning), strict=True))


def _instance_frames(prediction: Prediction) -> tuple[list[Frame], int]:
    """Return the example's images and slices, and the index of the one that mattered most, or else of the middle."""
    instances, weights = prediction.example.instances, prediction.weights
    if len(instances) > _MAX_SHOWN:
        places = spread(len(instances), _HEAVIEST) if weights is None else np.argsort(-weights)[:_HEAVIEST].tolist()
        instances = [instances[place] for place in places]
    taken = [instance for instance in instances if instance.is_as_taken] or instances
    frames = [_frame(one) for instance in taken for one in _slices(instance)]
    if not prediction.most_important:
        return frames, len(frames) // 2
    first = _frame(prediction.most_important)
    if first not in frames:  # It is a region, or the mean of a whole volume.
        frames.insert(0, first)
    return frames, frames.index(first)


def _overlay_frames(prediction: Prediction) -> tuple[list[Frame], int]:
    """Return a scan's slices with any mask drawn on them, and the index of the slice that has most of it."""
    scan, answer = prediction.example.inputs, prediction.answer
    flags = answer.mask.flags if answer and answer.mask else np.zeros(scan.canvas.shape, np.uint16)
    frames = []
    for number in range(len(flags)):
        image = io.BytesIO()
        overlay(scan.canvas, scan.pixels, flags, number).save(image, "PNG")
        frames.append(Frame(scan.canvas.slice_name(number), image.getvalue()))
    return frames, fullest(flags)


def _frame(instance: Instance) -> Frame:
    return Frame(instance.name, as_png(instance.located(instance.pixels.shape[-1]).transpose(1, 2, 0)))


def _slices(instance: Instance) -> Iterator[Instance]:
    """Yield a volume's slices in their order, or else the instance itself."""
    halves = instance.halves()
    if not halves:
        yield instance
    for half in halves:
        yield from _slices(half)


@dataclass
class Submission:
    """An upload with the replies that have been computed for it."""

    name: str = ""
    upload: Upload = field(default_factory=lambda: Upload({}))
    fields: dict[str, object] = field(default_factory=dict)
    """The values of the input columns, as they were sent."""
    replies: dict[int | None, tuple[int, Reply]] = field(default_factory=dict)
    """By the series that was chosen, the HTTP status and the reply."""

    @property
    def size(self) -> int:
        """About how many bytes it holds."""
        size = sum(map(len, self.upload.contents.values())) + len(str(self.fields))
        for _, reply in self.replies.values():
            size += len(reply.heat_map)
            size += sum(len(frame.png) for frame in reply.frames) + len(reply.answer.get("mask", {}).get("base64", ""))
        return size


class Recent:
    """The recent submissions by their tokens. Only the thread of the event loop may use it."""

    def __init__(self) -> None:
        self._by_token: dict[str, Submission] = {}

    def keep(self, submission: Submission) -> str:
        """Return the token by which it is found. The oldest submissions make room for it."""
        token = secrets.token_urlsafe()
        self._by_token[token] = submission
        asyncio.get_running_loop().call_later(60 * KEPT_MINUTES, self.forget, token)
        while len(self._by_token) > 1 and self._is_full():
            self.forget(next(iter(self._by_token)))
        return token

    def get(self, token: str) -> Submission | None:
        """Return the submission with this token, if it is still kept."""
        return self._by_token.get(token)

    def forget(self, token: str) -> None:
        """Drop the submission with this token, if it is still kept."""
        self._by_token.pop(token, None)

    def _is_full(self) -> bool:
        return len(self._by_token) > _MAX_COUNT or sum(one.size for one in self._by_token.values()) > _MAX_BYTES
