"""What a label file's cell refers to: a file, a folder, or the DICOM files with a certain number in their header."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

from dopafed_common.data.files import walk
from dopafed_common.data.headers import Headers
from dopafed_common.data.labels.columns import bare
from dopafed_common.data.labels.finder import FileFinder
from dopafed_common.data.labels.strays import Sieve, is_mask

_KEYS = {
    "accession": "accession number",
    "study": "StudyInstanceUID",
    "series": "SeriesInstanceUID",
    "patient": "PatientID",
}
# By the start of a column's name, the one field that its cells are of.
_FIELDS = {"acc": "accession", "studyinst": "study", "studyuid": "study", "seriesinst": "series", "seriesuid": "series"}
_OF_AN_EXAM = ("accession", "study", "series")
_NO_KEY = "", ""
_UID = re.compile(r"[0-9]+(\.[0-9]+){2,}")


class Reference(NamedTuple):
    words: str
    files: Callable[[], list[Path]]
    exam: str | None = None
    """None if it is one file."""
    is_keyed: bool = False


class References:
    def __init__(self, folder: Path, headers: Headers) -> None:
        self.finder, self.sieve = FileFinder(folder), Sieve(folder, headers)
        self._folder, self._headers, self._has_keys = folder, headers, False

    def of(self, name: str, column: str) -> list[Reference]:
        """All that a cell of this column could mean. No meaning hides another, since that may be another patient's."""
        kind = bare(column)
        if name.endswith(("/", "\\")) or kind.startswith(("folder", "dir")):
            return self._folders(name)
        field = next((field for start, field in _FIELDS.items() if kind.startswith(start)), None)
        if field:
            # A PACS names its files and folders 1, 2, 3, which are exams' numbers too.
            named = self._folders(name) + self._files(name)
            silent = [one for one in named if not any(getattr(self._headers(path), field) for path in one.files())]
            return _distinct(self._keyed(name, [field]) + [one for one in silent if one.files()])
        if kind.startswith(("study", "series", "exam", "patient", "subject")):
            fields = ["patient"] if kind.startswith(("patient", "subject")) else _OF_AN_EXAM
            return _distinct(self._folders(name) + self._keyed(name, fields) + self._files(name))
        files = self._files(name)
        if files and ("/" in name or all(os.path.splitext(file.words)[1] for file in files)):
            return files
        may_be_key = _UID.fullmatch(name) or not re.search("file|path|im", kind)
        keyed = self._keyed(name, _OF_AN_EXAM) if may_be_key else []
        return files + _distinct(self._folders(name, is_only_exact=bool(files)) + keyed)

    def cautions(self) -> Iterator[str]:
        if self._has_keys and (lost := self.sieve.examples(self._by_key.get(_NO_KEY, ()))):
            yield (
                f"{len(lost):,} files, such as {lost[0]}, have no DICOM header that can be read, so no DICOM number "
                "finds them. If they are damaged, their exams are used without them."
            )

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

    def _keyed(self, name: str, fields: Sequence[str]) -> list[Reference]:
        keys = [key for field in fields if (key := (field, name)) in self._by_key]
        self._has_keys |= bool(keys)
        return [
            Reference(f"the {_KEYS[key[0]]}", partial(self.sieve.examples, self._by_key[key]), name, is_keyed=True)
            for key in keys
        ]

    @cached_property
    def _by_key(self) -> dict[tuple[str, str], list[Path]]:
        found = defaultdict(list)
        for path in map(Path, self.finder.files):
            header = self._headers(path)
            for key in [(field, value) for field in _KEYS if (value := getattr(header, field))] or [_NO_KEY]:
                found[key].append(path)
        return dict(found)


def _distinct(found: list[Reference]) -> list[Reference]:
    """Without those whose files are all among another's, as when a folder is named after its exam's number."""
    kept: list[tuple[Reference, set[Path]]] = []
    for one in sorted(found, key=lambda one: -len(one.files())) if len(found) > 1 else ():
        if not any(files.issuperset(one.files()) for _, files in kept):
            kept.append((one, set(one.files())))
    return [one for one, _ in kept] or found
