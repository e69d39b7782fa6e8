"""The table of tasks, and the one place that reads how a stored document names its task."""

from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from dopafed_common.data.listing import Listing
from dopafed_common.data.masks.structures import MaskValues
from dopafed_common.schema import Document, Text, absent, unset
from dopafed_common.tasks.findings import MultiLabel
from dopafed_common.tasks.of_classes import DECISION
from dopafed_common.tasks.regression import Regression
from dopafed_common.tasks.segmentation import Segmentation
from dopafed_common.tasks.single_label import SingleLabel
from dopafed_common.tasks.task import Task

SINGLE_LABEL, FINDINGS = SingleLabel(), MultiLabel()
TASKS: list[Task] = [SINGLE_LABEL, FINDINGS, Regression(), Segmentation()]
_CLASSIFICATION = "classification"
_Threshold = Annotated[float, Field(gt=0, le=1)]
_Line = Annotated[list[Annotated[float, Field(ge=-1e4, le=1e4)]], Field(min_length=2, max_length=2)]
_End = Annotated[float, Field(ge=-1e15, le=1e15)]


def task_of(listing: Listing) -> Task:
    """The task that a dataset's classes suggest."""
    return FINDINGS if listing.multi_label else SINGLE_LABEL


class NamesTask(Document):
    """A document with the keys of a task's `spelling`."""

    multi_label: Annotated[bool, Field(exclude_if=unset)] = False
    task_name: Annotated[
        Text | None,
        BeforeValidator(lambda name: None if name == _CLASSIFICATION else name),
        Field(alias="task", exclude_if=absent),
    ] = None
    """This names any task other than the two that `multi_label` tells apart."""
    range: Annotated[list[_End] | None, Field(min_length=2, max_length=2, exclude_if=absent)] = None
    measured_in: Annotated[Text | None, Field(exclude_if=absent)] = None
    mask_values: Annotated[MaskValues | None, Field(exclude_if=absent)] = None
    thresholds: Annotated[list[_Threshold | None] | None, Field(max_length=1000, exclude_if=absent)] = None
    calibration: Annotated[list[_Line] | None, Field(max_length=1000, exclude_if=absent)] = None

    @property
    def task(self) -> Task:
        return self._found_task()

    def _found_task(self) -> Task:
        given = {key: value for key, value in (("multi_label", self.multi_label), ("task", self.task_name)) if value}
        declared = {
            key: value for key in ("range", "measured_in", "mask_values", *DECISION) if (value := getattr(self, key))
        }
        for task in TASKS:
            if task.spelling == given:
                return task.declared(declared)
        if self.task_name in (names := [task.spelling["task"] for task in TASKS if "task" in task.spelling]):
            raise ValueError(f"multi_label: is not for the task {self.task_name}; remove it")
        raise ValueError(
            f"task: this version of dopafed has no task {self.task_name!r}, only {', '.join([_CLASSIFICATION, *names])}"
        )

    @model_validator(mode="after")
    def _task_is_known(self) -> Self:
        self._found_task()
        return self


def named_task(name: str | None) -> Task | None:
    """None for classes, of which the data says whether they are findings."""
    named = NamesTask.checked({"task": name}, "--task")
    return named.task if named.task_name else None
