"""The inputs by which a volume is segmented in three dimensions: a whole `Scan`, and a sample of its voxels.

A volume keeps its own voxels, up to the image size in a slice, and all its channels. It is put on an upright grid, and
the backbone sees that in sheets. `voxel_features` has the sheets and the neighbourhoods.
"""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dopafed_common.data.example_types import Bounds
from dopafed_common.data.instances import Files, InstanceSource
from dopafed_common.data.limits import MAX_KEPT_SIDE, ImageError
from dopafed_common.data.masks.canvas import Canvas, masked_source
from dopafed_common.data.masks.structures import Flags, decided
from dopafed_common.data.masks.upright import UprightGrid
from dopafed_common.data.sources import VolumeSource
from dopafed_common.inputs import structure_profile
from dopafed_common.inputs.fixed_features import unit
from dopafed_common.inputs.points import as_columns, between, drawn
from dopafed_common.inputs.reader import FLOAT_BYTES, Floats, Footprint
from dopafed_common.inputs.segmentation import Embed, Points, Scan, SliceInput, Slices

if TYPE_CHECKING:
    from torch import Tensor

NEIGHBOURS = 27
_SIZE_OVER_REACH = 3
"""The voxels within a third of the structures' size from them are near them."""
_WORK_IN_DECODINGS = 8
"""Smoothing, resampling and searching a volume may take so many times as long as decoding it did."""
_COPIES_OF_A_CHANNEL, _FURTHER_COPIES = 6, 10
"""So many arrays of a volume's size may be held at once while it is read or filtered."""


class Columns(NamedTuple):
    """The number of each kind of column in a sample of voxels, in their order."""

    token: int
    """A token less the mean of its sheet."""
    value: int
    """Each channel's value, from 0 to 1."""
    standardised: int
    neighbours: int
    """The standardised neighbourhoods, as channels × radii × 27."""
    place: int
    """How far along each axis the voxel lies, from 0 to 1."""
    truth: int
    weight: int


def upright(canvas: Canvas, pixels: Floats) -> tuple[UprightGrid, "Tensor", "Tensor"]:
    """Return the grid of a scan's `pixels`, with its channels × slices × rows × columns, and its spacing."""
    import torch

    grid = UprightGrid.of(canvas, (len(pixels), *pixels.shape[2:]))
    voxels = np.ascontiguousarray(grid.voxels(pixels.swapaxes(0, 1)))
    return grid, torch.tensor(voxels), torch.tensor(grid.spacing, dtype=torch.float32)


def with_coordinates(pixels: Floats, spacing: NDArray[np.floating]) -> Floats:
    """Return a scan's pixels with three more channels: the millimetres from the volume's corner along each axis."""
    coordinates = (np.indices((len(pixels), *pixels.shape[2:])) + 0.5) * np.reshape(spacing, (3, 1, 1, 1))
    return np.concatenate([pixels, coordinates.swapaxes(0, 1)], axis=1, dtype=np.float32)


@dataclass(frozen=True)
class _VolumeInput(SliceInput):
    """An input that is made of a volume's own voxels."""

    @property
    def channels(self) -> int:
        return len(self.per.cut.channels) or 1

    @property
    def slice_shape(self) -> tuple[int, int, int]:
        return self.channels, self.image_size, self.image_size

    def decoded(self, files: Files, source: InstanceSource) -> tuple[Canvas, Floats]:
        if not isinstance(source, VolumeSource):
            raise ImageError(f"{files.source} is no volume.")
        volume = source.volume(self.ct_window)
        canvas = Canvas.of_volume(volume.geometry, source.paths)
        channels = [np.moveaxis(voxels, canvas.axis, 0) for voxels in volume.channels]
        count, *sides = channels[0].shape
        rows, columns = (min(side, self.image_size) for side in sides)
        pixels = np.zeros((count, len(channels), rows, columns), np.float32)
        for number, channel in np.ndindex(pixels.shape[:2]):
            plane = Image.fromarray(np.ascontiguousarray(channels[channel][number]))
            pixels[number, channel] = np.asarray(plane.resize((columns, rows), Image.Resampling.BILINEAR))
        return canvas, pixels

    def export_images(self, files: Files) -> Floats:
        canvas, pixels = self.decoded(files, masked_source(files, self.per))
        grid = UprightGrid.of(canvas, (len(pixels), *pixels.shape[2:]))
        if grid.from_decoded is not None:
            raise ImageError(
                f"{files.source} is oblique, and an exported model takes upright volumes. Resample it onto the "
                "patient's axes, or use `predict`, which does that itself."
            )
        return with_coordinates(pixels, grid.spacing)

    def decoding_cost(self, threads: int) -> int:
        return super().decoding_cost(threads) + _WORK_IN_DECODINGS * self.channels * threads

    def footprint(self, bounds: Bounds) -> Footprint:
        copies = _COPIES_OF_A_CHANNEL * self.channels + len(self.structures) + _FURTHER_COPIES
        largest = FLOAT_BYTES * min(bounds.slices, MAX_KEPT_SIDE) * self.image_size**2
        return super().footprint(bounds)._replace(working=copies * largest)

    def _tokens(self, voxels: "Tensor", spacing: "Tensor", embed: Embed, numbers: Any = None) -> Floats:
        """Return the tokens of the sheets with these numbers, or of them all."""
        import torch

        from dopafed_common.inputs.voxel_features import Sheets

        sheets = Sheets(voxels.shape[1:], spacing, self.image_size)

        def tokens_of(number: int) -> Floats:
            return embed(f"sheet {number}", lambda: sheets.images(voxels, torch.tensor([number]))[0].numpy())

        return np.stack(list(map(tokens_of, range(sheets.count) if numbers is None else numbers)))


