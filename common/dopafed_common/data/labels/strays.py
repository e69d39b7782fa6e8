"""Files that lie among the images and are no examples. Each is known by its own name and header alone."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from dopafed_common.data.headers import Headers

_MASK = "(masks?|seg|segs|segmentations?|gt|ground[ _-]?truths?|annotations?|superpixels)"
_MASK_FILE = re.compile(rf"^{_MASK}([_. -]|[0-9]|$)|[_. -]{_MASK}([_ -]?[0-9]+)?(\.[a-z]+[0-9]?){{0,2}}$")
_MASK_FOLDER = re.compile(rf"(.*[_ -])?{_MASK}|labels(tr|ts)?")
# What a PACS puts on a disc beside the images.
_DOCUMENTS = (".pdf", ".htm", ".html", ".css", ".js", ".exe", ".dll", ".inf", ".bat", ".ico", ".log")


def is_mask(path: Path | str, root: Path | str) -> bool:
    *folders, name = os.fspath(path).removeprefix(os.path.join(root, "")).casefold().split(os.sep)
    return bool(_MASK_FILE.search(name)) or any(map(_MASK_FOLDER.fullmatch, folders))


def without_mask_words(name: str, is_folder: bool = False) -> str:
    """What is left of a mask's name in lower case and without its extension, or of its folder's."""
    if is_folder:
        return (match[1] or "") if (match := _MASK_FOLDER.fullmatch(name)) else name
    return re.sub(rf"^{_MASK}([_. -]|(?=[0-9])|$)|[_. -]{_MASK}([_ -]?[0-9]+)?$", "", name, count=1)


def kind_by_name(path: Path, root: Path | str) -> str:
    """What such files are called, or nothing for one that may be an example."""
    return "documents and programs" if path.name.lower().endswith(_DOCUMENTS) else "masks" * is_mask(path, root)


class Sieve:
    """For files that no row names one by one."""

    def __init__(self, root: Path, headers: Headers) -> None:
        self._root, self._headers = root, headers
        self.left_out: dict[str, list[Path]] = defaultdict(list)
        self._counted: set[Path] = set()

    def examples(self, paths: Iterable[Path | str]) -> list[Path]:
        kept: list[Path] = []
        for path in map(Path, paths):
            kind = kind_by_name(path, self._root) or self._headers(path).no_example
            if not kind:
                kept.append(path)
            elif path not in self._counted:
                self._counted.add(path)
                self.left_out[kind].append(path)
        return kept
