"""A frozen backbone of any kind as a function from pixels to features, and to a grid of tokens.

`Embedding` is that function as a torch module, which tuning and exports use on batches. `Backbone` is what a hospital
embeds its images with, and takes one image at a time.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d, avg_pool2d, layer_norm, normalize, pad

from dopafed_common.errors import UserError
from dopafed_common.inputs.backbones.files import BackboneFiles
from dopafed_common.inputs.backbones.pin import LAYERS, Layers
from dopafed_common.inputs.backbones.readouts import Network, States
from dopafed_common.inputs.machine import device_named

# By twelfths of the depth, the weights of the layers that are added to the last in a patch's token.
_TOKEN_MIX = {8: 0.5, 10: 1.0}

Compute = Callable[[Tensor], list[Tensor]]
"""A function from a batch of images to some batches of results."""


class Embedding(nn.Module):
    """A module from resized images in [0, 1] to their features, or with `grid` to their tokens."""

    mean: Tensor
    std: Tensor

    def __init__(
        self, files: BackboneFiles, grid: int | None = None, layers: Layers = "last", network: Network | None = None
    ) -> None:
        """Build the kind's own network, unless a `network` is given, which then merges any patches itself."""
        super().__init__()
        self._network = network or files.pin.kind.network(files.config, files.weights)
        self.model = self._network.model
        self._grid = grid
        self._layers = LAYERS[layers]
        if self._layers.merges_after and not network:
            merge_patches(self._network, self._layers.merges_after)
        self.why_frozen = files.pin.kind.why_frozen(files.config)
        self._is_bgr = files.scaling.is_bgr
        self.register_buffer("mean", torch.tensor(files.scaling.mean).reshape(-1, 1, 1))
        self.register_buffer("std", torch.tensor(files.scaling.std).reshape(-1, 1, 1))

    def forward(self, pixels: Tensor) -> Tensor:
        if self._layers.inner:
            return self._inner_features(pixels)
        if self._grid:
            return self.tokens(self.states(pixels), self._grid)
        return self.pooled(self.states(pixels))

    def states(self, pixels: Tensor, with_inner: bool = False) -> States:
        """Return the network's states for images × 3 × size × size, with its inner layers if they are asked for."""
        scaled = (pixels - self.mean) / self.std
        if self._is_bgr:
            scaled = scaled.flip(1)
        return self._network.states(scaled, with_inner)

    def _inner_features(self, pixels: Tensor) -> Tensor:
        """Return features √2 long from the mean patches of inner layers, which hold more texture than the last."""
        states = self.states(pixels, with_inner=True)
        if not states.inner:
            raise ValueError('it gives no inner layers, so model.layers should be "last"')
        parts = []
        for twelfths in self._layers.inner:
            patches = states.layout.patches(_layer_at(states.inner, twelfths))
            parts.append(normalize(layer_norm(patches.float(), patches.shape[-1:]).mean(dim=1), dim=1))
        mix = self._layers.mix
        if not mix:
            return torch.cat(parts, dim=1)
        parts.append(normalize(states.pooled[0], dim=1))
        width = max(part.shape[1] for part in parts)  # A convolutional network widens as it goes.
        weighted = [weight * pad(part, (0, width - part.shape[1])) for weight, part in zip(mix, parts, strict=True)]
        return math.sqrt(2) * normalize(sum(weighted[1:], weighted[0]), dim=1)

    def pooled(self, states: States) -> Tensor:
        """Return the features, images × width: the pooled parts side by side, equally long and together √2 long."""
        parts = [normalize(part, dim=1) for part in states.pooled]
        return math.sqrt(2 / len(parts)) * torch.cat(parts, dim=1)

    def tokens(self, states: States, grid: int) -> Tensor:
        """Return the mean patch in each cell of a grid, row by row, as images × grid² × width."""
        cells = adaptive_avg_pool2d(states.layout.as_map(_last_layer(states)), grid)
        return normalize(cells.flatten(2).transpose(1, 2), dim=2)

    def patches(self, pixels: Tensor) -> Tensor:
        """Return every patch's token at unit length, as images × rows × columns × width.

        Inner layers are mixed in if they have the last layer's shape.
        """
        states = self.states(pixels, with_inner=True)
        last = _last_layer(states)
        total = normalize(states.layout.as_map(last), dim=1)
        if states.inner:
            for twelfths, weight in _TOKEN_MIX.items():
                layer = _layer_at(states.inner, twelfths)
                if layer.shape[1:] == last.shape[1:]:
                    maps = states.layout.as_map(layer.float())
                    total = total + weight * normalize(maps - maps.mean(dim=1, keepdim=True), dim=1)
        return normalize(total, dim=1).permute(0, 2, 3, 1)


