"""Who is ready for the next round.

The server offers the study to each hospital, and a signed key in reply means "ready". Asking is free, so it goes on
between rounds without holding them up. A hospital that lacks the public images is sent them here, one part after
another. One that fails a round is left out for a while, so that it cannot use up the study's rounds. One that always
answers just in time slows every round, and only a lower `--round-timeout` or `server revoke` helps against it.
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
from dopafed_common.privacy.stage import Stage
from dopafed_common.study.terms import Study
from dopafed_common.wire.messages import OFFER, POOL, PoolHeld, PoolPart, Refusal, pack, unpack
from dopafed_server.control import LiveRun
from dopafed_server.planning.own_images import VotingPool

log = logging.getLogger(__name__)

_FIRST_BACKOFF, _MAX_BACKOFF = 2.0, 600.0
_MIN_ALLOWANCE, _ALLOWANCE = 2, 0.05
# Each further bar is twice as long, so a hospital that never recovers costs about ten more rounds in a day.
_FIRST_BAR = 60.0


class Backoff:
    """How long each hospital that failed is left out."""

    def __init__(self) -> None:
        self._in_a_row: Counter[str] = Counter()
        self._in_stage: Counter[str] = Counter()
        self._until: dict[str, float] = {}
        self._barred_until: dict[str, float] = {}
        self._stage: Stage | None = None

    def enter(self, stage: Stage) -> None:
        """Note the current stage. A new one forgives the failures of the last."""
        if stage != self._stage:
            self._stage, self._in_stage, self._barred_until = stage, Counter(), {}

    def answered(self, name: str) -> None:
        """Note that a hospital answered a round."""
        self._in_a_row.pop(name, None)

    def failed(self, name: str) -> None:
        """Note that a hospital failed a round, and double its wait."""
        self._until[name] = time.monotonic() + min(_FIRST_BACKOFF * 2 ** self._in_a_row[name], _MAX_BACKOFF)
        self._in_a_row[name] = min(self._in_a_row[name] + 1, 16)
        self._in_stage[name] += 1
        allowance = max(_MIN_ALLOWANCE, _ALLOWANCE * (self._stage.rounds if self._stage else 0))
        excess = self._in_stage[name] - allowance
        if excess >= 0:
            self._barred_until[name] = time.monotonic() + _FIRST_BAR * 2 ** int(excess)

    def is_barred(self, name: str) -> bool:
        """Say whether a hospital has cost this stage all the rounds that one may, and must wait for another try."""
        return time.monotonic() < self._barred_until.get(name, 0)

    def may_ask(self, name: str) -> bool:
        """Say whether a hospital may be offered the study now."""
        return not self.is_barred(name) and time.monotonic() >= self._until.get(name, 0)


Connected = Callable[[], dict[int, str]]
"""A function that returns the hospital behind each connected node."""

# The offers to a hospital that is not ready grow rarer, since each takes time from its embedding.
_FIRST_OFFER_INTERVAL, _MAX_OFFER_INTERVAL, _OFFER_GROWTH = 0.25, 1.0, 1.05
_REPORT_INTERVAL = 2.0
_MAX_POOL_COPIES = 3


def why_not(reply: Message | None) -> str:
    """Say why a reply is of no use. The words are from a fixed list, since a hospital's own are never shown."""
    if reply is None:
        return "no answer in time"
    if reply.has_error() and reply.error.code in list(Refusal):
        return Refusal(reply.error.code).words
    return "bad answer"


