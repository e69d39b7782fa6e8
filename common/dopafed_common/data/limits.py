"""How large a file may be, and one budget of memory for all the threads that decode.

docs/reference/images.md states these limits, and each is checked before the memory is taken. A decoder that meets a bad
file raises `NotReadable`, and `explained` turns that into an `ImageError` that names the file.

A decoder claims memory before it takes it, going by the file's header. It starts with a small reservation. When its
claims outgrow that, it is stopped, gives everything back, waits its turn for a larger one and starts again. No thread
waits while it holds a reservation, so none can block another for good. A file is refused only for its own claims: other
threads decide when it is decoded, and never whether.

A separate process under a memory limit could not replace this. Whether a file fits in one depends on what the allocator
kept from other patients' files, and a process that dies does not say whether the file or the machine failed.
"""

import io
import math
import threading
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any, TypeVar

from dopafed_common.errors import UserError

# Pillow's own limit. The largest mammograms have about 40 million.
MAX_PIXELS = 178_956_970
# JPEG's and DICOM's own limit. Resizing takes memory by the length of a side.
MAX_SIDE = 65_535
MAX_BYTES = 2**30
MAX_MEMORY = 2**31
"""The limit for decoding one image, and also for all that a process decodes at once."""
MAX_HEADER = 2**23
MAX_INFLATED = 2**29
"""The bytes to which a deflated DICOM file may unpack."""
MAX_ARCHIVED = 2**20
"""The number of images in an .npz file. MedMNIST's largest has 236,386."""
MAX_ARCHIVED_LABELS = 2**24

MAX_KEPT_SIDE = 256
"""A decoded volume keeps at most so many voxels along an axis."""
MAX_SLICES = 2**13
"""The voxels along each axis of a volume. A whole-body CT in the thinnest slices has about 3,500."""
MAX_VOXELS = 2**31
MAX_MASK_PIXELS, MAX_MASK_VOXELS = 2**26, 2**29
MAX_EXAM_FILES = 2**15
MAX_EXAM_SOURCES = 2**10
"""The number of images and volumes in one exam."""
MAX_SLIDE_TILES = 2**18
"""The tiles of one example. A slide of 100,000 × 100,000 pixels has 199,809 of 224 pixels."""

MAX_TABLE_BYTES = 2**28
MAX_ROWS = 2**22
MAX_COLUMNS = 2**14
MAX_CELLS = 2**25
MAX_CELL_LENGTH = 2**17
"""The csv module's own limit."""
MAX_TEXT_BYTES = 2**22
"""The size of a text file that is not a table."""


T = TypeVar("T")

_FIRST_RESERVATION = 2**26
# The smallest field of a header has 8 bytes, and a parser makes objects of up to this size from it.
_FIELD, _PARSED_FIELD = 8, 1024


class ImageError(UserError):
    """A file that is not a readable image."""


class NotReadable(Exception):
    """A file cannot be read. The message gives the reason, in words that follow the file's name."""


@contextmanager
def explained(name: object) -> Iterator[None]:
    """Turn whatever goes wrong in decoding into an ImageError that starts with `name`."""
    try:
        yield
    except ImageError:
        raise
    except NotReadable as reason:
        raise ImageError(f"{name} {reason}") from None
    except MemoryError:
        raise ImageError(f"{name} cannot be decoded in the memory that is free. Free some, or scale it down.") from None
    except Exception as error:  # Decoders raise all kinds, and one bad file must not stop a hospital.
        reason_words = " ".join(str(error).split()) or type(error).__name__
        raise ImageError(f"{name} cannot be decoded ({reason_words:.300}). Export it again.") from None


def result_of(function: Callable[..., T], *arguments: Any) -> T | ImageError:
    """Return a function's result, or a copy of its ImageError without the traceback, which holds the file."""
    try:
        return function(*arguments)
    except ImageError as error:
        return ImageError(str(error))


def in_units(size: int) -> str:
    """Return a number of bytes in words, as GiB or MiB."""
    return f"{size / 2**30:g} GiB" if size >= 2**30 else f"{size / 2**20:g} MiB"


def too_many_pixels() -> NotReadable:
    """Return the error for an image with more than `MAX_PIXELS` pixels."""
    return NotReadable(f"has more than the limit of {MAX_PIXELS:,} pixels. Scale it down, or cut it into tiles.")


def check_pixels(height: int, width: int) -> None:
    """Raise NotReadable if an image of this size is empty or beyond the limits."""
    if height * width > MAX_PIXELS:
        raise too_many_pixels()
    if max(height, width) > MAX_SIDE:
        raise NotReadable(f"has a side of more than the limit of {MAX_SIDE:,} pixels. Cut it into tiles.")
    if min(height, width) < 1:
        raise NotReadable("has an image with no rows or no columns. Export it again.")


