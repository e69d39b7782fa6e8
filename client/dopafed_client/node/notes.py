"""What a node leaves with a server beside its answers: the keys that it trusts, and a sealed mark of its ledger."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

import grpc

from dopafed_client.boundary.marks import Mark
from dopafed_client.home.folder import NodeHome
from dopafed_client.home.sealing import Sealer
from dopafed_common.errors import UserError
from dopafed_common.identity.cards import NodeNote
from dopafed_common.wire.frames import NOTE, PROTOCOL, SERVICE

log = logging.getLogger(__name__)

_INTERVAL, _PATIENCE = 0.5, 20.0
# A mark that followed every entry would tell the server when a patient is excluded.
_MARK_INTERVAL = 60.0


def _sealer(home: NodeHome) -> Sealer:
    return Sealer(home.identity.private_bytes_raw(), "mark")


def heed_mark(home: NodeHome, sealed: str) -> None:
    """Compare the ledger with the mark that a server shows. A server can withhold a mark, and cannot make one."""
    if mark := Mark.read(_sealer(home).open(sealed) or b""):
        with closing(home.ledger()) as ledger:
            ledger.heed(mark)


@contextmanager
def leaving_notes(home: NodeHome, channel: grpc.Channel) -> Iterator[None]:
    """Leave a note at once, after each approval or change of trust, and once a minute. No round depends on it."""
    stop, call, sealer = threading.Event(), channel.unary_unary(f"/{SERVICE}/{NOTE}"), _sealer(home)

    def keep_up() -> None:
        told, due = None, 0.0
        # The session reports a damaged ledger. gRPC raises ValueError once the channel is closed.
        with suppress(UserError, OSError, ValueError), closing(home.ledger()) as ledger:
            while not stop.is_set():
                news = sorted(ledger.trusted().values()), ledger.next_approval()
                if news != told or time.monotonic() > due:
                    with suppress(grpc.RpcError):
                        note = NodeNote.of(news[0], sealer.seal(ledger.mark().encoded()))
                        call(note.encoded(), timeout=_PATIENCE, metadata=[PROTOCOL])
                        told, due = news, time.monotonic() + _MARK_INTERVAL
                stop.wait(_INTERVAL)

    threading.Thread(target=keep_up, daemon=True).start()
    try:
        yield
    finally:
        stop.set()
