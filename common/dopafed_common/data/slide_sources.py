"""Sorting an example's files into slides or ready tiles, which are instance sources, and cutting a slide into tiles.

A slide is never read whole. Its files are hashed as a stream, its tissue is found in a thumbnail, and a tile is decoded
only when it is asked for. OpenSlide reads the files long after they were hashed, so their sizes and times are compared
again before any tile is given out.

A ready tile is an ordinary image, and is taken as it was cut.
"""

import math
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dopafed_common.data.decoding.pixels import CtWindow, by_depth, is_dicom, is_volume_content
from dopafed_common.data.decoding.rasters import open_raster
from dopafed_common.data.decoding.slide import Slide, dicom_series_of, open_slide
from dopafed_common.data.images import pixel_hash
from dopafed_common.data.instances import Box, Cut, Files, Instance, InstanceSource, spread
from dopafed_common.data.limits import (
    MAX_EXAM_FILES,
    MAX_EXAM_SOURCES,
    MAX_SLIDE_TILES,
    ImageError,
    NotReadable,
    explained,
    within_budget,
)
from dopafed_common.data.records import joint_hash
from dopafed_common.data.slide_formats import MAX_TILE_SIDE
from dopafed_common.data.sources import ImageSource, strip_in
from dopafed_common.data.tissue import SQUARE, squares_with_tissue, tiles_with_tissue, tissue_mask

_THUMBNAIL_MICRONS, _MIN_THUMBNAIL, _MAX_THUMBNAIL = 8, 256, 2048
_SAMPLE = 16
_MAX_ENLARGING = 2.1
"""A slide that was scanned at half of the study's magnification is still taken."""
_PHOTOGRAPH = re.compile(r"(^|[_. -])(label|macro|overview|thumbnail|thumb)([_ -]?(image|img))?$", re.IGNORECASE)


class Tissue(NamedTuple):
    """What a slide shows at low magnification. No study bears on it."""

    thumbnail: NDArray[np.uint8]
    mask: NDArray[np.bool_]
    extent: tuple[float, float]
    """The slide's width and height, in µm."""


def find_tissue(slide: Slide) -> Tissue:
    """Return a slide's tissue, or raise NotReadable if it has none."""
    extent = slide.size[0] * slide.microns[0], slide.size[1] * slide.microns[1]
    side = min(max(math.ceil(max(extent) / _THUMBNAIL_MICRONS), _MIN_THUMBNAIL), _MAX_THUMBNAIL)
    thumbnail = np.asarray(slide.thumbnail(side))
    return Tissue(thumbnail, tissue_mask(thumbnail), extent)


def box_of(slide: Slide, column: int, row: int, microns: float) -> Box:
    """Return where one cell lies in a grid of tiles whose side is `microns`."""
    width, height = (microns / pixel for pixel in slide.microns)
    left, top = round(column * width), round(row * height)
    return Box(left, top, left + max(1, round(width)), top + max(1, round(height)))


@contextmanager
def opened(files: Files, paths: Sequence[Path]) -> Iterator[Slide]:
    """Open the slide that some of an example's files hold. Whatever goes wrong with it raises ImageError."""
    with explained(paths[0]), ExitStack() as stack:
        places = [stack.enter_context(files.in_place(path)) for path in paths]
        yield stack.enter_context(open_slide(places))


class Survey(NamedTuple):
    """What a catalogue keeps of a slide. No study bears on it."""

    pixels: str
    """The hash of its thumbnail, which is the same with or without its label."""
    squares: int
    """How many squares of its grid have tissue."""
    seconds: float
    """How long it would take to decode them all."""


def surveyed(files: Files) -> Survey:
    """Find the tissue of the one slide in some files, and decode a sample of it from the finest level."""
    with opened(files, files.paths) as slide:
        tissue = find_tissue(slide)
        squares = squares_with_tissue(tissue.mask, tissue.extent)
        sample = squares[spread(len(squares), _SAMPLE)].tolist()
        start = time.monotonic()
        for column, row in sample:
            box = box_of(slide, column, row, SQUARE)
            slide.region(box, (box.right - box.left, box.bottom - box.top)).resize((224, 224))
        seconds = (time.monotonic() - start) * len(squares) / len(sample)
    return Survey(pixel_hash(by_depth(tissue.thumbnail, 8)), len(squares), seconds)


