"""A comparison as a table, as files and as a plot."""

import csv
import io
import json
import math
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import mean, stdev

from dopafed.tools.comparison.data import ComparisonData
from dopafed.tools.comparison.runs import MEASURES, Row, measure_of
from dopafed_common.results.pages.rendering import render
from dopafed_common.storage import write_whole

FILES = ("comparison.csv", "comparison.json", "comparison.svg")
_NAMES = {"accuracy": "Accuracy", "balanced_accuracy": "Balanced accuracy", "auc": "AUC"}
_WIDTH, _HEIGHT, _MARGIN = 440, 300, 30


def table(rows: Sequence[Row], compared: ComparisonData) -> str:
    """Markdown, which also reads well as it is."""
    measure, epsilons = measure_of(compared), sorted({row.epsilon for row in rows if row.epsilon})
    cells = {row.method.name: [row.method.name] for row in rows}
    for row in rows:
        values = [100 * value for value in row.values(measure)]
        words = f"{mean(values):.1f}" + (f" ± {stdev(values):.1f}" if len(values) > 1 else "") if values else "none"
        cells[row.method.name] += [words] * (1 if row.epsilon else len(epsilons))
    lines = [["Method", *(f"ε = {epsilon:g}" for epsilon in epsilons)], *cells.values()]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    body = ["| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines]
    return "\n".join([f"{_title(compared)}; in %, the mean and deviation of {len(rows[0].runs)} runs", "", *body])


def write_comparison(rows: Sequence[Row], compared: ComparisonData, partition: str, out: Path) -> None:
    lines = csv.writer(text := io.StringIO(), lineterminator="\n")
    lines.writerow(["method", "epsilon", "run", *MEASURES, *asdict(rows[0].setting)])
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
            | {name: mean(values) if (values := row.values(name)) else None for name in MEASURES}
            for row in rows
        ],
    }
    for name, content in zip(
        FILES, (text.getvalue(), json.dumps(whole, indent=2) + "\n", _plot(rows, compared)), strict=True
    ):
        write_whole(out / name, content.encode())


def _title(compared: ComparisonData) -> str:
    privacy = compared.plan.privacy
    name = _NAMES[measure_of(compared)]
    return f"{name} with {len(compared.test.shares)} hospitals, by {privacy.unit}, at δ = {privacy.delta:g}"


def _plot(rows: Sequence[Row], compared: ComparisonData) -> str:
    measure, epsilons = measure_of(compared), sorted({row.epsilon for row in rows if row.epsilon})
    every = [100 * value for row in rows for value in row.values(measure)] or [0.0]
    step = next(step for step in (1, 2, 5, 10, 20) if max(every) - min(every) <= 7 * step)
    low = step * math.floor(min(every) / step)
    high = max(step * math.ceil(max(every) / step), low + step)

    def x(epsilon: float) -> float:
        span = math.log(epsilons[-1] / epsilons[0])
        return round(_MARGIN + (_WIDTH - 2 * _MARGIN) * (math.log(epsilon / epsilons[0]) / span if span else 0.5), 1)

    def y(percent: float) -> float:
        return round(_HEIGHT * (high - percent) / (high - low), 1)

    lines: dict[str, list[tuple[float | None, float, float, float]]] = {}
    for row in rows:
        if values := [100 * value for value in row.values(measure)]:
            point = x(row.epsilon) if row.epsilon else None, y(mean(values)), y(min(values)), y(max(values))
            lines.setdefault(row.method.name, []).append(point)
    return render(
        "dopafed.tools.comparison",
        "plot.svg",
        title=_title(compared),
        width=_WIDTH,
        height=_HEIGHT,
        lines=lines,
        x_ticks=[(x(epsilon), f"{epsilon:g}") for epsilon in epsilons],
        y_ticks=[(y(percent), f"{percent}%") for percent in range(low, high + 1, step)],
    )
