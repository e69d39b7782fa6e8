"""From a mean or a gauge to its row: a backbone's features and then a region's code, of which one part is zeros.

The code has soft bins for each measure, so a linear head can favour any range of it, such as the size of a nodule that
is neither a speck nor an organ. The cache keeps a gauge's cells in place of its code, and a mean's features as any
other model does.
"""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from dopafed_common.data.region_measures import (
    BINS,
    CONTRASTS,
    GAUGE_SIDE,
    MARK,
    MEASURES,
    REGION_FEATURES,
    SIGNS,
    cell_middles,
)
from dopafed_common.inputs.cache import FeatureCache
from dopafed_common.inputs.embedder import Embedder
from dopafed_common.inputs.reader import Floats

_COMMON_PART = 0.8
"""So much of what all codes share is taken away. It would only take up room under the clipping bound."""
_CONTRAST_GAIN = 4.0
_MARK_TOLERANCE = 0.05


def _cells(pixels: Tensor) -> tuple[Tensor, Tensor]:
    """Read images as gauges. Return images × cells, and a column that says which images have a gauge's mark."""
    middles = cell_middles(pixels.shape[-1])
    colours = pixels[:, :, middles][:, :, :, middles].flatten(2)
    distances = (colours[:, :, : len(MARK)] - pixels.new_tensor(MARK).T).abs().flatten(1)
    return colours[:, 0], distances.amax(dim=1, keepdim=True) < _MARK_TOLERANCE


def _codes(cells: Tensor) -> Tensor:
    """Return a unit vector for each region, and zeros for an empty gauge."""
    distances = cells[:, MEASURES, None] * (BINS - 1) - torch.arange(BINS)
    bins = normalize((-distances.square() / 2).exp(), dim=2) - _COMMON_PART / BINS**0.5
    signs = cells[:, SIGNS]
    by_sign = (signs[:, :, None] * normalize(bins.flatten(1), dim=1)[:, None]).flatten(1)
    contrasts = _CONTRAST_GAIN * (cells[:, CONTRASTS] - 0.5) * signs.sum(dim=1, keepdim=True)
    return normalize(torch.cat([by_sign, contrasts], dim=1), dim=1)


class RegionEmbedding(nn.Module):
    """The work of a `RegionEmbedder` on a batch, for an export."""

    def __init__(self, embedding: nn.Module) -> None:
        super().__init__()
        self.embedding = embedding

    def forward(self, pixels: Tensor) -> Tensor:
        cells, is_gauge = _cells(pixels)
        return torch.cat([self.embedding(pixels) * (1 - is_gauge.float()), _codes(cells) * is_gauge.float()], dim=1)


class RegionEmbedder(Embedder):
    """A backbone for the means, and a fixed code for the regions."""

    def _width(self) -> float:
        return self._features + REGION_FEATURES

    @cached_property
    def _features(self) -> int:
        return self.feature_count()

    def cached(self, image_key: str, cache: FeatureCache) -> Floats | None:
        features = cache.get(image_key)
        if features is not None:
            return np.pad(features, (0, REGION_FEATURES))
        cells = cache.get(_key_of_cells(image_key))
        return None if cells is None else self._row(cells)

    def embed(self, pixels: Floats, image_key: str, cache: FeatureCache | None, side_by_side: bool = False) -> Floats:
        cells, is_gauge = _cells(torch.tensor(pixels[None]))
        if not is_gauge:
            return np.pad(super().embed(pixels, image_key, cache, side_by_side), (0, REGION_FEATURES))
        if cache:
            cache.put({_key_of_cells(image_key): cells[0].numpy()})
        return self._row(cells[0].numpy())

    def _row(self, cells: Floats) -> Floats:
        return np.pad(_codes(torch.tensor(cells).reshape(1, GAUGE_SIDE**2))[0].numpy(), (self._features, 0))


def _key_of_cells(image_key: str) -> str:
    return f"{image_key}/cells"
