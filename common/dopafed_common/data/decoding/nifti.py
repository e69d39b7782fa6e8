"""Files that hold a whole volume: NIfTI, NRRD and MetaImage (.mha).

nibabel reads NIfTI. The other two are each a header of text followed by the voxels. Their header is translated into
NIfTI's, so that all three formats are held to the same checks. The voxels are unpacked one slice at a time, and no
other file that a header names is ever opened.

A NIfTI or NRRD file may have a fourth axis, with a volume for each channel. Those are read one at a time, by number.
"""

import gzip
import io
import itertools
import logging
import math
import re
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from nibabel.arrayproxy import ArrayProxy
from nibabel.nifti1 import Nifti1Header, Nifti1Image
from nibabel.nifti2 import Nifti2Header
from numpy.typing import NDArray

from dopafed_common.data.channels import MAX_CHANNELS
from dopafed_common.data.decoding.pixels import GZIP, NRRD, CtWindow, is_itk_format
from dopafed_common.data.decoding.volume import Geometry, Volume, assembled
from dopafed_common.data.limits import MAX_HEADER, MAX_VOXELS, NotReadable, check_voxels, in_units

# nibabel fixes small faults of a header, and would tell of each.
logging.getLogger("nibabel.global").disabled = True
# NIfTI's first two axes point to the right and the front, and DICOM's the other way.
TO_DICOM = np.diag([-1.0, -1.0, 1.0])
_MILLIMETRES = {1: 1000, 3: 0.001}
"""The millimetres in a metre and a micron, by NIfTI's codes. A file that names no unit is taken in millimetres."""

_Slices = Iterator[NDArray[Any]]
"""A volume's slices in their stored order, each as rows × columns."""

_PART = 2**16
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
# For each type of voxel, a pattern for its names in NRRD, and one for those in MetaImage.
_TYPES = {
    "i1": ("signed char|int8|int8_t", "met_char"),
    "u1": ("uchar|unsigned char|uint8|uint8_t", "met_uchar"),
    "i2": ("(signed )?short( int)?|int16|int16_t", "met_short"),
    "u2": ("ushort|unsigned short( int)?|uint16|uint16_t", "met_ushort"),
    "i4": ("(signed )?int|int32|int32_t", "met_int|met_long"),
    "u4": ("uint|unsigned int|uint32|uint32_t", "met_uint|met_ulong"),
    "i8": ("longlong|(signed )?long long( int)?|int64|int64_t", "met_long_long"),
    "u8": ("ulonglong|unsigned long long( int)?|uint64|uint64_t", "met_ulong_long"),
    "f4": ("float", "met_float"),
    "f8": ("double", "met_double"),
}
_NRRD_NAMES, _META_NAMES = 0, 1
# The sign that takes each axis of a space to NIfTI's, whose axes point to the right, the front and the head.
_SPACES = {"lps": (-1, -1, 1), "las": (-1, 1, 1), "ras": (1, 1, 1)}
_NRRD_MILLIMETRES = {"": 1, "mm": 1, "cm": 10, "m": 1000, "um": 0.001, "microns": 0.001}
_TIME_SERIES = 2001
"""NIfTI's code for that intent."""
_DETACHED = "keeps its voxels in another file. Save it as one file: .nrrd, .mha or NIfTI."


def volume(content: bytes, window: CtWindow | None, number: int = 0, *, fills_padding: bool = False) -> Volume:
    """Return one of the file's volumes. An exam without a patient id is known by these, taken with their padding.

    These formats name no modality, so the window applies to any file whose type of voxel can hold Hounsfield units.
    """
    header, geometry, _ = opened(content, number)
    window = window if header.get_data_dtype().itemsize > 1 else None
    return assembled(lambda: opened(content, number)[2], geometry, window, fills_padding=fills_padding)


def volume_count(content: bytes) -> int:
    """Return how many volumes a file has along its fourth axis, or 1 if it has no such axis."""
    return _count(opened(content, 0)[0].get_data_shape())


