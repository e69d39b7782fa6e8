"""Decoding PNG, JPEG, TIFF, BMP and WebP.

Pillow reads the header, from which the memory is claimed, and then the pixels. Only colour of 16 bits goes through
imagecodecs. docs/reference/images.md says how each kind of pixel is scaled.
"""

import io
import warnings
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, ImageFile, ImageOps

from dopafed_common.data.decoding.pixels import DecodedImage, bands, by_depth, by_own_range, claim_image
from dopafed_common.data.limits import Allowance, MeteredFile, NotReadable, check_pixels, too_many_pixels

warnings.filterwarnings("ignore", module=r"PIL\.")

# Pillow knows more, but some of its readers start other programs.
_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP")
_PNG_DEPTH = 24
_WHITE_IS_ZERO = 0
_TIFF_ORDERS: dict[bytes, Literal["little", "big"]] = {b"II": "little", b"MM": "big"}
_TIFF_SLICES = 32997
_MAX_FRAMES_COUNTED = 100_000
# For each EXIF orientation: whether rows and columns are swapped, and then the direction of each.
_UPRIGHT = {2: (0, 1, -1), 3: (0, -1, -1), 4: (0, -1, 1), 5: (1, 1, 1), 6: (1, 1, -1), 7: (1, -1, -1), 8: (1, -1, 1)}


def open_raster(content: bytes, allowance: Allowance) -> ImageFile.ImageFile:
    """Read a raster file's header."""
    file = MeteredFile(content, allowance, is_parsed=content[:2] in _TIFF_ORDERS)
    try:
        opened = Image.open(file, formats=_FORMATS)
    except Image.UnidentifiedImageError:
        raise NotReadable("is not a PNG, JPEG, TIFF, BMP, WebP or DICOM image.") from None
    except Image.DecompressionBombError:
        raise too_many_pixels() from None
    file.allowance = None  # The header has been read, and the rest is claimed at once.
    return opened


def decode_raster(content: bytes, allowance: Allowance) -> DecodedImage:
    """Return the first frame of a raster file, upright and with its transparent parts black."""
    with open_raster(content, allowance) as image:
        check_pixels(image.height, image.width)
        tags = dict(getattr(image, "tag_v2", {}))
        depth = content[_PNG_DEPTH] if image.format == "PNG" else np.max(tags.get(ExifTags.Base.BitsPerSample, 8))
        is_deep_colour = depth == 16 and image.mode in ("RGB", "RGBA")
        allowance.claim(len(content) + (_tiff_buffer(tags, int(depth)) if tags else 0))
        claim_image(allowance, image.height, image.width, _bytes_per_pixel(image, tags, is_deep_colour))
        if is_deep_colour:
            pixels = _deep_colour(content, image, tags)
        else:
            ImageOps.exif_transpose(image, in_place=True)
            pixels = _deep_grey(image, tags) if image.mode.startswith(("I", "F")) else _eight_bits(image)
        frames = _tiff_frames(content) if tags else getattr(image, "n_frames", 1)
        return DecodedImage(pixels.reshape(*pixels.shape[:2], -1), frames)


def _bytes_per_pixel(image: ImageFile.ImageFile, tags: dict[int, Any], is_deep_colour: bool) -> int:
    """Return a pixel's bytes at the peak of decoding or resizing. Colour takes 4 in Pillow and 12 as floats."""
    if is_deep_colour:
        return 20 + 2 * max(4, tags.get(ExifTags.Base.SamplesPerPixel, 4)) * max(1, tags.get(_TIFF_SLICES, 1))
    if image.format == "WEBP" or image.get_format_mimetype() == "image/apng":  # Their decoders keep whole canvases.
        return 32
    if image.mode in ("CMYK", "I", "F") or image.info.get("progressive"):
        return 20
    return 9 if image.mode.startswith("I;16") or (image.mode == "L" and not image.has_transparency_data) else 16


