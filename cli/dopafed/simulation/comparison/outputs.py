"""What `compare` prints and writes: the methods at each budget, or a ranking of backbones."""

import csv
import io
import json
import math
from collections.abc import Sequence
from dataclasses import asdict
from statistics import mean, stdev
from typing import Any

from dopafed.simulation.comparison.data import ComparisonData
from dopafed.simulation.comparison.runs import Candidate, Row, measure_of
from dopafed_common.reports.adaptation import by_hospital
from dopafed_common.reports.rendering import Axis, Chart, Line
from dopafed_common.reports.scores import as_table
from dopafed_common.tasks.table import MEASURES


def table(rows: Sequence[Row], compared: ComparisonData) -> str:
    """Return each method's score at each budget as text, followed by the hospitals' own models."""
    measure, epsilons = measure_of(compared), _budgets(rows)
    cells = {row.method.name: [row.method.name] for row in rows}
    for row in rows:
        columns = 1 if row.epsilon else len(epsilons)  # A method without noise has one score for all budgets.
        cells[row.method.name] += [_mean_and_spread(measure, row.values(measure))] * columns
    header = ["Method", *(f"ε = {epsilon:g}" for epsilon in epsilons)]
    lines = [f"{_title(compared)}; {_about_runs(measure, len(rows[0].runs))}", "", *as_table([header, *cells.values()])]
    for row in rows:
        for caption, hospitals in by_hospital(row.own_models) if row.own_models else ():
            title = f"{caption}, with dopafed at ε = {row.epsilon:g}. Alone and Adapted are not private."
            lines += ["", title, "", *as_table(hospitals)]
    return "\n".join(lines)


def comparison_files(rows: Sequence[Row], compared: ComparisonData, partition: str) -> list[str]:
    """Return the comparison as CSV, as JSON and as an SVG chart."""
    measures = compared.plan.task.metrics.measures
    lines: list[list[object]] = [["method", "epsilon", "run", *measures, *asdict(rows[0].setting)]]
    results = []
    for row in rows:
        setting = asdict(row.setting)
        for number, run in enumerate(row.runs, 1):
            lines.append([row.method.key, row.epsilon, number, *run.values(), *setting.values()])
        result: dict[str, Any] = {
            "method": row.method.key,
            "epsilon": row.epsilon,
            "setting": setting,
            "runs": row.runs,
        }
        result |= {name: mean(row.values(name)) if row.values(name) else None for name in measures}
        if row.own_models:
            result["own_models"] = row.own_models.model_dump()
        results.append(result)
    whole = {
        "format": 1,
        "plan": compared.plan.model_dump(mode="json", exclude={"data": True, "privacy": {"epsilon"}}),
        "partition": partition,
        "measure": measure_of(compared),
        "results": results,
    }
    return [_csv(lines), _json(whole), _chart(rows, compared).svg()]


def _chart(rows: Sequence[Row], compared: ComparisonData) -> Chart:
    """Return the chart of each method's mean score against ε. A method without noise is a level line."""
    measure, epsilons = measure_of(compared), _budgets(rows)
    is_share = MEASURES[measure].is_share
    x = Axis(
        "ε, on a logarithmic scale. Bars span the runs.", epsilons[0] / 1.2, epsilons[-1] * 1.2, log_ticks=epsilons
    )
    by_method: dict[str, list[tuple[float | None, list[float]]]] = {}
    for row in rows:
        values = [100 * value if is_share else value for value in row.values(measure)]
        if values:
            by_method.setdefault(row.method.name, []).append((row.epsilon, values))
    lines = []
    for name, budgets in by_method.items():
        points = [(epsilon, mean(values)) for epsilon, values in budgets if epsilon]
        if points:
            lines.append(Line(name, points, ranges=[(min(values), max(values)) for _, values in budgets]))
        else:
            level = mean(budgets[0][1])
            lines.append(Line(name, [(x.low, level), (x.high, level)], "dashed"))
    every = [value for budgets in by_method.values() for _, values in budgets for value in values] or [0.0]
    step = 1 if is_share else 10 ** math.floor(math.log10(max(every) or 1) - 1)
    low, high = min(every) // step * step, (max(every) // step + 1) * step
    return Chart(_title(compared), x, Axis(MEASURES[measure].name, low, high, "%" if is_share else ""), lines)


def ranking_table(ranked: Sequence[Candidate]) -> str:
    """Return the backbones' scores and costs as text. The best one is first in `ranked`."""
    best = ranked[0]
    measure, privacy = MEASURES[best.measure], best.plan.privacy
    rows = [["Backbone", "Layers", "Features", "ms an image", *(f"ε = {one:g}" for one in best.runs), "Behind by"]]
    for one in ranked:
        gaps = [measure.sign * (first - own) for first, own in zip(best.values(), one.values(), strict=True)]
        scores = [_mean_and_spread(best.measure, one.values(epsilon)) for epsilon in one.runs]
        behind = "" if one is best else _mean_and_spread(best.measure, gaps, len(gaps) ** 0.5)
        rows.append([one.name, _layers(one), f"{one.features:,}", f"{1000 * one.seconds:,.0f}", *scores, behind])
    title = (
        f"{measure.name} on held-out fifths of the training patients, with {len(best.plan.hospitals or ())} hospitals, "
        f"by {privacy.unit}, at δ = {privacy.delta:g}; {_about_runs(best.measure, len(best.values()))}"
    )
    remark = "The last column is the gap to the first backbone over all budgets, with its standard error."
    return "\n".join([title, "", *as_table(rows), "", remark])


def ranking_files(ranked: Sequence[Candidate]) -> list[str]:
    """Return the ranking as CSV and as JSON."""
    best = ranked[0]
    lines: list[list[object]] = [["backbone", "epsilon", "run", *best.plan.task.metrics.measures]]
    for one in ranked:
        for epsilon, runs in one.runs.items():
            lines += [[one.name, epsilon, number, *run.values()] for number, run in enumerate(runs, 1)]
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
    return [_csv(lines), _json(whole)]


def _layers(candidate: Candidate) -> str:
    return "tokens" if candidate.plan.task.family else candidate.plan.layers


def _budgets(rows: Sequence[Row]) -> list[float]:
    return sorted({row.epsilon for row in rows if row.epsilon})


def _title(compared: ComparisonData) -> str:
    privacy = compared.plan.privacy
    name = MEASURES[measure_of(compared)].name
    return f"{name} with {len(compared.test.shares)} hospitals, by {privacy.unit}, at δ = {privacy.delta:g}"


def _about_runs(measure: str, runs: int) -> str:
    words = f"the mean and standard deviation of {runs} runs"
    return f"in %, {words}" if MEASURES[measure].is_share else words


def _mean_and_spread(measure: str, values: Sequence[float], divisor: float = 1) -> str:
    """Format the mean of `values`, and their standard deviation over `divisor`. A share is given in percent."""
    if not values:
        return "none"
    scale, style = (100, ".1f") if MEASURES[measure].is_share else (1, MEASURES[measure].style)
    spread = f" ± {scale * stdev(values) / divisor:{style}}" if len(values) > 1 else ""
    return f"{scale * mean(values):{style}}{spread}"


def _csv(lines: Sequence[Sequence[object]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(lines)
    return text.getvalue()


def _json(value: object) -> str:
    return json.dumps(value, indent=2) + "\n"
