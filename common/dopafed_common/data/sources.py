"""Where one example comes from: a file, or the files of an exam, with any masks."""

import hashlib
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple


class Mask(NamedTuple):
    path: str
    sha256: str = ""
    """Once it is known, any other content is refused."""


@dataclass(frozen=True, slots=True)
class Exam:
    name: str
    files: tuple[Path, ...]
    """In the order of their paths."""
    masks: tuple[Mask, ...] = ()
    """The files that outline it. They are its label, and no part of what it is known by."""

    def __str__(self) -> str:
        place = str(place_of(self))
        return place if place.endswith(self.name) else f"the exam {self.name!r}" + f" in {place}" * (place != ".")


Source = Path | Exam


def files_of(source: Source | str) -> tuple[Path, ...]:
    return source.files if isinstance(source, Exam) else (Path(source),)


def masks_of(source: Source | str) -> tuple[Mask, ...]:
    return source.masks if isinstance(source, Exam) else ()


def place_of(source: Source) -> Path:
    """Its one file, or the folder that holds them all."""
    files = files_of(source)
    return files[0] if len(files) == 1 else Path(os.path.commonpath(files) or ".")


def joint_hash(hashes: Iterable[str]) -> str:
    """One hash for several, in whatever order they come. One alone stands for itself."""
    found = sorted(hashes)
    return found[0] if len(found) == 1 else hashlib.sha256(" ".join(found).encode()).hexdigest()
