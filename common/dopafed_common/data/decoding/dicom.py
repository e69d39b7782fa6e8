"""From a DICOM file's stored values to an image as a viewer shows it, or to a slice of a volume.

One frame is decoded at a time. Grey values go through the modality transform (PS3.3, C.11.1), a window (C.11.2) and the
presentation shape (C.11.6). pydicom's functions for these leave the range of their result open, and an image needs
black and white fixed, so they are applied here. Indices go through the palette (C.7.9).
"""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, uid
from pydicom.encaps import encapsulate, get_frame
from pydicom.pixels import apply_color_lut, as_pixel_options, get_decoder

from dopafed_common.data.decoding.codecs import plug_in_for, says_ycbcr, working_memory
from dopafed_common.data.decoding.dicom_file import frame_count, numbers, of_frame, read_dicom
from dopafed_common.data.decoding.dicom_series import refuse_tiles
from dopafed_common.data.decoding.pixels import CtWindow, DecodedImage, bands, by_depth, by_own_range, claim_image
from dopafed_common.data.decoding.volume import AIR
from dopafed_common.data.limits import Allowance, MeteredFile, NotReadable, check_pixels

# These have pixels, which are no image of the patient.
_OVERLAYS = {uid.SegmentationStorage: "a segmentation", uid.RTDoseStorage: "a dose map"}
_OVERLAY_MODALITIES = {"SEG": "a segmentation", "RTDOSE": "a dose map"}
_PIXELS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
_SIZES = ("Rows", "Columns", "SamplesPerPixel", "BitsAllocated")
_GREYS = ("MONOCHROME1", "MONOCHROME2")
_IMAGE_GROUP = 0x0028

# The standard's term is HU. Some machines spell it out, and not always correctly.
_HOUNSFIELD = re.compile(r"H\.?U\.?|HOUND?SFIELD[ _]?(UNITS?)?", re.IGNORECASE)

_SEGMENTED = [f"Segmented{colour}PaletteColorLookupTableData" for colour in ("Red", "Green", "Blue", "Alpha")]
# The kinds of segment. A third repeats earlier segments.
_LISTED, _LINEAR = 0, 1


def decode_dicom(content: bytes, ct_window: CtWindow | None, allowance: Allowance) -> DecodedImage:
    """Return the image of a DICOM file. Of several frames, it is the `shown_frame`."""
    dataset = read_dicom(content, allowance)
    refuse_tiles(dataset)
    return frame_image(dataset, shown_frame(dataset), ct_window, allowance)


def shown_frame(dataset: Dataset) -> int:
    """Return the frame that stands for a file as one image. The ends of a volume or a loop often show nothing."""
    return (frame_count(dataset) - 1) // 2


def frame_image(dataset: Dataset, frame: int, ct_window: CtWindow | None, allowance: Allowance) -> DecodedImage:
    """Return one frame, counted from 0, as a viewer shows it. `ct_window` applies only to CT."""
    _refuse_other_kinds(dataset)
    values, colours = stored_values(dataset, frame, allowance)
    frames = frame_count(dataset)
    if colours in _GREYS and values.ndim == 2:
        is_ct = dataset.get("Modality") == "CT"
        greys = _displayed_greys(values, dataset, frame, ct_window if is_ct else None)
        return DecodedImage(greys[..., None], frames, is_ct)
    if colours == "PALETTE COLOR":
        return DecodedImage(_from_palette(values, dataset), frames)
    if colours == "RGB" and values.shape[2:] == (3,):
        return DecodedImage(by_depth(values, min(dataset.BitsStored, 8 * values.itemsize)), frames)
    raise NotReadable(f"has the colour space {str(colours)!r}, which is not read. Export it as RGB.")


def frame_values(dataset: Dataset, frame: int, needs_hounsfield: bool, allowance: Allowance) -> NDArray[Any]:
    """Return one frame as a slice of a volume: rows × columns, in the scanner's units.

    None of the file's windows is applied, since each slice may have its own.
    """
    if dataset.get("PhotometricInterpretation") not in _GREYS:
        return frame_image(dataset, frame, None, allowance).pixels.mean(axis=2)
    _refuse_other_kinds(dataset)
    stored = stored_values(dataset, frame, allowance)[0]
    values = _modality_values(stored, dataset, frame, needs_hounsfield)
    is_inverted = dataset.PhotometricInterpretation == "MONOCHROME1" and not needs_hounsfield
    if is_inverted:
        values = np.negative(values, dtype=np.float32)
    is_real = _not_padding(stored, dataset)
    # A padding of 0 is black already in MRI and PET. In CT it is water, which the patient has too.
    if is_real is None or not values[~is_real].any():
        return values
    if dataset.get("Modality") == "CT" and not is_inverted:
        outside = AIR
    else:
        outside = values[is_real].min() if is_real.any() else 0
    return np.where(is_real, values, np.float32(outside))


