"""A comparison from its request to its files. All is checked before the slow libraries are imported."""

import json
from collections.abc import Sequence
from pathlib import Path

from dopafed.simulation.shares import SharedData
from dopafed_common.display import Progress, Shown
from dopafed_common.errors import UserError
from dopafed_common.inputs.backbones.files import find_backbone
from dopafed_common.models.families import BY_MODEL_NAME
from dopafed_common.places import cache_folder
from dopafed_common.storage import write_whole
from dopafed_common.study.plan import Plan

FILES = ("comparison.csv", "comparison.json", "comparison.svg")
RANKING_FILES = ("backbones.csv", "backbones.json")


def run_comparison(
    shared: SharedData,
    out: Path,
    epsilons: Sequence[float],
    runs: int,
    tuning: bool,
    local_steps: int | None,
    backbones: Sequence[str],
    partition: str,
    device: str,
    progress: Progress,
) -> Shown:
    """Compare the methods, or rank `backbones`. Write the files in `out`, and return the JSON with its table."""
    plan, files = shared.plan, RANKING_FILES if backbones else FILES
    epsilons = sorted(set(map(float, epsilons)))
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
    plans = plans_by_backbone(plan, backbones) if backbones else {}

    from dopafed.simulation.comparison import outputs
    from dopafed.simulation.comparison.data import ComparisonData
    from dopafed.simulation.comparison.runs import rank_backbones, run_methods

    if plans:
        ranked = rank_backbones(shared, plans, epsilons, runs, cache_folder(), device, progress)
        words, contents = outputs.ranking_table(ranked), outputs.ranking_files(ranked)
    else:
        compared = ComparisonData.of(shared, cache_folder(), device, progress)
        rows = run_methods(compared, epsilons, runs, tuning, local_steps, progress)
        words, contents = outputs.table(rows, compared), outputs.comparison_files(rows, compared, partition)
    for name, content in zip(files, contents, strict=True):
        write_whole(out / name, content.encode())
    return Shown(json.loads(contents[1]), words=words)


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
