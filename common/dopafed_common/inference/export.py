"""`export`: a finished model as one ONNX file, with its backbone, and notes on how to use it.

Nothing is written unless onnxruntime gives the same answers as dopafed on trial images.
"""

import json
import logging
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dopafed_common.errors import RunError, UserError
from dopafed_common.inference.prediction import load_model
from dopafed_common.inputs.covariates import MISSING
from dopafed_common.inputs.volumes import with_coordinates
from dopafed_common.models.classifier import Classifier
from dopafed_common.reports.adaptation import Adaptation
from dopafed_common.reports.folder import MODEL, read_origin
from dopafed_common.reports.result import Result
from dopafed_common.storage import write_whole

INPUT, COLUMNS = "pixels", "columns"
_TOLERANCE = 1e-3
_FOR_AN_EXAM = [
    "Give all the images of one exam at once. The model joins them, and answers with one row.",
    "dopafed.load_model(RUN_DIR).pictures(EXAM) makes them from a file, a folder or a list of files. The page on exams "
    "and volumes in dopafed's docs gives the method.",
]
_BY_THRESHOLDS = "The second output, `named`, is true for each class that the model names under its thresholds."
_UNCHECKED = (
    "This file answers for any input, even a blank one or one that is unlike those that it learned from. Such an "
    "answer means nothing. Check each input first with dopafed.load_model(RUN_DIR).warnings([PATH]), and show the "
    "warning in place of the answer. The key `domain` says what is checked."
)
_FOR_CHANNELS = (
    "The channels are on the grid of the first that is present, each on its own scale, and a missing one is zeros. "
    "Three are red, green and blue; other numbers are mixed into those. `pictures` does all this."
)
_FOR_COLUMNS = (
    "The input `columns` has a value for each of its `inputs`, in their order. A number is given as it is, in the "
    "column's unit and within its range. A category is given as its index, from 0. A missing value is NaN."
)
_FOR_SLICES = [
    "Give all the slices of one volume at once, in their order. The model answers with a map for each.",
    _FOR_AN_EXAM[1],
]
_FOR_VOXELS = [
    "Give one whole upright volume, with its slices in their order. Its channels run from 0 to 1. Three more follow "
    "them, with each voxel's millimetres from the volume's corner along the slices, the rows and the columns.",
    _FOR_AN_EXAM[1],
]


class _Whole(nn.Module):
    """All steps from resized pixels to an answer's numbers."""

    for_several_instances: Sequence[str] = _FOR_AN_EXAM
    traced_lengths: tuple[int, ...] = (2,)
    """The free lengths with which it is traced. None may be 1, or the exporter would take it as fixed."""

    def __init__(self, model: Classifier) -> None:
        super().__init__()
        self.model, self.network = model, model.network
        self._options = {"plainly": True} if hasattr(getattr(self.network, "shared", self.network), "attention") else {}
        # The exporter looks for weights in submodules.
        self.backbones = nn.ModuleList(filter(None, (vars(part).get("embedding") for part in self.network.modules())))
        self.embedding = model.spec.input.layer(model.machine)

    def forward(self, pixels: Tensor) -> Any:
        return self._answer(self._pooled(pixels))

    def _pooled(self, pixels: Tensor) -> Tensor:
        inputs: Tensor = self.embedding(pixels)
        return self.model.spec.input.pooling.in_export(inputs) if self.model.pools_instances else inputs

    def _answer(self, inputs: Tensor) -> Any:
        predictor = self.model.task.predictor
        probabilities = predictor.probabilities(self.network(inputs, **self._options))
        further = [output(probabilities) for output in predictor.further_outputs().values()]
        return predictor.values(probabilities), *further

    def input_shape(self) -> list[int | str]:
        """Return the shape of the input, with a name for each length that is free."""
        return ["images", *self.model.spec.input.image_shape]

    def input_shapes(self) -> dict[str, list[int | str]]:
        """Return the shapes of all the inputs, by their names."""
        return {INPUT: self.input_shape()}

    def trial(self, *lengths: int) -> tuple[dict[str, Any], Any]:
        """Return made-up inputs by their names, and what dopafed answers for them."""
        pixels, answers = self.expected(self.trial_pixels(*lengths))
        return {INPUT: pixels}, answers

    def traced(self) -> tuple[Any, ...]:
        """Return the inputs with which it is traced."""
        return (self.trial_pixels(*self.traced_lengths),)

    def trial_pixels(self, *lengths: int) -> Any:
        """Return made-up pixels, whose free lengths are the first of these."""
        free, random = iter(lengths), np.random.default_rng(0)
        shape = [next(free) if isinstance(length, str) else length for length in self.input_shape()]
        return (random.random(shape) * random.random((*shape[:2], 1, shape[3]))).astype(np.float32)

    def output_shape(self) -> list[int | str]:
        """Return the shape of the first output."""
        model = self.model
        return [1 if model.pools_instances else "images", len(model.task.predictor.columns(model.classes))]

    def expected(self, pixels: Any) -> tuple[Any, Any]:
        """Return what the export takes of these images, and what dopafed answers for them."""
        pixels, inputs = self._read(pixels)
        return pixels, self.model.task.predictor.values(self.model.classify(inputs))

    def _read(self, pixels: Any) -> tuple[Any, Any]:
        kind, inputs = self.model.spec.input, self.model.reader.encode(list(pixels))
        if self.model.pools_instances:
            return kind.pooling.before_export(list(pixels)), kind.pooling.pool(list(inputs))[None]
        return pixels, inputs


