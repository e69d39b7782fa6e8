"""The Flower Grid through which the ServerApp reaches hospitals.

Each connection is a `Link`, which Flower sees as a node with an id of its own. A request goes into the link's outbox,
from which the endpoint streams it, and stays unanswered until that very link delivers a reply. When a link ends, its
open requests are answered as unreachable, so nobody waits for a hospital that has gone.
"""

import queue
import secrets
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from flwr.app import Error, Message, RecordDict
from flwr.serverapp import Grid

from dopafed_common.wire import flower
from dopafed_common.wire.frames import MAX_HEADER
from dopafed_common.wire.messages import Refusal


@dataclass(frozen=True)
class Link:
    """One hospital's connection."""

    hospital: str
    on_end: Callable[[], object]
    node_id: int = field(default_factory=lambda: secrets.randbits(62) + flower.SERVER_NODE + 1)
    outbox: queue.SimpleQueue[Message | None] = field(default_factory=queue.SimpleQueue)
    """The requests to send. None ends the stream."""
    owed: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(0))
    """The number of requests that have had no reply."""


class StreamGrid(Grid):
    """A Grid over the hospitals' streams. Any thread may call it."""

    def __init__(self) -> None:
        self.largest_reply = MAX_HEADER
        self._run = flower.start_run(secrets.randbits(62) + 1)
        self._changed = threading.Condition()
        self._links: dict[int, Link] = {}
        self._unanswered: dict[str, Message] = {}
        self._replies: dict[str, Message] = {}

    def expect(self, numbers: int) -> None:
        """Allow replies of up to this many masked integers, or as many as another study needs."""
        with self._changed:
            self.largest_reply = max(self.largest_reply, 8 * numbers + MAX_HEADER)

    def attach(self, hospital: str, on_end: Callable[[], object] = lambda: None) -> Link:
        """Take a hospital's new connection, and end its old one."""
        link = Link(hospital, on_end)
        with self._changed:
            for old in [other for other in self._links.values() if other.hospital == hospital]:
                self.detach(old)
            self._links[link.node_id] = link
        return link

    def detach(self, link: Link) -> None:
        """End a connection, and fail its open requests."""
        with self._changed:
            if self._links.pop(link.node_id, None):
                link.on_end()
            link.outbox.put(None)
            for request in list(self._unanswered.values()):
                if request.metadata.dst_node_id == link.node_id:
                    self._settle(request, _unreachable(request))

    def deliver(self, link: Link, reply: Message) -> None:
        """Take a reply, if it answers an open request to that very connection."""
        with self._changed:
            request = self._unanswered.get(reply.metadata.reply_to_message_id)
            if request and request.metadata.dst_node_id == reply.metadata.src_node_id == link.node_id:
                self._settle(request, reply)

    def connected(self) -> dict[int, str]:
        """Return each node's hospital, as its certificate names it, by the node's id."""
        with self._changed:
            return {node_id: link.hospital for node_id, link in self._links.items()}

    def get_node_ids(self) -> Iterable[int]:
        return list(self.connected())

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        ids = []
        with self._changed:
            for message in messages:
                ids.append(secrets.token_hex(16))
                flower.set_message_id(message, ids[-1])
                self._unanswered[ids[-1]] = message
                link = self._links.get(message.metadata.dst_node_id)
                if link:
                    link.outbox.put(message)
                else:
                    self._settle(message, _unreachable(message))
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        with self._changed:
            return [self._replies.pop(message_id) for message_id in message_ids if message_id in self._replies]

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterable[Message]:
        ids = list(self.push_messages(messages))
        with self._changed:
            self._changed.wait_for(lambda: not any(message_id in self._unanswered for message_id in ids), timeout)
            for message_id in ids:
                self._unanswered.pop(message_id, None)
            return self.pull_messages(ids)

    def create_message(
        self, content: RecordDict, message_type: str, dst_node_id: int, group_id: str, ttl: float | None = None
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    @property
    def run(self) -> flower.Run:
        return self._run

    def set_run(self, run: flower.Run) -> None:
        self._run = run

    def _settle(self, request: Message, reply: Message) -> None:
        del self._unanswered[request.metadata.message_id]
        self._replies[request.metadata.message_id] = reply
        self._changed.notify_all()


def _unreachable(request: Message) -> Message:
    return Message(Error(int(Refusal.UNREACHABLE)), reply_to=request)
