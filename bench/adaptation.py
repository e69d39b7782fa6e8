"""Whether joining pays: each hospital's model alone, the shared one, and the shared one adapted.

    python bench/adaptation.py DATA_FOLDER [--runs 5] [--only NAME] [--choose]

Each run has its own seed, which deals the hospitals out anew, and its own noise. The shared model is the default study,
trained as `dopafed compare` trains it. With --choose, the test split is not read by any score: each run is scored on a
fifth of the training patients, for the default recipe and for each of its neighbours. That chose the default.
"""

import argparse
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np

from dopafed.simulation.comparison.data import ComparisonData
from dopafed.simulation.comparison.runs import joining
from dopafed.simulation.comparison.training import DOPAFED, Setting
from dopafed.simulation.shares import share_out
from dopafed_client.adaptation.fitting import DEFAULT_RECIPE
from dopafed_common.display import silent
from dopafed_common.places import cache_folder
from dopafed_common.reports.adaptation import MODELS


@dataclass(frozen=True)
class Case:
    data: str
    hospitals: int | None
    epsilon: float
    partition: str = "iid"
    images: int | None = None
    """Only so many of the training images are used."""
    settings: dict[str, Any] = field(default_factory=dict)


CASES = {
    "aptos-3": Case("aptos", 3, 1),
    "aptos-10-1": Case("aptos", 10, 1),
    "aptos-10": Case("aptos", 10, 3),
    "aptos-30": Case("aptos", 30, 3),
    "aptos-dirichlet": Case("aptos", 10, 3, "dirichlet:0.3"),
    "fracture-body-part": Case("fracture", None, 3, "column:body_part"),
    "aptos-600": Case("aptos", 3, 3, images=600),
    "covid-ct": Case("covid-ct", 3, 3),
}
NEIGHBOURS: list[dict[str, Any]] = [
    {"caution": 0.0},
    {"caution": 4.0},
    {"temperature": 1.0},
    {"temperature": 4.0},
    {"whitening": 0.0},
    {"whitening": 0.5},
]


def data_of(folder: Path, case: Case, seed: int) -> ComparisonData:
    changes = {"training.seed": seed, "evaluation.share": 0.0, **case.settings}
    shared = share_out(folder / case.data, None, case.hospitals, case.partition, changes)
    if case.images:
        size = case.images // len(shared.shares)
        shared = replace(shared, shares={name: share[:size] for name, share in shared.shares.items()})
    return ComparisonData.of(shared, cache_folder(), "cpu", silent)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--only", choices=CASES)
    parser.add_argument("--choose", action="store_true")
    arguments = parser.parse_args()
    print("| Case | ε | Recipe | Alone | Shared | Adapted | Adapted less the better, by run |\n" + "|---" * 7 + "|")
    for name, case in CASES.items():
        if arguments.only not in (None, name):
            continue
        found = defaultdict(list)
        for seed in range(arguments.runs):
            compared = data_of(arguments.data, case, seed)
            terms, experiment = (
                compared.terms(case.epsilon),
                compared.validation(0) if arguments.choose else compared.test,
            )
            trainer = compared.trainer(terms)
            (shared,) = trainer.models(terms, DOPAFED, Setting(), experiment.shares, np.random.default_rng(seed))
            for changes in [{}, *NEIGHBOURS * arguments.choose]:
                own = joining(compared, experiment, shared, replace(DEFAULT_RECIPE, **changes))
                assert own is not None
                found[str(changes or "default")].append([100 * own.mean_of(model) for model in MODELS])
        for recipe, runs in found.items():
            means = " | ".join(f"{mean(column):.1f}" for column in zip(*runs, strict=True))
            gains = ", ".join(f"{adapted - max(others):+.1f}" for *others, adapted in runs)
            print(f"| {name} | {case.epsilon:g} | {recipe} | {means} | {gains} |", flush=True)


if __name__ == "__main__":
    main()
