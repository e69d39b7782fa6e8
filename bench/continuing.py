"""What a second study gains by starting from the first one's model.

    python bench/continuing.py DATA_FOLDER [--runs 6]

The data is shared among ten hospitals. Some of them run a first study, and all ten then run a second, with the default
settings and the same ε, as `dopafed compare` trains them. The figures are accuracy on the test split.
"""

import argparse
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from dopafed.simulation.comparison.data import ComparisonData
from dopafed.simulation.comparison.training import DOPAFED, Setting
from dopafed.simulation.shares import share_out
from dopafed_common.display import silent
from dopafed_common.models.classifier import Classifier
from dopafed_common.places import cache_folder
from dopafed_common.reports.folder import MODEL

CASES = (("aptos", 1, 3), ("aptos", 1, 7), ("aptos", 3, 3), ("aptos", 3, 7), ("covid-ct", 3, 5))
"""The data, ε, and the hospitals of the first study."""


def trained(compared: ComparisonData, epsilon: float, random: np.random.Generator) -> Classifier:
    terms, shares = compared.terms(epsilon), compared.test.shares
    trainer = compared.trainer(terms)
    return trainer.models(terms, DOPAFED, Setting(), shares[: len(terms.hospitals)], random)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--runs", type=int, default=6)
    arguments = parser.parse_args()
    print(
        "| Data | ε | First hospitals | First study | Second, afresh | Second, from the first | Gain |\n"
        + "|---" * 7
        + "|"
    )
    for data, epsilon, few in CASES:
        everyone = ComparisonData.of(
            share_out(arguments.data / data, None, 10, "iid", {}), cache_folder(), "cpu", silent
        )
        plan, test, random, runs = everyone.plan, everyone.test, np.random.default_rng(0), []
        for _ in range(arguments.runs):
            first = trained(
                replace(everyone, plan=plan.changed({"hospitals": (plan.hospitals or [])[:few]})), epsilon, random
            )
            with TemporaryDirectory() as folder:
                Path(folder, MODEL).write_bytes(first.encoded())
                going_on = replace(everyone, plan=plan.changed({"training.start_from": folder}))
                models = first, trained(everyone, epsilon, random), trained(going_on, epsilon, random)
            runs.append([100 * np.mean(model.classify(test.inputs).argmax(axis=1) == test.targets) for model in models])
        means, gains = " | ".join(f"{mean:.1f}" for mean in np.mean(runs, axis=0)), np.diff(runs)[:, 1]
        error = gains.std(ddof=1) / len(gains) ** 0.5
        print(f"| {data} | {epsilon} | {few} | {means} | {gains.mean():+.1f} ± {error:.1f} |", flush=True)


if __name__ == "__main__":
    main()
