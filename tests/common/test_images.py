import os
import struct
import threading
import zlib

import imagecodecs
import numpy as np
import pytest
from PIL import Image

from dopafed import UserError, load_image
from dopafed_common.data.images import as_png, decode, pixel_hash
from dopafed_common.data.parallel import in_parallel

RAMP = np.linspace(0, 1, 48).reshape(6, 8)
GREY = Image.fromarray(np.rint(RAMP * 255).astype(np.uint8))
COLOURS = np.stack([RAMP, 1 - RAMP, RAMP[::-1]], axis=2)
DEEP = (100 + RAMP * 4000).astype(np.uint16)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "picture"


def assert_shows(path, expected, within=0.003):
    loaded = load_image(path)
    assert (loaded.shape, loaded.dtype) == ((6, 8, 3), np.float32)
    assert np.abs(loaded - expected.reshape(6, 8, -1)).max() < within


def chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


@pytest.mark.parametrize(
    ("kind", "mode"),
    [("PNG", mode) for mode in ("L", "LA", "RGB", "RGBA", "P")]
    + [("TIFF", "CMYK"), ("JPEG", "CMYK"), ("JPEG", "L"), ("BMP", "P"), ("WEBP", "RGB"), ("TIFF", "F"), ("TIFF", "I")],
)
def test_one_picture_loads_alike_in_every_form(path, kind, mode):
    GREY.convert(mode).save(path, kind, **{"JPEG": {"quality": 100}, "WEBP": {"lossless": True}}.get(kind, {}))
    assert_shows(path, RAMP, 0.01 if kind == "JPEG" else 0.003)


@pytest.mark.parametrize("encode", [imagecodecs.png_encode, imagecodecs.tiff_encode])
@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (DEEP, RAMP),
        (np.stack([DEEP] * 3, axis=2), RAMP),
        (np.rint(COLOURS * 4095).astype(np.uint16), COLOURS),
        (np.rint(np.dstack([COLOURS, RAMP]) * 65535).astype(np.uint16), COLOURS * RAMP[..., None]),
    ],
)
def test_sixteen_bits_are_all_used(path, encode, values, expected):
    options = {"photometric": "rgb"} if encode is imagecodecs.tiff_encode and values.ndim == 3 else {}
    path.write_bytes(encode(values, **options | ({"extrasample": 2} if options and values.shape[2] == 4 else {})))
    assert_shows(path, expected, 0.001)


def test_deep_grey_with_alpha_or_with_white_as_zero(path):
    path.write_bytes(imagecodecs.png_encode(np.dstack([DEEP, np.full_like(DEEP, 65535)])))
    assert_shows(path, RAMP)
    path.write_bytes(imagecodecs.tiff_encode(DEEP, photometric="miniswhite"))
    assert_shows(path, 1 - RAMP)
    path.write_bytes(imagecodecs.tiff_encode((RAMP * 4e9).astype(np.uint32)))
    assert_shows(path, RAMP)


@pytest.mark.parametrize(
    ("orientation", "stored"),
    list(
        enumerate(
            ["FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_90", "TRANSVERSE", "ROTATE_270"],
            2,
        )
    ),
)
def test_every_exif_orientation_comes_upright(path, orientation, stored):
    image, exif = GREY.transpose(Image.Transpose[stored]), Image.Exif()
    exif[0x0112] = orientation
    for kind in ("PNG", "TIFF"):
        image.save(path, kind, exif=exif)
        assert_shows(path, RAMP)
    deep = imagecodecs.png_encode(np.asarray(image.convert("RGB")).astype(np.uint16) * 257)
    path.write_bytes(deep[:33] + chunk(b"eXIf", exif.tobytes()[6:]) + deep[33:])
    assert_shows(path, RAMP)


def test_a_file_that_is_cut_short_is_named(cells, tmp_path):
    (tmp_path / "cut.png").write_bytes(next((cells / "images").iterdir()).read_bytes()[:200])
    with pytest.raises(UserError, match=r"cut\.png cannot be decoded"):
        load_image(tmp_path / "cut.png")


def test_a_deep_png_with_a_wrong_checksum_is_refused(path):
    content = bytearray(imagecodecs.png_encode(np.stack([DEEP] * 3, axis=2), level=0))
    content[-40] ^= 1
    path.write_bytes(content)
    with pytest.raises(UserError, match="cannot be decoded"):
        load_image(path)


def test_the_limits_refuse_from_the_header_alone(path):
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 14000, 13000, 8, 0, 0, 0, 0))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", b""))
    with pytest.raises(UserError, match="more than the limit of 178,956,970 pixels"):
        load_image(path)
    os.truncate(path, 2**30 + 1)
    with pytest.raises(UserError, match="larger than the limit of 1 GiB"):
        load_image(path)
    os.mkfifo(pipe := path.with_name("pipe"))
    with pytest.raises(UserError, match="not an ordinary file"):
        load_image(pipe)


def test_a_picture_keeps_its_hash_across_formats_and_its_greys_as_png(path):
    hashes = set()
    for kind, mode in (("PNG", "L"), ("BMP", "RGB"), ("TIFF", "RGBA")):
        GREY.convert(mode).save(path, kind)
        hashes.add(pixel_hash(decode(path.read_bytes(), "").pixels))
    assert len(hashes) == 1
    for pixels, within in ((RAMP[..., None], 1e-5), (0.2 + RAMP[..., None] / 2, 0.002), (COLOURS, 0.002)):
        assert np.abs(decode(as_png(pixels.astype(np.float32)), "").pixels - pixels).max() < within


def test_jobs_run_side_by_side_in_order_and_are_not_read_far_ahead():
    meeting, given = threading.Barrier(2, timeout=30), []

    def jobs():
        for number in range(1000):
            given.append(number)
            yield 2**20, lambda number=number: (number < 2 and meeting.wait(), number)[1]

    for done, result in enumerate(in_parallel(jobs(), threads=2)):
        assert result == done > len(given) - 12
    assert done == 999
