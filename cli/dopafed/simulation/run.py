"""Running a simulation: a real server and real hospitals, as processes on this machine.

The command lays out a workspace, starts the launcher and follows its processes until the server ends. It then copies
the server's run folder to the user's, and adds what only a simulation knows: its time, each hospital's own models, and
whether a validated model was trained on the scored files.
"""

import csv
import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from dopafed.simulation.setup import SERVER_RUN, SHARE, WORKSPACE, hospital_home, lay_out, make_room
from dopafed.simulation.shares import SharedData
from dopafed.simulation.watch import LOG, Watch, events_in
from dopafed_common.data.files import content_hash
from dopafed_common.data.limits import ImageError
from dopafed_common.data.records import files_of
from dopafed_common.display import Progress, Shown
from dopafed_common.errors import RunError
from dopafed_common.places import cache_folder
from dopafed_common.reports.folder import (
    RELEASES,
    RESULT,
    add_own_models,
    read_own_models,
    read_products,
    read_report_images,
    read_result,
    read_study,
    shown_result,
    write_run,
)
from dopafed_common.reports.result import OwnReleases, Result
from dopafed_common.storage import sole_use
from dopafed_server.enrolment.home import ServerHome

log = logging.getLogger(__name__)

_ENVIRONMENT = {
    # The processes share the cores, so none may spin while it waits or start threads for all of them.
    "OMP_WAIT_POLICY": "PASSIVE",
    "OPENBLAS_NUM_THREADS": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}


def run_simulation(
    shared: SharedData, out: Path, device: str, accept_ids: str | None, adapt: bool, progress: Progress, started: float
) -> Shown:
    """Run the study of `shared`, write the run folder `out`, and return its result.

    With `adapt`, each hospital's own models are scored too. `started` is when the command began, by `time.monotonic`.
    """
    folder = out.absolute()
    folder.mkdir(parents=True, exist_ok=True)
    workspace = folder / WORKSPACE
    with sole_use(folder / ".lock", f"A simulation is already running in {folder}."):
        make_room(folder)
        source = "the study's test set" if shared.plan.data.test else "the held-out split"
        setup = lay_out(workspace, shared, cache_folder(), device, source, accept_ids, adapt and shared.plan.learns)
        images = sum(map(len, shared.shares.values()))
        examples = f"{images:,} {shared.listing.per}s"
        log.info("Starting a server and %d hospitals, which share %s.", len(shared.shares), examples)
        watch = Watch(workspace, setup, images, progress, started)
        _follow(workspace, watch)

        served = ServerHome(workspace).folder / SERVER_RUN
        result = with_overlap(read_result(served), shared).model_copy(update={"seconds": watch.seconds()})
        _mark_as_simulated(workspace, result)
        write_run(folder, read_study(served), read_products(served), result, read_report_images(served))
        own_models = read_own_models(workspace)
        if own_models:
            add_own_models(folder, own_models)
    return shown_result(out)


def _mark_as_simulated(workspace: Path, result: Result) -> None:
    """Write the server's and the hospitals' own reports again, with the simulation's result.

    Those processes ran the code of a deployment, so their reports would otherwise tell of real hospitals.
    """
    for path in list(workspace.rglob(RESULT)):
        folder, own = path.parent, None
        if (folder / RELEASES).exists():
            own = OwnReleases.checked((folder / RELEASES).read_bytes(), str(folder / RELEASES))
        write_run(folder, read_study(folder), {}, result, read_report_images(folder), own)


def _follow(workspace: Path, watch: Watch) -> None:
    """Start the processes, and hand their events to `watch` and to the log until the server has finished."""
    with (
        (workspace / LOG).open("a", buffering=1, encoding="utf-8") as log_file,
        _launched(workspace, log_file) as lines,
    ):
        for event in events_in(lines):
            if event.text and event.kind != "progress":
                log_file.write(f"{time.strftime('%H:%M:%S')} {event.process}: {event.text}\n")
            watch.take(event)
            if watch.finished:
                return
    raise RunError(f"The simulation's processes stopped. See {workspace / LOG}.")


@contextmanager
def _launched(workspace: Path, log_file: IO[str]) -> Iterator[IO[bytes]]:
    """Start the processes and yield their events. However the block is left, none is still running afterwards."""
    launcher = subprocess.Popen(
        [sys.executable, "-P", "-m", "dopafed.simulation.launcher", str(workspace)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=log_file,
        env=os.environ | _ENVIRONMENT | {"DOPAFED_MARKS": str(workspace / "marks")},
        start_new_session=True,  # Ctrl-C reaches only this process, which then ends the others.
    )
    assert launcher.stdin is not None
    assert launcher.stdout is not None
    try:
        yield launcher.stdout
    finally:
        launcher.stdin.close()
        launcher.stdout.close()
        try:
            with suppress(subprocess.TimeoutExpired):
                launcher.wait(timeout=3)
        finally:
            if launcher.returncode != 0:
                _kill_all(launcher)


def _kill_all(launcher: subprocess.Popen[bytes]) -> None:
    if sys.platform == "win32":
        launcher.kill()
    else:
        with suppress(ProcessLookupError):
            os.killpg(launcher.pid, signal.SIGKILL)
    launcher.wait()


def with_overlap(result: Result, shared: SharedData) -> Result:
    """Return a validation's result with how many of its scored files the model was trained on.

    A simulated hospital's name says nothing of its patients, so the files decide who counts as having trained it.
    """
    if not (result.validation and shared.plan.validates):
        return result
    trained = _training_hashes(Path(shared.plan.validates))
    groups = {**shared.shares, "": shared.listing.split("test")}
    counts: dict[str, int] = {}
    if trained:
        for name, records in groups.items():
            hashes = [_hash(path) for record in records for path in files_of(record.path)]
            counts[name] = sum(one in trained for one in hashes if one)
    found = sum(counts.values())
    # Finding none proves nothing if some of the training files are gone, or if the model goes back further.
    is_known = found or (trained and None not in trained and not result.validation.has_earlier_studies)
    validation = result.validation.model_copy(update={"trained_at": [one for one in shared.shares if counts.get(one)]})
    return result.model_copy(update={"validation": validation, "shared_files": found if is_known else None})


def _training_hashes(run: Path) -> set[str | None]:
    """Return the hashes of the files that a simulated run gave its hospitals, with None for any that are gone."""
    terms = read_study(run).terms
    if terms.validation:
        return set()
    paths: list[Path] = []
    for name in terms.hospitals:
        try:
            with (hospital_home(run / WORKSPACE, name) / SHARE).open(newline="", encoding="utf-8") as file:
                paths += [Path(row["file"]) for row in csv.DictReader(file)]
        except (OSError, KeyError, ValueError, csv.Error):
            return set()
    return set(map(_hash, paths))


def _hash(path: Path) -> str | None:
    try:
        return content_hash(path)
    except ImageError:
        return None
