"""Reading an example's masks onto its canvas.

Each file's segments are first matched to the study's structures, and only those that are used are decoded. A mask that
fits neither its image nor another of the example's channels is refused, and never resized.

Within a file, a table from colours to `Flags` gives each pixel its structures. An undeclared value is refused, unless
it can only be a blurred edge.
"""

import io
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from dopafed_common.data.decoding.pixels import bands, is_dicom, is_itk_format, is_volume_content
from dopafed_common.data.images import decode_to
from dopafed_common.data.instances import Files
from dopafed_common.data.limits import MAX_MASK_PIXELS, MAX_MASK_VOXELS, ImageError, NotReadable, explained
from dopafed_common.data.masks.canvas import (
    TOLERANCE,
    Canvas,
    OfAnotherScan,
    Plane,
    brought_over,
    lay,
    on_grid,
    other_canvases,
)
from dopafed_common.data.masks.labels import labelled
from dopafed_common.data.masks.matching import Match, Segment, matched, refuse_rivals, whole_file
from dopafed_common.data.masks.structures import IGNORED, MAX_STRUCTURES, Flags, Structures, decided, union
from dopafed_common.data.masks.unknown import for_masks
from dopafed_common.data.records import Exam, Mask

if TYPE_CHECKING:
    from dopafed_common.data.decoding.volume import Geometry

_LAST_WITHOUT_SWAP = 4
_ROUNDING = 1e-3
_APART, _JPEG_NOISE = 64, 32
"""Values that are this far apart can be told from a blurred edge, and JPEG moves them by less than the second."""
_EDGE, _PLATEAU = 11, 5
"""Sides of squares. The first, around a blurred pixel, holds a clean one of a structure. No blur fills the second."""
_MIN_BLURRED_VALUES = 3
"""A blurred edge has at least so many values between the clean ones. Fewer are labels, such as a rim to be ignored."""
_DECLARE = "Say what each means in the study's mask_values (--structures NAME=VALUE,...)."
_DECLARE_LABEL = "Give each a name among the dataset's labels, in its dataset.json or dseg.tsv."


class _Undeclared(NotReadable):
    """A mask has a value whose meaning nobody has declared."""


def read_masks(masks: Sequence[Mask], files: Files, canvas: Canvas, structures: Structures) -> tuple[Flags, list[Mask]]:
    """Return all that the masks mark, in the canvas's shape, and each mask with its hash."""
    with explained(files.source):
        _require_size(canvas)
    own, structures = Files(Exam("masks", tuple(Path(mask.path) for mask in masks))), for_masks(structures, masks)
    for mask in masks:
        own.content(Path(mask.path))
        if mask.sha256 not in ("", own.hashes[Path(mask.path)]):
            raise ImageError(f"{mask.path} has changed since the study was approved.")
    flags = _joined(masks, own, files, canvas, structures)
    is_ambiguous = len(structures.names) == MAX_STRUCTURES and flags.max() == IGNORED
    if is_ambiguous and _joined(masks, own, files, canvas, replace(structures, ignored=0)).max() == IGNORED:
        raise ImageError(f"The masks of {files.source} put a pixel in all {MAX_STRUCTURES} structures. Correct them.")
    if flags.min() == IGNORED:
        raise ImageError(f"The masks of {files.source} say to ignore every pixel. Leave that example out.")
    return flags, [mask._replace(sha256=own.hashes[Path(mask.path)]) for mask in masks]


def _joined(masks: Sequence[Mask], own: Files, files: Files, canvas: Canvas, structures: Structures) -> Flags:
    """Return the flags of all the masks together. `own` has their files, and `files` those of the image."""
    with_labels = labelled(masks, structures)
    segments = []
    for path in (mask.path for mask in masks if not mask.labels):
        with explained(f"The mask {path}"):
            segments += _segments(own.content(Path(path)), path, canvas.paths[0])
    by_file: dict[str, dict[Segment, Match]] = defaultdict(dict)
    for path in with_labels.values:
        by_file[path][Segment(path, None, "")] = Match(0, is_by_value=True, is_named=True)
    for segment, match in matched(segments, structures, with_labels.known).items():
        by_file[segment.path][segment] = match
    marking: dict[Segment, Match] = {}
    with explained(files.source):
        flags = np.zeros(canvas.shape, np.uint16)
    for path, matches in by_file.items():
        with explained(f"The mask {path}"), _advising(has_labels=path in with_labels.values):
            values = with_labels.values.get(path, structures)
            found = _on_any_channel(partial(_flags, own.content(Path(path)), matches, values, files), files, canvas)
        flags |= found
        present = _present(found)
        marking |= {one: match._replace(flags=match.flags or present) for one, match in matches.items()}
    _refuse_mixtures(marking, canvas, structures)
    return flags