class _WholeWithColumns(_Whole):
    """The same with a second input, which has a row of the columns' values for each answer."""

    def __init__(self, model: Classifier) -> None:
        super().__init__(model)
        self._covariates = model.spec.input.covariates
        ends = [(one.low, one.high - one.low) for one in self._covariates]
        self._lows, self._spans = torch.tensor(ends).T.contiguous()

    def forward(self, pixels: Tensor, columns: Tensor) -> Any:  # type: ignore[override]
        inputs, shares = self._pooled(pixels), self._shares(columns)
        for _ in inputs.shape[2:]:
            shares = shares[:, None]
        return self._answer(torch.cat([inputs, shares.expand(*inputs.shape[:-1], -1)], dim=-1))

    def _shares(self, columns: Tensor) -> Tensor:
        return torch.where(columns.isnan(), MISSING, ((columns - self._lows) / self._spans).clamp(min=0))

    def input_shapes(self) -> dict[str, list[int | str]]:
        return super().input_shapes() | {COLUMNS: [self.output_shape()[0], len(self._covariates)]}

    def trial(self, *lengths: int) -> tuple[dict[str, Any], Any]:
        pixels, inputs = self._read(self.trial_pixels(*lengths))
        columns, answers = self._with_trial_columns(inputs)
        return {INPUT: pixels, COLUMNS: columns}, answers

    def traced(self) -> tuple[Any, ...]:
        return *super().traced(), self._trial_columns(1 if self.model.pools_instances else self.traced_lengths[0])

    def _with_trial_columns(self, inputs: Any) -> tuple[Any, Any]:
        columns, kind = self._trial_columns(len(inputs)), self.model.spec.input
        values = [[None if np.isnan(value) else float(value) for value in row] for row in columns]
        joined = np.stack(list(map(kind.with_covariates, inputs, values)))
        return columns, self.model.task.predictor.values(self.model.classify(joined))

    def _trial_columns(self, count: int) -> Any:
        """Return made-up values, of which every third is missing."""
        shares = np.random.default_rng(0).random((count, len(self._covariates)))
        columns = np.zeros(shares.shape, np.float32)
        for place, (one, own) in enumerate(zip(self._covariates, shares.T, strict=True)):
            is_number = not one.categories
            columns[:, place] = one.low + own * (one.high - one.low) if is_number else own * len(one.categories) // 1
        columns.ravel()[2::3] = np.nan
        return columns


class _WholeTable(_WholeWithColumns):
    """All steps from the columns' values alone to an answer's numbers."""

    for_several_instances = ()

    def forward(self, columns: Tensor) -> Any:  # type: ignore[override]
        return self._answer(self._shares(columns))

    def output_shape(self) -> list[int | str]:
        return ["rows", *super().output_shape()[1:]]

    def input_shapes(self) -> dict[str, list[int | str]]:
        return {COLUMNS: super().input_shapes()[COLUMNS]}

    def trial(self, *lengths: int) -> tuple[dict[str, Any], Any]:
        columns, answers = self._with_trial_columns(np.zeros((lengths[0], 0), np.float32))
        return {COLUMNS: columns}, answers

    def traced(self) -> tuple[Any, ...]:
        return (self._trial_columns(self.traced_lengths[0]),)


