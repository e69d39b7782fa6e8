"""Decoding images, the same way for training and for prediction."""

import io
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from dopafed_common.errors import UserError

# Pillow knows more, but some of its readers start other programs.
_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP")


class ImageError(UserError):
    """A file that is not a readable image."""


def load_image(path: str | os.PathLike[str]) -> NDArray[np.float32]:
    """An image as H×W×3 float32 in [0, 1], upright. Grey deeper than 8 bits is scaled by its own range."""
    return decode(read_file(Path(path)), str(path))


def read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ImageError(f"{path} cannot be read: {error.strerror}.") from None


def decode(content: bytes, name: str) -> NDArray[np.float32]:
    with _opened(content, name) as image:
        return _pixels(ImageOps.exif_transpose(image))


def check_header(content: bytes, name: str) -> None:
    """Refuse a file that is not an image at all, without the time that decoding takes."""
    with _opened(content, name):
        pass


@contextmanager
def _opened(content: bytes, name: str) -> Iterator[Image.Image]:
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(io.BytesIO(content), formats=_FORMATS) as opened:
            yield opened
    except Image.UnidentifiedImageError:
        raise ImageError(f"{name} is not a PNG, JPEG, TIFF, BMP or WebP image.") from None
    except Exception as error:  # Decoders raise all kinds, and one bad file must not stop a hospital.
        raise ImageError(f"{name} cannot be decoded: {error}") from None


def _pixels(image: Image.Image) -> NDArray[np.float32]:
    if image.mode.startswith(("I", "F")):
        grey = np.asarray(image, dtype=np.float64)
        if not np.isfinite(grey).all():
            raise ValueError("it has pixels that are not finite")
        grey = (grey - grey.min()) / (np.ptp(grey) or 1)
        return np.repeat(grey.astype(np.float32)[..., None], 3, axis=2)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    return np.asarray(image.convert("RGB"), dtype=np.float32) / np.float32(255)


def resized(image: NDArray[np.float32], size: int) -> NDArray[np.float32]:
    """The whole image as 3×size×size. Nothing is cropped, since a finding may lie at the edge."""
    channels = [Image.fromarray(image[..., c]).resize((size, size), Image.Resampling.BICUBIC) for c in range(3)]
    return np.stack([np.asarray(channel) for channel in channels]).clip(0, 1)
