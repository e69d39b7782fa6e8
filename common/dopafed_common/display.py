"""Progress and messages on standard error: bars on a terminal, and an occasional line anywhere else."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

from rich import progress as bars
from rich.console import Console

from dopafed_common.progress import Progress

PACKAGES = ("dopafed", "dopafed_common", "dopafed_server", "dopafed_client")
_LINE_INTERVAL = 10.0


class _Display(logging.Handler):
    def __init__(self, with_times: bool) -> None:
        super().__init__()
        self._with_times = with_times
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        self.bars = bars.Progress(
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(),
            bars.MofNCompleteColumn(),
            bars.TimeRemainingColumn(elapsed_when_finished=True),
            console=self._console,
            disable=not self._console.is_terminal,
            redirect_stdout=False,
        )
        self._tasks: dict[str, bars.TaskID] = {}
        self._last_line: dict[str, float] = {}

    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.capitalize()}: " if record.levelno >= logging.WARNING else ""
        self._print(prefix + self.format(record))

    def advance(self, job: str, done: int, total: int) -> None:
        if job not in self._tasks:
            if not total:
                return
            self.bars.start()
            self._tasks[job] = self.bars.add_task(job, total=total, completed=done)
            self._last_line[job] = time.monotonic()
        self.bars.update(self._tasks[job], completed=done, total=total)
        if self.bars.disable and (done == total or time.monotonic() > self._last_line[job] + _LINE_INTERVAL):
            left = next(task.time_remaining for task in self.bars.tasks if task.id == self._tasks[job])
            self._print(f"{job}: {done}/{total}" + (f", {timedelta(seconds=left)} left" if left else ""))
            self._last_line[job] = time.monotonic()
        if done == total:
            del self._tasks[job]

    def _print(self, words: str) -> None:
        self._console.print(
            f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ} {words}" if self._with_times else words, soft_wrap=True
        )


@contextmanager
def logging_to(handler: logging.Handler) -> Iterator[None]:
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


@contextmanager
def showing(*, with_times: bool = False) -> Iterator[Progress]:
    """A command that keeps running puts the time before each line."""
    display = _Display(with_times)
    try:
        with logging_to(display):
            yield display.advance
    finally:
        if display.bars.live.is_started:
            display.bars.stop()
