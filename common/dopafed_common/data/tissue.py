"""Finding the tissue in a thumbnail of a slide, and choosing the tiles that show it.

Tissue is whatever is darker than the slide's own glass in any colour. Nothing is assumed of the stain, and there is no
threshold between pale and dark tissue as Otsu's would be, so fat or a faint counterstain stays beside a strong stain.
Pen marks stay too, since blue and green are also the colours of stains.

A slide has a size that no study bears on: the number of squares of 112 µm that have any tissue. No cut makes more than
`tiles_in_a_square` times as many tiles, and so a catalogue bounds the tiles of every study.
"""

import math

import numpy as np
from numpy.typing import NDArray

from dopafed_common.data.limits import MAX_SLIDE_TILES, NotReadable

SQUARE = 112.0
"""In µm. It is the side of a tile of 224 pixels at 0.5 µm."""
_BLACK, _WHITE, _GLASS_GRAIN = 24, 253, 4
_GLASS, _GLASS_BESIDE_WHITE = (170, 20), (220, 6)
"""The darkest that a colour of glass can be, and the most by which its colours differ."""
_DARKER = 12
"""Of 255. A scanner's shading and JPEG's noise stay below this."""
_MIN_SHARE = 0.1
_WINDOW = 14
"""The pixels of a thumbnail along one square."""
_MAX_GRID = 2**23
_TOO_MANY = (
    f"would have more than the limit of {MAX_SLIDE_TILES:,} tiles. Use a larger microns_per_pixel or image_size, or "
    "export a part of it."
)


def tiles_in_a_square(microns: float) -> float:
    """Return the most tiles of this side that are cut for each square. Scattered tissue needs as many larger ones."""
    return max(1.0, (SQUARE / microns) ** 2)


def tissue_mask(thumbnail: NDArray[np.uint8]) -> NDArray[np.bool_]:
    """Return where the tissue is in height × width × RGB pixels, or raise NotReadable if there is only dust."""
    from scipy import ndimage  # SciPy is slow to import.

    lightest, darkest = thumbnail.max(axis=2), thumbnail.min(axis=2)
    is_flat = ndimage.morphological_gradient(darkest, 3) <= _GLASS_GRAIN
    # Pure white is either the glass or what was not scanned. Beside it, only a clear grey is glass and not pale tissue.
    floor, tint = _GLASS_BESIDE_WHITE if np.mean(darkest >= _WHITE) > 0.01 else _GLASS
    is_glass = is_flat & (darkest >= floor) & (darkest < _WHITE) & (lightest - darkest <= tint)
    glass = np.full(3, 255.0)
    if is_glass.mean() > 0.01:
        glass = np.percentile(thumbnail[is_glass], 90, axis=0)
    is_padding = ndimage.maximum_filter(ndimage.minimum_filter(lightest <= _BLACK, 3), 7)
    mask = (thumbnail < glass - _DARKER).any(axis=2) & ~is_padding
    mask = ndimage.minimum_filter(ndimage.maximum_filter(mask, 3), 3)  # This joins the walls of fat cells.
    if ndimage.uniform_filter(mask.astype(np.float32), _WINDOW).max() < _MIN_SHARE:
        raise NotReadable("shows no tissue, only glass. Scan it again, or take it out of the dataset.")
    return mask


def squares_with_tissue(mask: NDArray[np.bool_], extent: tuple[float, float]) -> NDArray[np.intp]:
    """Return the column and row of each square with any tissue. `extent` is the slide's width and height in µm."""
    return np.argwhere(_shares(mask, extent, SQUARE))[:, ::-1]


def tiles_with_tissue(mask: NDArray[np.bool_], extent: tuple[float, float], microns: float) -> NDArray[np.intp]:
    """Return the column and row of each tile of `microns` that has enough tissue, row by row."""
    shares = _shares(mask, extent, microns)
    # Tiles may be so large that none has a tenth of tissue.
    chosen = np.flatnonzero(shares >= min(_MIN_SHARE, shares.max() / 2))
    # Only specks that straddle several tiles can pass this bound, and the emptiest tiles then go.
    bound = int(len(squares_with_tissue(mask, extent)) * tiles_in_a_square(microns))
    chosen = np.sort(chosen[np.argsort(-shares.flat[chosen], kind="stable")[:bound]])
    if len(chosen) > MAX_SLIDE_TILES:
        raise NotReadable(_TOO_MANY)
    return np.stack(np.unravel_index(chosen, shares.shape)[::-1], axis=1)


def _shares(mask: NDArray[np.bool_], extent: tuple[float, float], microns: float) -> NDArray[np.float64]:
    """Return the share of tissue in each cell of a grid, as rows × columns."""
    counts = [math.ceil(round(length / microns, 6)) for length in extent]
    if math.prod(counts) > _MAX_GRID:
        raise NotReadable(_TOO_MANY)
    sums: NDArray[np.float64] = mask.astype(np.float64)
    for axis, length, count in zip((1, 0), extent, counts, strict=True):
        pixels = mask.shape[axis]
        step = microns * pixels / length
        starts = np.minimum(np.arange(count) * step, pixels - 1).astype(np.intp)
        # A cell that is smaller than a pixel gets the pixel in which it starts.
        sums = np.add.reduceat(sums, starts, axis=axis) / max(1.0, step)
    return sums
