"""How a simulation's processes report to the command that started them, and how the command follows them.

Each process has a `Reporter`, which writes events as lines of JSON to one local pipe. The command reads them back
and hands them to a `Watch`.
"""

import json
import logging
import os
import signal
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from dopafed.simulation.setup import SERVER, Setup
from dopafed_common.display import EMBEDDING, READING, ROUNDS, STUDENT, TEACHERS, Progress
from dopafed_common.errors import RunError, UserError
from dopafed_common.reports.result import Seconds
from dopafed_common.storage import write_whole

log = logging.getLogger(__name__)

LOG = "processes.log"
_PROCESSES = "processes.json"
# A pipe keeps one write whole only up to 4,096 bytes, and JSON can make twelve of a character.
_MAX_CHUNK = 300
_PROGRESS_INTERVAL = 0.1

Kind = Literal["started", "progress", "log", "text", "mistake", "failure", "ended"]


class Event(NamedTuple):
    """One report from a process. Its `numbers` are a process id, the steps done and in all, a log level or a status."""

    process: str
    kind: Kind
    text: str = ""
    numbers: tuple[int, ...] = ()


class Reporter(logging.Handler):
    """Writes one process's messages and progress to the pipe."""

    def __init__(self, process: str, descriptor: int) -> None:
        super().__init__()
        self._process = process
        self._descriptor = descriptor
        self._last_progress = 0.0

    def send(self, kind: Kind, text: str = "", *numbers: int) -> None:
        """Send an event. A long text goes ahead in chunks, which `events_in` joins."""
        with self.lock:  # type: ignore[union-attr]
            while len(text) > _MAX_CHUNK:
                self._write(Event(self._process, "text", text[:_MAX_CHUNK]))
                text = text[_MAX_CHUNK:]
            self._write(Event(self._process, kind, text, numbers))

    def emit(self, record: logging.LogRecord) -> None:
        self.send("log", self.format(record), record.levelno)

    def progress(self, job: str, done: int, total: int) -> None:
        """Send a job's progress, unless some was sent a moment ago. Its start and its end are always sent."""
        if done in (0, total) or time.monotonic() > self._last_progress + _PROGRESS_INTERVAL:
            self._last_progress = time.monotonic()
            self.send("progress", job, done, total)

    def _write(self, event: Event) -> None:
        os.write(self._descriptor, json.dumps(event).encode() + b"\n")


def events_in(lines: Iterable[bytes]) -> Iterator[Event]:
    """Yield the events in the pipe's lines, each with its whole text."""
    chunks: dict[str, str] = {}
    for line in lines:
        event = Event(*json.loads(line))
        text = chunks.pop(event.process, "") + event.text
        if event.kind == "text":
            chunks[event.process] = text
        else:
            yield event._replace(text=text)


class Watch:
    """Shows the processes' progress as that of one study, times it, and raises an error if it cannot go on."""

    def __init__(self, workspace: Path, setup: Setup, images: int, progress: Progress, started: float) -> None:
        self.finished = False
        self._workspace = workspace
        self._setup = setup
        self._images = images
        self._progress = progress
        self._started = started
        self._alive = set(setup.hospitals)
        self._process_ids: dict[str, int] = {}
        self._warnings: Counter[tuple[str, ...]] = Counter()
        self._read: dict[str, int] = {}
        self._taught: dict[str, int] = {}
        self._spans: dict[str, tuple[float, float]] = {}

    def take(self, event: Event) -> None:
        """Act on one event."""
        match event.kind:
            case "started":
                self._process_ids[event.process] = event.numbers[0]
                if len(self._process_ids) > len(self._setup.hospitals):
                    write_whole(self._workspace / _PROCESSES, json.dumps(self._process_ids, indent=2).encode())
            case "progress":
                self._advance(event.process, event.text, *event.numbers)
            case "log" if event.numbers[0] == logging.WARNING:
                self._warn(event.process, event.text)
            case "mistake":
                raise UserError(event.text)
            case "failure":
                raise RunError(f"{event.process} failed: {event.text}")
            case "log" if event.numbers[0] > logging.WARNING:
                raise RunError(f"{event.process} failed: {event.text}")
            case "ended":
                self._ended(event.process, event.numbers[0])

    def seconds(self) -> Seconds:
        """Return how long the phases of the finished simulation took."""
        first_round, last_round = self._spans[ROUNDS]
        lengths = {job: end - start for job, (start, end) in self._spans.items()}
        embedding = sum(length for job, length in lengths.items() if job.startswith((EMBEDDING, READING)))
        return Seconds(
            startup=round(first_round - self._started - embedding, 2),
            embedding=round(embedding, 2),
            training=round(last_round - first_round + lengths.get(STUDENT, 0), 2),
            total=round(time.monotonic() - self._started, 2),
        )

    def _warn(self, process: str, text: str) -> None:
        """Show only the first of the warnings that start alike, since ten hospitals often say the same thing."""
        opening = tuple(text.split()[:3])
        self._warnings[opening] += 1
        if self._warnings[opening] == 1:
            log.warning("%s: %s", process, text)
        elif self._warnings[opening] == 2:
            log.warning("More warnings like that are in %s", self._workspace / LOG)

    def _advance(self, process: str, job: str, done: int, total: int) -> None:
        """Show the server's progress as it is, and the hospitals' reading and teaching as sums over all of them."""
        if job in (EMBEDDING, READING) and process == SERVER:
            job = f"{job}, server"
        elif job in (EMBEDDING, READING):
            if self._read.get(process) == done or sum(self._read.values()) == self._images:
                return
            self._read[process] = done
            job, done, total = f"{job}, hospitals", sum(self._read.values()), self._images
        elif job == TEACHERS:
            self._taught[process] = done
            done, total = sum(self._taught.values()), total * len(self._setup.hospitals)
        elif process != SERVER:
            return
        elif job == ROUNDS and job not in self._spans and 0 < sum(self._read.values()) < self._images:
            # The hospitals have read all that they train on. Their other images are held out for evaluation.
            self._progress(next(name for name in self._spans if name.endswith("hospitals")), self._images, self._images)
        now = time.monotonic()
        self._spans[job] = self._spans.get(job, (now, now))[0], now
        self._progress(job, done, total)

    def _ended(self, process: str, status: int) -> None:
        how = f"was ended by {signal.Signals(-status).name}" if status < 0 else f"ended with status {status}"
        if process == SERVER:
            if status:
                raise RunError(f"The server {how}.")
            self.finished = True
            return
        self._alive.remove(process)
        quorum = self._setup.plan.privacy.quorum
        if ROUNDS not in self._spans:
            raise RunError(f"{process} {how} before the first round.")
        if len(self._alive) < quorum:
            raise RunError(f"{process} {how}, which leaves fewer than the {quorum} hospitals that a round needs.")
        log.warning("%s %s. The others go on.", process, how)
