"""How far the private evaluation's bins move the AUC, apart from its noise.

    python bench/bins.py DATA_FOLDER

The default model of each set is scored on the test split, exactly and through the bins. It is scored again with its
log-probabilities divided by 30, which makes it unsure of every image.
"""

import argparse
from pathlib import Path

import numpy as np
from scipy.special import softmax

from dopafed.simulation.comparison.data import ComparisonData
from dopafed.simulation.comparison.training import DOPAFED, Setting
from dopafed.simulation.shares import share_out
from dopafed_common.display import silent
from dopafed_common.places import cache_folder
from dopafed_common.tasks.table import SINGLE_LABEL
from dopafed_common.tasks.task import CountsLayout


def binned_auc(probabilities: np.ndarray, targets: np.ndarray, classes: list[str]) -> float:
    planned = SINGLE_LABEL.metrics.layout(len(classes), 1)

    def total(layout: CountsLayout) -> np.ndarray:
        return sum(map(layout.row, probabilities, targets))

    moved = planned.with_edges(planned.better_edges(first := total(planned)))
    layout, mean = moved.averaged(first, total(moved), 1)
    return layout.scores(mean, 1e-3, classes).auc.value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    folder = parser.parse_args().data
    for name in "aptos", "covid-ct", "fracture":
        compared = ComparisonData.of(share_out(folder / name, None, 5, "iid", {}), cache_folder(), "cpu", silent)
        terms, test = compared.terms(3), compared.test
        trainer = compared.trainer(terms)
        model = trainer.models(terms, DOPAFED, Setting(), test.shares, np.random.default_rng(0))[0]
        cells, targets = [], np.asarray(test.targets)
        for scale in 1, 30:
            found = softmax(np.log(model.classify(test.inputs).clip(1e-30)) / scale, axis=1)
            exact = SINGLE_LABEL.metrics.score(found, targets, model.classes, "test").auc
            cells += [f"{exact:.4f}", f"{binned_auc(found, targets, model.classes) - exact:+.4f}"]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
