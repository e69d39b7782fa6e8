"""The simulation's server and hospital processes.

This program imports the slow libraries once and then forks, so that eleven processes start in the time of one. It
reads no images and makes no agreement keys: each process does that for itself, with the code of a deployment.
"""

import gc
import importlib
import multiprocessing
import multiprocessing.connection
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from dopafed.simulation.own_models import of_simulation
from dopafed.simulation.setup import (
    SERVER,
    SERVER_RUN,
    SETUP,
    SHARE,
    Setup,
    add_share,
    approve_unreviewed,
    hospital_home,
    trust_cards,
)
from dopafed.simulation.watch import Reporter
from dopafed_client.home.folder import NodeHome
from dopafed_client.node.join import join
from dopafed_client.node.participant import SIMULATED
from dopafed_client.node.service import run_node
from dopafed_common.data.listing import require_no_problems
from dopafed_common.data.parallel import CORES
from dopafed_common.display import logging_to
from dopafed_common.errors import DopafedError, UserError
from dopafed_common.inputs.backbones.transformers_network import import_transformers
from dopafed_common.inputs.machine import Machine
from dopafed_common.reports.folder import OWN_MODELS
from dopafed_common.storage import write_whole
from dopafed_server.enrolment.home import ServerHome
from dopafed_server.service import ROUND_TIMEOUT, study_server

_STDOUT = 1
# The hospitals share one machine, so a large network's round can be slow. One that ends is noticed at once.
_LONG_ROUND = 86_400.0


def _server(workspace: Path, setup: Setup, reporter: Reporter) -> None:
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(CORES)
    home, machine = ServerHome(workspace), Machine(Path(setup.cache) / "server", setup.device)
    folder = home.folder / SERVER_RUN
    round_timeout = _LONG_ROUND if setup.plan.model.family.is_large else ROUND_TIMEOUT
    # The command shows the first error that reaches it. The server reports its own while it is still listening, so
    # that report is ahead of any from a hospital that then loses its connection.
    with study_server(home, setup.plan, folder) as server, _reporting_errors(reporter):
        server.run(machine, reporter.progress, round_timeout, test_source=setup.test_source, patients=setup.patients)
    own_models = of_simulation(workspace, setup, folder, reporter.progress) if setup.adapt else None
    if own_models:
        write_whole(workspace / OWN_MODELS, own_models.encoded())
    gc.collect()  # This removes the study's temporary files. A forked process ends without Python's own clean-up.


def _hospital(folder: Path, setup: Setup, reporter: Reporter) -> None:
    torch.set_num_threads(max(1, CORES // len(setup.hospitals)))
    home = join(folder, folder / f"{folder.name}.invite", patience=600)
    trust_cards(home)
    plan, reading = setup.plan, setup.reading
    listing = require_no_problems(
        plan.task.labels.list_examples(folder / SHARE, reading, plan.classes, plan.model.scope)
    )
    add_share(home, listing, plan.privacy, setup.accept_ids, reading)
    threading.Thread(target=_operator, args=(home, reporter), daemon=True).start()
    # The server has embedded the public images already, so the hospitals find them in its cache.
    cache = Path(setup.cache)
    machine = Machine(cache / "hospitals", setup.device, public_cache=cache / "server")
    run_node(home, machine, reporter.progress, mode=SIMULATED)


def _operator(home: NodeHome, reporter: Reporter) -> None:
    with _reporting_errors(reporter):
        while not approve_unreviewed(home):
            time.sleep(0.05)


@contextmanager
def _reporting_errors(reporter: Reporter) -> Iterator[None]:
    """Tell the command of an error in the block, and end the process."""
    try:
        yield
    except (DopafedError, OSError) as error:
        reporter.send("mistake" if isinstance(error, UserError) else "failure", str(error))
        os._exit(1)
    except Exception:
        reporter.send("failure", traceback.format_exc())
        os._exit(1)


def _process(workspace: Path, setup: Setup, hospital: str | None) -> None:
    # Events keep standard output to themselves; what a library prints goes to the log.
    reporter = Reporter(hospital or SERVER, os.dup(_STDOUT))
    os.dup2(sys.stderr.fileno(), _STDOUT)
    threading.Thread(target=_end_with_the_command, daemon=True).start()
    reporter.send("started", "", os.getpid())
    with logging_to(reporter), _reporting_errors(reporter):
        if hospital:
            _hospital(hospital_home(workspace, hospital), setup, reporter)
        else:
            _server(workspace, setup, reporter)


def _end_with_the_command() -> None:
    """End this process once the command has. It holds our standard input open, which closes even after SIGKILL."""
    os.read(0, 1)
    os._exit(0)


def main(workspace: Path) -> None:
    """Start the workspace's server and hospitals, and report how each of them ends."""
    setup = Setup.checked((workspace / SETUP).read_bytes(), "The simulation")
    if setup.plan.distillation:
        importlib.import_module("dopafed_common.models.students.networks")
    if setup.plan.model.family.has_backbone:
        importlib.import_module("huggingface_hub.file_download")
    # With a warm cache, a head loads no backbone, and these imports would only delay its start.
    is_first_run = setup.plan.model.family.has_backbone and not any(Path(setup.cache, "hospitals").glob("*"))
    if setup.plan.model.tune or is_first_run:
        import_transformers()
    gc.freeze()  # Otherwise each process's collector would touch, and so copy, the memory that they share.
    # macOS's system libraries do not survive a fork, and Windows has none.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    running = {}
    for hospital in (None, *setup.hospitals):
        process = context.Process(target=_process, args=(workspace, setup, hospital))  # type: ignore[attr-defined]
        process.start()
        running[process.sentinel] = hospital or SERVER, process
    while running:
        for sentinel in multiprocessing.connection.wait(list(running)):
            name, process = running.pop(sentinel)
            process.join()
            try:
                Reporter(name, _STDOUT).send("ended", "", process.exitcode)
            except BrokenPipeError:
                continue
    os._exit(0)  # Unloading torch would take a second.


if __name__ == "__main__":
    main(Path(sys.argv[1]))
