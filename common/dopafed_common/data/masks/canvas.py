"""An example as a stack of slices, in its own size. A picture is a stack of one."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dopafed_common.data.channels import are_channels
from dopafed_common.data.decoding.picture import CtWindow, is_dicom
from dopafed_common.data.images import decode_to, resized
from dopafed_common.data.limits import ImageError, explained
from dopafed_common.data.per import Per
from dopafed_common.data.pieces import Files, Piece, VolumePiece
from dopafed_common.data.views import PLANES

if TYPE_CHECKING:
    from dopafed_common.data.decoding.volume import Geometry

_THICK = 1.5
"""A volume is cut into axial slices, unless its voxels are this many times longer along another axis."""


class Size(NamedTuple):
    pixels: int
    amount: float
    """Its volume or its area, in `unit`."""
    unit: str


@dataclass(frozen=True)
class Canvas:
    shape: tuple[int, ...]
    """Slices, rows and columns, as many as the files have."""
    edges: NDArray[np.float64]
    """Where those slices begin and end, from 0 to 1."""
    spacing: tuple[float, ...] | None
    """Along each axis in millimetres, if the files say."""
    geometry: "Geometry | None" = None
    """Of a volume."""
    axis: int = 0
    """The one of a volume's axes along which the slices follow each other."""
    paths: Sequence[Path] = ()
    """The files that it is made of."""
    frames: int = 1
    """How many an image's file has, of which one is used."""

    @classmethod
    def of_volume(cls, geometry: "Geometry", paths: Sequence[Path] = ()) -> "Canvas":
        axes = geometry.axes
        spacing = [axis.length / (len(axis.edges) - 1) for axis in axes]
        first = int(np.argmax(spacing)) if max(spacing) > _THICK * spacing[0] else 0
        order = [first, *(axis for axis in range(3) if axis != first)]
        shape = tuple(len(axes[axis].edges) - 1 for axis in order)
        return cls(shape, axes[first].edges, tuple(spacing[axis] for axis in order), geometry, first, paths)

    def from_stored(self, voxels: NDArray[Any], geometry: "Geometry") -> NDArray[Any]:
        """Turns a volume that is stored as `geometry` says."""
        from nibabel.orientations import apply_orientation

        return np.moveaxis(apply_orientation(voxels, geometry.turns), self.axis, 0)

    def as_stored(self, slices: NDArray[Any]) -> NDArray[Any]:
        """In the files' own order of slices, rows and columns. A picture has only the last two."""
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
        """Values on this canvas, at the middle of each pixel of so many even slices of this size."""
        through = np.searchsorted(self.edges, (np.arange(slices) + 0.5) / slices) - 1
        rows, columns = ((2 * np.arange(size) + 1) * length // (2 * size) for length in self.shape[1:])
        return values[np.ix_(through, rows, columns)]

    def sizes(self, flags: NDArray[np.uint16], names: Sequence[str]) -> dict[str, Size]:
        """Return the size of each structure, whose flags are the bits from the lowest up."""
        found = {}
        for place, name in enumerate(names):
            inside = flags & (1 << place) > 0
            found[name] = Size(int(np.count_nonzero(inside)), *self.size_of(inside))
        return found

    def size_of(self, inside: NDArray[np.bool_]) -> tuple[float, str]:
        """A structure's volume or area, and its unit."""
        if self.spacing is None:
            return float(np.count_nonzero(inside)), "pixels"
        if self.geometry is None:
            return float(np.count_nonzero(inside) * self.spacing[1] * self.spacing[2]), "mm²"
        # Uneven slices need not lie along this canvas's first axis, so the voxels are counted as they are stored.
        counts = np.array([np.count_nonzero(one) for one in self.as_stored(inside)])
        voxel = abs(np.linalg.det(self.geometry.steps))
        return float(counts @ np.diff(self.geometry.all_edges[0]) * voxel / 1000), "mL"


def the_piece(files: Files, per: Per) -> Piece:
    """Return the one image or volume that an example's masks belong to. Of several channels, it is the first."""
    pieces = per.pieces(files)
    if len(pieces) > 1 and not are_channels(files.paths):
        raise ImageError(
            f"{files.source} has {len(pieces)} volumes, and a mask outlines one. Choose a series, or give each a row."
        )
    return pieces[0]


def canvas_of(files: Files, piece: Piece) -> Canvas:
    if isinstance(piece, VolumePiece):
        geometry = piece.geometry()
        with explained(files.source):
            return Canvas.of_volume(geometry, piece.paths)
    content, name = files.content(piece.paths[0]), str(piece.paths[0])
    return _of_picture(
        content, piece.paths[0], decode_to(lambda picture: picture.pixels.shape[:2], content, name, None)
    )


def slices_of(files: Files, piece: Piece, window: CtWindow | None, size: int) -> tuple[Canvas, NDArray[np.float32]]:
    """Also the slices as a network sees them: slices × 1 or 3 × size × size. A large volume has fewer."""
    if isinstance(piece, VolumePiece):
        volume = piece.volume(window)
        canvas = Canvas.of_volume(volume.geometry, piece.paths)
        return canvas, np.stack(
            [resized(one[..., None], size)[:1] for one in np.moveaxis(volume.voxels, canvas.axis, 0)]
        )
    content, name = files.content(piece.paths[0]), str(piece.paths[0])
    shape, pixels = decode_to(lambda one: (one.pixels.shape[:2], resized(one.pixels, size)), content, name, window)
    return _of_picture(content, piece.paths[0], shape), pixels[None]


def _of_picture(content: bytes, path: Path, shape: tuple[int, ...]) -> Canvas:
    """Only DICOM says how large a pixel is in the patient."""
    spacing, frames = None, 1
    if is_dicom(content):
        from dopafed_common.data.decoding.dicom_file import numbers, of_frame, open_dicom
        from dopafed_common.data.decoding.dicom_series import frame_count

        with explained(path):
            header = open_dicom(io.BytesIO(content), header_only=True)
            found = numbers(of_frame(header, 0, "PixelMeasuresSequence"), "PixelSpacing")
            frames = frame_count(header)
        spacing = (1.0, *found) if len(found) == 2 and min(found) > 0 else None
    return Canvas((1, *shape), np.array([0.0, 1.0]), spacing, paths=(path,), frames=frames)