def _layer_at(layers: Sequence[Tensor], twelfths: int) -> Tensor:
    return layers[_layer_number(len(layers) - 1, twelfths)]


def _layer_number(depth: int, twelfths: int) -> int:
    return math.ceil(depth * twelfths / 12)


def inner_layers(layers: Layers, depth: int) -> set[int]:
    """Return which of a network's inner layers are read: for its features, or else for its patches' tokens."""
    return {_layer_number(depth, twelfths) for twelfths in LAYERS[layers].inner or _TOKEN_MIX}


def merged_from(layers: Layers, depth: int) -> int | None:
    """Return the number of the first block that takes merged patches, if any does."""
    twelfths = LAYERS[layers].merges_after
    return twelfths and depth * twelfths // 12


def _last_layer(states: States) -> Tensor:
    if states.last is None:
        raise RuntimeError("it gives one vector for an image, and not a map")
    return states.last


def merge_patches(network: Network, twelfths: int) -> None:
    """Make a vision transformer's later blocks take the mean of each 2 × 2 patches in place of the four.

    They begin after `twelfths` of its depth. Which patches are merged follows from the image's size alone, so every
    image takes the same steps.
    """
    plain = network.plain_blocks()
    if plain is None:
        raise ValueError('its patches cannot be merged, so model.layers should be "mixed" and not "merged"')

    def merged(block: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        tokens, *others = arguments
        patches = avg_pool2d(plain.layout.as_map(tokens), 2, ceil_mode=True).flatten(2).transpose(1, 2)
        return torch.cat([tokens[:, : plain.layout.before], patches], dim=1), *others

    later = plain.blocks[len(plain.blocks) * twelfths // 12 :]
    later[0].register_forward_pre_hook(merged)
    for block in later:
        block.register_forward_pre_hook(_without_a_mask)


def _without_a_mask(block: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor | None, ...]:
    """Drop the attention mask that transformers passes in an export. It hides nothing, and is sized for all patches."""
    return arguments[0], *[None] * (len(arguments) - 1)


class PatchEmbedding(Embedding):
    """A module from resized images in [0, 1] to the tokens of all their patches."""

    def forward(self, pixels: Tensor) -> Tensor:
        return self.patches(pixels)


class Backbone:
    """A backbone that takes one image at a time, in memory of its own, so that no image can affect another.

    In a batch, an image's place would decide the rounding of its last bits, which chosen weights can magnify at will.
    """

    def __init__(
        self,
        files: BackboneFiles,
        image_size: int,
        device: str,
        layers: Layers = "last",
        build: Callable[[], Embedding] | None = None,
    ) -> None:
        """Load the backbone in torch, or as `build` does."""
        self._device = device = device_named(device)
        try:
            self._embedding = build() if build else Embedding(files, layers=layers).to(device)
            if device == "cpu":  # With one small image at a time, weights that are stored by column multiply faster.
                for layer in self._embedding.modules():
                    if type(layer) is nn.Linear:
                        layer.weight.data = layer.weight.data.T.contiguous().T
            self.embed(np.zeros((3, image_size, image_size), np.float32))
        except Exception as error:  # An unsuitable model can fail anywhere in transformers.
            raise UserError(
                f"{files.pin.name} cannot serve as a backbone for images of {image_size} pixels: {error!r:.300}"
            ) from None

    def embed(self, pixels: NDArray[np.float32], key: str = "") -> NDArray[np.float32]:
        """Return the features of one resized image, which is 3 × size × size. `key` is its key in the cache."""
        return self._run(lambda batch: [self._embedding(batch)], pixels, key)[0]

    def embed_with_tokens(self, pixels: NDArray[np.float32], grid: int, key: str = "") -> list[NDArray[np.float32]]:
        """Return an image's features from the last layer, and its grid² × width tokens from the same pass."""

        def both(batch: Tensor) -> list[Tensor]:
            states = self._embedding.states(batch)
            return [self._embedding.pooled(states), self._embedding.tokens(states, grid)]

        return self._run(both, pixels, key)

    def patches(self, pixels: NDArray[np.float32], key: str = "") -> NDArray[np.float32]:
        """Return the tokens of all of an image's patches, as rows × columns × width."""
        return self._run(lambda batch: [self._embedding.patches(batch).contiguous()], pixels, key)[0]

    @torch.no_grad()  # Some backbones cache tensors, which after inference mode could not be used in training.
    def _run(self, compute: Compute, pixels: NDArray[np.float32], key: str) -> list[NDArray[np.float32]]:
        # The image is copied, since torch aligns its own tensors alike in memory, and NumPy does not.
        batch = torch.tensor(np.ascontiguousarray(pixels)[None], device=self._device)
        return [output[0].cpu().numpy() for output in compute(batch)]
