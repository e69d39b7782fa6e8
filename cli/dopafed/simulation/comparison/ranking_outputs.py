"""A ranking of backbones as a table and as files."""

import csv
import io
import json
from collections.abc import Sequence
from pathlib import Path
from statistics import mean, stdev

from dopafed.simulation.comparison.outputs import shown_as
from dopafed.simulation.comparison.ranking import Candidate
from dopafed.simulation.comparison.request import RANKING_FILES
from dopafed_common.reports.tables import as_table
from dopafed_common.storage import write_whole
from dopafed_common.tasks.figures import MEASURES


def ranking_table(ranked: Sequence[Candidate]) -> str:
    best = ranked[0]
    (scale, style, sign), measure, privacy = shown_as(best.measure), MEASURES[best.measure], best.plan.privacy

    def in_words(values: list[float], divisor: float = 1) -> str:
        spread = f" ± {scale * stdev(values) / divisor:{style}}" if len(values) > 1 else ""
        return f"{scale * mean(values):{style}}{spread}" if values else "none"

    lines = [["Backbone", "Layers", "Features", "ms a picture", *(f"ε = {one:g}" for one in best.runs), "Behind by"]]
    for one in ranked:
        gaps = [measure.sign * (first - own) for first, own in zip(best.values(), one.values(), strict=True)]
        scores = [in_words(one.values(epsilon)) for epsilon in one.runs]
        behind = "" if one is best else in_words(gaps, len(gaps) ** 0.5)
        lines.append([one.name, _layers(one), f"{one.features:,}", f"{1000 * one.seconds:,.0f}", *scores, behind])
    return "\n".join(
        [
            f"{measure.name} on held-out fifths of the training patients, with {len(best.plan.hospitals or ())} "
            f"hospitals, by {privacy.unit}, at δ = {privacy.delta:g}; {'in %, ' * bool(sign)}the mean and deviation of "
            f"{len(best.values())} runs",
            "",
            *as_table(lines),
            "",
            "The last column is the gap to the first backbone over all budgets, with its standard error.",
        ]
    )


def write_ranking(ranked: Sequence[Candidate], out: Path) -> None:
    best = ranked[0]
    lines = csv.writer(text := io.StringIO(), lineterminator="\n")
    lines.writerow(["backbone", "epsilon", "run", *best.plan.task.measures])
    for one in ranked:
        for epsilon, runs in one.runs.items():
            lines.writerows([one.name, epsilon, number, *run.values()] for number, run in enumerate(runs, 1))
    left_out = {"data": True, "privacy": {"epsilon"}, "model": {"name", "layers"}}
    whole = {
        "format": 1,
        "plan": best.plan.model_dump(mode="json", exclude=left_out),  # type: ignore[arg-type]
        "measure": best.measure,
        "backbones": [
            {
                "name": one.plan.model.name,
                "layers": _layers(one),
                "sha256": one.sha256,
                "features": one.features,
                "seconds": one.seconds,
                "score": mean(one.values()),
                "results": [{"epsilon": epsilon, "runs": runs} for epsilon, runs in one.runs.items()],
            }
            for one in ranked
        ],
    }
    for name, content in zip(RANKING_FILES, (text.getvalue(), json.dumps(whole, indent=2) + "\n"), strict=True):
        write_whole(out / name, content.encode())


def _layers(candidate: Candidate) -> str:
    return "tokens" if candidate.plan.task.family else candidate.plan.layers