def check_voxels(*shape: int) -> None:
    """Raise NotReadable if a volume of this shape is flat or beyond the limits."""
    if max(shape) > MAX_SLICES or math.prod(shape) > MAX_VOXELS:
        raise NotReadable(
            f"has {' × '.join(map(str, shape))} voxels, and the limits are {MAX_SLICES:,} along an axis and "
            f"{MAX_VOXELS:,} in all. Scale it down, or crop it."
        )
    if min(shape) < 2:
        raise NotReadable(f"has {' × '.join(map(str, shape))} voxels, which is no volume. Export it as an image.")


def open_member(zipped: zipfile.ZipFile, name: str) -> IO[bytes]:
    """Open a part of a zip file, such as an .npz or an xlsx file, so that reading it takes little memory.

    Always read the stream with a size. It then never gives more than the size that the zip file states.
    """
    # zipfile unpacks the other methods without a bound, whatever size is asked for.
    if zipped.getinfo(name).compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise NotReadable("is packed by a method that NumPy and spreadsheets do not use. Save it again.")
    return zipfile.ZipFile.open(zipped, name)


class _Budget:
    def __init__(self) -> None:
        self._free = MAX_MEMORY
        self._queue = threading.Lock()
        self._returned = threading.Condition()

    @contextmanager
    def reserved(self, size: int) -> Iterator[None]:
        # The first in the queue keeps the others out, so that small images cannot starve a large one.
        with self._queue, self._returned:
            self._returned.wait_for(lambda: self._free >= size)
            self._free -= size
        try:
            yield
        finally:
            with self._returned:
                self._free += size
                self._returned.notify()


_BUDGET = _Budget()


class _Stopped(Exception):
    """The claims have outgrown the reservation, or a limit."""


class Allowance:
    """What one attempt at a file has reserved and claimed."""

    def __init__(self, reserved: int = MAX_MEMORY) -> None:
        self.reserved, self.claimed, self._fields = reserved, 0, 0

    def claim(self, size: int, fields: int = 0) -> None:
        """Ask for `size` more bytes, and for the objects of so many more fields of a header."""
        self._fields += fields
        self.claimed += size + fields * _PARSED_FIELD
        if self.claimed > self.reserved or self._fields * _FIELD > MAX_HEADER:
            raise _Stopped

    def claim_read(self, size: int, is_parsed: bool) -> None:
        """Claim `size` bytes that are about to be read. `is_parsed` says that they may be split into fields."""
        self.claim(size, (size // _FIELD or 1) if is_parsed else 1)

    def check_limits(self) -> None:
        """Raise NotReadable if the claims are beyond the limits, so that no larger reservation would help."""
        if self._fields * _FIELD > MAX_HEADER:
            raise NotReadable(f"has a header of more than the limit of {in_units(MAX_HEADER)}. Export it again.")
        if self.claimed > MAX_MEMORY:
            raise NotReadable(
                f"would take more than the limit of {in_units(MAX_MEMORY)} of memory to decode. "
                "Scale it down, or export one image of it."
            )


def within_budget(work: Callable[[Allowance], T]) -> T:
    """Run `work` within the budget, and return its result.

    It may be started several times, and must not call this function itself.
    """
    size = _FIRST_RESERVATION
    while True:
        allowance = Allowance(size)
        with _BUDGET.reserved(size):
            try:
                result = work(allowance)
                allowance.claim(0)  # A library may have swallowed the signal to stop.
                return result
            except Exception as error:  # Libraries also wrap that signal in errors of their own.
                allowance.check_limits()
                if allowance.claimed > size:
                    size = min(max(allowance.claimed, 2 * size), MAX_MEMORY)
                elif isinstance(error, NotReadable) or size == MAX_MEMORY:
                    raise
                else:  # A small machine may have run out because of the other threads, so a failure is tried alone.
                    size = MAX_MEMORY


class MeteredFile(io.BytesIO):
    """A file in memory that claims what a parser takes for all that it reads."""

    def __init__(self, content: bytes, allowance: Allowance, *, is_parsed: bool) -> None:
        super().__init__(content)
        self.allowance: Allowance | None = allowance
        self._is_parsed, self._size = is_parsed, len(content)

    def read(self, size: int | None = -1, /) -> bytes:
        if self.allowance:
            self.allowance.claim_read(
                self._size if size is None or size < 0 else min(size, self._size), self._is_parsed
            )
        return super().read(size)
