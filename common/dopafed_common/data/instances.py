"""Cutting an example's files into instances, which are the square images that a network sees.

Every instance has one layout, whatever the files were: float32 values from 0 to 1, in channels × size × size.

The cut has two steps. The first reads headers, and sorts an example's `Files` into instance sources: images, loops and
volumes. A source knows how many instances it has and their cache keys, so a reader can skip the second step, which
decodes one source by itself.

Neither step sees any file but the example's own.
"""

import hashlib
import io
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dopafed_common.data.decoding.pixels import CtWindow
from dopafed_common.data.files import file_hash, read_file
from dopafed_common.data.images import resized
from dopafed_common.data.input_columns import Covariate
from dopafed_common.data.limits import ImageError
from dopafed_common.data.records import Source, files_of, joint_hash
from dopafed_common.data.slide_formats import has_slide_suffix, is_slide, is_slide_file

MAX_TILES = 16
DEFAULT_MICRONS_PER_PIXEL = 0.5


@dataclass(frozen=True)
class Cut:
    """What a study declares about how files become instances."""

    channels: tuple[str, ...] = ()
    """The sequences or stains of an example, in their order. Without any, it is read as a viewer shows it."""
    microns_per_pixel: float | None = None
    """The resolution of a slide's tiles."""
    image_size: int = 224
    """The side of an instance, in pixels."""
    regions: int = 0
    """How many regions of a volume become instances, beside its means."""
    covariates: tuple[Covariate, ...] = ()
    """The columns whose values join the example's instances."""

    @property
    def tile_resolution(self) -> float:
        """Return the µm that one pixel of a slide's tile covers."""
        return self.microns_per_pixel or DEFAULT_MICRONS_PER_PIXEL

    @property
    def tile_microns(self) -> float:
        """Return the side of a slide's tile, in µm."""
        return self.tile_resolution * self.image_size


class Box(NamedTuple):
    """Where a tile lies, in the pixels of its slide's finest level."""

    left: int
    top: int
    right: int
    bottom: int


@dataclass(frozen=True)
class Instance:
    """One square image that a network sees of an example."""

    name: str
    pixels: NDArray[np.float32]
    """The layout is channels × size × size, with values from 0 to 1."""

    @property
    def is_as_taken(self) -> bool:
        """Return whether a viewer would show this as an image or as slices, and not as a reformatted plane."""
        return True

    def located(self, size: int) -> NDArray[np.float32]:
        """Return an image of about this size that shows a reader where the instance lies, or else its own pixels."""
        return self.pixels

    def halves(self) -> Sequence["Instance"]:
        """Return an instance for each half of this one's slices, if it has several."""
        return ()


