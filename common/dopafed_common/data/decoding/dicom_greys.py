"""From stored values to greys on a screen: DICOM PS3.3, C.11.1 (modality), C.11.2 (windows) and C.11.6 (shape).

pydicom's functions for these leave the range of their result open, and a picture needs black and white fixed.
"""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset

from dopafed_common.data.decoding.dicom_file import numbers, of_frame
from dopafed_common.data.decoding.picture import CtWindow, bands, by_depth, by_own_range
from dopafed_common.data.limits import NotReadable

# The standard's term is HU. Some machines spell it out, and not always correctly.
_HOUNSFIELD = re.compile(r"H\.?U\.?|HOUND?SFIELD[ _]?(UNITS?)?", re.IGNORECASE)


def shown(stored: NDArray[Any], dataset: Dataset, frame: int, ct_window: CtWindow | None) -> NDArray[np.float32]:
    values = measured(stored, dataset, frame, needs_hounsfield=ct_window is not None)
    if ct_window:  # One look for all: a file's own inversion goes with its own window.
        return _windowed(values, ct_window.centre, ct_window.width, "LINEAR")
    viewing = of_frame(dataset, frame, "FrameVOILUTSequence")
    centre, width = _first(viewing, "WindowCenter"), _first(viewing, "WindowWidth")
    tables = viewing.get("VOILUTSequence")
    if tables:
        grey = by_depth(*_looked_up(values, tables[0], dataset.file_meta.TransferSyntaxUID.is_little_endian))
    elif centre is not None and width is not None and width > 0:
        grey = _windowed(values, centre, width, str(viewing.get("VOILUTFunction") or "LINEAR"))
    elif values is stored and stored.dtype.kind == "u" and dataset.BitsStored <= 8:
        grey = by_depth(stored, dataset.BitsStored)
    else:
        grey = by_own_range(values, not_padding(stored, dataset))
    # A MONOCHROME1 file that also says INVERSE says one thing twice.
    if dataset.PhotometricInterpretation == "MONOCHROME1" or dataset.get("PresentationLUTShape") == "INVERSE":
        return np.subtract(1, grey, out=grey)
    return grey


def measured(stored: NDArray[Any], dataset: Dataset, frame: int, needs_hounsfield: bool) -> NDArray[Any]:
    """The values in the scanner's own units."""
    scaling = of_frame(dataset, frame, "PixelValueTransformationSequence")
    if needs_hounsfield:
        _require_hounsfield(scaling)
    tables = scaling.get("ModalityLUTSequence")
    if tables:
        return _looked_up(stored, tables[0], dataset.file_meta.TransferSyntaxUID.is_little_endian)[0]
    slope, intercept = _first(scaling, "RescaleSlope") or 1, _first(scaling, "RescaleIntercept") or 0
    return stored if (slope, intercept) == (1, 0) else stored * np.float32(slope) + np.float32(intercept)


def _require_hounsfield(scaling: Dataset) -> None:
    """A CT file need name its units only if they are others, as in an iodine map: PS3.3, C.8.2.1."""
    tables = scaling.get("ModalityLUTSequence")
    if tables:
        field, units = "Modality LUT Type", tables[0].get("ModalityLUTType")
    elif _first(scaling, "RescaleIntercept") is None:
        raise NotReadable("is a CT image that does not give its Hounsfield units, so no CT window fits it.")
    else:
        field, units = "Rescale Type", scaling.get("RescaleType")
    name = str(units or "").strip()
    if name and not _HOUNSFIELD.fullmatch(name):
        raise NotReadable(
            f"is a CT image whose {field} is {name!r:.40}, and not Hounsfield units (HU), so no CT window fits it. "
            "Export it in Hounsfield units, or leave it out."
        )


def _first(dataset: Dataset, keyword: str) -> float | None:
    return next(iter(numbers(dataset, keyword)), None)


def _looked_up(values: NDArray[Any], table: Dataset, is_little: bool) -> tuple[NDArray[np.uint16], int]:
    """The table's entries for these values, and how many bits an entry has."""
    count, first, bits = table.LUTDescriptor
    count, data = count % 2**16 or 2**16, table.LUTData
    if isinstance(data, bytes):
        data = np.frombuffer(data, np.uint8 if len(data) < 2 * count else "<u2" if is_little else ">u2")
    entries = np.atleast_1d(data).astype(np.uint16)[:count]
    if first >= 2**15 and values.min() < 0:  # Implicit encoding does not say that this number is signed.
        first -= 2**16
    found = np.empty(values.shape, np.uint16)
    for rows in bands(*values.shape):
        places = np.rint(np.subtract(values[rows], first, dtype=np.float32)).clip(0, len(entries) - 1)
        found[rows] = entries[places.astype(np.uint16)]
    used = int(entries.max()).bit_length()
    # Many tables declare the 16 bits that an entry is stored in, and use 10, 12 or 14 of them.
    return found, used if bits == 16 and 8 <= used <= 14 else max(bits, used)


def _windowed(values: NDArray[Any], centre: float, width: float, function: str) -> NDArray[np.float32]:
    if function == "LINEAR" and width > 1:
        centre, width = centre - 0.5, width - 1
    grey = np.subtract(values, centre, dtype=np.float32)
    grey /= width
    if function == "SIGMOID":
        grey *= 2
        np.tanh(grey, out=grey)
        grey /= 2
    if np.isnan(grey).any():
        raise NotReadable("has pixels that are not finite.")
    grey += 0.5
    return grey.clip(0, 1, out=grey)


def not_padding(stored: NDArray[Any], dataset: Dataset) -> NDArray[np.bool_] | None:
    """The corners of a round scan hold a value far outside the picture's."""
    marks = [dataset.get(name) for name in ("PixelPaddingValue", "PixelPaddingRangeLimit")]
    if not isinstance(marks[0], int):
        return None
    ends = np.array([mark for mark in marks if isinstance(mark, int)]).astype(stored.dtype)
    return (stored < ends.min()) | (stored > ends.max())
