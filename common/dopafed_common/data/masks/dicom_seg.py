"""DICOM's segmentations, whose frames each mark one segment on one slice: PS3.3, A.51 and C.8.20.

highdicom writes our SEGs, but cannot read them here. Its reader refuses a SEG that lacks a field that we do not need,
holds all the frames at once, and needs evenly spaced slices.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dopafed_common.data.decoding.dicom import shown_frame, stored_values
from dopafed_common.data.decoding.dicom_file import frame_count, numbers, of_frame, open_dicom
from dopafed_common.data.decoding.pixels import is_dicom
from dopafed_common.data.decoding.volume import Geometry
from dopafed_common.data.headers import referenced_series
from dopafed_common.data.instances import Files
from dopafed_common.data.limits import MAX_SLICES, NotReadable, within_budget
from dopafed_common.data.masks.canvas import Canvas, OfAnotherScan, Plane, lay, on_grid
from dopafed_common.data.masks.matching import Segment
from dopafed_common.data.masks.structures import MAX_STRUCTURES, Flags

_ELSEWHERE = "does not lie on its image's slices"


def segments_of(seg: Any, path: str) -> list[Segment]:
    """Return the segments that a SEG's header describes."""
    if seg.get("Modality") != "SEG":
        raise NotReadable(
            f"is DICOM of the modality {seg.get('Modality')}, and no SEG or RTSTRUCT. Convert it to NIfTI or PNG."
        )
    found = []
    for item in seg.SegmentSequence:
        codes = [
            str(code.get(keyword) or "")
            for code in item.get("SegmentedPropertyTypeCodeSequence") or ()
            for keyword in ("CodeMeaning", "CodeValue")
        ]
        found.append(Segment(path, int(item.SegmentNumber), str(item.get("SegmentLabel") or ""), tuple(codes)))
    return found


def seg_flags(content: bytes, files: Files, canvas: Canvas, of_segment: Mapping[int, int]) -> Flags:
    """Return what a SEG marks on an example. `of_segment` has the flags of each segment that is used."""
    seg = open_dicom(content)
    count = frame_count(seg)
    if count > MAX_SLICES * MAX_STRUCTURES:
        raise NotReadable(f"has more than the limit of {MAX_SLICES * MAX_STRUCTURES:,} frames.")
    images = image_headers(files, canvas.paths)
    if images:  # An image in another format has no ids, so only the positions can be compared.
        require_same_scan(seg, images[0], [seg.get("FrameOfReferenceUID")])
    if canvas.geometry is None:
        return _on_image(seg, images, canvas, of_segment)
    flags = np.zeros(canvas.geometry.shape, np.uint16)
    own = {str(image.SOPInstanceUID): image for image in images if image.get("SOPInstanceUID")}
    of_other_series = _instances(seg) - own.keys() if own and len(seg.get("ReferencedSeriesSequence", ())) > 1 else ()
    for frame in range(count):
        sources = [str(source.get("ReferencedSOPInstanceUID")) for source in _sources(seg, frame)]
        if sources and all(source in of_other_series for source in sources):
            continue
        marks = _marks(seg, frame, of_segment)
        if not marks.any():
            continue
        matrix = _lay_frame(seg, frame, marks, canvas.geometry, flags)
        if own and sources:
            _require_source_there(frame, [own[uid] for uid in sources if uid in own], matrix, canvas.geometry)
    return canvas.from_stored(flags, canvas.geometry)


def image_headers(files: Files, paths: Sequence[Path]) -> list[Any]:
    """Return the headers of those of an example's files that are DICOM."""
    return [open_dicom(one, header_only=True) for one in map(files.content, paths) if is_dicom(one)]


def require_same_scan(mask: Any, image: Any, frames: Sequence[Any]) -> None:
    """Refuse a SEG or an RTSTRUCT of another patient or series, or in other `frames` of reference than its image."""
    advice = f"Give the image's own {mask.Modality}."
    for keyword, thing, own in (
        ("PatientID", "patient", [mask.get("PatientID")]),
        ("FrameOfReferenceUID", "frame of reference", frames),
    ):
        ids = {str(one or "").strip() for one in (*own, image.get(keyword))}
        if len(ids - {""}) > 1:
            raise OfAnotherScan(f"is of another {thing} than its image: their {keyword} differs. {advice}")
    series = referenced_series(mask)
    if series and image.get("SeriesInstanceUID") and image.SeriesInstanceUID not in series:
        raise OfAnotherScan(f"refers to another series, so it {_ELSEWHERE}. {advice}")


def _require_source_there(frame: int, sources: list[Any], matrix: NDArray[np.intp], geometry: Geometry) -> None:
    """A frame must name one of the example's images, and lie on that one if it is a single slice."""
    if not sources:
        raise NotReadable(f"has a frame, number {frame + 1}, that refers to another image. Give the image's own SEG.")
    positions = [numbers(source, "ImagePositionPatient") for source in sources if frame_count(source) == 1]
    is_parallel = not matrix[0, 1:].any()
    if is_parallel and positions and tuple(geometry.origins[matrix[0, 0]]) not in positions:
        raise NotReadable(f"{_ELSEWHERE}: frame {frame + 1} refers to one slice and lies on another. Export it again.")


