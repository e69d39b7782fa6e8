"""Drawing where a model looked, from the weights with which it pooled an example's instances.

`predict`, `serve` and the report all show the same map. That of a slide has every tile. That of an exam or a volume has
the few instances with the most weight, each over a bar as long as its share.
"""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from dopafed_common.data.example_types import SLIDE
from dopafed_common.data.instances import Files
from dopafed_common.data.limits import ImageError
from dopafed_common.data.records import Source
from dopafed_common.inputs.instance_list import Instances
from dopafed_common.models.classifier import Classifier, ModelInput
from dopafed_common.reports.heat_map import heat_map
from dopafed_common.reports.overlays import SHOWN, as_jpeg
from dopafed_common.reports.result import ReportImage, ReportImages
from dopafed_common.tasks.task import Answer

log = logging.getLogger(__name__)

Weights = NDArray[np.float32]

_INSTANCES_SHOWN, _SIDE, _BAR, _GAP = 3, 256, 12, 4
_BAR_COLOUR = 255, 225, 0
_SIDE_IN_A_REPORT = 768


def weights_behind(model: Classifier, example: ModelInput, outputs: Any, answer: Answer) -> Weights | None:
    """Return each instance's share in the answered class, or else in the highest output. A fixed pooling has none."""
    weights = model.pooling_weights(example)
    if weights is None:
        return None
    if model.task.labels.are_names and answer.label in model.classes:
        return np.asarray(weights[model.classes.index(answer.label)])
    return np.asarray(weights[np.argmax(outputs)])


def weight_map(model: Classifier, example: ModelInput, weights: Weights) -> Image.Image:
    """Draw where a model looked in one example. This raises ImageError if a slide can no longer be read."""
    assert isinstance(example.instances, Instances)
    return _DRAWINGS.get(model.spec.per, _heaviest)(example.instances, weights)


def weight_figures(model: Classifier, test: Sequence[Source], inputs: Any) -> ReportImages | None:
    """Draw where a model looks in the server's first test examples. Return None if its pooling is fixed."""
    if not model.has_pooling_weights:
        return None
    figures = []
    for source, own in zip(test[:SHOWN], inputs, strict=False):
        try:
            figures.append(_figure(model, Files(source), own))
        except ImageError as error:  # The file was read when the study began, and a figure must not cost its result.
            log.warning("The report cannot show where the model looks in one example. %s", error)
    return ReportImages(images=figures) if figures else None


def _figure(model: Classifier, files: Files, inputs: Any) -> ReportImage:
    example = ModelInput(files, inputs, "", model.decode(files))
    if len(example.instances) != len(inputs):
        raise ImageError(f"{files.source} has changed since the study began.")
    outputs = model.outputs(example)
    answer = model.task.predictor.answer(outputs, model.classes)
    weights = weights_behind(model, example, outputs, answer)
    assert weights is not None
    image = weight_map(model, example, weights)
    image.thumbnail((_SIDE_IN_A_REPORT, _SIDE_IN_A_REPORT))
    label = answer.label.replace("|", ", ")[:500].strip() or model.task.words.empty_label
    return ReportImage(label=label, probability=min(float(weights.max()), 1), jpeg=as_jpeg(image, 85), is_pooling=True)


def _heaviest(instances: Instances, weights: Weights) -> Image.Image:
    places = np.argsort(-weights, kind="stable")[:_INSTANCES_SHOWN]
    sheet = Image.new("RGB", (len(places) * (_SIDE + _GAP) - _GAP, _SIDE + _BAR))
    for column, place in enumerate(places):
        left = column * (_SIDE + _GAP)
        pixels = np.rint(255 * instances[int(place)].located(_SIDE).transpose(1, 2, 0)).astype(np.uint8)
        sheet.paste(Image.fromarray(pixels).resize((_SIDE, _SIDE), Image.Resampling.BICUBIC), (left, 0))
        bar = left, _SIDE + _GAP, left + float(weights[place]) * (_SIDE - 1), _SIDE + _BAR
        ImageDraw.Draw(sheet).rectangle(bar, _BAR_COLOUR)
    return sheet


_DRAWINGS: dict[str, Callable[[Instances, Weights], Image.Image]] = {
    SLIDE.name: lambda instances, weights: heat_map(instances.used, weights)
}
"""The example types that have a map of their own."""
