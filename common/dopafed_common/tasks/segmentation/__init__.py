"""Segmentation: each example has masks, which mark the study's structures in its image or its volume.

The masks are read together with the image, so an example's target only says which structures they delineate. A
network trains on a sample of an example's pixels, and answers for all of them.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import Field

from dopafed_common.data.categories import PRESENT, UNKNOWN, Target
from dopafed_common.data.example_types import IMAGE, IMAGES, VOLUME, ExampleType, Scope
from dopafed_common.data.headers import Headers
from dopafed_common.data.instances import Files
from dopafed_common.data.limits import ImageError
from dopafed_common.data.listing import Listing
from dopafed_common.data.masks.canvas import Canvas, Size, canvas_of, masked_source
from dopafed_common.data.masks.finding import list_with_masks
from dopafed_common.data.masks.labels import declared_keys, labelled
from dopafed_common.data.masks.masks import read_masks
from dopafed_common.data.masks.structures import (
    BACKGROUND,
    DEFAULT_STRUCTURE,
    MAX_STRUCTURES,
    Codes,
    Flags,
    MaskValues,
    Structures,
    decided,
    name_key,
)
from dopafed_common.data.masks.unknown import as_cell, for_masks, unknown_flags, unknown_names, with_aliases
from dopafed_common.data.meanings import Meanings
from dopafed_common.data.read_options import IGNORE, NONE, ReadOptions
from dopafed_common.data.records import Exam, Findings, Record, masks_of
from dopafed_common.data.text import class_key
from dopafed_common.schema import Document, absent
from dopafed_common.tasks.segmentation.metrics import SegmentationMetrics
from dopafed_common.tasks.segmentation.objective import SegmentationObjective
from dopafed_common.tasks.task import (
    Answer,
    Labels,
    Predictor,
    Targets,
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
    tumour = 2 }`. List under `background` any that you do not want, and under `ignore` any that count in no loss and
    in no score. Without it, a mask's name says which structure it is, or its one value other than black is the only
    structure."""
    codes: Annotated[Codes | None, Field(exclude_if=absent)] = None
    """For segmentation, the code of each structure in the DICOM SEG files that the model writes, such as
    `{ liver = "SCT:10200004" }` for SNOMED CT. A structure without one is coded as tissue."""


