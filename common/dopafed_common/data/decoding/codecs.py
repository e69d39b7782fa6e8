"""A pydicom decoder plug-in on imagecodecs.

Of pydicom's own, the two that read lossless JPEG are under the GPL or end the process on a damaged file, and those for
JPEG-LS and JPEG 2000 hold Python's lock, so that only one thread could decode.
"""

import itertools
import re
import struct

import imagecodecs
import numpy as np
from pydicom import uid
from pydicom.pixels import get_decoder
from pydicom.pixels.decoders.base import DecodeRunner

from dopafed_common.data.decoding import jpeg2000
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


def is_available(syntax: str) -> bool:
    return syntax in DECODER_DEPENDENCIES


def plug_in_for(syntax: str) -> str:
    """Named, so that a picture does not depend on which other plug-ins a machine has."""
    return _LABEL if is_available(syntax) else "pydicom" if syntax == uid.RLELossless else ""


def working_memory(frame: bytes, syntax: str, shape: tuple[int, int, int]) -> int:
    """What a decoder takes beyond the picture, for the way in which the frame is cut up."""
    if syntax == uid.RLELossless:
        _check_runs(frame, pixels := shape[0] * shape[1])
        return 2 * pixels
    # A stream of another size than `shape` is never decoded.
    return jpeg2000.working_memory(frame) if syntax in _JPEG_2000 and jpeg2000.claimed_size(frame) == shape else 0


def says_ycbcr(frame: bytes, syntax: str) -> bool:
    """Whether Adobe's marker says so of a JPEG stream. Viewers believe it over the header, as pydicom does JFIF's."""
    return syntax in _JPEG and bool(_ADOBE_YCBCR.search(frame.partition(_START_OF_SCAN)[0]))


def _check_runs(frame: bytes, pixels: int) -> None:
    """pydicom unpacks a segment whole, to as much as 64 times its size, before it compares that with the picture."""
    count, *starts = struct.unpack_from("<16L", frame)
    for start, end in itertools.pairwise([*starts[:count], len(frame)]):
        if 64 * (end - start) > (room := 2 * pixels + 2**20):
            try:
                # The bytes that are added mean nothing, and complete a last run that is only padding.
                imagecodecs.packbits_decode(frame[start:end] + b"\x80" * 128, out=room)
            except imagecodecs.PackbitsError:
                raise NotReadable("unpacks to far more than its header says. Export it again.") from None


def decode_frame(frame: bytes, runner: DecodeRunner) -> bytes:
    if _END_OF_IMAGE not in frame.rstrip(b"\0")[-64:]:  # The libraries would fill the rest with grey.
        raise ValueError("the compressed picture is cut short")
    # The limit on pixels was tried on the header, and a library takes memory for whatever size the stream claims.
    if _claimed_size(frame, runner.transfer_syntax) != (runner.rows, runner.columns, runner.samples_per_pixel):
        raise ValueError("the compressed picture is not of the size that the header says")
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
    """Rows, columns and samples: from JPEG 2000's SIZ segment, or from the others' start of frame."""
    if syntax in _JPEG_2000:
        return jpeg2000.claimed_size(frame)
    place = frame.index(b"\xff\xd8") + 2
    while (marker := frame[(place := frame.index(b"\xff", place)) + 1]) not in _START_OF_FRAME:
        place += 1 if marker in _WITHOUT_LENGTH else 2 + int.from_bytes(frame[place + 2 : place + 4])
    return struct.unpack_from(">HHB", frame, place + 5)


for _syntax in DECODER_DEPENDENCIES:
    get_decoder(_syntax).add_plugin(_LABEL, (__name__, decode_frame.__name__))
