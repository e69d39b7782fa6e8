"""Running the installed command as a user would."""

import io
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from types import SimpleNamespace

from dopafed.commands.main import _status
from warm_start import SCRIPTS

COMMAND = [sys.executable, "-m", "dopafed"]
"""This is forked from a warm parent, and so are the processes that it starts. See bench/warm_start.py."""
COLD_COMMAND = [str(SCRIPTS / "dopafed")]
"""This and the processes that it starts are new interpreters, which import everything for themselves."""
HUNG = 900
"""Seconds after which a study is taken to hang. On a slow and busy machine, the demo takes a third of that."""


def dopafed(*arguments, status=0, cwd=None, command=COMMAND):
    done = subprocess.run([*command, *map(str, arguments)], capture_output=True, text=True, cwd=cwd, timeout=HUNG)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done


def in_process(*arguments, status=0):
    """Run a command in the test's own process, where the test's patches and log capture apply."""
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        assert _status(list(map(str, arguments))) == status, err.getvalue()
    return SimpleNamespace(out=out.getvalue(), err=err.getvalue())


@contextmanager
def running(*arguments, log, cwd=None, command=COMMAND):
    with log.open("a") as output:
        process = subprocess.Popen([*command, *map(str, arguments)], stdout=output, stderr=output, cwd=cwd)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def eventually(condition, seconds=HUNG // 2):
    """The first true value of `condition`. The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while True:
        start = time.thread_time()
        value = condition()
        if value:
            return value
        assert time.monotonic() < deadline, "gave up waiting"
        cost = time.thread_time() - start
        time.sleep(min(0.02 + 10 * cost, 0.2))  # A condition that reads a ledger would otherwise fill a core.


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"
