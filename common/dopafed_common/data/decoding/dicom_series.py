"""Where DICOM's slices lie, whether they have a file each or are frames of one: PS3.3, C.7.6.2 and C.7.6.16.

`slices_of` reads the positions in one header, `series_of` says which slices belong together, and `stacked` orders them
into a volume. A series that is not one whole pass over one region is refused, and never repaired.
"""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset

from dopafed_common.data.decoding.dicom_file import frame_count, numbers, of_frame
from dopafed_common.data.decoding.volume import Geometry
from dopafed_common.data.limits import MAX_SLICES, NotReadable, check_voxels

_AXIAL = (1.0, 0.0, 0.0, 0.0, 1.0, 0.0)
_SAME_PLACE = 0.01
"""Slices that are less than so many millimetres apart have one position."""
_SAME = 0.02
"""The tolerance for direction cosines, and for spacings as a share of their size."""
# A missing slice doubles a step or two. A head CT that changes its thickness keeps the new step for longer.
_GAP, _MIN_RUN = 1.75, 4
_OVERLAP = 0.75
"""Two slices overlap if they are closer together than this share of their thickness."""
_PAIRED = 0.4
"""Slices come in pairs if each second step is at most this share of the next. A missing slice would make it a half."""
_MAX_DRIFT = 2
"""A slice may lie so many pixels to the side of the line from the first slice to the last."""
_OTHERS = "or leave this series out by its description"
_SIEMENS_MOSAIC = 0x0019, 0x0A, "SIEMENS MR HEADER"


class Slice(NamedTuple):
    """One frame of a DICOM file, with its place in the patient."""

    path: Path
    frame: int | None
    """The frame's index, or None if it has the file to itself."""
    size: tuple[int, int]
    spacing: tuple[float, ...]
    """The millimetres between rows, and between columns."""
    orientation: tuple[float, ...]
    position: tuple[float, ...]
    instance: str
    """Its file's InstanceNumber, which may be empty."""
    acquisition: str
    thickness: float
    """The thickness in millimetres, or 0 if the file does not say."""

    @property
    def label(self) -> str:
        """Return what a DICOM viewer calls this slice."""
        if self.frame is not None:
            return f"Frame {self.frame + 1}"
        return f"Instance {self.instance}" if self.instance else f"File {self.path.name}"

    def __str__(self) -> str:
        return self.path.name if self.frame is None else f"frame {self.frame + 1}"


class SeriesKey(NamedTuple):
    """What the slices of one volume have in common."""

    description: str
    is_ct: bool
    series: str
    part: object


def series_of(dataset: Dataset, slices: Sequence[Slice]) -> SeriesKey:
    """Return the key of the volume to which a file's slices belong.

    One series may hold several files that are each a whole volume, as tomosynthesis has one for each view.
    """
    first = slices[0]
    part: object = None
    if first.frame is not None:
        is_placed = "PerFrameFunctionalGroupsSequence" in dataset
        part = tuple(np.round(first.orientation, 1)) if is_placed else first.path
    series = str(dataset.get("SeriesInstanceUID") or first.path.parent)
    return SeriesKey(str(dataset.get("SeriesDescription") or ""), dataset.get("Modality") == "CT", series, part)


def slices_of(path: Path, dataset: Dataset) -> list[Slice]:
    """Return a file's slices, or none if it does not say where its frames lie, as an X-ray or a loop in time."""
    count, size, found = frame_count(dataset), (int(dataset.get("Rows") or 0), int(dataset.get("Columns") or 0)), []
    refuse_tiles(dataset)
    if count > MAX_SLICES:
        raise NotReadable(f"has more than the limit of {MAX_SLICES:,} frames. Export a part of it.")
    instance = _text(dataset, "InstanceNumber")
    for frame in range(count):
        measures = of_frame(dataset, frame, "PixelMeasuresSequence")
        placing = of_frame(dataset, frame, "PlanePositionSequence")
        orientation = numbers(of_frame(dataset, frame, "PlaneOrientationSequence"), "ImageOrientationPatient")
        position = numbers(placing, "ImagePositionPatient")
        if count > 1 and placing is dataset:
            orientation, position = _by_steps(dataset, frame, orientation)
        if len(orientation) != 6 or len(position) != 3:
            return []
        spacing = (numbers(measures, "PixelSpacing") * 2)[:2] or (1.0, 1.0)
        acquisition = _text(of_frame(dataset, frame, "FrameContentSequence"), "FrameAcquisitionNumber")
        acquisition = acquisition or _text(dataset, "AcquisitionNumber")
        own = frame if count > 1 else None
        thickness = _thickness(measures)
        found.append(Slice(path, own, size, spacing, orientation, position, instance, acquisition, thickness))
    return found


