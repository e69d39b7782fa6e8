"""Files that lie among the images and are no examples. Each is known by its own name and header alone."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from dopafed_common.data.headers import Headers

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


def is_mask(path: Path | str, root: Path | str) -> bool:
    *folders, name = os.fspath(path).removeprefix(os.path.join(root, "")).casefold().split(os.sep)
    return bool(_MASK_FILE.search(name)) or any(without_mask_words(one, is_folder=True) != one for one in folders)


def without_mask_words(name: str, is_folder: bool = False) -> str:
    """What is left of a mask's name in lower case and without its extension, or of its folder's."""
    if not is_folder:
        words = f"({_MASK}|labels?|truth)"
        return re.sub(rf"^{words}([_. -]|(?=[0-9])|$)|[_. -]{words}([_ -]?[0-9]+)?$", "", name, count=1)
    before = _MASK_FOLDER.fullmatch(name) or _LABEL_FOLDER.fullmatch(name)
    if before:
        return before[1] or ""
    after = _SPLIT_LAST.fullmatch(name)
    return after["split"] if after else name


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
