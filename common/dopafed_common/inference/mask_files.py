"""A mask as a file, in its input's own size and geometry: PNG, NIfTI or DICOM SEG. Sizes are those of the file."""

import gzip
import io
from dataclasses import dataclass
from typing import Any

import nibabel
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dopafed_common.data.decoding import nifti
from dopafed_common.data.decoding.picture import is_dicom
from dopafed_common.data.decoding.volume import Geometry
from dopafed_common.data.masks.canvas import Canvas, Size
from dopafed_common.data.masks.structures import Flags, Structures
from dopafed_common.data.pieces import Files
from dopafed_common.inference.seg_file import NoSeg, seg_file

_MAX_REFINEMENT = 8
"""Uneven slices become at most so many times as many even ones, however short their shortest step is."""


@dataclass(frozen=True)
class MaskFile:
    extension: str
    content: bytes
    flags: Flags
    """What the file says, on the canvas."""
    sizes: dict[str, Size]
    note: str = ""
    """Why it is not in the format that its input would have."""


def write_mask(structures: Structures, files: Files, canvas: Canvas, flags: Flags) -> MaskFile:
    """Return the file for a model's answer. Structures overlap in it only where the format and the study let them."""
    values, said = _as_values(structures, flags, is_volume=canvas.geometry is not None)
    stored, sizes = canvas.as_stored(values), canvas.sizes(said, structures.names)
    source = files.content(canvas.paths[0])
    if canvas.geometry is None:
        file = io.BytesIO()
        Image.fromarray(stored).save(file, "PNG")
        return MaskFile(".png", file.getvalue(), said, sizes)
    if not is_dicom(source):
        return MaskFile(".nii.gz", _like_nifti(source, stored), said, sizes)
    in_seg = said if structures.values else flags
    try:
        content = seg_file(structures.names, files, canvas.paths, canvas.as_stored(in_seg))
    except NoSeg as reason:
        note = f"The mask is NIfTI and no DICOM SEG, because the series {reason}."
    else:
        return MaskFile(".dcm", content, in_seg, canvas.sizes(in_seg, structures.names))
    geometry, kept = _evenly_spaced(canvas.geometry)
    if canvas.geometry.edges is not None:
        even = Canvas.of_volume(geometry)
        sizes = even.sizes(even.from_stored(canvas.as_stored(said)[kept], geometry), structures.names)
        note += " Its slices are evenly spaced, which those of the series are not."
    return MaskFile(".nii.gz", _on_geometry(geometry, stored[kept]), said, sizes, note)


def _as_values(structures: Structures, flags: Flags, is_volume: bool) -> tuple[NDArray[Any], Flags]:
    """Return the value that best says each pixel's structures, and the structures that those values mean.

    If no value means all of a pixel's structures, the smallest covers the others, so that none is lost inside another.
    """
    count, table = len(structures.names), structures.table()
    if not structures.values or (structures.has_colours and is_volume):
        numbers = [255] if count == 1 and not is_volume else range(1, count + 1)
        table = {(0, 0, 0): 0} | {(number,) * 3: 1 << place for place, number in enumerate(numbers)}
    pixels = {meaning: int(np.count_nonzero(flags & meaning)) for meaning in set(table.values())}
    chosen = np.zeros((int(flags.max()) + 1, 3), np.uint8 if max(map(max, table)) < 256 else np.uint16)
    meant = np.zeros(len(chosen), np.uint16)
    for own in {int(one) for part in flags for one in np.unique(part)}:
        fits = {
            value: ((meaning & own).bit_count(), -(meaning & ~own), -pixels[meaning], meaning)
            for value, meaning in table.items()
        }
        best = max(fits, key=fits.__getitem__)
        chosen[own], meant[own] = best, table[best]
    has_colours = any(len(set(value)) > 1 for value in table)
    return (chosen if has_colours else chosen[:, 0])[flags], meant[flags]


def _like_nifti(original: bytes, values: NDArray[Any]) -> bytes:
    theirs = nifti.opened(original)[0]
    image: Any = nibabel.Nifti1Image(values.T, theirs.get_best_affine())
    image.set_sform(*theirs.get_sform(coded=True))
    image.set_qform(*theirs.get_qform(coded=True))
    image.header["xyzt_units"] = theirs["xyzt_units"]
    return gzip.compress(image.to_bytes(), 6, mtime=0)


def _on_geometry(geometry: Geometry, values: NDArray[Any]) -> bytes:
    affine = nifti.TO_DICOM @ np.column_stack([geometry.steps[:, ::-1], geometry.origins[0]])
    image: Any = nibabel.Nifti1Image(values.T, np.vstack([affine, [0, 0, 0, 1]]))
    image.header.set_xyzt_units("mm")
    return gzip.compress(image.to_bytes(), 6, mtime=0)


def _evenly_spaced(geometry: Geometry) -> tuple[Geometry, NDArray[np.intp]]:
    """Return a geometry that NIfTI can hold, and for each of its slices the one of `geometry` in which it lies."""
    edges = geometry.all_edges[0]
    count = min(round(edges[-1]), _MAX_REFINEMENT * geometry.shape[0])
    middles = (np.arange(count) + 0.5) * edges[-1] / count
    origins = geometry.origins[0] + np.outer(middles - edges[1] / 2, geometry.steps[:, 0])
    steps = geometry.steps * [edges[-1] / count, 1, 1]
    even = Geometry((count, *geometry.shape[1:]), steps, origins)
    return even, np.searchsorted(edges, middles) - 1