def is_time_series(content: bytes) -> bool:
    """Return whether the header says that the fourth axis is time, as those of fMRI and diffusion scans do.

    The unit says nothing, since FSL and ITK write a step of one second into every file.
    """
    header = opened(content, 0)[0]
    return bool(header["intent_code"] == _TIME_SERIES or header["pixdim"][4] not in (0, 1))


def _count(shape: tuple[int, ...]) -> int:
    return math.prod(map(int, shape[3:]))


def _series_refused(shape: tuple[int, ...]) -> NotReadable:
    return NotReadable(f"is a 4-D series of {_count(shape):,} volumes. Export the one to use.")


def _check_shape(shape: tuple[int, ...]) -> None:
    """Refuse a shape beyond the limits. ITK puts channels on the fifth axis, and gives the fourth a length of 1."""
    if not 1 <= _count(shape) <= MAX_CHANNELS or _count(shape) != max(shape[3:], default=1):
        raise _series_refused(shape)
    check_voxels(*shape[:3])
    if math.prod(shape) > MAX_VOXELS:
        raise NotReadable(f"has more than the limit of {MAX_VOXELS:,} voxels in all. Export a file for each channel.")


def opened(content: bytes, number: int | None = None) -> tuple[Any, Geometry, _Slices]:
    """Return the header, how the slices lie, and the slices of a volume. Without a `number` it must be alone."""
    header, stored = (_open_itk if is_itk_format(content) else _open_nifti)(content, number or 0)
    if number is None and _count(header.get_data_shape()) > 1:
        raise _series_refused(header.get_data_shape())
    columns, rows, count = map(int, header.get_data_shape()[:3])
    _refuse_mirrored_forms(header)
    affine = TO_DICOM @ header.get_best_affine()[:3] * _MILLIMETRES.get(int(header["xyzt_units"]) % 8, 1)
    origins = affine[:, 3] + np.outer(np.arange(count), affine[:, 2])
    # Programs for brain imaging write NaN outside the head.
    slices = (np.nan_to_num(values, posinf=np.inf, neginf=-np.inf) for values in stored)
    return header, Geometry((count, rows, columns), affine[:, 2::-1], origins), slices


def _open_nifti(content: bytes, number: int) -> tuple[Any, _Slices]:
    stream: Any = gzip.GzipFile(fileobj=io.BytesIO(content)) if content.startswith(GZIP) else io.BytesIO(content)
    start = stream.read(Nifti2Header.sizeof_hdr)
    kind = Nifti2Header if start[4:7] == b"n+2" else Nifti1Header
    header: Any = kind(start[: kind.sizeof_hdr])
    shape, voxel = (*map(int, header.get_data_shape()), 1, 1), header.get_data_dtype()
    _check_shape(shape)
    if voxel.kind not in "iuf":
        raise NotReadable("has colour or complex voxels, which are not read. Export it as grey values.")
    if header.get_data_offset() > MAX_HEADER:
        raise NotReadable(f"has a header of more than the limit of {in_units(MAX_HEADER)}. Export it again.")
    header.set_data_offset(max(header.get_data_offset(), kind.single_vox_offset))
    stored = ArrayProxy(stream, header, mmap=False).reshape((*shape[:3], _count(shape)))

    def slices() -> _Slices:
        try:
            yield from (stored[:, :, place, number].T for place in range(shape[2]))
            stream.read(2**16)  # gzip compares its checksum at the end.
        except (EOFError, ValueError):
            raise NotReadable("is cut short. Export it again.") from None

    return header, slices()


def _refuse_mirrored_forms(header: Any) -> None:
    """Refuse a qform and an sform that disagree on left and right, since programs differ in which they believe."""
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
    """Return slices × rows × columns as the content of a NIfTI file, taken as axial with cubes for voxels."""
    return bytes(Nifti1Image(slices.T, np.diag([-1.0, -1.0, -1.0, 1.0])).to_bytes())


def _open_itk(content: bytes, number: int) -> tuple[Any, _Slices]:
    try:
        return _open_nrrd(content, number) if content.startswith(NRRD) else _open_meta_image(content)
    except KeyError as field:
        raise NotReadable(f"has no field {field} in its header. Export it again.") from None


