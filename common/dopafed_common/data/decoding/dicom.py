"""A DICOM file's picture."""

import io
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, uid
from pydicom.pixels import apply_color_lut, get_decoder

from dopafed_common.data.decoding.codecs import plug_in_for
from dopafed_common.data.decoding.dicom_file import open_dicom
from dopafed_common.data.decoding.dicom_greys import shown
from dopafed_common.data.decoding.picture import CtWindow, Picture, by_depth
from dopafed_common.data.limits import NotReadable, check_pixels

# These have pixels, which are no picture of the patient.
_OVERLAYS = {uid.SegmentationStorage: "a segmentation", uid.RTDoseStorage: "a dose map"}
_OVERLAY_MODALITIES = {"SEG": "a segmentation", "RTDOSE": "a dose map"}
_PIXELS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")


def picture(content: bytes, ct_window: CtWindow | None) -> Picture:
    dataset = open_dicom(io.BytesIO(content))
    _refuse_other_kinds(dataset)
    check_pixels(dataset.Rows, dataset.Columns)
    syntax = dataset.file_meta.TransferSyntaxUID
    try:
        decoder = get_decoder(syntax)
    except NotImplementedError:
        raise NotReadable(f"is stored as {syntax.name}, which is not read. Export it uncompressed.") from None
    frames = int(dataset.get("NumberOfFrames") or 1)
    # The ends of a volume or a loop often show nothing.
    frame = (frames - 1) // 2
    options: Any = {"decoding_plugin": plug_in_for(syntax), "correct_unused_bits": True}
    values, kind = decoder.as_array(dataset, index=frame, **options)
    is_ct, colours = dataset.get("Modality") == "CT", kind["photometric_interpretation"]
    if colours in ("MONOCHROME1", "MONOCHROME2") and values.ndim == 2:
        return Picture(shown(values, dataset, frame, ct_window if is_ct else None)[..., None], frames, is_ct)
    if colours == "PALETTE COLOR":
        return Picture(_from_palette(values, dataset), frames)
    if colours == "RGB" and values.shape[2:] == (3,):
        return Picture(by_depth(values, min(dataset.BitsStored, 8 * values.itemsize)), frames)
    raise NotReadable(f"has the colour space {str(colours)!r}, which is not read. Export it as RGB.")


def _refuse_other_kinds(dataset: Dataset) -> None:
    kind = dataset.get("SOPClassUID") or dataset.file_meta.get("MediaStorageSOPClassUID") or uid.UID("")
    if overlay := _OVERLAYS.get(kind) or _OVERLAY_MODALITIES.get(str(dataset.get("Modality"))):
        raise NotReadable(f"is {overlay}, not a picture. Take it out of the dataset.")
    if any(dataset.get(name) for name in _PIXELS):
        return
    if not kind:
        raise NotReadable("is not a PNG, JPEG, TIFF, BMP, WebP or DICOM image.")
    if "Image" in kind.name:
        raise NotReadable("is a DICOM image without its pixels. Export it again.")
    raise NotReadable(f"is a DICOM file of the kind {kind.name!r}, not a picture. Take it out of the dataset.")


def _from_palette(indices: NDArray[np.generic], dataset: Dataset) -> NDArray[np.float32]:
    colours = apply_color_lut(indices, dataset)[..., :3]
    # Some devices keep 8-bit entries in 16-bit words, so the depth is read from the whole palette.
    entries, first, _ = dataset.RedPaletteColorLookupTableDescriptor
    brightest = apply_color_lut(first + np.arange(entries or 2**16), dataset).max()
    return by_depth(colours, 8 if brightest < 256 else 16)
