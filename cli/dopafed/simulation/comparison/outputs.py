"""A comparison as a table, as files and as a plot."""

import csv
import io
import json
import math
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import mean, stdev

from dopafed.simulation.comparison.data import ComparisonData
from dopafed.simulation.comparison.request import FILES
from dopafed.simulation.comparison.runs import Row, measure_of
from dopafed_common.reports.pages.charts import Axis
from dopafed_common.reports.pages.own_models import by_hospital
from dopafed_common.reports.pages.rendering import render
from dopafed_common.reports.tables import as_table
from dopafed_common.storage import write_whole
from dopafed_common.tasks.figures import MEASURES

_WIDTH, _HEIGHT, _MARGIN = 440, 300, 30


def table(rows: Sequence[Row], compared: ComparisonData) -> str:
    measure, epsilons = measure_of(compared), sorted({row.epsilon for row in rows if row.epsilon})
    scale, style, sign = shown_as(measure)
    cells = {row.method.name: [row.method.name] for row in rows}
    for row in rows:
        values = [scale * value for value in row.values(measure)]
        words = (
            f"{mean(values):{style}}" + (f" ± {stdev(values):{style}}" if len(values) > 1 else "") if values else "none"
        )
        cells[row.method.name] += [words] * (1 if row.epsilon else len(epsilons))
    lines = [["Method", *(f"ε = {epsilon:g}" for epsilon in epsilons)], *cells.values()]
    parts = [
        f"{_title(compared)}; {'in %, ' * bool(sign)}the mean and deviation of {len(rows[0].runs)} runs",
        "",
        *as_table(lines),
    ]
    for row in rows:
        if row.own_models:
            caption, hospitals = by_hospital(row.own_models)
            parts += [
                "",
                f"{caption}, with dopafed at ε = {row.epsilon:g}. Alone and Adapted are not private.",
                "",
                *as_table(hospitals),
            ]
    return "\n".join(parts)


def write_comparison(rows: Sequence[Row], compared: ComparisonData, partition: str, out: Path) -> None:
    measures = compared.plan.task.measures
    lines = csv.writer(text := io.StringIO(), lineterminator="\n")
    lines.writerow(["method", "epsilon", "run", *measures, *asdict(rows[0].setting)])
    for row in rows:
        for number, run in enumerate(row.runs, 1):
            lines.writerow([row.method.key, row.epsilon, number, *run.values(), *asdict(row.setting).values()])
    whole = {
        "format": 1,
        "plan": compared.plan.model_dump(mode="json", exclude={"data": True, "privacy": {"epsilon"}}),
        "partition": partition,
        "measure": measure_of(compared),
        "results": [
            {"method": row.method.key, "epsilon": row.epsilon, "setting": asdict(row.setting), "runs": row.runs}
            | {name: mean(values) if (values := row.values(name)) else None for name in measures}
            | ({"own_models": row.own_models.model_dump()} if row.own_models else {})
            for row in rows
        ],
    }
    for name, content in zip(
        FILES, (text.getvalue(), json.dumps(whole, indent=2) + "\n", _plot(rows, compared)), strict=True
    ):
        write_whole(out / name, content.encode())


def shown_as(measure: str) -> tuple[int, str, str]:
    """The factor, the style and the sign with which it is shown."""
    return (100, ".1f", "%") if MEASURES[measure].is_share else (1, MEASURES[measure].style, "")


def _title(compared: ComparisonData) -> str:
    privacy = compared.plan.privacy
    name = MEASURES[measure_of(compared)].name
    return f"{name} with {len(compared.test.shares)} hospitals, by {privacy.unit}, at δ = {privacy.delta:g}"


def _plot(rows: Sequence[Row], compared: ComparisonData) -> str:
    measure, epsilons = measure_of(compared), sorted({row.epsilon for row in rows if row.epsilon})
    scale, _, sign = shown_as(measure)
    every = [scale * value for row in rows for value in row.values(measure)] or [0.0]
    step = 1 if sign else 10 ** math.floor(math.log10(max(every) or 1) - 1)
    y_axis = Axis(min(every) // step * step, (max(every) // step + 1) * step, _HEIGHT, is_upright=True)
    x_axis, y = Axis(math.log(epsilons[0]), math.log(epsilons[-1]), _WIDTH - 2 * _MARGIN), y_axis.place

    def x(epsilon: float) -> float:
        return _MARGIN + x_axis.place(math.log(epsilon))

    lines: dict[str, list[tuple[float | None, float, float, float]]] = {}
    for row in rows:
        values = [scale * value for value in row.values(measure)]
        if values:
            point = x(row.epsilon) if row.epsilon else None, y(mean(values)), y(min(values)), y(max(values))
            lines.setdefault(row.method.name, []).append(point)
    return render(
        "dopafed.simulation.comparison",
        "plot.svg",
        title=_title(compared),
        width=_WIDTH,
        height=_HEIGHT,
        lines=lines,
        x_ticks=[(x(epsilon), f"{epsilon:g}") for epsilon in epsilons],
        y_ticks=[(place, f"{words}{sign}") for place, words in y_axis.ticks()],
    )
