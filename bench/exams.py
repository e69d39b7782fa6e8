"""Studies by exam and by volume.

    python bench/exams.py DATA_FOLDER [--runs 5] [--only odir] [--layers last]
    python bench/exams.py DATA_FOLDER --choose
    python bench/exams.py DATA_FOLDER --only odir --poolings [FIFTHS]

The first command trains the default study several times, and scores the test split. With --choose, the test split
plays no part: each fifth of the training patients is scored in turn, as `dopafed compare` trains, for the default
recipe and for its neighbours. That chose the bound, the layers and the fixed pooling. --poolings sets soft-max pooling
beside the mean, which takes far longer. bench/regions.py has the defaults for volumes.

The AUCs of --choose, at ε = 1 and 3:

| Data | Pooling | last | mixed | middle |
|---|---|---|---|---|
| odir | The mean, which is the default | 0.773, 0.825 | 0.774, 0.830 | |
| odir | Each feature's maximum | 0.771, 0.821 | | |
| odir | Each feature's value furthest from 0 | 0.769, 0.818 | | |
| odir | The mean beside the standard deviation | 0.766, 0.821 | | |
| vessels | The mean | 0.758, 0.839 | 0.776, 0.830 | 0.744, 0.812 |

That cannot tell last from mixed on vessels. The former became the default for volumes after both had been scored on the
test split.
"""

import argparse
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from dopafed.simulation.comparison.data import ComparisonData
from dopafed.simulation.comparison.training import DOPAFED, Setting
from dopafed.simulation.shares import SharedData, share_out
from dopafed_common.data.example_types import EXAMPLE_TYPES, IMAGE
from dopafed_common.data.records import files_of
from dopafed_common.display import silent
from dopafed_common.inputs.reader import InputReader
from dopafed_common.places import cache_folder
from in_process import in_words, scores_on_the_test_split

DATA = {"odir": ("odir", "exam"), "vessels": ("vessels/vesselmnist3d_64.npz", "volume")}
EPSILONS, _DRAWS = (1, 3), 4
NEIGHBOURS: list[dict[str, Any]] = [
    {},
    {"model.layers": "last"},
    {"model.layers": "mixed"},
    {"model.layers": "middle"},
    {"training.clip": 0.25},
    {"training.clip": 1.0},
]
POOLINGS: dict[str, Callable[[NDArray], NDArray]] = {
    "each feature's maximum": lambda rows: rows.max(axis=0),
    "each feature's value furthest from 0": lambda rows: np.take_along_axis(rows, abs(rows).argmax(axis=0)[None], 0)[0],
    "the mean beside the standard deviation": lambda rows: np.concatenate([rows.mean(axis=0), rows.std(axis=0)]),
}


def pooled(compared: ComparisonData, shared: SharedData, pooling: Callable[[NDArray], NDArray]) -> ComparisonData:
    exams = [files_of(record.path) for share in shared.shares.values() for record in share]
    reader = InputReader(replace(compared.model.input, per=IMAGE), compared.machine, quick=True)
    rows = reader.read([path for exam in exams for path in exam], private=True)
    inputs = np.stack([pooling(own) for own in np.split(rows, np.cumsum(list(map(len, exams)))[:-1])])
    cohort = replace(compared.cohort, inputs=torch.from_numpy(inputs))
    model = compared.model.model_copy(update={"features": inputs.shape[1]})
    return replace(compared, cohort=cohort, counted=cohort, model=model)


def validated(compared: ComparisonData, epsilon: float, fifths: int = 5, draws: int = _DRAWS) -> float:
    terms, random, areas = compared.terms(epsilon), np.random.default_rng(0), []
    trainer = compared.trainer(terms)
    for fold in [*map(compared.validation, range(fifths))] * draws:
        (model,) = trainer.models(terms, DOPAFED, Setting(), fold.shares, random)
        areas.append(
            model.task.metrics.score(model.classify(fold.inputs), fold.targets, terms.classes, "validation").auc
        )
    return mean(areas)


def choose(data: Path, per: str) -> None:
    def show(recipe: object, compared: ComparisonData) -> None:
        areas = " | ".join(f"{validated(compared, epsilon):.3f}" for epsilon in EPSILONS)
        print(f"| {data.name} | {recipe or 'default'} | {areas} |", flush=True)

    for changes in NEIGHBOURS:
        if changes.get("model.layers") == EXAMPLE_TYPES[per].layers:
            continue
        shared = share_out(data, None, 10, "iid", {"model.per": per, "model.pooling": "mean", **changes})
        show(changes, compared := ComparisonData.of(shared, cache_folder(), "cpu", silent))
        for name, pooling in POOLINGS.items() if per == "exam" and not changes else ():
            show(name, pooled(compared, shared, pooling))


def poolings(data: Path, per: str, fifths: int) -> None:
    for pooling in ("mean", "softmax"):
        shared = share_out(data, None, 10, "iid", {"model.per": per, "model.pooling": pooling})
        compared = ComparisonData.of(shared, cache_folder(), "cpu", silent, reads_test=False)
        print(f"| {data.name} | {pooling} | {validated(compared, EPSILONS[-1], fifths, 1):.3f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--only", choices=DATA)
    parser.add_argument("--layers")
    parser.add_argument("--choose", action="store_true")
    parser.add_argument("--poolings", type=int, nargs="?", const=5)
    arguments = parser.parse_args()
    for name, (place, per) in DATA.items():
        if arguments.only not in (None, name):
            continue
        if arguments.poolings:
            poolings(arguments.data / place, per, arguments.poolings)
            continue
        if arguments.choose:
            choose(arguments.data / place, per)
            continue
        changes = {"model.per": per, "model.layers": arguments.layers}
        shared = share_out(arguments.data / place, None, 10, "iid", changes)
        compared = ComparisonData.of(shared, cache_folder(), "cpu", silent)
        for epsilon in EPSILONS:
            scores = scores_on_the_test_split(compared, epsilon, arguments.runs)
            print(f"| {name} | by {shared.plan.unit} | ε = {epsilon} | {in_words(scores, 'auc')} |", flush=True)


if __name__ == "__main__":
    main()