class _WholeMaps(_Whole):
    """All steps from resized pixels to a map of each structure's probability."""

    for_several_instances = _FOR_SLICES

    def forward(self, pixels: Tensor) -> Any:
        return self.network.maps(self.embedding, pixels)

    def output_shape(self) -> list[int | str]:
        return [*super().output_shape(), self.model.spec.image_size, self.model.spec.image_size]

    def expected(self, pixels: Any) -> tuple[Any, Any]:
        def embedding(images: Tensor) -> Tensor:
            return torch.from_numpy(self.model.reader.encode(list(images.numpy())))

        return pixels, self.network.maps(embedding, torch.from_numpy(pixels)).numpy()


class _WholeVolume(_WholeMaps):
    """The same for a head in three dimensions, which takes a volume's own voxels and their coordinates."""

    for_several_instances = _FOR_VOXELS
    traced_lengths = (19, 10, 11)

    def input_shape(self) -> list[int | str]:
        return ["images", len(self.model.spec.channels or "1") + 3, "rows", "columns"]

    def output_shape(self) -> list[int | str]:
        return ["images", len(self.model.classes), "rows", "columns"]

    def expected(self, pixels: Any) -> tuple[Any, Any]:
        return super().expected(with_coordinates(pixels[:, :-3], np.array([2.5, 0.9, 0.7])))


def _whole(model: Classifier) -> _Whole:
    segmenter = model.spec.segmenter
    if model.spec.inputs:
        return _WholeWithColumns(model) if model.spec.example.has_images else _WholeTable(model)
    if segmenter is None:
        return _Whole(model)
    return _WholeVolume(model) if segmenter.context else _WholeMaps(model)


def export_run(run_dir: Path, out: Path | None, student: bool) -> tuple[Path, float, str | None]:
    """Export a run's model. Return the file, how far onnxruntime's answers are from ours, and the model's warning."""
    model, result = load_model(run_dir, student=student), read_origin(run_dir)
    name = "student.onnx" if student or not (run_dir / MODEL).exists() else "model.onnx"
    out = out or run_dir
    if out.is_dir():
        out /= name
    return out, export(model, result, out), model.warning


def notes_path(out: Path) -> Path:
    """Return where the notes of the export `out` are written."""
    return out.with_name(f"{out.name}.json")


def export(classifier: Classifier, result: Result | Adaptation, out: Path) -> float:
    """Write `out` and its notes, and return how far onnxruntime's answers are from ours on trial images."""
    taken = [path for path in (out, notes_path(out)) if path.exists()]
    if taken:
        raise UserError(f"{taken[0]} already exists. Remove it, or choose another --out.")
    whole = _whole(classifier).eval()
    notes = json.dumps(_notes(whole, result), indent=2, ensure_ascii=False)
    content = _onnx(whole, notes)
    difference = _difference(content, whole)
    if not difference <= _TOLERANCE:
        raise RunError(
            f"The exported model's probabilities differ from dopafed's by {difference:.2g}. Nothing was written."
        )
    write_whole(out, content, private=not classifier.spec.is_private)
    write_whole(notes_path(out), notes.encode() + b"\n", private=not classifier.spec.is_private)
    return difference


def _onnx(whole: _Whole, notes: str) -> bytes:
    task, example = whole.model.task, tuple(map(torch.from_numpy, whole.traced()))
    shapes = whole.input_shapes()
    free = [{axis: size for axis, size in enumerate(shape) if isinstance(size, str)} for shape in shapes.values()]
    whole(*example)  # A graph's neighbours are cached at their first use, which must not be while tracing.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            names: dict[str, Any] = {
                "input_names": list(shapes),
                "output_names": [task.words.answers, *task.predictor.further_outputs()],
                "dynamic_shapes": free,
            }
            program = torch.onnx.export(whole, example, dynamo=True, verbose=False, **names)
        assert program is not None
        model = program.model_proto
        for part in (*model.graph.node, *model.graph.input, *model.graph.output, *model.graph.value_info, model.graph):
            part.ClearField("metadata_props")  # The exporter's traces, with this machine's paths.
        model.metadata_props.add(key="dopafed", value=notes)
        return bytes(model.SerializeToString())
    except Exception as error:  # A backbone can use what ONNX lacks, or pass its 2 GB.
        raise RunError(f"This model cannot be written as ONNX: {error!r:.500}") from None


