"""`server submit`, `finish` and `withdraw`: what the researcher asks of a server that may or may not be running."""

import time
from pathlib import Path

from dopafed_common.display import Progress
from dopafed_common.errors import RunError, UserError
from dopafed_common.inputs.machine import Machine
from dopafed_common.reports.folder import read_study
from dopafed_common.study.plan import MAX_OPEN_STUDIES, Plan
from dopafed_server.control import Control
from dopafed_server.enrolment.home import ServerHome
from dopafed_server.rounds.delays import Limits
from dopafed_server.rounds.journal import read_copies
from dopafed_server.service import checked_run, run_study
from dopafed_server.studies import Listed, Studies


def submit(home: ServerHome, plan: Plan, folder: Path) -> Listed:
    """Put a study on the list, for a server without a study file to run. One that has stopped is resumed."""
    studies, status = Studies(home), Control(home).status()
    before = studies.at(folder)
    if before and before.is_finished and folder.exists():
        raise UserError(f"The study in {folder} is finished. Give the new one another name, or another --out.")
    is_waiting = before and before.is_open and before.is_submitted and not before.problem
    if before and (is_waiting or (status and before.folder in status.studies)):
        raise UserError(
            f"The server already has the study {before.plan.name}, in {folder}. To change it, withdraw it first."
        )
    if sum(one.is_open and one.is_submitted for one in studies.all()) >= MAX_OPEN_STUDIES:
        raise UserError(f"A node keeps {MAX_OPEN_STUDIES} proposals of a server. Finish or withdraw a study first.")
    study = checked_run(home, plan, folder)[0].model_copy(update={"is_submitted": True, "state": "open"})
    studies.add(study)
    return study


def withdraw(home: ServerHome, name: str) -> Listed:
    """End a study without a model. A running server tells the hospitals."""
    studies = Studies(home)
    with studies.lock:
        study = studies.named(name)
        if not study.is_open:
            state = "finished" if study.is_finished else "withdrawn"
            raise UserError(f"The study {study.plan.name} is {state} already.")
        untold = list(study.plan.hospitals or ()) if study.digest else []
        studies.update(study.folder, state="withdrawn", problem=None, untold=untold)
    return study


def has_begun(study: Listed) -> bool:
    """Say whether a study that is not finished has asked a round."""
    saved, _ = read_copies(Path(study.folder))
    return bool(saved and saved.notes.history)


def finish(home: ServerHome, name: str | None, progress: Progress) -> Path:
    """Have the running server end a study with the model so far, or do it here if none runs. Return the run folder.

    No round is asked, so a journal that is an old backup goes unnoticed, and the result has only that backup's rounds.
    """
    studies, control = Studies(home), Control(home)
    study = studies.named(name) if name else _only_one(studies)
    folder, name = Path(study.folder), study.plan.name
    if study.is_finished:
        raise UserError(f"The study {name} is finished already. Its result is in {folder}.")
    if study.digest is None:
        raise UserError(f"The study {name} has not been proposed, so it has no model. Withdraw it instead.")
    status = control.status()
    if status and not status.takes_submissions and study.folder not in status.studies:
        raise UserError(f"The server is running another study, and not {name}. Stop it first.")
    if read_study(folder, study.digest).terms.archived:
        withdraw(home, study.folder)
        raise UserError(
            f"The study {name} is from an earlier version of dopafed, so this one cannot finish it. It is now "
            f"withdrawn, without a model, and {folder} is left as it was. The hospitals hear of it when the server "
            f"next runs, or each can run: dopafed node withdraw {study.digest}"
        )

    def now() -> Listed:
        return studies.at(folder) or study

    studies.update(study.folder, state="finishing", problem=None)
    try:
        if not control.is_running():
            run_study(home, study.plan, folder, Machine(home.cache), progress, Limits())
        while control.is_running() and now().state == "finishing" and not now().problem:
            time.sleep(0.2)
        problem = now().problem
    finally:
        with studies.lock:
            if now().state == "finishing" and study.state == "withdrawn":
                studies.update(study.folder, state="withdrawn", problem=None)
            elif now().state == "finishing":
                studies.update(study.folder, state="open", problem=now().problem or study.problem)
    if not now().is_finished:
        raise RunError(problem or "The server stopped without a model. Its own output says why.")
    return folder


def _only_one(studies: Studies) -> Listed:
    """Return the study that a command means if it names none: the one that is submitted and open, or the latest."""
    listed = [one for one in studies.all() if one.state != "withdrawn"]
    if not listed:
        raise UserError("This server has proposed no study, so there is nothing to finish.")
    candidates = [one for one in listed if one.is_open and (one.is_submitted or one is listed[-1])]
    if len(candidates) > 1:
        raise UserError(f"Name the study to finish: {', '.join(one.plan.name for one in candidates)}.")
    return (candidates or listed)[-1]
