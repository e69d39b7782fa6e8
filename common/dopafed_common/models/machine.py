"""What belongs to one machine, and so is no part of a study."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Machine:
    cache: Path | None = None
    device: str = "cpu"
    public_cache: Path | None = None
    """For the images that a server sends. In a hospital's own cache, a quick answer would tell that it has one."""
    backbones: Path | None = None
    """Where backbones are kept for a machine that cannot fetch them."""
