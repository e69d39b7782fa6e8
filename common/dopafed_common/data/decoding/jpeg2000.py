"""What the headers of a JPEG 2000 stream say of its size: ISO 15444-1, annex A."""

import struct
from collections.abc import Iterator

_START = b"\xff\x4f\xff\x51"
_MAX_BOXES = 64
_STYLE, _COMPONENT_STYLE, _TILE_PART, _DATA = 0xFF52, 0xFF53, 0xFF90, 0xFF93
# What OpenJPEG keeps for each component of a tile, and for a code block with its precinct.
_TILE_BYTES, _BLOCK_BYTES = 2**14, 2**10


def claimed_size(frame: bytes) -> tuple[int, int, int]:
    """Rows, columns and samples."""
    right, bottom, left, top, *_, samples = struct.unpack_from(">8IH", frame, _start(frame) + 8)
    return bottom - top, right - left, samples


def working_memory(frame: bytes) -> int:
    """A stream of a hundred bytes can cut a picture into millions of blocks, each of which the decoder sets up."""
    right, bottom, _, _, width, height, left, top, samples = struct.unpack_from(">8IH", frame, _start(frame) + 8)
    tiles = abs(-((left - right) // max(width, 1)) * -((top - bottom) // max(height, 1)))
    rows, columns, _ = claimed_size(frame)
    blocks = max((_blocks(min(height, rows), min(width, columns), *style) for style in set(_styles(frame))), default=0)
    return samples * (tiles * _TILE_BYTES + blocks * _BLOCK_BYTES)


def _start(frame: bytes) -> int:
    """Of the stream, which some devices wrap in the boxes of a JP2 file."""
    place = 0
    for _ in range(_MAX_BOXES):
        length, kind = struct.unpack_from(">I4s", frame, place)
        if kind == b"jp2c":
            place += 16 if length == 1 else 8
        if frame.startswith(_START, place):
            return place
        if kind == b"jp2h" and b"pclr" in frame[place : place + length]:
            raise ValueError("the compressed picture has a palette of its own")
        place += length
    raise ValueError("the compressed picture is not a JPEG 2000 stream")


def _styles(frame: bytes) -> Iterator[tuple[bool, bytes]]:
    """Each coding style in the main header and the tiles' headers: whether it lists precincts, and its parameters."""
    place, tile_end = _start(frame) + 2, 0
    while place + 4 <= len(frame):
        marker, length = struct.unpack_from(">HH", frame, place)
        body = frame[place + 4 : place + 2 + length]
        if marker in (_STYLE, _COMPONENT_STYLE):
            yield (bool(body[0] & 1), body[5:]) if marker == _STYLE else (bool(body[1] & 1), body[2:])
        elif marker == _TILE_PART:
            tile_end = place + int.from_bytes(body[2:6])
        elif marker == _DATA and tile_end <= place:  # The last part need not give its length.
            return
        place = tile_end if marker == _DATA else place + 2 + length


def _blocks(rows: int, columns: int, has_precincts: bool, parameters: bytes) -> int:
    """In one tile. A block is no larger than its precinct, and each resolution has half the sides of the next."""
    levels, block_width, block_height = parameters[:3]
    blocks = 0
    for resolution in range(min(levels, 32) + 1):
        precinct = parameters[5 + resolution] if has_precincts else 0xFF
        across, down = (
            min(block_width + 2, max((precinct & 15) - 1, 0)),
            min(block_height + 2, max(precinct // 16 - 1, 0)),
        )
        halved = levels - resolution
        blocks += ((columns >> halved + across) + 2) * ((rows >> halved + down) + 2)
    return blocks
