"""Who is ready for the next round. Asking is free, so it goes on between rounds without holding them up.

A hospital that lacks the public images is sent them here, one part after another.
"""

import logging
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

from flwr.app import Message
from flwr.serverapp import Grid

from dopafed_common.errors import UserError
from dopafed_common.identity.keys import SignedKey
from dopafed_common.study.frozen import Study
from dopafed_common.wire.messages import OFFER, POOL, PoolHeld, PoolPart, Refusal, pack, unpack
from dopafed_server.voting_pool import VotingPool

log = logging.getLogger(__name__)

Connected = Callable[[], dict[int, str]]
"""Gives the hospital behind each connected node."""

_OFFER_INTERVAL = 0.25
_FIRST_BACKOFF, _LONGEST_BACKOFF = 2.0, 600.0
_REPORT_INTERVAL = 2.0


def why_not(reply: Message | None) -> str:
    """Why a reply is of no use, from a fixed list: a hospital's own words are never shown."""
    if reply is None:
        return "no answer in time"
    if reply.has_error() and reply.error.code in list(Refusal):
        return Refusal(reply.error.code).words
    return "bad answer"


class Attendance:
    def __init__(self, grid: Grid, connected: Connected, study: Study, pool: VotingPool | None = None) -> None:
        self._grid = grid
        self._connected = connected
        self._study = study
        self._pool = pool
        self._ready: dict[int, SignedKey] = {}
        self._open_offers: dict[int, str] = {}
        self._next_offer: dict[str, float] = {}
        self._reasons: dict[str, str] = {}
        self._failures: Counter[str] = Counter()

    def nodes(self) -> dict[int, str]:
        """The connected nodes that belong to the study's hospitals."""
        return {node: name for node, name in self._connected().items() if name in self._study.terms.hospitals}

    def wait_for(self, wanted: int, patience: float | None = None) -> dict[int, SignedKey]:
        """The ready hospitals, once there are `wanted` of them or `patience` seconds have passed."""
        started = reported_at = time.monotonic()
        reported = ""
        while True:
            self._poll()
            now = time.monotonic()
            if len(self._ready) >= wanted or (patience is not None and now > started + patience):
                return dict(sorted(self._ready.items(), key=lambda item: item[1].hospital))
            if now > reported_at + _REPORT_INTERVAL and (awaited := self._awaited()) != reported:
                log.info("Waiting for %s.", awaited)
                reported, reported_at = awaited, now
            time.sleep(0.05)

    def wait_for_connections(self, patience: float) -> None:
        deadline = time.monotonic() + patience
        while len(self.nodes()) < len(self._study.terms.hospitals) and time.monotonic() < deadline:
            time.sleep(0.05)

    def leave_out(self, node: int, reason: str) -> None:
        """Do without a hospital that failed, for twice as long each time."""
        name = self._ready.pop(node).hospital
        self._next_offer[name] = time.monotonic() + min(_FIRST_BACKOFF * 2 ** self._failures[name], _LONGEST_BACKOFF)
        self._failures[name] = min(self._failures[name] + 1, 16)
        self._reasons[name] = reason

    def _poll(self) -> None:
        nodes = self.nodes()
        for node, key in list(self._ready.items()):
            if node not in nodes:
                log.warning("%s has disconnected.", key.hospital)
                del self._ready[node]
        for node, message_id in list(self._open_offers.items()):
            for reply in self._grid.pull_messages([message_id]):
                del self._open_offers[node]
                if node in nodes:
                    self._take(node, nodes[node], reply)
        now = time.monotonic()
        for node, name in nodes.items():
            if node not in self._ready and node not in self._open_offers and now >= self._next_offer.get(name, now):
                offer = Message(pack(payload=self._study.document), node, OFFER)
                (self._open_offers[node],) = self._grid.push_messages([offer])
                self._next_offer[name] = now + _OFFER_INTERVAL

    def _take(self, node: int, name: str, reply: Message) -> None:
        self._reasons[name] = why_not(reply)
        if reply.has_error():
            if reply.error.code == Refusal.NEEDS_PUBLIC_IMAGES:
                self._send_images(node, 0, [])
            return
        with suppress(UserError):
            header = unpack(reply.content)[0]
            if self._pool and reply.metadata.message_type == POOL:
                held = PoolHeld.checked(header, "The count").images
                self._reasons[name] = "receiving the public images"
                if held < self._pool.pin.images:
                    self._send_images(node, held, self._pool.part(held))
                return
            key = SignedKey.checked(header, "The key")
            if key.hospital == name and key.is_genuine(self._study):
                self._ready[node] = key
                del self._reasons[name]

    def _send_images(self, node: int, first: int, files: list[bytes]) -> None:
        part = PoolPart(digest=self._study.digest, first=first, sizes=[len(file) for file in files])
        (self._open_offers[node],) = self._grid.push_messages([Message(pack(part, b"".join(files)), node, POOL)])

    def _awaited(self) -> str:
        connected, ready = set(self.nodes().values()), {key.hospital for key in self._ready.values()}
        return ", ".join(
            f"{name} ({self._reasons.get(name, 'asked') if name in connected else 'not connected'})"
            for name in self._study.terms.hospitals
            if name not in ready
        )
