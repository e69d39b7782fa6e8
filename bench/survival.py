"""Survival from clinical columns: the scores on brca, the choice of defaults, and the checks of the intervals.

    python bench/survival.py DATA_FOLDER [--runs 10]
    python bench/survival.py DATA_FOLDER --choose
    python bench/survival.py DATA_FOLDER --margins
    python bench/survival.py --intervals [--runs 300]

The first trains the default study by site as `dopafed compare` does, and scores the test split. The next two read
training patients alone. --choose scores each fifth of them in turn, for the default and its neighbours, on brca and on
made-up cohorts. It gives the C-index, and at the last horizon the Brier score and the observed risk over the predicted
one. --margins sets the stated margins of the columns' weights beside their spread over many runs.

--intervals draws made-up cohorts and noise. It counts how often the private scores' intervals and a survey's bands hold
the truth, and how often the log-rank test finds a difference where there is none.
"""

import argparse
import contextlib
import csv
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from charts import Chart, quick_trainer
from dopafed.simulation.comparison.data import FIFTHS, ComparisonData
from dopafed.simulation.comparison.runs import averaged, joining
from dopafed.simulation.comparison.training import DOPAFED, METHODS, Setting
from dopafed.simulation.shares import share_out
from dopafed_common.display import silent
from dopafed_common.models import additive, spec
from dopafed_common.models.families import ADDITIVE
from dopafed_common.places import cache_folder
from dopafed_common.reports.result import Span
from dopafed_common.study.plan import Plan
from dopafed_common.tasks.private_scoring import Z_95
from dopafed_common.tasks.survival.curves import KaplanMeier
from dopafed_common.tasks.task import BIAS, PRIOR
from dopafed_server.stages import training
from dopafed_server.stages.statistics import Statistics
from dopafed_server.stages.training import Training

EPSILONS = 1, 3
CHARTS = Chart(400, 4, 0.6), Chart(2000, 12, 0.3), Chart(6000, 24, 0.05)
NEIGHBOURS: list[dict[str, float]] = [
    {},
    {"drift": 0.5},
    {"drift": 2},
    {"clip": 0.5},
    {"clip": 2},
    {"numbers": 0.5},
    {"numbers": 2},
    {"signal": 0.5},
    {"signal": 2},
    {"signal": 1000},
]
"""Each multiplies a default."""


def brca(data: Path, reads_test: bool) -> ComparisonData:
    with (data / "brca" / "labels.csv").open() as file:
        names = [name for name in next(csv.reader(file)) if name not in ("patient", "event", "days", "site", "split")]
    shared = share_out(data / "brca", None, None, "column:site", {"task": "survival", "model.inputs": names})
    return ComparisonData.of(shared, cache_folder(), "cpu", silent, reads_test=reads_test)


def made_up(chart: Chart, folder: Path) -> ComparisonData:
    table = chart.write(folder / f"{chart.patients}.csv")
    shared = share_out(table, None, 6, "iid", {"task": "survival", "model.inputs": chart.names})
    return ComparisonData.of(shared, cache_folder(), "cpu", silent, reads_test=False)


def test_scores(compared: ComparisonData, runs: int) -> None:
    test, random, metrics = compared.test, np.random.default_rng(), compared.plan.task.metrics
    weights = np.vstack([np.ones(len(test.targets)), test.owners == np.arange(len(test.shares))[:, None]])
    central = next(method for method in METHODS if method.key == "central")
    for epsilon, method in [*((epsilon, DOPAFED) for epsilon in (*EPSILONS, 8)), (8, central)]:
        terms = compared.terms(epsilon)
        trainer = quick_trainer(compared, terms)
        models = [trainer.models(terms, method, Setting(), test.shares, random)[0] for _ in range(runs)]
        scores = [
            metrics.weighted_scores(model.outcomes(test.inputs), np.array(test.targets), weights) for model in models
        ]
        whole, *by_site = np.transpose([one["c_index"] for one in scores])
        words = f"{whole.mean():.3f} ({whole.min():.3f} to {whole.max():.3f}) | {np.nanmean(by_site):.3f} by site"
        own = averaged([joining(compared, test, model) for model in models])
        for name, some in (("at home", own), ("away", own.at_other_sites())):
            words += f" | {name} " + ", ".join(
                f"{some.mean_of(one):.3f} {one}" for one in ("alone", "shared", "adapted")
            )
        print(f"| {method.name}, ε = {epsilon} | {words} |", flush=True)


