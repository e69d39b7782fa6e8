"""Decoding and resizing images, in the same way for training and for prediction.

A file's content, and never its name, chooses the decoder. All decoding happens within one budget of memory.
"""

import hashlib
import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dopafed_common.data.decoding import rasters
from dopafed_common.data.decoding.pixels import CtWindow, DecodedImage, bands, ct_window_of, is_dicom, is_volume_content
from dopafed_common.data.files import read_file
from dopafed_common.data.limits import Allowance, NotReadable, explained, within_budget
from dopafed_common.data.slide_formats import IS_A_SLIDE, is_slide

T = TypeVar("T")


def load_image(path: str | os.PathLike[str], *, ct_window: tuple[float, float] | None = None) -> NDArray[np.float32]:
    """Return an image as a viewer shows it: H×W×3 float32 in [0, 1].

    `ct_window` is a centre and a width in Hounsfield units, for DICOM CT.
    """
    return in_colour(decode(read_file(Path(path)), str(path), ct_window_of(ct_window)).pixels)


def decode(content: bytes, name: str, ct_window: CtWindow | None = None) -> DecodedImage:
    """Return a file's image at full size, which is then outside the memory budget. Threads should use `decode_to`."""
    return decode_to(lambda image: image, content, name, ct_window)


def decode_resized(content: bytes, name: str, ct_window: CtWindow | None, size: int) -> NDArray[np.float32]:
    """Return a file's image as 3×size×size. `name` names the file in errors."""
    return decode_to(lambda image: resized(image.pixels, size), content, name, ct_window)


def decode_to(reduce: Callable[[DecodedImage], T], content: bytes, name: object, window: CtWindow | None = None) -> T:
    """Return what `reduce` makes of a file's image, within a budget that has room for `resized` or `pixel_hash`."""

    def image(allowance: Allowance) -> DecodedImage:
        if is_slide(io.BytesIO(content)):  # Its first page or frame may be its label.
            raise NotReadable(IS_A_SLIDE)
        if not is_dicom(content):
            if is_volume_content(content):
                raise NotReadable('is a volume. It needs a study with per = "volume" or "exam" (--per).')
            return rasters.decode_raster(content, allowance)
        from dopafed_common.data.decoding import dicom  # pydicom is slow to import.

        return dicom.decode_dicom(content, window, allowance)

    with explained(name):
        return within_budget(lambda allowance: reduce(image(allowance)))


def in_colour(pixels: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return H×W×1 or H×W×3 pixels as H×W×3."""
    return pixels if pixels.shape[2] == 3 else np.repeat(pixels, 3, axis=2)


def resized(image: NDArray[np.float32], size: int) -> NDArray[np.float32]:
    """Return a whole H×W×C image as 3×size×size. Nothing is cropped, since a finding may lie at the edge."""
    channels = [
        np.asarray(_plane(image[..., channel]).resize((size, size), Image.Resampling.BICUBIC))
        for channel in range(image.shape[2])
    ]
    return np.stack(channels * (3 // len(channels))).clip(0, 1)


def _plane(values: NDArray[np.float32]) -> Image.Image:
    parts = bands(*values.shape)
    if len(parts) == 1:
        return Image.fromarray(values)
    plane = Image.new("F", (values.shape[1], values.shape[0]), None)
    for rows in parts:
        plane.paste(Image.fromarray(values[rows]), (0, rows.start))
    return plane


def pixel_hash(pixels: NDArray[np.float32]) -> str:
    """Return a hash that is the same in any lossless format, and under any DICOM header that shows the image alike."""
    whole = hashlib.sha256()
    for rows in bands(*pixels.shape[:2]):
        whole.update(np.ascontiguousarray(in_colour(pixels[rows])).data)
    return whole.hexdigest()


def as_png(pixels: NDArray[np.float32]) -> bytes:
    """Return H×W×C pixels as the content of a PNG file.

    Grey keeps 16 bits if it reaches from black to white, since reading stretches such a file to that range.
    """
    depth = np.uint16 if pixels.shape[2] == 1 and (pixels.min(), pixels.max()) == (0, 1) else np.uint8
    levels, content = np.empty(pixels.shape, depth), io.BytesIO()
    for rows in bands(*pixels.shape[:2]):
        levels[rows] = np.rint(pixels[rows] * np.iinfo(depth).max)
    Image.fromarray(levels[..., 0] if pixels.shape[2] == 1 else levels).save(content, "PNG", compress_level=3)
    return content.getvalue()
