"""A pydicom decoder plug-in on imagecodecs, and what a compressed frame says of its own size.

Of pydicom's own plug-ins, the two that read lossless JPEG are under the GPL or end the process on a damaged file, and
those for JPEG-LS and JPEG 2000 hold Python's lock, so that only one thread could decode.

A library takes memory for whatever a stream claims, so each stream's headers are read here first. Those of JPEG 2000
are described in ISO 15444-1, annex A.
"""

import itertools
import re
import struct
from collections.abc import Iterator

import imagecodecs
import numpy as np
from pydicom import uid
from pydicom.pixels import get_decoder
from pydicom.pixels.decoders.base import DecodeRunner

from dopafed_common.data.limits import NotReadable

_LABEL = "dopafed"
_JPEG = [uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1]
_JPEG_LS = [uid.JPEGLSLossless, uid.JPEGLSNearLossless]
_JPEG_2000 = [uid.JPEG2000Lossless, uid.JPEG2000, uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K]
_END_OF_IMAGE, _START_OF_SCAN = b"\xff\xd9", b"\xff\xda"
_ADOBE_YCBCR = re.compile(rb"\xff\xee\x00\x0eAdobe.{6}\x01", re.DOTALL)
_START_OF_FRAME = {0xC0, 0xC1, 0xC2, 0xC3, 0xC9, 0xCA, 0xCB, 0xF7}
# A fill byte, a stuffed zero, the restarts, and the second start of image with which a SPIFF header ends.
_WITHOUT_LENGTH = {0xFF, 0x00, 0x01, *range(0xD0, 0xD9)}

DECODER_DEPENDENCIES = dict.fromkeys(_JPEG + _JPEG_LS + _JPEG_2000, ("imagecodecs",))

_J2K_START = b"\xff\x4f\xff\x51"
_MAX_BOXES = 64
_STYLE, _COMPONENT_STYLE, _TILE_PART, _DATA = 0xFF52, 0xFF53, 0xFF90, 0xFF93
# What OpenJPEG keeps for each component of a tile, and for a code block with its precinct.
_TILE_BYTES, _BLOCK_BYTES = 2**14, 2**10


def is_available(syntax: str) -> bool:
    """Return whether this plug-in decodes a transfer syntax. pydicom calls this."""
    return syntax in DECODER_DEPENDENCIES


def plug_in_for(syntax: str) -> str:
    """Return the name of the plug-in to use, so that an image does not depend on which others a machine has."""
    if is_available(syntax):
        return _LABEL
    return "pydicom" if syntax == uid.RLELossless else ""


def working_memory(frame: bytes, syntax: str, shape: tuple[int, int, int]) -> int:
    """Return the bytes that a decoder takes beyond the image. `shape` is rows, columns and samples."""
    if syntax == uid.RLELossless:
        pixels = shape[0] * shape[1]
        _check_runs(frame, pixels)
        return 2 * pixels
    # A stream of another size than `shape` is never decoded.
    return _j2k_memory(frame) if syntax in _JPEG_2000 and _j2k_size(frame) == shape else 0


def says_ycbcr(frame: bytes, syntax: str) -> bool:
    """Return whether Adobe's marker says that a JPEG stream is YCbCr.

    Viewers believe it over the DICOM header, as pydicom does JFIF's marker.
    """
    return syntax in _JPEG and bool(_ADOBE_YCBCR.search(frame.partition(_START_OF_SCAN)[0]))


def _check_runs(frame: bytes, pixels: int) -> None:
    """Refuse an RLE frame that unpacks to far more than its pixels.

    pydicom unpacks a segment whole, to as much as 64 times its size, before it compares that with the image.
    """
    count, *starts = struct.unpack_from("<16L", frame)
    room = 2 * pixels + 2**20
    for start, end in itertools.pairwise([*starts[:count], len(frame)]):
        if 64 * (end - start) > room:
            try:
                # The bytes that are added mean nothing, and complete a last run that is only padding.
                imagecodecs.packbits_decode(frame[start:end] + b"\x80" * 128, out=room)
            except imagecodecs.PackbitsError:
                raise NotReadable("unpacks to far more than its header says. Export it again.") from None