def _by_steps(dataset: Dataset, frame: int, orientation: tuple[float, ...]) -> tuple[tuple[float, ...], ...]:
    """Return a frame's orientation and position in an older file, which gives only the step from each to the next.

    Both are empty if the frames are no slices. SPECT has its orientation with the detector: PS3.3, C.8.4.11 and 15.
    """
    measures = of_frame(dataset, frame, "PixelMeasuresSequence")
    step = numbers(measures, "SpacingBetweenSlices") or numbers(measures, "SliceThickness")
    if not step or "FrameTime" in dataset or "FrameTimeVector" in dataset:
        return (), ()
    start = numbers(dataset, "ImagePositionPatient")
    if dataset.get("Modality") == "NM":
        kind = _image_type(dataset)
        if kind & {"STATIC", "DYNAMIC", "GATED", "WHOLE BODY", "TOMO", "GATED TOMO"}:
            return (), ()
        detector = (dataset.get("DetectorInformationSequence") or [dataset])[0]
        orientation = numbers(detector, "ImageOrientationPatient") or orientation
        start = numbers(detector, "ImagePositionPatient") or start
        if len(orientation) != 6:
            raise NotReadable("is a SPECT volume without an ImageOrientationPatient. Export it again.")
        places = dataset.get("SliceVector")
        if isinstance(places, Sequence) and len(places) > frame:
            frame = places[frame] - 1  # A gated scan has each slice several times, and is then refused as 4-D.
    orientation = orientation if len(orientation) == 6 else _AXIAL
    offset = frame * step[0] * np.cross(orientation[:3], orientation[3:])
    return orientation, tuple(offset + start if len(start) == 3 else offset)


def refuse_tiles(dataset: Dataset) -> None:
    """Refuse a mosaic or a tiled slide.

    Siemens and UIH lay a volume's slices side by side in one image, and give their places in private fields.
    """
    group, element, creator = _SIEMENS_MOSAIC
    has_count = creator in dataset.private_creators(group) and element in dataset.private_block(group, creator)
    if has_count or _image_type(dataset) & {"MOSAIC", "VFRAME"}:
        raise NotReadable(
            f"is a mosaic, which has a volume's slices as tiles of one image. Convert it to NIfTI, {_OTHERS}."
        )
    if "TotalPixelMatrixRows" in dataset and frame_count(dataset) > 1:
        raise NotReadable("is a slide whose frames are tiles of one image. Export the region to use as an image.")


def _image_type(dataset: Dataset) -> set[str]:
    values = dataset.get("ImageType") or ()
    return {str(value).strip().upper() for value in ([values] if isinstance(values, str) else values)}


def _text(dataset: Dataset, keyword: str) -> str:
    value = dataset.get(keyword)
    return "" if value is None else str(value)


def _thickness(measures: Dataset) -> float:
    """Return the slice thickness. It only helps to tell faults apart, so a file that garbles it is still read."""
    try:
        return max([0.0, *numbers(measures, "SliceThickness")])
    except NotReadable:
        return 0.0


def stacked(slices: Sequence[Slice]) -> tuple[list[Slice], Geometry]:
    """Return the slices in the order of their positions along the normal, and their geometry.

    Names and instance numbers do not order them.
    """
    first = slices[0]
    check_voxels(len(slices), *first.size)
    for other in slices:
        if np.abs(np.subtract(other.orientation, first.orientation)).max() > _SAME:
            raise NotReadable(f"has mixed orientations, as in {first} and {other}. Keep one, {_OTHERS}.")
        if other.size != first.size or not np.allclose(other.spacing, first.spacing, rtol=_SAME):
            raise NotReadable(f"has slices of different sizes, such as {first} and {other}. Keep one size, {_OTHERS}.")
    across, down = np.reshape(first.orientation, (2, 3))
    normal = np.cross(across, down)
    heights = np.array([one.position for one in slices]) @ normal
    order = np.argsort(heights, kind="stable")
    ordered, steps = [slices[place] for place in order], np.diff(heights[order])
    is_even = np.ptp(steps) <= _SAME * steps.mean() + 2 * _SAME_PLACE
    _refuse_4d(ordered, steps)
    _refuse_overlap(ordered, steps, is_even)
    _refuse_repeats(ordered, steps)
    _refuse_gaps(ordered, steps)
    step, edges = float(steps.mean()), None
    if not is_even:
        step = float(steps.min())
        edges = np.cumsum([0, steps[0], *(steps[:-1] + steps[1:]) / 2, steps[-1]]) / step
    origins = np.array([one.position for one in ordered])
    # With a tilted gantry, the slices do not follow each other along their normal.
    travel = (origins[-1] - origins[0]) / steps.sum()
    drift = np.linalg.norm(origins - origins[0] - np.outer(np.cumsum([0, *steps]), travel), axis=1)
    if drift.max() > _MAX_DRIFT * max(first.spacing):
        raise NotReadable(
            f"has slices that are shifted against each other: {ordered[drift.argmax()]} lies {drift.max():.3g} mm to "
            f"the side. Keep one acquisition, {_OTHERS}."
        )
    directions = np.column_stack([step * travel, first.spacing[0] * down, first.spacing[1] * across])
    names, labels = list(map(str, ordered)), [one.label for one in ordered]
    return ordered, Geometry((len(slices), *first.size), directions, origins, edges, names, labels)