def stored_values(dataset: Dataset, frame: int, allowance: Allowance) -> tuple[NDArray[Any], str]:
    """Return a frame's stored values, as rows × columns or that × 3, and the name of their colour space."""
    missing = [name for name in _SIZES if not isinstance(dataset.get(name), int)]
    if missing:
        raise NotReadable(f"does not give the size of its image: {missing[0]} is not a number. Export it again.")
    check_pixels(dataset.Rows, dataset.Columns)
    syntax = dataset.file_meta.TransferSyntaxUID
    try:
        decoder = get_decoder(syntax)
    except NotImplementedError:
        raise NotReadable(f"is stored as {syntax.name}, which is not read. Export it uncompressed.") from None
    if syntax.is_encapsulated:
        dataset, frame = _single_frame(frame, dataset, allowance), 0
    claim_image(allowance, dataset.Rows, dataset.Columns, _bytes_per_pixel(dataset, syntax))
    options: Any = {"decoding_plugin": plug_in_for(syntax), "correct_unused_bits": True}
    values, kind = decoder.as_array(dataset, index=frame, **options)
    return values, str(kind["photometric_interpretation"])


def _single_frame(frame: int, dataset: Dataset, allowance: Allowance) -> Dataset:
    """Return one compressed frame with its description, so that it can be measured before it is decoded."""
    options = as_pixel_options(dataset)
    allowance.claim_read(min(int.from_bytes(dataset.PixelData[4:8], "little"), len(dataset.PixelData)), is_parsed=True)
    packed = get_frame(
        MeteredFile(dataset.PixelData, allowance, is_parsed=False),
        frame,
        number_of_frames=options["number_of_frames"],
        extended_offsets=options.get("extended_offsets"),
    )
    syntax, shape = dataset.file_meta.TransferSyntaxUID, (dataset.Rows, dataset.Columns, dataset.SamplesPerPixel)
    allowance.claim(2 * len(packed))
    allowance.claim(working_memory(packed, syntax, shape))
    alone = dataset.group_dataset(_IMAGE_GROUP)
    alone.file_meta = dataset.file_meta
    alone.add_new("NumberOfFrames", "IS", 1)
    alone.add_new("PixelData", "OB", encapsulate([packed]))
    if dataset.get("PhotometricInterpretation") == "RGB" and says_ycbcr(packed, syntax):
        alone.add_new("PhotometricInterpretation", "CS", "YBR_FULL")
    return alone


