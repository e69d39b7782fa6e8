"""`node run`: dial the server, hand its messages to the ClientApp, and dial again when the line drops.

A node that has started stops only if the server says that it is revoked. Anything else may pass by itself: a clock is
set right, or a file is restored. So the node says why it waits, and reads its files again for every attempt.
"""

import logging
import queue
import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, nullcontext, suppress
from typing import NoReturn

import grpc
from flwr.app import Context, RecordDict
from flwr.clientapp import ClientApp

from dopafed_client.home.credentials import REJOIN, is_refusal, reason
from dopafed_client.home.disk import network_disk
from dopafed_client.home.folder import STATUS, NodeHome
from dopafed_client.home.purge import leftovers
from dopafed_client.node.app import client_app
from dopafed_client.node.join import renew_if_due
from dopafed_client.node.line import Line, is_no_answer
from dopafed_client.node.participant import Participant
from dopafed_client.node.status import reporting
from dopafed_client.node.telling_cards import telling_cards
from dopafed_client.node.worker import Job, Work, Worker
from dopafed_client.node.worker_process import WorkerProcess
from dopafed_common.errors import DopafedError, UserError
from dopafed_common.inputs.machine import Machine
from dopafed_common.progress import Progress
from dopafed_common.storage import sweep
from dopafed_common.study.terms import Study
from dopafed_common.wire import flower
from dopafed_common.wire.frames import PROTOCOL, SERVICE, SESSION, FrameError, frames, messages

log = logging.getLogger(__name__)

_FIRST_WAIT, _LONGEST_WAIT = 0.25, 10.0
_RENEWAL_INTERVAL = 3600.0
_RENEWING = threading.Lock()
# After this many seconds without the server, a prepared study gives its memory back.
_LONGEST_ABSENCE = 300.0


class _Revoked(UserError):
    """The one fault that a node does not wait out."""


def run_node(
    home: NodeHome,
    machine: Machine,
    progress: Progress,
    *,
    on_request: Callable[[Study], None] | None = None,
    in_one_process: bool = False,
) -> NoReturn:
    """`in_one_process` is for a simulation, whose hospitals share its loaded libraries and approve at once."""
    home.credentials().require_sound()
    if warning := network_disk(home.folder):
        log.warning("%s", warning)
    line = Line()
    with home.alone(), ExitStack() as stack:
        work = (
            Worker(home, machine, progress)
            if in_one_process
            else WorkerProcess(home, machine.device, progress, lambda: line.down_for() > _LONGEST_ABSENCE)
        )
        stack.callback(work.close)
        participant = stack.enter_context(closing(Participant(home, work, on_request, prices=not in_one_process)))
        with suppress(OSError):
            (home.folder / STATUS).unlink()
        _clear_up(home, work)
        stack.enter_context(reporting(home, line, participant.troubles))
        app = client_app(lambda _: nullcontext(participant), participant.troubles)
        threading.Thread(target=_keep_renewing, args=(home,), daemon=True).start()
        wait, last_trouble = _FIRST_WAIT, None
        while True:
            try:
                connected, trouble, is_fault = _session(home, app, line)
            except _Revoked:
                raise
            except UserError as error:
                connected, trouble, is_fault = False, str(error), True
            line.down(trouble, is_fault=is_fault)
            if connected:
                wait, last_trouble = _FIRST_WAIT, None
                participant.troubles.current.clear()  # Those that last are met again with the next connection.
            if trouble != last_trouble:
                log.info("No connection to %s; will keep trying. (%s)", home.membership.address, trouble)
            time.sleep(wait * random.uniform(0.5, 1))
            wait, last_trouble = min(2 * wait, _LONGEST_WAIT), trouble


def _clear_up(home: NodeHome, work: Work) -> None:
    """After a process that was killed while it wrote, or before it had purged."""
    with home.approving, closing(home.ledger()) as ledger:
        sweep(home.folder)
        is_needed = bool(ledger.exclusions()) or any(leftovers(home, ledger))
    try:
        if is_needed:
            work.do(Job.PURGE)
    except (DopafedError, OSError) as error:
        log.warning("Could not purge the excluded patients and the closed studies: %s", error)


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


def _session(home: NodeHome, app: ClientApp, line: Line | None = None) -> tuple[bool, str, bool]:
    """Serve one connection. Returns whether the server accepted it, why it ended, and whether that needs mending."""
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
    with credentials.dial() as channel, ExitStack() as stack:
        try:
            call = channel.stream_stream(f"/{SERVICE}/{SESSION}")(outgoing(), metadata=[PROTOCOL])
            if connected := PROTOCOL in (call.initial_metadata() or ()):
                log.info("Connected to %s as %s.", member.address, member.hospital)
                stack.enter_context(telling_cards(home, channel))
                if line:
                    line.up()
                if out_of_date:
                    log.warning("This machine's clock disagrees with the server's. The ledger's times depend on it.")
            for request in messages(call):
                replies.put(flower.to_bytes(app(flower.from_bytes(request), context)))
        except grpc.RpcError as error:
            # A stream can end with the certificate that opened it, after that was renewed.
            if is_refusal(error) and member == home.membership:
                raise _Revoked(f"The server refuses this node: {reason(error)} {REJOIN}") from None
            words = f"{out_of_date} {reason(error)}" if out_of_date else reason(error)
            return connected, words, bool(out_of_date) or not (connected or is_no_answer(error))
        except (FrameError, ValueError):  # Flower raises ValueError for a kind of message that the app does not have.
            return False, "the server sent something that is not a dopafed request", True
        finally:
            replies.put(None)
    return connected, "the server closed the connection", False
