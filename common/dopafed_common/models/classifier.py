"""A trained model with all that it needs to answer for files.

It reads an example as its study did, checks it against the model's domain, runs the network, and lets the task turn the
outputs into an answer. `encoded` and `open` write and read the model's file.
"""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from dopafed_common.checksum import RESTORE_MODEL, with_checksum
from dopafed_common.data.acquisition import acquisition_of
from dopafed_common.data.categories import Target
from dopafed_common.data.instances import Files, Instance
from dopafed_common.data.limits import ImageError
from dopafed_common.data.listing import one_exam
from dopafed_common.data.records import Source
from dopafed_common.errors import BackboneError, UserError
from dopafed_common.inputs.fixed_features import is_blank
from dopafed_common.inputs.kinds import descriptor
from dopafed_common.inputs.machine import Machine, device_named
from dopafed_common.inputs.reader import InputReader
from dopafed_common.inputs.segmentation import Scan
from dopafed_common.models.description import (
    BLANK_WARNING,
    METADATA_KEY,
    NOT_PRIVATE,
    Description,
    domain_in,
    read_model,
)
from dopafed_common.models.model import load_weights, weights_of
from dopafed_common.models.networks import Adapted, build
from dopafed_common.models.spec import AdaptedSpec, PatchGatSpec, PixelsSpec, SavedSpec
from dopafed_common.tasks.figures import AnyScores
from dopafed_common.tasks.tally import Tally
from dopafed_common.tasks.task import PRIOR, Buffers, Outcomes

log = logging.getLogger(__name__)

_BATCH, _LARGE_BATCH = 64, 8
Given = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


def _build(spec: SavedSpec, classes: int, machine: Machine) -> Any:
    if spec.outlines:  # A hospital's own model is the same network, with other weights.
        return build(spec.outlines, classes)
    if isinstance(spec, AdaptedSpec):
        return Adapted(spec, classes, _build(spec.shared, classes, machine), machine)
    if not isinstance(spec, PixelsSpec | PatchGatSpec):
        return build(spec, classes, machine.backbones)
    from dopafed_common.models.students.networks import build_student  # torch-geometric is slow to import.

    return build_student(spec, classes)


