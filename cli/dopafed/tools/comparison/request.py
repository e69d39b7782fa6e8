"""What is checked of a comparison before the slow libraries are imported."""

from collections.abc import Sequence
from pathlib import Path

from dopafed_common.errors import UserError
from dopafed_common.study.plan import Plan

FILES = ("comparison.csv", "comparison.json", "comparison.svg")


def require_comparable(plan: Plan, epsilons: Sequence[float], runs: int, out: Path) -> None:
    if plan.distillation or not plan.learns:
        raise UserError(
            "compare is of trained models. Take [distillation], [survey] and validate out of the study file."
        )
    if not epsilons or runs < 1:
        raise UserError("compare needs at least one budget and one run.")
    for budget in epsilons:
        plan.changed({"privacy.epsilon": budget})
    if any((out / name).exists() for name in FILES):
        raise UserError(f"{out} already holds a comparison. Choose another --out.")
    out.mkdir(parents=True, exist_ok=True)
