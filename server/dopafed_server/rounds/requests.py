"""The requests that hospitals have not answered yet, and how long each has had.

A node answers one request after another, whichever study they belong to. So a request's own time begins when the
earlier ones to that node have been answered, or are overdue. A hospital that is busy with one study is then not late
for another.
"""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from flwr.app import Message
from flwr.serverapp import Grid

Connected = Callable[[], dict[int, str]]
"""A function that returns the hospital behind each connected node."""


@dataclass
class Request:
    """One message to one node."""

    node: int
    allowed: float
    """The seconds after which it is overdue."""
    sent: float = field(default_factory=time.monotonic)
    begun: float = field(default_factory=time.monotonic)
    seconds: float = 0.0
    """Its own time so far, or until it was answered."""
    reply: Message | None = None
    may_be_slow: bool = False
    """Whether `allowed` is only a guess, so that the node counts as busy with it even when it is overdue."""

    @property
    def is_overdue(self) -> bool:
        return self.reply is None and self.seconds > self.allowed


class Silence(NamedTuple):
    """How long a hospital has owed an answer."""

    seconds: float
    is_overdue: bool


class Requests:
    """Sends requests on a Flower Grid and collects their replies. The studies of one server share it."""

    def __init__(self, grid: Grid, connected: Connected) -> None:
        self.connected = connected
        self._grid = grid
        self._lock = threading.Lock()
        self._open: dict[str, Request] = {}
        """By the message's id, in the order of sending."""

    def send(self, message: Message, allowed: float) -> Request:
        """Send a message. Its reply appears in the request after a later `collect`."""
        with self._lock:
            request = Request(message.metadata.dst_node_id, allowed)
            (message_id,) = self._grid.push_messages([message])
            self._open[message_id] = request
        return request

    def collect(self) -> None:
        """Take the replies that have come, and bring each request's time up to date."""
        with self._lock:
            now, busy = time.monotonic(), set()
            for request in self._open.values():
                if request.node in busy:
                    request.begun = now
                request.seconds = now - request.begun
                if request.may_be_slow or not request.is_overdue:
                    busy.add(request.node)
            for reply in self._grid.pull_messages(list(self._open)) if self._open else ():
                self._open.pop(reply.metadata.reply_to_message_id).reply = reply

    def wait(self, is_over: Callable[[], bool]) -> None:
        """Collect replies until `is_over` holds. The pauses add about a twentieth to the wait."""
        start = time.monotonic()
        while True:
            self.collect()
            if is_over():
                return
            time.sleep(min(0.001 + (time.monotonic() - start) / 20, 0.25))

    def silences(self) -> dict[int, Silence]:
        """Return the age of the oldest open request of each node that has one."""
        with self._lock:
            now = time.monotonic()
            return {one.node: Silence(now - one.sent, one.is_overdue) for one in reversed(self._open.values())}
