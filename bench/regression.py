"""Predicting a patient's age from an exam of their eyes.

    python bench/regression.py DATA_FOLDER [--runs 5]
    python bench/regression.py DATA_FOLDER --choose

The first command trains the default study several times, and scores the test split. With --choose, the test split
plays no part: each fifth of the training patients is scored in turn, as `dopafed compare` trains. That chose the knee
and the step. It also tries a range that is too wide, and a skewed target on another scale, which doubles with every 6.7
years.
"""

import argparse
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import mean

import numpy as np
import torch

from dopafed.simulation.comparison.data import ComparisonData
from dopafed.simulation.comparison.training import DOPAFED, Setting
from dopafed.simulation.shares import share_out
from dopafed_common.data.read_options import ReadOptions
from dopafed_common.display import silent
from dopafed_common.places import cache_folder
from dopafed_common.tasks.regression import RegressionObjective
from in_process import in_words, scores_on_the_test_split

EPSILONS = (1, 3, 30)


def validated(compared: ComparisonData, epsilon: float) -> float:
    """The mean absolute error, as a share of the constant guess's."""
    terms, random, shares = compared.terms(epsilon), np.random.default_rng(0), []
    trainer = compared.trainer(terms)
    for fold in map(compared.validation, range(5)):
        (model,) = trainer.models(terms, DOPAFED, Setting(), fold.shares, random)
        scores = dict(model.score(model.outcomes(fold.inputs), fold.targets, "validation", False))
        shares.append(scores["mae"] / scores["constant_guess"]["mae"])
    return mean(shares)


def ages_in(data: Path) -> ComparisonData:
    changes = {"task": "regression", "range": [0, 100], "model.per": "exam"}
    shared = share_out(data / "odir", None, 10, "iid", changes, reading=ReadOptions(label_column="age"))
    return ComparisonData.of(shared, cache_folder(), "cpu", silent)


def choose(data: Path) -> None:
    ages = ages_in(data)

    def relabelled(labels: torch.Tensor) -> ComparisonData:
        return replace(ages, cohort=replace(ages.cohort, labels=labels.long()))

    def show(name: str, compared: ComparisonData) -> None:
        print(f"| {name} | {' | '.join(f'{validated(compared, one):.3f}' for one in EPSILONS)} |", flush=True)

    show("default", ages)
    show("a range of 0 to 400", relabelled(ages.cohort.labels // 4))
    show("a skewed target", relabelled(2**30 * 2 ** (15 * (ages.cohort.labels / 2**30 - 1))))
    for RegressionObjective.knee, RegressionObjective.step in product((0.1, 0.5, 1.0), (0.1, 0.2, 0.4)):
        show(f"knee {RegressionObjective.knee}, step {RegressionObjective.step}", ages)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--choose", action="store_true")
    arguments = parser.parse_args()
    if arguments.choose:
        return choose(arguments.data)
    ages = ages_in(arguments.data)
    for epsilon in EPSILONS[:2]:
        scores = scores_on_the_test_split(ages, epsilon, arguments.runs)
        print(
            f"| ε = {epsilon} | {in_words(scores, 'mae', 'rmse', 'r2')} | {scores[0]['constant_guess']} |", flush=True
        )


if __name__ == "__main__":
    main()
