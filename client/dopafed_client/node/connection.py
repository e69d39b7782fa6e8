"""A node's connection to one server: dial it, hand its messages to the ClientApp, and dial again when it drops.

Only a revocation ends this. Anything else may pass by itself: a clock is set right, or a file is restored. So the node
says why it waits, and reads its files again for every attempt.

A session begins with the mark of the ledger that the node last left with this server, which shows if the home has been
restored since. While the session lasts, `Notes` keeps that mark up to date.
"""

import logging
import queue
import random
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

import grpc
from flwr.app import Context, RecordDict
from flwr.clientapp import ClientApp

from dopafed_client.boundary.ledger import Ledger, Mark
from dopafed_client.home.credentials import REJOIN, is_no_answer, is_refusal, reason
from dopafed_client.home.folder import NodeHome
from dopafed_client.home.key_files import Sealer
from dopafed_client.node.join import renew_if_due
from dopafed_client.node.troubles import Line, Troubles
from dopafed_common.errors import UserError
from dopafed_common.identity.keys import NodeNote
from dopafed_common.wire import flower
from dopafed_common.wire.frames import MARK, NOTE, PROTOCOL, SERVICE, SESSION, FrameError, frames, messages

log = logging.getLogger(__name__)

_FIRST_WAIT, _MAX_WAIT = 0.25, 10.0
_RENEWAL_INTERVAL = 3600.0
_RENEWING = threading.Lock()
_NOTE_INTERVAL, _NOTE_TIMEOUT = 0.5, 20.0
# A mark that followed every entry would tell the server when a patient is excluded.
_MARK_INTERVAL = 60.0


class Revoked(UserError):
    """The one fault that a node does not wait out."""


class SessionEnd(NamedTuple):
    """How one attempt to serve a server has ended."""

    was_connected: bool
    trouble: str
    is_fault: bool
    """Whether somebody has to fix something. A server that is merely not running is no fault."""


def stay_connected(node: NodeHome, folder: Path, app: ClientApp, line: Line, troubles: Troubles) -> NoReturn:
    """Serve the server whose membership is in `folder` until it revokes this node, and then raise Revoked."""
    home, wait, last_trouble = None, _FIRST_WAIT, None
    while True:
        try:
            if home is None:
                home = node.facing(folder)
                threading.Thread(target=_keep_renewing, args=(home,), daemon=True).start()
            connected, trouble, is_fault = session(home, app, line)
        except Revoked as error:
            line.down(str(error), is_fault=True)
            raise
        except UserError as error:
            connected, trouble, is_fault = False, str(error), True
        line.down(trouble, is_fault=is_fault)
        if connected:
            wait, last_trouble = _FIRST_WAIT, None
            troubles.current.clear()  # Those that last are met again with the next connection.
        if trouble != last_trouble:
            server = home.membership.address if home else folder
            log.info("No connection to %s; will keep trying. (%s)", server, trouble)
        time.sleep(wait * random.uniform(0.5, 1))
        wait, last_trouble = min(2 * wait, _MAX_WAIT), trouble


def _keep_renewing(home: NodeHome) -> NoReturn:
    """Try a renewal every hour, since one connection can outlast a certificate."""
    while True:
        time.sleep(_RENEWAL_INTERVAL)
        _renew(home)


def _renew(home: NodeHome) -> None:
    try:
        with _RENEWING:
            home.membership = home.stored_membership()
            renew_if_due(home)
    except UserError:
        pass  # A session reports the credentials or the proxy that it cannot use.
    except OSError as error:
        log.warning("Could not keep a renewed certificate: %s", error)


