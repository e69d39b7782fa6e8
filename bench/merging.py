"""Ways to give the default backbone less work, by validation on training images. It chose the layers "merged".

    python bench/merging.py DATA_FOLDER KEPT_FOLDER [--only aptos] [--runs 10]

Each image passes once through the whole network, and again through its later blocks with merged patches. What every
block gives is saved in KEPT_FOLDER, so that other mixes cost no more embedding. The scores are those of
`dopafed compare --backbones`, by image and without principal components.

Accuracy in % at ε = 1 and 3, as means of ten runs, or twenty on covid-ct, whose runs differ by several points:

| Features | aptos | covid-ct | fracture | fracture's AUC |
|---|---|---|---|---|
| mixed | 75.9, 77.9 | 64.8, 72.1 | 85.5, 87.2 | 0.816, 0.851 |
| Merged after block 6, which is "merged" | 75.5, 77.4 | 63.8, 73.6 | 85.9, 87.9 | 0.808, 0.845 |
| Merged after block 8 | 76.1, 77.8 | 64.3, 72.4 | 85.6, 87.2 | |
| Cut after block 8, which loses the class token | 75.9, 78.1 | 65.3, 72.2 | 84.8, 87.0 | 0.793, 0.829 |

The mix itself was chosen by a central simulation of five-fold validation, so its figures lean high. At ε = 3 it gained
1.5 points over the last layer on aptos and 2.8 on covid-ct, and lost 0.5 on malaria and 1.0 on fracture's body parts.
Its parts are added, since side by side they triple the traffic, and lose up to 3 points with a few hundred images.
"""

import argparse
import math
from dataclasses import replace
from pathlib import Path
from statistics import mean
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import layer_norm, normalize

from computing import pixels_of
from dopafed.simulation.comparison.data import ComparisonData
from dopafed.simulation.comparison.runs import candidate
from dopafed.simulation.shares import share_out
from dopafed_common.display import silent
from dopafed_common.inputs.backbones.embedding import Embedding, merge_patches
from dopafed_common.inputs.backbones.files import find_backbone
from dopafed_common.inputs.backbones.pin import DEFAULT_BACKBONE
from dopafed_common.inputs.reader import InputReader

HOSPITALS, EPSILONS = {"aptos": 10, "covid-ct": 5, "fracture": 10}, (1.0, 3.0)
MERGED_AFTER = (None, 6, 8)
CLASS_TOKEN, WIDTH = -12, 384
MIXED = {6: 1, 8: 1, 10: 0.5, CLASS_TOKEN: 0.6}
# Where patches are merged, and the weight of each block's mean patch. A negative block stands for its class token.
VARIANTS: dict[str, tuple[int | None, dict[int, float]]] = {
    "`mixed`": (None, MIXED),
    "Merged after block 8": (8, MIXED),
    "Merged after block 6": (6, MIXED),
    "The same with block 6 doubled": (6, {6: 2, 8: 1, 10: 0.3, CLASS_TOKEN: 0.6}),
    "The same without block 10": (6, {6: 2, 8: 1, CLASS_TOKEN: 0.4}),
    "The same with block 6 trebled": (6, {6: 3, 8: 1, CLASS_TOKEN: 0.6}),
    "Cut after block 8": (None, {6: 1, 8: 1}),
}


@torch.no_grad()
def of_every_block(paths: list[Path]) -> np.ndarray:
    """Images × MERGED_AFTER × blocks × (mean patch, class token) × width."""
    found = []
    for after in MERGED_AFTER:
        embedding, rows = Embedding(find_backbone(DEFAULT_BACKBONE)), []
        if after:
            merge_patches(embedding._network, after)
        for path in paths:
            layers = (embedding.states(pixels_of([path]), with_inner=True).inner or ())[1:]
            means = [layer_norm(layer[0, 1:], layer.shape[2:]).mean(dim=0) for layer in layers]
            tokens = [embedding.model.layernorm(layer[0, 0]) for layer in layers]
            rows.append(torch.stack([torch.stack(means), torch.stack(tokens)], dim=1))
        found.append(torch.stack(rows))
    return torch.stack(found, dim=1).half().numpy()


def scores(compared: ComparisonData, blocks: Tensor, weights: dict[int, float], runs: int) -> list[str]:
    parts = [weight * normalize(blocks[:, abs(place) - 1, int(place < 0)]) for place, weight in weights.items()]
    cohort = replace(compared.cohort, inputs=math.sqrt(2) * normalize(torch.stack(parts).sum(dim=0)))
    found = candidate("", replace(compared, cohort=cohort, counted=cohort), 0, EPSILONS, runs, silent).runs
    return [f"{100 * mean(run[key] or 0 for run in found[one]):.1f}" for key in ("accuracy", "auc") for one in EPSILONS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("kept", type=Path)
    parser.add_argument("--only", choices=HOSPITALS, action="append")
    parser.add_argument("--runs", type=int, default=10)
    arguments = parser.parse_args()
    print("| Data | Features | Accuracy, ε = 1 | ε = 3 | AUC, ε = 1 | ε = 3 |\n" + "|---" * 6 + "|")
    for name in arguments.only or HOSPITALS:
        settings = {"evaluation.share": 0.0, "model.components": 0, "privacy.unit": "image"}
        shared = share_out(arguments.data / name, None, HOSPITALS[name], "iid", settings)
        paths = [Path(str(record.path)) for share in shared.shares.values() for record in share]
        file = arguments.kept / f"{name}.npz"
        if not file.exists():
            np.savez(file, blocks=of_every_block(paths), names=[path.name for path in paths])
        kept = np.load(file)
        places = {own: place for place, own in enumerate(kept["names"])}
        blocks = torch.from_numpy(kept["blocks"][[places[path.name] for path in paths]]).float()
        shared = replace(shared, listing=replace(shared.listing, records=shared.listing.split("train")))
        with patch.object(InputReader, "read", lambda _, own, **__: np.zeros((len(own), WIDTH), np.float32)):
            compared = ComparisonData.of(shared, arguments.kept, "cpu", silent, reads_test=False)
        for variant, (after, weights) in VARIANTS.items():
            cells = scores(compared, blocks[:, MERGED_AFTER.index(after)], weights, arguments.runs)
            print(f"| {name} | {variant} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
