"""Each example has masks, which outline the study's structures in its picture or its volume.

The masks are a part of what is read of an example, so its target says nothing. An outcome has a row for each structure:
the pixels that the two outlines share, those that they have in all, and the distance between their surfaces in
millimetres and in pixels, of which one at most is known.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from dopafed_common.data.categories import Target
from dopafed_common.data.example_types import ExampleType, Scope
from dopafed_common.data.headers import Headers
from dopafed_common.data.instances import Files
from dopafed_common.data.listing import Listing
from dopafed_common.data.masks.canvas import Size, canvas_of, masked_source
from dopafed_common.data.masks.finding import list_with_masks
from dopafed_common.data.masks.masks import read_masks
from dopafed_common.data.masks.structures import BACKGROUND, DEFAULT_STRUCTURE, MAX_STRUCTURES, Structures
from dopafed_common.data.read_options import NONE, ReadOptions
from dopafed_common.data.records import Exam, Findings, Record, masks_of
from dopafed_common.data.text import class_key
from dopafed_common.privacy.exact import Link
from dopafed_common.tasks.figures import Figures, MeasureKey
from dopafed_common.tasks.overlaps import OverlapTally, dice
from dopafed_common.tasks.task import Buffers, Outcomes, Task, TaskWords
from dopafed_common.tasks.weighted import ratio

if TYPE_CHECKING:
    from torch import Tensor


class Segmentation(Task):
    name = "segmentation"
    study_format = 5
    conflicts = MappingProxyType(
        {
            "ordered": "ordered: structures have no order; remove it",
            "balance": "training.balance: the loss already weighs each structure by its size; remove it",
            "distillation": (
                "distillation: teachers would have to vote on every pixel, and the noise of so many votes drowns "
                "them, so segmentation cannot distil"
            ),
            "other_network": "model: segmentation trains a head on a backbone's tokens; remove its other settings",
            "per_exam": 'model.per: a mask outlines one "image" or one "volume"',
        }
    )
    family = "outline"
    has_masks = True
    link: Link = "sigmoid"
    clip = 0.005
    measures = "dice", "iou", "surface_distance"
    words = TaskWords(
        classes="Structures",
        in_review="Structures to outline",
        decision="Enlarge each structure's map bilinearly to the image's own size, and take it from 0.5.",
        counted="a count of them",
        tallied="Dice scores",
        typical="Dice is 0.8",
    )

    def __init__(self, values: Mapping[str, Sequence[int | str]] | None = None) -> None:
        self.mask_values = values
        self.spelling = {"task": self.name, **({"mask_values": values} if values else {})}
        self.default_classes = [name for name in values or () if class_key(name) != BACKGROUND] or [DEFAULT_STRUCTURE]

    def declared(self, keys: Mapping[str, Any]) -> Task:
        super().declared({key: value for key, value in keys.items() if key != "mask_values"})
        return Segmentation(keys.get("mask_values"))

    def problem(self, classes: Sequence[str]) -> str | None:
        names = set(map(class_key, classes))
        if len(classes) > MAX_STRUCTURES or BACKGROUND in names:
            return f"classes: should be at most {MAX_STRUCTURES} structures, without the background"
        if self.mask_values and names != set(map(class_key, self.mask_values)) - {BACKGROUND}:
            return f"mask_values: should have a key for each of the classes, and otherwise only {BACKGROUND}"
        return None

    def facts(self, classes: Sequence[str]) -> dict[str, str]:
        values = [f"{name} {' or '.join(map(str, own))}" for name, own in (self.mask_values or {}).items()]
        return super().facts(classes) | ({"Values in the masks": ", ".join(values)} if values else {})

    def survey(
        self,
        data: Path,
        reading: ReadOptions,
        classes: Sequence[str] | None,
        scope: Scope,
        extra_column: str | None = None,
        headers: Headers | None = None,
    ) -> Listing:
        return list_with_masks(data, reading, scope, extra_column, headers)

    def examined(self, record: Record, classes: Sequence[str], per: ExampleType) -> Record:
        return self.measured(record, classes, per)[0]

    def measured(self, record: Record, classes: Sequence[str], per: ExampleType) -> tuple[Record, dict[str, Size]]:
        """Return the record as `examined` does, and the size of each structure in its masks."""
        assert isinstance(record.path, Exam)
        files = Files(record.path)
        canvas = canvas_of(files, masked_source(files, per))
        flags, masks = read_masks(record.path.masks, files, canvas, Structures(classes, self.mask_values))
        sizes = canvas.sizes(flags, classes)
        present = Findings(tuple(name for name, size in sizes.items() if size.pixels))
        return replace(record, path=replace(record.path, masks=tuple(masks)), label=record.label and present), sizes

    def read_from(self, records: Sequence[Record], listing: Listing, reading: ReadOptions) -> dict[str, Any]:
        return {"classes": self.default_classes}

    def grouped(self, records: Sequence[Record], listing: Listing, classes: Sequence[str]) -> dict[str, list[Record]]:
        groups = {name: [record for record in records if name in record.names] for name in classes}
        return groups | {"empty masks": [record for record in records if record.label and not record.names]}

    def targets(self, records: Sequence[Record], classes: Sequence[str], source: Path) -> list[Target]:
        return [0] * len(records)

    def label_columns(
        self, records: Sequence[Record], classes: Sequence[str], source: Path
    ) -> tuple[Sequence[str], list[list[str]]]:
        rows = [[mask.path for mask in masks_of(record.path)] or [NONE] for record in records]
        width = max(map(len, rows), default=1)
        return [f"mask {number}" for number in range(width)], [row + [""] * (width - len(row)) for row in rows]

    def surveyed(self, classes: Sequence[str]) -> Sequence[str]:
        return ()

    def survey_row(self, target: NDArray[np.int64], classes: int) -> NDArray[np.float64]:
        return np.zeros(0)

    def wanted(self, target: NDArray[np.int64], classes: int) -> NDArray[np.float64]:
        return np.full(classes, np.nan)

    def probabilities(self, logits: "Tensor") -> "Tensor":
        return logits.sigmoid()

    def counts(self, target: NDArray[np.int64], classes: int) -> NDArray[np.float64]:
        return np.ones(1)

    def counted(self, classes: int) -> int:
        return 1

    def shares(self, counts: NDArray[np.float64], noise: float) -> NDArray[np.float64]:
        return np.ones(1)

    def tally(self, classes: int, classifiers: int, *, counts_answers: bool = True) -> OverlapTally:
        return OverlapTally(classes)

    def tallied(
        self, tally: OverlapTally, outcome: Outcomes, target: NDArray[np.int64], fixed: Buffers
    ) -> NDArray[np.float64]:
        return outcome[:, :2].T.ravel().astype(np.float64)

    def score(
        self, outcomes: Outcomes, targets: Sequence[Target], classes: Sequence[str], source: str, ordered: bool = False
    ) -> Figures:
        def means(some: Outcomes) -> dict[MeasureKey, float]:
            found = _means(_measures(some, unit), np.ones((1, len(some))))
            return {key: float(value) for key, (value,) in found.items() if np.isfinite(value)}

        unit = _unit(outcomes)
        return Figures.model_validate(
            {
                "source": source,
                "images": len(outcomes),
                "measured_in": unit,
                "by_structure": {name: means(outcomes[:, [n]]) for n, name in enumerate(classes) if len(classes) > 1},
                **dict(means(outcomes).items()),
            }
        )

    def weighted_scores(
        self, outcomes: Outcomes, wanted: NDArray[np.float64], weights: NDArray[np.float64]
    ) -> dict[str, NDArray[np.float64]]:
        return dict(_means(_measures(outcomes, _unit(outcomes)), weights).items())


def _unit(outcomes: Outcomes) -> str:
    """Where only some files say how large their pixels are, the distance is of those."""
    return "mm" if np.isfinite(outcomes[..., 2]).any() else "pixels"


def _measures(outcomes: Outcomes, unit: str) -> dict[MeasureKey, NDArray[np.float64]]:
    dices = dice(*np.moveaxis(outcomes[..., :2].astype(float), 2, 0))
    return {
        "dice": dices,
        "iou": dices / (2 - dices),
        "surface_distance": outcomes[..., 2 + (unit != "mm")].astype(float),
    }


def _means(
    measures: Mapping[MeasureKey, NDArray[np.float64]], weights: NDArray[np.float64]
) -> dict[MeasureKey, NDArray[np.float64]]:
    return {
        key: ratio(weights @ np.nansum(values, axis=1), weights @ np.isfinite(values).sum(axis=1))
        for key, values in measures.items()
    }
