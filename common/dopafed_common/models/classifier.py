"""A trained model with all that it needs to answer for files.

It reads an example as its study did, checks it against the model's domain, runs the network, and lets the task turn the
outputs into an answer. `encoded` and `open` write and read the model's file.
"""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from dopafed_common.data.acquisition import acquisition_of
from dopafed_common.data.categories import Target
from dopafed_common.data.channel_matching import with_missing_channels
from dopafed_common.data.column_values import ValueReader, flaws_of
from dopafed_common.data.instances import Files, Instance
from dopafed_common.data.limits import ImageError
from dopafed_common.data.listing import one_exam, require_no_problems, unlabelled
from dopafed_common.data.read_options import AS_FOUND
from dopafed_common.data.records import Source, values_of
from dopafed_common.errors import BackboneError, UserError
from dopafed_common.formats.documents import RESTORE_MODEL, with_checksum
from dopafed_common.inputs.fixed_features import is_blank
from dopafed_common.inputs.kinds import descriptor
from dopafed_common.inputs.machine import Machine, device_named
from dopafed_common.inputs.reader import InputReader
from dopafed_common.models.description import (
    BLANK_WARNING,
    METADATA_KEY,
    NOT_PRIVATE,
    Description,
    domain_in,
    read_model,
)
from dopafed_common.models.model import Model, load_weights, weights_of
from dopafed_common.models.networks import Adapted, build
from dopafed_common.models.spec import AdaptedSpec, AnyStudent, SavedSpec
from dopafed_common.tasks.segmentation import Segmented
from dopafed_common.tasks.table import AnyScores
from dopafed_common.tasks.task import BIAS, CountsLayout, Outcomes

log = logging.getLogger(__name__)

_BATCH, _LARGE_BATCH = 64, 8
Given = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
Columns = Iterable[Mapping[str, object]] | Mapping[str, object] | None
_ABOUT_VALUES = "A column's value outside the study's range or categories gets a warning in place of an answer."


class ModelInput(NamedTuple):
    """One example as a model has read it."""

    files: Files
    inputs: Any
    """What the network takes: an array, or for a `MaskModel` a scan."""
    warning: str
    """Why the example is outside the model's domain. It is empty for one that is inside."""
    instances: Sequence[Instance] = ()
    rows: Sequence[NDArray[np.float32]] = ()
    """The input of each instance, before they were pooled."""


def _build(spec: SavedSpec, outputs: int, machine: Machine) -> Any:
    if spec.segmenter:  # A hospital's own model is the same network, with other weights.
        return build(spec.segmenter, outputs)
    if isinstance(spec, AdaptedSpec):
        return Adapted(spec, outputs, _build(spec.shared, outputs, machine), machine)
    if not isinstance(spec, AnyStudent):
        return build(spec, outputs, machine.backbones)
    from dopafed_common.models.students.networks import build_student  # torch-geometric is slow to import.

    return build_student(spec, outputs)


