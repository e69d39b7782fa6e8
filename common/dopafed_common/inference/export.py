"""`export`: a classifier as one ONNX file, backbone included."""

import json
import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dopafed_common.errors import RunError, UserError
from dopafed_common.inference.prediction import load_model
from dopafed_common.models.classifier import Classifier
from dopafed_common.reports.adaptation import Adaptation
from dopafed_common.reports.folder import MODEL, read_origin
from dopafed_common.reports.result import Result
from dopafed_common.storage import write_whole
from dopafed_common.tasks.of_classes import OfClasses

INPUT = "pixels"
_TOLERANCE = 1e-3
_FOR_AN_EXAM = [
    "Give all the pictures of one exam at once. The model joins them, and answers with one row.",
    "dopafed.load_model(RUN_DIR).pictures(EXAM) makes them from a file, a folder or a list of files. The page on exams "
    "and volumes in dopafed's docs gives the method.",
]
_BY_THRESHOLDS = "The second output, `named`, is true for each class that the model names under its thresholds."
_UNCHECKED = (
    "This file answers for any input, even a blank one or one that is unlike those that it learned from. Such an "
    "answer means nothing. Check each input first with dopafed.load_model(RUN_DIR).warnings([PATH]), and show the "
    "warning in place of the answer. The key `domain` says what is checked."
)
_FOR_SLICES = [
    "Give all the slices of one volume at once, in their order. The model answers with a map for each.",
    _FOR_AN_EXAM[1],
]


class _Whole(nn.Module):
    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.network, self._task, self._outlines = classifier.network, classifier.task, bool(classifier.spec.outlines)
        self._options = {"plainly": True} if hasattr(getattr(self.network, "shared", self.network), "attention") else {}
        # The exporter looks for weights in submodules.
        self.backbones = nn.ModuleList(filter(None, (vars(part).get("embedding") for part in self.network.modules())))
        self.embedding = classifier.spec.input.layer(classifier.machine)
        self._is_one_exam = classifier.spec.input.per.unit == "exam"
        self._pooling = classifier.spec.input.pooling

    def forward(self, pixels: Tensor) -> Any:
        inputs = self.embedding(pixels)
        if self._outlines:
            return self.network.maps(inputs, pixels)
        inputs = self._pooling.in_export(inputs) if self._is_one_exam else inputs
        answers = self._task.answers(self._task.probabilities(self.network(inputs, **self._options)))
        return (
            (answers, self._task.named(answers))
            if isinstance(self._task, OfClasses) and self._task.thresholds
            else answers
        )


def export_run(run_dir: Path, out: Path | None, student: bool) -> tuple[Path, float, str | None]:
    """Returns the file, how far onnxruntime's probabilities are from ours, and the model's warning."""
    model, result = load_model(run_dir, student=student), read_origin(run_dir)
    name = "student.onnx" if student or not (run_dir / MODEL).exists() else "model.onnx"
    out = (out or run_dir) / name if out is None or out.is_dir() else out
    return out, export(model, result, out), model.warning


def notes_path(out: Path) -> Path:
    return out.with_name(f"{out.name}.json")


def export(classifier: Classifier, result: Result | Adaptation, out: Path) -> float:
    """Write `out` and its notes. Returns how far onnxruntime's probabilities are from ours on trial images."""
    taken = [path for path in (out, notes_path(out)) if path.exists()]
    if taken:
        raise UserError(f"{taken[0]} already exists. Remove it, or choose another --out.")
    notes = json.dumps(_notes(classifier, result), indent=2, ensure_ascii=False)
    content = _onnx(
        _Whole(classifier).eval(),
        classifier.spec.image_size,
        [classifier.task.words.answers, *["named"] * bool(classifier.spec.thresholds)],
        notes,
    )
    difference = _difference(content, classifier)
    if not difference <= _TOLERANCE:
        raise RunError(
            f"The exported model's probabilities differ from dopafed's by {difference:.2g}. Nothing was written."
        )
    write_whole(out, content, private=not classifier.spec.is_private)
    write_whole(notes_path(out), notes.encode() + b"\n", private=not classifier.spec.is_private)
    return difference


