"""Decoding images, the same way for training and for prediction."""

import hashlib
import io
import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dopafed_common.data.decoding import rasters
from dopafed_common.data.decoding.picture import CtWindow, Picture, ct_window_of, is_dicom
from dopafed_common.data.files import read_file
from dopafed_common.data.limits import ImageError, NotReadable

_ROWS_AT_ONCE = 256


def load_image(path: str | os.PathLike[str], *, ct_window: tuple[float, float] | None = None) -> NDArray[np.float32]:
    """An image as H×W×3 float32 in [0, 1], as a viewer shows it. `ct_window` is a centre and a width for DICOM CT."""
    return in_colour(decode(read_file(Path(path)), str(path), ct_window_of(ct_window)).pixels)


def decode(content: bytes, name: str, ct_window: CtWindow | None = None) -> Picture:
    try:
        if not is_dicom(content):
            return rasters.picture(content)
        from dopafed_common.data.decoding import dicom  # pydicom is slow to import.

        return dicom.picture(content, ct_window)
    except NotReadable as reason:
        raise ImageError(f"{name} {reason}") from None
    except Exception as error:  # Decoders raise all kinds, and one bad file must not stop a hospital.
        reason_words = " ".join(str(error).split()) or type(error).__name__
        raise ImageError(f"{name} cannot be decoded ({reason_words:.300}). Export it again.") from None


def in_colour(pixels: NDArray[np.float32]) -> NDArray[np.float32]:
    return pixels if pixels.shape[2] == 3 else np.repeat(pixels, 3, axis=2)


def resized(image: NDArray[np.float32], size: int) -> NDArray[np.float32]:
    """The whole image as 3×size×size. Nothing is cropped, since a finding may lie at the edge."""
    planes = (Image.fromarray(image[..., channel]) for channel in range(image.shape[2]))
    channels = [np.asarray(plane.resize((size, size), Image.Resampling.BICUBIC)) for plane in planes]
    return np.stack(channels * (3 // len(channels))).clip(0, 1)


def pixel_hash(pixels: NDArray[np.float32]) -> str:
    """The same for one picture in any lossless format, and under any DICOM header that shows it alike."""
    whole = hashlib.sha256()
    for start in range(0, len(pixels), _ROWS_AT_ONCE):
        whole.update(np.ascontiguousarray(in_colour(pixels[start : start + _ROWS_AT_ONCE])).data)
    return whole.hexdigest()


def as_png(pixels: NDArray[np.float32]) -> bytes:
    """Grey keeps 16 bits if it reaches from black to white, since reading stretches such a file to that range."""
    depth = np.uint16 if pixels.shape[2] == 1 and (pixels.min(), pixels.max()) == (0, 1) else np.uint8
    levels, content = np.rint(pixels * np.iinfo(depth).max).astype(depth), io.BytesIO()
    Image.fromarray(levels[..., 0] if pixels.shape[2] == 1 else levels).save(content, "PNG", compress_level=3)
    return content.getvalue()
