"""The grid on which an example's masks lie: a stack of slices, in the example's own size.

A single image is a stack of one. A volume's canvas has the patient's axes, whichever order its files store. A mask that
is cropped, flipped or turned is laid on that grid one `Plane` at a time, by its position. Only one that was drawn on
another channel's grid is resampled, by the voxel that is nearest in the patient.
"""

import itertools
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dopafed_common.data.channels import as_colours, first_channel
from dopafed_common.data.decoding.pixels import CtWindow, is_dicom
from dopafed_common.data.example_types import ExampleType
from dopafed_common.data.headers import header_in, read_header
from dopafed_common.data.images import decode_to, resized
from dopafed_common.data.instances import Cut, Files, InstanceSource
from dopafed_common.data.limits import ImageError, NotReadable, explained
from dopafed_common.data.masks.structures import Flags, name_key
from dopafed_common.data.records import Exam, masks_of
from dopafed_common.data.sources import VolumeSource, volumes_only
from dopafed_common.data.volume_instances import PLANES

if TYPE_CHECKING:
    from dopafed_common.data.decoding.volume import Geometry

_THICK = 1.5
"""A volume is cut into axial slices, unless its voxels are this many times longer along another axis."""

_ROWS_AT_ONCE = 256
_ENDINGS = {"nii", "gz", "nrrd", "mha"}

TOLERANCE = 0.5
"""A mask's voxel may lie this share of the finest spacing from the image's."""


class OfAnotherScan(NotReadable):
    """A mask's ids or its grid are not those of the image, so it may be of another channel."""


class Size(NamedTuple):
    """How large one structure is in one example."""

    pixels: int
    amount: float
    """Its volume or its area, in `unit`."""
    unit: str


