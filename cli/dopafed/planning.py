"""`study plan`."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dopafed_common.errors import UserError
from dopafed_common.places import cache_folder, home_folder
from dopafed_common.shown import Shown
from dopafed_common.study.file import read_plan

if TYPE_CHECKING:
    from dopafed_server.enrolment.home import ServerHome
    from dopafed_server.planning.forecast import Forecast


def plan_study(
    study: str | os.PathLike[str],
    *,
    patients: int | None = None,
    survey: str | os.PathLike[str] | None = None,
    home: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """What the study file would cost and whether it is worth doing, as `study plan --json` prints it."""
    found, words = planned(Path(study), patients, Path(survey) if survey else None, Path(home) if home else None)
    return Shown(json.loads(found.encoded()), words=words)


def planned(
    study: Path, patients: int | None, survey: Path | None = None, home: Path | None = None
) -> tuple["Forecast", str]:
    """The forecast, and the same in words."""
    if patients is not None and (type(patients) is not int or patients < 1):
        raise UserError(f"patients should be a whole number of at least 1 (found {patients!r}).")
    if survey and patients:
        raise UserError("Give the number of patients or a survey, and not both.")
    plan = read_plan(study)

    from dopafed_common.inputs.machine import Machine  # A mistake in the file is told before torch is imported.
    from dopafed_server.planning.forecast import forecast, planned_terms
    from dopafed_server.planning.forecast_words import in_words

    terms = planned_terms(plan, Machine(cache_folder() / "server"))
    found = forecast(terms, _counted(survey, terms.privacy.unit) if survey else patients, _server_in(home))
    return found, in_words(terms, found)


def _server_in(home: Path | None) -> "ServerHome | None":
    """A study can be planned before there is a server, unless a home is named."""
    from dopafed_server.enrolment.home import FOLDER, ServerHome

    return ServerHome(home_folder(home)) if home or (home_folder(None) / FOLDER).exists() else None


def _counted(run: Path, unit: str) -> int:
    """A survey before training has not counted the held-out patients, so their share is added."""
    from dopafed_common.reports.folder import read_result, read_study

    result = read_result(run)
    if result.survey is None:
        raise UserError(f"{run} has no survey. Run one with `simulate --survey`, or with [survey] in a study file.")
    if result.privacy.unit != unit:
        raise UserError(f"That survey counted {result.privacy.unit}s, and this study is by {unit}. Use --patients.")
    evaluation = read_study(run, result.digest).terms.evaluation
    return max(round(result.survey.patients.value / (1 - (evaluation.held_out if evaluation else 0))), 1)
