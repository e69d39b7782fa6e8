"""One unit vector for an example, by which it is compared with the examples that a model learned from."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dopafed_common.data.images import resized
from dopafed_common.inputs.kinds import Input, Pixels, Tokens
from dopafed_common.inputs.scans import Scan

_SIDE = 32
# The middles of the histograms' bins, for values from 0 to 1.
_GREYS = (0, 0.04, 0.15, 0.4, 0.7, 0.95, 1)
_TINTS = (-0.4, -0.08, 0, 0.08, 0.4)
_EDGES = (0, 0.003, 0.01, 0.03, 0.1, 0.3)
HISTOGRAM_BINS = len(_GREYS) + len(_TINTS) ** 2 + len(_EDGES)
_BLANK_RANGE = 1.5 / 255


def descriptor(kind: Input, example: Any) -> NDArray[np.float64]:
    """Return the direction of an input's mean feature or token. Pixels are described by their histograms."""
    if isinstance(example, Scan):
        vector = example.tokens.mean(axis=(0, 1, 2))
    elif isinstance(kind, Pixels):
        vector = _histograms(_small(example))
    elif isinstance(kind, Tokens):
        vector = example.mean(axis=0)
    else:
        vector = kind.mean_features(example)
    return unit(np.asarray(vector, np.float64))


def unit(vectors: NDArray[np.float64]) -> NDArray[np.float64]:
    """Scale a vector, or each row, to a length of 1. A zero stays zero."""
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-12)


def is_blank(image: NDArray[np.float32]) -> bool:
    """Say whether an image of channels × size × size has one colour, apart from fine noise."""
    return bool(np.ptp(_small(image), axis=(1, 2)).max() <= _BLANK_RANGE)


def _small(image: NDArray[np.float32]) -> NDArray[np.float32]:
    return resized(image.transpose(1, 2, 0), _SIDE) if image.shape[-1] > _SIDE else image


def _histograms(image: NDArray[np.float32]) -> NDArray[np.float64]:
    """Return the roots of three histograms: of greys, of colours, and of the strength of edges."""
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
