"""The researcher's work on a server's home: planning a study, and running it.

The slow libraries are imported only after the study file and the home have been checked.
"""

import json
import logging
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from dopafed_common.display import Progress, Shown
from dopafed_common.errors import UserError
from dopafed_common.places import cache_folder, home_folder

if TYPE_CHECKING:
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
    the `round_timeout`, in seconds.
    """
    from dopafed_common.study.file import read_plan

    server, absent = server_in(home), sorted(set(without))
    plan = read_plan(study).without(absent)

    from dopafed_common.inputs.machine import Machine
    from dopafed_common.reports.folder import shown_result
    from dopafed_server import service

    folder = out or server.folder / "runs" / "-without-".join([plan.name, *absent])
    log.info("The run folder is %s. If this stops, the same command resumes it.", folder)
    with ExitStack() as pages:
        if page_address:
            from dopafed.web.live import live_page

            url = pages.enter_context(live_page(folder, server, page_address))
            log.info("While this runs, its report is at %s", url)
        service.run_study(server, plan, folder, Machine(server.cache, device), progress, **limits)
    return shown_result(folder)
