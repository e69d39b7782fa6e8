"""`node run`: one worker and one participant, and a connection to each server that the node has joined.

A node that has started stops only if every server says that it is revoked.
"""

import logging
import os
import queue
import shlex
import shutil
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from dopafed_client.home.folder import MEMBERSHIP, STATUS, NodeHome, network_disk
from dopafed_client.home.purge import leftovers
from dopafed_client.node.app import client_app
from dopafed_client.node.connection import Revoked, stay_connected
from dopafed_client.node.participant import DEPLOYED, Mode, Participant
from dopafed_client.node.status import reporting
from dopafed_client.node.troubles import Line, Troubles
from dopafed_client.node.worker import Job, Work
from dopafed_common.display import Progress
from dopafed_common.errors import DopafedError, UserError
from dopafed_common.inputs.machine import Machine
from dopafed_common.storage import sweep
from dopafed_common.study.terms import Study

log = logging.getLogger(__name__)

# After this many seconds without the server, a prepared study gives its memory back.
_MAX_ABSENCE = 300.0
_COMMAND_TIMEOUT = 60
# A server that proposes without end must not fill the officer's mailbox, or this node's memory.
_MAX_WAITING, _COMMAND_PAUSE = 20, 10.0


def run_node(
    home: NodeHome,
    machine: Machine,
    progress: Progress,
    *,
    on_request: Callable[[Study], None] | None = None,
    mode: Mode = DEPLOYED,
) -> NoReturn:
    """Serve every server that the node has joined. `on_request` is called with each study that is newly proposed."""
    servers = home.servers() or [home]  # Without a server, the home's own credentials say what to do.
    servers[0].credentials().require_sound()
    warning = network_disk(home.folder)
    if warning:
        log.warning("%s", warning)
    connections = _Connections(home)
    with home.alone(), ExitStack() as stack:
        work = stack.enter_context(closing(mode.start_work(home, machine, progress, connections.are_all_gone)))
        participant = Participant(home, work, on_request, mode)
        turns = stack.enter_context(closing(_Turns(participant)))
        with suppress(OSError):
            (home.folder / STATUS).unlink()
        home.note_device(machine.device)
        _clear_up(home, work)
        stack.enter_context(reporting(home, connections.lines, participant.troubles, work))
        connections.supervise(turns, participant.troubles)


class _Connections:
    """A thread for each server that the node has joined."""

    def __init__(self, home: NodeHome) -> None:
        self.lines: dict[Path, Line] = {}
        """The state of each connection, by the server's folder."""
        self._home = home
        self._ended: queue.SimpleQueue[tuple[Path, Exception]] = queue.SimpleQueue()
        self._revoked: dict[Path, bytes] = {}
        """The membership that each server has revoked. Another in its folder means that the node has joined again."""

    def are_all_gone(self) -> bool:
        """Return whether no server has been connected for a long time."""
        return all(line.down_for() > _MAX_ABSENCE for line in self.lines.copy().values())

    def supervise(self, turns: "_Turns", troubles: Troubles) -> NoReturn:
        """Start the threads, also for servers that are joined later. Raise the error that ends the node."""
        while True:
            for folder in filter(self._needs_thread, self._home.server_folders()):
                self._revoked.pop(folder, None)
                self.lines[folder] = Line()
                threading.Thread(target=self._serve, args=(folder, turns, troubles), daemon=True).start()
            try:
                folder, error = self._ended.get(timeout=1)
            except queue.Empty:
                continue
            self._revoked[folder] = _membership_in(folder)
            if not isinstance(error, Revoked) or len(self._revoked) == len(self.lines):
                raise error
            log.warning("%s The node goes on with its other servers.", error)

    def _needs_thread(self, folder: Path) -> bool:
        if folder in self._revoked:
            return self._revoked[folder] != _membership_in(folder)
        is_only_for_a_supernode = folder == self._home.folder and not self._home.membership.address
        return folder not in self.lines and not is_only_for_a_supernode

    def _serve(self, folder: Path, turns: "_Turns", troubles: Troubles) -> None:
        app = client_app(lambda _: turns.taken(folder), troubles)
        try:
            stay_connected(self._home, folder, app, self.lines[folder], troubles)
        except Exception as error:
            self._ended.put((folder, error))


def _membership_in(folder: Path) -> bytes:
    try:
        return (folder / MEMBERSHIP).read_bytes()
    except OSError:
        return b""


class _Turns:
    """The one participant, which the servers' threads use in turn, since the ledger allows one round at a time."""

    def __init__(self, participant: Participant) -> None:
        self._participant, self._lock = participant, threading.Lock()

    @contextmanager
    def taken(self, server: Path) -> Iterator[Participant]:
        with self._lock:
            self._participant.server = server.name
            yield self._participant

    def close(self) -> None:
        """Let no other request begin. One that is under way keeps the ledger until the process ends."""
        if self._lock.acquire(blocking=False):
            self._participant.close()


def _clear_up(home: NodeHome, work: Work) -> None:
    """Finish the work of a process that was killed while it wrote, or before it had purged."""
    with home.approving, home.ledger() as ledger:
        sweep(home.folder)
        is_needed = bool(ledger.exclusions()) or any(leftovers(home, ledger))
    try:
        if is_needed:
            work.do(Job.PURGE)
    except (DopafedError, OSError) as error:
        log.warning("Could not purge the excluded patients and the closed studies: %s", error)


class Notifier:
    """The hospital's own command, run for each proposed study. No shell is involved, so a study's words stay text."""

    def __init__(self, command: str) -> None:
        try:
            self._arguments = shlex.split(command)
        except ValueError as error:
            raise UserError(f"--on-request cannot be read: {error}.") from None
        if not self._arguments or not shutil.which(self._arguments[0]):
            raise UserError(f"--on-request should start with a program that can be run (found {command!r}).")
        self._waiting: queue.Queue[Study] = queue.Queue(_MAX_WAITING)
        threading.Thread(target=self._keep_telling, daemon=True).start()

    def __call__(self, study: Study) -> None:
        with suppress(queue.Full):
            self._waiting.put_nowait(study)

    def _keep_telling(self) -> NoReturn:
        while True:
            self._tell(self._waiting.get())
            time.sleep(_COMMAND_PAUSE)

    def _tell(self, study: Study) -> None:
        terms = study.terms
        lines = [f"The study {terms.name} waits for your decision.", f"Digest: {study.digest}"]
        lines += [f"{subject}, as the study states it: {words}" for subject, words in terms.about.facts.items()]
        lines.append("Read it with `dopafed node review`, or in the node's console.\n")
        environment = os.environ | {"DOPAFED_STUDY": terms.name, "DOPAFED_DIGEST": study.digest}
        try:
            subprocess.run(
                self._arguments, input="\n".join(lines).encode(), env=environment, timeout=_COMMAND_TIMEOUT, check=True
            )
        except subprocess.CalledProcessError as error:
            log.warning("The command for new requests ended with status %d for %s.", error.returncode, terms.name)
        except (OSError, subprocess.TimeoutExpired) as error:  # The arguments may hold a secret, so they are not named.
            log.warning("The command for new requests failed for %s (%s).", terms.name, type(error).__name__)
