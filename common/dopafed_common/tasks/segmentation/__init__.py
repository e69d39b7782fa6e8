"""Segmentation: each example has masks, which mark the study's structures in its image or its volume.

The masks are read together with the image, so an example's target says nothing. A network trains on a sample of an
example's pixels, and answers for all of them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import Field

from dopafed_common.data.categories import Target
from dopafed_common.data.example_types import IMAGES, ExampleType, Scope
from dopafed_common.data.headers import Headers
from dopafed_common.data.instances import Files
from dopafed_common.data.listing import Listing
from dopafed_common.data.masks.canvas import Canvas, Size, canvas_of, masked_source
from dopafed_common.data.masks.finding import list_with_masks
from dopafed_common.data.masks.masks import read_masks
from dopafed_common.data.masks.structures import (
    BACKGROUND,
    DEFAULT_STRUCTURE,
    MAX_STRUCTURES,
    Flags,
    MaskValues,
    Structures,
)
from dopafed_common.data.meanings import Meanings
from dopafed_common.data.read_options import NONE, ReadOptions
from dopafed_common.data.records import Exam, Findings, Record, masks_of
from dopafed_common.data.text import class_key
from dopafed_common.schema import Document, absent
from dopafed_common.tasks.segmentation.metrics import SegmentationMetrics
from dopafed_common.tasks.segmentation.objective import SegmentationObjective
from dopafed_common.tasks.task import (
    Answer,
    Labels,
    Predictor,
    Task,
    TaskWords,
)

_CONFLICTS = {
    "ordered": "ordered: structures have no order; remove it",
    "balance": "training.balance: the loss already weighs each structure by its size; remove it",
    "distillation": (
        "distillation: teachers would have to vote on every pixel, and the noise of so many votes drowns "
        "them, so segmentation cannot distil"
    ),
    "other_network": "model: segmentation trains a head on a backbone's tokens; remove its other settings",
    "per_exam": 'model.per: a mask belongs to one "image" or one "volume"',
}


class SegmentationKeys(Document):
    """What a study declares of its masks."""

    mask_values: Annotated[MaskValues | None, Field(exclude_if=absent)] = None
    """For segmentation, each structure's values, segment numbers or colours in the masks, such as `{ liver = [1, 2],
    tumour = 2 }`. List under `background` any that you do not want. Without it, a mask's name says which structure it
    is, or its one value other than black is the only structure."""


class SegmentationLabels(Labels):
    """A label is one or more mask files."""

    are_masks = True

    def __init__(self, mask_values: MaskValues | None) -> None:
        self.mask_values = mask_values
        structures = [name for name in mask_values or () if class_key(name) != BACKGROUND]
        self.default_classes = structures or [DEFAULT_STRUCTURE]

    def problem(self, classes: Sequence[str]) -> str | None:
        names = set(map(class_key, classes))
        if len(classes) > MAX_STRUCTURES or BACKGROUND in names:
            return f"classes: should be at most {MAX_STRUCTURES} structures, without the background"
        if self.mask_values and names != set(map(class_key, self.mask_values)) - {BACKGROUND}:
            return f"mask_values: should have a key for each of the classes, and otherwise only {BACKGROUND}"
        return None

    def meanings(self, reading: ReadOptions, classes: Sequence[str] | None, is_workbook: bool) -> Meanings:
        return Meanings({}, classes, multi_label=False)  # A mask is no label that an alias could change.

    def list_examples(
        self,
        data: Path,
        reading: ReadOptions,
        classes: Sequence[str] | None,
        scope: Scope = IMAGES,
        extra_column: str | None = None,
        headers: Headers | None = None,
    ) -> Listing:
        return list_with_masks(data, reading, scope, extra_column, headers)

    def targets(self, records: Sequence[Record], classes: Sequence[str], source: Path) -> list[Target]:
        return [0] * len(records)

    def inspect(self, record: Record, classes: Sequence[str], per: ExampleType) -> tuple[Record, dict[str, Size]]:
        assert isinstance(record.path, Exam)
        files = Files(record.path)
        canvas = canvas_of(files, masked_source(files, per))
        flags, masks = read_masks(record.path.masks, files, canvas, Structures(classes, self.mask_values))
        sizes = canvas.sizes(flags, classes)
        present = Findings(tuple(name for name, size in sizes.items() if size.pixels))
        return replace(record, path=replace(record.path, masks=tuple(masks)), label=record.label and present), sizes

    def groups(self, records: Sequence[Record], listing: Listing, classes: Sequence[str]) -> dict[str, list[Record]]:
        groups = {name: [record for record in records if name in record.names] for name in classes}
        return groups | {"empty masks": [record for record in records if record.label and not record.names]}

    def columns(self, records: Sequence[Record], classes: Sequence[str], source: Path) -> list[Sequence[str]]:
        rows = [[mask.path for mask in masks_of(record.path)] or [NONE] for record in records]
        width = max(map(len, rows), default=1)
        return [[f"mask {number}" for number in range(width)], *(row + [""] * (width - len(row)) for row in rows)]


class Segmented(NamedTuple):
    """A network's outputs for one example, with what a mask file needs to match that example's files."""

    flags: Flags
    canvas: Canvas
    files: Files


@dataclass(frozen=True)
class SegmentationPredictor(Predictor):
    """Answers with a mask file and with each structure's size."""

    mask_values: MaskValues | None
    values_key = "sizes"

    def answer(self, outputs: Segmented, classes: Sequence[str]) -> Answer:
        from dopafed_common.data.masks.writing import write_mask  # pydicom is slow to import.

        mask = write_mask(Structures(classes, self.mask_values), outputs.files, outputs.canvas, outputs.flags)
        sizes = {name: size.amount for name, size in mask.sizes.items()}
        label = "|".join(name for name, size in sizes.items() if size)
        return Answer(label, sizes, {"measured_in": mask.sizes[classes[0]].unit}, mask)


def make_task(keys: SegmentationKeys) -> Task:
    """Return segmentation with the values that a study's masks have."""

    def facts(classes: Sequence[str]) -> dict[str, str]:
        found = {"Structures to segment": ", ".join(classes)}
        if keys.mask_values:
            values = (f"{name} {' or '.join(map(str, own))}" for name, own in keys.mask_values.items())
            found["Values in the masks"] = ", ".join(values)
        return found

    return Task(
        name="segmentation",
        spelling={"task": "segmentation", **keys.model_dump()},
        labels=SegmentationLabels(keys.mask_values),
        objective=SegmentationObjective(),
        metrics=SegmentationMetrics(),
        predictor=SegmentationPredictor(keys.mask_values),
        words=TaskWords(
            classes="Structures",
            facts=facts,
            decision="Enlarge each structure's map bilinearly to the image's own size, and take it from 0.5.",
            counted="a count of them",
            evaluated="Dice scores",
            typical="Dice is 0.8",
            verb="Segment",
            empty_label="nothing found",
        ),
        conflicts=_CONFLICTS,
        family="outline",
    )