class SlideSource(InstanceSource):
    """A whole slide, whose instances are its tiles with tissue."""

    kind = "tile"

    def __init__(self, files: Files, paths: Sequence[Path], cut: Cut) -> None:
        super().__init__(files, paths, takes_window=False)
        with opened(files, paths) as slide:
            if max(slide.microns) > _MAX_ENLARGING * cut.tile_resolution:
                raise NotReadable(
                    f"was scanned at {max(slide.microns):.3g} µm a pixel, which is much coarser than the study's "
                    f"{cut.tile_resolution:g}. Scan it at a higher magnification, or use a larger microns_per_pixel."
                )
            tissue = find_tissue(slide)
            cells = tiles_with_tissue(tissue.mask, tissue.extent, cut.tile_microns)
            self._boxes = [box_of(slide, column, row, cut.tile_microns) for column, row in cells.tolist()]
            self.slide_size = slide.size
        self.count = len(self._boxes)

    def keys(self, window: CtWindow | None) -> list[str]:
        key = joint_hash(self._files.hashes[path] for path in self.paths)
        return [f"{key} {self.kind} {left},{top},{right},{bottom}" for left, top, right, bottom in self._boxes]

    def boxes(self) -> Sequence[Box]:
        return self._boxes

    def instances(self, window: CtWindow | None, size: int) -> Sequence[Instance]:
        return _LazyTiles(self, size)

    def stream(self, window: CtWindow | None, size: int, numbers: Iterable[int]) -> Iterator[Instance]:
        with opened(self._files, self.paths) as slide:
            for number in numbers:
                box = self._boxes[number]
                pixels = np.asarray(slide.region(box, (size, size))).transpose(2, 0, 1)
                self._files.require_untouched(self.paths)
                name = f"{self.paths[0].name}: tile at {box.left}, {box.top}"
                yield Instance(name, np.divide(pixels, 255, dtype=np.float32, order="C"))

    def thumbnail(self, side: int) -> Image.Image:
        """Return the whole slide, made from its pyramid, with at most `side` pixels along a side."""
        with opened(self._files, self.paths) as slide:
            return slide.thumbnail(side)


class _LazyTiles(Sequence[Instance]):
    """A slide's tiles, each of which is decoded when it is asked for and is not kept."""

    def __init__(self, source: SlideSource, size: int) -> None:
        self._source, self._size = source, size

    def __len__(self) -> int:
        return self._source.count

    def __iter__(self) -> Iterator[Instance]:
        return self._source.stream(None, self._size, range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(self._source.stream(None, self._size, range(len(self))[index]))
        (tile,) = self._source.stream(None, self._size, [range(len(self))[index]])
        return tile


class ReadyTile(ImageSource):
    """An image that was cut from a slide before it came here."""

    def __init__(self, files: Files, path: Path) -> None:
        content = files.content(path)
        super().__init__(files, [path], takes_window=False, size=len(content))
        with explained(path):
            if is_dicom(content) or is_volume_content(content):
                raise NotReadable('is neither a slide nor a tile of one. It needs per = "exam" (--per exam).')
            width, height = within_budget(lambda allowance: open_raster(content, allowance).size)
            if max(width, height) > MAX_TILE_SIDE:
                raise NotReadable(
                    f"has {width:,} × {height:,} pixels, and a ready tile at most {MAX_TILE_SIDE:,} along a side. "
                    "If it is a slide or a region of one, save it as a tiled TIFF with its resolution."
                )


def is_photograph(path: Path) -> bool:
    """Return whether a file is named as an export names a slide's label, macro image or thumbnail."""
    return bool(_PHOTOGRAPH.search(path.stem))


def files_by_slide(files: Files, paths: Sequence[Path]) -> list[list[Path]]:
    """Return the files of each slide among some that are all of slides. A DICOM slide has a file for each level."""
    slides: dict[object, list[Path]] = defaultdict(list)
    for path in paths:
        with explained(path), files.in_place(path) as place:
            slides[dicom_series_of(place) or path].append(path)
    return list(slides.values())


def slides_or_tiles(files: Files, cut: Cut) -> list[InstanceSource]:
    """Return an example's slides, or else its ready tiles."""
    if len(files.paths) > MAX_EXAM_FILES:
        raise ImageError(f"{files.source} has more than the limit of {MAX_EXAM_FILES:,} files. Use the whole slide.")
    of_slides, tiles = [], []
    for path in files.paths:
        if files.is_slide(path):
            of_slides.append(path)
        elif is_photograph(path):
            raise ImageError(f"{path} is named like a slide's label or macro image, which is never read. Leave it out.")
        else:
            tiles.append(path)
    if not of_slides:
        return [strip_in(files, path) or ReadyTile(files, path) for path in tiles]
    if tiles:
        raise ImageError(f"{files.source} has both a slide and other files, such as {tiles[0].name}. Keep one kind.")
    if len(of_slides) > MAX_EXAM_SOURCES:
        raise ImageError(f"{files.source} has more than the limit of {MAX_EXAM_SOURCES:,} files of slides.")
    sources: list[InstanceSource] = []
    for paths in files_by_slide(files, of_slides):
        sources.append(SlideSource(files, paths, cut))
        if sum(source.count for source in sources) > MAX_SLIDE_TILES:
            raise ImageError(
                f"{files.source} has more than the limit of {MAX_SLIDE_TILES:,} tiles. Make each slide an exam."
            )
    return sources
