"""How large a file may be. docs/images.md states these limits, and each is tried before the memory is taken."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from dopafed_common.errors import UserError

# Pillow's own limit. The largest mammograms have about 40 million.
MAX_PIXELS = 178_956_970
# JPEG's and DICOM's own limit. Resizing takes memory by the length of a side.
MAX_SIDE = 65_535
MAX_BYTES = 2**30
MAX_MEMORY = 2**31
"""For decoding one image, and also for all that a process decodes at once."""
MAX_HEADER = 2**23
MAX_INFLATED = 2**29
"""Of a deflated DICOM file."""
MAX_ARCHIVED = 2**20
"""Images in an .npz file. MedMNIST's largest has 236,386."""
MAX_ARCHIVED_LABELS = 2**24

MAX_SLICES = 2**13
"""Along each axis of a volume. A whole-body CT in the thinnest slices has about 3,500."""
MAX_VOXELS = 2**31
MAX_OUTLINED_PIXELS, MAX_OUTLINED_VOXELS = 2**26, 2**29
MAX_EXAM_FILES = 2**15
MAX_EXAM_PIECES = 2**10
"""Pictures and volumes in one exam."""

MAX_TABLE_BYTES = 2**28
MAX_ROWS = 2**22
MAX_COLUMNS = 2**14
MAX_CELLS = 2**25
MAX_CELL_LENGTH = 2**17
"""The csv module's own limit."""
MAX_TEXT_BYTES = 2**22
"""Of a text file that is not a table."""


class ImageError(UserError):
    """A file that is not a readable image."""


class NotReadable(Exception):
    """Why, in words that follow the file's name."""


@contextmanager
def explained(name: object) -> Iterator[None]:
    """Whatever goes wrong in decoding becomes an ImageError that names the file."""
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


def in_units(size: int) -> str:
    return f"{size / 2**30:g} GiB" if size >= 2**30 else f"{size / 2**20:g} MiB"


def too_many_pixels() -> NotReadable:
    return NotReadable(f"has more than the limit of {MAX_PIXELS:,} pixels. Scale it down, or cut it into tiles.")


def check_pixels(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise too_many_pixels()
    if max(height, width) > MAX_SIDE:
        raise NotReadable(f"has a side of more than the limit of {MAX_SIDE:,} pixels. Cut it into tiles.")
    if min(height, width) < 1:
        raise NotReadable("has a picture with no rows or no columns. Export it again.")


def check_voxels(*shape: int) -> None:
    if max(shape) > MAX_SLICES or math.prod(shape) > MAX_VOXELS:
        raise NotReadable(
            f"has {' × '.join(map(str, shape))} voxels, and the limits are {MAX_SLICES:,} along an axis and "
            f"{MAX_VOXELS:,} in all. Scale it down, or crop it."
        )
    if min(shape) < 2:
        raise NotReadable(f"has {' × '.join(map(str, shape))} voxels, which is no volume. Export it as a picture.")
