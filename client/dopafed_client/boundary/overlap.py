"""Finding a hospital's own images among the server's public ones."""

import logging

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from dopafed_client.boundary.cohort import Cohort

log = logging.getLogger(__name__)

_DIRECTIONS = 8
# Above the rounding by which one image's features differ between devices, and far below two images' difference.
_SAME = 3e-3


def report_own_images(cohort: Cohort, pool: NDArray[np.float32]) -> None:
    """Only to the local log, and nothing else changes: a refusal would tell the server that the patient is here.

    Inputs are compared, and not files, so a copy in another lossless format is found too.
    """
    size = pool[0].size
    directions = np.random.default_rng(0).standard_normal((size, _DIRECTIONS), dtype=np.float32)
    with np.errstate(all="ignore"):
        public, private = (np.nan_to_num(rows.reshape(-1, size) @ directions) for rows in (pool, cohort.inputs.numpy()))
    distances, _ = KDTree(public).query(private, distance_upper_bound=_SAME)
    if own := [place for group in cohort.groups for place in group if distances[place] <= _SAME]:
        log.warning(
            "The server's public images include %d of this hospital's own, such as %s. The guarantee does not cover "
            "the server's copies. The server is not told, and this hospital votes as usual.",
            len(own),
            cohort.paths[own[0]],
        )
