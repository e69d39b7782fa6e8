"""A node's connection to one server: dial it, hand its messages to the ClientApp, and dial again when the line drops.

Only a revocation ends this. Anything else may pass by itself: a clock is set right, or a file is restored. So the node
says why it waits, and reads its files again for every attempt.
"""

import logging
import queue
import random
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NoReturn

import grpc
from flwr.app import Context, RecordDict
from flwr.clientapp import ClientApp

from dopafed_client.home.credentials import REJOIN, is_refusal, reason
from dopafed_client.home.folder import NodeHome
from dopafed_client.node.join import renew_if_due
from dopafed_client.node.line import Line, is_no_answer
from dopafed_client.node.notes import Notes, heed_mark
from dopafed_client.node.troubles import Troubles
from dopafed_common.errors import UserError
from dopafed_common.wire import flower
from dopafed_common.wire.frames import MARK, PROTOCOL, SERVICE, SESSION, FrameError, frames, messages

log = logging.getLogger(__name__)

_FIRST_WAIT, _MAX_WAIT = 0.25, 10.0
_RENEWAL_INTERVAL = 3600.0
_RENEWING = threading.Lock()


class Revoked(UserError):
    """The one fault that a node does not wait out."""


def stay_connected(node: NodeHome, folder: Path, app: ClientApp, line: Line, troubles: Troubles) -> NoReturn:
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
            log.info(
                "No connection to %s; will keep trying. (%s)", home.membership.address if home else folder, trouble
            )
        time.sleep(wait * random.uniform(0.5, 1))
        wait, last_trouble = min(2 * wait, _MAX_WAIT), trouble


def _keep_renewing(home: NodeHome) -> NoReturn:
    """One connection can outlast a certificate."""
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


def session(home: NodeHome, app: ClientApp, line: Line | None = None) -> tuple[bool, str, bool]:
    """Serve one connection. Returns whether the server accepted it, why it ended, and whether that needs fixing."""
    _renew(home)
    member, credentials = home.membership, home.credentials()
    # Only the server's clock decides whether the certificate has expired, so the node dials whatever its own says.
    out_of_date = credentials.out_of_date()
    replies: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()

    def outgoing() -> Iterator[bytes]:
        while (reply := replies.get()) is not None:
            yield from frames(reply)

    context = Context(run_id=0, node_id=0, node_config={}, state=RecordDict(), run_config={})
    connected, notes = False, None
    with ExitStack() as stack, credentials.dial() as channel:
        try:
            call = channel.stream_stream(f"/{SERVICE}/{SESSION}")(outgoing(), metadata=[PROTOCOL])
            connected = PROTOCOL in (greeting := call.initial_metadata() or ())
            if connected:
                heed_mark(home, str(dict(greeting).get(MARK, "")))
                log.info("Connected to %s as %s.", member.address, member.hospital)
                notes = stack.enter_context(closing(Notes(home, channel)))
                if line:
                    line.up()
                if out_of_date:
                    log.warning("This machine's clock disagrees with the server's. The ledger's times depend on it.")
            for request in messages(call):
                reply = app(flower.from_bytes(request), context)
                if notes:  # Before the reply, after which the server may be gone.
                    notes.leave_if_due()
                replies.put(flower.to_bytes(reply))
        except grpc.RpcError as error:
            # A stream can end with the certificate that opened it, after that was renewed.
            if is_refusal(error) and member == home.membership:
                raise Revoked(f"The server refuses this node: {reason(error)} {REJOIN}") from None
            words = f"{out_of_date} {reason(error)}" if out_of_date else reason(error)
            return connected, words, bool(out_of_date) or not (connected or is_no_answer(error))
        except (FrameError, ValueError):  # Flower raises ValueError for a kind of message that the app does not have.
            return False, "the server sent something that is not a dopafed request", True
        finally:
            replies.put(None)
    return connected, "the server closed the connection", False
