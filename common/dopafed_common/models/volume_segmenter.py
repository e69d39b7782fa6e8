"""The network that segments in three dimensions: a linear head on a voxel's token, neighbourhoods, value and place.

None of those features is trained, so noise reaches few weights. The statistics choose which radii the neighbourhoods
have, how much each channel's contrast is raised, and how far the token counts. Structures that exclude
each other share one softmax. A guided filter then moves the masks' surfaces to the volume's own edges. bench/voxels.py
chose the constants.

`features` gives the rows on which the head trains. `maps` computes the same logits for whole slices, one kind of
feature at a time, since the rows of a whole volume would not fit in memory.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from dopafed_common.data.masks.structures import Flags
from dopafed_common.inputs.segmentation import Scan
from dopafed_common.inputs.structure_profile import StructureProfile
from dopafed_common.inputs.volumes import NEIGHBOURS, upright
from dopafed_common.inputs.voxel_features import (
    Sheets,
    along_axes,
    interpolation,
    neighbours_in,
    smoothing,
    standardised,
)
from dopafed_common.models.segmentation_spec import BINS, PLACES, RADII, SegmentationSpec
from dopafed_common.models.segmenter import Segmenter, lay_on

_GAINS = {"token": 1.0, "pattern": 0.15, "magnitude": 0.2, "difference": 0.08, "extremes": 0.2}
_GAINS |= {"bins": 0.2, "place": 0.65, "bias": 0.25}
_SIZE_IN_RADII = 10
"""The smallest radius is about so many times smaller than the smallest structure."""
_FILTER = 0.075
"""The standard deviation of the guided filter's window, as a share of that structure's size."""
_FLAT = 0.01
"""The variance of standardised values below which the filter only smooths."""
_MARGIN = 0.5
"""This is added to the structures' logits before the filter, which shrinks whatever is convex."""
_NEAR_RADII = 3
_USUAL_CONTRAST = 0.7
_TOKEN_GAIN, _MAX_TOKEN_GAIN = 0.4, 2.0
"""The first is for a structure as large as one patch. A token says little about the edge of one so small."""
_VOXELS_AT_ONCE = 2**14
_MAX_PROBABILITIES = 2**26
"""Several networks segment a volume together as long as their maps have no more numbers."""
_MIDDLE = NEIGHBOURS // 2


