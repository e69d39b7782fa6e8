"""`server run`: serve the hospitals, and run one study from a file or all that are submitted.

Each study has a thread, and they share the hospitals' connections. One further thread passes the researcher's wishes on
to the studies, publishes the status, and gives hospitals that return what they have missed.
"""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NoReturn

from flwr.app import Context, RecordDict

from dopafed_common.display import Progress, about
from dopafed_common.errors import DopafedError, UserError
from dopafed_common.inputs.machine import Machine
from dopafed_common.reports.folder import closing_words, read_result, read_study
from dopafed_common.reports.result import Result
from dopafed_common.study.plan import Plan
from dopafed_common.wire.flower import SERVER_NODE
from dopafed_server.app import server_app
from dopafed_server.control import Control, LiveRun, Running, Status, Withdrawn
from dopafed_server.enrolment.home import ServerHome
from dopafed_server.hand_over import HandOver
from dopafed_server.planning.earlier import continued
from dopafed_server.planning.proposal import require_complete
from dopafed_server.rounds.delays import Limits
from dopafed_server.rounds.requests import Requests
from dopafed_server.run_folder import BUILDING, TEST_SOURCE, RunFolder
from dopafed_server.studies import Listed, Studies
from dopafed_server.transport.endpoint import listening
from dopafed_server.transport.grid import StreamGrid

log = logging.getLogger(__name__)

_INTERVAL = 0.5
_MIN_SILENCE = 2.0


class Server:
    """A server that is listening."""

    def __init__(self, home: ServerHome, grid: StreamGrid, takes_submissions: bool) -> None:
        self.home = home
        self.grid = grid
        self.requests = Requests(grid, grid.connected)
        self.studies = Studies(home)
        self.live: dict[str, LiveRun] = {}
        """The studies that are being run, by run folder."""
        self._takes_submissions = takes_submissions
        self._hand_overs: dict[tuple[str, str], HandOver] = {}
        self._last_fault = ""

    def tend(self) -> None:
        """Do once what the server does beside its studies. A fault of the disk is logged, and ends no study."""
        self.requests.collect()
        with suppress(OSError):
            Control(self.home).publish(self._status())
        try:
            self.hear()
            self._tell_those_who_return()
        except (UserError, OSError) as error:
            if str(error) != self._last_fault:
                log.warning("%s", error)
            self._last_fault = str(error)

    def hear(self) -> None:
        """Tell each running study if the researcher has asked to finish it, or has withdrawn it."""
        for study in self.studies.all():
            live = self.live.get(study.folder)
            if live and study.state in ("finishing", "withdrawn"):
                live.is_withdrawn |= study.state == "withdrawn"
                live.finish.set()

    def _status(self) -> Status:
        names, silences = self.grid.connected(), self.requests.silences()
        silent = {names[node]: one for node, one in silences.items() if node in names and one.seconds > _MIN_SILENCE}
        return Status(
            takes_submissions=self._takes_submissions,
            connected=sorted(names.values()),
            silent={name: round(one.seconds) for name, one in silent.items()},
            overdue=sorted(name for name, one in silent.items() if one.is_overdue),
            studies={
                folder: Running(doing=one.doing, reasons=one.reasons()) for folder, one in self.live.copy().items()
            },
        )

    def _tell_those_who_return(self) -> None:
        connected, busy, under_way = set(self.grid.connected().values()), set(self.live), {}
        for study in self.studies.all():
            has_ended = study.state in ("finished", "withdrawn") and study.folder not in busy
            if has_ended and study.digest and connected.intersection(study.untold):
                key: tuple[str, str] = study.digest, study.state
                try:
                    under_way[key] = self._hand_overs.get(key) or self._hand_over_of(study, study.digest)
                except (UserError, OSError) as error:
                    if study.problem != str(error):
                        self.studies.update(study.folder, problem=str(error))
                    continue
                under_way[key].step(study.untold)
        self._hand_overs = under_way  # The others' models leave the memory.

    def _hand_over_of(self, study: Listed, digest: str) -> HandOver:
        def on_told(hospital: str) -> None:
            self.studies.told(study.folder, hospital)
            log.info("%s has heard that the study %s is %s.", hospital, study.plan.name, study.state)

        if study.state == "withdrawn":
            return HandOver.of_withdrawal(digest, self.requests, on_told)
        read_study(Path(study.folder), digest)
        hand_over = HandOver.of_result(Path(study.folder), self.requests, on_told)
        if study.problem:
            self.studies.update(study.folder, problem=None)
        return hand_over


@contextmanager
def _serving(home: ServerHome, *, takes_submissions: bool) -> Iterator[Server]:
    with listening(home) as grid:
        server, stop = Server(home, grid, takes_submissions), threading.Event()

        def keep_tending() -> None:
            while not stop.wait(_INTERVAL):
                server.tend()

        thread = threading.Thread(target=keep_tending, daemon=True)
        thread.start()
        try:
            yield server
        finally:
            stop.set()
            thread.join()


