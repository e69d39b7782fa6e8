"""Who is ready for the next round, and how long a round waits for them.

The server offers the study to each hospital, and a signed key in reply means "ready". Asking is free, so it goes on
between rounds without holding them up. A hospital that lacks the public images is sent them here, one part after
another. `delays` decides who is overdue, and who is left out so that it cannot use up the study's rounds or its time.
"""

import logging
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

from flwr.app import Message, RecordDict

from dopafed_common.errors import UserError
from dopafed_common.identity.keys import SignedKey
from dopafed_common.study.terms import Study
from dopafed_common.wire.messages import OFFER, POOL, ROUND, PoolHeld, PoolPart, Refusal, pack, unpack
from dopafed_server.control import LiveRun
from dopafed_server.planning.own_images import VotingPool
from dopafed_server.rounds.delays import Backoff, Limits, Pace
from dopafed_server.rounds.requests import Request, Requests

log = logging.getLogger(__name__)

# The offers to a hospital that is not ready grow rarer, since each takes time from its other work.
_FIRST_OFFER_INTERVAL, _OFFER_GROWTH = 0.25, 1.05
_MAX_INTERVAL_FOR_A_MACHINE, _MAX_INTERVAL_FOR_A_PERSON = 1.0, 10.0
_AWAIT_A_PERSON = {
    refusal.words
    for refusal in (Refusal.UNREAD, Refusal.NOT_APPROVED, Refusal.DECLINED, Refusal.OVER_THE_CAP, Refusal.CLOSED)
}
_READY_FOR = 30.0
"""A ready hospital that has not been heard for so many seconds is asked again, since it may have withdrawn."""
_ALLOWED = {OFFER: 30.0, POOL: 300.0}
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

    def __init__(
        self, requests: Requests, study: Study, pool: VotingPool | None, limits: Limits, live: LiveRun
    ) -> None:
        self._requests = requests
        self._study = study
        self._pool = pool
        self._limits = limits
        self._live = live
        self._backoff = Backoff(sum(stage.rounds for stage in study.terms.stages))
        self._pace = Pace(limits)
        self._quorum = study.terms.privacy.min_hospitals
        self._ready: dict[int, SignedKey] = {}
        self._open: dict[int, Request] = {}
        """Each node's offer, or the round that it did not answer in time. It is sent no other before it replies."""
        self._round: dict[int, Request] = {}
        self._has_answered: set[int] = set()
        self._next_offer: dict[int, float] = {}
        self._intervals: dict[str, float] = {}
        self._reasons: dict[str, str] = {}
        self._pool_sent: Counter[str] = Counter()
        self._nodes: dict[int, str] = {}

    def nodes(self) -> dict[int, str]:
        """Return the hospital's name for each connected node that belongs to the study."""
        hospitals = self._study.terms.hospitals
        self._nodes = {node: name for node, name in self._requests.connected().items() if name in hospitals}
        return self._nodes

    def wait_for_everyone(self, patience: float | None) -> None:
        """Wait until all hospitals that are not revoked are ready, or `patience` seconds have passed."""
        deadline = time.monotonic() + (float("inf") if patience is None else patience)
        self._wait(lambda: len(self._ready) >= self._expected() or time.monotonic() > deadline)

    def begin_stage(self) -> None:
        """Note that the next round is the first of a stage."""
        self._pace.forget()

    def wait_for_quorum(self) -> dict[int, SignedKey] | None:
        """Wait for enough hospitals and return their keys by node, or None if the study is ended first."""
        self._wait(lambda: len(self._ready) >= self._quorum)
        if self._live.finish.is_set():
            return None
        return dict(sorted(self._chosen().items(), key=lambda item: item[1].hospital))

    def ask_round(self, ready: dict[int, SignedKey], content: RecordDict) -> dict[int, Message | None]:
        """Send a round, and return each node's reply, or None if it was given up on.

        Giving up loses the round. So before the round's timeout, that is done only if the others can go on alone.
        """
        timeout = self._limits.round_timeout
        self._round = asked = {node: self._requests.send(Message(content, node, ROUND), timeout) for node in ready}
        for node, request in asked.items():
            request.may_be_slow = not self._pace.is_known(ready[node].hospital)

        def is_over() -> bool:
            answered, awaited = self._answered(ready), [node for node in asked if asked[node].reply is None]
            for node in awaited:
                asked[node].allowed = self._pace.allowed(ready[node].hospital, answered, node not in self._has_answered)
            if self._live.finish.is_set():
                return all(asked[node].is_overdue for node in awaited)
            may_give_up = len(answered) >= self._quorum
            return all(
                one.seconds > timeout or (may_give_up and one.is_overdue and not one.may_be_slow)
                for one in map(asked.__getitem__, awaited)
            )

        self._requests.wait(is_over)
        replies = {node: request.reply for node, request in asked.items()}
        missing = {node: asked[node] for node, reply in replies.items() if reply is None}
        self._pace.note(self._answered(ready), {ready[node].hospital: one.seconds for node, one in missing.items()})
        for request in missing.values():
            request.may_be_slow = False
        self._open |= missing
        self._round = {}
        return replies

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
                self._next_offer.pop(node, None)
                self._backoff.failed(key.hospital)
                self._reasons[key.hospital] = failed[node]
            else:
                self._has_answered.add(node)
                self._next_offer[node] = time.monotonic() + _READY_FOR
                self._backoff.answered(key.hospital)

    def reasons(self) -> dict[str, str]:
        """Return for each hospital "ready", or why it is not. Another thread may call this."""
        nodes, revoked = {name: node for node, name in self._nodes.items()}, self._live.revoked()
        awaited, chosen = self._open | self._round, self._chosen()

        def reason(name: str) -> str:
            node = nodes.get(name)
            if name in revoked:
                return "revoked"
            if self._backoff.is_barred(name) or self._has_had_the_pool_enough(name):
                return "failed too often"
            if node is None:
                return "not connected"
            if node in awaited and awaited[node].is_overdue:
                return "no answer in time"
            if node in chosen:
                return "ready"
            if node in self._ready:
                return "failed too often" if self._backoff.has_cost_its_share(name) else "resting"
            return self._reasons.get(name, "asked")

        return {name: reason(name) for name in self._study.terms.hospitals}

    def _chosen(self) -> dict[int, SignedKey]:
        """Return the ready hospitals, without those that have held up the others, unless the others need them."""
        ready = self._ready.copy()
        reliable = {
            node: key
            for node, key in ready.items()
            if not (self._backoff.has_cost_its_share(key.hospital) or self._pace.is_resting(key.hospital))
        }
        return reliable if len(reliable) >= self._quorum else ready

    def _answered(self, ready: dict[int, SignedKey]) -> dict[str, float]:
        """Return the seconds of each hospital that has answered the current round."""
        return {ready[node].hospital: one.seconds for node, one in self._round.items() if _has_content(one.reply)}

    def _expected(self) -> int:
        return len(self._study.terms.hospitals.keys() - self._live.revoked())

    def _wait(self, enough: Callable[[], bool]) -> None:
        start = time.monotonic()
        reported, reported_at = "", start
        while not self._live.finish.is_set():
            self._poll()
            if enough():
                return
            if time.monotonic() > reported_at + _REPORT_INTERVAL:
                awaited = ", ".join(f"{name} ({why})" for name, why in self.reasons().items() if why != "ready")
                if awaited != reported:
                    log.info("Waiting for %s.", awaited)
                reported, reported_at = awaited, time.monotonic()
            self._live.finish.wait(min(0.05 + (time.monotonic() - start) / 200, 1.0))

    def _poll(self) -> None:
        nodes = self.nodes()
        for node, key in list(self._ready.items()):
            if node not in nodes:
                log.warning("%s has disconnected.", key.hospital)
                del self._ready[node]
        self._requests.collect()
        for node, request in list(self._open.items()):
            if request.is_overdue:
                self._ready.pop(node, None)
            if request.reply:
                del self._open[node]
                if node in nodes and request.reply.metadata.message_type == ROUND:
                    self._pace.note_late(nodes[node], request.seconds)
                elif node in nodes:
                    self._take(node, nodes[node], request.reply)
        now = time.monotonic()
        for node, name in nodes.items():
            if node not in self._open and now >= self._next_offer.get(node, now) and self._backoff.may_ask(name):
                self._ask(node, OFFER, pack(payload=self._study.document))
                interval = self._intervals.get(name, _FIRST_OFFER_INTERVAL)
                self._next_offer[node] = now + interval
                awaits_a_person = self._reasons.get(name) in _AWAIT_A_PERSON
                longest = _MAX_INTERVAL_FOR_A_PERSON if awaits_a_person else _MAX_INTERVAL_FOR_A_MACHINE
                self._intervals[name] = min(_OFFER_GROWTH * interval, longest)

    def _take(self, node: int, name: str, reply: Message) -> None:
        self._ready.pop(node, None)
        before, self._reasons[name] = self._reasons.get(name), why_not(reply)
        if reply.has_error():
            if reply.error.code in (Refusal.DECLINED, Refusal.OVER_THE_CAP) and before != self._reasons[name]:
                log.warning(
                    "%s answers: %s. To go on without it, propose the study again with --without %s.",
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
                self._next_offer[node] = time.monotonic() + _READY_FOR

    def _has_had_the_pool_enough(self, name: str) -> bool:
        return self._pool is not None and self._pool_sent[name] > _MAX_POOL_COPIES * self._pool.pin.size

    def _send_images(self, node: int, first: int, files: list[bytes]) -> None:
        part = PoolPart(digest=self._study.digest, first=first, sizes=[len(file) for file in files])
        self._ask(node, POOL, pack(part, b"".join(files)))

    def _ask(self, node: int, kind: str, content: RecordDict) -> None:
        self._open[node] = self._requests.send(Message(content, node, kind), _ALLOWED[kind])


def _has_content(reply: Message | None) -> bool:
    return reply is not None and reply.has_content()
