"""How dopafed shows things to the person at this machine: progress, messages, results and text from outside.

Long jobs take a `Progress` callback, and write their messages with `logging`. Neither knows where its output goes.
`showing` sends both to standard error, as bars on a terminal and as lines anywhere else. It also has the one heartbeat,
so a step that cannot count its work, such as an import or a download, needs no code to show that it is still running.
Progress holds counts of patients' images, so it never goes over the network.
"""

import html
import logging
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime, timedelta
from typing import Any

from rich import progress as bars
from rich.console import Console

from dopafed_common.schema import unsafe_characters

Progress = Callable[[str, int, int], None]
"""A callback that takes the job's name, the steps done and the steps in all."""

# The names of the jobs.
CHECKING = "Checking images"
EMBEDDING = "Embedding"
READING = "Reading images"
ROUNDS = "Rounds"
PUBLIC = "Reading public images"
READING_HELD_OUT = "Reading held-out images"
TEACHERS = "Training teachers"
OWN_MODELS = "Adapting at each hospital"
WAITING = "Waiting, so that the time tells nothing of the patients"
STUDENT = "Training the student"

PACKAGES = ("dopafed", "dopafed_common", "dopafed_server", "dopafed_client")

HEARTBEAT_SECONDS = 6.0
"""This leaves room under ten seconds for an import that keeps the interpreter's lock."""
_BEATS_IN_TEN_MINUTES = 100
_FORMULA = re.compile(r"""^(?=[\t\r])|(?:^|(?<=[;\t\r\n]))(?=[\s"]*[-+=@\uff0d\uff0b\uff1d\uff20])""")


def silent(job: str, done: int, total: int) -> None:
    """Show no progress."""


class _Display(logging.Handler):
    """The bars and lines of one command. The handler's lock also guards the jobs against the heartbeat's thread."""

    def __init__(self, doing: str | None, with_times: bool) -> None:
        super().__init__()
        self._doing = doing
        self._with_times = with_times
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        self._bars = bars.Progress(
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(),
            bars.TextColumn("{task.fields[count]}"),
            bars.TimeElapsedColumn(),
            bars.TextColumn("{task.fields[left]}"),
            console=self._console,
            disable=not self._console.is_interactive,
            redirect_stdout=False,
        )
        self._jobs: dict[str, bars.Task] = {}
        self._advanced_jobs: dict[str, bars.Task] = {}
        """The unfinished jobs that have advanced since the last beat."""
        self._beats_without_news = 0
        self._started = time.monotonic()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Keep the heartbeat going while the block runs. On a terminal, it is a bar that pulses."""
        stopped = threading.Event()
        heartbeat = threading.Thread(target=self._beat_until, args=(stopped,), daemon=True)
        pulse = self._bars.add_task(self._doing or "", total=None, visible=bool(self._doing), count="", left="")
        if self._doing:
            self._bars.start()
        heartbeat.start()
        try:
            yield
        finally:
            stopped.set()
            heartbeat.join()
            self._bars.remove_task(pulse)
            if self._bars.live.is_started:
                self._bars.stop()

    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.capitalize()}: " if record.levelno >= logging.WARNING else ""
        self._beats_without_news = 0
        self._print(prefix + _subject.get() + self.format(record))

    def advance(self, job: str, done: int, total: int) -> None:
        """Record that `done` of a job's `total` steps are done."""
        job = _subject.get() + job
        with self.lock:  # type: ignore[union-attr]
            if job not in self._jobs:
                if not total:
                    return
                self._bars.start()
                self._bars.add_task(job, total=total, completed=done, count="", left="")
                self._jobs[job] = self._bars.tasks[-1]
            task = self._jobs[job]
            self._bars.update(task.id, completed=done, total=total, count=f"{done}/{total}")
            task.fields["left"] = f"{timedelta(seconds=task.time_remaining)} left" if task.time_remaining else ""
            self._advanced_jobs[job] = task
            self._beats_without_news = 0
            if done == total:
                del self._jobs[job], self._advanced_jobs[job]
                self._print_progress(_job_line(task))

    def _beat_until(self, stopped: threading.Event) -> None:
        while not stopped.wait(HEARTBEAT_SECONDS):
            with self.lock:  # type: ignore[union-attr]
                self._beat()

    def _beat(self) -> None:
        """Print the jobs that have advanced, or else say that the command is still running."""
        for task in self._advanced_jobs.values():
            self._print_progress(_job_line(task))
        # A server may wait for days, so after ten minutes without news its log gets a line every ten minutes.
        is_long_wait = self._with_times and self._beats_without_news > _BEATS_IN_TEN_MINUTES
        is_due = not is_long_wait or self._beats_without_news % _BEATS_IN_TEN_MINUTES == 0
        if self._doing and is_due and not self._advanced_jobs:
            elapsed = timedelta(seconds=round(time.monotonic() - self._started))
            self._print_progress(f"{self._doing}, {elapsed} so far")
        self._advanced_jobs.clear()
        self._beats_without_news += 1

    def _print_progress(self, line: str) -> None:
        if self._bars.disable:
            self._print(line)

    def _print(self, line: str) -> None:
        if self._with_times:
            line = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ} {line}"
        self._console.print(line, soft_wrap=True)


