"""Finding the files or folders that a label file may mean by a name."""

import bisect
import itertools
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from pathlib import Path, PurePosixPath

from dopafed_common.data.archive import is_in_archive
from dopafed_common.data.files import walk
from dopafed_common.data.links import is_loop

# The last part of a DICOM UID is no extension, so an extension has a letter.
_EXTENSION = re.compile(r"(\.nii\.gz|\.(?=[0-9]*[a-z])[a-z0-9]+)$")
_MAX_FOUND = 5
_MAX_PATH = 4096
_ABSOLUTE = re.compile("([a-z]:)?/")
_Index = list[tuple[str, str]]
"""Paths, sorted by their text backwards and without an extension, so that those with one ending lie together."""


class FileFinder:
    def __init__(self, folder: Path) -> None:
        self._folder = os.path.abspath(folder)

    def matches(self, name: str) -> list[Path]:
        """The file at that path; or else those whose path ends so, whatever the case and with or without extension."""

        def is_file(path: str) -> bool:
            return os.path.isfile(path) or is_in_archive(Path(path)) or is_loop(path)

        return self._matches(name, is_file, self._files_ending_in)

    def folders(self, name: str) -> list[Path]:
        """Likewise. The label file's own folder, and those that hold it, are not an exam's."""

        def is_folder(path: str) -> bool:
            return os.path.isdir(path) and not Path(self._folder).is_relative_to(path)

        return self._matches(name, is_folder, lambda ending: _ending_in(self._folder_index, ending))

    @cached_property
    def files(self) -> list[str]:
        return list(walk(Path(self._folder)))

    def _matches(
        self, name: str, exists: Callable[[str], bool], ending_in: Callable[[str], Iterable[str]]
    ) -> list[Path]:
        def some(ending: str) -> list[str]:
            return sorted(set(itertools.islice(ending_in(ending), _MAX_FOUND)))

        if len(name) > _MAX_PATH:
            return []
        name = name.replace("\\", "/")
        exact = os.path.normpath(os.path.join(self._folder, name))
        if exists(exact):
            return [Path(exact)]
        name = _folded(str(PurePosixPath(name)))
        if not _ABSOLUTE.match(name):
            return list(map(Path, some(name)))
        # Written where the export was made, so it ends with the file's path from here.
        parts, start = name.split("/"), len(self._folder.rstrip(os.sep))
        for first in range(1, len(parts)):
            ending = "/".join(parts[first:])
            found = [Path(path) for path in some(ending) if _folded(path[start:]) == f"/{ending}"]
            if found:
                return found
        return []

    def _files_ending_in(self, name: str) -> Iterator[str]:
        yield from _ending_in(self._file_index, name)
        bare = _EXTENSION.sub("", name)
        if bare != name:
            yield from (path for path in _ending_in(self._file_index, bare) if _folded(path).endswith(f"/{name}"))

    @cached_property
    def _file_index(self) -> _Index:
        return sorted((_EXTENSION.sub("", _folded(path))[::-1], path) for path in self.files)

    @cached_property
    def _folder_index(self) -> _Index:
        folders: set[str] = set()
        for path in self.files:
            while len(path := os.path.dirname(path)) > len(self._folder) and path not in folders:
                folders.add(path)
        return sorted((_folded(folder)[::-1], folder) for folder in folders)


def _ending_in(index: _Index, name: str) -> Iterator[str]:
    start = f"/{name}"[::-1]
    for place in range(bisect.bisect_left(index, (start,)), len(index)):
        if not index[place][0].startswith(start):
            return
        yield index[place][1]


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold().replace(os.sep, "/")