@dataclass(frozen=True)
class Voxels(_VolumeInput, Slices):
    """A whole volume, as a `Scan` whose tokens are those of its sheets."""

    def assemble(self, canvas: Canvas, pixels: Floats, truth: Flags, embed: Embed) -> Scan:
        _, voxels, spacing = upright(canvas, pixels)
        return Scan(canvas, pixels, self._tokens(voxels, spacing, embed), truth)


@dataclass(frozen=True)
class VoxelSample(_VolumeInput, Points):
    """A row of `columns` for each of `count` voxels, and a last one for the whole volume.

    That has the mean token and then the structures' profile. Its weight is 0, so it counts in no loss.
    """

    radii: tuple[float, ...]
    """The radius of each neighbourhood, in millimetres."""

    @property
    def columns(self) -> Columns:
        neighbours = self.channels * len(self.radii) * NEIGHBOURS
        return Columns(self.width, self.channels, self.channels, neighbours, 3, len(self.structures), 1)

    @property
    def example_shape(self) -> tuple[int, ...]:
        return self.count + 1, sum(self.columns)

    def assemble(self, canvas: Canvas, pixels: Floats, truth: Flags, embed: Embed) -> Floats:
        import torch

        from dopafed_common.inputs.voxel_features import Sheets, neighbours_at, standardised

        grid, voxels, spacing = upright(canvas, pixels)
        truth = grid.truth(truth, canvas)
        inside = decided(truth)
        is_near = _surroundings(inside > 0, grid.spacing)
        at, weights = drawn(truth, self.count, is_near)
        points, standard = torch.tensor(np.column_stack(at)), standardised(voxels)

        layout = Sheets(grid.shape, spacing, self.image_size)
        sheets, down, across = (one.numpy() for one in layout.places(*points.T))
        numbers, tokens, mean_token = np.unique(sheets), [], np.zeros(self.width)
        for number, own in zip(numbers, self._tokens(voxels, spacing, embed, numbers), strict=True):
            mean, is_here = own.mean(axis=(0, 1)), sheets == number
            tokens.append(between(own, down[is_here], across[is_here]) - mean)
            mean_token += weights[is_here].sum() * mean

        values, own_values = (one.permute(1, 2, 3, 0).numpy()[at] for one in (voxels, standard))
        neighbours = [neighbours_at(one, spacing, radius, points).numpy() for one in standard for radius in self.radii]
        place = (points.numpy() + 0.5) / grid.shape
        parts = [np.concatenate(tokens), values, own_values, *neighbours, place]
        parts += [as_columns(truth[at], len(self.structures)), weights[:, None]]
        profile = self._profile(inside, grid, own_values[is_near[at]], float(layout.side) / self.grid)
        of_volume = np.concatenate([mean_token, profile])
        last_row = np.pad(of_volume, (0, sum(self.columns) - len(of_volume)))
        return np.vstack([np.hstack(parts, dtype=np.float32), last_row], dtype=np.float32)

    def _profile(self, inside: Flags, grid: UprightGrid, nearby: Floats, patch: float) -> NDArray[np.float64]:
        """Return an example's vector, from its masks and the standardised values at its points near a structure.

        `patch` is the millimetres that a token covers along a side.
        """
        if not len(nearby) or not inside.any():
            return np.zeros(0)
        sizes = [np.count_nonzero(inside & 1 << place) for place in range(len(self.structures))]
        size = (min(filter(None, sizes)) * grid.spacing.prod()) ** (1 / 3)
        low, high = np.percentile(nearby, [16, 84], axis=0)
        return structure_profile.vector_of(size, size / patch, (high - low) / 2)

    def mean_features(self, inputs: Floats) -> Floats:
        return 2**0.5 * inputs[..., -1, : self.width]

    def profile(self, example: Floats) -> NDArray[np.float64]:
        return unit(example[-1, self.width :][: structure_profile.vector_size(self.channels)].astype(np.float64))


def _surroundings(inside: NDArray[np.bool_], spacing: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Return which voxels lie in the structures or near them."""
    from scipy import ndimage

    reach = (np.count_nonzero(inside) * spacing.prod()) ** (1 / 3) / _SIZE_OVER_REACH
    sides = [2 * min(math.ceil(reach / step), length) + 1 for step, length in zip(spacing, inside.shape, strict=True)]
    return np.asarray(ndimage.maximum_filter(inside, sides))