def _present(flags: Flags) -> int:
    return union(int(np.bitwise_or.reduce(decided(one), axis=None)) for one in flags)


def _on_any_channel(read_onto: Callable[[Canvas], Flags], files: Files, canvas: Canvas) -> Flags:
    """Return a mask on the canvas. One that does not fit there is brought over from the first channel that it fits."""
    try:
        return read_onto(canvas)
    except _Undeclared:
        raise
    except NotReadable as error:
        reasons = [error]
    for other in other_canvases(files, canvas):
        try:
            _require_size(other)
            drawn = read_onto(other)
        except NotReadable as error:
            reasons.append(error)
            continue
        flags = brought_over(drawn, other, canvas)
        if _present(drawn) & ~_present(flags):
            raise NotReadable(
                f"was drawn on {other.paths[0]}, and has a structure that lies outside the first channel or between "
                "its voxels. Put the channel that it was drawn on first (--channels)."
            )
        return flags
    raise min(reasons, key=lambda reason: isinstance(reason, OfAnotherScan))


def _require_size(canvas: Canvas) -> None:
    if math.prod(canvas.shape) > MAX_MASK_VOXELS or math.prod(canvas.shape[1:]) > MAX_MASK_PIXELS:
        raise NotReadable(
            f"is too large to segment. The limits are {MAX_MASK_PIXELS:,} pixels in a slice, and "
            f"{MAX_MASK_VOXELS:,} in all. Scale it down, or crop it."
        )


@contextmanager
def _advising(has_labels: bool) -> Iterator[None]:
    """Add to an `_Undeclared` value where to declare it."""
    try:
        yield
    except _Undeclared as reason:
        raise NotReadable(f"{reason} {_DECLARE_LABEL if has_labels else _DECLARE}") from None


def _segments(content: bytes, path: str, image: Path) -> list[Segment]:
    if is_dicom(content):
        from dopafed_common.data.decoding.dicom_file import open_dicom  # pydicom is slow to import.
        from dopafed_common.data.masks.dicom_seg import segments_of
        from dopafed_common.data.masks.rtstruct import rois_of

        header = open_dicom(content, header_only=True)
        return rois_of(header, path) if header.get("Modality") == "RTSTRUCT" else segments_of(header, path)
    if is_itk_format(content):
        from dopafed_common.data.decoding.nifti import segment_names

        named = [Segment(path, value, name) for value, name in segment_names(content).items()]
        if named:
            return named
    return [whole_file(path, image)]


def _flags(
    content: bytes, matches: Mapping[Segment, Match], structures: Structures, files: Files, canvas: Canvas
) -> Flags:
    of_segment = {segment.number: match.flags for segment, match in matches.items() if segment.number is not None}
    segment, match = next(iter(matches.items()))
    if is_dicom(content):
        from dopafed_common.data.masks.dicom_seg import seg_flags
        from dopafed_common.data.masks.rtstruct import roi_flags

        return (roi_flags if segment.is_roi else seg_flags)(content, files, canvas, of_segment)
    if is_volume_content(content):
        return _volume(content, match, of_segment, canvas, structures)
    flags = _raster(content, segment.path, match, canvas, structures)
    _require_one_way_up(content, files.content(canvas.paths[0]), canvas)
    return flags


def _volume(
    content: bytes, match: Match, of_segment: Mapping[int, int], canvas: Canvas, structures: Structures
) -> Flags:
    from dopafed_common.data.decoding import nifti

    if canvas.geometry is None:
        raise NotReadable('is a volume, and its image is one image. Volumes need per = "volume" (--per volume).')
    header, geometry, slices = nifti.opened(content)
    # Labels that were scaled into a type of integer come back up to half a step off.
    slope = abs(header.get_slope_inter()[0] or 1)
    rounding = _ROUNDING + (slope / 2 if slope < 1 and header.get_data_dtype().kind != "f" else 0)

    def marks() -> Iterator[Flags]:
        table = structures.table() if match.is_by_value else {}
        for stored in slices:
            values = stored
            if stored.dtype.kind == "f":
                values = np.where(np.abs(stored - np.rint(stored)) <= rounding, np.rint(stored), stored)
            if of_segment:
                yield np.select([values == number for number in of_segment], [*of_segment.values()]).astype(np.uint16)
                continue
            if len(table) < 2:
                table = _binary_table(values[..., None], match.flags, None)
            yield _flags_by_table(values[..., None], table, None)

    if _size_words(geometry) != _size_words(canvas.geometry):
        return canvas.from_stored(_cropped(marks(), geometry, canvas.geometry), canvas.geometry)
    _require_same_corners(geometry, canvas)
    flags = np.zeros(geometry.shape, np.uint16)
    for number, own in enumerate(marks()):
        flags[number] = own
    return canvas.from_stored(flags, geometry)


