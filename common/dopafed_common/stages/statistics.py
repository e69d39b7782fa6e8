"""The statistics: how many patients have each class and, if no public images tell it, what their images are like.

A head needs the mean feature, which also gives its domain. Any other model gets the mean descriptor for its domain
alone. If nothing else gives the field of view of a model that segments volumes, the statistics do.
"""

import math
from typing import NamedTuple

from dopafed_common.inputs.descriptors import HISTOGRAM_BINS
from dopafed_common.inputs.field_of_view import FieldOfViewInput
from dopafed_common.inputs.kinds import Input
from dopafed_common.stages.design import Design
from dopafed_common.stages.kind import REPEATS, Recipe, StageKind
from dopafed_common.stages.settings import StageSettings


class Part(NamedTuple):
    """A part of one patient's vector."""

    size: int
    percent: int
    """Its share of the budget. bench/domain.py chose the descriptor's."""
    words: str
    plain_words: str
    max_squared_length: int = 1
    """Of one example's values, before they are scaled."""


class StatisticsStage(StageKind):
    name = "statistics"

    def is_in(self, design: Design) -> bool:
        return design.trains

    def layout(self, design: Design) -> dict[str, Part]:
        """Return the parts that a study has, in their order."""
        model, counted, looks = design.model, design.task.words.counted, "an average of what the images show"
        parts = {"counts": Part(design.task.counted(len(design.classes)), 1, counted, counted)}
        if model.centred_features and not (design.has_pool or design.is_continued):
            parts["features"] = Part(model.centred_features, 8, "the mean feature", looks, max_squared_length=2)
        if design.measures_appearance and model.outlines:
            parts["descriptor"] = Part(model.outlines.features, 5, "the mean token", looks)
        elif design.measures_appearance:
            parts["descriptor"] = Part(HISTOGRAM_BINS, 5, "the mean histograms of greys, colours and edges", looks)
        if design.measures_field_of_view:
            parts["field_of_view"] = Part(2, 1, "the mean field of view", "the average size of the scans")
        return parts

    def parts(self, design: Design) -> dict[str, int]:
        return {name: part.size for name, part in self.layout(design).items()}

    def scales(self, design: Design) -> dict[str, float]:
        """Return each part's scale. It gives the part its share, and keeps an example's whole vector at most 1 long."""
        parts, percent = self.layout(design), self._percent(design)
        return {name: math.sqrt(part.percent / (percent * part.max_squared_length)) for name, part in parts.items()}

    def inputs(self, design: Design) -> list[Input]:
        kind = design.model.fixed_input
        if design.measures_field_of_view:
            return [kind, FieldOfViewInput(kind.image_size, None, per=kind.per)]
        return [kind]

    def recipe(self, design: Design, asked: StageSettings) -> Recipe:
        return Recipe(REPEATS, 1.0, self._percent(design) / 100)

    def contents(self, design: Design) -> str:
        return " and ".join(part.words for part in self.layout(design).values())

    def plain_contents(self, design: Design) -> str:
        return " and ".join(part.plain_words for part in self.layout(design).values())

    def _percent(self, design: Design) -> int:
        return sum(part.percent for part in self.layout(design).values())
