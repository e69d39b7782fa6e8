"""What is checked of a comparison before the slow libraries are imported."""

from collections.abc import Sequence
from pathlib import Path

from dopafed_common.errors import UserError
from dopafed_common.inputs.backbones.files import find_backbone
from dopafed_common.models.families import BY_MODEL_NAME
from dopafed_common.study.plan import Plan

FILES = ("comparison.csv", "comparison.json", "comparison.svg")
RANKING_FILES = ("backbones.csv", "backbones.json")


def require_comparable(
    plan: Plan, epsilons: Sequence[float], runs: int, out: Path, files: Sequence[str] = FILES
) -> None:
    """Raise UserError unless this comparison can run and would overwrite nothing, and then create `out`."""
    if plan.distillation or not plan.learns:
        raise UserError(
            "compare is of trained models. Take [distillation], [survey] and validate out of the study file."
        )
    if not epsilons or runs < 1:
        raise UserError("compare needs at least one budget and one run.")
    for budget in epsilons:
        plan.changed({"privacy.epsilon": budget})
    if any((out / name).exists() for name in files):
        raise UserError(f"{out} already holds a comparison. Choose another --out.")
    out.mkdir(parents=True, exist_ok=True)


def plans_by_backbone(plan: Plan, backbones: Sequence[str]) -> dict[str, Plan]:
    """Return a plan for each backbone, which is given as NAME or NAME@LAYERS.

    All are fetched and checked now, so that a mistake in the last wastes no embedding.
    """
    if plan.training.start_from:
        raise UserError("An earlier model decides the backbone. Take training.start_from out of the study file.")
    plans = {}
    for given in backbones:
        name, layers = given, None
        if "@" in given and not Path(given).is_dir():
            name, layers = given.rsplit("@", 1)
        if not name or name in BY_MODEL_NAME or given in plans:
            raise UserError(f"--backbones should name different backbones, with commas between (found {given!r}).")
        plans[given] = plan.changed({"model.name": name, "model.layers": layers})
    for own in plans.values():
        find_backbone(own.model.name)
    return plans
