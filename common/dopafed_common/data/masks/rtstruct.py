"""Radiotherapy's structure sets, whose ROIs are polygons in the patient's coordinates: PS3.3, A.19 and C.8.8.6.

A voxel is in an ROI if its centre lies inside an odd number of that ROI's contours on its slice. That one rule covers
islands, holes that have a contour of their own, keyholes and CLOSEDPLANAR_XOR. Every contour must lie on one of the
image's slices, and nothing is interpolated between them. Only the ROIs that a study uses are parsed.
"""

import io
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from pydicom.filereader import read_sequence
from pydicom.tag import Tag

from dopafed_common.data.decoding.dicom_file import open_dicom
from dopafed_common.data.headers import referenced_series
from dopafed_common.data.instances import Files
from dopafed_common.data.limits import Allowance, NotReadable, within_budget
from dopafed_common.data.masks.canvas import Canvas, indices_at
from dopafed_common.data.masks.dicom_seg import image_headers, require_same_scan
from dopafed_common.data.masks.matching import Segment
from dopafed_common.data.masks.structures import MAX_STRUCTURES, Flags

if TYPE_CHECKING:
    from dopafed_common.data.decoding.volume import Geometry

MAX_POINTS = 2**22
"""The points in all the contours that a study uses. A body's surface in a CT has about a tenth of that."""
_MAX_USED_ROIS = 4 * MAX_STRUCTURES
_MAX_LENGTH = 2**22
"""The length of an ROI's contours on one slice, in voxels. On all slices they may be sixteen times as long."""
_OFF_SLICE = 0.25
"""A contour may lie this share of a step from its slice, since planning systems round their coordinates."""
_ON_CENTRE = 0.02
_CLOSED = ("CLOSED_PLANAR", "CLOSEDPLANAR_XOR")

_Points = NDArray[np.float64]
"""A row for each corner of a polygon."""


def rois_of(structure_set: Any, path: str) -> list[Segment]:
    """Return the ROIs that an RTSTRUCT describes."""
    items = structure_set.get("StructureSetROISequence")
    if not items or "ROIContourSequence" not in structure_set:
        raise NotReadable("is an RTSTRUCT without any ROI, or is cut short. Export it again.")
    rois = [Segment(path, int(item.ROINumber), str(item.get("ROIName") or ""), is_roi=True) for item in items]
    if len({roi.number for roi in rois}) < len(rois):
        raise NotReadable("gives two of its ROIs one number. Export it again.")
    return rois


def roi_flags(content: bytes, files: Files, canvas: Canvas, of_roi: Mapping[int, int]) -> Flags:
    """Return what an RTSTRUCT marks on a volume. `of_roi` has the flags of each ROI that is used."""
    if canvas.geometry is None:
        raise NotReadable('is an RTSTRUCT, which belongs to a whole series. That needs per = "volume" (--per volume).')
    if len(of_roi) > _MAX_USED_ROIS:
        raise NotReadable(f"has more than the limit of {_MAX_USED_ROIS} ROIs with the study's names. Join them.")
    structure_set = open_dicom(content, header_only=True)
    rois = {int(item.ROINumber): item for item in structure_set.StructureSetROISequence}
    for image in image_headers(files, canvas.paths[:1]):  # Another format has no ids, so only the positions count.
        require_same_scan(structure_set, image, _frames_of(structure_set, [rois[number] for number in of_roi]))
    flags = np.zeros(canvas.geometry.shape, np.uint16)
    for number, contours in within_budget(partial(_contours, structure_set, rois, of_roi)).items():
        try:
            _draw(contours, of_roi[number], canvas.geometry, flags)
        except NotReadable as reason:
            raise NotReadable(f"has an ROI, {rois[number].get('ROIName')!r:.70}, that {reason}") from None
    return canvas.from_stored(flags, canvas.geometry)


def _frames_of(structure_set: Any, rois: Sequence[Any]) -> list[Any]:
    """Return the frames of reference that some ROIs lie in.

    An ROI names one of the frames that its file lists. A tool that gives a file new ids may forget those of its ROIs,
    so a file's only frame counts if it also names its series.
    """
    listed = [item.get("FrameOfReferenceUID") for item in structure_set.get("ReferencedFrameOfReferenceSequence") or ()]
    if len(listed) == 1 and listed[0] and referenced_series(structure_set):
        return listed
    return [roi.get("ReferencedFrameOfReferenceUID") for roi in rois]


