"""Which files in a dataset's folder are examples, and which of them a label file's cell refers to.

`ExampleFilter` leaves out masks, documents and DICOM files that are no images, each by its own name and header alone.
`FileFinder` finds the files and folders that a name may mean. `References` adds the DICOM files with that number in
their header, and returns every meaning, so that an ambiguous cell can be refused.
"""

import bisect
import itertools
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from dopafed_common.data.files import is_in_archive, iter_files
from dopafed_common.data.headers import Headers
from dopafed_common.data.labels.columns import bare
from dopafed_common.data.links import is_loop

_MASK = "(masks?|seg|segs|segmentations?|gt|ground[ _-]?truths?|annotations?|superpixels|label[ _-]?maps?)"
_VOLUME = r"\.(nii|nii\.gz|nrrd|mha)$"
# A class may be called label_1, so that word marks a mask only at the end of a name, or in the name of a volume.
_MASK_FILE = re.compile(
    rf"^{_MASK}([_. -]|[0-9]|$)|[_. -]{_MASK}([_ -]?[0-9]+)?(\.[a-z]+[0-9]?){{0,2}}$"
    rf"|(^|[_. -])(labels?|truth)(\.[a-z]+){{1,2}}$|^labels?[_-]?[0-9]+{_VOLUME}"
)
_SPLIT = "(?:train|training|val|valid|validation|test|testing)"
_MASK_FOLDER = re.compile(rf"(.*[_ -])?{_MASK}")
_LABEL_FOLDER = re.compile(rf"({_SPLIT}[_ -]?)?(?:{_MASK}|labels?|truths?|outlines|contours)(?:tr|ts|va|val)?")
_SPLIT_LAST = re.compile(rf"(?:{_MASK}|labels?)[_ -](?P<split>{_SPLIT})")
# What a PACS puts on a disc beside the images.
_DOCUMENTS = (".pdf", ".htm", ".html", ".css", ".js", ".exe", ".dll", ".inf", ".bat", ".ico", ".log")

# The last part of a DICOM UID is no extension, so an extension has a letter.
_EXTENSION = re.compile(r"(\.nii\.gz|\.(?=[0-9]*[a-z])[a-z0-9]+)$")
_MAX_FOUND = 5
_MAX_PATH = 4096
_ABSOLUTE = re.compile("([a-z]:)?/")
_Index = list[tuple[str, str]]
"""Paths, sorted by their text backwards and without an extension, so that those with one ending lie together."""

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


def is_mask(path: Path | str, root: Path | str) -> bool:
    """Return whether a file's name, or that of a folder between it and `root`, says that it is a mask."""
    *folders, name = os.fspath(path).removeprefix(os.path.join(root, "")).casefold().split(os.sep)
    return bool(_MASK_FILE.search(name)) or any(without_mask_words(one, is_folder=True) != one for one in folders)


def without_mask_words(name: str, is_folder: bool = False) -> str:
    """Return a name without the words that mark a mask. It must be in lower case and have no extension."""
    if not is_folder:
        words = f"({_MASK}|labels?|truth)"
        return re.sub(rf"^{words}([_. -]|(?=[0-9])|$)|[_. -]{words}([_ -]?[0-9]+)?$", "", name, count=1)
    before = _MASK_FOLDER.fullmatch(name) or _LABEL_FOLDER.fullmatch(name)
    if before:
        return before[1] or ""
    after = _SPLIT_LAST.fullmatch(name)
    return after["split"] if after else name


def kind_by_name(path: Path, root: Path | str) -> str:
    """Return what files with such a path are called, or an empty text for one that may be an example."""
    if path.name.lower().endswith(_DOCUMENTS):
        return "documents and programs"
    return "masks" if is_mask(path, root) else ""


class ExampleFilter:
    """A filter for files that no row names one by one. It keeps those that it has `left_out`, by kind."""

    def __init__(self, root: Path, headers: Headers) -> None:
        self._root, self._headers = root, headers
        self.left_out: dict[str, list[Path]] = defaultdict(list)
        self._counted: set[Path] = set()

    def examples(self, paths: Iterable[Path | str]) -> list[Path]:
        """Return the paths that may be examples."""
        kept: list[Path] = []
        for path in map(Path, paths):
            kind = kind_by_name(path, self._root) or self._headers(path).no_example
            if not kind:
                kept.append(path)
            elif path not in self._counted:
                self._counted.add(path)
                self.left_out[kind].append(path)
        return kept


