"""Decoding every image of a dataset once, to find what is wrong before a study depends on it."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from dopafed_common.data.decoding.picture import CtWindow, Picture
from dopafed_common.data.files import read_file
from dopafed_common.data.images import decode_to, pixel_hash
from dopafed_common.data.limits import ImageError
from dopafed_common.data.parallel import in_parallel
from dopafed_common.errors import listed
from dopafed_common.progress import CHECKING, Progress, silent

MEND = "Mend these files, or take them out of the dataset:"


@dataclass(frozen=True, slots=True)
class Inspected:
    sha256: str
    """Of the file."""
    pixels: str
    """The hash of its picture."""
    frames: int
    is_ct: bool
    is_blank: bool


def inspect(
    paths: Sequence[Path], ct_window: CtWindow | None = None, progress: Progress = silent
) -> Iterator[Inspected | ImageError]:
    """One for each path, in their order."""

    def jobs() -> Iterator[tuple[int, Callable[[], Inspected | ImageError]]]:
        for path in paths:
            try:
                content = read_file(path)
            except ImageError as error:
                yield 0, partial(ImageError, str(error))
            else:
                yield len(content), partial(_inspected, content, str(path), ct_window)

    for done, result in enumerate(in_parallel(jobs())):
        progress(CHECKING, done, len(paths))
        yield result
    progress(CHECKING, len(paths), len(paths))


def inspect_or_refuse(
    paths: Sequence[Path], ct_window: CtWindow | None = None, progress: Progress = silent, heading: str = MEND
) -> list[Inspected]:
    """Or an error that names every unreadable one."""
    found = list(inspect(paths, ct_window, progress))
    if problems := [str(one) for one in found if isinstance(one, ImageError)]:
        raise listed(heading, problems)
    return [one for one in found if isinstance(one, Inspected)]


def _inspected(content: bytes, name: str, ct_window: CtWindow | None) -> Inspected | ImageError:
    def described(picture: Picture) -> Inspected:
        pixels, sha256 = picture.pixels, hashlib.sha256(content).hexdigest()
        return Inspected(sha256, pixel_hash(pixels), picture.frames, picture.is_ct, bool(pixels.min() == pixels.max()))

    try:
        return decode_to(described, content, name, ct_window)
    except ImageError as error:
        return ImageError(str(error))  # Without the traceback, which holds the file.
