"""How large a file may be. docs/images.md states these limits, and each is tried before the memory is taken."""

from dopafed_common.errors import UserError

# Pillow's own limit. The largest mammograms have about 40 million.
MOST_PIXELS = 178_956_970
# JPEG's and DICOM's own limit. Resizing takes memory by the length of a side.
MOST_SIDE = 65_535
MOST_BYTES = 2**30
MOST_MEMORY = 2**31
"""For decoding one image, and also for all that a process decodes at once."""
MOST_HEADER = 2**23
MOST_INFLATED = 2**29
"""Of a deflated DICOM file."""
MOST_ARCHIVED = 2**20
"""Images in an .npz file. MedMNIST's largest has 236,386."""
MOST_ARCHIVED_LABELS = 2**24

MOST_TABLE_BYTES = 2**28
MOST_ROWS = 2**22
MOST_COLUMNS = 2**14
MOST_CELLS = 2**25
MOST_CELL_LENGTH = 2**17
"""The csv module's own limit."""
MOST_TEXT_BYTES = 2**22
"""Of a text file that is not a table."""


class ImageError(UserError):
    """A file that is not a readable image."""


class NotReadable(Exception):
    """Why, in words that follow the file's name."""


def in_units(size: int) -> str:
    return f"{size / 2**30:g} GiB" if size >= 2**30 else f"{size / 2**20:g} MiB"


def too_many_pixels() -> NotReadable:
    return NotReadable(f"has more than the limit of {MOST_PIXELS:,} pixels. Scale it down, or cut it into tiles.")


def check_pixels(height: int, width: int) -> None:
    if height * width > MOST_PIXELS:
        raise too_many_pixels()
    if max(height, width) > MOST_SIDE:
        raise NotReadable(f"has a side of more than the limit of {MOST_SIDE:,} pixels. Cut it into tiles.")
    if min(height, width) < 1:
        raise NotReadable("has a picture with no rows or no columns. Export it again.")