def _onnx(whole: _Whole, size: int, outputs: list[str], notes: str) -> bytes:
    example = torch.zeros(2, 3, size, size)
    whole(example)  # A graph's neighbours are cached at their first use, which must not be while tracing.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            names: dict[str, Any] = {
                "input_names": [INPUT],
                "output_names": outputs,
                "dynamic_shapes": [{0: "images"}],
            }
            program = torch.onnx.export(whole, (example,), dynamo=True, verbose=False, **names)
        assert program is not None
        model = program.model_proto
        for part in (*model.graph.node, *model.graph.input, *model.graph.output, *model.graph.value_info, model.graph):
            part.ClearField("metadata_props")  # The exporter's traces, with this machine's paths.
        model.metadata_props.add(key="dopafed", value=notes)
        return bytes(model.SerializeToString())
    except Exception as error:  # A backbone can use what ONNX lacks, or pass its 2 GB.
        raise RunError(f"This model cannot be written as ONNX: {error!r:.500}") from None


def _difference(content: bytes, classifier: Classifier) -> float:
    import onnxruntime

    # dopafed_common has set ORT_DISABLE_TELEMETRY, but a notebook may have imported onnxruntime before that.
    onnxruntime.disable_telemetry_events()
    size, random = classifier.spec.image_size, np.random.default_rng(0)
    pixels = (random.random((3, 3, size, size)) * random.random((3, 3, 1, size))).astype(np.float32)
    pixels, ours = _answers(classifier, pixels)
    theirs, *_ = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"]).run(None, {INPUT: pixels})
    return float(np.abs(theirs - ours).max() / np.ptp(classifier.task.answers(np.array([0.0, 1.0]))))


@torch.no_grad()
def _answers(classifier: Classifier, pixels: Any) -> tuple[Any, Any]:
    """What an export takes of these pictures, and what dopafed answers for them."""
    kind, inputs = classifier.spec.input, classifier.reader.encode(list(pixels))
    if classifier.spec.outlines:
        return pixels, classifier.network.maps(torch.from_numpy(inputs), torch.from_numpy(pixels)).numpy()
    if kind.per.unit == "exam":
        pixels, inputs = kind.pooling.before_export(list(pixels)), kind.pooling.pool(list(inputs))[None]
    return pixels, classifier.task.answers(classifier.classify(inputs))


def _notes(classifier: Classifier, result: Result | Adaptation) -> dict[str, Any]:
    spec, size = classifier.spec, classifier.spec.image_size
    is_of_exam = spec.input.per.unit == "exam"
    window = f", ct_window=({spec.ct_window.centre:g}, {spec.ct_window.width:g})" if spec.ct_window else ""
    privacy, warning = result.privacy if spec.is_private and isinstance(result, Result) else None, classifier.warning
    if privacy and privacy.validated:
        privacy, warning = None, "The study named here only scored it. Its ε is that of the study that trained it."
    return {
        "format": 1,
        "warning": " ".join(filter(None, ("A research model, and not a medical device.", warning, _UNCHECKED))),
        "domain": {
            "words": classifier.domain.words,
            **classifier.domain.model_dump(exclude={"appearance": {"centre"}}),
        },
        "private": spec.is_private,
        "study": result.study,
        "digest": result.digest,
        "privacy": privacy and privacy.model_dump(),
        "backbone": spec.pin and Path(spec.pin.name).name,
        "input": {"name": INPUT, "type": "float32", "shape": ["images", 3, size, size], "range": [0, 1]},
        "image_size": size,
        "ct_window": spec.ct_window and spec.ct_window.model_dump(),
        "per": spec.per,
        "series": spec.series and spec.series.model_dump(),
        "preprocessing": (_FOR_SLICES if spec.outlines else _FOR_AN_EXAM)
        if is_of_exam
        else [
            f"Decode to upright RGB in [0, 1], as dopafed.load_image(path{window}) does. Eight bits are divided by "
            "255, grey is repeated three times, and DICOM goes through its rescale and window.",
            f"Resize the whole image to {size} by {size}, without cropping. Resize each channel as float32 with "
            "Pillow's bicubic filter, which is antialiased.",
            "Clip to [0, 1], and put the channels first. All further normalisation is inside the model.",
        ],
        "output": {
            "name": classifier.task.words.answers,
            "type": "float32",
            "shape": [
                1 if is_of_exam and not spec.outlines else "images",
                len(classifier.classes),
                *[size, size] * bool(spec.outlines),
            ],
        },
        "classes": classifier.classes,
        **{key: value for key, value in classifier.task.spelling.items() if key != "multi_label"},
        "multi_label": classifier.task.multi_label,
        "balanced": spec.balanced,
        "decision": _BY_THRESHOLDS if spec.thresholds else classifier.task.words.decision,
    }
