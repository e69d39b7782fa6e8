"""All that the ServerApp is given."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dopafed_common.data.classes import Target
from dopafed_common.study.frozen import Study
from dopafed_server.checkpoint import Checkpoint
from dopafed_server.voting_pool import VotingPool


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
