"""All that the ServerApp is given."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path

from dopafed_common.data.classes import Target
from dopafed_common.reports.result import TestSetProblem
from dopafed_common.study.terms import Study
from dopafed_common.tasks.exact_report import Who
from dopafed_common.tasks.readings import Asked
from dopafed_server.planning.checkpoint import Checkpoint
from dopafed_server.planning.own_images import Distilling, Inputs

NO_TEST_SET = hashlib.sha256().hexdigest()


@dataclass(frozen=True)
class Job:
    study: Study
    folder: Path
    inputs: Inputs
    test_labels: list[Target]
    test_source: str
    round_timeout: float
    distilling: Distilling | None = None
    checkpoint: Checkpoint | None = None
    device: str = "cpu"
    test_pin: str | None = NO_TEST_SET
    """The hash of the test images with their labels. None if they could not be read."""
    who: Who = field(default_factory=Who)
    asked: Asked = field(default_factory=Asked)
    """The levels at which the test set is read. They come from the plan, since a study may have no evaluation."""

    def test_set_problem(self, first_pin: str | None) -> TestSetProblem:
        """What has become of the test set that the study began with."""
        if self.test_pin is not None and self.test_pin == first_pin:
            return None
        return "changed" if self.test_labels else "missing"
