"""The statistics: how many patients have each class and, if no public images tell it, where their features lie.

A study that segments volumes has no mean feature. If nothing else gives its field of view, the statistics do.
"""

from dopafed_common.inputs.field_of_view import FieldOfViewInput
from dopafed_common.inputs.kinds import Input
from dopafed_common.stages.design import Design
from dopafed_common.stages.kind import REPEATS, Recipe, StageKind
from dopafed_common.stages.settings import StageSettings

_COUNTS_SHARE, _COUNTS_AND_MEAN_SHARE = 0.01, 0.09


class StatisticsStage(StageKind):
    name = "statistics"

    def is_in(self, design: Design) -> bool:
        return design.trains

    def parts(self, design: Design) -> dict[str, int]:
        features = 0 if design.has_pool or design.is_continued else design.model.centred_features
        if design.measures_field_of_view:
            features = 2
        return {"counts": design.task.counted(len(design.classes)), "features": features}

    def scales(self, design: Design) -> tuple[float, float]:
        """The scale of each part. Features are √2 long, so an image's whole vector is at most 1 long."""
        if design.measures_field_of_view:  # The count and the point on the circle are each 1 long.
            return 0.5**0.5, 0.5**0.5
        return (1 / 3, 2 / 3) if self._has_features(design) else (1, 0)

    def inputs(self, design: Design) -> list[Input]:
        kind = design.model.fixed_input
        if design.measures_field_of_view:
            return [FieldOfViewInput(kind.image_size, None, per=kind.per)]
        return [kind]

    def recipe(self, design: Design, asked: StageSettings) -> Recipe:
        return Recipe(REPEATS, 1.0, _COUNTS_AND_MEAN_SHARE if self._has_features(design) else _COUNTS_SHARE)

    def contents(self, design: Design) -> str:
        if design.measures_field_of_view:
            return f"{design.task.words.counted} and the mean field of view"
        return design.task.words.counted + " and the mean feature" * self._has_features(design)

    def plain_contents(self, design: Design) -> str:
        if design.measures_field_of_view:
            return f"{design.task.words.counted} and the average size of the scans"
        return design.task.words.counted + " and an average of what the images show" * self._has_features(design)

    def _has_features(self, design: Design) -> bool:
        return self.parts(design)["features"] > 0 and not design.measures_field_of_view
