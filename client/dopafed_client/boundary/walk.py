"""The walk over a round's patients, in which a patient who fails counts as zero and changes nobody else."""

import logging
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from dopafed_client.boundary.cohort import Contribution
from dopafed_common.privacy.integers import Block, Products

log = logging.getLogger(__name__)


def vectors_of(contribution: Contribution, chosen: NDArray[np.intp]) -> Iterator[Block]:
    """After a failure, the remaining patients are taken one at a time. A vector is the same alone as in company."""
    done = 0
    try:
        for block in contribution.vectors(chosen):
            done += len(block.left if isinstance(block, Products) else block)
            yield block
    except Exception:
        for place in range(done, len(chosen)):
            yield from _alone(contribution, chosen[place : place + 1])


def _alone(contribution: Contribution, patient: NDArray[np.intp]) -> list[Block]:
    try:
        return list(contribution.vectors(patient))
    except Exception as error:  # Whether this hospital answers must not depend on its data.
        log.warning("One patient's or teacher's vector could not be computed, and counts as zero: %r", error)
        return []
