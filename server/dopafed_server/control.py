"""How a running server and the researcher's other commands talk: through small files in the server's home.

The server holds a lock, and keeps status.json up to date. What the researcher wants is in the list of `studies`.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

from dopafed_common.errors import RunError, UserError
from dopafed_common.schema import Document, Name
from dopafed_common.storage import keep_fresh, seconds_stale, sole_use, stored_document
from dopafed_server.enrolment.home import ServerHome
from dopafed_server.studies import Studies


class Running(Document):
    """What the server is doing for one study."""

    doing: str
    reasons: dict[Name, str]
    """For each of the study's hospitals: ready, or why it is awaited."""


class Status(Document):
    """What a running server is doing."""

    format: Literal[2] = 2
    takes_submissions: bool
    """Whether it runs the submitted studies, and not just one from a file."""
    connected: list[Name]
    silent: dict[Name, int]
    """For how many seconds each hospital has owed an answer, unless that is only a moment."""
    overdue: list[Name]
    studies: dict[str, Running]
    """By run folder."""


class Withdrawn(RunError):
    """The researcher has withdrawn the study that was being run."""


@dataclass
class LiveRun:
    """What the ServerApp tells the researcher, and hears from them."""

    doing: str = "starting"
    reasons: Callable[[], dict[str, str]] = dict
    revoked: Callable[[], set[str]] = set
    on_result: Callable[[], None] = lambda: None
    on_told: Callable[[str], None] = lambda _: None
    finish: threading.Event = field(default_factory=threading.Event)
    """It is set when no further round is to be asked."""
    is_withdrawn: bool = False

    def require_wanted(self) -> None:
        """Raise Withdrawn if the researcher has withdrawn the study."""
        if self.is_withdrawn:
            raise Withdrawn("The study has been withdrawn.")


class Control:
    """The lock and the status, for the server and for the other commands."""

    def __init__(self, home: ServerHome) -> None:
        self._home = home
        self._lock = home.folder / "running.lock"
        self._status = home.folder / "status.json"

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Hold the server's lock for the length of the block, or refuse if another server has it."""
        busy = f"A server is already running in {self._home.folder.parent}. To add a study: dopafed server submit FILE"
        with sole_use(self._lock, busy):
            self._status.unlink(missing_ok=True)
            with Studies(self._home).lock:
                self._home.sweep()
            yield

    def is_running(self) -> bool:
        """Say whether any process holds the server's lock."""
        try:
            with sole_use(self._lock, "", patience=0):
                return False
        except UserError:
            return True

    def publish(self, status: Status) -> None:
        """Write the running server's status."""
        keep_fresh(self._status, status.encoded())

    def status(self) -> Status | None:
        """Return the running server's status, or None if there is none yet."""
        fix = "The running server writes that file again within a second, so try again."
        try:
            return stored_document(Status, self._status.read_bytes(), self._status, fix) if self.is_running() else None
        except FileNotFoundError:
            return None

    def frozen_seconds(self) -> int:
        """Return for how long a running server has shown no sign of life, or 0 if it is not long."""
        return seconds_stale(self._status) if self.is_running() else 0
