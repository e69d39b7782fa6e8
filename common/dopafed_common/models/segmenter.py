"""The network that segments slice by slice: a linear head on each pixel's token and colour.

A token covers a patch, so its logit is enlarged to pixels. A guided filter (He, Sun and Tang, 2010) then moves the
mask's border to the image's own edges. The filter has no weights, so it costs no privacy. bench/segmentation.py chose
the constants. New studies use this for images, and `volume_segmenter` for volumes. Saved models may use it for either.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, interpolate, pad

from dopafed_common.data.masks.canvas import Canvas
from dopafed_common.data.masks.structures import Flags
from dopafed_common.inputs.segmentation import COLOURS, MIN_STD, Scan
from dopafed_common.models.model import Model
from dopafed_common.models.segmentation_spec import SegmentationSpec
from dopafed_common.tasks.segmentation.metrics import agreement
from dopafed_common.tasks.task import Outcomes

_GAIN = 1.5
"""This brings a token back to about unit length, once the mean is taken out."""
_NEIGHBOURS = 0.25
"""The share that the slice before, and the one after, each have in a slice's logits."""
_RADIUS = 0.027
"""The filter's radius, as a share of the image's side."""
_FLAT = 3e-3
"""The variance of greys below which the filter only smooths."""
_SLICES_AT_ONCE = 16


