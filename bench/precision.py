"""What embedding the training images in bfloat16 costs in accuracy.

    python bench/precision.py DATA [--image-size N]

The default study is trained twenty times on features of each precision, with the same noise, as `dopafed compare` would
train it. Both are scored on the test split in float32.

| Test accuracy in % at ε = 1 and 3 | float32 | bfloat16 | The features' change, over their spread |
|---|---|---|---|
| aptos | 76.34, 77.59 | 76.27, 77.64 | 5% |
| malaria, at 112 pixels | 94.88, 95.24 | 94.84, 95.19 | 10% |

dopafed has no 8-bit layers, because their features would not match those of a GPU or of an export.
"""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from dopafed.simulation.comparison.data import ComparisonData
from dopafed.simulation.comparison.training import METHODS, Setting, Trainer
from dopafed.simulation.shares import share_out
from dopafed_client.boundary.cohort import Cohort
from dopafed_common.display import silent
from dopafed_common.inputs.machine import has_bfloat16
from dopafed_common.inputs.reader import InputReader
from dopafed_common.places import cache_folder

RUNS = 20


def accuracy(compared: ComparisonData, cohort: Cohort, epsilon: float) -> float:
    terms, test, right = compared.terms(epsilon), compared.test, []
    trainer = Trainer(cohort, terms, compared.pool)
    for run in range(RUNS):
        (model,) = trainer.models(terms, METHODS[0], Setting(), test.shares, np.random.default_rng(run))
        right.append(model.classify(test.inputs).argmax(axis=1) == test.targets)
    return float(np.mean(right))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--image-size", type=int)
    arguments = parser.parse_args()
    if not has_bfloat16("cpu"):
        sys.exit("This processor has no instructions for bfloat16, so dopafed embeds in float32 on it.")
    shared = share_out(arguments.data, None, None, "iid", {"model.image_size": arguments.image_size})
    compared = ComparisonData.of(shared, cache_folder(), "cpu", silent)
    quick = compared.cohort
    exact = replace(
        quick, inputs=torch.from_numpy(InputReader(compared.model.input, compared.machine).read(quick.paths))
    )
    moved, spread = ((exact.inputs - other).norm(dim=1).mean() for other in (quick.inputs, exact.inputs.mean(dim=0)))
    print(f"Features move by {moved / spread:.1%} of their spread between images.\n\n| ε | float32 | bfloat16 |")
    print("|---" * 3 + "|")
    for epsilon in (1, 3):
        print(f"| {epsilon} | {accuracy(compared, exact, epsilon):.2%} | {accuracy(compared, quick, epsilon):.2%} |")


if __name__ == "__main__":
    main()
