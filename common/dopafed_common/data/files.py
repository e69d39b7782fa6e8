"""Finding image files, and knowing them by content."""

import hashlib
import os
import unicodedata
from collections import defaultdict
from functools import cached_property
from pathlib import Path, PurePosixPath

from dopafed_common.data.images import read_file
from dopafed_common.errors import UserError

_NOT_IMAGES = {".csv", ".tsv", ".txt", ".md", ".json", ".toml", ".xml", ".xlsx", ".ini", ".db"}


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def files_under(folder: Path) -> list[Path]:
    """Every file that should be an image, at any depth and in a fixed order."""
    found: list[Path] = []
    visited: set[str] = set()
    for parent, folders, names in os.walk(folder, followlinks=True, onerror=_refuse_folder):
        if (real := os.path.realpath(parent)) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not is_clutter(name))
        paths = (Path(parent, name) for name in sorted(names) if not is_clutter(name))
        found += [path for path in paths if path.suffix.lower() not in _NOT_IMAGES]
    return found


def _refuse_folder(error: OSError) -> None:
    raise UserError(f"The folder {error.filename} cannot be read: {error.strerror}.")


def content_hash(path: Path) -> str:
    return hashlib.sha256(read_file(path)).hexdigest()


class FileFinder:
    """Finds the files that a label file may mean by a name."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def matches(self, name: str) -> list[Path]:
        """The file at that path; or else those whose path ends so, whatever the case and with or without extension."""
        name = name.replace("\\", "/")
        if os.path.isfile(self._folder / name):
            return [Path(os.path.abspath(self._folder / name))]
        return self._by_ending.get(_folded(str(PurePosixPath(name))), [])

    @cached_property
    def _by_ending(self) -> dict[str, list[Path]]:
        index = defaultdict(list)
        for path in files_under(self._folder):
            parts = path.relative_to(self._folder).parts
            for start in range(len(parts)):
                ending = PurePosixPath(*parts[start:])
                for name in {str(ending), str(ending.with_suffix(""))}:
                    index[_folded(name)].append(path)
        return index


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
