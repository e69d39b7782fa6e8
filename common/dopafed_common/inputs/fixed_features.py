"""Describing an example without any training.

Histograms describe pixels well enough to tell whether an image is like those that a model learned from. Small teachers
see an image as a few principal components of its fixed features, which are fitted to public images alone. Every
description is of one example, and depends on no other private one.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dopafed_common.data.images import resized

_SIDE = 32
# The middles of the histograms' bins, for values from 0 to 1.
_GREYS = (0, 0.04, 0.15, 0.4, 0.7, 0.95, 1)
_TINTS = (-0.4, -0.08, 0, 0.08, 0.4)
_EDGES = (0, 0.003, 0.01, 0.03, 0.1, 0.3)
HISTOGRAM_BINS = len(_GREYS) + len(_TINTS) ** 2 + len(_EDGES)
_BLANK_RANGE = 1.5 / 255
# Brightness, and two differences between colours.
_COLOURS = np.array([[1 / 3, 1 / 3, 1 / 3], [1, -1, 0], [-0.5, -0.5, 1]], dtype=np.float32)
_BLURS = (1 / 48, 1 / 24, 1 / 12)
"""The widths of the blurs, as shares of the image's side."""


def unit(vectors: NDArray[np.float64]) -> NDArray[np.float64]:
    """Scale a vector, or each row, to a length of 1. A zero stays zero."""
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-12)


def is_blank(image: NDArray[np.float32]) -> bool:
    """Return whether an image of channels × size × size has one colour, apart from fine noise."""
    return bool(np.ptp(_small(image), axis=(1, 2)).max() <= _BLANK_RANGE)


def _small(image: NDArray[np.float32]) -> NDArray[np.float32]:
    return resized(image.transpose(1, 2, 0), _SIDE) if image.shape[-1] > _SIDE else image


def histograms(image: NDArray[np.float32]) -> NDArray[np.float64]:
    """Return the roots of an image's three histograms: of greys, of colours, and of the strength of edges."""
    image = _small(image)
    red, green, blue = image
    grey = image.mean(axis=0)
    # No matrix product is used, since a library may round one by where its arrays lie in memory.
    colours = (_binned(red - green, _TINTS)[:, :, None] * _binned(green - blue, _TINTS)[:, None]).mean(axis=0)
    edges = _binned(np.hypot(*np.gradient(grey)), _EDGES)
    return np.sqrt(np.concatenate([_binned(grey, _GREYS).mean(axis=0), colours.ravel(), edges.mean(axis=0)]))


def _binned(values: NDArray[np.float32], middles: tuple[float, ...]) -> NDArray[np.float64]:
    """Return a row for each value, which shares it between the two nearest bins."""
    bins = np.arange(len(middles))
    places = np.interp(values.ravel(), middles, bins)
    return (1 - np.abs(places[:, None] - bins)).clip(0)


def fixed_features(inputs: NDArray[np.float32]) -> NDArray[np.float64]:
    """Return a row for each input: a backbone's features as they are, or features of the pixels of that one image."""
    if inputs.ndim == 2:
        return inputs.astype(np.float64)
    return np.array([_of_pixels(image) for image in inputs], dtype=np.float64).reshape(len(inputs), -1)


def _of_pixels(image: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return each colour's mean, std and extremes, blurred and at three levels of detail, and its quarters' means."""
    from scipy.ndimage import gaussian_filter  # SciPy is slow to import.

    levels = [(_COLOURS[..., None, None] * image).sum(axis=1)]
    levels += [gaussian_filter(levels[0], blur * image.shape[1], axes=(1, 2)) for blur in _BLURS]
    maps = np.concatenate([levels[2], *np.diff(levels, axis=0)]).reshape(12, -1)
    halves = np.array_split(levels[0], 2, 1)
    quarters = [part.mean(axis=(1, 2)) for half in halves for part in np.array_split(half, 2, 2)]
    return np.concatenate([maps.mean(axis=1)[:3], maps.std(axis=1), maps.min(axis=1), maps.max(axis=1), *quarters])


def principal_axes(rows: NDArray[np.float64], limit: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the root mean square of `rows` along their strongest directions, largest first, and those as rows."""
    _, singular, axes = np.linalg.svd(rows, full_matrices=False)
    return singular[:limit] / np.sqrt(len(rows)), axes[:limit]


@dataclass(frozen=True)
class Components:
    """Principal components of fixed features, fitted to public images alone. Small teachers see an image only so."""

    centre: NDArray[np.float64]
    axes: NDArray[np.float64]
    """Its columns give the public images a variance of 1 each, and no covariance."""
    variances: NDArray[np.float64]
    """The variances before that scaling, largest first."""
    pool: NDArray[np.float64]
    """The public images' own components."""

    @classmethod
    def fitted(cls, pool_inputs: NDArray[np.float32], limit: int) -> "Components":
        """Fit at most `limit` components to the inputs of the public images."""
        features = fixed_features(pool_inputs)
        centre = features.mean(axis=0)
        # Pixel features have no common unit. A backbone's do.
        units = np.maximum(features.std(axis=0), 1e-3) if pool_inputs.ndim > 2 else np.ones_like(centre)
        stds, axes = principal_axes((features - centre) / units, limit)
        stds = stds[stds > max(1e-4 * stds[0], 1e-9)]
        axes = (axes[: len(stds)] / units).T / stds
        return cls(centre, axes, stds**2, (features - centre) @ axes)

    def of(self, inputs: NDArray[np.float32]) -> NDArray[np.float64]:
        """Return the components of each input, as inputs × components."""
        return (fixed_features(inputs) - self.centre) @ self.axes
