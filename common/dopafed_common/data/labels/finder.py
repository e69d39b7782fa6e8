"""Finding the files that a label file may mean by a name."""

import bisect
import os
import re
import unicodedata
from functools import cached_property
from pathlib import Path, PurePosixPath

from dopafed_common.data.archive import is_in_archive
from dopafed_common.data.files import walk
from dopafed_common.data.links import is_loop

# The last part of a DICOM UID is no extension, so an extension has a letter.
_EXTENSION = re.compile(r"\.(?=[0-9]*[a-z])[a-z0-9]+$")
_MOST_FOUND = 5
_LONGEST_PATH = 4096
_ABSOLUTE = re.compile("([a-z]:)?/")


class FileFinder:
    def __init__(self, folder: Path) -> None:
        self._folder = str(folder)

    def matches(self, name: str) -> list[Path]:
        """The file at that path; or else those whose path ends so, whatever the case and with or without extension."""
        if len(name) > _LONGEST_PATH:
            return []
        name = name.replace("\\", "/")
        exact = os.path.abspath(os.path.join(self._folder, name))
        if os.path.isfile(exact) or is_in_archive(Path(exact)) or is_loop(exact):
            return [Path(exact)]
        name = _folded(str(PurePosixPath(name)))
        if not _ABSOLUTE.match(name):
            return self._ending_in(name)
        # Written where the export was made, so it ends with the file's path from here.
        parts, start = name.split("/"), len(self._folder.rstrip(os.sep))
        for first in range(1, len(parts)):
            ending = "/".join(parts[first:])
            if found := [path for path in self._ending_in(ending) if _folded(str(path)[start:]) == f"/{ending}"]:
                return found
        return []

    def _ending_in(self, name: str) -> list[Path]:
        found: list[str] = []
        for bare in dict.fromkeys((name, _EXTENSION.sub("", name))):
            start = f"/{bare}"[::-1]
            place = bisect.bisect_left(self._index, (start,))
            while place < len(self._index) and self._index[place][0].startswith(start) and len(found) < _MOST_FOUND:
                path = self._index[place][1]
                if bare == name or _folded(path).endswith(f"/{name}"):
                    found.append(path)
                place += 1
        return list(map(Path, sorted(set(found))))

    @cached_property
    def _index(self) -> list[tuple[str, str]]:
        """Sorted by the path backwards and without its extension, so that files with one ending lie together."""
        return sorted((_EXTENSION.sub("", _folded(path))[::-1], path) for path in walk(Path(self._folder)))


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold().replace(os.sep, "/")
