"""The plan of the studies that canaries go through. It is checked before the slow libraries are imported."""

from collections.abc import Mapping
from typing import Any

from dopafed_common.errors import UserError
from dopafed_common.study.plan import Plan

_ROUNDS = 20


def canary_plan(hospitals: int, changes: Mapping[str, Any]) -> Plan:
    """Return the plan for so many hospitals, with `changes` by their keys in a study file."""
    plan = Plan().changed({"training.rounds": _ROUNDS, "classes": ["a", "b"]}).changed(changes)
    plan = plan.changed(
        {"hospitals": [f"h{number}" for number in range(hospitals)], "privacy.min_hospitals": hospitals}
    )
    if plan.privacy.hospitals_per_patient + plan.privacy.colluders > hospitals:
        raise UserError("The canaries' hospitals and the colluders are more than there are. Raise --hospitals.")
    return plan
