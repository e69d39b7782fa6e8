"""`study plan`."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dopafed.places import cache_folder
from dopafed_common.errors import UserError
from dopafed_common.study.file import read_plan

if TYPE_CHECKING:
    from dopafed_server.planning.forecast import Forecast


def plan_study(study: str | os.PathLike[str], *, patients: int | None = None) -> dict[str, Any]:
    """What the study file would cost and whether it is worth doing, as `study plan --json` prints it."""
    return json.loads(planned(Path(study), patients)[0].encoded())


def planned(study: Path, patients: int | None) -> tuple["Forecast", str]:
    """The forecast, and the same in words."""
    if patients is not None and (type(patients) is not int or patients < 1):
        raise UserError(f"patients should be a whole number of at least 1 (found {patients!r}).")
    plan = read_plan(study)

    from dopafed_common.inputs.machine import Machine  # A mistake in the file is told before torch is imported.
    from dopafed_server.planning.forecast import forecast, planned_terms
    from dopafed_server.planning.forecast_words import in_words

    terms = planned_terms(plan, Machine(cache_folder() / "server"))
    found = forecast(terms, patients)
    return found, in_words(terms, found)
