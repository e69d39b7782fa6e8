"""How well `study plan` forecasts the accuracy that noise costs a head. It also fits the forecast's curve.

    python bench/forecast.py DATA_FOLDER [--runs 3]

The default study is trained as `dopafed compare` trains it, on parts of each set, with its noise and without any. The
cost is the difference in accuracy on a fifth of the training patients, and the test split plays no part. The error of
the forecast is measured with a curve that was fitted without the set in question.
"""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize

from dopafed.simulation.comparison.data import ComparisonData
from dopafed.simulation.comparison.training import DOPAFED, Setting
from dopafed.simulation.shares import share_out
from dopafed_common.data.read_options import ReadOptions
from dopafed_common.display import silent
from dopafed_common.models.families import HEAD, NoiseCost
from dopafed_common.places import cache_folder
from dopafed_server.planning.forecast import signal_per_patient

REFERABLE = {"none": "no", "mild": "no", "moderate": "yes", "severe": "yes", "proliferative": "yes"}
CASES: dict[str, tuple[str, dict[str, Any], dict[str, Any]]] = {
    "aptos": ("aptos", {}, {}),
    "aptos, two classes": ("aptos", {}, {"aliases": REFERABLE}),
    "covid-ct, by patient": ("covid-ct", {}, {}),
    "covid-ct, by image": ("covid-ct", {"privacy.unit": "image"}, {}),
    "fracture": ("fracture", {}, {}),
    "fracture, body parts": ("fracture", {}, {"label_column": "body_part"}),
}
PATIENTS, EPSILONS, NO_NOISE = (60, 180, 600, 2000), (0.5, 1, 3, 8), 1000


class Point(NamedTuple):
    data: str
    case: str
    patients: int
    epsilon: float
    ratio: float
    cost: float


def measured(folder: Path, case: str, runs: int) -> Iterator[Point]:
    data, changes, reading = CASES[case]
    shared = share_out(folder / data, None, 5, "iid", changes, reading=ReadOptions.checked(reading, case))
    compared = ComparisonData.of(shared, cache_folder(), "cpu", silent)
    studies = {epsilon: compared.terms(epsilon) for epsilon in (*EPSILONS, NO_NOISE)}
    trainer, random = compared.trainer(studies[NO_NOISE]), np.random.default_rng(0)
    folds = [compared.validation(run % 5) for run in range(runs)]
    most = min(sum(map(len, fold.shares)) for fold in folds)
    for patients in sorted({min(count, most) for count in PATIENTS}):
        accuracy = dict.fromkeys(studies, 0.0)
        for fold in folds:
            chosen = random.choice(np.concatenate(fold.shares), patients, replace=False)
            for epsilon, terms in studies.items():
                (model,) = trainer.models(terms, DOPAFED, Setting(), [chosen], random)
                accuracy[epsilon] += float(np.mean(model.classify(fold.inputs).argmax(axis=1) == fold.targets)) / runs
        for epsilon in EPSILONS:
            ratio = patients * signal_per_patient(studies[epsilon])
            yield Point(data, case, patients, epsilon, ratio, accuracy[NO_NOISE] - accuracy[epsilon])


def fitted(points: Sequence[Point]) -> NoiseCost:
    """The curve has the least absolute error, and its range holds eight points in ten."""

    def curve(logs: Sequence[float], spread: float = 1) -> NoiseCost:
        ceiling, halfway, power = (round(float(value), 3) for value in np.exp(logs))
        return NoiseCost(ceiling, halfway, power, spread)

    def error(logs: Sequence[float]) -> float:
        return sum(abs(curve(logs).likely(point.ratio) - point.cost) for point in points)

    logs = optimize.minimize(error, np.log([0.3, 1.5, 1.0]), method="Nelder-Mead").x
    return next(one for spread in np.arange(1, 10, 0.1) if inside(one := curve(logs, round(spread, 1)), points) >= 0.8)


def inside(curve: NoiseCost, points: Sequence[Point]) -> float:
    return float(np.mean([low <= p.cost <= high for p in points for low, high in [curve.range(p.ratio)]]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    points = []
    for case in CASES:
        for point in measured(arguments.data, case, arguments.runs):
            print(
                f"{point.case}; {point.patients}; ε = {point.epsilon}; ratio {point.ratio:.2f}; cost {point.cost:.4f}",
                flush=True,
            )
            points.append(point)
    print(f"\nFitted to all: {fitted(points)}\nIn use: {HEAD.noise_cost}\n")
    print(
        "| Set left out | Studies | Mean error, points | Mean absolute error | Within the range |\n" + "|---" * 5 + "|"
    )
    for data in dict.fromkeys(point.data for point in points):
        curve, own = fitted([p for p in points if p.data != data]), [p for p in points if p.data == data]
        errors = np.array([100 * (curve.likely(point.ratio) - point.cost) for point in own])
        print(
            f"| {data} | {len(own)} | {errors.mean():+.1f} | {np.abs(errors).mean():.1f} | {inside(curve, own):.0%} |"
        )


if __name__ == "__main__":
    main()
