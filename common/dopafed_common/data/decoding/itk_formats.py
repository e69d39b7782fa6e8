"""NRRD and MetaImage (.mha) files, which are each a header of text followed by the voxels.

The header is translated into NIfTI's, so that `nifti` holds all three formats to the same checks. The voxels are
unpacked one slice at a time, and no other file that a header names is ever opened.
"""

import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from nibabel.nifti2 import Nifti2Header
from numpy.typing import NDArray

from dopafed_common.data.decoding.picture import NRRD
from dopafed_common.data.limits import MAX_HEADER, NotReadable, check_voxels

_PART = 2**16
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_NRRD_TYPES = {
    "i1": "signed char|int8|int8_t",
    "u1": "uchar|unsigned char|uint8|uint8_t",
    "i2": "(signed )?short( int)?|int16|int16_t",
    "u2": "ushort|unsigned short( int)?|uint16|uint16_t",
    "i4": "(signed )?int|int32|int32_t",
    "u4": "uint|unsigned int|uint32|uint32_t",
    "i8": "longlong|(signed )?long long( int)?|int64|int64_t",
    "u8": "ulonglong|unsigned long long( int)?|uint64|uint64_t",
    "f4": "float",
    "f8": "double",
}
_META_TYPES = {
    "i1": "met_char",
    "u1": "met_uchar",
    "i2": "met_short",
    "u2": "met_ushort",
    "i4": "met_int|met_long",
    "u4": "met_uint|met_ulong",
    "i8": "met_long_long",
    "u8": "met_ulong_long",
    "f4": "met_float",
    "f8": "met_double",
}
# The sign that takes each axis of a space to NIfTI's, whose axes point to the right, the front and the head.
_SPACES = {"lps": (-1, -1, 1), "las": (-1, 1, 1), "ras": (1, 1, 1)}
_MILLIMETRES = {"": 1, "mm": 1, "cm": 10, "m": 1000, "um": 0.001, "microns": 0.001}
_DETACHED = "keeps its voxels in another file. Save it as one file: .nrrd, .mha or NIfTI."


@dataclass(frozen=True)
class _Layout:
    shape: tuple[int, ...]
    """Columns, rows and slices."""
    voxel: np.dtype[Any]
    affine: NDArray[np.float64]
    """Three rows, from a voxel's indices to NIfTI's axes in millimetres."""
    start: int
    is_packed: bool


def opened(content: bytes) -> tuple[Any, Iterator[NDArray[Any]]]:
    """Return the file's header as NIfTI would have it, and its slices as rows × columns."""
    try:
        layout = _nrrd(content) if content.startswith(NRRD) else _meta_image(content)
    except KeyError as field:
        raise NotReadable(f"has no field {field} in its header. Export it again.") from None
    check_voxels(*layout.shape)
    header: Any = Nifti2Header()
    header.set_data_shape(layout.shape)
    header.set_data_dtype(layout.voxel.newbyteorder("="))
    header.set_sform(np.vstack([layout.affine, [0, 0, 0, 1]]), "scanner")
    header.set_xyzt_units("mm")
    return header, _slices(memoryview(content)[layout.start :], layout)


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


def _nrrd(content: bytes) -> _Layout:
    fields, start = _nrrd_fields(content)
    shape = _shape(fields["sizes"])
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
    if len(units) > 1 or not units <= _MILLIMETRES.keys():
        raise NotReadable(f"has the units {fields['spaceunits']:.40}, which are not read. Save it in millimetres.")
    steps = _numbers(fields["spacedirections"]).reshape(3, 3).T
    affine = np.column_stack([steps, _numbers(fields.get("spaceorigin", "0 0 0"))]) * _MILLIMETRES[units.pop()]
    voxel = _voxel(fields["type"], _NRRD_TYPES, fields.get("endian", "").lower() == "big")
    return _Layout(shape, voxel, np.diag(_SPACES[space]) @ affine, start, encoding != "raw")


def _meta_image(content: bytes) -> _Layout:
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
    voxel = _voxel(fields["elementtype"], _META_TYPES, is_big)
    return _Layout(shape, voxel, np.diag(_SPACES["lps"]) @ affine, last.end(), is_packed)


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
        raise NotReadable("is one slice, which is no volume. Export it as a picture.")
    return shape


def _voxel(name: str, types: dict[str, str], is_big: bool) -> np.dtype[Any]:
    for code, pattern in types.items():
        if re.fullmatch(pattern, name.lower()):
            return np.dtype((">" if is_big else "<") + code)
    raise NotReadable(f"has voxels of the type {name!r:.40}, which are not read. Export it as grey values.")


def _slices(stored: memoryview, layout: _Layout) -> Iterator[NDArray[Any]]:
    columns, rows, count = layout.shape
    size = rows * columns * layout.voxel.itemsize
    parts = _unpacked(stored) if layout.is_packed else _in_parts(stored)
    waiting = bytearray()
    for _ in range(count):
        while len(waiting) < size:
            part = next(parts, None)
            if part is None:
                raise NotReadable("is cut short. Export it again.")
            waiting += part
        yield np.nan_to_num(
            np.frombuffer(waiting[:size], layout.voxel).reshape(rows, columns), posinf=np.inf, neginf=-np.inf
        )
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
