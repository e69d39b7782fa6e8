"""What a simulation's processes tell the command that started them, as lines of JSON through a local pipe."""

import json
import logging
import os
import time
from typing import Literal, NamedTuple

# A pipe keeps one write whole only up to 4,096 bytes, and JSON can make twelve of a character.
_PIECE = 300
_PROGRESS_INTERVAL = 0.1

Kind = Literal["started", "progress", "log", "text", "mistake", "failure", "ended"]


class Event(NamedTuple):
    process: str
    kind: Kind
    text: str = ""
    numbers: tuple[int, ...] = ()


class Reporter(logging.Handler):
    def __init__(self, process: str, descriptor: int) -> None:
        super().__init__()
        self._process = process
        self._descriptor = descriptor
        self._last_progress = 0.0

    def send(self, kind: Kind, text: str = "", *numbers: int) -> None:
        """A long text goes ahead in pieces, which `Receiver` joins."""
        with self.lock:  # type: ignore[union-attr]
            while len(text) > _PIECE:
                self._write(Event(self._process, "text", text[:_PIECE]))
                text = text[_PIECE:]
            self._write(Event(self._process, kind, text, numbers))

    def emit(self, record: logging.LogRecord) -> None:
        self.send("log", self.format(record), record.levelno)

    def progress(self, job: str, done: int, total: int) -> None:
        if done in (0, total) or time.monotonic() > self._last_progress + _PROGRESS_INTERVAL:
            self._last_progress = time.monotonic()
            self.send("progress", job, done, total)

    def _write(self, event: Event) -> None:
        os.write(self._descriptor, json.dumps(event).encode() + b"\n")


class Receiver:
    def __init__(self) -> None:
        self._pieces: dict[str, str] = {}

    def take(self, line: bytes) -> Event | None:
        event = Event(*json.loads(line))
        text = self._pieces.pop(event.process, "") + event.text
        if event.kind == "text":
            self._pieces[event.process] = text
            return None
        return event._replace(text=text)