def _require_same_corners(geometry: "Geometry", canvas: Canvas) -> None:
    assert canvas.geometry
    apart = np.linalg.norm(geometry.corners - canvas.geometry.corners, axis=-1).max()
    if not apart <= TOLERANCE * min(canvas.spacing or [1]):
        raise OfAnotherScan(
            f"has another affine than its image: their corners lie up to {apart:.3g} mm apart. Save it with the "
            "image's orientation, spacing and origin."
        )


def _cropped(slices: Iterator[Flags], geometry: "Geometry", image: "Geometry") -> Flags:
    """Return a mask that covers a part of its image's grid, as that image is stored."""
    misfit = OfAnotherScan(
        f"has {_size_words(geometry)} voxels along the patient's axes, and its image {_size_words(image)}. "
        "Export it on that grid."
    )
    # An array that was cut and saved with the image's own affine no longer says where it lies.
    if np.linalg.norm(image.corners - geometry.origins[0], axis=-1).min() < _ROUNDING:
        raise misfit
    flags = np.zeros(image.shape, np.uint16)
    starts = []
    for origin, marks in zip(geometry.origins, slices, strict=True):
        matrix = on_grid(Plane(origin, geometry.steps[:, 1:]), marks.shape, image)
        if matrix is None or not lay(marks, matrix, flags):
            raise misfit
        starts.append(matrix[:, 0])
    if (np.abs(np.diff(starts, axis=0)).sum(axis=1) != 1).any():
        raise misfit
    return flags


def _size_words(geometry: "Geometry") -> str:
    return " × ".join(str(len(axis.edges) - 1) for axis in geometry.axes)


def _refuse_mixtures(matches: Mapping[Segment, Match], canvas: Canvas, structures: Structures) -> None:
    """Refuse files that would be joined into one structure though they may be of different things or frames."""
    for flags in {match.flags for match in matches.values()} - {0}:
        sharing = [segment for segment, match in matches.items() if match.flags == flags]
        if not all(matches[segment].is_named for segment in sharing):
            refuse_rivals(sharing, structures)
    plain = [(match.flags, segment.path) for segment, match in matches.items() if segment.number is None]
    if canvas.frames > 1 and len(dict(plain)) < len(plain):
        raise ImageError(
            f"{canvas.paths[0]} has {canvas.frames} frames and several masks, such as {plain[0][1]}, which do not say "
            "which frame they are of. Export the marked frames as single images."
        )


def _raster(content: bytes, path: str, match: Match, canvas: Canvas, structures: Structures) -> Flags:
    if canvas.geometry:
        raise NotReadable("is one image, and its image is a volume. Give a NIfTI, NRRD, MHA, SEG or RTSTRUCT file.")
    shape, frames = decode_to(lambda image: (image.pixels.shape[:2], image.frames), content, path)
    if shape != canvas.shape[1:] or frames > 1:
        sizes = [f"{width} × {height}" for height, width in (shape, canvas.shape[1:])]
        count = f"{frames} frames of " if frames > 1 else ""
        raise NotReadable(f"has {count}{sizes[0]} pixels, and its image {sizes[1]}. Export it in that size.")
    with Image.open(io.BytesIO(content)) as image:  # Decoding has just held it to the limits, but it scales the values.
        ImageOps.exif_transpose(image, in_place=True)
        is_by_number = match.is_by_value and not structures.has_colours
        if image.mode == "L" or image.mode.startswith(("I", "F")) or (image.mode == "P" and is_by_number):
            pixels = np.asarray(image)[..., None]
        else:
            colours = np.asarray(image.convert("RGBA"))
            pixels, alpha = colours[..., :3] * (colours[..., 3:] > 0), colours[..., 3:]
            pixels = alpha if not pixels.any() and alpha.min() < 255 else pixels  # Black ink on a clear sheet.
            if not match.is_by_value:
                pixels = _with_black_background(pixels, np.asarray(image) if image.mode == "P" else None)
        blur = _JPEG_NOISE if image.format in ("JPEG", "MPO") else 0
    table = structures.table() if match.is_by_value else _binary_table(pixels, match.flags, blur)
    return _flags_by_table(pixels, table, blur)[None]


def _with_black_background(pixels: NDArray[Any], indices: NDArray[Any] | None) -> NDArray[Any]:
    """Return a mask's colours, or its palette's indices if 0 is the background and the colours do not show that.

    A label map's background is index 0 in any colour. A program that saves space numbers the colours as it likes, and
    black is then the background. The image's border tells which of the two a file is.
    """
    is_black = np.asarray(~pixels.any(axis=2))
    if indices is None:
        if not is_black.any() and (pixels == pixels[0, 0]).all() and np.ptp(pixels[0, 0]) > 0:
            raise NotReadable(f"is of one colour throughout, which may be its background's. {_DECLARE}")
        return pixels
    is_zero = indices == 0
    if is_black.all() or (not is_black.any() and _fills_border(is_zero)):
        return indices[..., None]
    if (is_zero.any() and is_black[is_zero].all()) or _fills_border(is_black):
        return pixels
    if not is_zero.any() and not is_black.any():
        return indices[..., None]
    raise NotReadable(f"has a palette whose index 0 is not black, so its background is unclear. {_DECLARE}")


