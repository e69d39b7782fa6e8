"""The server's one port, which serves gRPC over mutual TLS.

Every caller shows a certificate: an invitation's to enrol, or a hospital's for a session. TLS shows that this server's
authority has signed it, and the registry says whether it still counts. A session has two threads. gRPC's own streams
the link's requests to the hospital, and a second gives its replies to the grid. A further thread watches the registry,
and ends the sessions of hospitals that have been revoked.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import version

import grpc

from dopafed_common.errors import UserError
from dopafed_common.identity.keys import Enrolment, NodeNote
from dopafed_common.storage import StoredFileError
from dopafed_common.study.plan import MAX_HOSPITALS
from dopafed_common.wire import flower
from dopafed_common.wire import frames as wire
from dopafed_common.wire.frames import PROTOCOL, FrameError, frames, messages
from dopafed_server.enrolment.authority import Holder, Role
from dopafed_server.enrolment.home import ServerHome
from dopafed_server.enrolment.registry import UnwelcomeError
from dopafed_server.transport.grid import Link, StreamGrid

log = logging.getLogger(__name__)

_MAX_CALLS = 2 * MAX_HOSPITALS
_MAX_CALLS_EACH = 8
_OPTIONS = (
    *wire.CHANNEL_OPTIONS,
    ("grpc.so_reuseport", 0),
    ("grpc.max_concurrent_streams", 4),
    ("grpc.server_handshake_timeout_ms", 20_000),
    ("grpc.max_connection_idle_ms", 60_000),
)
_MEMBERSHIP_INTERVAL = 0.5
# How long a stream that is over has to carry its last words.
_GRACE = 2.0
_REQUEST_DEADLINE = 20.0
_OTHER_PROTOCOL = (
    f"The node speaks another protocol than the server, which has dopafed {version('dopafed')} and protocol "
    f"{PROTOCOL[1]}. Upgrade whichever is older. `dopafed --version` shows what is installed."
)
_OWN_FAULT = "The server cannot use its list of hospitals. Its log tells the researcher how to fix that."


@contextmanager
def listening(home: ServerHome) -> Iterator[StreamGrid]:
    """Serve the hospitals while the block runs, and give the grid of their sessions. No call outlives the block."""
    settings, grid = home.settings, StreamGrid()
    calls = _Calls(home, grid)
    # All are served as streams, since gRPC would let a caller hold a thread for ever before it sent a unary request.
    handlers = {
        wire.ENROL: partial(calls.once, calls.enrol),
        wire.RENEW: partial(calls.once, calls.renew),
        wire.CHECK: partial(calls.once, calls.check),
        wire.NOTE: partial(calls.once, calls.note),
        wire.SESSION: calls.session,
    }
    methods = {name: grpc.stream_stream_rpc_method_handler(handler) for name, handler in handlers.items()}
    threads = ThreadPoolExecutor(max_workers=_MAX_CALLS)
    server = grpc.server(
        threads,
        handlers=[grpc.method_handlers_generic_handler(wire.SERVICE, methods)],
        options=_OPTIONS,
        maximum_concurrent_rpcs=_MAX_CALLS,
    )
    credentials = grpc.ssl_server_credentials(
        [(home.tls_key, settings.certificate.encode())], settings.authority.encode(), require_client_auth=True
    )
    try:
        server.add_secure_port(settings.listen, credentials)
    except RuntimeError:
        raise UserError(
            f"Cannot listen on {settings.listen}. Another program may be using that port, or the address is not this "
            "machine's."
        ) from None
    server.start()
    log.info("Listening on %s.", settings.listen)
    _warn_of_dates(home)
    stop = threading.Event()
    watcher = threading.Thread(target=calls.cut_former_members, args=(stop,), daemon=True)
    watcher.start()
    try:
        yield grid
    finally:
        stop.set()
        server.stop(grace=None).wait()
        # gRPC does not wait for the handlers. One that went on could read a home that the caller has removed.
        threads.shutdown()
        watcher.join()


def _warn_of_dates(home: ServerHome) -> None:
    start, end, now = home.certificate.not_valid_before_utc, home.certificate.not_valid_after_utc, datetime.now(UTC)
    if not start <= now <= end:
        log.warning(
            "This server's certificate is valid from %s to %s, and its clock says that today is %s. No hospital can "
            "connect until the clock is set. If it is right, make a new server with `dopafed server init`.",
            *(moment.date() for moment in (start, end, now)),
        )


class _Calls:
    """The handlers of the service's methods."""

    def __init__(self, home: ServerHome, grid: StreamGrid) -> None:
        self._home = home
        self._grid = grid
        self._holders: dict[Link, Holder] = {}
        self._slots: dict[str, threading.Semaphore] = {}
        self._last_refusal: dict[str, str] = {}

    def once(
        self, answer: Callable[[Holder, bytes], bytes], incoming: Iterator[bytes], context: grpc.ServicerContext
    ) -> Iterator[bytes]:
        """Serve a call that has one request and one answer."""
        caller = self._admitted(context)
        deadline = _later(_REQUEST_DEADLINE, context.cancel)
        try:
            with self._refusing(context, caller):
                yield answer(caller, next(incoming, b""))
        finally:
            deadline.cancel()

    def enrol(self, caller: Holder, request: bytes) -> bytes:
        certificate = self._home.enrol(caller, Enrolment.checked(request, "The request"))
        log.info("%s has joined.", caller.name)
        return certificate

    def renew(self, caller: Holder, request: bytes) -> bytes:
        certificate = self._home.renew(caller, Enrolment.checked(request, "The request"))
        expires = Holder.of(certificate).expires.date()
        log.info("%s has asked to renew its certificate, which lasts until %s.", caller.name, expires)
        return certificate

    def check(self, caller: Holder, request: bytes) -> bytes:
        """Return the server's time, to a caller that is still welcome."""
        if caller.role == Role.INVITE:
            self._home.check_invitation(caller)
        else:
            self._home.require_welcome(caller)
        return int(time.time()).to_bytes(8)

    def note(self, caller: Holder, request: bytes) -> bytes:
        self._home.require_welcome(caller)
        self._home.keep_note(caller.name, NodeNote.checked(request, "The note"))
        return b""

    def session(self, incoming: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        """Stream the grid's requests to a hospital until its link ends."""
        caller = self._admitted(context)
        with self._refusing(context, caller):
            self._home.require_welcome(caller)
        self._last_refusal.pop(caller.name, None)
        note = self._home.note_of(caller.name)
        context.send_initial_metadata([PROTOCOL, *([(wire.MARK, note.mark)] if note else [])])
        # A peer that has stopped reading would hold this thread in `yield`, so an ended link also cancels the call.
        link = self._grid.attach(caller.name, on_end=lambda: _later(_GRACE, context.cancel))
        self._holders[link] = caller
        threading.Thread(target=self._receive, args=(link, incoming), daemon=True).start()
        for request in iter(link.outbox.get, None):
            link.owed.release()
            yield from frames(flower.to_bytes(request))
        with self._refusing(context, caller):  # A hospital that was revoked meanwhile is told why the link has ended.
            self._home.require_welcome(caller)

    def cut_former_members(self, stop: threading.Event) -> None:
        """End the sessions of those who are no longer welcome. `server revoke` only changes the registry."""
        last_fault = None
        while not stop.wait(_MEMBERSHIP_INTERVAL):
            holders, fault = self._holders.copy(), None
            try:
                unwelcome = self._home.unwelcome(holders.values())
            except (UserError, OSError) as error:  # Without its registry, the server cannot tell who is welcome.
                unwelcome, fault = set(holders.values()), str(error)
            if fault and fault != last_fault:
                log.warning("No hospital can connect until this is fixed, and their nodes wait. %s", fault)
            last_fault = fault
            for link, holder in holders.items():
                if holder in unwelcome:
                    self._grid.detach(link)

    def _receive(self, link: Link, incoming: Iterator[bytes]) -> None:
        try:
            for reply in messages(incoming, lambda: self._grid.largest_reply):
                if not link.owed.acquire(blocking=False):
                    raise FrameError("it sent a message that answers nothing")
                self._grid.deliver(link, flower.from_bytes(reply))
        except FrameError as error:
            log.warning("Dropped the connection of %s: %s.", link.hospital, error)
        except grpc.RpcError:
            pass
        finally:
            self._grid.detach(link)
            del self._holders[link]

    def _admitted(self, context: grpc.ServicerContext) -> Holder:
        """Return who is calling. Abort a call of another protocol, or one too many from the same hospital."""
        caller = Holder.of(context.auth_context()["x509_pem_cert"][0])
        if PROTOCOL not in context.invocation_metadata():
            with self._refusing(context, caller):
                raise UnwelcomeError(_OTHER_PROTOCOL, is_final=False)
        slots = self._slots.setdefault(caller.name, threading.Semaphore(_MAX_CALLS_EACH))
        if not slots.acquire(blocking=False):
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "This hospital has too many calls open.")
        if not context.add_callback(slots.release):
            slots.release()
        return caller

    @contextmanager
    def _refusing(self, context: grpc.ServicerContext, caller: Holder) -> Iterator[None]:
        """Turn an error into the caller's answer. A node stops for good at PERMISSION_DENIED, and waits otherwise."""
        try:
            yield
        except (StoredFileError, OSError) as error:
            cause, words, is_final = str(error), _OWN_FAULT, False
        except (UserError, ValueError) as error:
            cause = words = "".join(letter if letter.isprintable() else " " for letter in str(error)[:300])
            is_final = not isinstance(error, UnwelcomeError) or error.is_final
        else:
            return
        if is_final or self._last_refusal.get(caller.name) != cause:  # A node that waits asks every few seconds.
            log.warning("Refused %s: %s", caller.name, cause)
        self._last_refusal[caller.name] = cause
        context.abort(grpc.StatusCode.PERMISSION_DENIED if is_final else grpc.StatusCode.FAILED_PRECONDITION, words)


def _later(seconds: float, action: Callable[[], object]) -> threading.Timer:
    timer = threading.Timer(seconds, action)
    timer.daemon = True
    timer.start()
    return timer