@contextlib.contextmanager
def changed(drift: float = 1, numbers: float = 1, signal: float = 1) -> Iterator[None]:
    with (
        patch.object(spec, "ADDITIVE", replace(ADDITIVE, noise_drift=drift * ADDITIVE.noise_drift)),
        patch.object(additive, "NUMBER_GAIN", numbers * additive.NUMBER_GAIN),
        patch.object(training, "SIGNAL_FOR_UNIT_LENGTH", signal * training.SIGNAL_FOR_UNIT_LENGTH),
    ):
        yield


def choose(name: str, compared: ComparisonData, draws: int, neighbours: list[dict[str, float]] = NEIGHBOURS) -> None:
    folds, metrics = list(map(compared.validation, range(FIFTHS))), compared.plan.task.metrics
    studies = [compared.terms(epsilon) for epsilon in EPSILONS]
    trainer = compared.trainer(studies[0])
    for changes in neighbours:
        factors, cells = dict(changes), []
        clip = factors.pop("clip", 1)
        for study in studies:
            stages = [
                one.model_copy(update={"bound": one.bound * clip}) if one.name == "training" else one
                for one in study.stages
            ]
            terms, random, rows = study.model_copy(update={"stages": stages}), np.random.default_rng(0), []
            with changed(**factors):
                quick_trainer(compared, terms, trainer)
                for fold in folds * draws:
                    (model,) = trainer.models(terms, DOPAFED, Setting(), fold.shares, random)
                    scored = model.outcomes(fold.inputs), np.array(fold.targets), np.ones((1, len(fold.targets)))
                    found, risks = metrics.weighted_scores(*scored), metrics.at_horizons(*scored)
                    at_last = [risks[key][0, -1] for key in ("brier", "observed", "predicted")]
                    rows.append([found["c_index"][0], *at_last])
            c_index, brier, observed, predicted = np.nanmean(rows, axis=0)
            cells.append(f"{c_index:.3f}, {brier:.4f}, {observed / predicted:.2f}")
        print(f"| {name} | {changes or 'default'} | {' | '.join(cells)} |", flush=True)


def margins(name: str, compared: ComparisonData, runs: int) -> None:
    terms, random = compared.terms(EPSILONS[-1]), np.random.default_rng(0)
    trainer, stages = quick_trainer(compared, terms), [terms.stage("statistics"), terms.stage("training")]
    history = [
        Span(stage=one.name, first=1, last=one.rounds, hospitals=list(terms.hospitals), lost=False) for one in stages
    ]
    statistics = Statistics(terms, stages[0], {}, history)
    for number in range(stages[0].rounds):
        statistics.absorb(number, trainer._statistics_vectors.sum(axis=0))
    noise = Training(terms, stages[1], {}, statistics, compared.pool).first_groups_noise(history)
    models = (trainer.models(terms, DOPAFED, Setting(), compared.test.shares, random)[0] for _ in range(runs))
    found = np.array([[(values[0], std) for _, values, std in one.network.column_weights(noise)] for one in models])
    values, stds = np.moveaxis(found, 2, 0)
    covered = np.mean(abs(values - values.mean(axis=0)) <= Z_95 * stds)
    ratios = np.quantile(stds.mean(axis=0) / values.std(axis=0, ddof=1), [0, 0.5, 1]).round(1)
    print(f"| {name} | {covered:.1%} within the margin | the margin over the spread: {ratios} |", flush=True)


TASK = Plan.checked({"task": "survival", "spans": [1.0, 2, 3, 4, 5, 6, 8, 10], "measured_in": "years"}, "The plan").task
FOLLOW_UP = TASK.metrics.follow_up
NOISE_AT_3 = 1.52
"""The standard deviation of a sum that takes the whole of ε = 3, at six hospitals."""


def cohort(count: int, rate: float, spread: float, lost: float, random: np.random.Generator) -> tuple[Any, Any, Any]:
    """Return a model's buffers and hazards, which overstate the risk a little, and the patients' targets."""
    scores, intercepts = spread * random.normal(size=count), np.log(1.2 * rate * np.diff(FOLLOW_UP.edges))
    times, ends = random.exponential(size=count) / (rate * np.exp(scores)), random.uniform(0, lost, count)
    targets = np.column_stack([FOLLOW_UP.ticks(np.minimum(times, ends).clip(0, 10.001)), times <= ends.clip(0, 10)])
    return {PRIOR: intercepts, BIAS: 0 * intercepts}, expit(scores[:, None] + intercepts), targets


