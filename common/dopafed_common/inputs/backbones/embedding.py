"""A frozen backbone of any kind as a function from pixels to features, and to a grid of tokens."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d, layer_norm, normalize, pad

from dopafed_common.errors import UserError
from dopafed_common.inputs.backbones.files import BackboneFiles
from dopafed_common.inputs.backbones.layers import LAYERS, Layers
from dopafed_common.inputs.backbones.merging import merge_patches
from dopafed_common.inputs.backbones.pin import DEFAULT_BACKBONE
from dopafed_common.inputs.backbones.states import States
from dopafed_common.inputs.machine import device_named, has_bfloat16

# In bfloat16, plain attention is faster than torch's fused one, but its memory grows with the square of the pixels.
_MAX_FOR_PLAIN_ATTENTION = 448
# By twelfths of the depth, the weights of the layers that are added to the last in a patch's token.
_IN_A_PATCH = {8: 0.5, 10: 1.0}


class Embedding(nn.Module):
    """From resized images in [0, 1] to their features, or with `grid` to their tokens."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, files: BackboneFiles, grid: int | None = None, layers: Layers = "last") -> None:
        super().__init__()
        self._network = files.pin.kind.network(files.config, files.weights)
        self.model, self._grid, self._layers = self._network.model, grid, LAYERS[layers]
        if self._layers.merges_after:
            merge_patches(self._network, self._layers.merges_after)
        self.why_frozen, self._is_bgr = files.pin.kind.why_frozen(files.config), files.scaling.is_bgr
        for name, values in (("mean", files.scaling.mean), ("deviation", files.scaling.deviation)):
            self.register_buffer(name, torch.tensor(values).reshape(-1, 1, 1))

    def forward(self, pixels: Tensor) -> Tensor:
        if self._layers.inner:
            return self._with_the_middle(pixels)
        return self.tokens(self.states(pixels), self._grid) if self._grid else self.pooled(self.states(pixels))

    def states(self, pixels: Tensor, with_inner: bool = False) -> States:
        scaled = (pixels - self.mean) / self.deviation
        return self._network.states(scaled.flip(1) if self._is_bgr else scaled, with_inner)

    def _with_the_middle(self, pixels: Tensor) -> Tensor:
        """The mean patch tokens of inner layers, which hold more texture than the last. Like all features, √2 long."""
        states, parts = self.states(pixels, with_inner=True), []
        if not states.inner:
            raise ValueError('it gives no inner layers, so model.layers should be "last"')
        for twelfths in self._layers.inner:
            patches = states.layout.patches(_at(states.inner, twelfths))
            parts.append(normalize(layer_norm(patches.float(), patches.shape[-1:]).mean(dim=1), dim=1))
        mix = self._layers.mix
        if not mix:
            return torch.cat(parts, dim=1)
        parts.append(normalize(states.pooled[0], dim=1))
        width = max(part.shape[1] for part in parts)  # A convolutional network widens as it goes.
        weighted = [weight * pad(part, (0, width - part.shape[1])) for weight, part in zip(mix, parts, strict=True)]
        return math.sqrt(2) * normalize(sum(weighted[1:], weighted[0]), dim=1)

    def pooled(self, states: States) -> Tensor:
        """The parts side by side, equally long, and together √2 long."""
        parts = [normalize(part, dim=1) for part in states.pooled]
        return math.sqrt(2 / len(parts)) * torch.cat(parts, dim=1)

    def tokens(self, states: States, grid: int) -> Tensor:
        """The mean patch token in each cell of a grid, row by row."""
        cells = adaptive_avg_pool2d(states.layout.as_map(_last(states)), grid)
        return normalize(cells.flatten(2).transpose(1, 2), dim=2)

    def patches(self, pixels: Tensor) -> Tensor:
        """Images × grid × grid × width, each token of unit length. An inner layer counts if it has the last's shape."""
        states = self.states(pixels, with_inner=True)
        total = normalize(states.layout.as_map(last := _last(states)), dim=1)
        for twelfths, weight in _IN_A_PATCH.items():
            if states.inner and (layer := _at(states.inner, twelfths)).shape[1:] == last.shape[1:]:
                maps = states.layout.as_map(layer.float())
                total = total + weight * normalize(maps - maps.mean(dim=1, keepdim=True), dim=1)
        return normalize(total, dim=1).permute(0, 2, 3, 1)


def _at(layers: Sequence[Tensor], twelfths: int) -> Tensor:
    return layers[math.ceil((len(layers) - 1) * twelfths / 12)]


def _last(states: States) -> Tensor:
    if states.last is None:
        raise RuntimeError("it gives one vector for an image, and not a map")
    return states.last


class PatchEmbedding(Embedding):
    def forward(self, pixels: Tensor) -> Tensor:
        return self.patches(pixels)


def suits_bfloat16(files: BackboneFiles, device: str) -> bool:
    """Only for this backbone is it measured that so few digits cost no accuracy."""
    return files.pin.name == DEFAULT_BACKBONE and files.pin.is_verified and has_bfloat16(device)


class Backbone:
    """It takes one image at a time, in memory of its own, so no image's features can depend on another image.

    In a batch, an image's place would decide the rounding of its last bits, which chosen weights can magnify at will.
    """

    def __init__(
        self, files: BackboneFiles, image_size: int, device: str, layers: Layers = "last", bfloat16: bool = False
    ) -> None:
        self._device = device = device_named(device)
        try:
            self._embedding = Embedding(files, layers=layers).to(device)
            if bfloat16:
                self._embedding.model.bfloat16()
                if image_size <= _MAX_FOR_PLAIN_ATTENTION:
                    self._embedding.model.set_attn_implementation("eager")
            elif device == "cpu":  # With one small image at a time, weights that are stored by column multiply faster.
                for layer in self._embedding.modules():
                    if type(layer) is nn.Linear:
                        layer.weight.data = layer.weight.data.T.contiguous().T
            self.embed(np.zeros((3, image_size, image_size), np.float32))
        except Exception as error:  # An unsuitable model can fail anywhere in transformers.
            raise UserError(
                f"{files.pin.name} cannot serve as a backbone for images of {image_size} pixels: {error!r:.300}"
            ) from None

    @torch.no_grad()  # Some backbones cache tensors, which after inference mode could not be used in training.
    def embed(self, pixels: NDArray[np.float32]) -> NDArray[np.float32]:
        """The features of a resized image."""
        return self._embedding(self._alone(pixels))[0].cpu().numpy()

    @torch.no_grad()
    def embed_with_tokens(
        self, pixels: NDArray[np.float32], grid: int
    ) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Those features, and the image's tokens from the same pass."""
        states = self._embedding.states(self._alone(pixels))
        return self._embedding.pooled(states)[0].cpu().numpy(), self._embedding.tokens(states, grid)[0].cpu().numpy()

    @torch.no_grad()
    def patches(self, pixels: NDArray[np.float32]) -> NDArray[np.float32]:
        return self._embedding.patches(self._alone(pixels))[0].contiguous().cpu().numpy()

    def _alone(self, pixels: NDArray[np.float32]) -> Tensor:
        """A copy, since torch aligns its own tensors alike in memory, and NumPy does not."""
        return torch.tensor(np.ascontiguousarray(pixels)[None], device=self._device)