def _bytes_per_pixel(dataset: Dataset, syntax: uid.UID) -> int:
    """Return the larger of two peaks: in the decoder, and where the stored values become floats and are resized."""
    stored, samples = -(-abs(dataset.BitsAllocated) // 8), abs(dataset.SamplesPerPixel)
    decoding = samples * (3 * stored + 8 * syntax.is_encapsulated)
    colours = str(dataset.get("PhotometricInterpretation"))
    if colours.startswith("MONOCHROME"):
        return max(decoding, stored + (12 if stored <= 2 else 22))
    return max(decoding, 3 * stored + (26 if colours.startswith(("YBR", "PALETTE")) else 16))


def _refuse_other_kinds(dataset: Dataset) -> None:
    kind = dataset.get("SOPClassUID") or dataset.file_meta.get("MediaStorageSOPClassUID") or uid.UID("")
    overlay = _OVERLAYS.get(kind) or _OVERLAY_MODALITIES.get(str(dataset.get("Modality")))
    if overlay:
        raise NotReadable(f"is {overlay}, not an image. Take it out of the dataset.")
    if any(dataset.get(name) for name in _PIXELS):
        return
    if not kind:
        raise NotReadable("is not a PNG, JPEG, TIFF, BMP, WebP or DICOM image.")
    if "Image" in kind.name:
        raise NotReadable("is a DICOM image without its pixels. Export it again.")
    raise NotReadable(f"is a DICOM file of the kind {kind.name!r}, not an image. Take it out of the dataset.")


def _displayed_greys(
    stored: NDArray[Any], dataset: Dataset, frame: int, ct_window: CtWindow | None
) -> NDArray[np.float32]:
    """Return stored values as greys in [0, 1], in the steps that docs/reference/images.md lists."""
    values = _modality_values(stored, dataset, frame, needs_hounsfield=ct_window is not None)
    if ct_window:  # All CT then looks alike. A file's own inversion belongs to its own window.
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
        grey = by_own_range(values, _not_padding(stored, dataset))
    # A MONOCHROME1 file that also says INVERSE says one thing twice.
    if dataset.PhotometricInterpretation == "MONOCHROME1" or dataset.get("PresentationLUTShape") == "INVERSE":
        return np.subtract(1, grey, out=grey)
    return grey


def _modality_values(stored: NDArray[Any], dataset: Dataset, frame: int, needs_hounsfield: bool) -> NDArray[Any]:
    """Return stored values in the scanner's own units."""
    scaling = of_frame(dataset, frame, "PixelValueTransformationSequence")
    if needs_hounsfield:
        _require_hounsfield(scaling)
    tables = scaling.get("ModalityLUTSequence")
    if tables:
        return _looked_up(stored, tables[0], dataset.file_meta.TransferSyntaxUID.is_little_endian)[0]
    slope, intercept = _first(scaling, "RescaleSlope") or 1, _first(scaling, "RescaleIntercept") or 0
    return stored if (slope, intercept) == (1, 0) else stored * np.float32(slope) + np.float32(intercept)


def _require_hounsfield(scaling: Dataset) -> None:
    """Refuse other units than Hounsfield's.

    A CT file need name its units only if they are others, as in an iodine map: PS3.3, C.8.2.1.
    """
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
    """Return a lookup table's entries for these values, and how many bits an entry has."""
    count, first, bits = table.LUTDescriptor
    count, data = count % 2**16 or 2**16, table.LUTData
    if isinstance(data, bytes):
        word = "<u2" if is_little else ">u2"
        data = np.frombuffer(data, "u1" if len(data) < 2 * count else word)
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


def _not_padding(stored: NDArray[Any], dataset: Dataset) -> NDArray[np.bool_] | None:
    """Return which pixels are real, or None if the file declares no padding.

    The corners of a round scan hold a value far outside the image's range.
    """
    marks = [dataset.get(name) for name in ("PixelPaddingValue", "PixelPaddingRangeLimit")]
    if not isinstance(marks[0], int):
        return None
    ends = np.array([mark for mark in marks if isinstance(mark, int)]).astype(stored.dtype)
    return (stored < ends.min()) | (stored > ends.max())


def _from_palette(indices: NDArray[np.generic], dataset: Dataset) -> NDArray[np.float32]:
    for name in _SEGMENTED:
        segments = dataset.get(name)
        if segments:
            _check_segments(segments, dataset)
    colours = apply_color_lut(indices, dataset)[..., :3]
    # Some devices keep 8-bit entries in 16-bit words, so the depth is read from the whole palette.
    entries, first, _ = dataset.RedPaletteColorLookupTableDescriptor
    brightest = apply_color_lut(first + np.arange(min(entries or 2**16, 2**16)), dataset).max()
    return by_depth(colours, 8 if brightest < 256 else 16)


def _check_segments(segments: bytes, dataset: Dataset) -> None:
    """Refuse a segmented palette that expands to far more entries than a palette can have.

    A segment of 6 bytes can stand for 65,535 entries, or repeat others, and pydicom expands whatever it is given.
    """
    is_wide = dataset.RedPaletteColorLookupTableDescriptor[2] != 8
    order = "<" if dataset.file_meta.TransferSyntaxUID.is_little_endian else ">"
    words = np.frombuffer(segments, f"{order}u2" if is_wide else "u1").tolist()
    # Each is the place of a run of segments and their number, where 0 stands for all that follow.
    runs, work = [(0, 0)], 0
    while runs:
        start, count = runs.pop()
        place, work = start, work + len(words) // 256  # pydicom copies the words for each run.
        while place + 1 < len(words):
            kind, length = words[place : place + 2]
            if kind == _LISTED:
                size = length
            elif kind == _LINEAR:
                size = 1
            else:
                size = 2 if is_wide else 4
                low, high = np.frombuffer(segments, f"{order}u2", 2, (place + 2) * (1 + is_wide)).tolist()
                runs.append((start + (high << 16 | low), length))
            place, work, count = place + 2 + size, work + 1 + length, count - 1
            if work > 2**19:
                raise NotReadable("has a palette of far more than 65,536 colours. Export it as RGB.")
            if count == 0:
                break
