"""votes.safetensors: the noisy totals, which are all that a student learns from the hospitals' teachers."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from dopafed_common.checksum import BLANK, require_undamaged, with_checksum
from dopafed_common.formats.documents import VOTES, Stored
from dopafed_common.schema import Hex32


class _Notes(Stored):
    FORMAT = VOTES
    format: int = VOTES.version
    checksum: Hex32 = BLANK
    digest: Hex32
    noise: float
    images: list[Hex32]


@dataclass(frozen=True)
class NoisyVotes:
    totals: NDArray[np.float64]
    """In votes: a row for each public image, and a column for each class."""
    noise: float
    """The standard deviation of each total's noise."""

    @classmethod
    def open(cls, path: Path) -> "NoisyVotes":
        require_undamaged(path.read_bytes(), str(path))
        with safetensors.safe_open(path, "np") as file:
            notes = _Notes.checked((file.metadata() or {}).get("dopafed", ""), str(path))
            return cls(file.get_tensor("totals"), notes.noise)

    def encoded(self, digest: str, content_hashes: list[str]) -> bytes:
        notes = _Notes(digest=digest, noise=self.noise, images=content_hashes)
        return with_checksum(safetensors.numpy.save({"totals": self.totals}, {"dopafed": notes.model_dump_json()}))
