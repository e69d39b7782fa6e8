"""The table of tasks, and how a stored document names its task and holds its scores.

A new task is a row in `TASKS`, and its keys become a base of `NamesTask`. Nothing else lists the tasks.
"""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, Self

from pydantic import BeforeValidator, Field, SerializeAsAny, model_validator

from dopafed_common.data.listing import Listing
from dopafed_common.schema import Document, Text, absent, unset
from dopafed_common.tasks import classification, findings, regression, segmentation, survival
from dopafed_common.tasks.classes import DecisionKeys
from dopafed_common.tasks.scores import ExactScores, NoisyScores, ScoreDocument
from dopafed_common.tasks.task import Metrics, Task


class TaskKind(NamedTuple):
    """A task before a study has declared anything of it."""

    keys: type[Document]
    """The keys that a study may declare."""
    make: Callable[[Any], Task]
    """It makes the task of such a document, and raises ValueError if the keys do not fit together."""

    @property
    def default(self) -> Task:
        return self.make(self.keys())


TASKS = {
    "classification": TaskKind(DecisionKeys, classification.make_task),
    "findings": TaskKind(DecisionKeys, findings.make_task),
    "regression": TaskKind(regression.RegressionKeys, regression.make_task),
    "segmentation": TaskKind(segmentation.SegmentationKeys, segmentation.make_task),
    "survival": TaskKind(survival.SurvivalKeys, survival.make_task),
}
SINGLE_LABEL, FINDINGS = TASKS["classification"].default, TASKS["findings"].default
MEASURES = {key: measure for kind in TASKS.values() for key, measure in kind.default.metrics.measures.items()}
"""Every task's headline scores, for a document that names one by its key alone."""


class NamesTask(DecisionKeys, segmentation.SegmentationKeys, survival.SurvivalKeys, regression.RegressionKeys):
    """A document with the keys of a task's `spelling`."""

    multi_label: Annotated[bool, Field(exclude_if=unset)] = False
    """Whether the classes are findings, of which an example can have any number."""
    task_name: Annotated[
        Text | None,
        BeforeValidator(lambda name: None if name == "classification" else name),
        Field(alias="task", exclude_if=absent),
    ] = None
    """What is predicted: `classification`, which is the default and includes findings, `regression`,
    `segmentation` or `survival`."""

    @model_validator(mode="after")
    def _task_is_known(self) -> Self:
        _ = self.task  # Making the task raises ValueError if the keys do not fit.
        return self

    @property
    def task(self) -> Task:
        named = [name for name in TASKS if name != "findings"]
        if self.task_name and self.task_name not in named:
            raise ValueError(f"task: this version of dopafed has no task {self.task_name!r}, only {', '.join(named)}")
        if self.task_name and self.multi_label:
            raise ValueError(f"multi_label: is not for the task {self.task_name}; remove it")
        kind = TASKS["findings" if self.multi_label else self.task_name or "classification"]
        declared = {key: getattr(self, key) for key in _DECLARED if getattr(self, key)}
        for key in declared:
            if key not in kind.keys.model_fields:
                raise ValueError(f"{key}: is not for the task {kind.default.name}; remove it, or set task")
        return kind.make(kind.keys.model_construct(**declared))


_DECLARED = [key for key in NamesTask.model_fields if key not in ("multi_label", "task_name")]


def task_of(listing: Listing) -> Task:
    """Return the task that a dataset's label table suggests."""
    return FINDINGS if listing.multi_label else SINGLE_LABEL


def named_task(name: str | None) -> Task | None:
    """Return the task that `--task` names, or None for classes, of which the data says whether they are findings."""
    named = NamesTask.checked({"task": name}, "--task")
    return named.task if named.task_name else None


def _read_as(document_of: Callable[[Metrics], type[ScoreDocument]]) -> BeforeValidator:
    """Return a validator that reads stored scores as the first task's document whose keys they have."""

    def read(stored: Any) -> Any:
        if not isinstance(stored, dict):
            return stored
        documents = [document_of(kind.default.metrics) for kind in TASKS.values()]
        for document in documents:
            required = {key for key, field in document.model_fields.items() if field.is_required()}
            if required <= stored.keys() <= document.model_fields.keys():
                return document.model_validate(stored)
        return documents[0].model_validate(stored)  # This raises an error that names the keys.

    return BeforeValidator(read)


AnyScores = Annotated[SerializeAsAny[ExactScores], _read_as(lambda metrics: metrics.exact)]
AnyPrivateScores = Annotated[SerializeAsAny[NoisyScores], _read_as(lambda metrics: metrics.noisy)]