class Classifier:
    """A trained network, with its classes, its task and its domain."""

    def __init__(self, spec: SavedSpec, classes: list[str], weights: bytes, machine: Machine | None = None) -> None:
        self.classes = list(classes)
        self.task = spec.task
        self.spec = spec
        self.machine = machine or Machine()
        self.network = _build(spec, len(classes), self.machine).eval()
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

    def predict(self, paths: Iterable[Given]) -> Any:
        """Return a row of probabilities for each example, in the order of `classes`, or in regression its number.

        In segmentation it is a list, with each example's masks as booleans: structures × its own slices, rows and
        columns.

        An example is a file. For a model of exams or volumes, it may also be a folder or a list of files.

        Every example gets its row. For one outside the model's domain a warning is logged, and `warnings` returns it.
        """
        rows = []
        for source, inputs, warning in self._read(paths):
            if warning:
                log.warning("Do not rely on the answer for %s. %s", source, warning)
            if self.spec.outlines:
                flags = inputs.canvas.as_stored(self.network.segment(inputs))
                rows.append(np.stack([flags >> place & 1 == 1 for place in range(len(self.classes))]))
            else:
                rows.append(self.classify(inputs[None])[0])
        if self.spec.outlines:
            return rows
        return self.task.answers(np.array(rows, np.float32).reshape(-1, len(self.classes)))

    def warnings(self, paths: Iterable[Given]) -> list[str]:
        """Say for each example why the model has no answer for it. The string is empty if it has one."""
        return [warning for _, _, warning in self._read(paths)]

    def _read(self, paths: Iterable[Given]) -> Iterator[tuple[Source, Any, str]]:
        """Yield each example's source, its input and its warning."""
        for given in [paths] if isinstance(paths, str | os.PathLike) else paths:
            files = Files(self._source(given))
            if self.spec.outlines:
                (scan,) = self.reader.read([files.source])
                yield files.source, scan, self.warning_for_scan(files, scan)
            else:
                views = self.reader.kind.instances(files)
                inputs = self.spec.input.pooling.pool(self.inputs_of(views))
                yield files.source, inputs, self.warning_for(files, views, inputs)

    def inputs_of(self, views: Sequence[Instance]) -> list[NDArray[np.float32]]:
        """Return the network's input for each view. This raises ImageError if the backbone fails on one."""
        try:
            rows = self.reader.encode([view.pixels for view in views])
        except BackboneError as error:
            raise ImageError(f"The backbone fails on {views[0].name}: {error}") from None
        return [row.reshape(self.spec.input.shape) for row in rows]

    def warning_for(self, files: Files, views: Sequence[Instance], inputs: NDArray[np.float32]) -> str:
        """Say why an example with these views and this input is outside the domain, or return an empty string."""
        kind = self.spec.fixed_input
        if self.domain.appearance and kind != self.spec.input:  # The domain is of the backbone before it was tuned.
            inputs = kind.pooling.pool(list(self._fixed_reader.encode([view.pixels for view in views])))
        taken = [view for view in views if view.is_as_taken] or views
        return self._warning(files, [view.pixels for view in taken], descriptor(kind, inputs))

    def warning_for_scan(self, files: Files, scan: Scan) -> str:
        """Say why a scan that is to be segmented is outside the domain, or return an empty string."""
        return self._warning(files, scan.pixels, descriptor(self.spec.scored_input, scan))

    def _warning(self, files: Files, images: Iterable[NDArray[np.float32]], described: NDArray[np.float64]) -> str:
        domain = self.domain
        if all(map(is_blank, images)):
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
        """Return the probabilities, examples × classes, for the network's inputs."""
        return self.task.probabilities(self.logits(inputs)).numpy()

    def outcomes(self, inputs: Any) -> Outcomes:
        """Return what the task needs to score these examples."""
        return self.network.outcomes(inputs) if self.spec.outlines else np.nan_to_num(self.classify(inputs))

    def tallied(self, tally: Tally, example: Any, target: NDArray[np.int64]) -> NDArray[np.float64]:
        """Return one example's row for the private evaluation, in the layout that this model's `tally` gives."""
        if self.spec.outlines:
            outcomes = self.network.outcomes([example], with_surfaces=False)
        else:
            outcomes = self.classify(example.numpy()[None])
        return self.task.tallied(tally, outcomes[0], target, self._fixed)

    def tally(self, planned: Tally) -> Tally:
        """Return the planned layout of the counts, set up with this model's prior."""
        return self.task.tally_for(planned, self._fixed)

    @cached_property
    def _fixed(self) -> Buffers:
        buffers = {name: getattr(self.network, name, None) for name in (PRIOR, *self.task.own_buffers)}
        return {name: buffer.numpy(force=True) for name, buffer in buffers.items() if buffer is not None}

    @torch.no_grad()
    def logits(self, inputs: NDArray[np.float32]) -> torch.Tensor:
        """Return the network's outputs, examples × classes."""
        if not len(inputs):
            return torch.zeros(0, len(self.classes))
        parts = torch.from_numpy(inputs).split(self._batch)
        return torch.cat([self.network(part.to(self._device)).cpu() for part in parts])

    def score(self, outcomes: Outcomes, targets: Sequence[Target], source: str, ordered: bool) -> AnyScores:
        """Return the exact scores of outcomes against their targets. `source` names the data in a report."""
        scores = self.task.score(outcomes, targets, self.classes, source, ordered)
        return scores.model_copy(update={"per": self.spec.per})

    def labels(self, probabilities: NDArray[np.float32]) -> list[str]:
        """Return for each row of probabilities the classes that the model names, joined by a bar, or its number."""
        return self.task.labels(probabilities, self.classes)

    @property
    def warning(self) -> str | None:
        """Return what must be shown wherever the model is saved or used, if it is not private."""
        return None if self.spec.is_private else NOT_PRIVATE

    @property
    def decision(self) -> str | None:
        """Return the model's thresholds and recalibration in words, if it has any."""
        return self.task.facts(self.classes).get("Decision")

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