@torch.no_grad()
def _difference(content: bytes, whole: _Whole) -> float:
    """Return the largest difference from dopafed's answers, as a share of the range that answers can have."""
    import onnxruntime

    # dopafed_common has set ORT_DISABLE_TELEMETRY, but a notebook may have imported onnxruntime before that.
    onnxruntime.disable_telemetry_events()
    inputs, ours = whole.trial(3, 37, 50)
    theirs, *_ = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"]).run(None, inputs)
    task = whole.model.task
    extremes = np.repeat([[0.0], [1.0]], task.objective.outputs(len(whole.model.classes)), axis=1)
    return float(np.abs(theirs - ours).max() / np.ptp(task.predictor.values(extremes)))


def _notes(whole: _Whole, result: Result | Adaptation) -> dict[str, Any]:
    classifier = whole.model
    spec, size, domain = classifier.spec, classifier.spec.image_size, classifier.domain
    privacy = result.privacy if spec.is_private and isinstance(result, Result) else None
    warning = classifier.warning
    if privacy and privacy.validated:
        privacy, warning = None, "The study named here only scored it. Its ε is that of the study that trained it."
    preprocessing = whole.for_several_instances if spec.input.per.unit == "exam" else _for_an_image(classifier)
    if spec.channels and not isinstance(whole, _WholeVolume):
        preprocessing = [*preprocessing, _FOR_CHANNELS]
    shapes, pixels, columns = whole.input_shapes(), None, None
    if INPUT in shapes:
        pixels = {"name": INPUT, "type": "float32", "shape": shapes[INPUT], "range": [0, 1]}
    if COLUMNS in shapes:
        preprocessing = [*preprocessing, _FOR_COLUMNS]
        columns = {"name": COLUMNS, "type": "float32", "shape": shapes[COLUMNS], **spec.model_dump(include={"inputs"})}
    return {
        "format": 1,
        "warning": " ".join(filter(None, ("A research model, and not a medical device.", warning, _UNCHECKED))),
        "domain": {"words": classifier.domain_words, **domain.model_dump(exclude={"appearance": {"centre"}})},
        "private": spec.is_private,
        "study": result.study,
        "digest": result.digest,
        "privacy": privacy and privacy.model_dump(),
        "backbone": spec.pin and Path(spec.pin.name).name,
        "input": pixels,
        "columns": columns,
        "image_size": pixels and size,
        "ct_window": spec.ct_window and spec.ct_window.model_dump(),
        "per": spec.per,
        "series": spec.series and spec.series.model_dump(),
        **spec.model_dump(mode="json", include={"channels", "microns_per_pixel"}),
        "preprocessing": preprocessing,
        "output": {"name": classifier.task.words.answers, "type": "float32", "shape": whole.output_shape()},
        "output_columns": list(classifier.task.predictor.columns(classifier.classes)),
        "classes": classifier.classes,
        "multi_label": False,  # The notes always have this key, though a spelling may lack it.
        **classifier.task.spelling,
        "balanced": spec.balanced,
        "decision": _BY_THRESHOLDS if spec.thresholds else classifier.task.words.decision,
    }


def _for_an_image(model: Classifier) -> list[str]:
    size, ct = model.spec.image_size, model.spec.ct_window
    window = f", ct_window=({ct.centre:g}, {ct.width:g})" if ct else ""
    return [
        f"Decode to upright RGB in [0, 1], as dopafed.load_image(path{window}) does. Eight bits are divided by "
        "255, grey is repeated three times, and DICOM goes through its rescale and window.",
        f"Resize the whole image to {size} by {size}, without cropping. Resize each channel as float32 with "
        "Pillow's bicubic filter, which is antialiased.",
        "Clip to [0, 1], and put the channels first. All further normalisation is inside the model.",
    ]