def _job_line(task: bars.Task) -> str:
    return f"{task.description}: {task.fields['count']}, {task.fields['left']}".removesuffix(", ")


_current_display: ContextVar[_Display | None] = ContextVar("display", default=None)
_subject: ContextVar[str] = ContextVar("subject", default="")


@contextmanager
def about(subject: str) -> Iterator[None]:
    """Put a name before this thread's messages and jobs, where several threads share a display."""
    token = _subject.set(f"{subject}: ")
    try:
        yield
    finally:
        _subject.reset(token)


@contextmanager
def showing(doing: str | None = None, *, with_times: bool = False) -> Iterator[Progress]:
    """Show dopafed's messages on standard error while the block runs, and yield the callback for its progress.

    `doing` names the whole task, such as "Simulating", and the heartbeat repeats it whenever no job advances. Leave it
    out if the block asks a question or idles on purpose. `with_times` puts the time before each line, for a command
    that keeps running. A block inside another one shares the outer display.
    """
    outer = _current_display.get()
    if outer:
        yield outer.advance
        return
    display = _Display(doing, with_times)
    token = _current_display.set(display)
    try:
        with logging_to(display), display.running():
            yield display.advance
    finally:
        _current_display.reset(token)


@contextmanager
def logging_to(handler: logging.Handler) -> Iterator[None]:
    """Send the messages of dopafed's packages to `handler`, and to none of the root's, while the block runs."""
    loggers = [logging.getLogger(name) for name in PACKAGES]
    before = [(logger.level, logger.propagate) for logger in loggers]
    for logger in loggers:
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False  # Importing Opacus gives the root logger a handler of its own.
    try:
        yield
    finally:
        for logger, (level, propagate) in zip(loggers, before, strict=True):
            logger.removeHandler(handler)
            logger.setLevel(level)
            logger.propagate = propagate


class Shown(dict[str, Any]):
    """A result of the Python API: a plain dictionary that a notebook shows as its `page`, or else as its `words`."""

    def __init__(self, values: Mapping[str, Any], *, page: str | None = None, words: str = "") -> None:
        super().__init__(values)
        self._page = page
        self.words = words

    def _repr_html_(self) -> str:
        if self._page is None:
            return f"<pre>{html.escape(self.words)}</pre>"
        style = "width: 100%; height: 40rem; border: 0"
        return f'<iframe sandbox="allow-downloads" style="{style}" srcdoc="{html.escape(self._page)}"></iframe>'


def duration(seconds: float) -> str:
    """Return a length of time in the largest unit of which it has at least two, such as "40 seconds"."""
    for unit, length in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f} {unit}"
    return f"{seconds:.0f} seconds"


def harmless(line: str) -> str:
    """Escape the characters with which text from outside, such as a file's name, could steer a terminal."""
    return line.translate({ord(letter): ascii(letter)[1:-1] for letter in unsafe_characters(line)})


def as_text(cell: str) -> str:
    """Keep a spreadsheet from running a cell as a formula, even one that cuts its rows at semicolons or tabs."""
    return _FORMULA.sub("'", cell)
