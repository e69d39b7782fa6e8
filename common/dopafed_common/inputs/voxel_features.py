"""The fixed features of a volume's voxels: its neighbourhoods in millimetres, and the sheets that a backbone sees.

A voxel's neighbourhood at a radius is the 27 points of a cube around it, in a copy of the volume that is smoothed more
as the radius grows. Training needs them at a few points, and an answer at every voxel. Both come from the same
smoothing and the same linear interpolation, so they agree.

A backbone takes images of one size. Small slices are not enlarged to that, but share a *sheet* with the next ones.

All of this is written in operations that ONNX can export, for volumes of any shape.
"""

import itertools

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from dopafed_common.data.channels import as_colours
from dopafed_common.inputs.segmentation import MIN_STD

_MAX_ACROSS = 4
_OFFSETS = (-1.0, 0.0, 1.0)


def standardised(voxels: Tensor) -> Tensor:
    """Return channels × slices × rows × columns, each channel by its own mean and standard deviation."""
    centred = voxels - voxels.mean(dim=(1, 2, 3), keepdim=True)
    return centred / (centred.square().mean(dim=(1, 2, 3), keepdim=True).sqrt() + MIN_STD)


def interpolation(places: Tensor, count: int) -> Tensor:
    """Return the matrix that interpolates `count` values linearly at some indices, and repeats the ends beyond them."""
    indices = torch.arange(count).float()
    return (places.clamp(min=0).minimum(indices[-1])[..., None] - indices).abs_().neg_().add_(1).relu_()


def smoothing(count: int, std: Tensor) -> Tensor:
    """Return the matrix that smooths `count` values by a Gaussian whose standard deviation is given in steps."""
    indices = torch.arange(count).float()
    # The far tails are cut off, since a processor is slow on numbers that are nearly zero.
    exponents = ((indices[:, None] - indices) / std).square() / 2
    weights = (-exponents.clamp(max=10)).exp() * (exponents < 10)
    return weights / weights.sum(dim=1, keepdim=True)


def along_axes(volume: Tensor, through: Tensor, down: Tensor, across: Tensor) -> Tensor:
    """Return ... × slices × rows × columns with a matrix applied along each of those three axes."""
    return down @ torch.einsum("ts,...src->...trc", through, volume) @ across.T


def neighbours_at(volume: Tensor, spacing: Tensor, radius: float, points: Tensor) -> Tensor:
    """Return the neighbourhoods, points × 27, of the voxels whose indices are the rows of `points`."""
    steps = radius / spacing
    smooth = along_axes(volume, *map(smoothing, volume.shape, steps / 2))
    places = points[:, None] + torch.tensor(list(itertools.product(_OFFSETS, repeat=3))).flip(1) * steps
    grid = ((2 * places + 1) / torch.tensor(volume.shape) - 1).flip(-1)
    return grid_sample(smooth[None, None], grid[None, None], padding_mode="border", align_corners=False)[0, 0, 0]


def neighbours_in(voxels: Tensor, spacing: Tensor, radius: Tensor, slices: Tensor) -> Tensor:
    """Return the neighbourhoods of all the voxels in some slices, as 27 × channels × slices × rows × columns."""
    channels, count, rows, columns = voxels.shape

    def shifts(places: Tensor, length: int, step: Tensor) -> Tensor:
        return interpolation(places + torch.tensor(_OFFSETS)[:, None] * step, length) @ smoothing(length, step / 2)

    through, down, across = radius / spacing
    shifted = torch.einsum("ats,ksrc->aktrc", shifts(slices, count, through), voxels)
    shifted = shifts(torch.arange(rows), rows, down)[:, None, None, None] @ shifted
    planes = shifted.flatten(0, 4) @ shifts(torch.arange(columns), columns, across).mT
    return planes.reshape(len(_OFFSETS) ** 3, channels, slices.shape[0], rows, columns)


class Sheets:
    """How the slices of a volume are laid out in square images, row by row, each in its true proportions."""

    def __init__(self, shape: tuple[int, ...], spacing: Tensor, size: int) -> None:
        """`shape` is slices, rows and columns, and `size` is an image's side in pixels."""
        self._shape, self._size = shape, size
        # A slice is enlarged by at least a quarter, if it fits.
        fitting = 4 * size // (5 * torch.sym_max(shape[1], shape[2]))
        across = torch.sym_max(1, torch.sym_min(_MAX_ACROSS, fitting))
        self.count = (shape[0] - 1) // (across * across) + 1
        self._across = torch.ones((), dtype=torch.long) * across
        lengths = spacing[1] * shape[1], spacing[2] * shape[2]
        self.side = self._across * torch.maximum(*lengths)
        """The millimetres that an image's side stands for."""
        self._shares = [length / torch.maximum(*lengths) for length in lengths]

    def images(self, voxels: Tensor, numbers: Tensor) -> Tensor:
        """Return the sheets with these numbers in colour, of a volume that is channels × slices × rows × columns."""
        places = (torch.arange(self._size) + 0.5) * self._across / self._size
        cells = places.floor()
        down, across = ((2 * (places - cells) - 1) / share for share in self._shares)
        slices = (numbers[:, None, None] * self._across + cells[:, None]) * self._across + cells
        grid = torch.stack(torch.broadcast_tensors(across, down[:, None], (2 * slices + 1) / self._shape[0] - 1), dim=3)
        planes = grid_sample(voxels[None], grid[None], align_corners=False)[0]
        return torch.einsum("kc,cnyx->nkyx", self._colours(len(voxels)), planes)

    @staticmethod
    def _colours(channels: int) -> Tensor:
        return torch.tensor(as_colours(np.eye(channels, dtype=np.float32)).tolist())

    def places(self, slices: Tensor, rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the sheet of some voxels, and how far down and across they lie in it, from 0 to 1."""
        cells = slices // self._across % self._across, slices % self._across
        own = (rows + 0.5) / self._shape[1], (columns + 0.5) / self._shape[2]
        down, across = (
            (cell + 0.5 + (place - 0.5) * share) / self._across
            for cell, place, share in zip(cells, own, self._shares, strict=True)
        )
        return slices // self._across // self._across, down, across