def _nifti_header(shape: tuple[int, ...], voxel: np.dtype[Any], affine: NDArray[np.float64], space: str) -> Any:
    """Return the header for columns × rows × slices, whose three rows of `affine` lead to millimetres in `space`."""
    _check_shape(shape)
    header: Any = Nifti2Header()
    header.set_data_shape(shape)
    header.set_data_dtype(voxel.newbyteorder("="))
    header.set_sform(np.vstack([np.diag(_SPACES[space]) @ affine, [0, 0, 0, 1]]), "scanner")
    header.set_xyzt_units("mm")
    return header


def segment_names(content: bytes) -> dict[int, str]:
    """Return the name of each value in a .seg.nrrd file of 3D Slicer. Any other file names none."""
    if not content.startswith(NRRD):
        return {}
    fields = _nrrd_fields(content)[0]
    segments = [key.removesuffix("_name") for key in fields if re.fullmatch("segment[0-9]+_name", key)]
    return {int(fields.get(f"{segment}_labelvalue", 1)): fields[f"{segment}_name"] for segment in segments}


def _nrrd_fields(content: bytes) -> tuple[dict[str, str], int]:
    end = re.search(rb"\r?\n\r?\n", content[:MAX_HEADER])
    fields = _fields(content[: end.start() if end else MAX_HEADER], ":=?")
    if "datafile" in fields:
        raise NotReadable(_DETACHED)
    if not end:
        raise NotReadable("is cut short. Export it again.")
    return fields, end.end()


def _open_nrrd(content: bytes, number: int) -> tuple[Any, _Slices]:
    fields, start = _nrrd_fields(content)
    sizes, directions, channels = fields["sizes"].split(), fields.get("spacedirections", "").lower(), 1
    # The axis that has no direction in space is that of the channels. It comes first if they are interleaved.
    is_interleaved = directions.startswith("none")
    if len(sizes) == 4 and (is_interleaved or directions.endswith("none")):
        channels = int(sizes.pop(0 if is_interleaved else -1))
    shape = _shape(" ".join(sizes))
    encoding = fields["encoding"].lower()
    if encoding not in ("raw", "gzip", "gz"):
        raise NotReadable(f"has the encoding {encoding!r:.40}, which is not read. Save it raw or with gzip.")
    if fields.get("lineskip", "0") != "0" or fields.get("byteskip", "0") != "0":
        raise NotReadable("has other data before its voxels. Export it again.")
    space = fields.get("space", "").lower()
    if "-" in space:
        space = "".join(word[:1] for word in space.split("-"))
    if space not in _SPACES:
        raise NotReadable("does not say how it lies in the patient. Save it with a 'space' of LPS or RAS.")
    units = set(re.findall('"([^"]*)"', fields.get("spaceunits", ""))) or {""}
    if len(units) > 1 or not units <= _NRRD_MILLIMETRES.keys():
        raise NotReadable(f"has the units {fields['spaceunits']:.40}, which are not read. Save it in millimetres.")
    steps = _numbers(fields["spacedirections"].lower().replace("none", "")).reshape(3, 3).T
    affine = np.column_stack([steps, _numbers(fields.get("spaceorigin", "0 0 0"))]) * _NRRD_MILLIMETRES[units.pop()]
    voxel = _voxel(fields["type"], _NRRD_NAMES, fields.get("endian", "").lower() == "big")
    header = _nifti_header(shape + (channels,) * (channels != 1), voxel, affine, space)
    if re.search("time|dwmri", " ".join(fields.get(key, "") for key in ("kinds", "labels", "modality")).lower()):
        header["intent_code"] = _TIME_SERIES
    (columns, rows, count), stored, is_packed = shape, memoryview(content)[start:], encoding != "raw"
    if is_interleaved:
        slices = _itk_slices(stored, (columns * channels, rows, count), voxel, is_packed)
        return header, (values[:, number::channels] for values in slices)
    slices = _itk_slices(stored, (columns, rows, count * channels), voxel, is_packed)
    # The last volume is read to the end of the file, which is then checked.
    stop = count * (number + 1) if number + 1 < channels else None
    return header, itertools.islice(slices, count * number, stop)


