"""The researcher's work on a server's home: planning studies, and running them.

The slow libraries are imported only after the study file and the home have been checked.
"""

import itertools
import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from dopafed_common.display import Progress, Shown
from dopafed_common.errors import UserError
from dopafed_common.places import cache_folder, home_folder

if TYPE_CHECKING:
    from dopafed_common.study.plan import Plan
    from dopafed_server.enrolment.home import ServerHome

log = logging.getLogger(__name__)


def server_in(home: Path | None) -> "ServerHome":
    """Open the server in `home`, or in the default home."""
    from dopafed_server.enrolment.home import ServerHome

    return ServerHome(home_folder(home))


def plan_study(study: Path, patients: int | None, survey: Path | None, home: Path | None) -> Shown:
    """Return the forecast for a study file, with so many patients or with as many as a survey counted."""
    from dopafed_common.study.file import read_plan

    if patients is not None and (type(patients) is not int or patients < 1):
        raise UserError(f"patients should be a whole number of at least 1 (found {patients!r}).")
    if survey and patients:
        raise UserError("Give the number of patients or a survey, and not both.")
    plan = read_plan(study)

    from dopafed_common.inputs.machine import Machine
    from dopafed_server.enrolment.home import FOLDER
    from dopafed_server.planning.forecast import forecast, in_words, planned_terms

    terms = planned_terms(plan, Machine(cache_folder() / "server"))
    if survey:
        patients = _surveyed_patients(survey, terms.privacy.unit)
    has_server = home or (home_folder(None) / FOLDER).exists()
    found = forecast(terms, patients, server_in(home) if has_server else None)
    return Shown(json.loads(found.encoded()), words=in_words(terms, found))


def _surveyed_patients(run: Path, unit: str) -> int:
    """Return a survey's count. A survey before training left out the held-out patients, so add their share."""
    from dopafed_common.reports.folder import read_result, read_study

    result = read_result(run)
    if result.survey is None:
        raise UserError(f"{run} has no survey. Run one with `simulate --survey`, or with [survey] in a study file.")
    if result.privacy.unit != unit:
        raise UserError(f"That survey counted {result.privacy.unit}s, and this study is by {unit}. Use --patients.")
    evaluation = read_study(run, result.digest).terms.evaluation
    held_out = evaluation.held_out if evaluation else 0
    return max(round(result.survey.patients.value / (1 - held_out)), 1)


def run_study(
    study: Path,
    out: Path | None,
    home: Path | None,
    device: str,
    progress: Progress,
    without: Sequence[str] = (),
    page_address: str | None = None,
    **limits: float,
) -> Shown:
    """Run or resume a study at the server, and return its result.

    The study is proposed `without` those hospitals, and its live report is served at `page_address`. `limits` may have
    the `round_timeout` and the `patience`, in seconds.
    """
    server = server_in(home)
    plan, folder = _placed(server, study, out, without)

    from dopafed_common.inputs.machine import Machine
    from dopafed_common.reports.folder import shown_result
    from dopafed_server import service
    from dopafed_server.rounds.delays import Limits

    log.info("The run folder is %s. If this stops, the same command resumes it.", folder)
    with _page(server, folder, page_address):
        service.run_study(server, plan, folder, Machine(server.cache, device), progress, Limits(**limits))
    return shown_result(folder)


def serve(
    home: Path | None, device: str, progress: Progress, page_address: str | None = None, **limits: float
) -> NoReturn:
    """Serve enrolment and the submitted studies, until the process is stopped."""
    server = server_in(home)

    from dopafed_common.inputs.machine import Machine
    from dopafed_server import service
    from dopafed_server.rounds.delays import Limits

    with _page(server, None, page_address):
        service.serve(server, Machine(server.cache, device), progress, Limits(**limits))


def submit_study(study: Path, out: Path | None, home: Path | None, without: Sequence[str] = ()) -> Shown:
    """Put a study file on the server's list, and return the study as the list has it."""
    server = server_in(home)
    plan, folder = _placed(server, study, out, without)

    from dopafed_server.control import Control
    from dopafed_server.submissions import submit

    submitted, status = submit(server, plan, folder), Control(server).status()
    words = f"Submitted {plan.name}, with the run folder {submitted.folder}. "
    if status and status.takes_submissions:
        words += "It starts when its hospitals have approved. Follow it with: dopafed server status"
    else:
        words += "It is proposed once `dopafed server run` is running without a study file."
    absent = [name for name in plan.hospitals or () if name not in server.standing()]
    if absent:
        words += f"\nNot invited yet: {', '.join(absent)}. Check the spelling, or run: dopafed server invite NAME"
    return _shown(server, submitted.folder, words)


def list_studies(home: Path | None) -> Shown:
    """Return the server's studies, oldest first."""
    from dopafed_server.status import status_of, studies_words

    status = status_of(server_in(home))
    words = studies_words(status, status["studies"]) or "This server has no study. Next: dopafed server submit FILE"
    return Shown({"format": 1, "studies": status["studies"]}, words=words)


def finish_study(name: str | None, home: Path | None, progress: Progress) -> Shown:
    """End a study after its current round, and return the result so far."""
    server = server_in(home)

    from dopafed_common.reports.folder import shown_result
    from dopafed_server.submissions import finish

    return shown_result(finish(server, name, progress))


def withdraw_study(name: str, home: Path | None) -> Shown:
    """End a study without a model, and return it as the list has it."""
    server = server_in(home)

    from dopafed_server.submissions import has_begun, withdraw

    study = withdraw(server, name)
    words = f"Withdrew {study.plan.name}."
    if has_begun(study):
        words += f" Its budget stays spent. For the model so far, run: dopafed server finish {study.digest}"
    elif study.digest:
        words += " Each hospital gets its budget back when a running server tells it, if it has answered no round."
    return _shown(server, study.folder, words)


def _placed(server: "ServerHome", study: Path, out: Path | None, without: Sequence[str]) -> "tuple[Plan, Path]":
    """Return a study file's plan, and its run folder. The default folder is not that of a study that was withdrawn."""
    from dopafed_common.study.file import read_plan
    from dopafed_server.studies import Studies

    absent = sorted(set(without))
    plan = read_plan(study).without(absent)
    if out:
        return plan, out
    name = "-without-".join([plan.name, *absent])
    withdrawn = {Path(one.folder) for one in Studies(server).all() if one.state == "withdrawn"}
    names = itertools.chain([name], (f"{name}.{number}" for number in itertools.count(2)))
    folders = (server.folder / "runs" / one for one in names)
    return plan, next(folder for folder in folders if folder.resolve() not in withdrawn)


def _shown(server: "ServerHome", folder: str, words: str) -> Shown:
    from dopafed_server.status import status_of

    return Shown(next(one for one in status_of(server)["studies"] if one["folder"] == folder), words=words)


@contextmanager
def _page(server: "ServerHome", folder: Path | None, address: str | None) -> Iterator[None]:
    if address is None:
        yield
        return
    from dopafed.web.live import live_page

    with live_page(folder, server, address) as url:
        log.info("While this runs, its live page is at %s", url)
        yield