def _fills_border(inside: NDArray[np.bool_]) -> bool:
    return bool(np.concatenate([inside[0], inside[-1], inside[:, 0], inside[:, -1]]).mean() > 0.5)


def _require_one_way_up(mask: bytes, image: bytes, canvas: Canvas) -> None:
    """Refuse a mask that may be turned against its image.

    Some drawing tools turn an image upright, and others do not. Only the mask's size can tell which it was.
    """

    def turn(content: bytes) -> int:
        return 1 if is_dicom(content) else Image.open(io.BytesIO(content)).getexif().get(ExifTags.Base.Orientation) or 1

    own = turn(image)
    if own != turn(mask) and (own <= _LAST_WITHOUT_SWAP or canvas.shape[1] == canvas.shape[2]):
        raise NotReadable("has another EXIF rotation than its image, so it may be turned. Save both upright.")


def _flags_by_table(pixels: NDArray[np.generic], table: Mapping[tuple[int, ...], int], blur: int | None) -> Flags:
    """Return the flags, as rows × columns, of pixels that are rows × columns × 1 or 3.

    `blur` is how far a value may be off, or None if no edge can be blurred.
    """
    from scipy import ndimage

    known, flags = np.array(list(table), np.float32), np.array(list(table.values()), np.uint16)
    gaps = np.abs(known[:, None] - known).max(axis=2)[flags[:, None] != flags]
    is_blurred = blur is not None and gaps.min(initial=_APART) >= _APART
    if blur and not is_blurred:
        raise NotReadable("is a JPEG, which cannot keep values apart that lie so close. Save it as PNG.")
    found, undeclared = np.full(pixels.shape[:2], flags[0]), np.zeros(pixels.shape[:2], bool)
    for rows in bands(len(pixels), len(pixels[0])):
        inside = pixels[rows].any(axis=2)
        values = pixels[rows][inside].astype(np.float32)
        nearest, distance = np.zeros(len(values), np.intp), np.full(len(values), np.inf, np.float32)
        for place, colour in enumerate(known):
            own = np.abs(values - colour).max(axis=1, initial=0)
            nearest[own < distance], distance = place, np.minimum(own, distance)
        found[rows][inside], undeclared[rows][inside] = flags[nearest], distance > (blur or 1e-3)
    if is_blurred and undeclared.any() and (blur or _could_be_blur(pixels[undeclared], known)):
        at_an_edge = ndimage.maximum_filter(~undeclared & (found != flags[0]), _EDGE)
        undeclared = ndimage.minimum_filter(undeclared, _PLATEAU) | (undeclared & ~at_an_edge)
    if undeclared.any():
        beside = ", ".join(_colour_text(colour) for colour in known)
        raise _Undeclared(f"has the value {_colour_text(pixels[undeclared][0])} beside {beside:.200}.")
    return found


def _could_be_blur(values: NDArray[np.generic], known: NDArray[np.float32]) -> bool:
    """Return whether undeclared values are many and spread out, as labels such as 1, 2 and 3 are not.

    A palette may also have dithered a structure's colour into its nearest shades.
    """
    distinct = np.unique(values, axis=0).astype(np.float32)
    if np.ptp(distinct, axis=1).all() and np.abs(distinct - known[-1]).max() < _APART:
        return True
    return len(distinct) >= _MIN_BLURRED_VALUES and bool(np.abs(distinct - known[0]).max() > _JPEG_NOISE)


def _binary_table(pixels: NDArray[np.generic], flag: int, blur: int | None) -> dict[tuple[int, ...], int]:
    """Return the table for a mask without declared values.

    Black is the background, and the brightest value is the structure `flag`.
    """
    brightness = pixels.sum(axis=2, dtype=np.float32)
    top = brightness.max()
    if not top:
        return {(0, 0, 0): 0}
    brightest = np.median(pixels[brightness > top / 2], axis=0) if blur else pixels[brightness == top][0]
    return {(0, 0, 0): 0, tuple(np.broadcast_to(brightest, 3).tolist()): flag}


def _colour_text(colour: NDArray[np.generic]) -> str:
    values = colour.astype(float)
    return f"{values[0]:g}" if values.min() == values.max() else "#" + bytes(values.clip(0, 255).astype(np.uint8)).hex()
