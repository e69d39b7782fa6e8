"""DICOM's segmentations, whose frames each outline one segment on one slice: PS3.3, A.51 and C.8.20."""

import io
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dopafed_common.data.decoding.dicom import stored_values
from dopafed_common.data.decoding.dicom_file import numbers, of_frame, open_dicom
from dopafed_common.data.decoding.dicom_series import frame_count
from dopafed_common.data.decoding.volume import Geometry
from dopafed_common.data.limits import MOST_SLICES, NotReadable
from dopafed_common.data.memory import within_budget
from dopafed_common.data.outlines.canvas import Canvas
from dopafed_common.data.outlines.structures import BACKGROUND, MOST_STRUCTURES, Flags, Structures
from dopafed_common.data.pieces import Files
from dopafed_common.data.text import class_key

_TOLERANCE = 0.5


def seg_flags(content: bytes, files: Files, canvas: Canvas, structures: Structures) -> Flags:
    seg = open_dicom(io.BytesIO(content))
    if seg.get("Modality") != "SEG":
        raise NotReadable(
            f"is DICOM of the modality {seg.get('Modality')}, and no SEG. Convert it to SEG, NIfTI or PNG."
        )
    if (count := frame_count(seg)) > MOST_SLICES * MOST_STRUCTURES:
        raise NotReadable(f"has more than the limit of {MOST_SLICES * MOST_STRUCTURES:,} frames.")
    geometry, of_segment = canvas.geometry, _flags_of_segments(seg, structures)
    flags = np.zeros(geometry.shape if geometry else canvas.shape, np.uint16)
    if (seg.Rows, seg.Columns) != flags.shape[1:]:
        raise NotReadable(
            f"has slices of {seg.Columns} × {seg.Rows} pixels, "
            f"and its image {flags.shape[2]} × {flags.shape[1]}. Export it on that grid."
        )
    place_of = partial(_slice, geometry) if geometry else _only_picture(files)
    for frame in range(count):
        if (place := place_of(seg, frame)) is None:
            continue
        values = within_budget(partial(stored_values, seg, frame))[0]
        if seg.SegmentationType == "LABELMAP":
            for number, flag in of_segment.items():
                flags[place][values == number] |= flag
        else:
            number = of_frame(seg, frame, "SegmentIdentificationSequence").ReferencedSegmentNumber
            flags[place][2 * values.astype(int) > seg.get("MaximumFractionalValue", 1)] |= of_segment[number]
    return canvas.from_stored(flags, geometry) if geometry else flags


def _flags_of_segments(seg: Any, structures: Structures) -> dict[int, int]:
    """By its label, or else by its number among the declared values. Segments of one kind are the only structure."""
    labels = {int(one.SegmentNumber): str(one.get("SegmentLabel") or "") for one in seg.SegmentSequence}
    kinds = {number: re.sub(r"[ _#-]*[0-9]+$", "", label) for number, label in labels.items() if number}
    named = {number: structures.flag_of(labels[number]) or structures.flag_of(kind) for number, kind in kinds.items()}
    table = structures.table()
    found = {n: structures.with_overlaps(flag) if flag else table.get((n, n, n)) for n, flag in named.items()}
    if None not in found.values() or len(set(named.values()) - {0}) == len(structures.names):
        return {number: flags or 0 for number, flags in found.items()}
    if not structures.values and len(structures.names) == 1 == len(set(map(class_key, kinds.values()))):
        return dict.fromkeys(kinds, 1)
    raise NotReadable(
        f"has the segments {', '.join(f'{number} {labels[number]!r}' for number in kinds):.300}. Name the study's "
        f"structures so, or give each number to a structure or to {BACKGROUND} in its mask_values."
    )


def _slice(geometry: Geometry, seg: Any, frame: int) -> int:
    position = numbers(of_frame(seg, frame, "PlanePositionSequence"), "ImagePositionPatient")
    cosines = numbers(of_frame(seg, frame, "PlaneOrientationSequence"), "ImageOrientationPatient")
    spacing = numbers(of_frame(seg, frame, "PixelMeasuresSequence"), "PixelSpacing")
    if (len(position), len(cosines), len(spacing)) != (3, 6, 2):
        raise NotReadable("does not say where its frames lie. Export it again.")
    edges = geometry.all_edges[0]
    # Each slice's edges lie halfway to its neighbours, so the steps between the slices follow from them.
    heights = _heights(edges)
    starts = geometry.ends[0] + np.outer(heights / heights[-1], geometry.ends[1] - geometry.ends[0])
    place = int(np.linalg.norm(starts - position, axis=1).argmin())
    steps = np.column_stack([spacing[0] * np.array(cosines[3:]), spacing[1] * np.array(cosines[:3])])
    turned = np.linalg.norm((steps - geometry.steps[:, 1:]) * geometry.shape[1:], axis=0).max()
    if (
        max(turned, np.linalg.norm(starts[place] - position))
        > _TOLERANCE * np.linalg.norm(geometry.steps, axis=0).min()
    ):
        raise NotReadable(
            f"does not lie on its image's slices: frame {frame + 1} has another position, orientation or spacing. "
            "Export it on the image's grid."
        )
    return place


def _heights(edges: NDArray[np.float64]) -> NDArray[np.float64]:
    heights = [edges[1] / 2]
    for edge in edges[1:-1]:
        heights.append(2 * edge - heights[-1])
    return np.array(heights) - heights[0]


def _only_picture(files: Files) -> Callable[[Any, int], int | None]:
    """A picture has the frames that name it as their source."""
    own = open_dicom(io.BytesIO(files.content(files.paths[0])), header_only=True).get("SOPInstanceUID")

    def place_of(seg: Any, frame: int) -> int | None:
        if not (sources := of_frame(seg, frame, "DerivationImageSequence").get("SourceImageSequence")) or not own:
            raise NotReadable('does not say which picture each frame outlines. Use per = "volume", or a PNG mask.')
        named = (
            item for series in seg.get("ReferencedSeriesSequence", ()) for item in series.ReferencedInstanceSequence
        )
        if sources[0].ReferencedSOPInstanceUID == own:
            return 0
        if not any(item.ReferencedSOPInstanceUID == own for item in named):
            raise NotReadable("outlines other DICOM images than this one.")
        return None

    return place_of
