"""Tiny whole slides in each format, made from a drawing of some tissue on glass."""

import numpy as np
import pydicom
import tifffile
from PIL import Image
from pydicom import uid
from pydicom.dataset import Dataset, FileMetaDataset

GLASS, PINK, BLUE = (242, 241, 243), (200, 110, 170), (60, 60, 170)
_TILE = 64


def drawing(patches, side=896, microns=0.5, glass=GLASS):
    """Return `side` µm of glass with patches on it. Each is a left, top, right and bottom in µm, and a colour."""
    pixels = np.full((round(side / microns),) * 2 + (3,), glass, np.uint8)
    for *box, colour in patches:
        left, top, right, bottom = (round(edge / microns) for edge in box)
        pixels[top:bottom, left:right] = colour
    return pixels


def _levels(pixels):
    return [pixels, np.asarray(Image.fromarray(pixels).reduce(4))]


def save_tiff(path, pixels, microns=0.5, levels=2, label=None):
    """Save a pyramidal TIFF. Its label is tiled and marked as a level, as some converters write it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    options = {"tile": (_TILE, _TILE), "compression": "zlib", "metadata": None}
    with tifffile.TiffWriter(path) as tiff:
        for number, level in enumerate(_levels(pixels)[:levels]):
            resolution = {"resolution": (1e4 / microns,) * 2, "resolutionunit": "CENTIMETER"} if microns else {}
            tiff.write(level, subfiletype=min(number, 1), **resolution, **options)
        if label is not None:
            tiff.write(label, subfiletype=1, description="label", **options)
    return path


def save_svs(path, pixels, microns=0.5, label=None):
    """Save an Aperio slide, with its label as the macro image too."""
    path.parent.mkdir(parents=True, exist_ok=True)
    options = {"compression": "zlib", "metadata": None}
    finest, small = _levels(pixels)
    with tifffile.TiffWriter(path) as tiff:
        tiff.write(finest, tile=(_TILE, _TILE), description=f"Aperio Image Library\nslide|MPP = {microns}", **options)
        tiff.write(small, **options)
        tiff.write(small, tile=(_TILE, _TILE), **options)
        for name, kind in (("label", 1), ("macro", 9)) if label is not None else ():
            tiff.write(label, subfiletype=kind, description=f"Aperio Image Library\n{name}", **options)
    return path


def save_ndpi(path, pixels, microns=0.5, label=None):
    """Save JPEG pages with Hamamatsu's tags. A scanner's files also have restart markers and longer offsets."""
    path.parent.mkdir(parents=True, exist_ok=True)
    pages = [*zip(_levels(pixels), (20, 5), strict=True), *([(label, -1)] if label is not None else [])]
    with tifffile.TiffWriter(path, byteorder="<") as tiff:
        for page, lens in pages:
            tags = [(65420, "I", 1, 1), (65421, "f", 1, lens), (65424, "i", 1, 0)]
            options = {"resolution": (1e4 / microns,) * 2, "resolutionunit": "CENTIMETER", "metadata": None}
            tiff.write(page, compression="jpeg", rowsperstrip=len(page), extratags=tags, **options)
    return path


def save_dicom(folder, pixels, microns=0.5, label=None, series=None, patient="p1"):
    """Save a DICOM slide with a file for each level, and for its label and its overview. Return the folder."""
    folder.mkdir(parents=True, exist_ok=True)
    study, series = uid.generate_uid(), series or uid.generate_uid()
    images = {f"level{number}": ("VOLUME", level) for number, level in enumerate(_levels(pixels))}
    if label is not None:
        images |= {"a": ("LABEL", label), "b": ("OVERVIEW", label)}
    for name, (flavour, image) in images.items():
        height, width = image.shape[:2]
        padded = np.pad(image, ((0, -height % _TILE), (0, -width % _TILE), (0, 0)))
        frames = padded.reshape(len(padded) // _TILE, _TILE, -1, _TILE, 3).swapaxes(1, 2).reshape(-1, _TILE, _TILE, 3)
        measures, groups, dataset = Dataset(), Dataset(), Dataset()
        measures.PixelSpacing = [round(microns / 1000 * pixels.shape[1] / width, 9)] * 2
        groups.PixelMeasuresSequence = [measures]
        dataset.file_meta = FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
        dataset.update(
            {
                "SOPClassUID": uid.VLWholeSlideMicroscopyImageStorage,
                "SOPInstanceUID": uid.generate_uid(),
                "StudyInstanceUID": study,
                "SeriesInstanceUID": series,
                "PatientID": patient,
                "Modality": "SM",
                "ImageType": ["ORIGINAL", "PRIMARY", flavour, "NONE"],
                "DimensionOrganizationType": "TILED_FULL",
                "TotalPixelMatrixColumns": width,
                "TotalPixelMatrixRows": height,
                "SharedFunctionalGroupsSequence": [groups],
            }
        )
        dataset.set_pixel_data(frames, "RGB", 8, generate_instance_uid=False)
        dataset.NumberOfFrames = len(frames)
        pydicom.dcmwrite(folder / f"{name}.dcm", dataset, enforce_file_format=True)
    return folder
