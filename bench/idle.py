"""The memory of a node and its children before, during and after a study with the default model.

    python bench/idle.py

Three real nodes and a server run on generated cells. The figures are resident sizes, beside that of a process that has
only imported torch and Opacus.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from dopafed.simulation.demo import CLASSES, write_cells
from dopafed.simulation.setup import free_port
from dopafed_client.consent.approval import approve
from dopafed_client.consent.datasets import add_dataset
from dopafed_client.node.join import join
from dopafed_client.node.status import status_of
from dopafed_common.data.listing import read_listing
from dopafed_server.enrolment.home import ServerHome

IMPORTS = "import opacus, psutil, torch; print(psutil.Process().memory_info().rss)"


def megabytes(process: psutil.Process) -> float:
    total = 0
    for member in (process, *process.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            total += member.memory_info().rss
    return total / 1e6


def wait_for(condition: Callable[[], object]) -> None:
    while not condition():
        time.sleep(0.2)


def main(folder: Path, stack: ExitStack) -> None:
    def start(*arguments: object) -> subprocess.Popen[bytes]:
        command = [sys.executable, "-m", "dopafed", *map(str, arguments)]
        process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL))
        stack.callback(process.kill)
        return process

    data, server = write_cells(folder / "cells", 30, 2), ServerHome.create(folder, f"127.0.0.1:{free_port()}", None)
    (folder / "study.toml").write_text(f"classes = {list(CLASSES)}\nhospitals = {list('abc')}\n")
    serving = start("server", "run", folder / "study.toml", "--home", folder)
    homes = [join(folder / name, server.invite(name, folder), 120) for name in "abc"]
    for home in homes:
        add_dataset(home, "cells", read_listing(data), epsilon_cap=8.0, delta_cap=1e-4, unit=None, colluders=1)
    node, *_ = [psutil.Process(start("node", "run", "--home", home.folder.parent).pid) for home in homes]
    wait_for(lambda: all(status_of(home)["requests"] for home in homes))
    time.sleep(5)  # By then it has begun to price the request.
    wait_for(lambda: not node.children())
    sizes = {"before": megabytes(node), "at the peak": 0.0}
    for home in homes:
        approve(home, home.proposal_digests()[0], None)
    while serving.poll() is None:
        sizes["at the peak"] = max(sizes["at the peak"], megabytes(node))
        time.sleep(0.1)
    if serving.returncode:
        sys.exit("The study failed.")
    wait_for(lambda: not node.children())
    sizes["after"] = megabytes(node)
    imports = int(subprocess.check_output([sys.executable, "-c", IMPORTS])) / 1e6
    print(f"torch and Opacus alone: {imports:.0f} MB")
    for moment, size in sizes.items():
        print(f"{moment}: {size:.0f} MB, {size / imports:.2f} times that")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as processes:
        main(Path(scratch), processes)
