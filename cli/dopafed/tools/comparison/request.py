"""What is checked of a comparison before the slow libraries are imported."""

from collections.abc import Sequence
from pathlib import Path

from dopafed_common.errors import UserError
from dopafed_common.study.plan import Plan

FILES = ("comparison.csv", "comparison.json", "comparison.svg")


def require_comparable(plan: Plan, epsilons: Sequence[float], out: Path) -> None:
    if plan.distillation:
        raise UserError("compare is of trained models. Take [distillation] out of the study file.")
    for budget in epsilons:
        plan.changed({"privacy.epsilon": budget})
    if any((out / name).exists() for name in FILES):
        raise UserError(f"{out} already holds a comparison. Choose another --out.")
    out.mkdir(parents=True, exist_ok=True)
