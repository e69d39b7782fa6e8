"""Where DICOM's slices lie, whether they have a file each or are frames of one: PS3.3, C.7.6.2 and C.7.6.16."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset

from dopafed_common.data.decoding.dicom_file import numbers, of_frame
from dopafed_common.data.decoding.volume import Geometry
from dopafed_common.data.limits import MOST_SLICES, NotReadable, check_voxels

_AXIAL = (1.0, 0.0, 0.0, 0.0, 1.0, 0.0)
_SAME_PLACE = 0.01
"""In millimetres."""
_SAME = 0.02
"""For direction cosines, and as a share of a spacing."""
# A missing slice doubles a step or two. A head CT that changes its thickness keeps the new step for longer.
_GAP, _SHORTEST_RUN = 1.75, 4
_OTHERS = "or leave this series out by its description"


class Slice(NamedTuple):
    path: Path
    frame: int | None
    """None if it has the file to itself."""
    size: tuple[int, int]
    spacing: tuple[float, ...]
    """Between rows, and between columns."""
    orientation: tuple[float, ...]
    position: tuple[float, ...]
    instance: str
    """Its file's InstanceNumber, which may be empty."""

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
    """One series may hold several files that are each a whole volume, as tomosynthesis has one for each view."""
    first = slices[0]
    part: object = None
    if first.frame is not None:
        is_placed = "PerFrameFunctionalGroupsSequence" in dataset
        part = tuple(np.round(first.orientation, 1)) if is_placed else first.path
    series = str(dataset.get("SeriesInstanceUID") or first.path.parent)
    return SeriesKey(str(dataset.get("SeriesDescription") or ""), dataset.get("Modality") == "CT", series, part)


def slices_of(path: Path, dataset: Dataset) -> list[Slice]:
    """Empty for a file that does not say where its pictures lie, such as an X-ray or a loop in time."""
    count, size, found = frame_count(dataset), (int(dataset.get("Rows") or 0), int(dataset.get("Columns") or 0)), []
    if count > MOST_SLICES:
        raise NotReadable(f"has more than the limit of {MOST_SLICES:,} frames. Export a part of it.")
    for frame in range(count):
        measures = of_frame(dataset, frame, "PixelMeasuresSequence")
        orientation = numbers(of_frame(dataset, frame, "PlaneOrientationSequence"), "ImageOrientationPatient")
        position = numbers(placing := of_frame(dataset, frame, "PlanePositionSequence"), "ImagePositionPatient")
        if count > 1 and placing is dataset:  # An older file gives only the step from each frame to the next.
            step = numbers(measures, "SpacingBetweenSlices") or numbers(measures, "SliceThickness")
            if not step or "FrameTime" in dataset or "FrameTimeVector" in dataset:
                return []
            orientation = orientation if len(orientation) == 6 else _AXIAL
            position = tuple(frame * step[0] * np.cross(orientation[:3], orientation[3:]))
        if len(orientation) != 6 or len(position) != 3:
            return []
        spacing = (numbers(measures, "PixelSpacing") * 2)[:2] or (1.0, 1.0)
        instance = "" if dataset.get("InstanceNumber") is None else str(dataset.InstanceNumber)
        found.append(Slice(path, frame if count > 1 else None, size, spacing, orientation, position, instance))
    return found


def frame_count(dataset: Dataset) -> int:
    return int(dataset.get("NumberOfFrames") or 1)


def stacked(slices: Sequence[Slice]) -> tuple[list[Slice], Geometry]:
    """The slices in the order of their positions along the normal. Names and instance numbers play no part."""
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
    _refuse_repeats(ordered, steps)
    _refuse_gaps(ordered, steps)
    step, edges = float(steps.mean()), None
    if np.ptp(steps) > _SAME * step + 2 * _SAME_PLACE:
        step = float(steps.min())
        edges = np.cumsum([0, steps[0], *(steps[:-1] + steps[1:]) / 2, steps[-1]]) / step
    directions = np.column_stack([step * normal, first.spacing[0] * down, first.spacing[1] * across])
    ends = np.array([ordered[0].position, ordered[-1].position])
    names, labels = list(map(str, ordered)), [one.label for one in ordered]
    return ordered, Geometry((len(slices), *first.size), directions, ends, edges, names, labels)


def _refuse_repeats(ordered: list[Slice], steps: NDArray[np.float64]) -> None:
    if not (repeats := np.flatnonzero(steps < _SAME_PLACE)).size:
        return
    times = np.diff([-1, *np.flatnonzero(steps >= _SAME_PLACE), len(steps)])
    pair = f"{ordered[repeats[0]]} and {ordered[repeats[0] + 1]}"
    if times.min() > 1:
        raise NotReadable(
            f"is a 4-D series, or has been exported twice: each position has {times.min()} slices, such as {pair}. "
            f"Keep one volume of it, {_OTHERS}."
        )
    raise NotReadable(f"has repeated slices ({len(repeats):,}): {pair} have one position. Keep one of each.")


def _refuse_gaps(ordered: list[Slice], steps: NDArray[np.float64]) -> None:
    for size, places in itertools.groupby(range(len(steps)), lambda place: round(steps[place] / steps.min(), 1)):
        if size >= _GAP and len(run := list(places)) < _SHORTEST_RUN:
            raise NotReadable(
                f"has missing slices: {ordered[run[0]]} and {ordered[run[0] + 1]} are {steps[run[0]]:.3g} mm apart, "
                f"and others {steps.min():.3g} mm. Export it again, whole."
            )
