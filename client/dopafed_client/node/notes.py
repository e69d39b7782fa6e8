"""What a node leaves with a server beside its answers: the keys that it trusts, and a sealed mark of its ledger."""

import threading
import time
from contextlib import closing, suppress

import grpc

from dopafed_client.boundary.ledger import Mark
from dopafed_client.home.folder import NodeHome
from dopafed_client.home.key_files import Sealer
from dopafed_common.errors import UserError
from dopafed_common.identity.cards import NodeNote
from dopafed_common.wire.frames import NOTE, PROTOCOL, SERVICE

_INTERVAL, _PATIENCE = 0.5, 20.0
# A mark that followed every entry would tell the server when a patient is excluded.
_MARK_INTERVAL = 60.0


def _sealer(home: NodeHome) -> Sealer:
    return Sealer(home.identity.private_bytes_raw(), "mark")


def heed_mark(home: NodeHome, sealed: str) -> None:
    """Compare the ledger with the mark that a server shows. A server can withhold a mark, and cannot make one."""
    mark = Mark.read(_sealer(home).open(sealed) or b"")
    if mark:
        with closing(home.ledger()) as ledger:
            ledger.heed(mark)


class Notes:
    """A note is due at once, when a study is approved, begun or closed, when trust changes, and once a minute."""

    def __init__(self, home: NodeHome, channel: grpc.Channel) -> None:
        self._call, self._sealer = channel.unary_unary(f"/{SERVICE}/{NOTE}"), _sealer(home)
        self._ledger = home.ledger()
        self._lock, self._is_closed = threading.Lock(), threading.Event()
        self._told: object = None
        self._due = 0.0
        threading.Thread(target=self._keep_up, daemon=True).start()

    def leave_if_due(self) -> None:
        """No round depends on it. A request reports a damaged ledger, and a closed channel raises ValueError."""
        with self._lock, suppress(UserError, OSError, ValueError, grpc.RpcError):
            if self._is_closed.is_set():
                return
            trusted = sorted(self._ledger.trusted().values())
            news = trusted, [(one.number, one.has_begun, one.closed) for one in self._ledger.accounts().values()]
            if news != self._told or time.monotonic() > self._due:
                note = NodeNote.of(trusted, self._sealer.seal(self._ledger.mark().encoded()))
                self._call(note.encoded(), timeout=_PATIENCE, metadata=[PROTOCOL])
                self._told, self._due = news, time.monotonic() + _MARK_INTERVAL

    def close(self) -> None:
        self._is_closed.set()
        with self._lock:
            self._ledger.close()

    def _keep_up(self) -> None:
        self.leave_if_due()
        while not self._is_closed.wait(_INTERVAL):
            self.leave_if_due()
