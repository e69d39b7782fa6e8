"""How large an image may be. Both limits are tried before anything is decoded."""

from dopafed_common.errors import UserError

# Pillow's own limit. The largest mammograms have about 40 million.
MOST_PIXELS = 178_956_970
MOST_BYTES = 2**30


class ImageError(UserError):
    """A file that is not a readable image."""


class NotReadable(Exception):
    """Why, in words that follow the file's name."""


def too_many_pixels() -> NotReadable:
    return NotReadable(f"has more than the limit of {MOST_PIXELS:,} pixels. Scale it down, or cut it into tiles.")


def check_pixels(height: int, width: int) -> None:
    if height * width > MOST_PIXELS:
        raise too_many_pixels()
