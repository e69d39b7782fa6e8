"""A round on a stock Flower SuperLink with three SuperNodes, whose clients do no work.

    python bench/superlink.py NUMBERS QUERY_BYTES

It prints the median seconds of a round.
"""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from dopafed.simulation.setup import free_port

_PROJECT = """
[project]
name = "idle"
version = "1.0.0"
description = "Rounds without work"
license = "MIT"
dependencies = []
[tool.flwr.app]
publisher = "dopafed"
components = { serverapp = "idle:server_app", clientapp = "idle:client_app" }
"""
_APP = """
import pathlib, statistics, time
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

server_app = ServerApp()
client_app = ClientApp()

def content(size):
    return RecordDict({{"idle": ConfigRecord({{"payload": bytes(size)}})}})

@client_app.train()
def answer(message, context):
    return Message(content({reply}), reply_to=message)

@server_app.main()
def main(grid, context):
    while len(nodes := list(grid.get_node_ids())) < 3:
        time.sleep(0.5)
    seconds = []
    for _ in range(6):
        started = time.monotonic()
        replies = list(grid.send_and_receive([Message(content({query}), node, "train") for node in nodes]))
        assert sum(reply.has_content() for reply in replies) == 3
        seconds.append(time.monotonic() - started)
    pathlib.Path({out!r}).write_text(str(statistics.median(seconds[1:])))
"""


@contextmanager
def flower(program: str, *arguments: object, home: Path) -> Iterator[subprocess.Popen[bytes]]:
    """One of Flower's own programs. It starts others, so all its descendants end with it."""
    home.mkdir(exist_ok=True)
    environment = os.environ | {
        "FLWR_HOME": str(home),
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }
    with (home / "log").open("a") as log:
        process = subprocess.Popen([program, *map(str, arguments)], env=environment, stdout=log, stderr=log)
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            for member in [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    member.send_signal(signal.SIGKILL)
        process.wait()


@contextmanager
def federation(folder: Path, node_configs: list[str]) -> Iterator[None]:
    """A SuperLink on loopback, and a SuperNode for each configuration."""
    options, port = ("--insecure", "--host", "127.0.0.1", "--port"), free_port()
    (folder / "cli").mkdir()
    (folder / "cli" / "config.toml").write_text(
        f'[superlink.loopback]\naddress = "127.0.0.1:{port}"\ninsecure = true\n'
    )
    with ExitStack() as stack:
        no_installs = "--disable-runtime-dependency-installation"
        link = stack.enter_context(flower("flower-superlink", *options, port, no_installs, home=folder / "link"))
        while not _accepts(port):
            if link.poll() is not None:
                raise RuntimeError((folder / "link" / "log").read_text())
            time.sleep(0.05)
        for number, config in enumerate(node_configs):
            node = *options, free_port(), "--superlink", f"127.0.0.1:{port}", "--node-config", config
            stack.enter_context(flower("flower-supernode", *node, home=folder / f"supernode-{number}"))
        yield


def submit(folder: Path, app: Path, *arguments: str) -> None:
    with flower("flwr", "run", app, "loopback", *arguments, home=folder / "cli") as submission:
        if submission.wait(120):
            raise RuntimeError((folder / "cli" / "log").read_text())


def _accepts(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def main(numbers: int, query: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (app := folder / "idle").mkdir()
        (app / "pyproject.toml").write_text(_PROJECT)
        (app / "idle.py").write_text(_APP.format(reply=8 * numbers, query=query, out=str(out := folder / "seconds")))
        with federation(folder, [f"number={number}" for number in range(3)]):
            submit(folder, app)
            deadline = time.monotonic() + 300
            while not (out.exists() and out.read_text()):
                if time.monotonic() > deadline:
                    sys.exit((folder / "link" / "log").read_text())
                time.sleep(0.5)
        print(out.read_text())


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
