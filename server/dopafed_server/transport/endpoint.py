"""The server's one port. Every caller shows a certificate: an invitation's to enrol, or a hospital's for a session."""

import logging
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc

from dopafed_common.errors import UserError
from dopafed_common.identity.keys import Enrolment
from dopafed_common.study.plan import MOST_HOSPITALS
from dopafed_common.wire import flower
from dopafed_common.wire.frames import CHANNEL_OPTIONS, ENROL, PROTOCOL, SERVICE, SESSION, FrameError, frames, messages
from dopafed_server.enrolment.authority import Holder
from dopafed_server.enrolment.home import ServerHome
from dopafed_server.transport.grid import Link, StreamGrid

log = logging.getLogger(__name__)


@contextmanager
def listening(home: ServerHome) -> Iterator[StreamGrid]:
    settings, grid = home.settings, StreamGrid()
    calls = _Calls(home, grid)
    handlers = {
        ENROL: grpc.unary_unary_rpc_method_handler(calls.enrol),
        SESSION: grpc.stream_stream_rpc_method_handler(calls.session),
    }
    server = grpc.server(
        ThreadPoolExecutor(max_workers=2 * MOST_HOSPITALS),
        handlers=[grpc.method_handlers_generic_handler(SERVICE, handlers)],
        options=[*CHANNEL_OPTIONS, ("grpc.so_reuseport", 0)],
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
    try:
        yield grid
    finally:
        server.stop(grace=None).wait()


class _Calls:
    def __init__(self, home: ServerHome, grid: StreamGrid) -> None:
        self._home = home
        self._grid = grid

    def enrol(self, request: bytes, context: grpc.ServicerContext) -> bytes:
        caller = _caller(context)
        try:
            certificate = self._home.enrol(caller, Enrolment.checked(request, "The request"))
        except (UserError, ValueError) as error:
            context.abort(grpc.StatusCode.PERMISSION_DENIED, str(error))
        log.info("%s has joined.", caller.name)
        return certificate

    def session(self, incoming: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        caller = _caller(context)
        if not self._home.is_member(caller):
            context.abort(grpc.StatusCode.PERMISSION_DENIED, "This is not the certificate of a hospital that joined.")
        context.send_initial_metadata([PROTOCOL])
        link = self._grid.attach(caller.name)
        threading.Thread(target=self._receive, args=(link, incoming), daemon=True).start()
        while (request := link.outbox.get()) is not None:
            yield from frames(flower.to_bytes(request))

    def _receive(self, link: Link, incoming: Iterator[bytes]) -> None:
        try:
            for reply in messages(incoming):
                self._grid.deliver(link, flower.from_bytes(reply))
        except FrameError as error:
            log.warning("Dropped the connection of %s: %s.", link.hospital, error)
        except grpc.RpcError:
            pass
        finally:
            self._grid.detach(link)


def _caller(context: grpc.ServicerContext) -> Holder:
    if PROTOCOL not in context.invocation_metadata():
        context.abort(
            grpc.StatusCode.FAILED_PRECONDITION,
            f"This server speaks version {PROTOCOL[1]} of the protocol. Install the same dopafed as the researcher.",
        )
    return Holder.of(context.auth_context()["x509_pem_cert"][0])