class SegmentationLabels(Labels):
    """A label is one or more mask files."""

    are_masks = True

    def __init__(self, mask_values: MaskValues | None, codes: Codes | None = None) -> None:
        self.mask_values = mask_values
        self._coded = list(codes or ())
        structures = [name for name in mask_values or () if class_key(name) not in (BACKGROUND, IGNORE)]
        self.default_classes = structures or [DEFAULT_STRUCTURE]

    def problem(self, classes: Sequence[str]) -> str | None:
        names = set(map(class_key, classes))
        if len(classes) > MAX_STRUCTURES or BACKGROUND in names:
            return f"classes: should be at most {MAX_STRUCTURES} structures, without the background"
        if not names.issuperset(map(class_key, self._coded)):
            return f"codes: should have only the classes as its keys, which are {', '.join(classes)}"
        values = {
            class_key(name): set(map(str.casefold, map(str, own))) for name, own in (self.mask_values or {}).items()
        }
        if values and not names <= values.keys() <= {*names, BACKGROUND, IGNORE}:
            return (
                f"mask_values: should have a key for each of the classes, and otherwise only {BACKGROUND} and {IGNORE}"
            )
        if values and IGNORE not in names:
            ignored = values.pop(IGNORE, set())
            if any(ignored & own for own in values.values()):
                return f"mask_values: a value under {IGNORE} should have no other meaning"
            if len(names) == MAX_STRUCTURES and set.intersection(*(values[name] for name in names)):
                return f"mask_values: no value should be in all {MAX_STRUCTURES} structures"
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
        listing = list_with_masks(data, reading, scope, extra_column, headers)
        is_open = scope.per is None and listing.per == IMAGE.name
        if is_open and any(listing.header(mask).modality == "RTSTRUCT" for mask in listing.masks):
            listing = list_with_masks(data, reading, replace(scope, per=VOLUME), extra_column, listing.header)
        problems = list(listing.problems)
        if classes:
            named = {name: record for record in listing.records for name in unknown_names(record)}
            problems += [
                f"{record.path} has the cell {as_cell(name)!r}, and the study has only {', '.join(classes)}"
                for name, record in named.items()
                if not Structures(classes).flag(name) and name_key(name) not in map(name_key, reading.aliases)
            ]
        records = [self.with_aliases(record, reading) for record in listing.records]
        return replace(listing, records=records, problems=problems)

    def with_aliases(self, record: Record, reading: ReadOptions) -> Record:
        return with_aliases(record, reading.aliases)

    def targets(self, records: Sequence[Record], classes: Sequence[str], source: Path) -> list[Target]:
        """Return for each structure PRESENT if it is delineated, even as empty, and UNKNOWN if it is not."""
        unknown = (unknown_flags(record, Structures(classes, self.mask_values)) for record in records)
        return [tuple(UNKNOWN if flags >> place & 1 else PRESENT for place in range(len(classes))) for flags in unknown]

    def blank(self, classes: int) -> Targets:
        return np.full(classes, PRESENT)

    def inspect(self, record: Record, classes: Sequence[str], per: ExampleType) -> tuple[Record, dict[str, Size]]:
        files, structures = Files(record.path), Structures(classes, self.mask_values)
        canvas = canvas_of(files, masked_source(files, per))
        flags, masks = read_masks(masks_of(record.path), files, canvas, structures)
        unknown = unknown_flags(record, structures)
        for own in flags:
            own[:] = decided(own) & (structures.every_flag & ~unknown)
        sizes = canvas.sizes(flags, classes)
        label = Findings(tuple(name for name in classes if sizes[name].pixels), tuple(structures.names_in(unknown)))
        if isinstance(record.path, Exam):  # An approval lists a healthy image without a mask as a plain file.
            record = replace(record, path=replace(record.path, masks=tuple(masks)))
        return replace(record, label="" if record.split == "public" else label), sizes

    def cautions(self, records: Sequence[Record], targets: Sequence[Target], classes: Sequence[str]) -> list[str]:
        structures, found = Structures(classes, self.mask_values), list[str]()
        for masks in (masks_of(record.path) for record in records):
            with suppress(ImageError):
                found += labelled(masks, for_masks(structures, masks)).cautions
        marks = [np.broadcast_to(target, len(classes)) for target in targets]
        for place, name in enumerate(classes):
            lacking = sum(own[place] == UNKNOWN for own in marks)
            if lacking:
                found.append(
                    f"{lacking:,} of {len(records):,} examples do not delineate {name}, which counts in no loss and in "
                    "no score there."
                )
            if lacking < len(records) and not any(name in record.names for record in records):
                found.append(
                    f"No mask shows {name}, so a model would learn that it is absent everywhere here. If it is not "
                    f"delineated, say so with --alias '{name}=unknown'."
                )
        return list(dict.fromkeys(found))

    def groups(self, records: Sequence[Record], listing: Listing, classes: Sequence[str]) -> dict[str, list[Record]]:
        groups = {name: [record for record in records if name in record.names] for name in classes}
        return groups | {"empty masks": [record for record in records if record.label and not record.names]}

    def infer(self, records: Sequence[Record], listing: Listing, reading: ReadOptions) -> dict[str, Any]:
        """Return the structures and their values, if the dataset names them and the study declares no values."""
        masks = [mask for record in records for mask in masks_of(record.path)]
        if self.mask_values or not any(mask.labels for mask in masks):
            return super().infer(records, listing, reading)
        return declared_keys(masks, reading.aliases, listing.source)

    def columns(self, records: Sequence[Record], classes: Sequence[str], source: Path) -> list[Sequence[str]]:
        structures, rows = Structures(classes, self.mask_values), []
        for record in records:
            unknown = structures.names_in(unknown_flags(record, structures))
            rows.append([*([mask.path for mask in masks_of(record.path)] or [NONE]), *map(as_cell, unknown)])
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
    codes: Codes | None
    values_key = "sizes"

    def answer(self, outputs: Segmented, classes: Sequence[str]) -> Answer:
        from dopafed_common.data.masks.writing import write_mask  # pydicom is slow to import.

        structures = Structures(classes, self.mask_values, codes=self.codes)
        mask = write_mask(structures, outputs.files, outputs.canvas, outputs.flags)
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
        if keys.codes:
            found["Codes"] = ", ".join(f"{name} {code}" for name, code in keys.codes.items())
        return found

    return Task(
        name="segmentation",
        spelling={"task": "segmentation", **keys.model_dump()},
        labels=SegmentationLabels(keys.mask_values, keys.codes),
        objective=SegmentationObjective(),
        metrics=SegmentationMetrics(),
        predictor=SegmentationPredictor(keys.mask_values, keys.codes),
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
