"""How a running server and the researcher's other commands talk: through small files in the server's home.

The server holds a lock, and rewrites status.json whenever it changes. last-run.json names the latest study, and
finish.request holds the digest of a study that is to end early.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from dopafed_common.errors import UserError
from dopafed_common.reports.folder import RESULT
from dopafed_common.schema import Document, Hex32, Name
from dopafed_common.storage import read_document, sole_use, stored_document, write_whole
from dopafed_common.study.plan import Plan
from dopafed_server.enrolment.home import ServerHome

_INTERVAL = 0.5


class Status(Document):
    """What a running server is doing."""

    format: Literal[1] = 1
    connected: list[Name]
    doing: str
    reasons: dict[Name, str]
    """For each of the study's hospitals: ready, or why it is awaited."""


class LastRun(Document):
    """What the latest `server run` with a study was given."""

    format: Literal[1] = 1
    plan: Plan
    folder: str
    digest: Hex32

    @property
    def is_finished(self) -> bool:
        return (Path(self.folder) / RESULT).exists()


@dataclass
class LiveRun:
    """What the ServerApp tells the researcher, and hears from them."""

    doing: str = "starting"
    reasons: Callable[[], dict[str, str]] = dict
    revoked: Callable[[], set[str]] = set
    finish: threading.Event = field(default_factory=threading.Event)
    digest: str | None = None


class Control:
    """Those files, for the server and for the other commands."""

    def __init__(self, home: ServerHome) -> None:
        self._home = home
        self._lock = home.folder / "running.lock"
        self._status = home.folder / "status.json"
        self._last_run = home.folder / "last-run.json"
        self._finish = home.folder / "finish.request"

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Hold the server's lock for the length of the block, or refuse if another server has it."""
        with sole_use(self._lock, f"A server is already running in {self._home.folder.parent}."):
            self._status.unlink(missing_ok=True)
            self._home.sweep()
            yield

    def is_running(self) -> bool:
        """Say whether any process holds the server's lock."""
        try:
            with sole_use(self._lock, "", patience=0):
                return False
        except UserError:
            return True

    @contextmanager
    def live(self, connected: Callable[[], dict[int, str]]) -> Iterator[LiveRun]:
        """Keep status.json up to date and listen for a request to finish, for the length of the block."""
        live, stop = LiveRun(revoked=self._home.revoked), threading.Event()

        def keep_up() -> None:
            while not stop.wait(_INTERVAL):
                self.hear(live)
                status = Status(connected=sorted(connected().values()), doing=live.doing, reasons=live.reasons())
                with suppress(OSError):  # A full disk is for the run itself to report.
                    if not self._status.exists() or self._status.read_bytes() != status.encoded():
                        write_whole(self._status, status.encoded())

        thread = threading.Thread(target=keep_up, daemon=True)
        thread.start()
        try:
            yield live
        finally:
            stop.set()
            thread.join()
            if live.finish.is_set():
                self._finish.unlink(missing_ok=True)

    def hear(self, live: LiveRun) -> None:
        """Tell the run if the researcher has asked to finish it."""
        with suppress(FileNotFoundError):
            if self._finish.read_text(errors="replace") == live.digest:
                live.finish.set()

    def status(self) -> Status | None:
        """Return the running server's status, or None if there is none yet."""
        fix = "The running server writes that file again within a second, so try again."
        try:
            return stored_document(Status, self._status.read_bytes(), self._status, fix) if self.is_running() else None
        except FileNotFoundError:
            return None

    def keep_run(self, plan: Plan, folder: Path, digest: str) -> None:
        """Record the latest study, so that `server finish` can end it without its study file."""
        write_whole(self._last_run, LastRun(plan=plan, folder=str(folder.absolute()), digest=digest).encoded())

    def last_run(self) -> LastRun | None:
        """Return the latest study's record, if there is one."""
        fix = "Remove that file. `dopafed server run` with the same study and --out writes it again, and resumes."
        return read_document(LastRun, self._last_run, fix) if self._last_run.exists() else None

    def forget_run(self) -> None:
        """Forget the latest study, and any request to finish it."""
        self._last_run.unlink()
        self._finish.unlink(missing_ok=True)

    @contextmanager
    def asking_to_finish(self, digest: str) -> Iterator[None]:
        """Ask the server, for the length of the block, to end the study with this digest after its current round."""
        write_whole(self._finish, digest.encode())
        try:
            yield
        finally:
            self._finish.unlink(missing_ok=True)
