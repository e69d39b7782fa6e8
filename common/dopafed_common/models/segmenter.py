"""The network of segmentation: a linear head on each pixel's token and colour, and an enlargement that follows edges.

A token covers a patch, so its logit is enlarged to pixels. A guided filter (He, Sun and Tang, 2010) then moves the
mask's border to the image's own edges. The filter has no weights, so it costs no privacy. bench/segmentation.py chose
the constants.
"""

from collections.abc import Iterable
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, interpolate, pad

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

    def __init__(self, spec: SegmentationSpec) -> None:
        super().__init__(spec, len(spec.structures))
        self._spec = spec
        self.register_buffer("direction", torch.zeros(spec.features))
        self.linear = nn.Linear(spec.features + COLOURS + 1, len(spec.structures), bias=False)
        nn.init.zeros_(self.linear.weight)
        self._scales = torch.tensor([_GAIN] * spec.features + [spec.colour] * COLOURS + [spec.bias])

    def placed(self, device: str) -> Self:
        """Stay on the CPU, since one linear layer on a sample of pixels is too small for a GPU."""
        return self

    def projected(self, weights: Tensor) -> Tensor:
        """Return rows of weights, or of their gradients, without their part along `direction`."""
        direction = pad(self.direction, (0, COLOURS + 1))
        return weights - (weights @ direction)[..., None] * direction

    # On samples of pixels, as examples × points × columns

    @torch.no_grad()
    def gradients(self, samples: Tensor) -> Tensor:
        """Return each example's gradient of the task's loss, all at once, as examples × weights."""
        inputs, truth, weights = self._parts(samples)
        logits = self._logits(inputs, weights).requires_grad_()
        with torch.enable_grad():
            (errors,) = torch.autograd.grad(self._spec.task.objective.loss(logits, truth, samples, None).sum(), logits)
        total = errors.sum(dim=1, keepdim=True)
        if self._spec.is_of_volumes:
            gradients = (errors - weights * total).mT @ inputs
            gradients[..., self._spec.features :] = errors.mT @ inputs[..., self._spec.features :]
        else:
            gradients = errors.mT @ inputs
        return self.projected(torch.cat([gradients, total.mT], dim=2) * self._scales).flatten(1)

    def forward(self, samples: Tensor) -> Tensor:
        inputs, _, weights = self._parts(samples)
        return self._logits(inputs, weights)

    def _parts(self, samples: Tensor) -> tuple[Tensor, ...]:
        return samples.split([self._spec.features + COLOURS, len(self._spec.structures), 1], dim=2)

    def _logits(self, inputs: Tensor, weights: Tensor) -> Tensor:
        of_tokens, of_colours, bias = self._heads()
        logits = inputs[..., : self._spec.features] @ of_tokens.T
        if self._spec.is_of_volumes:
            logits = logits - (weights * logits).sum(dim=1, keepdim=True)
        return logits + inputs[..., self._spec.features :] @ of_colours.T + bias.T

    def _heads(self) -> tuple[Tensor, ...]:
        return (self.projected(self.linear.weight) * self._scales).split([self._spec.features, COLOURS, 1], dim=1)

    # On whole slices

    def maps(self, tokens: Tensor, pixels: Tensor) -> Tensor:
        """Return the probabilities, slices × structures × size × size, for some images or for one whole volume."""
        return self._fine(self._coarse(tokens), pixels, *self._levels(pixels))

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
        levels, edges = self._levels(pixels), scan.canvas.edges
        places = ((edges[:-1] + edges[1:]) / 2 * len(pixels) - 0.5).clip(0, len(pixels) - 1)
        flags = np.zeros(scan.canvas.shape, np.uint16)
        for start in range(0, len(pixels), _SLICES_AT_ONCE):
            part = slice(start, start + _SLICES_AT_ONCE + 1)
            maps = self._fine(coarse[part], pixels[part], *levels)
            for number in np.flatnonzero(places // _SLICES_AT_ONCE == start // _SLICES_AT_ONCE):
                before, share = divmod(places[number] - start, 1)
                own = maps[int(before)].lerp(maps[min(int(before) + 1, len(maps) - 1)], share)
                for place, one in enumerate(own):
                    inside = interpolate(one[None, None], flags.shape[1:], mode="bilinear")[0, 0].numpy() >= 0.5
                    flags[number][inside] |= 1 << place
        return flags

    @torch.no_grad()
    def outcomes(self, inputs: Iterable[Scan] | NDArray[np.float32], with_surfaces: bool = True) -> Outcomes:
        """Return each scan's agreement with its true masks, as examples × structures × 4.

        For an array of samples these are estimates without the filter, by which settings can be chosen.
        """
        if not isinstance(inputs, np.ndarray):
            count = len(self._spec.structures)
            found: Any = [agreement(self.segment(one), one.truth, count, one.canvas, with_surfaces) for one in inputs]
            return np.array(found, np.float32).reshape(-1, count, 4)
        samples = torch.from_numpy(inputs)
        _, truth, weights = self._parts(samples)
        predicted = self(samples) >= 0
        counts = torch.stack(
            [(weights * predicted * truth).sum(dim=1), (weights * (predicted + truth)).sum(dim=1)], dim=2
        )
        return pad(counts, (0, 2), value=torch.nan).numpy()
