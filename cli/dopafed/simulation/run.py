"""`simulate`: a server and hospitals as real processes on this machine."""

import json
import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO, Any

from dopafed.simulation.events import Receiver
from dopafed.simulation.overlap import with_overlap
from dopafed.simulation.setup import SERVER_RUN, WORKSPACE, checked_reason, lay_out, make_room, share_out
from dopafed.simulation.watch import LOG, Watch
from dopafed_common.data.decoding.picture import ct_window_of
from dopafed_common.data.reading import Reading
from dopafed_common.display import showing
from dopafed_common.errors import RunError
from dopafed_common.places import cache_folder
from dopafed_common.progress import silent
from dopafed_common.reports.folder import (
    REPORT,
    add_own_models,
    read_own_models,
    read_pictures,
    read_products,
    read_result,
    read_study,
    write_run,
)
from dopafed_common.shown import Shown
from dopafed_common.storage import sole_use
from dopafed_server.enrolment.home import ServerHome

log = logging.getLogger(__name__)

_ENVIRONMENT = {
    # The processes share the cores, so none may spin while it waits or start threads for all of them.
    "OMP_WAIT_POLICY": "PASSIVE",
    "OPENBLAS_NUM_THREADS": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}


def simulate(
    data: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    study: str | os.PathLike[str] | None = None,
    hospitals: int | None = None,
    epsilon: float | None = None,
    delta: float | None = None,
    colluders: int | None = None,
    unit: str | None = None,
    model: str | None = None,
    image_size: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    tune: str | None = None,
    start_from: str | os.PathLike[str] | None = None,
    partition: str = "iid",
    distill: bool = False,
    student: str | None = None,
    seed: int | None = None,
    device: str = "cpu",
    balance: str | None = None,
    ordered: Sequence[str] | None = None,
    multi_label: bool | None = None,
    ct_window: tuple[float, float] | None = None,
    per: str | None = None,
    series: Mapping[str, str] | None = None,
    task: str | None = None,
    classes: Sequence[str] | None = None,
    range: Sequence[float] | None = None,
    measured_in: str | None = None,
    mask_values: Mapping[str, Any] | None = None,
    survey: Sequence[str] | None = None,
    validate: str | os.PathLike[str] | None = None,
    by: str | None = None,
    reading: Mapping[str, Any] | None = None,
    accept_ids: str | None = None,
    adapt: bool = True,
    progress: bool = True,
) -> dict[str, Any]:
    """Train on `data` shared out among hospital processes, write the run folder `out`, and return its result.json.

    A setting that is None comes from the `study` file, or else has its default. `seed` fixes the splits, the shares
    and the first weights, never the noise. `distill` spends the budget on votes, or the part of it that the study file
    says; naming a `student` implies it. `reading` names the data's columns, patients and aliases, as in docs/data.md.
    `per` is "image", "exam" or "volume", and `series` has a DICOM modality, body_part or description to keep to.
    `task`, `classes`, `range`, `measured_in` and `mask_values` are the study file's keys of those names.
    With `survey`, it only counts patients, by label and by those columns. With `validate`, it only scores that run's
    model. `by` is a column whose groups are each scored.
    `accept_ids` overrules the identity check, by saying why each id is one person. With `adapt`, the report
    also shows each hospital's score alone, with the shared model and with an adapted one, which is not private.
    """
    started = time.monotonic()
    changes = {
        "privacy.epsilon": epsilon,
        "privacy.delta": delta,
        "privacy.colluders": colluders,
        "privacy.unit": unit,
        "model.name": model,
        "model.image_size": image_size,
        "model.checkpoint": checkpoint and str(Path(checkpoint).absolute()),
        "model.tune": tune,
        "model.ct_window": ct_window_of(ct_window),
        "model.per": per,
        "model.series": None if series is None else dict(series),
        "multi_label": multi_label,
        "task": task,
        "evaluation.validate": validate and str(Path(validate).absolute()),
        "evaluation.by": by,
        "range": None if range is None else list(range),
        "measured_in": measured_in,
        "mask_values": None if mask_values is None else dict(mask_values),
        "classes": None if (names := classes if ordered is None else ordered) is None else list(names),
        "ordered": None if ordered is None else True,
        "training.balance": balance,
        "training.seed": seed,
        "training.start_from": start_from and str(Path(start_from).absolute()),
        "distillation.student": student,
    }
    how = Reading.checked(dict(reading or {}), "The reading of the data")
    reason, study = checked_reason(accept_ids), Path(study) if study else None
    shared = share_out(
        Path(data),
        study,
        hospitals,
        partition,
        changes,
        distill,
        how,
        refuse_doubts=reason is None,
        surveyed=None if survey is None else [survey] if isinstance(survey, str) else survey,
    )
    folder = Path(out).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    workspace = folder / WORKSPACE
    with (
        sole_use(folder / ".lock", f"A simulation is already running in {folder}."),
        showing() if progress else nullcontext(silent) as show,
    ):
        make_room(folder)
        source = "the study's test set" if shared.plan.data.test else "the held-out split"
        setup = lay_out(workspace, shared, cache_folder(), device, source, reason, adapt and shared.plan.learns)
        images = sum(map(len, shared.shares.values()))
        log.info(
            "Starting a server and %d hospitals, which share %s.",
            len(shared.shares),
            f"{images:,} {shared.listing.per}s",
        )
        watch = Watch(workspace, setup, images, show, started)
        _follow(workspace, watch)

        served = ServerHome(workspace).folder / SERVER_RUN
        result = with_overlap(read_result(served), shared).model_copy(update={"seconds": watch.seconds()})
        write_run(folder, read_study(served), read_products(served), result, read_pictures(served))
        own_models = read_own_models(workspace)
        if own_models:
            add_own_models(folder, own_models)
    return Shown(json.loads(result.encoded()), page=(folder / REPORT).read_text(encoding="utf-8"))


def _follow(workspace: Path, watch: Watch) -> None:
    receiver = Receiver()
    with (
        (workspace / LOG).open("a", buffering=1, encoding="utf-8") as log_file,
        _launched(workspace, log_file) as lines,
    ):
        for line in lines:
            event = receiver.take(line)
            if event:
                if event.text and event.kind != "progress":
                    log_file.write(f"{time.strftime('%H:%M:%S')} {event.process}: {event.text}\n")
                watch.take(event)
            if watch.finished:
                return
    raise RunError(f"The simulation's processes stopped. See {workspace / LOG}.")


@contextmanager
def _launched(workspace: Path, log_file: IO[str]) -> Iterator[IO[bytes]]:
    """The processes' events. When the block is left, for whatever reason, none of them is still running."""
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
