"""Each backbone's score against its time, by validation on the training patients of every dataset.

    python bench/backbones.py DATA_FOLDER [--backbones A,B@middle,C@merged:448,...] [--pairs] [--only NAME] [--most N]

DATA_FOLDER holds the datasets that docs/benchmarks.md describes. The scores are those of `dopafed compare --backbones`,
so no test image is read. With --pairs, the features of each two backbones are also tried side by side, which a study
cannot ask for. A number after a colon is an image size. --most keeps that many examples of each dataset, drawn by
patient. Features stay in dopafed's cache, so an interrupted run loses little.

Scores in %, at ε = 3 and 8, or at 30 in the last three rows. The sets are small, so a gap of several points may be
chance. The last column is the best of ten or more pairs. It leans high and still gains little, so no study has pairs.

| Data, examples, score | DINOv2 small | DINOv2 base | ResNet-50 | ResNet-18 | ViT tiny | The best pair |
|---|---|---|---|---|---|---|
| aptos, 800, accuracy | 76.0 | 76.2 | 74.3 | 73.3 | 74.2 | 77.2 |
| malaria, 800, accuracy | 88.4 | 89.3 | 85.8 | 89.0 | 88.2 | 90.5 |
| covid-ct, 425, accuracy | 76.4 | 73.2 | 70.2 | 72.9 | 71.9 | 74.9 |
| fracture, 400, AUC | 86.0 | 72.5 | 77.7 | 76.1 | 75.3 | 80.9 |
| vessels, 400, AUC | 75.9 | 77.7 | 75.3 | 81.1 | 82.7 | 82.9 |
| odir, 200, AUC | 67.1 | 64.8 | 68.1 | 70.0 | 70.0 | 69.7 |
| polyps, 50, Dice | 76.9 | 77.8 | 64.2 | 61.3 | 67.4 | |
| glioma, 12, Dice | 55.5 | 60.7 | 23.3 | 19.9 | 55.2 | |
"""

import argparse
import itertools
import math
from dataclasses import replace
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
import torch

from dopafed.simulation.comparison.data import ComparisonData
from dopafed.simulation.comparison.outputs import ranking_table
from dopafed.simulation.comparison.request import plans_by_backbone
from dopafed.simulation.comparison.runs import Candidate, candidate, seconds_for_an_image
from dopafed.simulation.shares import SharedData, share_out
from dopafed_common.data.records import files_of
from dopafed_common.display import silent
from dopafed_common.places import cache_folder
from dopafed_common.privacy.assignment import draw
from dopafed_common.reports.scores import as_table
from dopafed_common.study.plan import Plan
from dopafed_common.tasks.table import MEASURES

BACKBONES = (
    "facebook/dinov2-small@merged",
    "facebook/dinov2-small@mixed",
    "facebook/dinov2-base@merged",
    "google/siglip-base-patch16-224@merged",
    "microsoft/resnet-50@mixed",
    "timm/resnet18.a1_in1k@mixed",
    "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k@merged",
)
# The number of hospitals, and the settings.
CASES: dict[str, tuple[int, dict[str, Any]]] = {
    "aptos": (10, {}),
    "malaria": (10, {"model.image_size": 112, "privacy.unit": "image"}),
    "fracture": (10, {}),
    "covid-ct": (5, {"privacy.unit": "image"}),
    "odir": (10, {}),
    "vessels": (10, {}),
    "polyps": (10, {"task": "segmentation"}),
    "glioma": (4, {"task": "segmentation"}),
}
FILES = {"vessels": "vessels/vesselmnist3d_64.npz"}
# Most of their examples are healthy, so accuracy would say little.
BY_AUC = ("fracture", "vessels")


def side_by_side(first: ComparisonData, second: ComparisonData) -> ComparisonData:
    """Like one backbone's features, the two together are √2 long."""
    inputs = torch.cat([first.cohort.inputs, second.cohort.inputs], dim=1) / math.sqrt(2)
    cohort = replace(first.cohort, inputs=inputs)
    pool = np.concatenate([first.pool, second.pool], axis=1) / math.sqrt(2)
    model = first.model.model_copy(update={"features": inputs.shape[1]})
    return replace(first, model=model, cohort=cohort, counted=cohort, pool=pool)


def thinned(shared: SharedData, most: int | None) -> SharedData:
    """Without the public images, and with the same examples for every backbone. A larger `most` only adds to them."""
    records = [record for share in shared.shares.values() for record in share]
    by_patient = shared.plan.unit == "patient"
    records.sort(key=lambda one: draw(b"most", (by_patient and one.patient) or files_of(one.path)[0].name))
    kept = set(map(id, records[:most]))
    shares = {name: [record for record in share if id(record) in kept] for name, share in shared.shares.items()}
    return replace(shared, shares=shares, listing=replace(shared.listing, records=records))


def plan_of(plan: Plan, name: str) -> Plan:
    backbone, _, size = name.partition(":")
    (own,) = plans_by_backbone(plan, [backbone.split("@")[0] if plan.task.family else backbone]).values()
    return own.changed({"model.image_size": int(size) if size else None})


def measured(dataset: str, arguments: argparse.Namespace) -> list[Candidate]:
    hospitals, settings = CASES[dataset]
    source = arguments.data / FILES.get(dataset, dataset)
    shared = thinned(share_out(source, None, hospitals, "iid", settings | {"evaluation.share": 0.0}), arguments.most)
    names, epsilons = arguments.backbones.split(","), sorted(map(float, arguments.epsilon.split(",")))
    plans = {name: plan_of(shared.plan, name) for name in names}
    data, place = {}, (cache_folder(), arguments.device)
    for name, plan in plans.items():
        data[name] = ComparisonData.of(replace(shared, plan=plan), *place, silent, reads_test=False)
    seconds = {name: seconds_for_an_image(one) for name, one in data.items()}
    for first, second in itertools.combinations(names, 2) if arguments.pairs and not shared.plan.task.family else ():
        data[f"{first} + {second}"] = side_by_side(data[first], data[second])
        seconds[f"{first} + {second}"] = seconds[first] + seconds[second]
    found = [candidate(name, one, seconds[name], epsilons, arguments.runs, silent) for name, one in data.items()]
    found = [replace(one, measure="auc") if dataset in BY_AUC else one for one in found]
    return sorted(found, key=lambda one: -MEASURES[one.measure].sign * mean(one.values()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--backbones", default=",".join(BACKBONES))
    parser.add_argument("--pairs", action="store_true")
    parser.add_argument("--only", choices=CASES, action="append", help="It may be given several times.")
    parser.add_argument("--most", type=int)
    parser.add_argument("--epsilon", default="1,3")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    datasets, rows = arguments.only or list(CASES), {}
    for dataset in datasets:
        ranked = measured(dataset, arguments)
        print(f"{dataset}: {ranking_table(ranked)}\n", flush=True)
        for one in ranked:
            rows.setdefault(one.name, {"ms": f"{1000 * one.seconds:.0f}"})[dataset] = f"{100 * mean(one.values()):.1f}"
    print(f"The mean score over all budgets, in %. The time is for an image of {datasets[0]}.\n")
    lines = [[name, *(row.get(key, "") for key in ("ms", *datasets))] for name, row in rows.items()]
    print("\n".join(as_table([["Backbone", "ms", *datasets], *lines])))


if __name__ == "__main__":
    main()
