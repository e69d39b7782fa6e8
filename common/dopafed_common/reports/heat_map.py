"""Drawing where a model looked in a slide: the pooling's weight of each tile, over a thumbnail of the pyramid.

The tissue is shown in grey, since stains have the colours of any scale. The tile with the most weight in the example
has the full colour, so the map compares tiles with each other and says nothing of the answer.

Ready tiles are put where their names say, such as `12_40.png` or `x1024_y2048.png`, and otherwise in rows.
"""

import math
import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageOps
from scipy.spatial import KDTree

from dopafed_common.data.instances import InstanceSource
from dopafed_common.data.slide_sources import SlideSource

Parts = Sequence[tuple[InstanceSource, Sequence[int]]]

_SIDE, _MAX_CELL, _GAP = 2048, 64, 8
_YELLOW, _RED = np.array([255, 220, 0]), np.array([220, 0, 0])
_MAX_OPACITY = 0.75
_NUMBER = "([0-9]{1,9})"
_NAMED = [re.compile(rf"(?<![a-z])(?:{names})[=_ -]?{_NUMBER}") for names in ("x|col|column", "y|row")]
_LAST_TWO = re.compile(rf"(?<![0-9]){_NUMBER}[_x, -]+{_NUMBER}[])]?$")


def heat_map(parts: Parts, weights: NDArray[np.floating]) -> Image.Image:
    """Return the map of one example. `parts` has its sources with their used tiles, and `weights` has one for each."""
    heat = np.asarray(weights, np.float64) / max(float(np.max(weights)), 1e-30)
    slides = [(source, numbers) for source, numbers in parts if isinstance(source, SlideSource)]
    if not slides:
        return _of_ready_tiles(parts, heat)
    across = math.ceil(math.sqrt(len(slides)))
    maps, start = [], 0
    for source, numbers in slides:
        thumbnail = source.thumbnail(_SIDE // across)
        scale = np.tile(np.divide(thumbnail.size, source.slide_size), 2)
        boxes = np.array(source.boxes())[list(numbers)] * scale
        maps.append(_painted(thumbnail, boxes, heat[start : start + len(numbers)]))
        start += len(numbers)
    width, height = (max(sides) + _GAP for sides in zip(*(one.size for one in maps), strict=True))
    sheet = Image.new("RGB", (across * width - _GAP, math.ceil(len(maps) / across) * height - _GAP), "white")
    for number, one in enumerate(maps):
        sheet.paste(one, (number % across * width, number // across * height))
    return sheet


def _painted(picture: Image.Image, boxes: NDArray[np.float64], heat: NDArray[np.float64]) -> Image.Image:
    """Return a picture in grey, with each box from clear through yellow to red as its heat goes from 0 to 1."""
    layer = Image.new("RGBA", picture.size)
    pen = ImageDraw.Draw(layer)
    for index in np.argsort(heat):  # Where several tiles share a pixel, the hottest shows.
        left, top, right, bottom = np.rint(boxes[index]).tolist()
        colour = np.rint([*(_YELLOW + heat[index] * (_RED - _YELLOW)), 255 * _MAX_OPACITY * math.sqrt(heat[index])])
        pen.rectangle((left, top, max(left, right - 1), max(top, bottom - 1)), tuple(map(int, colour)))
    return Image.alpha_composite(ImageOps.grayscale(picture).convert("RGBA"), layer).convert("RGB")


def _of_ready_tiles(parts: Parts, heat: NDArray[np.float64]) -> Image.Image:
    places = _places([source.paths[0].stem for source, numbers in parts for _ in numbers])
    cell = min(_SIDE / float(places.max() + 1), _MAX_CELL)
    side = math.ceil(cell)
    boxes = np.rint(cell * np.hstack([places, places + 1]))
    picture = Image.new("RGB", (max(1, int(boxes[:, 2].max())), max(1, int(boxes[:, 3].max()))), "white")
    tiles = (tile for source, numbers in parts for tile in source.stream(None, side, numbers))
    for tile, box in zip(tiles, boxes, strict=True):
        pixels = np.rint(255 * tile.pixels.transpose(1, 2, 0)).astype(np.uint8)
        picture.paste(Image.fromarray(pixels), (int(box[0]), int(box[1])))
    return _painted(picture, boxes, heat)


def _places(names: Sequence[str]) -> NDArray[np.float64]:
    """Return each tile's left and top, in tiles. The names may count pixels or tiles."""
    found = [_coordinates(name.lower()) for name in names]
    if len(names) == 1 or None in found or len(set(found)) < len(found):
        rows, columns = np.divmod(np.arange(len(names)), math.ceil(math.sqrt(len(names))))
        return np.stack([columns, rows], axis=1).astype(np.float64)
    points = np.array(found, np.float64)
    distances, _ = KDTree(points).query(points, k=2, p=np.inf)
    return (points - points.min(axis=0)) / np.median(distances[:, 1])


def _coordinates(name: str) -> tuple[int, int] | None:
    across, down = (pattern.findall(name) for pattern in _NAMED)
    if across and down:
        return int(across[-1]), int(down[-1])
    last = _LAST_TWO.search(name)
    return (int(last[1]), int(last[2])) if last else None