@dataclass(frozen=True)
class StudyRun:
    """One study at a server that is listening."""

    server: Server
    study: Listed
    run_folder: RunFolder
    live: LiveRun

    def run(
        self,
        machine: Machine,
        progress: Progress,
        limits: Limits,
        *,
        test_source: str = TEST_SOURCE,
        patients: int | None = None,
    ) -> None:
        """Take the study to its end.

        `patients` is how many there are over all hospitals, which only a simulation knows. It serves only to warn.
        """
        server, live, folder = self.server, self.live, self.study.folder
        live.doing = "reading its own images"
        job = self.run_folder.job(
            self._wait_to_join, machine, progress, limits, test_source=test_source, patients=patients
        )
        hospitals, digest, grid = list(job.study.terms.hospitals), job.study.digest, server.grid
        server.studies.update(folder, digest=digest, untold=hospitals)
        live.on_result = partial(self._mark_finished, hospitals)
        live.on_told = partial(server.studies.told, folder)
        server.hear()
        grid.expect(max(stage.dimension for stage in job.study.terms.stages))
        context = Context(grid.run.run_id, SERVER_NODE, node_config={}, state=RecordDict(), run_config={})
        try:
            server_app(job, server.requests, progress, live)(grid, context)
        except Withdrawn:
            live.doing, live.reasons = "telling the hospitals that the study is withdrawn", dict
            HandOver.of_withdrawal(digest, server.requests, live.on_told).to_connected(hospitals, limits.round_timeout)
            raise

    def _mark_finished(self, hospitals: list[str]) -> None:
        """Record that the study has its result, unless it was withdrawn while that was being made."""
        studies = self.server.studies
        with studies.lock:
            self.server.hear()
            self.live.require_wanted()
            studies.update(self.study.folder, state="finished", untold=hospitals)

    def _wait_to_join(self) -> dict[str, str]:
        reported = None
        while True:
            self.live.require_wanted()
            identities = self.server.home.identities()
            missing = ", ".join(name for name in self.study.plan.hospitals or () if name not in identities)
            if not missing:
                return identities
            if missing != reported:
                self.live.doing = f"waiting for {missing} to join"
                log.info("Waiting for %s to join, with a file from `dopafed server invite NAME`.", missing)
            reported = missing
            time.sleep(0.1)


def checked_run(home: ServerHome, plan: Plan, folder: Path) -> tuple[Listed, RunFolder]:
    """Check a plan against its run folder and the list. Return the study as it is to be listed, and the folder."""
    require_complete(continued(plan))
    before = Studies(home).at(folder)
    has_files = folder.is_dir() and any(folder.iterdir())
    if before and before.state == "withdrawn" and before.digest and has_files:
        raise UserError(f"The study in {folder} was withdrawn. Choose another --out, to propose it anew.")
    run_folder = RunFolder(folder, plan, home.has_known)
    if before and before.digest and has_files:
        return before.model_copy(update={"plan": plan, "problem": None}), run_folder
    return Listed(plan=plan, folder=str(folder.resolve())), run_folder


@contextmanager
def study_server(home: ServerHome, plan: Plan, folder: Path) -> Iterator[StudyRun]:
    """Check the plan and the run folder, and serve the hospitals until the block is left."""
    with Control(home).alone():
        study, run_folder = checked_run(home, plan, folder)
        with _serving(home, takes_submissions=False) as server:
            server.studies.add(study)
            live = server.live[study.folder] = LiveRun(revoked=home.revoked)
            try:
                yield StudyRun(server, study, run_folder, live)
            except DopafedError as error:
                if study.is_submitted and not isinstance(error, Withdrawn):  # No later server may go on by itself.
                    server.studies.update(study.folder, problem=str(error))
                raise
            finally:
                now = server.studies.at(folder)
                if now and not now.digest:
                    server.studies.remove(study.folder)


def run_study(
    home: ServerHome, plan: Plan, folder: Path, machine: Machine, progress: Progress, limits: Limits
) -> Result:
    """Serve one study from where it stands to its end, and return its result."""
    with study_server(home, plan, folder) as study:
        study.run(machine, progress, limits)
    return read_result(folder)


def serve(home: ServerHome, machine: Machine, progress: Progress, limits: Limits) -> NoReturn:
    """Let hospitals join, and run each study that is submitted, until the process is stopped."""
    with Control(home).alone():
        Studies(home).all()  # A damaged list stops the server now, and not once it has studies under way.
        with _serving(home, takes_submissions=True) as server:
            log.info("Serving enrolment, and the studies from `dopafed server submit`. Stop with Ctrl-C.")
            while True:
                with suppress(UserError, OSError):  # `tend` reports it.
                    _start_those_due(server, machine, progress, limits)
                time.sleep(_INTERVAL)


def _start_those_due(server: Server, machine: Machine, progress: Progress, limits: Limits) -> None:
    busy = set(server.live)  # Taken first, since a study's thread changes the list before it leaves.
    for study in server.studies.all():
        is_wanted = study.state == "finishing" or (study.state == "open" and study.is_submitted)
        if is_wanted and not study.problem and study.folder not in busy:
            server.live[study.folder] = LiveRun(revoked=server.home.revoked)
            arguments = server, study, machine, progress, limits
            threading.Thread(target=_run_submitted, args=arguments, daemon=True).start()


def _run_submitted(server: Server, study: Listed, machine: Machine, progress: Progress, limits: Limits) -> None:
    """Run a study on this thread. Its failure is recorded on the list, and leaves the other studies alone."""
    folder = Path(study.folder)
    with about(study.plan.name):
        try:
            if study.digest:  # If the folder is gone, the study must not be proposed anew.
                read_study(folder, study.digest)
            with BUILDING:
                run_folder = RunFolder(folder, study.plan, server.home.has_known)
            StudyRun(server, study, run_folder, server.live[study.folder]).run(machine, progress, limits)
            log.info("%s", closing_words(folder))
        except Withdrawn as withdrawn:
            log.info("%s", withdrawn)
        except Exception as error:
            is_expected = isinstance(error, DopafedError | OSError)
            log.error("The study has stopped. %s", error, exc_info=not is_expected)
            server.studies.update(study.folder, problem=str(error) or type(error).__name__)
    # If the list cannot be written, this is not reached, and the study is not started again.
    del server.live[study.folder]
