"""The public images that teachers vote on, and how they are cut into messages."""

import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dopafed_common.errors import RunError, UserError
from dopafed_common.study.distillation import PoolPin, pool_hash
from dopafed_common.study.plan import LEAST_POOL

_PART = 8 * 2**20


@dataclass(frozen=True)
class VotingPool:
    """Distinct files in the order of their hashes. So a cut at the end is a fair sample, and names play no part."""

    places: list[int]
    """Among all public images."""
    paths: list[Path]
    hashes: list[str]
    pin: PoolPin

    @classmethod
    def chosen(cls, paths: Sequence[Path], hashes: Sequence[str], most: int) -> "VotingPool":
        by_hash = dict(sorted({content: place for place, content in enumerate(hashes)}.items())[:most])
        if len(by_hash) < LEAST_POOL:
            raise UserError(
                f"Distillation needs at least {LEAST_POOL} different public images, and there are {len(by_hash)}. "
                "A hundred or more work better."
            )
        kept = [paths[place] for place in by_hash.values()]
        pin = PoolPin(images=len(kept), size=sum(path.stat().st_size for path in kept), sha256=pool_hash(by_hash))
        return cls(list(by_hash.values()), kept, list(by_hash), pin)

    def part(self, first: int) -> list[bytes]:
        """The next files from the place `first`, until they fill a message."""
        contents, size = [], 0
        for path, expected in itertools.islice(zip(self.paths, self.hashes, strict=True), first, None):
            contents.append(path.read_bytes())
            if hashlib.sha256(contents[-1]).hexdigest() != expected:
                raise RunError(f"{path} has changed since the study began. Restore it, and run the command again.")
            if (size := size + len(contents[-1])) >= _PART:
                break
        return contents