class Segmenter(Model):
    """A model that trains on samples of an example's pixels, and answers with masks of whole slices."""

    direction: Tensor
    """The mean token of the hospitals' images, which is projected out. A volume has its own mean taken off."""
    projection = None
    own_step = 2.0
    """A hospital's own step along the mean of its examples' gradients, which have unit length."""

    def __init__(self, spec: SegmentationSpec) -> None:
        super().__init__(spec, len(spec.structures))
        self._spec = spec
        self.register_buffer("direction", torch.zeros(spec.features))
        self.linear = nn.Linear(spec.parameters(1), len(spec.structures), bias=False)
        nn.init.zeros_(self.linear.weight)
        self._scales = torch.tensor([_GAIN] * spec.features + [spec.colour] * COLOURS + [spec.bias])

    def placed(self, device: str) -> Self:
        """Stay on the CPU, since one linear layer on a sample of pixels is too small for a GPU."""
        return self

    def projected(self, weights: Tensor) -> Tensor:
        """Return rows of weights, or of their gradients, without their part along `direction`."""
        direction = pad(self.direction, (0, weights.shape[-1] - len(self.direction)))
        return weights - (weights @ direction)[..., None] * direction

    # On samples of pixels, as examples × points × columns

    def forward(self, samples: Tensor) -> Tensor:
        return self.structure_logits(self.features(samples) @ self.projected(self.linear.weight).T)

    def features(self, samples: Tensor) -> Tensor:
        """Return what the head's weights multiply, as examples × points × inputs."""
        tokens, colours = samples[..., : self._spec.features], samples[..., self._spec.features :][..., :COLOURS]
        if self._spec.is_of_volumes:
            tokens = tokens - samples[..., -1:].mT @ tokens
        return torch.cat([tokens, colours, torch.ones_like(tokens[..., :1])], dim=2) * self._scales

    def structure_logits(self, outputs: Tensor) -> Tensor:
        """Return each structure's own log odds, for the head's outputs along the last axis."""
        return outputs

    def _heads(self) -> tuple[Tensor, ...]:
        return (self.projected(self.linear.weight) * self._scales).split([self._spec.features, COLOURS, 1], dim=1)

    # On whole slices

    def maps(self, embedding: Callable[[Tensor], Tensor], pixels: Tensor) -> Tensor:
        """Return the probabilities, slices × structures × size × size, for some images or for one whole volume."""
        return self._fine(self._coarse(embedding(pixels)), pixels, *self._levels(pixels))

    def _coarse(self, tokens: Tensor) -> Tensor:
        logits = (tokens @ self._heads()[0].T).permute(0, 3, 1, 2)
        if not self._spec.is_of_volumes:
            return logits
        padded = torch.cat([logits[:1], logits, logits[-1:]])
        smooth = (1 - 2 * _NEIGHBOURS) * logits + _NEIGHBOURS * (padded[:-2] + padded[2:])
        return smooth - logits.mean(dim=(0, 2, 3), keepdim=True)

    def _levels(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and the standard deviation of each example's pixels, as `standardised` has them."""
        axes = (0, 2, 3) if self._spec.is_of_volumes else (2, 3)
        mean = pixels.mean(dim=axes, keepdim=True)
        return mean, (pixels - mean).square().mean(dim=(1, *axes), keepdim=True).sqrt() + MIN_STD

    def _fine(self, coarse: Tensor, pixels: Tensor, mean: Tensor, std: Tensor) -> Tensor:
        (_, of_colours, bias), size = self._heads(), self._spec.image_size
        colours = ((pixels - mean) / std).expand(-1, COLOURS, -1, -1)
        logits = interpolate(coarse, (size, size), mode="bilinear") + torch.einsum("kc,nchw->nkhw", of_colours, colours)
        return self.refined((logits + bias[..., None]).sigmoid(), pixels.mean(dim=1, keepdim=True))

    def refined(self, probabilities: Tensor, greys: Tensor) -> Tensor:
        """Apply the guided filter to maps of probabilities, with `greys`, slices × 1 × size × size, as the guide."""
        radius = round(_RADIUS * self._spec.image_size)

        def near(maps: Tensor) -> Tensor:
            down = avg_pool2d(maps, (2 * radius + 1, 1), 1, (radius, 0), count_include_pad=False)
            return avg_pool2d(down, (1, 2 * radius + 1), 1, (0, radius), count_include_pad=False)

        grey, predicted = near(greys), near(probabilities)
        slope = (near(greys * probabilities) - grey * predicted) / (near(greys * greys) - grey * grey + _FLAT)
        return (near(slope) * greys + near(predicted - slope * grey)).clamp(0, 1)

    @torch.no_grad()
    def segment(self, scan: Scan) -> Flags:
        """Return the masks on the scan's own canvas, with one bit for each structure."""
        coarse, pixels = self._coarse(torch.tensor(scan.tokens)), torch.tensor(scan.pixels)
        levels, flags = self._levels(pixels), np.zeros(scan.canvas.shape, np.uint16)
        parts = zip(coarse.split(_SLICES_AT_ONCE), pixels.split(_SLICES_AT_ONCE), strict=True)
        maps = torch.cat([self._fine(*part, *levels) for part in parts])
        for place, own in enumerate(maps.unbind(dim=1)):
            lay_on(flags, place, own, scan.canvas)
        return flags

    def segment_by_each(self, scan: Scan, networks: Sequence[Self]) -> Iterator[Flags]:
        """Yield the masks of some networks that differ from this one only in their trained weights."""
        return (network.segment(scan) for network in networks)

    def outcomes(self, inputs: Iterable[Scan] | NDArray[np.float32], with_surfaces: bool = True) -> Outcomes:
        """Return each scan's agreement with its true masks, as examples × structures × 4.

        For an array of samples these are estimates without the filter, by which settings can be chosen.
        """
        return self.outcomes_of_each(inputs, [self], with_surfaces)[0]

    @torch.no_grad()
    def outcomes_of_each(
        self, inputs: Iterable[Scan] | NDArray[np.float32], networks: Sequence[Self], with_surfaces: bool
    ) -> list[Outcomes]:
        """Return the same for each of some networks that differ from this one only in their trained weights."""
        if isinstance(inputs, np.ndarray):
            samples = torch.from_numpy(inputs)
            return [pad(overlaps(network(samples), samples), (0, 2), value=torch.nan).numpy() for network in networks]
        count, rows = len(self._spec.structures), []
        for scan in inputs:
            for flags in self.segment_by_each(scan, networks):
                rows.append(agreement(flags, scan.truth, count, scan.canvas, with_surfaces))
        return list(np.array(rows, np.float32).reshape(-1, len(networks), count, 4).swapaxes(0, 1))


def overlaps(logits: Tensor, samples: Tensor) -> Tensor:
    """Estimate the share of an example that both masks have, and that they have in all: examples × structures × 2."""
    truth, weights, predicted = samples[..., -1 - logits.shape[-1] : -1], samples[..., -1:], logits >= 0
    return torch.stack([(weights * predicted * truth).sum(dim=1), (weights * (predicted + truth)).sum(dim=1)], dim=-1)


def lay_on(flags: Flags, place: int, probabilities: Tensor, canvas: Canvas) -> None:
    """Set a structure's bit in a canvas's flags wherever its probabilities, enlarged linearly, are at least a half."""
    last = len(probabilities) - 1
    middles = ((canvas.edges[:-1] + canvas.edges[1:]) / 2 * len(probabilities) - 0.5).clip(0, last)
    for own_flags, middle in zip(flags, middles, strict=True):
        before, share = divmod(middle, 1)
        own = probabilities[int(before)].lerp(probabilities[min(int(before) + 1, last)], share)
        own_flags[interpolate(own[None, None], own_flags.shape, mode="bilinear")[0, 0].numpy() >= 0.5] |= 1 << place