def _tiff_buffer(tags: dict[int, Any], depth: int) -> int:
    """Return the bytes of a strip or tile, which libtiff unpacks at once. A tile may be far larger than the image."""
    height, width = tags[ExifTags.Base.ImageLength], tags[ExifTags.Base.ImageWidth]
    rows = tags.get(ExifTags.Base.TileLength) or min(tags.get(ExifTags.Base.RowsPerStrip) or height, height)
    pixel = max(4, tags.get(ExifTags.Base.SamplesPerPixel, 1) * depth // 8)
    return abs(int(rows) * int(tags.get(ExifTags.Base.TileWidth) or width)) * pixel


def _tiff_frames(content: bytes) -> int:
    """Count a TIFF file's frames by following the chain of directories.

    Pillow would parse each, in a time that grows with the square of the count.
    """
    order = _TIFF_ORDERS[content[:2]]
    is_big = int.from_bytes(content[2:4], order) == 43
    pointer, count, entry = (8, 8, 20) if is_big else (4, 2, 12)
    place, seen = pointer, set[int]()
    while len(seen) < _MAX_FRAMES_COUNTED:
        start = int.from_bytes(content[place : place + pointer], order)
        if not 0 < start < len(content) or start in seen:
            break
        seen.add(start)
        place = start + count + entry * int.from_bytes(content[start : start + count], order)
    return len(seen)


def _eight_bits(image: Image.Image) -> NDArray[np.float32]:
    profile = image.info.get("icc_profile")
    if image.mode == "CMYK" and profile:
        srgb = ImageCms.createProfile("sRGB")
        image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    parts = bands(image.height, image.width)
    if len(parts) == 1:
        return _on_black(image)
    is_grey = image.mode == "L" and not image.has_transparency_data
    pixels = np.empty((image.height, image.width) if is_grey else (image.height, image.width, 3), np.float32)
    for rows in parts:
        pixels[rows] = _on_black(image.crop((0, rows.start, image.width, rows.stop)))
    return pixels


def _on_black(image: Image.Image) -> NDArray[np.float32]:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    return by_depth(np.asarray(image if image.mode in ("L", "RGB") else image.convert("RGB")), 8)


def _deep_grey(image: Image.Image, tags: dict[int, Any]) -> NDArray[np.float32]:
    values = np.asarray(image)
    if image.mode == "I" and tags and np.max(tags.get(ExifTags.Base.SampleFormat, 1)) == 1:
        values = values.view(np.uint32)  # Pillow has only signed 32-bit integers.
    grey = by_own_range(values)
    if tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
        np.subtract(1, grey, out=grey)
    return grey


def _deep_colour(content: bytes, image: Image.Image, tags: dict[int, Any]) -> NDArray[np.float32]:
    """Return the pixels of an image with 16 bits in each colour.

    Pillow keeps only their upper byte, which leaves a 12-bit camera's image nearly black.
    """
    import imagecodecs

    Image.open(io.BytesIO(content), formats=_FORMATS).verify()  # imagecodecs only warns of a wrong checksum.
    values = imagecodecs.png_decode(content) if image.format == "PNG" else imagecodecs.tiff_decode(content)
    if tags.get(ExifTags.Base.PlanarConfiguration) == 2:
        values = np.moveaxis(values, 0, 2)
    swapped, rows, columns = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1), (0, 1, 1))
    values = (values.swapaxes(0, 1) if swapped else values)[::rows, ::columns]
    colours = values[..., : 3 if values.shape[2] > 2 else 1]
    if (colours == colours[..., :1]).all():
        pixels = by_own_range(colours[..., :1])
    else:  # The file does not say how many of its bits are used, so it is the fewest that a camera would have.
        pixels = by_depth(colours, next(bits for bits in (8, 10, 12, 16) if colours.max() < 2**bits))
    is_straight_alpha = image.mode == "RGBA" and tags.get(ExifTags.Base.ExtraSamples) != (1,)
    return np.multiply(pixels, by_depth(values[..., -1:], 16), out=pixels) if is_straight_alpha else pixels
