"""All that the ServerApp is given."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dopafed_common.data.classes import Target
from dopafed_common.results.result import TestSetProblem
from dopafed_common.study.terms import Study
from dopafed_server.planning.checkpoint import Checkpoint
from dopafed_server.planning.voting_pool import VotingPool

NO_TEST_SET = hashlib.sha256().hexdigest()


@dataclass(frozen=True)
class Inputs:
    """The server's own images, as one network takes them."""

    pool: NDArray[np.float32]
    test: NDArray[np.float32]


@dataclass(frozen=True)
class Distilling:
    pool: VotingPool
    inputs: Inputs
    """The student's. Its pool is the images that are voted on."""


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

    def test_set_problem(self, first_pin: str | None) -> TestSetProblem:
        """What has become of the test set that the study began with."""
        if self.test_pin is not None and self.test_pin == first_pin:
            return None
        return "changed" if self.test_labels else "missing"
