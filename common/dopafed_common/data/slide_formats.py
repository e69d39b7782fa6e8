"""Telling a whole slide from an ordinary image, by a few bytes of its header.

This needs no OpenSlide, so a slide is known for one, and is never read as an image, on a machine without that extra.

A TIFF file is a slide if a scanner has marked it as one, if it has a pyramid, or if it is a large tiled image at a
microscope's resolution. A DICOM file is one if its class says so. Pillow could give the same tags, but it reads each
page's table of tiles whole and sets no bound on that.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple

from dopafed_common.data.limits import MAX_PIXELS, MAX_SIDE

IS_A_SLIDE = 'is a whole slide, or a part of one. It needs a study with per = "slide" (--per slide).'
MAX_TILE_SIDE = 1024
"""In pixels. An image that is larger is no ready tile."""
MAX_MICRONS_PER_PIXEL = 32
"""A coarser resolution is no microscope's. Most are the 72, 96 or 300 dpi that programs write by default."""

_SLIDE_SUFFIXES = (".svs", ".ndpi")
_OTHER_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".webp", ".nii", ".gz", ".nrrd", ".mha")
_START = 512
_DICOM_SLIDE = re.compile(rb"\x02\x00\x02\x00UI\x1e\x001\.2\.840\.10008\.5\.1\.4\.1\.1\.77\.1\.6")
_ORDERS: dict[bytes, Literal["little", "big"]] = {b"II": "little", b"MM": "big"}
_MAX_PAGES, _MAX_TAGS = 64, 512
_SUBFILE, _WIDTH, _HEIGHT, _DESCRIPTION, _RESOLUTION, _PAGE_NAME, _UNIT = 254, 256, 257, 270, 282, 285, 296
_TILE_WIDTH, _TILE_HEIGHT, _SUB_PAGES, _NDPI = 322, 323, 330, 65420
_TYPE_SIZES = {3: 2, 4: 4, 5: 8, 13: 4, 16: 8, 18: 8}
_MICRONS_IN_A_UNIT = {2: 25_400, 3: 10_000}
_MACRO_SUBFILE = 8
_PHOTOGRAPH = re.compile(rb"^\s*(label|macro|overview)(?![a-z])", re.IGNORECASE | re.MULTILINE)


class Page(NamedTuple):
    """One of a TIFF file's images."""

    size: tuple[int, int]
    tile_size: tuple[int, int]
    """It is (0, 0) unless the page is stored in tiles."""
    is_microscopic: bool
    is_of_a_slide: bool
    """Whether its own tags show that the file is a slide."""
    is_photograph: bool
    """Whether it calls itself the label, or the photograph of the whole glass."""


def is_slide_file(path: Path) -> bool:
    """Return whether a file is a slide, or one of a DICOM slide's files. One that cannot be opened goes by its name."""
    if path.name.lower().endswith(_OTHER_SUFFIXES) or not os.path.isfile(path):
        return has_slide_suffix(path)
    try:
        with open(path, "rb") as file:
            return has_slide_suffix(path) or is_slide(file)
    except OSError:
        return has_slide_suffix(path)


def has_slide_suffix(path: Path | str) -> bool:
    """Return whether a file is named as only slides are."""
    return str(path).lower().endswith(_SLIDE_SUFFIXES)


def is_slide(file: BinaryIO) -> bool:
    """Return whether an open file's content is a slide, or one of a DICOM slide's files."""
    if is_dicom_slide(file):
        return True
    pages = list(tiff_pages(file))
    tiled = [page for page in pages if all(page.tile_size)]
    if any(page.is_of_a_slide for page in pages) or len({page.size for page in tiled}) > 1:
        return True
    if not tiled:
        return False
    width, height = tiled[0].size
    is_beyond_an_image = width * height > MAX_PIXELS or max(width, height) > MAX_SIDE
    return is_beyond_an_image or (tiled[0].is_microscopic and max(width, height) > MAX_TILE_SIDE)


def is_dicom_slide(file: BinaryIO) -> bool:
    """Return whether an open file is of DICOM's class for whole slides."""
    start = _bytes_at(file, 0, _START)
    return start[128:132] == b"DICM" and bool(_DICOM_SLIDE.search(start))


def tiff_pages(file: BinaryIO) -> Iterator[Page]:
    """Yield a TIFF file's first pages, as far as they can be read. Another kind of file has none."""
    start = _bytes_at(file, 0, 16)
    order = _ORDERS.get(start[:2])
    if order is None:
        return
    is_big = int.from_bytes(start[2:4], order) == 43
    pointer, counter = (8, 8) if is_big else (4, 2)
    entry_size = 4 + 2 * pointer
    place = int.from_bytes(start[pointer : 2 * pointer], order)
    for _ in range(_MAX_PAGES):
        count = int.from_bytes(_bytes_at(file, place, counter), order)
        if not place or not 0 < count <= _MAX_TAGS:
            return
        table = _bytes_at(file, place + counter, count * entry_size + pointer)
        tags = {}
        for first in range(0, count * entry_size, entry_size):
            entry = table[first : first + entry_size]
            tag, size = int.from_bytes(entry[:2], order), _TYPE_SIZES.get(int.from_bytes(entry[2:4], order), 1)
            length, value = size * int.from_bytes(entry[4:-pointer], order), entry[-pointer:]
            if length > pointer and tag in (_DESCRIPTION, _PAGE_NAME, _RESOLUTION):
                value = _bytes_at(file, int.from_bytes(value, order), min(length, _START))
            tags[tag] = value[:length]
        yield _page(tags, order)
        place = int.from_bytes(table[count * entry_size :], order)


def _page(tags: dict[int, bytes], order: Literal["little", "big"]) -> Page:
    def number(tag: int) -> int:
        return int.from_bytes(tags.get(tag, b""), order)

    resolution, description = tags.get(_RESOLUTION, b""), tags.get(_DESCRIPTION, b"")
    pixels, units = int.from_bytes(resolution[:4], order), int.from_bytes(resolution[4:8], order)
    microns = units * _MICRONS_IN_A_UNIT.get(number(_UNIT) or 2, 0)
    has_mark = _SUB_PAGES in tags or description.startswith(b"Aperio")
    words = description + b"\n" + tags.get(_PAGE_NAME, b"")
    return Page(
        size=(number(_WIDTH), number(_HEIGHT)),
        tile_size=(number(_TILE_WIDTH), number(_TILE_HEIGHT)),
        is_microscopic=0 < microns <= MAX_MICRONS_PER_PIXEL * pixels,
        is_of_a_slide=_NDPI in tags or (_TILE_WIDTH in tags and has_mark),
        is_photograph=bool(number(_SUBFILE) & _MACRO_SUBFILE or _PHOTOGRAPH.search(words)),
    )


def _bytes_at(file: BinaryIO, place: int, size: int) -> bytes:
    if place >= file.seek(0, os.SEEK_END):
        return b""
    file.seek(place)
    return file.read(size)
