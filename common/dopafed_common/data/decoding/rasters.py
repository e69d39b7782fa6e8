"""PNG, JPEG, TIFF, BMP and WebP."""

import io
import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, ImageOps

from dopafed_common.data.decoding.picture import Picture, by_depth, by_own_range
from dopafed_common.data.limits import NotReadable, check_pixels, too_many_pixels

warnings.filterwarnings("ignore", module=r"PIL\.")

# Pillow knows more, but some of its readers start other programs.
_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP")
_PNG_DEPTH = 24
_WHITE_IS_ZERO = 0
# For each EXIF orientation: whether rows and columns are swapped, and then the direction of each.
_UPRIGHT = {2: (0, 1, -1), 3: (0, -1, -1), 4: (0, -1, 1), 5: (1, 1, 1), 6: (1, 1, -1), 7: (1, -1, -1), 8: (1, -1, 1)}


def picture(content: bytes) -> Picture:
    try:
        opened = Image.open(io.BytesIO(content), formats=_FORMATS)
    except Image.UnidentifiedImageError:
        raise NotReadable("is not a PNG, JPEG, TIFF, BMP, WebP or DICOM image.") from None
    except Image.DecompressionBombError:
        raise too_many_pixels() from None
    with opened as image:
        check_pixels(image.height, image.width)
        tags = dict(getattr(image, "tag_v2", {}))
        depth = content[_PNG_DEPTH] if image.format == "PNG" else np.max(tags.get(ExifTags.Base.BitsPerSample, 8))
        if depth == 16 and image.mode in ("RGB", "RGBA"):
            pixels = _deep_colour(content, image, tags)
        else:
            ImageOps.exif_transpose(image, in_place=True)
            pixels = _deep_grey(image, tags) if image.mode.startswith(("I", "F")) else _eight_bits(image)
        return Picture(pixels.reshape(*pixels.shape[:2], -1), _frames(image))


def _frames(image: Image.Image) -> int:
    try:
        return int(getattr(image, "n_frames", 1))
    except Exception:  # A damaged later frame does not spoil the first.
        return 1


def _eight_bits(image: Image.Image) -> NDArray[np.float32]:
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        image = (
            ImageCms.profileToProfile(image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB")
            or image
        )
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    return by_depth(np.asarray(image if image.mode in ("L", "RGB") else image.convert("RGB")), 8)


def _deep_grey(image: Image.Image, tags: dict[int, Any]) -> NDArray[np.float32]:
    values = np.asarray(image)
    if image.mode == "I" and tags and np.max(tags.get(ExifTags.Base.SampleFormat, 1)) == 1:
        values = values.view(np.uint32)  # Pillow has only signed 32-bit integers.
    grey = by_own_range(values)
    return 1 - grey if tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO else grey


def _deep_colour(content: bytes, image: Image.Image, tags: dict[int, Any]) -> NDArray[np.float32]:
    """Pillow keeps only the upper byte of these, which leaves a 12-bit camera's picture nearly black."""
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
    return pixels * by_depth(values[..., -1:], 16) if is_straight_alpha else pixels