def decode_frame(frame: bytes, runner: DecodeRunner) -> bytes:
    """Return the samples of one compressed frame. pydicom calls this."""
    if _END_OF_IMAGE not in frame.rstrip(b"\0")[-64:]:  # The libraries would fill the rest with grey.
        raise ValueError("the compressed image is cut short")
    # The limit on pixels was tried on the header, and a library takes memory for whatever size the stream claims.
    if _claimed_size(frame, runner.transfer_syntax) != (runner.rows, runner.columns, runner.samples_per_pixel):
        raise ValueError("the compressed image is not of the size that the header says")
    if runner.transfer_syntax in _JPEG:
        # Naming one colour space twice leaves the samples as they are, for pydicom to convert by the header.
        space = "RGB" if runner.samples_per_pixel == 3 else None
        values = imagecodecs.jpeg_decode(frame, colorspace=space, outcolorspace=space)
    elif runner.transfer_syntax in _JPEG_LS:
        values = imagecodecs.jpegls_decode(frame)
    else:
        values = imagecodecs.jpeg2k_decode(frame)
        if runner.photometric_interpretation in ("YBR_ICT", "YBR_RCT"):
            runner.set_option("photometric_interpretation", "RGB")
    runner.set_option("planar_configuration", 0)
    runner.set_option("bits_allocated", 8 * values.itemsize)
    return np.ascontiguousarray(values).tobytes()


def _claimed_size(frame: bytes, syntax: str) -> tuple[int, ...]:
    """Return the rows, columns and samples that a compressed frame says it has."""
    if syntax in _JPEG_2000:
        return _j2k_size(frame)
    place = frame.index(b"\xff\xd8") + 2
    while True:
        place = frame.index(b"\xff", place)
        marker = frame[place + 1]
        if marker in _START_OF_FRAME:
            return struct.unpack_from(">HHB", frame, place + 5)
        place += 1 if marker in _WITHOUT_LENGTH else 2 + int.from_bytes(frame[place + 2 : place + 4])


def _j2k_size(frame: bytes) -> tuple[int, int, int]:
    """Return the rows, columns and samples in a JPEG 2000 stream's SIZ segment."""
    right, bottom, left, top, *_, samples = struct.unpack_from(">8IH", frame, _j2k_start(frame) + 8)
    return bottom - top, right - left, samples


def _j2k_memory(frame: bytes) -> int:
    """Return the bytes that OpenJPEG takes for a stream's tiles and blocks.

    A stream of a hundred bytes can cut an image into millions of blocks, each of which the decoder sets up.
    """
    right, bottom, _, _, width, height, left, top, samples = struct.unpack_from(">8IH", frame, _j2k_start(frame) + 8)
    tiles = abs(-((left - right) // max(width, 1)) * -((top - bottom) // max(height, 1)))
    rows, columns, _ = _j2k_size(frame)
    by_style = (_j2k_blocks(min(height, rows), min(width, columns), *style) for style in set(_j2k_styles(frame)))
    return samples * (tiles * _TILE_BYTES + max(by_style, default=0) * _BLOCK_BYTES)


def _j2k_start(frame: bytes) -> int:
    """Return where the stream starts. Some devices wrap it in the boxes of a JP2 file."""
    place = 0
    for _ in range(_MAX_BOXES):
        length, kind = struct.unpack_from(">I4s", frame, place)
        if kind == b"jp2c":
            place += 16 if length == 1 else 8
        if frame.startswith(_J2K_START, place):
            return place
        if kind == b"jp2h" and b"pclr" in frame[place : place + length]:
            raise ValueError("the compressed image has a palette of its own")
        place += length
    raise ValueError("the compressed image is not a JPEG 2000 stream")


def _j2k_styles(frame: bytes) -> Iterator[tuple[bool, bytes]]:
    """Yield each coding style in the main and the tiles' headers: whether it lists precincts, and its parameters."""
    place, tile_end = _j2k_start(frame) + 2, 0
    while place + 4 <= len(frame):
        marker, length = struct.unpack_from(">HH", frame, place)
        body = frame[place + 4 : place + 2 + length]
        if marker == _STYLE:
            yield bool(body[0] & 1), body[5:]
        elif marker == _COMPONENT_STYLE:
            yield bool(body[1] & 1), body[2:]
        elif marker == _TILE_PART:
            tile_end = place + int.from_bytes(body[2:6])
        elif marker == _DATA and tile_end <= place:  # The last part need not give its length.
            return
        place = tile_end if marker == _DATA else place + 2 + length


def _j2k_blocks(rows: int, columns: int, has_precincts: bool, parameters: bytes) -> int:
    """Return the number of code blocks in one tile.

    A block is no larger than its precinct, and each resolution has half the sides of the next.
    """
    levels, block_width, block_height = parameters[:3]
    blocks = 0
    for resolution in range(min(levels, 32) + 1):
        precinct = parameters[5 + resolution] if has_precincts else 0xFF
        across = min(block_width + 2, max((precinct & 15) - 1, 0))
        down = min(block_height + 2, max(precinct // 16 - 1, 0))
        halved = levels - resolution
        blocks += ((columns >> halved + across) + 2) * ((rows >> halved + down) + 2)
    return blocks


for _syntax in DECODER_DEPENDENCIES:
    get_decoder(_syntax).add_plugin(_LABEL, (__name__, decode_frame.__name__))