def _on_image(seg: Any, images: list[Any], canvas: Canvas, of_segment: Mapping[int, int]) -> Flags:
    """Return what the frames mark that name this image as their source, and of a loop the frame that is shown."""
    unnamed = NotReadable('does not say which image each frame belongs to. Use per = "volume", or a PNG mask.')
    if not images or not images[0].get("SOPInstanceUID"):
        raise unnamed
    image, frames = images[0], {}
    for frame in range(frame_count(seg)):
        if not _sources(seg, frame):
            raise unnamed
        for source in _sources(seg, frame):
            if source.get("ReferencedSOPInstanceUID") == image.SOPInstanceUID:
                frames[frame] = numbers(source, "ReferencedFrameNumber")
    if not frames and image.SOPInstanceUID not in _instances(seg):
        raise NotReadable("segments other DICOM images than this one.")
    shown = shown_frame(image)
    if frames and frame_count(image) > 1:
        frames = {frame: named for frame, named in frames.items() if shown + 1 in named}
        if not frames:
            raise NotReadable(
                f"does not mark frame {shown + 1} of its image, which is the one in use. Export the marked frames "
                'as single images, or if they are slices, use per = "volume".'
            )
    flags, geometry = np.zeros(canvas.shape, np.uint16), _geometry_of(image, shown, canvas)
    for frame in frames:
        marks = _marks(seg, frame, of_segment)
        if geometry and _plane(seg, frame):
            _lay_frame(seg, frame, marks, geometry, flags)
        elif marks.shape == canvas.shape[1:]:
            flags[0] |= marks
        else:
            raise NotReadable(
                f"has frames of {seg.Columns} × {seg.Rows} pixels, and its image {canvas.shape[2]} × "
                f"{canvas.shape[1]}. Export it on that grid."
            )
    return flags


def _geometry_of(image: Any, frame: int, canvas: Canvas) -> Geometry | None:
    """Return one image as a volume of one slice, if it says where it lies."""
    plane = _plane(image, frame)
    if plane is None:
        return None
    steps = np.column_stack([np.cross(*plane.steps.T), plane.steps])
    steps[:, 0] /= np.linalg.norm(plane.steps[:, 0])
    return Geometry((1, canvas.shape[1], canvas.shape[2]), steps, plane.origin[None])


def _lay_frame(seg: Any, frame: int, marks: Flags, geometry: Geometry, flags: Flags) -> NDArray[np.intp]:
    plane = _plane(seg, frame)
    if plane is None:
        raise NotReadable("does not say where its frames lie. Export it again.")
    matrix = on_grid(plane, marks.shape, geometry)
    if matrix is None or not lay(marks, matrix, flags):
        raise NotReadable(
            f"{_ELSEWHERE}: frame {frame + 1} has another position, orientation or spacing. "
            "Export it on the image's grid."
        )
    return matrix


def _plane(dataset: Any, frame: int) -> Plane | None:
    position = numbers(of_frame(dataset, frame, "PlanePositionSequence"), "ImagePositionPatient")
    cosines = numbers(of_frame(dataset, frame, "PlaneOrientationSequence"), "ImageOrientationPatient")
    spacing = numbers(of_frame(dataset, frame, "PixelMeasuresSequence"), "PixelSpacing")
    if (len(position), len(cosines), len(spacing)) != (3, 6, 2):
        return None
    across, down = np.reshape(cosines, (2, 3))
    return Plane(np.array(position), np.column_stack([spacing[0] * down, spacing[1] * across]))


def _marks(seg: Any, frame: int, of_segment: Mapping[int, int]) -> Flags:
    values = within_budget(partial(stored_values, seg, frame))[0]
    marks = np.zeros(values.shape, np.uint16)
    if seg.SegmentationType == "LABELMAP":
        for number, flags in of_segment.items():
            marks[values == number] = flags
    else:
        number = of_frame(seg, frame, "SegmentIdentificationSequence").ReferencedSegmentNumber
        marks[values > seg.get("MaximumFractionalValue", 1) / 2] = of_segment.get(number, 0)
    return marks


def _sources(seg: Any, frame: int) -> list[Any]:
    """Return the images that one frame was derived from. Those that the whole file lists say nothing of a frame."""
    derivation = of_frame(seg, frame, "DerivationImageSequence")
    sources = list(derivation.get("SourceImageSequence") or ())
    return sources if derivation is not seg or len(sources) == 1 else []


def _instances(seg: Any) -> set[str]:
    series = seg.get("ReferencedSeriesSequence", ())
    return {str(item.ReferencedSOPInstanceUID) for one in series for item in one.get("ReferencedInstanceSequence", ())}
