"""What every decoder gives, and the one setting that it takes."""

import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from dopafed_common.data.limits import NotReadable
from dopafed_common.data.memory import Allowance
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
    """In Hounsfield units."""

    centre: Annotated[float, Field(ge=-10_000, le=30_000)]
    width: Annotated[float, Field(ge=2, le=70_000)]


@dataclass(frozen=True)
class Picture:
    pixels: NDArray[np.float32]
    """Height × width × 1 or 3, in [0, 1]."""
    frames: int = 1
    """How many the file has."""
    is_ct: bool = False


def ct_window_of(numbers: Sequence[float] | None) -> CtWindow | None:
    if numbers is None:
        return None
    if len(numbers) != 2:
        raise UserError("A CT window is a centre and a width in Hounsfield units, such as 40,400.")
    return CtWindow.checked({"centre": float(numbers[0]), "width": float(numbers[1])}, "The CT window")


def is_dicom(start: bytes) -> bool:
    return start[128:DICOM_MARK] == b"DICM" or start[:4] == b"DICM" or start[:2] in _FIRST_GROUPS


def is_itk_format(content: bytes) -> bool:
    """Return whether it is NRRD or MetaImage."""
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
    """A picture's rows in parts, so that a step which makes copies needs little memory."""
    rows = _BAND_PIXELS // width or 1
    return [slice(start, min(start + rows, height)) for start in range(0, height, rows)]


def claim_picture(allowance: Allowance, height: int, width: int, bytes_per_pixel: int) -> None:
    """With room for the copies of a band, and for resizing, whose first pass keeps up to 1,024 floats of each row."""
    allowance.claim(height * width * bytes_per_pixel + 64 * _BAND_PIXELS + 4 * 1024 * height)


def by_own_range(values: NDArray[np.generic], counted: NDArray[np.bool_] | None = None) -> NDArray[np.float32]:
    """The darkest of the `counted` values becomes 0, and the brightest 1."""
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
    scaled = np.divide(values, 2**bits - 1, dtype=np.float32)
    return scaled.clip(0, 1, out=scaled)
