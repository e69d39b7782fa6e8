"""Following a simulation's processes: their progress, their time, and whether the run can go on."""

import json
import logging
import signal
import time
from collections import Counter
from pathlib import Path

from dopafed.simulation.events import Event
from dopafed.simulation.setup import SERVER, Setup
from dopafed_common.errors import RunError, UserError
from dopafed_common.progress import EMBEDDING, READING, ROUNDS, STUDENT, TEACHERS, Progress
from dopafed_common.reports.result import Seconds
from dopafed_common.storage import write_whole

log = logging.getLogger(__name__)

LOG = "processes.log"
_PROCESSES = "processes.json"


class Watch:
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
        """Ten hospitals often say the same thing, so only the first warning that starts alike is shown."""
        opening = tuple(text.split()[:3])
        self._warnings[opening] += 1
        if self._warnings[opening] == 1:
            log.warning("%s: %s", process, text)
        elif self._warnings[opening] == 2:
            log.warning("More warnings like that are in %s", self._workspace / LOG)

    def _advance(self, process: str, job: str, done: int, total: int) -> None:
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
            # The rest are held out for evaluation.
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
