"""NIfTI files, read through nibabel one slice at a time. NRRD and MetaImage files are read as if they were NIfTI."""

import gzip
import io
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
from nibabel.arrayproxy import ArrayProxy
from nibabel.nifti1 import Nifti1Header, Nifti1Image
from nibabel.nifti2 import Nifti2Header
from numpy.typing import NDArray

from dopafed_common.data.decoding import itk_formats
from dopafed_common.data.decoding.picture import GZIP, CtWindow, is_itk_format
from dopafed_common.data.decoding.volume import Geometry, Volume, assembled
from dopafed_common.data.limits import MAX_HEADER, NotReadable, check_voxels, in_units

# nibabel mends small faults of a header, and would tell of each.
logging.getLogger("nibabel.global").disabled = True
# NIfTI's first two axes point to the right and the front, and DICOM's the other way.
TO_DICOM = np.diag([-1.0, -1.0, 1.0])
_MILLIMETRES = {1: 1000, 3: 0.001}
"""In a metre and a micron, by their codes. A file that names no unit is taken in millimetres."""


def volume(content: bytes, window: CtWindow | None, *, fills_padding: bool = False) -> Volume:
    """Return the file's volume. An exam without a patient id is known by these voxels, taken with their padding.

    These formats name no modality, so the window applies to any file whose type of voxel can hold Hounsfield units.
    """
    header, geometry, _ = opened(content)
    window = window if header.get_data_dtype().itemsize > 1 else None
    return assembled(lambda: opened(content)[2], geometry, window, fills_padding=fills_padding)


def opened(content: bytes) -> tuple[Any, Geometry, Iterator[NDArray[Any]]]:
    """Return the header, how the slices lie, and the slices as rows × columns."""
    header, slices = itk_formats.opened(content) if is_itk_format(content) else _opened(content)
    columns, rows, count = map(int, header.get_data_shape()[:3])
    _refuse_mirrored_forms(header)
    affine = TO_DICOM @ header.get_best_affine()[:3] * _MILLIMETRES.get(int(header["xyzt_units"]) % 8, 1)
    origins = affine[:, 3] + np.outer(np.arange(count), affine[:, 2])
    return header, Geometry((count, rows, columns), affine[:, 2::-1], origins), slices


def _opened(content: bytes) -> tuple[Any, Iterator[NDArray[Any]]]:
    stream: Any = gzip.GzipFile(fileobj=io.BytesIO(content)) if content.startswith(GZIP) else io.BytesIO(content)
    start = stream.read(Nifti2Header.sizeof_hdr)
    kind = Nifti2Header if start[4:7] == b"n+2" else Nifti1Header
    header: Any = kind(start[: kind.sizeof_hdr])
    shape, voxel = (*map(int, header.get_data_shape()), 1, 1), header.get_data_dtype()
    if set(shape[3:]) - {1}:
        raise NotReadable(f"is a 4-D series of {np.prod(shape[3:]):,} volumes. Export the one to use.")
    check_voxels(*shape[:3])
    if voxel.kind not in "iuf":
        raise NotReadable("has colour or complex voxels, which are not read. Export it as grey values.")
    if header.get_data_offset() > MAX_HEADER:
        raise NotReadable(f"has a header of more than the limit of {in_units(MAX_HEADER)}. Export it again.")
    header.set_data_offset(max(header.get_data_offset(), kind.single_vox_offset))
    stored = ArrayProxy(stream, header, mmap=False).reshape(shape[:3])

    def slices() -> Iterator[NDArray[Any]]:
        try:
            for number in range(shape[2]):
                # Programs for brain imaging write NaN outside the head.
                yield np.nan_to_num(stored[:, :, number].T, posinf=np.inf, neginf=-np.inf)
            stream.read(2**16)  # gzip compares its checksum at the end.
        except (EOFError, ValueError):
            raise NotReadable("is cut short. Export it again.") from None

    return header, slices()


def _refuse_mirrored_forms(header: Any) -> None:
    """Programs differ in which of the two affines they believe, so they would disagree on left and right."""
    if not (header["qform_code"] and header["sform_code"]):
        return
    # A quaternion only rotates, so the qform's handedness is the sign in pixdim[0].
    qform_sign = -1 if header["pixdim"][0] < 0 else 1
    if qform_sign * np.linalg.det(header.get_sform()) < 0:
        raise NotReadable(
            "has a qform and an sform of opposite handedness, so its left and right are unknown. Convert it again, "
            "or set the code of the wrong one to 0."
        )


def as_nifti(slices: NDArray[np.uint8]) -> bytes:
    """An array of slices, rows and columns that says no more of itself is taken as axial, with cubes for voxels."""
    return bytes(Nifti1Image(slices.T, np.diag([-1.0, -1.0, -1.0, 1.0])).to_bytes())
