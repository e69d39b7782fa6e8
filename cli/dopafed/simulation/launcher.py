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

import numpy as np
import torch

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
from dopafed_client.adaptation.fitting import Examples, numbered
from dopafed_client.adaptation.models import adapter_for, own_models
from dopafed_client.home.folder import NodeHome
from dopafed_client.node.join import join
from dopafed_client.node.participant import SIMULATED
from dopafed_client.node.service import run_node
from dopafed_common.data.listing import Listing, require_no_problems
from dopafed_common.data.parallel import CORES
from dopafed_common.data.records import files_of
from dopafed_common.display import OWN_MODELS, Progress, logging_to
from dopafed_common.errors import DopafedError, UserError
from dopafed_common.inference.prediction import model_path
from dopafed_common.inputs.backbones.pin import DEFAULT_BACKBONE
from dopafed_common.inputs.backbones.runtimes import has_openvino
from dopafed_common.inputs.backbones.transformers_network import import_transformers
from dopafed_common.inputs.machine import Machine
from dopafed_common.models.classifier import Classifier
from dopafed_common.reports import folder as run_folder
from dopafed_common.storage import write_whole
from dopafed_server.enrolment.home import ServerHome
from dopafed_server.planning.own_images import OwnImages
from dopafed_server.rounds.delays import Limits
from dopafed_server.service import study_server

_STDOUT = 1
# The hospitals share one machine, so a large network's round can be slow. One that ends is noticed at once.
_LONG_ROUND = 86_400.0


def _server(workspace: Path, setup: Setup, reporter: Reporter) -> None:
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(CORES)
    home, machine = ServerHome(workspace), Machine(Path(setup.cache) / "server", setup.device)
    folder = home.folder / SERVER_RUN
    limits = Limits.fixed(_LONG_ROUND if setup.plan.model.family.is_large else Limits().round_timeout)
    # The command shows the first error that reaches it. The server reports its own while it is still listening, so
    # that report is ahead of any from a hospital that then loses its connection.
    with study_server(home, setup.plan, folder) as server, _reporting_errors(reporter):
        server.run(machine, reporter.progress, limits, test_source=setup.test_source, patients=setup.patients)
    if setup.adapt:
        _score_own_models(workspace, setup, folder, reporter.progress)
    gc.collect()  # This removes the study's temporary files. A forked process ends without Python's own clean-up.


def _score_own_models(workspace: Path, setup: Setup, run: Path, progress: Progress) -> None:
    """Write what each hospital scores alone, with the model in `run` and with an adapted one, if there is a test set.

    The server and the hospitals have cached every image.
    """
    plan, cache = setup.plan, Path(setup.cache)
    images = OwnImages.public(plan).with_test(plan)
    if not images.test:
        return
    at_server = Classifier.open(model_path(run), Machine(cache / "server", setup.device))
    shared = Classifier.open(model_path(run), Machine(cache / "hospitals", setup.device))
    each_alone = numbered(images.test)
    test = adapter_for(at_server).read(images.test, images.test_labels, each_alone, quick=False, private=False)

    def shares() -> Iterator[tuple[str, Examples]]:
        for done, name in enumerate(setup.hospitals):
            progress(OWN_MODELS, done, len(setup.hospitals))
            share = _share_in(hospital_home(workspace, name), setup)
            if share.records:
                paths = [record.path for record in share.records]
                labels = plan.task.labels.targets(share.records, shared.classes, share.source)
                patients = numbered([record.patient or record.path for record in share.records])
                yield name, adapter_for(shared).read(paths, labels, patients, quick=True)
        progress(OWN_MODELS, len(setup.hospitals), len(setup.hospitals))

    owners = np.array([setup.test_owners.get(str(files_of(path)[0]), "") for path in images.test])
    owned = {name: owners == name for name in setup.hospitals} if any(owners) else None
    scores = own_models(shared, shares(), test, owned)
    if scores:
        write_whole(workspace / run_folder.OWN_MODELS, scores.encoded())


def _share_in(folder: Path, setup: Setup) -> Listing:
    plan = setup.plan
    listing = plan.task.labels.list_examples(folder / SHARE, setup.reading, plan.classes, plan.model.scope)
    return require_no_problems(listing)


def _hospital(folder: Path, setup: Setup, reporter: Reporter) -> None:
    torch.set_num_threads(max(1, CORES // len(setup.hospitals)))
    home = join(folder, folder / f"{folder.name}.invite", patience=600)
    trust_cards(home)
    add_share(home, _share_in(folder, setup), setup.plan.privacy, setup.accept_ids, setup.reading)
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
    importlib.import_module("dopafed_client.boundary.preparation")
    if setup.plan.distillation:
        importlib.import_module("dopafed_common.models.students.networks")
    if setup.plan.model.family.has_backbone:
        importlib.import_module("huggingface_hub.file_download")
    # With a warm cache, a head loads no backbone, and these imports would only delay its start.
    is_first_run = setup.plan.model.family.has_backbone and not any(Path(setup.cache, "hospitals").glob("*"))
    runs_in_openvino = setup.plan.model.name == DEFAULT_BACKBONE and setup.device == "cpu" and has_openvino()
    if setup.plan.model.tune or (is_first_run and not runs_in_openvino):
        import_transformers()
    if is_first_run and runs_in_openvino:
        importlib.import_module("dopafed_common.inputs.backbones.openvino_network")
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
