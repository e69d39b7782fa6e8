"""Reading regions of a whole slide with OpenSlide, which is an optional extra.

OpenSlide opens paths, and for some formats it opens other files beside them. So only formats of one file are allowed,
and DICOM. OpenSlide searches a DICOM file's folder for its series, so it is given a folder of links to the slide's own
files and to nothing else.

Only the pyramid is read, and never an associated image. OpenSlide takes any tiled page for a level, so a level counts
only if it has the slide's shape and does not call itself the label or the macro image.

A region of any size is read in blocks, each of which is scaled down at once, so no level is ever in memory whole.
"""

import math
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from dopafed_common.data.limits import NotReadable
from dopafed_common.data.slide_formats import MAX_MICRONS_PER_PIXEL, Page, is_dicom_slide, tiff_pages

_VENDORS = ("aperio", "hamamatsu", "philips", "generic-tiff", "dicom")
_CONVERT = "Convert it to a pyramidal TIFF, as with: vips tiffsave IN OUT.tif --tile --pyramid --bigtiff"
_MIN_MICRONS_PER_PIXEL = 0.02
_MAX_SIDE, _MAX_STORED_TILES, _MAX_STORED_TILE_PIXELS = 2**20, 2**22, 2**26
_MAX_PIXELS_READ = 2**29
"""The pixels that a thumbnail may be made of. They take several seconds to decode."""
_BLOCK = 2048
# Scanners that are sold as 0.5 µm a pixel have from about 0.45 to 0.55.
_SAME_RESOLUTION = 1.1


class Level(NamedTuple):
    """One level of a pyramid."""

    number: int
    downsample: float


class Slide:
    """An open slide. All places are in the pixels of its finest level."""

    def __init__(self, opened: Any, photographs: Sequence[tuple[int, int]]) -> None:
        """`photographs` has the sizes of the pages that are the label or the macro image."""
        self._opened = opened
        self.size: tuple[int, int] = opened.dimensions
        self.microns = _microns_per_pixel(opened.properties)
        """The width and the height of a pixel."""
        if self.size in photographs:
            raise NotReadable(f"has its label or its macro image where the slide should be. {_CONVERT}")
        self._levels = []
        for number, size in enumerate(opened.level_dimensions):
            if size not in photographs and _has_same_shape(size, self.size):
                stated = (
                    opened.properties.get(f"openslide.level[{number}].tile-{side}") for side in ("width", "height")
                )
                _check_size(size, [int(side or _BLOCK) for side in stated])
                self._levels.append(Level(number, opened.level_downsamples[number]))

    def region(self, box: Sequence[float], size: tuple[int, int], enlarging: float = _SAME_RESOLUTION) -> Image.Image:
        """Return what lies between a left, top, right and bottom, as RGB of `size`. What was not scanned is white.

        It comes from the coarsest level that need be enlarged no more than `enlarging` times.
        """
        left, top, right, bottom = box
        downsample = min((right - left) / size[0], (bottom - top) / size[1])
        level = max([self._levels[0], *(one for one in self._levels if one.downsample <= enlarging * downsample)])
        factor = max(1, min(int(downsample / level.downsample / 1.5), _BLOCK))
        step = factor * level.downsample
        width, height = (right - left) / step, (bottom - top) / step
        # The part beyond the slide's edge is not read.
        across = min(math.ceil(width), math.ceil((self.size[0] - left) / step))
        down = min(math.ceil(height), math.ceil((self.size[1] - top) / step))
        reduced, block = Image.new("RGB", (math.ceil(width), math.ceil(height)), "white"), _BLOCK // factor
        for y in range(0, down, block):
            for x in range(0, across, block):
                extent = factor * min(block, across - x), factor * min(block, down - y)
                part = self._opened.read_region((round(left + x * step), round(top + y * step)), level.number, extent)
                part = part.reduce(factor)
                reduced.paste(part, (x, y), part)
        return reduced.resize(size, Image.Resampling.BICUBIC, (0, 0, width, height))

    def thumbnail(self, side: int) -> Image.Image:
        """Return the whole slide with square pixels, of which the longer side has at most `side`."""
        extent = [pixels * microns for pixels, microns in zip(self.size, self.microns, strict=True)]
        microns = max(max(extent) / side, *self.microns)
        width, height = (max(1, round(length / microns)) for length in extent)
        small = [one.downsample for one in self._levels if math.prod(self.size) < _MAX_PIXELS_READ * one.downsample**2]
        if not small:
            raise NotReadable(
                f"has {self.size[0]:,} × {self.size[1]:,} pixels and no small level. (A DICOM slide needs all its "
                f"levels in one folder.) {_CONVERT}"
            )
        enlarging = max(2, _SAME_RESOLUTION * min(small) * max(width, height) / max(self.size))
        return self.region((0, 0, *self.size), (width, height), enlarging)


