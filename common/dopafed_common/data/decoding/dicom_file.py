"""Opening a DICOM file, with or without its preamble and its meta information."""

import io
import logging
import warnings
import zlib
from pathlib import Path
from typing import BinaryIO

import pydicom
from pydicom import uid
from pydicom.filereader import read_dataset

from dopafed_common.data.limits import MOST_BYTES, NotReadable

# Real files break the standard in many harmless ways. What matters is raised.
warnings.filterwarnings("ignore", module=r"pydicom\.")
logging.getLogger("pydicom").propagate = False

_PREAMBLE = 128
_SYNTAXES = {
    (True, True): uid.ImplicitVRLittleEndian,
    (False, True): uid.ExplicitVRLittleEndian,
    (False, False): uid.ExplicitVRBigEndian,
}


def open_dicom(file: BinaryIO, *, header_only: bool = False) -> pydicom.Dataset:
    if file.read(4) == b"DICM" and file.read(_PREAMBLE)[-4:] != b"DICM":
        file.seek(0)
        file = io.BytesIO(bytes(_PREAMBLE) + file.read(MOST_BYTES))
    _check_inflated_size(file)
    dataset = pydicom.dcmread(file, force=True, stop_before_pixels=header_only)
    if not dataset.file_meta.get("TransferSyntaxUID"):
        is_implicit, is_little = dataset.original_encoding
        dataset.file_meta.TransferSyntaxUID = _SYNTAXES[bool(is_implicit), bool(is_little)]
    return dataset


def patient_id(path: Path) -> str:
    """Empty if there is none, or if the file is damaged, which decoding reports."""
    try:
        with path.open("rb") as file:
            return str(open_dicom(file, header_only=True).get("PatientID") or "").strip()
    except Exception:
        return ""


def _check_inflated_size(file: BinaryIO) -> None:
    """pydicom inflates a deflated file whole, before it looks at any of it."""
    file.seek(_PREAMBLE)
    if file.read(4) != b"DICM":
        file.seek(0)
    meta = read_dataset(file, False, True, stop_when=lambda tag, *_: tag.group != 2)
    if meta.get("TransferSyntaxUID") == uid.DeflatedExplicitVRLittleEndian:
        inflater, size = zlib.decompressobj(-zlib.MAX_WBITS), 0
        while part := file.read(2**14):
            if (size := size + len(inflater.decompress(part))) > MOST_BYTES:
                raise NotReadable(f"unpacks to more than the limit of {MOST_BYTES // 2**30} GiB.")
    file.seek(0)
