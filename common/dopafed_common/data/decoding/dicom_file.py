"""Opening a DICOM file, with or without its preamble and its meta information, and reading its fields.

pydicom parses the file through a reader that claims memory for each field, and that unpacks a deflated file only as far
as it is read.
"""

import io
import logging
import math
import warnings
import zlib
from collections.abc import Sequence
from typing import Any, BinaryIO, cast

import pydicom
from pydicom import uid
from pydicom.filereader import read_dataset, read_partial

from dopafed_common.data.limits import MAX_INFLATED, Allowance, NotReadable, in_units, within_budget

# Real files break the standard in many harmless ways. What matters is raised.
warnings.filterwarnings("ignore", module=r"pydicom\.")
logging.getLogger("pydicom").propagate = False

_PREAMBLE = 128
_SYNTAXES = {
    (True, True): uid.ImplicitVRLittleEndian,
    (False, True): uid.ExplicitVRLittleEndian,
    (False, False): uid.ExplicitVRBigEndian,
}
_PIXELS = {0x7FE00008, 0x7FE00009, 0x7FE00010}
# The groups in which we look: meta information, the study, the patient, the scan, the image and its parts.
_PARSED_GROUPS = {0x0002, 0x0008, 0x0010, 0x0018, 0x0020, 0x0028, 0x0054, 0x0062, 0x2050, 0x3006, 0x5200, 0x7FE0}
_COLOUR_PROFILE, _CONTOURS = 0x00282000, 0x30060039
_NEVER_PARSED = {*_PIXELS, _COLOUR_PROFILE, _CONTOURS}
_SLIDE_WIDTH, _GROUPS_OF_FRAMES = 0x00480006, 0x52009230
_NOTHING_DEFLATED = b"\x03\x00"
_PART = 2**14


def open_dicom(file: BinaryIO | bytes, *, header_only: bool = False) -> pydicom.Dataset:
    """Return a DICOM file's dataset, read within the memory budget. `header_only` stops before the pixels."""
    return within_budget(lambda allowance: read_dicom(file, allowance, header_only=header_only))


def read_dicom(file: BinaryIO | bytes, allowance: Allowance, *, header_only: bool = False) -> pydicom.Dataset:
    """Return a DICOM file's dataset, for a caller that is within the memory budget already."""
    if isinstance(file, bytes):
        file = io.BytesIO(file)
    reader = _Reader(file, allowance, header_only)
    dataset = read_partial(cast(BinaryIO, reader), reader.stops_at, force=True)
    if reader.is_deflated:
        reader.use(_Inflated(file, allowance), MAX_INFLATED + 1)
        body = read_dataset(cast(BinaryIO, reader), False, True, stop_when=reader.stops_at)
        dataset.update(body)
        dataset.set_original_encoding(False, True, body.original_character_set)
    if not dataset.file_meta.get("TransferSyntaxUID"):
        is_implicit, is_little = dataset.original_encoding
        dataset.file_meta.TransferSyntaxUID = _SYNTAXES[bool(is_implicit), bool(is_little)]
    return dataset


def of_frame(dataset: pydicom.Dataset, frame: int, macro: str) -> pydicom.Dataset:
    """Return the dataset that holds the fields of the functional group `macro` for one frame.

    An enhanced file keeps its settings with each frame, or with all of them, in place of the top level.
    """
    groups = [*(dataset.get("PerFrameFunctionalGroupsSequence") or ())[frame : frame + 1]]
    groups += dataset.get("SharedFunctionalGroupsSequence") or ()
    return next((group.get(macro)[0] for group in groups if group.get(macro)), dataset)


def numbers(dataset: pydicom.Dataset, keyword: str) -> tuple[float, ...]:
    """Return a field's values as finite numbers, or none if it is absent.

    Some machines write a decimal comma, which can mean nothing else, since a backslash separates values.
    """
    value = dataset.get(keyword)
    values = value if isinstance(value, Sequence) and not isinstance(value, str | bytes) else [value]
    texts = [str(one).strip() for one in values if one is not None]
    try:
        found = tuple(float(text.replace(",", ".")) for text in texts if text)
    except ValueError:
        found = (math.nan,)
    if not all(map(math.isfinite, found)):
        raise NotReadable(f"has {' '.join(texts)!r:.60} as its {keyword}, which is not a number. Export it again.")
    return found