@contextmanager
def open_slide(paths: Sequence[Path]) -> Iterator[Slide]:
    """Open a slide's one file, or all the levels of a DICOM slide. This raises NotReadable, or OpenSlide's errors."""
    try:
        import openslide
    except (ImportError, OSError):
        raise NotReadable(
            "is a whole slide, and OpenSlide is not installed. Add it with: pip install openslide-python openslide-bin"
        ) from None
    with ExitStack() as stack:
        with open(paths[0], "rb") as file:
            is_dicom = is_dicom_slide(file)
            pages: list[Page] = [] if is_dicom else list(tiff_pages(file))
        for page in pages:
            if all(page.tile_size):
                _check_size(page.size, page.tile_size)
        path = paths[0]
        if is_dicom:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            for number, level in enumerate(paths):
                os.symlink(os.path.abspath(level), folder / f"{number}.dcm")
            path = folder / "0.dcm"
        vendor = openslide.OpenSlide.detect_format(path)
        # A Hamamatsu file that is not TIFF is an index of other files, and so is a DICOM file outside our folder.
        if vendor is None or (vendor == "dicom") != is_dicom or not (is_dicom or pages or _is_ndpi(path)):
            raise NotReadable("is not an SVS, NDPI, pyramidal TIFF or DICOM slide, or is damaged. Export it again.")
        if vendor not in _VENDORS:
            raise NotReadable(f"is a slide in the format {vendor!r}, which is not read. {_CONVERT}")
        opened = stack.enter_context(openslide.OpenSlide(path))
        yield Slide(opened, [page.size for page in pages if page.is_photograph and all(page.tile_size)])


def _is_ndpi(path: Path) -> bool:
    """Return whether a file starts as NDPI does. Beyond 4 GiB, its pages are not where TIFF has them."""
    with open(path, "rb") as file:
        return file.read(4) == b"II*\0"


def dicom_series_of(path: Path) -> str | None:
    """Return the patient and the series of a DICOM slide's level, or None for a slide of another format."""
    with open(path, "rb") as file:
        if not is_dicom_slide(file):
            return None
        from dopafed_common.data.decoding.dicom_file import open_dicom  # pydicom is slow to import.

        header = open_dicom(file, header_only=True)
    if list(header.get("ImageType") or ())[2:3] != ["VOLUME"]:
        raise NotReadable("is a slide's label, overview or thumbnail, which is never read. Name only the levels.")
    _check_size((header.TotalPixelMatrixColumns, header.TotalPixelMatrixRows), (header.Columns, header.Rows))
    return f"{header.get('PatientID', '')} {header.SeriesInstanceUID}"


def _check_size(size: Sequence[int], tile_size: Sequence[int]) -> None:
    """Refuse a level for which OpenSlide would take too much memory. It ends the process when it gets none."""
    if max(size) > _MAX_SIDE:
        raise NotReadable(f"has a side of more than the limit of {_MAX_SIDE:,} pixels. Export a part of it.")
    tiles = math.prod(math.ceil(side / max(1, tile)) for side, tile in zip(size, tile_size, strict=True))
    if tiles > _MAX_STORED_TILES or math.prod(tile_size) > _MAX_STORED_TILE_PIXELS:
        raise NotReadable(f"is stored in {tiles:,} tiles of {tile_size[0]:,} × {tile_size[1]:,} pixels. {_CONVERT}")


def _has_same_shape(size: tuple[int, int], whole: tuple[int, int]) -> bool:
    """Return whether a level may show the whole slide. Its sides may have been rounded."""
    shorter = int(whole[1] < whole[0])
    expected = whole[shorter] * size[1 - shorter] / whole[1 - shorter]
    return abs(size[shorter] - expected) <= 2 + expected / 100


def _microns_per_pixel(properties: Any) -> tuple[float, float]:
    across, down = (float(properties.get(f"openslide.mpp-{axis}") or "nan") for axis in "xy")
    if not all(_MIN_MICRONS_PER_PIXEL <= one <= MAX_MICRONS_PER_PIXEL for one in (across, down)):
        stated = f"gives {across:.3g} µm ({25_400 / across:.0f} dpi) as" if across > 0 else "does not give"
        raise NotReadable(
            f"{stated} the size of a pixel, so it cannot be cut at the study's resolution. Export it again with the "
            "scanner's resolution, or write that into it as the manual's page on slides shows."
        )
    if max(across, down) > 2 * min(across, down):
        raise NotReadable(f"gives {across:.3g} × {down:.3g} µm as the size of a pixel. Export it again.")
    return across, down
