"""`node run`: one worker and one participant, and a connection to each server that the node has joined.

A node that has started stops only if every server says that it is revoked.
"""

import logging
import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from dopafed_client.home.folder import MEMBERSHIP, STATUS, NodeHome, network_disk
from dopafed_client.home.purge import leftovers
from dopafed_client.node.app import client_app
from dopafed_client.node.connection import Revoked, stay_connected
from dopafed_client.node.line import Line
from dopafed_client.node.participant import Participant
from dopafed_client.node.status import reporting
from dopafed_client.node.worker import Job, Work, Worker
from dopafed_client.node.worker_process import WorkerProcess
from dopafed_common.errors import DopafedError
from dopafed_common.inputs.machine import Machine
from dopafed_common.progress import Progress
from dopafed_common.storage import sweep
from dopafed_common.study.terms import Study

log = logging.getLogger(__name__)

# After this many seconds without the server, a prepared study gives its memory back.
_MAX_ABSENCE = 300.0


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
    warning = network_disk(home.folder)
    if warning:
        log.warning("%s", warning)
    lines: dict[Path, Line] = {}

    def has_no_server() -> bool:
        return all(line.down_for() > _MAX_ABSENCE for line in lines.copy().values())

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
                stay_connected(home, folder, app, lines[folder], participant.troubles)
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
                if not isinstance(error, Revoked) or len(revoked) == len(lines):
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