def _refuse_4d(ordered: list[Slice], steps: NDArray[np.float64]) -> None:
    times = np.diff([-1, *np.flatnonzero(steps >= _SAME_PLACE), len(steps)])
    if times.min() > 1:
        raise NotReadable(
            f"is a 4-D series of several acquisitions, or has been exported twice: each position has {times.min()} "
            f"slices, such as {ordered[0]} and {ordered[1]}. Keep one volume of it, {_OTHERS}."
        )


def _refuse_overlap(ordered: list[Slice], steps: NDArray[np.float64], is_even: bool) -> None:
    """Refuse two passes over one region. MRI may take its even and its odd slices in turn, which is one volume."""
    thickness = np.array([one.thickness for one in ordered])
    is_close = steps < _OVERLAP * np.minimum(thickness[:-1], thickness[1:])
    places = []
    for passes in ([one.acquisition for one in ordered], _passes_by_number(ordered)):
        last = {name: place for place, name in enumerate(passes)}
        interrupted = [n for n, name in enumerate(passes[:-1]) if passes[n + 1] != name and last[name] > n]
        places += [place for place in interrupted if is_close[place] or not is_even]
    is_pair = steps[:-1] <= _PAIRED * steps[1:]
    places += list(np.flatnonzero(is_pair[:-2] & is_pair[2:] & (steps[:-3] >= _SAME_PLACE)))
    if places:
        raise NotReadable(
            f"has two acquisitions that overlap, as at {ordered[places[0]]} and {ordered[places[0] + 1]}. Keep one "
            f"acquisition, {_OTHERS}."
        )


def _passes_by_number(ordered: list[Slice]) -> list[str]:
    """Return each slice's pass, if the instance or frame numbers run through the positions in a few long sweeps."""
    if not all(one.instance.isdecimal() or one.frame is not None for one in ordered):
        return []
    keys = [(int(one.instance) if one.instance.isdecimal() else 0, one.frame or 0) for one in ordered]
    if len(set(keys)) < len(keys):
        return []
    places = np.array(sorted(range(len(keys)), key=keys.__getitem__))
    moves = np.sign(np.diff(places))
    sweeps = np.split(places, np.flatnonzero(moves != np.sign(moves.sum())) + 1)
    if min(map(len, sweeps)) < _MIN_RUN:
        return []
    passes = {place: str(number) for number, sweep in enumerate(sweeps) for place in sweep}
    return [passes[place] for place in range(len(ordered))]


def _refuse_repeats(ordered: list[Slice], steps: NDArray[np.float64]) -> None:
    repeats = np.flatnonzero(steps < _SAME_PLACE)
    if repeats.size:
        pair = f"{ordered[repeats[0]]} and {ordered[repeats[0] + 1]}"
        raise NotReadable(f"has repeated slices ({len(repeats):,}): {pair} have one position. Keep one of each.")


def _refuse_gaps(ordered: list[Slice], steps: NDArray[np.float64]) -> None:
    """Refuse a few long steps, unless thicker slices explain them or they lead from one spacing to another."""
    thickness = np.array([one.thickness or np.nan for one in ordered])
    spanned = (thickness[:-1] + thickness[1:]) / 2
    # Where the thickness changes, the step between the two slabs may be anything, so it is not the measure.
    is_inside_slab = ~(np.abs(np.diff(thickness)) > _SAME_PLACE)
    finest = int(np.where(is_inside_slab, steps, np.inf).argmin())
    sizes = np.round(steps / steps[finest], 1)
    for size, places in itertools.groupby(range(len(steps)), sizes.__getitem__):
        run = list(places)
        if size < _GAP or len(run) >= _MIN_RUN:
            continue
        start, end = run[0], run[-1] + 1
        is_thicker = size * spanned[finest] / spanned[start] < _GAP
        beside = sizes[[start - 1, end]] if start > 0 and end < len(sizes) else sizes[[start]]
        is_transition = len(run) == 1 and beside.min() < size < beside.max()
        if not (is_thicker or is_transition):
            raise NotReadable(
                f"has missing slices: {ordered[start]} and {ordered[start + 1]} are {steps[start]:.3g} mm apart, "
                f"and others {steps[finest]:.3g} mm. Export it again, whole."
            )