def _contours(
    structure_set: Any, rois: Mapping[int, Any], used: Mapping[int, int], allowance: Allowance
) -> dict[int, list[_Points]]:
    """Return the closed contours of each ROI that is used, in millimetres."""
    found: dict[int, list[_Points]] = defaultdict(list)
    count = 0
    for roi in _items(structure_set, "ROIContourSequence", allowance):
        number = int(roi.ReferencedROINumber)
        if number not in used:
            continue
        for contour in _items(roi, "ContourSequence", allowance):
            kind, name = str(contour.get("ContourGeometricType") or "").upper(), rois[number].get("ROIName")
            if kind not in _CLOSED:
                raise NotReadable(
                    f"has an ROI, {name!r:.70}, with a contour of the type {kind!r:.20}, which encloses nothing. "
                    "Export it with closed planar contours only."
                )
            # pydicom would make an object of every number.
            text = contour.get_item("ContourData").value or b""
            count += text.count(b"\\") // 3 + 1
            if count > MAX_POINTS:
                raise NotReadable(f"has more than the limit of {MAX_POINTS:,} points in its contours. Simplify them.")
            allowance.claim(32 * len(text))
            numbers = np.array(text.rstrip(b"\0 ").replace(b",", b".").split(b"\\"), np.float64)
            if len(numbers) != 3 * int(contour.get("NumberOfContourPoints") or len(numbers) // 3):
                raise NotReadable(f"has an ROI, {name!r:.70}, with a contour that is cut short. Export it again.")
            found[number].append(numbers.reshape(-1, 3))
    return found


class _Claiming(io.BytesIO):
    """The bytes of a sequence, which claim memory for each field as it is read."""

    def __init__(self, content: bytes, allowance: Allowance) -> None:
        super().__init__(content)
        self._allowance = allowance

    def read(self, size: int | None = -1, /) -> bytes:
        part = super().read(size)
        self._allowance.claim_read(len(part), is_parsed=False)
        return part


def _items(dataset: Any, keyword: str, allowance: Allowance) -> Sequence[Any]:
    """Return a sequence's items. One that pydicom has left unparsed is parsed within the memory budget."""
    element = dataset.get_item(Tag(keyword))
    if element is None or not isinstance(element.value, bytes):
        return dataset.get(keyword) or ()
    if len(element.value) < element.length:
        raise NotReadable("is cut short. Export it again.")
    is_implicit = element.is_implicit_VR or element.VR == "UN"
    file = _Claiming(element.value, allowance)
    return read_sequence(file, is_implicit, element.is_little_endian, len(element.value), "iso8859")


def _draw(contours: Sequence[_Points], flag: int, geometry: "Geometry", flags: Flags) -> None:
    """Add an ROI to flags that are stored as `geometry` says."""
    # A contour that is stored twice would cancel itself.
    polygons = [indices_at(points, geometry) for points in {one.tobytes(): one for one in contours}.values()]
    if not all(np.abs(polygon).max() < 2**20 for polygon in polygons):
        raise NotReadable("has points that are no numbers, or lie far outside its image. Export it again.")
    axis = _axis_of(polygons)
    planes = np.moveaxis(flags, axis, 0)
    by_slice: dict[int, list[_Points]] = defaultdict(list)
    for polygon in polygons:
        if (polygon.max(axis=0) < -0.5).any() or (polygon.min(axis=0) > np.subtract(flags.shape, 0.5)).any():
            raise NotReadable("has a contour outside its image. Give the whole series that it was drawn on.")
        by_slice[round(polygon[0, axis])].append(np.delete(polygon, axis, axis=1))
    lengths = [sum(np.abs(one - np.roll(one, 1, axis=0)).max(axis=1).sum() for one in own) for own in by_slice.values()]
    if max(lengths) > _MAX_LENGTH or sum(lengths) > 16 * _MAX_LENGTH:
        raise NotReadable(f"has contours longer than the limit of {_MAX_LENGTH:,} voxels in a slice. Simplify them.")
    for number, own in by_slice.items():
        planes[number][_inside(own, planes.shape[1:])] |= flag


def _axis_of(polygons: Sequence[_Points]) -> int:
    """Return the stored axis on whose slices the polygons lie. A converter may have changed the order of the axes."""
    offsets = np.max([np.abs(polygon - np.rint(polygon[0])).max(axis=0) for polygon in polygons], axis=0)
    if offsets.min() > _OFF_SLICE:
        raise NotReadable(
            "does not lie on its image's slices: a contour is between two of them, or at an angle to them. Give the "
            "series that it was drawn on, or export it again on this one."
        )
    return int(np.argmax(offsets <= _OFF_SLICE))


def _inside(polygons: Sequence[_Points], shape: tuple[int, ...]) -> NDArray[np.bool_]:
    """Return which centres of a slice's voxels lie inside an odd number of polygons, given as rows and columns.

    A program that turns a mask into contours may trace them through the centres of its outermost voxels. If every
    corner is on a centre, the centres on the contours are therefore inside too.
    """
    starts = np.concatenate(polygons)
    ends = np.concatenate([np.roll(polygon, -1, axis=0) for polygon in polygons])
    is_traced = np.abs(starts - np.rint(starts)).max() <= _ON_CENTRE
    if is_traced:
        starts, ends = np.rint(starts), np.rint(ends)
    # Each side is taken from the top down, so that both ways through a keyhole cross a row at the very same place.
    is_upward = (starts[:, 0] > ends[:, 0])[:, None]
    tops, bottoms = np.where(is_upward, ends, starts), np.where(is_upward, starts, ends)
    first, last = (np.ceil(corners[:, 0]).clip(0, shape[0]).astype(np.intp) for corners in (tops, bottoms))
    sides, steps = _counted(last - first)
    rows, spans = first[sides] + steps, bottoms - tops
    columns = tops[sides, 1] + (rows - tops[sides, 0]) * spans[sides, 1] / spans[sides, 0]
    flips = np.zeros((shape[0], shape[1] + 1), bool)
    np.logical_xor.at(flips, (rows, np.ceil(columns).clip(0, shape[1]).astype(np.intp)), True)
    inside = np.logical_xor.accumulate(flips[:, :-1], axis=1)
    if is_traced:
        counts = np.gcd(*spans.astype(np.intp).T)
        sides, steps = _counted(counts + 1)
        centres = np.rint(tops[sides] + spans[sides] * (steps / counts[sides].clip(1))[:, None]).astype(np.intp)
        inside[tuple(centres[((centres >= 0) & (centres < shape)).all(axis=1)].T)] = True
    return inside


def _counted(counts: NDArray[np.intp]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return each index as often as its count says, and beside it the numbers from 0 up to that count."""
    indices = np.repeat(np.arange(len(counts)), counts)
    return indices, np.arange(len(indices)) - (counts.cumsum() - counts)[indices]
