"""A DICOM file's picture."""

import io
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, uid
from pydicom.encaps import encapsulate, get_frame
from pydicom.pixels import as_pixel_options, get_decoder

from dopafed_common.data.decoding.codecs import plug_in_for, says_ycbcr, working_memory
from dopafed_common.data.decoding.dicom_file import read_dicom
from dopafed_common.data.decoding.dicom_greys import measured, not_padding, shown
from dopafed_common.data.decoding.dicom_palette import from_palette
from dopafed_common.data.decoding.dicom_series import frame_count, refuse_tiles
from dopafed_common.data.decoding.picture import CtWindow, Picture, by_depth, claim_picture
from dopafed_common.data.decoding.volume import AIR
from dopafed_common.data.limits import NotReadable, check_pixels
from dopafed_common.data.memory import Allowance, MeteredFile

# These have pixels, which are no picture of the patient.
_OVERLAYS = {uid.SegmentationStorage: "a segmentation", uid.RTDoseStorage: "a dose map"}
_OVERLAY_MODALITIES = {"SEG": "a segmentation", "RTDOSE": "a dose map"}
_PIXELS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
_SIZES = ("Rows", "Columns", "SamplesPerPixel", "BitsAllocated")
_GREYS = ("MONOCHROME1", "MONOCHROME2")
_PICTURE_GROUP = 0x0028


def picture(content: bytes, ct_window: CtWindow | None, allowance: Allowance) -> Picture:
    dataset = read_dicom(io.BytesIO(content), allowance)
    refuse_tiles(dataset)
    return frame_picture(dataset, shown_frame(dataset), ct_window, allowance)


def shown_frame(dataset: Dataset) -> int:
    """Return the frame that stands for a file as one image. The ends of a volume or a loop often show nothing."""
    return (frame_count(dataset) - 1) // 2


def frame_picture(dataset: Dataset, frame: int, ct_window: CtWindow | None, allowance: Allowance) -> Picture:
    (values, colours), frames = _stored(dataset, frame, allowance), frame_count(dataset)
    if colours in _GREYS and values.ndim == 2:
        is_ct = dataset.get("Modality") == "CT"
        return Picture(shown(values, dataset, frame, ct_window if is_ct else None)[..., None], frames, is_ct)
    if colours == "PALETTE COLOR":
        return Picture(from_palette(values, dataset), frames)
    if colours == "RGB" and values.shape[2:] == (3,):
        return Picture(by_depth(values, min(dataset.BitsStored, 8 * values.itemsize)), frames)
    raise NotReadable(f"has the colour space {str(colours)!r}, which is not read. Export it as RGB.")


def frame_values(dataset: Dataset, frame: int, needs_hounsfield: bool, allowance: Allowance) -> NDArray[Any]:
    """A slice of a volume. No window of the file's is applied, since each slice may have its own."""
    if dataset.get("PhotometricInterpretation") not in _GREYS:
        return frame_picture(dataset, frame, None, allowance).pixels.mean(axis=2)
    stored = _stored(dataset, frame, allowance)[0]
    values = measured(stored, dataset, frame, needs_hounsfield)
    is_inverted = dataset.PhotometricInterpretation == "MONOCHROME1" and not needs_hounsfield
    if is_inverted:
        values = np.negative(values, dtype=np.float32)
    is_real = not_padding(stored, dataset)
    # A padding of 0 is black already in MRI and PET. In CT it is water, which the patient has too.
    if is_real is None or not values[~is_real].any():
        return values
    if dataset.get("Modality") == "CT" and not is_inverted:
        outside = AIR
    else:
        outside = values[is_real].min() if is_real.any() else 0
    return np.where(is_real, values, np.float32(outside))


def _stored(dataset: Dataset, frame: int, allowance: Allowance) -> tuple[NDArray[Any], str]:
    _refuse_other_kinds(dataset)
    return stored_values(dataset, frame, allowance)


def stored_values(dataset: Dataset, frame: int, allowance: Allowance) -> tuple[NDArray[Any], str]:
    """A frame's stored values, and their colour space."""
    missing = [name for name in _SIZES if not isinstance(dataset.get(name), int)]
    if missing:
        raise NotReadable(f"does not give the size of its picture: {missing[0]} is not a number. Export it again.")
    check_pixels(dataset.Rows, dataset.Columns)
    syntax = dataset.file_meta.TransferSyntaxUID
    try:
        decoder = get_decoder(syntax)
    except NotImplementedError:
        raise NotReadable(f"is stored as {syntax.name}, which is not read. Export it uncompressed.") from None
    source, index = (_only(frame, dataset, allowance), 0) if syntax.is_encapsulated else (dataset, frame)
    claim_picture(allowance, dataset.Rows, dataset.Columns, _bytes_per_pixel(source, syntax))
    options: Any = {"decoding_plugin": plug_in_for(syntax), "correct_unused_bits": True}
    values, kind = decoder.as_array(source, index=index, **options)
    return values, str(kind["photometric_interpretation"])


def _only(frame: int, dataset: Dataset, allowance: Allowance) -> Dataset:
    """One compressed frame with its description, so that it can be measured before it is decoded."""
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
    alone = dataset.group_dataset(_PICTURE_GROUP)
    alone.file_meta = dataset.file_meta
    alone.add_new("NumberOfFrames", "IS", 1)
    alone.add_new("PixelData", "OB", encapsulate([packed]))
    if dataset.get("PhotometricInterpretation") == "RGB" and says_ycbcr(packed, syntax):
        alone.add_new("PhotometricInterpretation", "CS", "YBR_FULL")
    return alone


def _bytes_per_pixel(dataset: Dataset, syntax: uid.UID) -> int:
    """The larger of two peaks: in the decoder, and where the stored values become floats and are resized."""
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
        raise NotReadable(f"is {overlay}, not a picture. Take it out of the dataset.")
    if any(dataset.get(name) for name in _PIXELS):
        return
    if not kind:
        raise NotReadable("is not a PNG, JPEG, TIFF, BMP, WebP or DICOM image.")
    if "Image" in kind.name:
        raise NotReadable("is a DICOM image without its pixels. Export it again.")
    raise NotReadable(f"is a DICOM file of the kind {kind.name!r}, not a picture. Take it out of the dataset.")