class VolumeSegmenter(Segmenter):
    """A model that trains on samples of a volume's voxels, and answers with masks of the whole volume."""

    size: Tensor
    """The side of a cube as large as the smallest structure, in millimetres."""
    contrast_gains: Tensor
    token_gain: Tensor
    own_step = 0.3

    def __init__(self, spec: SegmentationSpec) -> None:
        super().__init__(spec)
        self._input = spec.voxel_sample
        self._radii = torch.tensor(self._input.radii)
        combinations = spec.combinations
        self._members = None
        if combinations and len(spec.structures) > 1:
            self._members = (torch.tensor(combinations)[:, None] >> torch.arange(len(spec.structures)) & 1).float()
        self.register_buffer("size", torch.ones(1))
        self.register_buffer("contrast_gains", torch.ones(self._input.channels))
        self.register_buffer("token_gain", torch.ones(1))

    def choose_features(self, found: StructureProfile) -> None:
        self.size.fill_(found.size)
        self.contrast_gains.copy_((_USUAL_CONTRAST / torch.tensor(found.contrasts)).clamp(min=1))
        self.token_gain.fill_(min(_TOKEN_GAIN * found.tokens**1.5, _MAX_TOKEN_GAIN))

    def _used_radii(self) -> Tensor:
        first = (self.size.clamp(min=1e-3) / _SIZE_IN_RADII / self._radii[0]).log2().round()
        return first.clamp(0, len(self._radii) - RADII).long() + torch.arange(RADII)

    def structure_logits(self, outputs: Tensor, margin: float = 0.0) -> Tensor:
        """`margin` favours every structure over the background."""
        if self._members is None:
            return outputs + margin
        # Noise and steps then spread as if the background had weights of its own, like each structure.
        count = outputs.shape[-1]
        outputs = (outputs + outputs.sum(dim=-1, keepdim=True) * (math.sqrt(count + 1) - 1) / count) / math.sqrt(2)
        shares = (outputs @ self._members.T + margin * self._members.amax(dim=1)).softmax(dim=-1)
        return (shares @ self._members + 1e-20).log() - (shares @ (1 - self._members) + 1e-20).log()

    # On samples of voxels

    def features(self, samples: Tensor) -> Tensor:
        tokens, values, own, neighbours, place, _, _ = samples.split(list(self._input.columns), dim=2)
        by_radius = neighbours.unflatten(2, (self._input.channels, -1, NEIGHBOURS)).permute(4, 2, 3, 0, 1)
        gains = self.contrast_gains[:, None, None, None]
        context = _context(gains * by_radius.index_select(2, self._used_radii()), gains * own.movedim(2, 0)[:, None])
        through, down, across = _bumps(place).unbind(dim=2)
        places = (through[..., :, None] * down[..., None, :]).flatten(2)[..., None] * across[..., None, :]
        parts = [tokens, *(part.flatten(0, 2).movedim(0, 2) for part in context), _bins(values, own).flatten(2)]
        return torch.cat([*parts, places.flatten(2), torch.ones_like(place[..., :1])], dim=2).mul_(self._gains())

    def _gains(self) -> Tensor:
        """Return the factor of each feature. Together, several channels count as much as one."""
        of_channels = self._input.channels**-0.5
        factors: dict[str, Tensor | float] = {"token": self.token_gain, "place": 1.0, "bias": 1.0}
        # Magnitudes help near a voxel and where the tokens say little, and otherwise only add noise.
        is_near = (torch.arange(RADII) < _NEAR_RADII).repeat(NEIGHBOURS * self._input.channels)
        factors["magnitude"] = is_near * of_channels * (1 - self.token_gain / _MAX_TOKEN_GAIN)
        parts = self._spec.voxel_features.items()
        return torch.cat([torch.full((size,), _GAINS[name]) * factors.get(name, of_channels) for name, size in parts])

    # On whole slices

    def maps(self, embedding: Callable[[Tensor], Tensor], pixels: Tensor) -> Tensor:
        """Return the probabilities, slices × structures × rows × columns, for a volume `with_coordinates`."""
        voxels, spacing = pixels[:, :-3].transpose(0, 1), 2 * pixels[0, -3:, 0, 0]
        sheets = Sheets(voxels.shape[1:], spacing, self._spec.image_size)
        tokens = embedding(sheets.images(voxels, torch.arange(sheets.count)))
        standard = standardised(voxels)
        outputs = self._outputs(self.linear.weight, tokens, voxels, standard, spacing, torch.arange(pixels.shape[0]))
        probabilities = self.structure_logits(outputs, _MARGIN).sigmoid()
        return torch.stack([self._filtered(own, standard, spacing) for own in probabilities.unbind(dim=3)], dim=1)

    def _filtered(self, probabilities: Tensor, standard: Tensor, spacing: Tensor) -> Tensor:
        """Filter one structure's volume with each channel as the guide, weighted by how much of it that explains."""
        steps = _FILTER * self.size.clamp(1e-3, 1e3) / spacing
        matrices = list(map(smoothing, probabilities.shape, steps))

        def near(volume: Tensor) -> Tensor:
            return along_axes(volume, *matrices)

        predicted, total, weights = near(probabilities), torch.zeros(()), torch.zeros(())
        for channel, gain in zip(standard.unbind(), self.contrast_gains.unbind(), strict=True):
            guide = gain * channel
            mean = near(guide)
            covariance = near(guide * probabilities) - mean * predicted
            slope = covariance / ((near(guide * guide) - mean * mean).relu() + _FLAT)
            weight = (slope * covariance).mean() + 1e-12
            total = total + weight * (near(slope) * guide + near(predicted - slope * mean))
            weights = weights + weight
        return (total / weights).clamp(0, 1)

    def _outputs(
        self, weight: Tensor, tokens: Tensor, voxels: Tensor, standard: Tensor, spacing: Tensor, slices: Tensor
    ) -> Tensor:
        """Return a head's outputs for some slices, as slices × rows × columns × the rows of its `weight`."""
        shape = voxels.shape[1:]
        parts = (weight * self._gains()).T.split(list(self._spec.voxel_features.values()))
        of_tokens, *of_context, of_bins, of_places, bias = parts

        atlas = of_places.unflatten(0, (PLACES,) * 3)
        for indices, count in zip((slices, torch.arange(shape[1]), torch.arange(shape[2])), shape, strict=True):
            # This turns the first axis of bumps into one of voxels, and puts it just before the structures.
            atlas = (atlas.movedim(0, -1) @ _bumps((indices + 0.5) / count).T).mT
        total = bias + atlas + self._of_tokens(tokens, of_tokens, shape, spacing, slices)

        own, gains = standard[:, slices], self.contrast_gains[:, None, None, None]
        total = total + _bins(voxels[:, slices], own).movedim(0, 3).flatten(3) @ of_bins
        of_context = [part.unflatten(0, (-1, RADII)) for part in of_context]
        for number, radius in enumerate(self._radii[self._used_radii()]):
            context = _context(neighbours_in(standard, spacing, radius, slices).mul_(gains), gains * own)
            for part, of_part in zip(context, of_context, strict=True):
                total = total + torch.tensordot(of_part[:, number].T, part.flatten(0, 1), 1).movedim(0, 3)
        return total

    def _of_tokens(
        self, tokens: Tensor, weights: Tensor, shape: tuple[int, ...], spacing: Tensor, slices: Tensor
    ) -> Tensor:
        grid, sheets = self._spec.grid, Sheets(shape, spacing, self._spec.image_size)
        numbers, down, across = sheets.places(slices[:, None], torch.arange(shape[1]), torch.arange(shape[2]))
        coarse = tokens[numbers[:, 0]] @ weights
        coarse = coarse - coarse.mean(dim=(1, 2), keepdim=True)
        down, across = (interpolation(place * grid - 0.5, grid)[:, None] for place in (down, across))
        return (down @ coarse.permute(0, 3, 1, 2) @ across.mT).permute(0, 2, 3, 1)

    def segment(self, scan: Scan) -> Flags:
        return next(self.segment_by_each(scan, [self]))

    @torch.no_grad()
    def segment_by_each(self, scan: Scan, networks: Sequence[Self]) -> Iterator[Flags]:
        """The features take most of the time, so several networks share them."""
        grid, voxels, spacing = upright(scan.canvas, scan.pixels)
        tokens, standard, count = torch.tensor(scan.tokens), standardised(voxels), len(self._spec.structures)
        parts = torch.arange(grid.shape[0]).split(max(1, _VOXELS_AT_ONCE // math.prod(grid.shape[1:])))
        at_once = max(1, _MAX_PROBABILITIES // (count * math.prod(grid.shape)))
        for weights in torch.stack([network.linear.weight for network in networks]).split(at_once):
            maps = torch.zeros(len(weights), count, *grid.shape, dtype=torch.float16)
            for slices in parts:
                outputs = self._outputs(weights.flatten(0, 1), tokens, voxels, standard, spacing, slices)
                logits = self.structure_logits(outputs.unflatten(3, (-1, count)), _MARGIN)
                maps[:, :, slices] = logits.sigmoid().permute(3, 4, 0, 1, 2).half()
            for own_maps in maps:
                flags = np.zeros(scan.canvas.shape, np.uint16)
                for place, own in enumerate(own_maps):
                    decoded = grid.as_decoded(self._filtered(own.float(), standard, spacing).numpy())
                    lay_on(flags, place, torch.from_numpy(decoded), scan.canvas)
                yield flags


def _context(neighbours: Tensor, own: Tensor) -> tuple[Tensor, ...]:
    """Return four kinds of feature of neighbourhoods that are 27 × ..., along the same first axis.

    They are the neighbours' pattern, each one's distance from the volume's mean and from the voxel's `own` value, and
    the extremes over opposite neighbours. Those depend on no direction, and tell a blob from a vessel or a wall.
    `neighbours` is overwritten.
    """
    mean = neighbours.mean(dim=0)
    before, middle, after = neighbours.split([_MIDDLE, 1, _MIDDLE])
    opposite = after.flip(0)
    higher, lower = torch.maximum(before, opposite), torch.minimum(before, opposite)
    extremes = (
        torch.stack([higher.amax(dim=0), higher.amin(dim=0), lower.amax(dim=0), lower.amin(dim=0), mean]) - middle
    )
    pattern = (neighbours - mean).tanh_()
    magnitude = neighbours.abs().clamp_(max=2.5).sub_(0.7)
    return pattern, magnitude, neighbours.sub_(own).abs_().clamp_(max=3).sub_(0.5), extremes.tanh_()


def _bins(values: Tensor, standard: Tensor) -> Tensor:
    """Return soft bins of values from 0 to 1, and of standardised ones, along a new last axis."""
    return interpolation(torch.stack([values, (standard + 3) / 7], dim=-1) * (BINS - 1), BINS).flatten(-2)


def _bumps(places: Tensor) -> Tensor:
    """Return Gaussian bumps at unit length along a new last axis, for places from 0 to 1."""
    distances = (places[..., None] * PLACES - 0.5 - torch.arange(PLACES)) / 0.6
    return normalize((-distances.square().clamp(max=30) / 2).exp(), dim=-1)
