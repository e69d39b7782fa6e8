"""The forms that have been sent, and what came of each.

A form runs on a thread of its own, since an approval reads every image and can outlast any request. It may stop to ask
its user a question. Jobs belong to a user and outlive a login. They are kept only in memory, since they have patients'
ids.
"""

import logging
import secrets
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Literal

from dopafed_client.consent.page_wording import for_a_page
from dopafed_common.display import PACKAGES
from dopafed_common.errors import DopafedError

log = logging.getLogger(__name__)

_MAX_FINISHED_JOBS = 100
_DEFECT = "dopafed failed. Look at the ledger to see what holds, and ask hospital IT to read the console's log."


@dataclass(frozen=True)
class SentForm:
    """A form as it was sent."""

    action: str
    fields: dict[str, str]
    """What the user typed or chose."""
    number: str
    """It is new each time a page is shown, so two forms that agree in everything were sent by a double click."""


@dataclass(frozen=True)
class State:
    """All that a job's page says. It is replaced whole, so a page never mixes two states."""

    kind: Literal["working", "asking", "done", "refused", "failed"]
    lines: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    progress: tuple[str, int, int] | None = None

    @property
    def is_final(self) -> bool:
        return self.kind not in ("working", "asking")


class Job:
    """One form that is being worked on, or has been."""

    def __init__(self, user: str, form: SentForm) -> None:
        self.id = secrets.token_hex(16)
        self.user, self.form = user, form
        self.time = f"{datetime.now(UTC):%Y-%m-%d %H:%M:%S} UTC"
        self.state = State("working")
        self._changed = threading.Condition()
        self._answer: Future[bool] = Future()
        self._warnings: list[str] = []

    def advance(self, step: str, done: int, total: int) -> None:
        """Show the work's progress."""
        self._enter(State("working", progress=(step, done, total)))

    def warn(self, warning: str) -> None:
        """Keep a warning, to be shown with the question or the outcome."""
        self._warnings.append(warning)

    def ask(self, lines: list[str]) -> bool:
        """Show a question on the job's page, and wait for the answer. A job asks at most once."""
        self._enter(State("asking", lines, self._worded_warnings()))
        return self._answer.result()

    def answer(self, is_confirmed: bool) -> None:
        """Answer the job's question. Only the first answer counts."""
        with self._changed:
            if self.state.kind == "asking" and not self._answer.done():
                self._enter(State("working"))
                self._answer.set_result(is_confirmed)

    def abandon(self) -> None:
        """Answer no to the job's question, now or when it comes."""
        with self._changed:
            if not self._answer.done():
                self._answer.set_result(False)

    def wait(self, seconds: float) -> None:
        """Wait until the job ends or asks, or for at most `seconds`."""
        with self._changed:
            self._changed.wait_for(lambda: self.state.kind != "working", seconds)

    def run(self, work: Callable[["Job"], list[str]]) -> None:
        """Call `work`, and show the lines that it returns or the error that it raises."""
        listener = _Warnings(self)
        loggers = [logging.getLogger(name) for name in PACKAGES]
        for logger in loggers:
            logger.addHandler(listener)
        try:
            state = State("done", work(self), self._worded_warnings())
        except (DopafedError, OSError) as error:
            state = State("refused", [_reworded(str(error))])
        except Exception:
            log.exception("A decision failed.")
            state = State("failed", [_DEFECT])
        finally:
            for logger in loggers:
                logger.removeHandler(listener)
        self._enter(state)

    def _worded_warnings(self) -> list[str]:
        return [for_a_page(warning) for warning in dict.fromkeys(self._warnings)]

    def _enter(self, state: State) -> None:
        with self._changed:
            self.state = state
            self._changed.notify_all()


def _reworded(error: str) -> str:
    """Word an error for the officer, and leave the command that it names in the log for hospital IT."""
    words = for_a_page(error)
    if "hospital IT" in words:
        log.warning("A form was refused: %s", error)
    return words


class _Warnings(logging.Handler):
    """A log handler that gives a job the warnings which a command would print. It hears only its own thread."""

    def __init__(self, job: Job) -> None:
        super().__init__(logging.WARNING)
        self._job, self._thread = job, threading.get_ident()

    def emit(self, record: logging.LogRecord) -> None:
        if record.thread == self._thread:
            self._job.warn(record.getMessage())


class Jobs:
    """Every user's unfinished jobs, and their latest finished ones."""

    def __init__(self) -> None:
        self._jobs: list[Job] = []
        self._lock = threading.RLock()

    def of(self, user: str) -> list[Job]:
        """Return a user's jobs, the latest first."""
        with self._lock:
            return [job for job in reversed(self._jobs) if job.user == user]

    def find(self, user: str, job_id: str) -> Job | None:
        """Return a user's job by its id, or None."""
        return next((job for job in self.of(user) if job.id == job_id), None)

    def sent_before(self, user: str, form: SentForm) -> Job | None:
        """Return the job of this very form, or an unfinished job that does the same."""
        for job in self.of(user):
            is_alike = (job.form.action, job.form.fields) == (form.action, form.fields)
            if is_alike and (job.form.number == form.number or not job.state.is_final):
                return job
        return None

    def start(self, user: str, form: SentForm, work: Callable[[Job], list[str]]) -> Job:
        """Run a form, unless it was sent before. Return its job."""
        with self._lock:
            job = self.sent_before(user, form)
            if job:
                return job
            for old in [one for one in self.of(user) if one.state.is_final][_MAX_FINISHED_JOBS:]:
                self._jobs.remove(old)
            job = Job(user, form)
            self._jobs.append(job)
        threading.Thread(target=job.run, args=[work], daemon=True).start()
        return job

    def close(self) -> None:
        """Answer no to every question, so that no job is left waiting."""
        with self._lock:
            for job in self._jobs:
                job.abandon()