class Attendance:
    """The hospitals of one study, and which of them are ready."""

    def __init__(self, grid: Grid, connected: Connected, study: Study, pool: VotingPool | None, live: LiveRun) -> None:
        self.backoff = Backoff()
        self._grid = grid
        self._connected = connected
        self._study = study
        self._pool = pool
        self._live = live
        self._ready: dict[int, SignedKey] = {}
        self._open_offers: dict[int, str] = {}
        self._next_offer: dict[str, float] = {}
        self._intervals: dict[str, float] = {}
        self._reasons: dict[str, str] = {}
        self._pool_sent: Counter[str] = Counter()
        self._nodes: dict[int, str] = {}

    def nodes(self) -> dict[int, str]:
        """Return the hospital's name for each connected node that belongs to the study."""
        self._nodes = {node: name for node, name in self._connected().items() if name in self._study.terms.hospitals}
        return self._nodes

    def wait_for_everyone(self, patience: float | None) -> None:
        """Wait until all hospitals that are not revoked are ready, or `patience` seconds have passed."""
        deadline = time.monotonic() + (float("inf") if patience is None else patience)
        self._wait(lambda: len(self._ready) >= self._expected() or time.monotonic() > deadline)

    def wait_for_quorum(self) -> dict[int, SignedKey] | None:
        """Wait for enough hospitals and return their keys by node, or None if the study is ended first."""
        self._wait(lambda: len(self._ready) >= self._study.terms.privacy.min_hospitals)
        if self._live.finish.is_set():
            return None
        return dict(sorted(self._ready.items(), key=lambda item: item[1].hospital))

    def wait_for_connections(self, patience: float) -> None:
        """Wait until all hospitals are connected, or `patience` seconds have passed."""
        deadline = time.monotonic() + patience
        while len(self.nodes()) < self._expected() and time.monotonic() < deadline:
            time.sleep(0.05)

    def settle(self, asked: dict[int, SignedKey], failed: dict[int, str]) -> None:
        """Leave out the hospitals that failed the last round. `failed` has the reason for each of their nodes."""
        for node, key in asked.items():
            if node in failed:
                del self._ready[node]
                self.backoff.failed(key.hospital)
                self._reasons[key.hospital] = failed[node]
            else:
                self.backoff.answered(key.hospital)

    def reasons(self) -> dict[str, str]:
        """Return for each hospital "ready", or why it is not. Another thread may call this."""
        connected, revoked = set(self._nodes.values()), self._live.revoked()
        ready = {key.hospital for key in self._ready.copy().values()}

        def reason(name: str) -> str:
            if name in revoked:
                return "revoked"
            if self.backoff.is_barred(name) or self._has_had_the_pool_enough(name):
                return "failed too often"
            if name not in connected:
                return "not connected"
            return "ready" if name in ready else self._reasons.get(name, "asked")

        return {name: reason(name) for name in self._study.terms.hospitals}

    def _expected(self) -> int:
        return len(self._study.terms.hospitals.keys() - self._live.revoked())

    def _wait(self, enough: Callable[[], bool]) -> None:
        reported, reported_at = "", time.monotonic()
        while True:
            self._poll()
            if enough() or self._live.finish.is_set():
                return
            if time.monotonic() > reported_at + _REPORT_INTERVAL:
                awaited = ", ".join(f"{name} ({why})" for name, why in self.reasons().items() if why != "ready")
                if awaited != reported:
                    log.info("Waiting for %s.", awaited)
                reported, reported_at = awaited, time.monotonic()
            time.sleep(0.05)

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
            is_idle = node not in self._ready and node not in self._open_offers
            if is_idle and now >= self._next_offer.get(name, now) and self.backoff.may_ask(name):
                self._ask(node, Message(pack(payload=self._study.document), node, OFFER))
                interval = self._intervals.get(name, _FIRST_OFFER_INTERVAL)
                self._next_offer[name] = now + interval
                self._intervals[name] = min(_OFFER_GROWTH * interval, _MAX_OFFER_INTERVAL)

    def _take(self, node: int, name: str, reply: Message) -> None:
        before, self._reasons[name] = self._reasons.get(name), why_not(reply)
        if reply.has_error():
            if reply.error.code in (Refusal.DECLINED, Refusal.OVER_THE_CAP) and before != self._reasons[name]:
                log.warning(
                    "%s answers: %s. To propose the study again without it, stop the server and add --without %s.",
                    *(name, self._reasons[name], name),
                )
            if reply.error.code == Refusal.NEEDS_PUBLIC_IMAGES:
                self._send_images(node, 0, [])
            return
        with suppress(UserError):
            header = unpack(reply.content)[0]
            if self._pool and reply.metadata.message_type == POOL:
                held = PoolHeld.checked(header, "The count").images
                self._reasons[name] = "receiving the public images"
                if held < self._pool.pin.images and not self._has_had_the_pool_enough(name):
                    files = self._pool.part(held)
                    self._pool_sent[name] += sum(map(len, files))
                    self._send_images(node, held, files)
                return
            key = SignedKey.checked(header, "The key")
            is_new = all(other.hospital != name for other in self._ready.values())
            if key.hospital == name and is_new and key.is_genuine(self._study):
                self._ready[node] = key
                del self._reasons[name]
                self._intervals.pop(name, None)

    def _has_had_the_pool_enough(self, name: str) -> bool:
        return self._pool is not None and self._pool_sent[name] > _MAX_POOL_COPIES * self._pool.pin.size

    def _send_images(self, node: int, first: int, files: list[bytes]) -> None:
        part = PoolPart(digest=self._study.digest, first=first, sizes=[len(file) for file in files])
        self._ask(node, Message(pack(part, b"".join(files)), node, POOL))

    def _ask(self, node: int, message: Message) -> None:
        (self._open_offers[node],) = self._grid.push_messages([message])
