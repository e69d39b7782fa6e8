"""The server's own images: a public pool without labels, and a labelled test set."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dopafed_common.data.files import content_hash
from dopafed_common.data.listing import class_indices, read_listing, read_pool
from dopafed_common.errors import UserError
from dopafed_common.models.inputs import InputReader, Machine
from dopafed_common.models.spec import ModelSpec
from dopafed_common.progress import Progress
from dopafed_common.study.plan import CNN, Plan
from dopafed_server.proposal import require_complete


@dataclass(frozen=True)
class OwnImages:
    pool: list[Path]
    pool_hash: str | None
    test: list[Path]
    test_labels: list[int]

    @classmethod
    def of(cls, plan: Plan) -> "OwnImages":
        classes, _ = require_complete(plan)
        pool = read_pool(Path(plan.data.public)) if plan.data.public and plan.model.name != CNN else []
        contents = "".join(sorted(map(content_hash, pool)))
        pool_hash = hashlib.sha256(contents.encode()).hexdigest() if pool else None
        if plan.data.test is None:
            return cls(pool, pool_hash, [], [])
        listing = read_listing(Path(plan.data.test))
        if not (records := listing.split("test")):
            raise UserError(f"data.test: {listing.source} has no images in the split 'test'.")
        return cls(pool, pool_hash, [r.path for r in records], class_indices(records, classes, listing.source))

    def inputs(
        self, model: ModelSpec, machine: Machine, progress: Progress
    ) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Of the pool, and of the test set."""
        inputs = InputReader(model, machine).read(self.pool + self.test, progress=progress)
        return inputs[: len(self.pool)], inputs[len(self.pool) :]
