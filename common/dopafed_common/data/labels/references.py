"""What a label file's cell refers to: a file, a folder, or the DICOM files with a certain number in their header."""

import os
import re
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from dopafed_common.data.files import walk
from dopafed_common.data.headers import Headers
from dopafed_common.data.labels.columns import bare
from dopafed_common.data.labels.finder import FileFinder
from dopafed_common.data.labels.strays import Sieve, is_mask

_KEYS = {"accession": "accession number", "study": "StudyInstanceUID", "series": "SeriesInstanceUID"}
_UID = re.compile(r"[0-9]+(\.[0-9]+){2,}")


class Reference(NamedTuple):
    words: str
    files: Callable[[], list[Path]]
    exam: str | None = None
    """None if it is one file."""


class References:
    def __init__(self, folder: Path, headers: Headers) -> None:
        self.finder, self.sieve = FileFinder(folder), Sieve(folder, headers)
        self._folder, self._headers = folder, headers

    def of(self, name: str, column: str) -> list[Reference]:
        """All that a cell of this column could mean. A PACS names files 1, 2, 3, which are exams' numbers too."""
        kind = bare(column)
        if name.endswith(("/", "\\")) or kind.startswith(("folder", "dir")):
            return self._folders(name)
        if kind.startswith(("acc", "study", "series", "exam", "patient", "subject")):
            return self._keyed(name) or self._folders(name) or self._files(name)
        files = self._files(name)
        if files and all(os.path.splitext(file.words)[1] or "/" in name for file in files):
            return files
        may_be_key = _UID.fullmatch(name) or not re.search("file|path|im", kind)
        return files + ((self._keyed(name) if may_be_key else []) or self._folders(name, is_only_exact=bool(files)))

    def _files(self, name: str) -> list[Reference]:
        found = self.finder.matches(name)
        if len(found) > 1:  # A mask often has its image's name.
            found = [path for path in found if not is_mask(path, self._folder)] or found
        return [Reference(str(path), [path].copy) for path in found]

    def _folders(self, name: str, is_only_exact: bool = False) -> list[Reference]:
        def reference(folder: Path) -> Reference:
            exam = os.path.relpath(folder, self._folder).replace(os.sep, "/")
            return Reference(os.path.join(folder, ""), lambda: self.sieve.examples(walk(folder)), exam)

        if is_only_exact and not os.path.isdir(os.path.join(self._folder, name)):
            return []
        found = self.finder.folders(name)
        return list(map(reference, [path for path in found if not is_mask(path / "0", self._folder)] or found))

    def _keyed(self, name: str) -> list[Reference]:
        return [
            Reference(f"the {words}", lambda key=key: self.sieve.examples(self._by_key[key]), name)  # type: ignore[misc]
            for field, words in _KEYS.items()
            if (key := (field, name)) in self._by_key
        ][:1]

    @cached_property
    def _by_key(self) -> dict[tuple[str, str], list[Path]]:
        found = defaultdict(list)
        for path in map(Path, self.finder.files):
            header = self._headers(path)
            for field in _KEYS:
                if value := getattr(header, field):
                    found[field, value].append(path)
        return dict(found)
