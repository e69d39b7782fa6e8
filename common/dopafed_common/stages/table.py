"""The table of stages, in the order in which they run."""

from typing import Annotated

from dopafed_common.models.families import Family
from dopafed_common.schema import one_of
from dopafed_common.stages.design import Design
from dopafed_common.stages.evaluation import EvaluationStage
from dopafed_common.stages.kind import StageKind
from dopafed_common.stages.statistics import StatisticsStage
from dopafed_common.stages.survey import SurveyStage
from dopafed_common.stages.training import TrainingStage
from dopafed_common.stages.voting import VotingStage
from dopafed_common.tasks.task import Task

SURVEY, STATISTICS = SurveyStage(), StatisticsStage()
STAGES: dict[str, StageKind] = {
    kind.name: kind for kind in (SURVEY, STATISTICS, TrainingStage(), VotingStage(), EvaluationStage())
}

StageName = Annotated[str, one_of(STAGES)]


def stages_of(design: Design) -> list[StageKind]:
    return [kind for kind in STAGES.values() if kind.is_in(design)]


def require_compatible(task: Task, family: Family, **used: object) -> None:
    """`used` says of each setting that a task or a family may conflict with whether the study has it."""
    for setting, message in {**task.conflicts, **family.conflicts}.items():
        if used.get(setting):
            raise ValueError(message)
