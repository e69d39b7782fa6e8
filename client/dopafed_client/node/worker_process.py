"""The worker in a process of its own, which lives only while it has work. Its memory goes back when it ends.

Both ways, a message is a line of JSON and then a payload. Nothing is pickled, so no reply can run code here. The worker
also sends a heartbeat, by which `node status` tells one that is frozen from one that has much to do.
"""

import json
import logging
import os
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from dopafed_client.home.folder import NodeFolder
from dopafed_client.node.worker import Job, Worker, flush_subnormals, in_words
from dopafed_common import tune_garbage_collector
from dopafed_common.display import Progress, logging_to
from dopafed_common.errors import DopafedError, RunError
from dopafed_common.inputs.machine import Machine
from dopafed_common.wire.messages import Refusal, Refused

log = logging.getLogger(__name__)

_TIDY_INTERVAL = 1.0
_PAUSE_AFTER_A_CRASH = 10.0
_HEARTBEAT = 1.0
_Message = tuple[list[Any], bytes]


class WorkerProcess:
    """The node's handle on its worker's process, which it starts for a job and ends when no study is open."""

    def __init__(self, home: NodeFolder, machine: Machine, progress: Progress, is_gone: Callable[[], bool]) -> None:
        # With -P, no file in the current folder is imported.
        self._command = [sys.executable, "-P", "-m", __name__, str(home.folder.parent), machine.device]
        self._progress = progress
        self._is_server_gone = is_gone
        self._turn = threading.RLock()
        self._process: subprocess.Popen[bytes] | None = None
        self._replies: queue.SimpleQueue[_Message | None] = queue.SimpleQueue()
        self._crash = 0.0, ""
        """After a crash, the time until which jobs fail without a new process, and their error."""
        self._heard = 0.0
        self._closed = threading.Event()
        threading.Thread(target=self._keep_tidy, daemon=True).start()

    def do(self, job: Job, header: str = "", payload: bytes = b"") -> bytes:
        with self._turn:
            if job is not Job.FINISH and time.monotonic() < self._crash[0]:
                raise RunError(self._crash[1])
            process = self._process or self._start()
            assert process.stdin is not None
            with suppress(OSError):  # It has ended, and the reader says so.
                _send(process.stdin, [job, header], payload)
            match self._replies.get():
                case ["reply"], bytes(reply):
                    return reply
                case ["refusal", int(code)], _:
                    raise Refused(Refusal(code))
                case ["error", str(words)], _:
                    raise RunError(words)
            words = f"The study's process ended with status {self._stop()}. If that is -9, it may have lacked memory."
            self._crash = time.monotonic() + _PAUSE_AFTER_A_CRASH, words
            raise RunError(words)

    def silent_since(self) -> float | None:
        return self._heard if self._process else None

    def close(self) -> None:
        self._closed.set()
        process = self._process
        if process:
            process.kill()
        with self._turn:
            self._stop()

    def _start(self) -> "subprocess.Popen[bytes]":
        # In a session of its own, Ctrl-C does not reach it. It ends when its input closes, however this process ends.
        pipe, self._heard = subprocess.PIPE, time.time()
        self._process = subprocess.Popen(self._command, stdin=pipe, stdout=pipe, start_new_session=True)
        self._replies = queue.SimpleQueue()
        threading.Thread(target=self._listen, args=(self._process.stdout, self._replies), daemon=True).start()
        return self._process

    def _stop(self) -> int | None:
        process, self._process = self._process, None
        if process is None or process.stdin is None:
            return None
        with suppress(OSError):
            process.stdin.close()
        process.kill()
        return process.wait()

    def _listen(self, stream: IO[bytes], replies: "queue.SimpleQueue[_Message | None]") -> None:
        try:
            with stream:
                for message in _messages(stream):
                    self._heard = time.time()
                    match message[0]:
                        case ["alive"]:
                            pass
                        case ["log", int(level), str(words)]:
                            log.log(level, "%s", words)
                        case ["progress", str(job), int(done), int(total)]:
                            self._progress(job, done, total)
                        case _:
                            replies.put(message)
        finally:
            replies.put(None)

    def _keep_tidy(self) -> None:
        while not self._closed.wait(_TIDY_INTERVAL):
            with self._turn, suppress(DopafedError):  # The server's next request meets the fault too, and reports it.
                header = "gone" if self._is_server_gone() else ""
                if self._process and not self.do(Job.TIDY, header):
                    self._stop()


def _send(stream: IO[bytes], head: list[Any], payload: bytes = b"") -> None:
    stream.write(json.dumps([len(payload), *head]).encode() + b"\n")
    stream.write(payload)
    stream.flush()


def _messages(stream: IO[bytes]) -> Iterator[_Message]:
    """Yield whole messages until the stream ends."""
    for line in stream:
        if not line.endswith(b"\n"):
            return
        size, *head = json.loads(line)
        payload = stream.read(size)
        if len(payload) < size:
            return
        yield head, payload


class _Parent(logging.Handler):
    """The node, as the worker's process sees it. The process ends as soon as either pipe to the node closes."""

    def __init__(self) -> None:
        super().__init__()
        self._stream = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # What a library prints goes to the log.
        self.requests: queue.SimpleQueue[_Message] = queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()
        threading.Thread(target=self._beat, daemon=True).start()

    def send(self, *head: object, payload: bytes = b"") -> None:
        with self.lock:  # type: ignore[union-attr]
            try:
                _send(self._stream, list(head), payload)
            except OSError:  # The node has been killed.
                os._exit(0)

    def emit(self, record: logging.LogRecord) -> None:
        self.send("log", record.levelno, self.format(record))

    def _beat(self) -> None:
        while True:
            self.send("alive")
            time.sleep(_HEARTBEAT)

    def _listen(self) -> None:
        try:
            for request in _messages(sys.stdin.buffer):
                self.requests.put(request)
        finally:
            os._exit(0)


def _serve(parent: _Parent, home: NodeFolder, device: str) -> None:
    worker = Worker(home, home.machine(device), lambda *step: parent.send("progress", *step))
    while True:
        (job, header), payload = parent.requests.get()
        try:
            if job == Job.OPEN:
                flush_subnormals()
            parent.send("reply", payload=worker.do(Job(job), header, payload))
        except Refused as refused:
            parent.send("refusal", refused.refusal)
        except Exception as error:
            parent.send("error", in_words(error))


if __name__ == "__main__":
    tune_garbage_collector()
    node = _Parent()
    with logging_to(node):
        _serve(node, NodeFolder(Path(sys.argv[1])), sys.argv[2])
