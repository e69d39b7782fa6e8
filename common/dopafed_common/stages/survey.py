"""The survey: how many patients there are, of each class and in each group of the study's columns."""

from dopafed_common.data.groups import group_names
from dopafed_common.inputs.kinds import Input
from dopafed_common.stages.design import Design
from dopafed_common.stages.kind import REPEATS, Recipe, StageKind
from dopafed_common.stages.settings import StageSettings

_COUNT_SHARE = 0.25


class SurveyStage(StageKind):
    name = "survey"
    product = "the noisy counts over all hospitals"

    def is_in(self, design: Design) -> bool:
        return design.surveys

    def parts(self, design: Design) -> dict[str, int]:
        tables = {f"column {name}": len(group_names(column)) for name, column in design.columns.items()}
        return {"patients": 1, "classes": len(design.task.surveyed(design.classes)), **tables}

    def scales(self, design: Design) -> list[float]:
        """Of each part. A patient's part is at most 1 long before that, and their whole vector after it."""
        tables = sum(size > 0 for size in self.parts(design).values()) - 1
        others = ((1 - _COUNT_SHARE) / max(tables, 1)) ** 0.5
        return [
            _COUNT_SHARE**0.5 if tables else 1,
            others * design.task.survey_scale(design.classes),
            *[others] * len(design.columns),
        ]

    def inputs(self, design: Design) -> list[Input]:
        """It looks at none, but counts only the examples that can be read."""
        return [design.model.fixed_input]

    def recipe(self, design: Design, asked: StageSettings) -> Recipe:
        return Recipe(REPEATS, 1.0, asked.survey.share if asked.survey.share < 1 else None)

    def contents(self, design: Design) -> str:
        return f"counts of {design.unit}s" + "".join(f", by {name}" for name in ["class", *design.columns])

    def facts(self, design: Design, share: float) -> dict[str, str]:
        whom = "who train" if design.trains or design.distillation else "in the data"
        counted = f"the {design.unit}s {whom}, if they have one of the study's labels"
        return {"Survey": f"{min(share, 1):.0%} of the budget, on counts of {counted}"}
