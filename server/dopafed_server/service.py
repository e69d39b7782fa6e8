"""`server run` and `server finish`: serve enrolment, and take one study from where it stands to its end."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from flwr.app import Context, RecordDict

from dopafed_common.display import Progress
from dopafed_common.errors import RunError, UserError
from dopafed_common.inputs.machine import Machine
from dopafed_common.reports.folder import read_result, read_study
from dopafed_common.reports.result import Result
from dopafed_common.study.plan import Plan
from dopafed_common.wire.flower import SERVER_NODE
from dopafed_server.app import server_app
from dopafed_server.control import Control, LiveRun
from dopafed_server.enrolment.home import ServerHome
from dopafed_server.planning.earlier import continued
from dopafed_server.planning.proposal import require_complete
from dopafed_server.run_folder import TEST_SOURCE, RunFolder
from dopafed_server.transport.endpoint import listening
from dopafed_server.transport.grid import StreamGrid

log = logging.getLogger(__name__)

ROUND_TIMEOUT = 1800.0
"""A hospital takes as long as a full dataset would, which with a large network is minutes."""


def serve_enrolment(home: ServerHome) -> NoReturn:
    """Let hospitals join, with no study, until the process is stopped."""
    control = Control(home)
    with control.alone(), listening(home) as grid, control.live(grid.connected) as live:
        live.doing = "serving enrolment only"
        log.info("Serving enrolment only. Stop with Ctrl-C.")
        while True:
            time.sleep(3600)


@dataclass(frozen=True)
class StudyServer:
    """A server that is listening, and has a study to run."""

    home: ServerHome
    plan: Plan
    folder: Path
    run_folder: RunFolder
    grid: StreamGrid
    live: LiveRun

    def run(
        self,
        machine: Machine,
        progress: Progress,
        round_timeout: float,
        *,
        test_source: str = TEST_SOURCE,
        patients: int | None = None,
    ) -> None:
        """Take the study to its end.

        `patients` is how many there are over all hospitals, which only a simulation knows. It serves only to warn.
        """
        grid, live, control = self.grid, self.live, Control(self.home)
        live.doing = "reading its own images"
        job = self.run_folder.job(
            self._wait_to_join, machine, progress, round_timeout, test_source=test_source, patients=patients
        )
        live.digest = job.study.digest
        control.keep_run(self.plan, self.folder, job.study.digest)
        control.hear(live)
        grid.expect(max(stage.dimension for stage in job.study.terms.stages))
        context = Context(grid.run.run_id, SERVER_NODE, node_config={}, state=RecordDict(), run_config={})
        server_app(job, grid.connected, progress, live)(grid, context)

    def _wait_to_join(self) -> dict[str, str]:
        reported = None
        while True:
            identities = self.home.identities()
            missing = ", ".join(name for name in self.plan.hospitals or () if name not in identities)
            if not missing:
                return identities
            if missing != reported:
                self.live.doing = f"waiting for {missing} to join"
                log.info("Waiting for %s to join, with a file from `dopafed server invite NAME`.", missing)
            reported = missing
            time.sleep(0.1)


@contextmanager
def study_server(home: ServerHome, plan: Plan, folder: Path) -> Iterator[StudyServer]:
    """Check the plan and the run folder, and serve the hospitals until the block is left."""
    require_complete(continued(plan))
    control = Control(home)
    with control.alone():
        run_folder = RunFolder(folder, plan, home.has_known)
        with listening(home) as grid, control.live(grid.connected) as live:
            yield StudyServer(home, plan, folder, run_folder, grid, live)


def run_study(
    home: ServerHome,
    plan: Plan,
    folder: Path,
    machine: Machine,
    progress: Progress,
    *,
    round_timeout: float = ROUND_TIMEOUT,
) -> Result:
    """Serve one study from where it stands to its end, and return its result."""
    with study_server(home, plan, folder) as server:
        server.run(machine, progress, round_timeout)
    return read_result(folder)


def finish_study(home: ServerHome, progress: Progress) -> Path:
    """Have the running server end the latest study, or do it here if none is running. Return the run folder.

    No round is asked, so a journal that is an old backup goes unnoticed, and the result has only that backup's rounds.
    """
    control = Control(home)
    last = control.last_run()
    if last is None:
        raise UserError("No study has been proposed by `dopafed server run`, so there is nothing to finish.")
    folder = Path(last.folder)
    if last.is_finished:
        raise UserError(f"The study {last.plan.name} is finished already. Its result is in {folder}.")
    status = control.status()
    if status and not status.reasons:
        raise UserError(f"The server is {status.doing}, not running the study {last.plan.name}. Stop it first.")
    if not control.is_running() and read_study(folder, last.digest).terms.archived:
        control.forget_run()
        raise UserError(
            f"The study {last.plan.name} is from an earlier version of dopafed, so this one cannot finish it. It is "
            f"now closed, without a model, and {folder} is left as it was. Ask each hospital that approved it to run: "
            f"dopafed node withdraw {last.digest}"
        )
    with control.asking_to_finish(last.digest):
        if not control.is_running():
            run_study(home, last.plan, folder, Machine(home.cache), progress)
        while control.is_running() and not last.is_finished:
            time.sleep(0.2)
    if not last.is_finished:
        raise RunError("The server stopped without a model. Its own output says why.")
    return folder