@dataclass(frozen=True)
class Canvas:
    """An example's grid, and how it lies in the example's files."""

    shape: tuple[int, ...]
    """Slices, rows and columns, as many as the files have."""
    edges: NDArray[np.float64]
    """Where those slices begin and end, from 0 to 1."""
    spacing: tuple[float, ...] | None
    """The millimetres between voxels along each axis, if the files say."""
    geometry: "Geometry | None" = None
    """How a volume is stored, or None for a single image."""
    axis: int = 0
    """The one of a volume's axes along which the slices follow each other."""
    paths: Sequence[Path] = ()
    """The files that it is made of."""
    frames: int = 1
    """The number of frames in a single image's file, of which one is used."""

    @classmethod
    def of_volume(cls, geometry: "Geometry", paths: Sequence[Path] = ()) -> "Canvas":
        """Return the canvas of a volume that is stored in `paths` as `geometry` says."""
        axes = geometry.axes
        spacing = [axis.length / (len(axis.edges) - 1) for axis in axes]
        first = int(np.argmax(spacing)) if max(spacing) > _THICK * spacing[0] else 0
        order = [first, *(axis for axis in range(3) if axis != first)]
        shape = tuple(len(axes[axis].edges) - 1 for axis in order)
        return cls(shape, axes[first].edges, tuple(spacing[axis] for axis in order), geometry, first, paths)

    def from_stored(self, voxels: NDArray[Any], geometry: "Geometry") -> NDArray[Any]:
        """Return voxels that are stored as `geometry` says, on this canvas's axes."""
        from nibabel.orientations import apply_orientation

        return np.moveaxis(apply_orientation(voxels, geometry.turns), self.axis, 0)

    def as_stored(self, slices: NDArray[Any]) -> NDArray[Any]:
        """Return values on this canvas in the files' own order of slices, rows and columns.

        A single image has only the last two.
        """
        from nibabel.orientations import apply_orientation, ornt_transform

        if self.geometry is None:
            return slices[0]
        back = ornt_transform(np.array([[0, 1], [1, 1], [2, 1]]), self.geometry.turns)
        return apply_orientation(np.moveaxis(slices, 0, self.axis), back)

    def slice_name(self, number: int) -> str:
        """Return the name by which a viewer of the source files finds this canvas's slice, counted from 0.

        A DICOM slice is "Instance 17" or "Frame 3". Any other is named by its place in the patient.
        """
        if self.geometry is None:
            return "The image"
        own_axis, direction = self.geometry.turns[0]
        if own_axis == self.axis and self.geometry.labels:
            return self.geometry.labels[:: int(direction)][number]
        plane, end = PLANES[self.axis]
        return f"{plane.capitalize()} slice {number + 1} of {self.shape[0]} from the {end}"

    def nearest(self, values: NDArray[Any], slices: int, size: int) -> NDArray[Any]:
        """Return values on this canvas as slices × size × size, taken at the middle of each new voxel."""
        through = np.searchsorted(self.edges, (np.arange(slices) + 0.5) / slices) - 1
        rows, columns = ((2 * np.arange(size) + 1) * length // (2 * size) for length in self.shape[1:])
        return values[np.ix_(through, rows, columns)]

    def sizes(self, flags: NDArray[np.uint16], names: Sequence[str]) -> dict[str, Size]:
        """Return the size of each structure, whose flags are the bits from the lowest up."""
        return {name: self.size_of(flags & (1 << place) > 0) for place, name in enumerate(names)}

    def size_of(self, inside: NDArray[np.bool_]) -> Size:
        """Return the size of the voxels that are `inside` a structure."""
        pixels = int(np.count_nonzero(inside))
        if self.spacing is None:
            return Size(pixels, float(pixels), "pixels")
        if self.geometry is None:
            return Size(pixels, float(pixels * self.spacing[1] * self.spacing[2]), "mm²")
        # Uneven slices need not lie along this canvas's first axis, so the voxels are counted as they are stored.
        counts = np.array([np.count_nonzero(one) for one in self.as_stored(inside)])
        voxel = abs(np.linalg.det(self.geometry.steps))
        return Size(pixels, float(counts @ np.diff(self.geometry.all_edges[0]) * voxel / 1000), "mL")


def masked_source(files: Files, example_type: ExampleType) -> InstanceSource:
    """Return the one image or volume that an example's masks belong to.

    A study's channels are one source. A study without channels takes the one sequence that the masks say they are of.
    """
    sources = example_type.instance_sources(files)
    if len(sources) > 1:
        sources = _drawn_on(sources, files) or sources
    if len(sources) > 1:
        raise ImageError(
            f"{files.source} has {len(sources)} volumes, and a mask fits one. If they are sequences of one scan, name "
            "them with --channels. Otherwise choose a series, or give each a row."
        )
    return sources[0]


def _drawn_on(sources: Sequence[InstanceSource], files: Files) -> list[InstanceSource]:
    """Return the series that the masks refer to, nnU-Net's first channel, or the files that they are named after."""
    masks = [Path(mask.path) for mask in masks_of(files.source)]
    series = {read_header(path).referenced_series for path in masks} - {""}
    if series:
        return [source for source in sources if header_in(files.content(source.paths[0])).series in series]
    paths = [source.paths[0] for source in sources]
    if all(first_channel(path) == paths[0] for path in paths[1:]):
        return [sources[0]]
    root = os.path.commonpath([*paths, *masks])
    words = [set(name_key(os.path.relpath(path, root)).split()) for path in paths]
    said = {word for path in masks for word in name_key(os.path.relpath(path, root)).split()} | _ENDINGS
    # The mask's path must have the words that tell a file from the others. For t1 beside t1_gd, that is its name.
    signs = [
        own - set.intersection(*words) or set(name_key(path.name).split())
        for own, path in zip(words, paths, strict=True)
    ]
    named = [place for place, own in enumerate(signs) if own - _ENDINGS and own <= said]
    return [sources[place] for place in named if not any(words[place] < words[other] for other in named)]


def other_canvases(files: Files, canvas: Canvas) -> list[Canvas]:
    """Return the canvas of each further volume in the files of a canvas, which are those of its other channels."""
    if canvas.geometry is None or len(canvas.paths) < 2:
        return []
    found = []
    with suppress(ImageError):  # A file of several channels is no volume by itself.
        for source in volumes_only(Files(Exam("channels", tuple(canvas.paths)), files.content), Cut()):
            if canvas.paths[0] not in source.paths:
                found.append(canvas_of(files, source))
    return found


def canvas_of(files: Files, source: InstanceSource) -> Canvas:
    """Return the canvas of an image or volume."""
    if isinstance(source, VolumeSource):
        geometry = source.geometry()
        with explained(files.source):
            return Canvas.of_volume(geometry, source.paths)
    path, content = source.paths[0], files.content(source.paths[0])
    return _image_canvas(content, path, decode_to(lambda image: image.pixels.shape[:2], content, path))


def slices_of(
    files: Files, source: InstanceSource, window: CtWindow | None, size: int
) -> tuple[Canvas, NDArray[np.float32]]:
    """Return the canvas, and the slices as a network sees them: slices × 1 or 3 × size × size.

    Several channels are painted as colours. A large volume has fewer of those slices than its canvas.
    """
    if isinstance(source, VolumeSource):
        volume = source.volume(window)
        canvas = Canvas.of_volume(volume.geometry, source.paths)
        slices = zip(*(np.moveaxis(voxels, canvas.axis, 0) for voxels in volume.channels), strict=True)
        planes = (np.concatenate([resized(plane[..., None], size)[:1] for plane in own]) for own in slices)
        return canvas, np.stack([as_colours(own) if volume.others else own for own in planes])
    if len(source.paths) > 1:
        return canvas_of(files, source), source.instances(window, size)[0].pixels[None]
    path, content = source.paths[0], files.content(source.paths[0])
    shape, pixels = decode_to(lambda one: (one.pixels.shape[:2], resized(one.pixels, size)), content, path, window)
    return _image_canvas(content, path, shape), pixels[None]


def _image_canvas(content: bytes, path: Path, shape: tuple[int, ...]) -> Canvas:
    """Return the canvas of a single image. Only DICOM says how large a pixel is in the patient."""
    spacing, frames = None, 1
    if is_dicom(content):
        from dopafed_common.data.decoding.dicom_file import frame_count, open_dicom, pixel_spacing

        with explained(path):
            header = open_dicom(content, header_only=True)
            in_plane, frames = pixel_spacing(header), frame_count(header)
        spacing = (1.0, *in_plane) if in_plane else None
    return Canvas((1, *shape), np.array([0.0, 1.0]), spacing, paths=(path,), frames=frames)


class Plane(NamedTuple):
    """One slice of a mask, in millimetres along DICOM's patient axes."""

    origin: NDArray[np.float64]
    steps: NDArray[np.float64]
    """A column for the step from row to row, and one for that from column to column."""


def on_grid(plane: Plane, shape: tuple[int, ...], geometry: "Geometry") -> NDArray[np.intp] | None:
    """Return the matrix from (1, row, column) to an image's slice, row and column, or None if the grids differ."""
    corners = np.array([[1, 0, 0], [1, 1, 0], [1, 0, 1], [1, shape[0] - 1, 0], [1, 0, shape[1] - 1]]).T
    points = (np.column_stack([plane.origin, plane.steps]) @ corners).T
    in_plane = geometry.steps[:, 1:]
    normal = np.cross(*in_plane.T)
    slices = np.abs((points @ normal)[:, None] - geometry.origins @ normal).argmin(axis=1)
    pixels = np.rint((points - geometry.origins[slices]) @ np.linalg.pinv(in_plane).T)
    nearest = geometry.origins[slices] + pixels @ in_plane.T
    indices = np.column_stack([slices, pixels]).astype(np.intp).T
    matrix = np.column_stack([indices[:, 0], indices[:, 1:3] - indices[:, :1]])
    is_unit = np.array_equal(matrix[:, 1:].T @ matrix[:, 1:], np.eye(2))
    is_near = np.abs(nearest - points).max() <= TOLERANCE * np.linalg.norm(geometry.steps, axis=0).min()
    return matrix if is_unit and is_near and np.array_equal(matrix @ corners, indices) else None


def lay(marks: Flags, matrix: NDArray[np.intp], flags: Flags) -> bool:
    """Add a slice's marks to an image's flags, and return whether they all lie inside it."""
    rows, columns = np.nonzero(marks)
    indices = matrix[:, :1] + matrix[:, 1:] @ np.stack([rows, columns])
    if (indices < 0).any() or (flags.shape <= indices.T).any():
        return False
    flags[tuple(indices)] |= marks[rows, columns]
    return True


def indices_at(points: NDArray[np.float64], geometry: "Geometry") -> NDArray[np.float64]:
    """Return the slice, row and column, with their fractions, at each row of millimetres along DICOM's patient axes."""
    indices = (points - geometry.origins[0]) @ np.linalg.inv(geometry.steps).T
    if geometry.edges is not None:
        heights = np.linalg.solve(geometry.steps, (geometry.origins - geometry.origins[0]).T)[0]
        beyond = indices[:, 0] - indices[:, 0].clip(0, heights[-1])
        beyond /= np.where(beyond < 0, heights[1], heights[-1] - heights[-2])
        indices[:, 0] = np.interp(indices[:, 0], heights, np.arange(len(heights))) + beyond
    return indices


def brought_over(flags: Flags, canvas: Canvas, onto: Canvas) -> Flags:
    """Return one volume's flags on another's canvas, by their coordinates. Beyond the first, nothing is marked."""
    assert canvas.geometry
    assert onto.geometry
    stored, found = canvas.as_stored(flags), np.zeros(onto.geometry.shape, np.uint16)
    marked = [np.flatnonzero(stored.any(axis=others)) for others in ((1, 2), (0, 2), (0, 1))]
    if len(marked[0]):
        corners = np.array(list(itertools.product(*(own[[0, -1]] for own in marked))))
        # Only the voxels near the marks are looked up. A voxel reaches half a step, or half a gap, beyond its middle.
        reach = np.abs(canvas.geometry.steps) @ [np.diff(canvas.geometry.all_edges[0]).max(), 1, 1]
        points = _points_at(corners, canvas.geometry)[:, None] + reach * [*itertools.product((-1, 1), repeat=3)]
        box = indices_at(points.reshape(-1, 3), onto.geometry)
        low, high = (np.ceil(end).clip(0, found.shape).astype(np.intp) for end in (box.min(axis=0), box.max(axis=0)))
        for number, row in itertools.product(range(low[0], high[0]), range(low[1], high[1], _ROWS_AT_ONCE)):
            own = np.mgrid[number : number + 1, row : min(row + _ROWS_AT_ONCE, high[1]), low[2] : high[2]]
            own = own.reshape(3, -1).T
            nearest = np.floor(indices_at(_points_at(own, onto.geometry), canvas.geometry) + 0.5).astype(np.intp)
            inside = ((nearest >= 0) & (nearest < stored.shape)).all(axis=1)
            found[tuple(own[inside].T)] = stored[tuple(nearest[inside].T)]
    return onto.from_stored(found, onto.geometry)


def _points_at(indices: NDArray[np.intp], geometry: "Geometry") -> NDArray[np.float64]:
    return geometry.origins[indices[:, 0]] + indices[:, 1:] @ geometry.steps[:, 1:].T
