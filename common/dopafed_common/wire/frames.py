"""The gRPC service, and messages of any size cut into frames for it."""

import io
from collections.abc import Callable, Iterable, Iterator

SERVICE = "dopafed.Federation"
ENROL = "Enrol"
RENEW = "Renew"
CHECK = "Check"
NOTE = "Note"
SESSION = "Session"
PROTOCOL = ("dopafed-protocol", "2")
"""Every call carries this as metadata."""
MARK = "dopafed-mark"
"""The metadata in which a session begins with the mark that the node last left."""

MAX_MESSAGE = 2**30
MAX_HEADER = 2**16
"""The bytes that a hospital's message may have beside its masked integers."""
_FRAME = 2**20

CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", 2 * _FRAME),
    # Often enough for a firewall that drops idle connections. gRPC has two settings for the wait for an answer.
    ("grpc.keepalive_time_ms", 15_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
)


class FrameError(Exception):
    """The peer broke the framing."""


def frames(message: bytes) -> Iterator[bytes]:
    """Cut a message into frames. The first starts with the message's length, in eight bytes."""
    yield len(message).to_bytes(8) + message[:_FRAME]
    for start in range(_FRAME, len(message), _FRAME):
        yield message[start : start + _FRAME]


def messages(incoming: Iterable[bytes], largest: Callable[[], int] = lambda: MAX_MESSAGE) -> Iterator[bytes]:
    """Join frames into messages again. Raise FrameError for one that has more bytes than `largest` returns."""
    source = iter(incoming)
    for first in source:
        length = int.from_bytes(first[:8])
        if len(first) < 8 or length > largest():
            raise FrameError("a message has no length, or is too long")
        parts = io.BytesIO()  # A list would take many times the message's size if a peer sent tiny frames.
        missing = length - parts.write(first[8:])
        while missing > 0:
            part = next(source, b"")
            if not part:
                raise FrameError("a message was cut short")
            missing -= parts.write(part)
        if missing:
            raise FrameError("a message is longer than it said")
        yield parts.getvalue()