def frame_count(dataset: pydicom.Dataset) -> int:
    """Return the number of frames in a DICOM file."""
    return int(dataset.get("NumberOfFrames") or 1)


def pixel_spacing(dataset: pydicom.Dataset) -> tuple[float, ...]:
    """Return the millimetres between the first frame's rows and between its columns, or nothing if they are unknown."""
    spacing = numbers(of_frame(dataset, 0, "PixelMeasuresSequence"), "PixelSpacing")
    return spacing if len(spacing) == 2 and min(spacing) > 0 else ()


class _Reader:
    """The file as pydicom sees it. Memory is claimed for each field before it is read."""

    def __init__(self, file: BinaryIO, allowance: Allowance, header_only: bool) -> None:
        self._allowance, self._header_only = allowance, header_only
        self._is_parsed, self._has_pixels, self.is_deflated = True, False, False
        self._is_slide = False
        self.use(file, file.seek(0, io.SEEK_END))
        file.seek(0)
        start = file.read(_PREAMBLE + 4)
        # pydicom takes what it reads first for the preamble and the mark, of which a file may have only the mark.
        has_only_mark = start[:4] == b"DICM" and start[_PREAMBLE:] != b"DICM"
        self._made_up = [bytes(_PREAMBLE)] if has_only_mark else []
        file.seek(0)

    def use(self, file: Any, size: int) -> None:
        self._read, self.seek, self.tell, self._size = file.read, file.seek, file.tell, size

    def read(self, size: int = -1) -> bytes:
        if self._made_up:
            return self._made_up.pop()
        if size < 0:  # pydicom asks for all the rest only to inflate it whole, which `_Inflated` does by parts instead.
            self.is_deflated = True
            return _NOTHING_DEFLATED
        if size > _PART:
            size = max(0, min(size, self._size - self.tell()))
        self._allowance.claim_read(size, self._is_parsed)
        return self._read(size)

    def stops_at(self, tag: int, *_: object) -> bool:
        """Return whether reading ends at this tag. pydicom calls this before each field at the top level."""
        tag = int(tag)
        self._is_parsed = tag >> 16 in _PARSED_GROUPS and tag not in _NEVER_PARSED
        self._is_slide |= tag == _SLIDE_WIDTH
        if tag == _GROUPS_OF_FRAMES and self._is_slide and self._header_only:  # It may list 100,000 tiles.
            return True
        if tag in _PIXELS:
            self._has_pixels = True
            return self._header_only
        return self._has_pixels and tag > max(_PIXELS)


class _Inflated(io.BytesIO):
    """The rest of a deflated file, which is unpacked only as far as it is read."""

    def __init__(self, file: BinaryIO, allowance: Allowance) -> None:
        self._file, self._allowance = file, allowance
        self._inflater, self._size = zlib.decompressobj(-zlib.MAX_WBITS), 0

    def read(self, size: int | None = -1, /) -> bytes:
        assert size is not None
        start = self.tell()
        end = start + size
        if end > self._size:
            if end > MAX_INFLATED:
                raise NotReadable(
                    f"unpacks to more than the limit of {in_units(MAX_INFLATED)}. Export it uncompressed."
                )
            self._allowance.claim((end - self._size) * 9 // 8)  # A buffer grows by an eighth at a time.
            self.seek(self._size)
            while self._size < end and not self._inflater.eof:
                packed = self._inflater.unconsumed_tail or self._file.read(_PART)
                part = self._inflater.decompress(packed, min(end - self._size, 2**20))
                if not packed and not part and not self._inflater.eof:
                    raise NotReadable("is cut short. Export it again.")
                self._size += self.write(part)
            self.seek(start)
        return super().read(size)