def _open_meta_image(content: bytes) -> tuple[Any, _Slices]:
    last = re.search(rb"(?m)^ElementDataFile\s*=([^\n]*)\n", content[:MAX_HEADER])
    if not last:
        raise KeyError("ElementDataFile")
    if last[1].strip().upper() != b"LOCAL":
        raise NotReadable(_DETACHED)
    fields = _fields(content[: last.start()], "=")

    def first_of(*names: str, default: str) -> str:
        return next((fields[name].lower() for name in names if name in fields), default)

    shape = _shape(fields["dimsize"])
    if first_of("elementnumberofchannels", default="1") != "1":
        raise NotReadable("has several values in each voxel. Export the one to use.")
    if first_of("binarydata", default="true") != "true" or first_of("headersize", default="0") != "0":
        raise NotReadable("does not have binary voxels straight after its header. Export it again.")
    directions = _numbers(first_of("transformmatrix", "rotation", "orientation", default="1 0 0 0 1 0 0 0 1"))
    steps = directions.reshape(3, 3).T * _numbers(first_of("elementspacing", "elementsize", default="1 1 1"))
    affine = np.column_stack([steps, _numbers(first_of("offset", "position", "origin", default="0 0 0"))])
    is_big = first_of("binarydatabyteordermsb", "elementbyteordermsb", default="false") == "true"
    is_packed = first_of("compresseddata", default="false") == "true"
    voxel = _voxel(fields["elementtype"], _META_NAMES, is_big)
    slices = _itk_slices(memoryview(content)[last.end() :], shape, voxel, is_packed)
    return _nifti_header(shape, voxel, affine, "lps"), slices


def _fields(header: bytes, separator: str) -> dict[str, str]:
    """Return each line's value by its key, which is put in lower case and without spaces."""
    pairs = (re.split(separator, line, maxsplit=1) for line in header.decode(errors="replace").splitlines())
    return {pair[0].replace(" ", "").lower(): pair[1].strip() for pair in pairs if len(pair) == 2}


def _numbers(text: str) -> NDArray[np.float64]:
    return np.array(re.sub("[(),]", " ", text).split(), float)


def _shape(text: str) -> tuple[int, ...]:
    shape = tuple(map(int, text.split()))
    if len(shape) > 3:
        raise NotReadable("is a 4-D series, or has several layers or colours. Export the one volume to use.")
    if len(shape) < 3:
        raise NotReadable("is one slice, which is no volume. Export it as an image.")
    return shape


def _voxel(name: str, column: int, is_big: bool) -> np.dtype[Any]:
    for code, patterns in _TYPES.items():
        if re.fullmatch(patterns[column], name.lower()):
            return np.dtype((">" if is_big else "<") + code)
    raise NotReadable(f"has voxels of the type {name!r:.40}, which are not read. Export it as grey values.")


def _itk_slices(stored: memoryview, shape: tuple[int, ...], voxel: np.dtype[Any], is_packed: bool) -> _Slices:
    columns, rows, count = shape
    size = rows * columns * voxel.itemsize
    parts = _unpacked(stored) if is_packed else _in_parts(stored)
    waiting = bytearray()
    for _ in range(count):
        while len(waiting) < size:
            part = next(parts, None)
            if part is None:
                raise NotReadable("is cut short. Export it again.")
            waiting += part
        yield np.frombuffer(waiting[:size], voxel).reshape(rows, columns)
        del waiting[:size]
    # Reading on also makes zlib compare its checksum. A line's end after the voxels does no harm.
    if waiting.strip(b"\r\n") or next(parts, b"").strip(b"\r\n"):
        raise NotReadable("has more voxels than its header says. Export it again.")


def _in_parts(stored: memoryview) -> Iterator[bytes]:
    return (bytes(stored[start : start + _PART]) for start in range(0, len(stored), _PART))


def _unpacked(stored: memoryview) -> Iterator[bytes]:
    inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
    for packed in _in_parts(stored):
        part = inflater.decompress(packed, _PART)
        while part:
            yield part
            part = inflater.decompress(inflater.unconsumed_tail, _PART)
        if inflater.eof:
            return
    raise NotReadable("is cut short. Export it again.")