def spread(count: int, limit: int) -> list[int]:
    """Return at most `limit` indices that are spread evenly over `count`."""
    kept = min(count, limit)
    return [(2 * number + 1) * count // (2 * kept) for number in range(kept)]


def mosaic(images: Sequence[NDArray[np.float32]], size: int | None = None) -> NDArray[np.float32]:
    """Return one square image of up to 16 others, row by row. It has their size unless `size` is given.

    The images are repeated to fill the square, so that a blank tile never stands for a count.
    """
    kept = [images[index] for index in spread(len(images), MAX_TILES)]
    size = size or images[0].shape[-1]
    across = math.ceil(math.sqrt(len(kept)))
    if across == 1 and size == kept[0].shape[-1]:
        return kept[0]
    rows = [[kept[(row * across + column) % len(kept)] for column in range(across)] for row in range(across)]
    return resized(np.block(rows).transpose(1, 2, 0), size)


class Files:
    """One example's files. Each is hashed when it is first read, and must be the same whenever it is read again."""

    def __init__(self, source: Source, read: Callable[[Path], bytes] = read_file, sha256: str | None = None) -> None:
        """`sha256` is the joint hash with which the files were approved, if they were."""
        self.source, self.paths = source, files_of(source)
        self._read, self._approved_hash = read, sha256
        self.hashes: dict[Path, str] = {}
        self._only_content: bytes | None = None
        self._stamps: dict[Path, tuple[int, ...]] = {}

    def content(self, path: Path) -> bytes:
        """Return a file's bytes, or raise ImageError if it cannot be read or has changed since it was first read."""
        if self._only_content is not None:
            return self._only_content
        content = self._read(path)
        sha256 = hashlib.sha256(content).hexdigest()
        if self.hashes.setdefault(path, sha256) != sha256:
            raise ImageError(f"{path} changed while it was being read.")
        if len(self.paths) == 1:
            self._only_content = content
        return content

    def is_slide(self, path: Path) -> bool:
        """Return whether a file is a slide or a part of one, whose `content` is then not to be had."""
        if self._read is read_file:
            return is_slide_file(path)
        return has_slide_suffix(path) or is_slide(io.BytesIO(self._read(path)))

    @contextmanager
    def in_place(self, path: Path) -> Iterator[Path]:
        """Give a path at which a library can open a file, which is hashed as a stream the first time.

        A file that is only in memory, as an upload is, stays there.
        """
        if self._read is not read_file:
            if not hasattr(os, "memfd_create"):
                raise ImageError(f"{path} is a slide, which only a server on Linux takes. Use `dopafed predict`.")
            with open(os.memfd_create("slide"), "wb") as file:
                file.write(self.content(path))
                file.flush()
                yield Path(f"/proc/self/fd/{file.fileno()}")
            return
        if path not in self._stamps:
            stamp = _stamp(path)
            self.hashes[path] = file_hash(path)
            self._stamps[path] = stamp
        try:
            yield path
        except Exception:
            self.require_untouched([path])  # A change is the likelier cause.
            raise
        self.require_untouched([path])

    def require_untouched(self, paths: Sequence[Path]) -> None:
        """Raise ImageError if a file that is read in place has been written to or replaced since it was hashed."""
        for path in paths:
            if path in self._stamps and _stamp(path) != self._stamps[path]:
                raise ImageError(f"{path} changed while it was being read.")

    def require_unchanged(self) -> None:
        """Raise ImageError unless the files that have been read so far are exactly the approved ones."""
        if self._approved_hash is not None and joint_hash(self.hashes.values()) != self._approved_hash:
            raise ImageError(f"{self.source} has changed since the study was approved.")


def _stamp(path: Path) -> tuple[int, ...]:
    try:
        status = os.stat(path)
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class InstanceSource(ABC):
    """An image, a loop, a volume or a slide among an example's files. It is decoded by itself, into its instances."""

    count = 1
    """The number of its instances, which is known before it is decoded."""
    is_large = True
    """Large sources are decoded one at a time."""
    kind = ""
    """The word that tells the instances of one file apart in a cache key."""

    def __init__(self, files: Files, paths: Sequence[Path], takes_window: bool, size: int = 0) -> None:
        """`takes_window` says whether a CT window may change its pixels, and `size` is its file's size in bytes."""
        self.paths, self.takes_window, self.size = paths, takes_window, size
        self._files = files

    def keys(self, window: CtWindow | None) -> list[str]:
        """Return a cache key for each instance. It names all that the instance depends on, but for its size."""
        key = joint_hash(self._files.hashes[path] for path in self.paths)
        if window and self.takes_window:
            key += f"@{window.centre},{window.width}"
        if not self.kind:
            return [key]
        return [f"{key} {self.kind} {number}" for number in range(self.count)]

    def needs_trial(self, window: CtWindow | None) -> bool:
        """Return whether decoding this source could fail although each of its files has been decoded by itself."""
        return self.takes_window and (window is not None or self.count > 1)

    @abstractmethod
    def instances(self, window: CtWindow | None, size: int) -> Sequence[Instance]:
        """Decode the instances in a CT window, and resize them to `size`. This raises ImageError if it cannot."""

    def stream(self, window: CtWindow | None, size: int, numbers: Iterable[int]) -> Iterator[Instance]:
        """Yield the instances with these numbers, in that order. Any step may raise ImageError.

        A slide decodes each tile only when it is asked for, and all its tiles together would not fit in memory.
        """
        decoded = self.instances(window, size)
        for number in numbers:
            yield decoded[number]

    def boxes(self) -> Sequence[Box] | None:
        """Return where each instance lies if it is a tile of a known place. None is decoded for this."""
        return None
