"""Reading an example's masks onto its canvas. One that does not fit is refused, and never resized."""

import hashlib
import io
import math
from collections.abc import Sequence

import numpy as np
from PIL import ExifTags, Image, ImageOps

from dopafed_common.data.decoding.picture import is_dicom, is_nifti
from dopafed_common.data.files import read_file
from dopafed_common.data.images import decode_to
from dopafed_common.data.limits import MOST_OUTLINED_PIXELS, MOST_OUTLINED_VOXELS, ImageError, NotReadable, explained
from dopafed_common.data.outlines.canvas import Canvas
from dopafed_common.data.outlines.structures import Flags, Structures, binary_table, blur_of, flags_by_table
from dopafed_common.data.pieces import Files
from dopafed_common.data.sources import Mask

_TOLERANCE = 0.5
"""A mask's corners may lie this share of the finest spacing from the image's."""
_LAST_WITHOUT_SWAP = 4


def read_masks(masks: Sequence[Mask], files: Files, canvas: Canvas, structures: Structures) -> tuple[Flags, list[Mask]]:
    """All that any of them marks, and each with its hash."""
    with explained(files.source):
        if math.prod(canvas.shape) > MOST_OUTLINED_VOXELS or math.prod(canvas.shape[1:]) > MOST_OUTLINED_PIXELS:
            raise NotReadable(
                f"is too large to outline. The limits are {MOST_OUTLINED_PIXELS:,} pixels in a slice, and "
                f"{MOST_OUTLINED_VOXELS:,} in all. Scale it down, or crop it."
            )
        flags, hashed = np.zeros(canvas.shape, np.uint16), []
    # A folder may have a mask for each of many organs, of which the study wants some.
    named = [] if structures.values else [path for path, _ in masks if structures.named_by(path)]
    for path, expected in masks:
        content = read_file(path)
        hashed.append(Mask(path, hashlib.sha256(content).hexdigest()))
        if expected not in ("", hashed[-1].sha256):
            raise ImageError(f"{path} has changed since the study was approved.")
        with explained(f"The mask {path}"):
            if is_dicom(content):
                from dopafed_common.data.outlines.dicom_seg import seg_flags  # pydicom is slow to import.

                flags |= seg_flags(content, files, canvas, structures)
            elif named and path not in named:
                continue
            elif is_nifti(content):
                flags |= _nifti(content, path, canvas, structures)
            else:
                flags |= _raster(content, path, canvas, structures)
                _require_one_way_up(content, files.content(files.paths[0]), canvas)
    return flags, hashed


def _nifti(content: bytes, path: str, canvas: Canvas, structures: Structures) -> Flags:
    from dopafed_common.data.decoding import nifti

    if canvas.geometry is None:
        raise NotReadable('is a volume, and its image is one picture. Volumes need per = "volume" (--per volume).')
    _, geometry, slices = nifti.opened(content)
    shapes = [" × ".join(str(len(axis.edges) - 1) for axis in one.axes) for one in (geometry, canvas.geometry)]
    if shapes[0] != shapes[1]:
        raise NotReadable(
            f"has {shapes[0]} voxels along the patient's axes, and its image {shapes[1]}. Export it on that grid."
        )
    apart = np.linalg.norm(geometry.corners - canvas.geometry.corners, axis=-1).max()
    if not apart <= _TOLERANCE * min(canvas.spacing or [1]):
        raise NotReadable(
            f"has another affine than its image: their corners lie up to {apart:.3g} mm apart. Save it with the "
            "image's orientation, spacing and origin."
        )
    flags, table = np.zeros(geometry.shape, np.uint16), structures.table()
    for number, values in enumerate(slices):
        if not structures.values and len(table) == 1:
            table = binary_table(values[..., None], structures.of_file(path), None)
        flags[number] = flags_by_table(values[..., None], table, None)
    return canvas.from_stored(flags, geometry)


def _raster(content: bytes, path: str, canvas: Canvas, structures: Structures) -> Flags:
    if canvas.geometry:
        raise NotReadable("is one picture, and its image is a volume. Give a NIfTI or a DICOM SEG file.")
    shape, frames = decode_to(lambda picture: (picture.pixels.shape[:2], picture.frames), content, path, None)
    if shape != canvas.shape[1:] or frames > 1:
        sizes = [f"{width} × {height}" for height, width in (shape, canvas.shape[1:])]
        raise NotReadable(
            f"has {f'{frames} frames of ' * (frames > 1)}{sizes[0]} pixels, and its image {sizes[1]}. "
            "Export it in that size."
        )
    with Image.open(io.BytesIO(content)) as image:  # Decoding has just held it to the limits, but it scales the values.
        ImageOps.exif_transpose(image, in_place=True)
        by_number = structures.values and not structures.has_colours
        if image.mode == "L" or image.mode.startswith(("I", "F")) or (image.mode == "P" and by_number):
            pixels = np.asarray(image)[..., None]
        else:
            colours = np.asarray(image.convert("RGBA"))
            pixels, alpha = colours[..., :3] * (colours[..., 3:] > 0), colours[..., 3:]
            pixels = alpha if not pixels.any() and alpha.min() < 255 else pixels  # Black ink on a clear sheet.
        blur = blur_of(image.format in ("JPEG", "MPO"))
    table = structures.table() if structures.values else binary_table(pixels, structures.of_file(path), blur)
    return flags_by_table(pixels, table, blur)[None]


def _require_one_way_up(mask: bytes, image: bytes, canvas: Canvas) -> None:
    """Some drawing tools turn a picture upright, and others do not. Only the mask's size can tell which it was."""

    def turn(content: bytes) -> int:
        return 1 if is_dicom(content) else Image.open(io.BytesIO(content)).getexif().get(ExifTags.Base.Orientation) or 1

    if (own := turn(image)) != turn(mask) and (own <= _LAST_WITHOUT_SWAP or canvas.shape[1] == canvas.shape[2]):
        raise NotReadable("has another EXIF rotation than its image, so it may be turned. Save both upright.")
