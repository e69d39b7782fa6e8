"""`node run`: dial each server, hand its messages to the ClientApp, and dial again when the line drops.

A node that has started stops only if every server says that it is revoked. Anything else may pass by itself: a clock is
set right, or a file is restored. So the node says why it waits, and reads its files again for every attempt.
"""

import logging
import queue
import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import NoReturn

import grpc
from flwr.app import Context, RecordDict
from flwr.clientapp import ClientApp

from dopafed_client.home.credentials import REJOIN, is_refusal, reason
from dopafed_client.home.disk import network_disk
from dopafed_client.home.folder import MEMBERSHIP, STATUS, NodeHome
from dopafed_client.home.purge import leftovers
from dopafed_client.node.app import client_app
from dopafed_client.node.join import renew_if_due
from dopafed_client.node.line import Line, is_no_answer
from dopafed_client.node.notes import Notes, heed_mark
from dopafed_client.node.participant import Participant
from dopafed_client.node.status import reporting
from dopafed_client.node.troubles import Troubles
from dopafed_client.node.worker import Job, Work, Worker
from dopafed_client.node.worker_process import WorkerProcess
from dopafed_common.errors import DopafedError, UserError
from dopafed_common.inputs.machine import Machine
from dopafed_common.progress import Progress
from dopafed_common.storage import sweep
from dopafed_common.study.terms import Study
from dopafed_common.wire import flower
from dopafed_common.wire.frames import MARK, PROTOCOL, SERVICE, SESSION, FrameError, frames, messages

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
    is_simulated: bool = False,
) -> NoReturn:
    """A simulation's hospitals share its loaded libraries, approve at once, and do not hide their timing."""
    (home.servers() or [home])[0].credentials().require_sound()
    if warning := network_disk(home.folder):
        log.warning("%s", warning)
    lines: dict[Path, Line] = {}

    def has_no_server() -> bool:
        return all(line.down_for() > _LONGEST_ABSENCE for line in lines.copy().values())

    with home.alone(), ExitStack() as stack:
        work = (
            Worker(home, machine, progress, is_simulated=True)
            if is_simulated
            else WorkerProcess(home, machine.device, progress, has_no_server)
        )
        stack.callback(work.close)
        participant = Participant(home, work, on_request, is_simulated=is_simulated)
        # The ledger allows one round at a time, so the servers' requests take turns.
        turns = stack.enter_context(closing(_Turns(participant)))
        with suppress(OSError):
            (home.folder / STATUS).unlink()
        home.note_device(machine.device)
        _clear_up(home, work)
        stack.enter_context(reporting(home, lines, participant.troubles))
        ends: queue.SimpleQueue[tuple[Path, Exception]] = queue.SimpleQueue()
        revoked: dict[Path, bytes] = {}  # Each with its membership then. A new one means that it has joined again.

        def serve(folder: Path) -> None:
            app = client_app(lambda _: turns.taken(folder), participant.troubles)
            try:
                _stay_connected(home, folder, app, lines[folder], participant.troubles)
            except Exception as error:
                ends.put((folder, error))

        while True:
            for folder in home.server_folders():  # A further server may be joined while the node runs.
                is_new = folder not in lines and (folder != home.folder or home.membership.address)
                if is_new or (folder in revoked and revoked[folder] != _membership_in(folder)):
                    revoked.pop(folder, None)
                    lines[folder] = Line()
                    threading.Thread(target=serve, args=(folder,), daemon=True).start()
            with suppress(queue.Empty):
                folder, error = ends.get(timeout=1)
                revoked[folder] = _membership_in(folder)
                if not isinstance(error, _Revoked) or len(revoked) == len(lines):
                    raise error
                log.warning("%s The node goes on with its other servers.", error)


def _membership_in(folder: Path) -> bytes:
    try:
        return (folder / MEMBERSHIP).read_bytes()
    except OSError:
        return b""


class _Turns:
    """It lets the servers' threads use the one participant, one at a time."""

    def __init__(self, participant: Participant) -> None:
        self._participant, self._lock = participant, threading.Lock()

    @contextmanager
    def taken(self, server: Path) -> Iterator[Participant]:
        with self._lock:
            self._participant.server = server.name
            yield self._participant

    def close(self) -> None:
        """A request that is under way keeps its ledger until the process ends. No other begins."""
        if self._lock.acquire(blocking=False):
            self._participant.close()


def _stay_connected(node: NodeHome, folder: Path, app: ClientApp, line: Line, troubles: Troubles) -> NoReturn:
    home, wait, last_trouble = None, _FIRST_WAIT, None
    while True:
        try:
            if home is None:
                home = node.facing(folder)
                threading.Thread(target=_keep_renewing, args=(home,), daemon=True).start()
            connected, trouble, is_fault = _session(home, app, line)
        except _Revoked as error:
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
    connected, notes = False, None
    with ExitStack() as stack, credentials.dial() as channel:
        try:
            call = channel.stream_stream(f"/{SERVICE}/{SESSION}")(outgoing(), metadata=[PROTOCOL])
            if connected := PROTOCOL in (greeting := call.initial_metadata() or ()):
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
                raise _Revoked(f"The server refuses this node: {reason(error)} {REJOIN}") from None
            words = f"{out_of_date} {reason(error)}" if out_of_date else reason(error)
            return connected, words, bool(out_of_date) or not (connected or is_no_answer(error))
        except (FrameError, ValueError):  # Flower raises ValueError for a kind of message that the app does not have.
            return False, "the server sent something that is not a dopafed request", True
        finally:
            replies.put(None)
    return connected, "the server closed the connection", False