def private_scores(buffers: Any, hazards: NDArray, targets: NDArray, noise: float, random: np.random.Generator) -> Any:
    """Return the scores of an evaluation of four rounds, in each of which a sum has twice this noise."""
    layout = TASK.metrics.layout(1, 1, buffers)
    first = sum(map(layout.row, hazards, targets)) + random.normal(0, 2 * noise, layout.size)
    layout = layout.with_edges(layout.better_edges(first))
    later = 3 * sum(map(layout.row, hazards, targets)) + random.normal(0, 2 * noise * 3**0.5, layout.size)
    layout, mean = layout.averaged(first, later, 3)
    return layout.scores(mean, noise, ["event"])


def intervals(runs: int) -> None:
    random, metrics = np.random.default_rng(0), TASK.metrics
    for count, *kind in (
        (200, 0.03, 1.3, 12),
        (900, 0.03, 1.3, 12),
        (900, 0.3, 0.4, 20),
        (8000, 0.15, 1, 15),
        (3000, 0.5, 1.5, 40),
    ):
        _, hazards, targets = cohort(40_000, *kind, random)
        everyone = hazards, targets, np.ones((1, len(targets)))
        truth = {key: values[0, 1] for key, values in metrics.at_horizons(*everyone).items()}
        truth["c_index"], held = metrics.weighted_scores(*everyone)["c_index"][0], {}
        for _ in range(runs):
            scores = private_scores(*cohort(count, *kind, random), NOISE_AT_3, random)
            for key, true in truth.items():
                figure = scores.c_index if key == "c_index" else scores.horizons and getattr(scores.horizons[1], key)
                if figure:
                    held.setdefault(key, []).append(
                        (figure.interval[0] <= true <= figure.interval[1], figure.value - true)
                    )
        cells = [
            f"{key} {np.mean(own, 0)[0]:.0%} of {len(own)}, off by {np.mean(own, 0)[1]:+.3f}"
            for key, own in held.items()
        ]
        print(f"| {count} patients, {targets[:, 1].mean():.0%} with events | {' | '.join(cells)} |", flush=True)


def life_table_of(count: int, rate: float, lost: float, random: np.random.Generator) -> NDArray[np.float64]:
    times, ends = random.exponential(size=count) / rate, random.uniform(0, lost, count)
    spans = np.searchsorted(FOLLOW_UP.spans, np.minimum(times, ends))
    return np.bincount(np.where(spans == 8, 16, spans + 8 * (ends < times)), minlength=17).astype(float)


def false_alarms(runs: int) -> None:
    random, counts = np.random.default_rng(0), KaplanMeier(FOLLOW_UP)
    for sizes, rate, losts, factor, noise in (
        ((100, 100), 0.15, (15, 15), 1, 2.8),
        ((600, 250), 0.03, (12, 12), 1, 2.8),
        ((600, 250), 0.03, (12, 12), 1, 7.5),
        ((1500, 500, 200, 0), 0.1, (20, 6, 10, 10), 1, 2.8),
        ((20_000, 20_000), 0.2, (20, 6), 1, 2.8),
        ((600, 250), 0.1, (12, 12), 1.7, 2.8),
    ):
        p_values, held, rates = [], [], [rate, *[rate * factor] * (len(sizes) - 1)]
        for _ in range(runs):
            tables = [life_table_of(*group, random) for group in zip(sizes, rates, losts, strict=True)]
            found = counts.curves({str(n): random.normal(one, noise) for n, one in enumerate(tables)}, noise)
            p_values += [found.p_value] * (found.p_value is not None)
            shares = zip(found.groups.get("0", ()), np.exp(-rate * np.array(FOLLOW_UP.spans)), strict=False)
            held += [share.interval[0] <= true <= share.interval[1] for share, true in shares]
        alarms = f"p < 0.05 in {np.mean(np.array(p_values) < 0.05):.1%} of {len(p_values)}"
        print(
            f"| {sizes}, noise {noise}, hazard ratio {factor} | {alarms} | bands hold {np.mean(held):.1%} |", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("--runs", type=int)
    for mode in ("choose", "margins", "intervals"):
        parser.add_argument(f"--{mode}", action="store_true")
    arguments = parser.parse_args()
    if arguments.intervals:
        false_alarms(4 * (arguments.runs or 300))
        return intervals(arguments.runs or 300)
    if not arguments.data:
        parser.error("give DATA_FOLDER, or --intervals")
    if not (arguments.choose or arguments.margins):
        return test_scores(brca(arguments.data, reads_test=True), arguments.runs or 10)
    with tempfile.TemporaryDirectory() as folder:
        cohorts = {"brca": brca(arguments.data, reads_test=False)} | {
            str(one): made_up(one, Path(folder)) for one in CHARTS
        }
        for name, compared in cohorts.items():
            if arguments.choose:
                choose(name, compared, arguments.runs or 3)
            else:
                margins(name, compared, arguments.runs or 40)


if __name__ == "__main__":
    main()