class Classifier:
    """A trained network, with its classes, its task and its domain."""

    def __new__(cls, spec: SavedSpec, *arguments: Any, **options: Any) -> "Classifier":
        """Choose the class that suits the network, so that no caller needs to."""
        if spec.segmenter:
            return super().__new__(MaskModel)
        return super().__new__(cls if spec.example.has_images else TableModel)

    def __init__(self, spec: SavedSpec, classes: list[str], weights: bytes, machine: Machine | None = None) -> None:
        self.classes = list(classes)
        self.task = spec.task
        self.spec = spec
        self.machine = machine or Machine()
        self._outputs = spec.task.objective.outputs(len(classes))
        self.network = _build(spec, self._outputs, self.machine).eval()
        load_weights(self.network, weights)
        self.domain = domain_in(weights)
        self._device, self._batch = "cpu", _BATCH
        if spec.is_large:
            self._device, self._batch = device_named(self.machine.device), _LARGE_BATCH
            self.network.placed(self._device)

    @classmethod
    def open(cls, path: Path, machine: Machine | None = None) -> "Classifier":
        """Read a saved model."""
        description, content = read_model(path)
        return cls(description.model, description.classes, content, machine)

    def encoded(self) -> bytes:
        """Return the model's file: its weights, its description and their checksum."""
        description = Description(warning=self.warning, classes=self.classes, model=self.spec, domain=self.domain)
        return with_checksum(weights_of(self.network, {METADATA_KEY: description.model_dump_json()}))

    def predict(self, paths: Iterable[Given] = (), columns: Columns = None) -> Any:
        """Return a row of probabilities for each example, in the order of `classes`, or in regression its number.

        In segmentation it is a list, with each example's masks as booleans: structures × its own slices, rows and
        columns.

        An example is a file. For a model of exams or volumes, it may also be a folder or a list of files.

        A model with input columns takes the path of a table, and answers for its examples in their order. Or it takes
        `columns`, with a dictionary of values for each example, beside the examples' images if it needs any.

        Every example gets its row. For one outside the model's domain a warning is logged, and `warnings` returns it.
        """
        return self._as_arrays(self._all_outputs(paths, columns))

    def _all_outputs(self, paths: Iterable[Given], columns: Columns) -> Iterator[Any]:
        for example in self._examples(paths, columns):
            warning = with_missing_channels(example.warning, example.files.source)
            if warning:
                log.warning("Do not rely on the answer for %s. %s", example.files.source, warning)
            yield self.outputs(example)

    def _as_arrays(self, outputs: Iterable[Any]) -> Any:
        return self.task.predictor.values(np.array(list(outputs), np.float32).reshape(-1, self._outputs))

    def warnings(self, paths: Iterable[Given] = (), columns: Columns = None) -> list[str]:
        """Say for each example why the model has no answer for it, and which channels it lacks. It may be empty."""
        return [with_missing_channels(one.warning, one.files.source) for one in self._examples(paths, columns)]

    def _examples(self, paths: Iterable[Given], columns: Columns) -> Iterator[ModelInput]:
        for source in self._sources([paths] if isinstance(paths, str | os.PathLike) else paths, columns):
            files = Files(source)
            yield self.read(files, self.decode(files))

    def _sources(self, paths: Iterable[Any], columns: Columns) -> Iterable[Source]:
        scope = self.spec.scope
        if not scope.covariates:
            if columns is not None:
                raise UserError("This model takes no columns. Leave them out.")
            return map(self._source, paths)
        if columns is None:
            tables = [path if isinstance(path, str | os.PathLike) else next(iter(path)) for path in paths]
            listings = map(require_no_problems, unlabelled(list(map(Path, tables)), AS_FOUND, scope))
            return [record.path for listing in listings for record in listing.records]
        rows = [columns] if isinstance(columns, Mapping) else list(columns)
        sources = list(map(self._source, paths))
        if not self.spec.example.has_images:
            sources = [Path(f"row {number}") for number in range(1, len(rows) + 1)]
        if len(sources) != len(rows):
            raise UserError(
                f"There are {len(sources):,} examples and {len(rows):,} rows of columns. Give one for each."
            )
        return list(map(ValueReader(scope.covariates).with_given, sources, rows))

    @property
    def pools_instances(self) -> bool:
        """Whether one answer is for all the images and slices of an exam together."""
        return self.spec.input.per.unit == "exam"

    def decode(self, files: Files) -> Sequence[Instance]:
        """Return an example's instances. Several threads may do this at once."""
        return self.spec.scored_input.instances(files)

    def read(self, files: Files, instances: Sequence[Instance]) -> ModelInput:
        """Make the network's input of what `decode` has returned, and check it against the domain."""
        held = bytearray()  # Thousands of small arrays would each pin a part of the heap.
        is_blank_if_taken: dict[bool, bool] = {}
        for instance in instances:  # A slide's tiles are decoded as they come, so this is the only pass over them.
            (row,) = self.inputs_of([instance])
            held += row.tobytes()
            if is_blank_if_taken.get(instance.is_as_taken, True):
                is_blank_if_taken[instance.is_as_taken] = is_blank(instance.pixels)
        rows = list(np.frombuffer(held, np.float32).reshape(-1, *self.spec.input.shape))
        inputs = fixed_inputs = self.pooled(rows, files)
        kind = self.spec.fixed_input
        if self.domain.appearance and kind != self.spec.input:  # The domain is of the backbone before it was tuned.
            fixed_inputs = kind.pooling.pool(list(self._fixed_reader.encode([one.pixels for one in instances])))
            fixed_inputs = kind.with_covariates(fixed_inputs, ())
        all_blank = is_blank_if_taken[max(is_blank_if_taken)]  # Reformatted planes count only if there are no others.
        warning = self._warning(files, all_blank, descriptor(kind, fixed_inputs))
        return ModelInput(files, inputs, warning or _unfit_value(files.source), instances, rows)

    def pooled(self, rows: Sequence[NDArray[np.float32]], files: Files) -> NDArray[np.float32]:
        """Return the network's input, from that of some of an example's instances and from its columns."""
        kind = self.spec.input
        return np.asarray(kind.with_covariates(kind.pooling.pool(rows), values_of(files.source)))

    @property
    def domain_words(self) -> str:
        """Say which inputs get a warning, in whole sentences."""
        return f"{self.domain.words} {_ABOUT_VALUES}" if self.spec.inputs else self.domain.words

    def outputs(self, example: ModelInput) -> Any:
        """Return the network's outputs for one example, as the task's predictor takes them."""
        return self.classify(example.inputs[None])[0]

    @property
    def has_pooling_weights(self) -> bool:
        """Whether the network's own scores weight an example's instances."""
        return hasattr(self._image_network, "pooling_weights")

    @property
    def _image_network(self) -> Any:
        network = getattr(self.network, "shared", self.network)
        return network.image_network() if isinstance(network, Model) else network

    def pooling_weights(self, example: ModelInput) -> NDArray[np.float32] | None:
        """Return each instance's share in each output, as outputs × instances, or None if the pooling is fixed.

        A row adds up to 1. These are the weights with which the network has pooled the example, and no estimate.
        """
        if not self.has_pooling_weights:
            return None
        kind = self.spec.input
        (bag,) = kind.batches(example.inputs[None], 1)
        weights = self._image_network.pooling_weights(kind.without_covariates(bag))[0]
        return np.asarray(weights.expand(self._outputs, -1))  # The outputs may share one score.

    def inputs_of(self, instances: Sequence[Instance]) -> list[NDArray[np.float32]]:
        """Return the network's input for each instance. This raises ImageError if the backbone fails on one."""
        try:
            rows = self.reader.encode([one.pixels for one in instances])
        except BackboneError as error:
            raise ImageError(f"The backbone fails on {instances[0].name}: {error}") from None
        return [row.reshape(self.spec.input.shape) for row in rows]

    def _warning(self, files: Files, all_blank: bool, described: NDArray[np.float64]) -> str:
        domain = self.domain
        if all_blank:
            return BLANK_WARNING
        if domain.appearance and len(domain.appearance.centre) != len(described):
            raise UserError(f"The model's domain does not fit its network. {RESTORE_MODEL}")
        warning = ""
        if domain.modalities or domain.field_of_view:
            warning = domain.acquisition_warning(acquisition_of(files, self.spec.input.per))
        return warning or domain.appearance_warning(described)

    def pictures(self, example: Given) -> NDArray[np.float32]:
        """Return what an exported model takes of one example, as instances × 3 × size × size."""
        return self.reader.kind.export_images(Files(self._source(example)))

    def _source(self, given: Given) -> Source:
        paths = [Path(given)] if isinstance(given, str | os.PathLike) else list(map(Path, given))
        if self.spec.input.per.unit == "exam":
            return one_exam(paths, self.spec.scope)
        if len(paths) != 1:
            raise UserError("This model takes single images, so give one file for each row.")
        return paths[0]

    def classify(self, inputs: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return the probabilities, examples × outputs, for the network's inputs."""
        return self.task.predictor.probabilities(self.logits(inputs)).numpy()

    def outcomes(self, inputs: Any) -> Outcomes:
        """Return what the task needs to score these examples."""
        return np.nan_to_num(self.classify(inputs))

    def outcome(self, inputs: Any) -> Outcomes:
        """Return what the private evaluation counts of one example, given its input as the boundary holds it."""
        return self.classify(inputs.numpy()[None])[0]

    def counts_layout(self, models: int) -> CountsLayout:
        """Return the layout of this model's counts in an evaluation of so many models."""
        objective = self.task.objective
        names = [*objective.buffers, BIAS] if objective.shares_score else objective.buffers
        buffers = {name: getattr(self.network, name).numpy(force=True) for name in names}
        return self.task.metrics.layout(len(self.classes), models, buffers)

    @torch.no_grad()
    def logits(self, inputs: NDArray[np.float32]) -> torch.Tensor:
        """Return the network's outputs, examples × outputs."""
        if not len(inputs):
            return torch.zeros(0, self._outputs)
        parts = self.spec.input.batches(inputs, self._batch)
        return torch.cat([self.network(part.to(self._device)).cpu() for part in parts])

    def score(self, outcomes: Outcomes, targets: Sequence[Target], source: str, ordered: bool) -> AnyScores:
        """Return the exact scores of outcomes against their targets. `source` names the data in a report."""
        scores = self.task.metrics.score(outcomes, targets, self.classes, source, ordered)
        return scores.model_copy(update={"per": self.spec.per})

    @property
    def warning(self) -> str | None:
        """Return what must be shown wherever the model is saved or used, if it is not private."""
        return None if self.spec.is_private else NOT_PRIVATE

    @property
    def decision(self) -> str | None:
        """Return the model's thresholds and recalibration in words, if it has any."""
        return self.task.words.facts(self.classes).get("Decision")

    @property
    def has_attention(self) -> bool:
        return hasattr(self.network, "attention")

    def attention(self, inputs: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return where a graph attention student looks: for each input, a square grid of shares that sum to 1."""
        return torch.cat([self.network.attention(part) for part in torch.from_numpy(inputs).split(8)]).numpy()

    @cached_property
    def reader(self) -> InputReader:
        return InputReader(self.spec.scored_input, self.machine)

    @cached_property
    def _fixed_reader(self) -> InputReader:
        return InputReader(self.spec.fixed_input, self.machine)


def _unfit_value(source: Source) -> str:
    flaws = flaws_of(source)
    return "The column {!r} has {}.".format(*flaws[0]) if flaws else ""


class TableModel(Classifier):
    """A model that has only columns."""

    @property
    def pools_instances(self) -> bool:
        return False

    @property
    def domain_words(self) -> str:
        return _ABOUT_VALUES

    def decode(self, files: Files) -> Sequence[Instance]:
        return ()

    def read(self, files: Files, instances: Sequence[Instance]) -> ModelInput:
        is_empty = all(value is None for value in values_of(files.source))
        warning = _unfit_value(files.source) or ("No column has a value." if is_empty else "")
        return ModelInput(files, self.reader.read_one(files), warning)


class MaskModel(Classifier):
    """A model that answers for each pixel. It reads an example whole, as a scan, and pools nothing."""

    @property
    def pools_instances(self) -> bool:
        return False

    def decode(self, files: Files) -> Sequence[Instance]:
        return ()

    def read(self, files: Files, instances: Sequence[Instance]) -> ModelInput:
        scan = self.reader.read_one(files)
        all_blank = all(map(is_blank, scan.pixels))
        return ModelInput(files, scan, self._warning(files, all_blank, descriptor(self.spec.scored_input, scan)))

    def outputs(self, example: ModelInput) -> Segmented:
        return Segmented(self.network.segment(example.inputs), example.inputs.canvas, example.files)

    def _as_arrays(self, outputs: Iterable[Any]) -> Any:
        stored = (one.canvas.as_stored(one.flags) for one in outputs)
        return [np.stack([flags >> place & 1 == 1 for place in range(len(self.classes))]) for flags in stored]

    def outcomes(self, inputs: Any) -> Outcomes:
        return self.network.outcomes(inputs)

    def outcome(self, inputs: Any) -> Outcomes:
        return self.network.outcomes([inputs], with_surfaces=False)[0]
