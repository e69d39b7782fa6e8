"""Principal components of fixed features, fitted to public images alone. Small teachers see an image only so."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter

# Brightness, and two differences between colours.
_COLOURS = np.array([[1 / 3, 1 / 3, 1 / 3], [1, -1, 0], [-0.5, -0.5, 1]], dtype=np.float32)
_BLURS = (1 / 48, 1 / 24, 1 / 12)
"""As shares of the image's side."""


def fixed_features(inputs: NDArray[np.float32]) -> NDArray[np.float64]:
    """A backbone's features as they are; or for pixels, features that need no training. A row depends on one image."""
    if inputs.ndim == 2:
        return inputs.astype(np.float64)
    return np.array([_of_pixels(image) for image in inputs], dtype=np.float64).reshape(len(inputs), -1)


def _of_pixels(image: NDArray[np.float32]) -> NDArray[np.float32]:
    """The mean, spread and extremes of each colour, blurred and at three levels of detail; and its four quarters."""
    levels = [(_COLOURS[..., None, None] * image).sum(axis=1)]
    levels += [gaussian_filter(levels[0], blur * image.shape[1], axes=(1, 2)) for blur in _BLURS]
    maps = np.concatenate([levels[2], *np.diff(levels, axis=0)]).reshape(12, -1)
    quarters = [
        part.mean(axis=(1, 2)) for half in np.array_split(levels[0], 2, 1) for part in np.array_split(half, 2, 2)
    ]
    return np.concatenate([maps.mean(axis=1)[:3], maps.std(axis=1), maps.min(axis=1), maps.max(axis=1), *quarters])


def principal_axes(rows: NDArray[np.float64], most: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The root mean square of `rows` along their strongest directions, largest first, and a row for each direction."""
    _, singular, axes = np.linalg.svd(rows, full_matrices=False)
    return singular[:most] / np.sqrt(len(rows)), axes[:most]


@dataclass(frozen=True)
class Components:
    centre: NDArray[np.float64]
    axes: NDArray[np.float64]
    """Columns that give the public images a variance of 1 each, and no covariance."""
    variances: NDArray[np.float64]
    """Before that scaling, largest first."""
    pool: NDArray[np.float64]
    """The public images' own components."""

    @classmethod
    def fitted(cls, pool_inputs: NDArray[np.float32], most: int) -> "Components":
        features = fixed_features(pool_inputs)
        centre = features.mean(axis=0)
        # Pixel features have no common unit. A backbone's do.
        units = np.maximum(features.std(axis=0), 1e-3) if pool_inputs.ndim > 2 else np.ones_like(centre)
        deviations, axes = principal_axes((features - centre) / units, most)
        deviations = deviations[deviations > max(1e-4 * deviations[0], 1e-9)]
        axes = (axes[: len(deviations)] / units).T / deviations
        return cls(centre, axes, deviations**2, (features - centre) @ axes)

    def of(self, inputs: NDArray[np.float32]) -> NDArray[np.float64]:
        return (fixed_features(inputs) - self.centre) @ self.axes