class FileFinder:
    """An index of the files and folders in a label file's folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = os.path.abspath(folder)

    def matches(self, name: str) -> list[Path]:
        """Return the file at this path, or else some whose path ends so, in any case and with or without extension."""

        def is_file(path: str) -> bool:
            return os.path.isfile(path) or is_in_archive(Path(path)) or is_loop(path)

        return self._matches(name, is_file, self._files_ending_in)

    def folders(self, name: str) -> list[Path]:
        """Return folders as `matches` does files. The label file's own, and those that hold it, are no exam's."""

        def is_folder(path: str) -> bool:
            return os.path.isdir(path) and not Path(self._folder).is_relative_to(path)

        return self._matches(name, is_folder, lambda ending: _ending_in(self._folder_index, ending))

    @cached_property
    def files(self) -> list[str]:
        return list(iter_files(Path(self._folder)))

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
        stem = _EXTENSION.sub("", name)
        if stem != name:
            yield from (path for path in _ending_in(self._file_index, stem) if _folded(path).endswith(f"/{name}"))

    @cached_property
    def _file_index(self) -> _Index:
        return sorted((_EXTENSION.sub("", _folded(path))[::-1], path) for path in self.files)

    @cached_property
    def _folder_index(self) -> _Index:
        folders: set[str] = set()
        for path in self.files:
            parent = os.path.dirname(path)
            while len(parent) > len(self._folder) and parent not in folders:
                folders.add(parent)
                parent = os.path.dirname(parent)
        return sorted((_folded(folder)[::-1], folder) for folder in folders)


def _ending_in(index: _Index, name: str) -> Iterator[str]:
    start = f"/{name}"[::-1]
    for place in range(bisect.bisect_left(index, (start,)), len(index)):
        if not index[place][0].startswith(start):
            return
        yield index[place][1]


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold().replace(os.sep, "/")


class Reference(NamedTuple):
    """One meaning of a cell: a description for messages, and a function that lists its files."""

    words: str
    files: Callable[[], list[Path]]
    exam: str | None = None
    """The name of the exam that the files make, or None if this is one file."""
    is_keyed: bool = False


CaseNamed = Callable[[str], list[Path] | None]
"""It returns the scans that a layout knows by a name, or None for another name."""


class References:
    """A resolver of the cells that name files, folders, DICOM exams or a layout's cases."""

    def __init__(self, folder: Path, headers: Headers, case_named: CaseNamed | None = None) -> None:
        self.case_named = case_named or (lambda name: None)
        self.finder, self.example_filter = FileFinder(folder), ExampleFilter(folder, headers)
        self._folder, self._headers, self._has_keys = folder, headers, False

    def of(self, name: str, column: str) -> list[Reference]:
        """Return all that a cell of this column could mean.

        No meaning hides another, since that may be another patient's.
        """
        kind, case = bare(column), self.case_named(name.replace("\\", "/").rstrip("/"))
        if case:
            return [Reference(f"the case {name!r}", case.copy)]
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
        """Yield a warning if cells were DICOM numbers and some files have no header by which they could be found."""
        if not self._has_keys:
            return
        lost = self.example_filter.examples(self._by_key.get(_NO_KEY, ()))
        if lost:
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
            return Reference(os.path.join(folder, ""), lambda: self.example_filter.examples(iter_files(folder)), exam)

        if is_only_exact and not os.path.isdir(os.path.join(self._folder, name)):
            return []
        found = self.finder.folders(name)
        return list(map(reference, [path for path in found if not is_mask(path / "0", self._folder)] or found))

    def _keyed(self, name: str, fields: Sequence[str]) -> list[Reference]:
        found = {field: self._by_key[field, name] for field in fields if (field, name) in self._by_key}
        self._has_keys |= bool(found)
        usable = self.example_filter.examples
        return [Reference(f"the {_KEYS[field]}", partial(usable, found[field]), name, is_keyed=True) for field in found]

    @cached_property
    def _by_key(self) -> dict[tuple[str, str], list[Path]]:
        found = defaultdict(list)
        for path in map(Path, self.finder.files):
            header = self._headers(path)
            keys = [(field, getattr(header, field)) for field in _KEYS if getattr(header, field)]
            for key in keys or [_NO_KEY]:
                found[key].append(path)
        return dict(found)


def _distinct(found: list[Reference]) -> list[Reference]:
    """Drop the references whose files are all among another's, as when a folder is named after its exam's number."""
    if len(found) < 2:
        return found
    kept: list[tuple[Reference, set[Path]]] = []
    for one in sorted(found, key=lambda one: -len(one.files())):
        if not any(files.issuperset(one.files()) for _, files in kept):
            kept.append((one, set(one.files())))
    return [one for one, _ in kept]
