"""Small DICOM files, made on the spot."""

import imagecodecs
import numpy as np
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.encaps import encapsulate

ENCODERS = {
    uid.JPEGBaseline8Bit: lambda frame: imagecodecs.jpeg8_encode(frame, level=98, subsampling="444"),
    uid.JPEGExtended12Bit: lambda frame: imagecodecs.jpeg8_encode(frame, level=98, bitspersample=12),
    uid.JPEGLosslessSV1: lambda frame: imagecodecs.jpeg8_encode(unsigned(frame), lossless=True, bitspersample=16),
    uid.JPEGLSLossless: lambda frame: imagecodecs.jpegls_encode(unsigned(frame)),
    uid.JPEG2000Lossless: lambda frame: imagecodecs.jpeg2k_encode(frame, codecformat="j2k", reversible=True),
}


def unsigned(frame):
    return frame.view(f"u{frame.itemsize}")


def item(**tags):
    dataset = Dataset()
    for keyword, value in tags.items():
        setattr(dataset, keyword, value)
    return dataset


def table(entries, first=0, bits=16):
    found = Dataset()
    found.add_new("LUTDescriptor", "SS" if first < 0 else "US", [len(entries), first, bits])
    found.add_new("LUTData", "OW", np.asarray(entries, "<u2").tobytes())
    return [found]


def write_dicom(path, pixels, syntax=uid.ExplicitVRLittleEndian, *, frames=False, **tags):
    """With `frames`, the first axis of `pixels` counts them."""
    stack = np.ascontiguousarray(pixels if frames else pixels[None])
    colour, bits = stack.ndim == 4, 8 * stack.itemsize
    usual = {
        "SOPClassUID": uid.SecondaryCaptureImageStorage,
        "SOPInstanceUID": uid.generate_uid(),
        "Rows": stack.shape[1],
        "Columns": stack.shape[2],
        "NumberOfFrames": len(stack),
        "SamplesPerPixel": 3 if colour else 1,
        "PhotometricInterpretation": "RGB" if colour else "MONOCHROME2",
        "BitsAllocated": bits,
        "BitsStored": bits,
        "PixelRepresentation": int(stack.dtype.kind == "i"),
        **({"PlanarConfiguration": 0} if colour else {}),
    }
    dataset = item(**usual | tags)
    dataset.HighBit = dataset.BitsStored - 1
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian if syntax == uid.RLELossless else syntax
    if syntax in ENCODERS:
        dataset.add_new("PixelData", "OB", encapsulate([bytes(ENCODERS[syntax](frame)) for frame in stack]))
    else:
        stack = stack.transpose(0, 3, 1, 2) if tags.get("PlanarConfiguration") else stack
        order = ">" if syntax == uid.ExplicitVRBigEndian else "<"
        dataset.add_new(
            "PixelData", "OW" if bits > 8 else "OB", stack.astype(stack.dtype.newbyteorder(order)).tobytes()
        )
    if syntax == uid.RLELossless:
        dataset.compress(syntax)
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path
