"""The table of tasks, and the one place that reads how a stored document names its task."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from dopafed_common.data.records import Listing
from dopafed_common.schema import Document, Text, absent, unset
from dopafed_common.tasks.findings import MultiLabel
from dopafed_common.tasks.single_label import SingleLabel
from dopafed_common.tasks.task import Task

SINGLE_LABEL, FINDINGS = SingleLabel(), MultiLabel()
TASKS: list[Task] = [SINGLE_LABEL, FINDINGS]


def task_of(listing: Listing) -> Task:
    """The task that a dataset's labels suggest."""
    return FINDINGS if listing.multi_label else SINGLE_LABEL


class NamesTask(Document):
    """A document with the keys of a task's `spelling`."""

    multi_label: Annotated[bool, Field(exclude_if=unset)] = False
    task_name: Annotated[Text | None, Field(alias="task", exclude_if=absent)] = None
    """This names any task other than the two that `multi_label` tells apart."""

    @property
    def task(self) -> Task:
        return self._found_task()

    def _found_task(self) -> Task:
        given = {key: value for key, value in (("multi_label", self.multi_label), ("task", self.task_name)) if value}
        for task in TASKS:
            if task.spelling == given:
                return task
        raise ValueError(f"task: this version of dopafed has no task {self.task_name!r}; remove it, or upgrade")

    @model_validator(mode="after")
    def _task_is_known(self) -> Self:
        self._found_task()
        return self
