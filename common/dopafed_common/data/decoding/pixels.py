"""What all decoders share: their result, the CT window, the test of a file's format, and scaling to [0, 1].

This module imports no decoder, so that a program loads pydicom and nibabel only when it meets their files.
"""

import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from dopafed_common.data.limits import Allowance, NotReadable
from dopafed_common.errors import UserError
from dopafed_common.schema import Document

DICOM_MARK = 132
"""How many bytes `is_dicom` needs."""
# Without its preamble, a file starts with an element of group 2 or, in either byte order, of group 8.
_FIRST_GROUPS = (b"\x02\x00", b"\x08\x00", b"\x00\x08")
_NIFTI_MARK = 348
GZIP = b"\x1f\x8b"
NRRD = b"NRRD000"
_META_IMAGE = re.compile(rb"(Comment *=.*\n)*(ObjectType|NDims) *=")
_BAND_PIXELS = 2**18


class CtWindow(Document):
    """The range of Hounsfield units that is shown from black to white."""

    centre: Annotated[float, Field(ge=-10_000, le=30_000)]
    """The value that is shown as middle grey, such as 40 for soft tissue."""
    width: Annotated[float, Field(ge=2, le=70_000)]
    """The distance from black to white, such as 400 for soft tissue."""


@dataclass(frozen=True)
class DecodedImage:
    """One frame of a file, as a viewer shows it."""

    pixels: NDArray[np.float32]
    """Height × width × 1 or 3, in [0, 1]."""
    frames: int = 1
    """The number of frames in the file."""
    is_ct: bool = False


def ct_window_of(numbers: Sequence[float] | None) -> CtWindow | None:
    """Return the window that a user gave as a centre and a width, or None if they gave none."""
    if numbers is None:
        return None
    if len(numbers) != 2:
        raise UserError("A CT window is a centre and a width in Hounsfield units, such as 40,400.")
    return CtWindow.checked({"centre": float(numbers[0]), "width": float(numbers[1])}, "The CT window")


def is_dicom(start: bytes) -> bool:
    """Return whether a file that starts with these bytes is DICOM."""
    return start[128:DICOM_MARK] == b"DICM" or start[:4] == b"DICM" or start[:2] in _FIRST_GROUPS


def is_itk_format(content: bytes) -> bool:
    """Return whether a file's content is NRRD or MetaImage."""
    return content.startswith(NRRD) or bool(_META_IMAGE.match(content[:_NIFTI_MARK]))


def is_volume_content(content: bytes) -> bool:
    """Return whether the module `nifti` reads it: NIfTI 1 or 2, which may be packed with gzip, NRRD or MetaImage."""
    if is_itk_format(content):
        return True
    start = content[:_NIFTI_MARK]
    if content.startswith(GZIP):
        try:
            start = zlib.decompressobj(16 + zlib.MAX_WBITS).decompress(content[: 2**17], _NIFTI_MARK)
        except zlib.error:
            return False
    return start[344:] == b"n+1\0" or start[4:8] == b"n+2\0"


def bands(height: int, width: int) -> list[slice]:
    """Return an image's rows in parts, so that a step which makes copies needs little memory."""
    rows = _BAND_PIXELS // width or 1
    return [slice(start, min(start + rows, height)) for start in range(0, height, rows)]


def claim_image(allowance: Allowance, height: int, width: int, bytes_per_pixel: int) -> None:
    """Claim the memory for decoding an image of this size.

    This includes the copies of a band, and resizing, whose first pass keeps up to 1,024 floats of each row.
    """
    allowance.claim(height * width * bytes_per_pixel + 64 * _BAND_PIXELS + 4 * 1024 * height)


def by_own_range(values: NDArray[np.generic], counted: NDArray[np.bool_] | None = None) -> NDArray[np.float32]:
    """Return values scaled so that the darkest becomes 0 and the brightest 1. Only the `counted` ones set the range."""
    inside = values if counted is None or not counted.any() else values[counted]
    low, high = float(inside.min()), float(inside.max())
    if not np.isfinite([low, high]).all():
        raise NotReadable("has pixels that are not finite.")
    del inside
    scaled = np.empty(values.shape, np.float32)
    for rows in bands(*values.shape[:2]):
        part = np.subtract(values[rows], low, dtype=np.float32 if values.itemsize <= 2 else np.float64)
        part /= high - low or 1
        scaled[rows] = part.clip(0, 1, out=part)
    return scaled


def by_depth(values: NDArray[np.generic], bits: int) -> NDArray[np.float32]:
    """Return values scaled so that the largest number of so many bits becomes 1."""
    scaled = np.divide(values, 2**bits - 1, dtype=np.float32)
    return scaled.clip(0, 1, out=scaled)
