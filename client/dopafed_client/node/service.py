"""`node run`: dial the server, hand its messages to the ClientApp, and dial again when the line drops.

A node that has started stops only if the server says that it is revoked. Anything else may pass by itself: a clock is
set right, or a file is restored. So the node says why it waits, and reads its files again for every attempt.
"""

import logging
import queue
import random
import threading
import time
from collections.abc import Iterator
from contextlib import closing, nullcontext
from typing import NoReturn

import grpc
from flwr.app import Context, RecordDict
from flwr.clientapp import ClientApp

from dopafed_client.home.credentials import REJOIN, is_refusal, reason
from dopafed_client.home.folder import NodeHome
from dopafed_client.node.app import client_app
from dopafed_client.node.join import renew_if_due
from dopafed_client.node.participant import Participant
from dopafed_common.errors import UserError
from dopafed_common.inputs.machine import Machine
from dopafed_common.progress import Progress
from dopafed_common.storage import StoredFileError, sweep
from dopafed_common.wire import flower
from dopafed_common.wire.frames import PROTOCOL, SERVICE, SESSION, FrameError, frames, messages

log = logging.getLogger(__name__)

_FIRST_WAIT, _LONGEST_WAIT = 0.25, 10.0
_RENEWAL_INTERVAL = 3600.0
_RENEWING = threading.Lock()


def run_node(home: NodeHome, machine: Machine, progress: Progress) -> NoReturn:
    home.credentials().require_sound()
    with home.alone(), closing(Participant(home, machine, progress)) as participant:
        with home.approving:
            sweep(home.folder)
        app = client_app(lambda _: nullcontext(participant))
        threading.Thread(target=_keep_renewing, args=(home,), daemon=True).start()
        wait, last_trouble = _FIRST_WAIT, None
        while True:
            try:
                connected, trouble = _session(home, app)
            except StoredFileError as error:
                connected, trouble = False, str(error)
            if connected:
                wait, last_trouble = _FIRST_WAIT, None
            if trouble != last_trouble:
                log.info("No connection to %s; will keep trying. (%s)", home.membership.address, trouble)
            time.sleep(wait * random.uniform(0.5, 1))
            wait, last_trouble = min(2 * wait, _LONGEST_WAIT), trouble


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
    except StoredFileError:
        pass  # A session reports the credentials that it cannot use, and those in memory may still be sound.
    except OSError as error:
        log.warning("Could not keep a renewed certificate: %s", error)


def _session(home: NodeHome, app: ClientApp) -> tuple[bool, str]:
    """Serve one connection. Returns whether the server accepted it, and why it ended."""
    _renew(home)
    member, credentials = home.membership, home.credentials()
    # Only the server's clock decides whether the certificate has expired, so the node dials whatever its own says.
    out_of_date = credentials.out_of_date()
    replies: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()

    def outgoing() -> Iterator[bytes]:
        while (reply := replies.get()) is not None:
            yield from frames(reply)

    context = Context(run_id=0, node_id=0, node_config={}, state=RecordDict(), run_config={})
    connected = False
    with credentials.dial() as channel:
        try:
            call = channel.stream_stream(f"/{SERVICE}/{SESSION}")(outgoing(), metadata=[PROTOCOL])
            if connected := PROTOCOL in (call.initial_metadata() or ()):
                log.info("Connected to %s as %s.", member.address, member.hospital)
                if out_of_date:
                    log.warning("This machine's clock disagrees with the server's. The ledger's times depend on it.")
            for request in messages(call):
                replies.put(flower.to_bytes(app(flower.from_bytes(request), context)))
        except grpc.RpcError as error:
            # A stream can end with the certificate that opened it, after that was renewed.
            if is_refusal(error) and member == home.membership:
                raise UserError(f"The server refuses this node: {reason(error)} {REJOIN}") from None
            return connected, f"{out_of_date} {reason(error)}" if out_of_date else reason(error)
        except (FrameError, ValueError):  # Flower raises ValueError for a kind of message that the app does not have.
            return False, "the server sent something that is not a dopafed request"
        finally:
            replies.put(None)
    return connected, "the server closed the connection"