def session(home: NodeHome, app: ClientApp, line: Line | None = None) -> SessionEnd:
    """Dial the server, and answer its requests with `app` until the connection ends."""
    _renew(home)
    line = line or Line()
    member, credentials = home.membership, home.credentials()
    # Only the server's clock decides whether the certificate has expired, so the node dials whatever its own says.
    out_of_date = credentials.out_of_date()
    replies: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()

    def outgoing() -> Iterator[bytes]:
        for reply in iter(replies.get, None):
            yield from frames(reply)

    context = Context(run_id=0, node_id=0, node_config={}, state=RecordDict(), run_config={})
    connected, notes = False, None
    with ExitStack() as stack, credentials.dial() as channel:
        try:
            call = channel.stream_stream(f"/{SERVICE}/{SESSION}")(outgoing(), metadata=[PROTOCOL])
            greeting = call.initial_metadata() or ()
            connected = PROTOCOL in greeting
            if connected:
                ledger = stack.enter_context(home.ledger())
                heed_mark(home, ledger, str(dict(greeting).get(MARK, "")))
                log.info("Connected to %s as %s.", member.address, member.hospital)
                notes = stack.enter_context(closing(Notes(home, ledger, channel)))
                line.up()
                if out_of_date:
                    log.warning("This machine's clock disagrees with the server's. The ledger's times depend on it.")
            for request in messages(call):
                line.note(is_answering=True)
                reply = app(flower.from_bytes(request), context)
                line.note(is_answering=False)
                if notes:  # The server may be gone once it has the reply.
                    notes.leave_if_due()
                replies.put(flower.to_bytes(reply))
        except grpc.RpcError as error:
            # A stream can end with the certificate that opened it, after that was renewed.
            if is_refusal(error) and member == home.membership:
                raise Revoked(f"The server refuses this node: {reason(error)} {REJOIN}") from None
            if out_of_date:
                return SessionEnd(connected, f"{out_of_date} {reason(error)}", is_fault=True)
            return SessionEnd(connected, reason(error), is_fault=not (connected or is_no_answer(error)))
        except (FrameError, ValueError):  # Flower raises ValueError for a kind of message that the app does not have.
            return SessionEnd(False, "the server sent something that is not a dopafed request", is_fault=True)
        finally:
            replies.put(None)
    return SessionEnd(connected, "the server closed the connection", is_fault=False)


def _sealer(home: NodeHome) -> Sealer:
    return Sealer(home.identity.private_bytes_raw(), "mark")


def heed_mark(home: NodeHome, ledger: Ledger, sealed: str) -> None:
    """Compare the ledger with the mark that a server shows. A server can withhold a mark, and cannot make one."""
    mark = Mark.read(_sealer(home).open(sealed) or b"")
    if mark:
        ledger.heed(mark)


class Notes:
    """What a node leaves with a server beside its answers: the keys that it trusts, and a sealed mark of its ledger.

    A note is due at once, when a study is approved, begun or closed, when trust changes, and once a minute.
    """

    def __init__(self, home: NodeHome, ledger: Ledger, channel: grpc.Channel) -> None:
        """Start leaving notes on a thread. Nothing else may use `ledger` until this is closed."""
        self._call = channel.unary_unary(f"/{SERVICE}/{NOTE}")
        self._sealer = _sealer(home)
        self._ledger = ledger
        self._lock = threading.Lock()
        self._is_closed = threading.Event()
        self._told: object = None
        self._due = 0.0
        threading.Thread(target=self._keep_up, daemon=True).start()

    def leave_if_due(self) -> None:
        """Leave a note if one is due. A failure is ignored, since no round depends on a note."""
        # The next request reports a damaged ledger, and a closed channel raises ValueError.
        with self._lock, suppress(UserError, OSError, ValueError, grpc.RpcError):
            if self._is_closed.is_set():
                return
            trusted = sorted(self._ledger.trusted().values())
            news = trusted, [(one.number, one.has_begun, one.closed) for one in self._ledger.accounts().values()]
            if news != self._told or time.monotonic() > self._due:
                note = NodeNote.of(trusted, self._sealer.seal(self._ledger.mark().encoded()))
                self._call(note.encoded(), timeout=_NOTE_TIMEOUT, metadata=[PROTOCOL])
                self._told, self._due = news, time.monotonic() + _MARK_INTERVAL

    def close(self) -> None:
        """Stop, and wait for a note that is under way, so that the ledger can be closed."""
        with self._lock:
            self._is_closed.set()

    def _keep_up(self) -> None:
        self.leave_if_due()
        while not self._is_closed.wait(_NOTE_INTERVAL):
            self.leave_if_due()
