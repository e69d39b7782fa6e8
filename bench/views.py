"""Which images of a volume a backbone should see. It chose the views in `dopafed_common.data.instances`.

    python bench/views.py DATA_FOLDER

There are two tasks, both from training patients alone: a part of `vessels`, which holds shapes, and boxes cut from
`glioma`, which hold grey values and a little tumour or none. Each way of looking gets two AUCs by five-fold
validation over patients: of a logistic head, and of the difference between the classes' means, which is about what a
head learns under much noise.

| Along each axis | vessels | Boxes of glioma |
|---|---|---|
| The mean, which is the default | 0.894, 0.810 | 0.861, 0.780 |
| The maximum | 0.836, 0.783 | 0.814, 0.697 |
| The middle slice | 0.786, 0.727 | 0.822, 0.745 |
| Those three as the colours of one image | 0.870, 0.792 | 0.834, 0.739 |
| The means of three slabs | 0.871, 0.776 | 0.864, 0.749 |
"""

import argparse
import csv
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import nibabel
import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import normalize

from dopafed_common.data.decoding import nifti
from dopafed_common.data.decoding.volume import Volume
from dopafed_common.data.images import resized
from dopafed_common.inputs.backbones.embedding import Embedding
from dopafed_common.inputs.backbones.files import find_backbone
from dopafed_common.inputs.backbones.pin import DEFAULT_BACKBONE

SIZE, HEALTHY_VESSELS, BOXES, BOX = 112, 250, 2, (12, 48, 48)
Case = tuple[Volume, int, int]
"""A volume, its class and its patient."""


def bright(images: list[NDArray]) -> list[NDArray]:
    return [image / (max(one.max() for one in images) or 1) for image in images]


def slabs(voxels: NDArray, count: int) -> list[NDArray]:
    return [slab for axis in range(3) for slab in np.array_split(np.moveaxis(voxels, axis, 0), count)]


def coloured(parts: list[NDArray]) -> list[NDArray]:
    means = bright([slab.mean(0) for slab in parts])
    return [np.dstack([slab.max(0), mean, slab[len(slab) // 2]]) for slab, mean in zip(parts, means, strict=True)]


WAYS: dict[str, Callable[[NDArray], list[NDArray]]] = {
    "mean": lambda voxels: bright([slab.mean(0) for slab in slabs(voxels, 1)]),
    "maximum": lambda voxels: [slab.max(0) for slab in slabs(voxels, 1)],
    "middle slice": lambda voxels: [slab[len(slab) // 2] for slab in slabs(voxels, 1)],
    "those three as colours": lambda voxels: coloured(slabs(voxels, 1)),
    "means of thirds": lambda voxels: bright([slab.mean(0) for slab in slabs(voxels, 3)]),
}
MIXES = [
    *([name] for name in WAYS),
    ["mean", "maximum"],
    ["mean", "middle slice"],
    ["mean", "means of thirds"],
    ["mean", "maximum", "middle slice"],
    ["maximum", "means of thirds"],
    list(WAYS),
]


def vessels(folder: Path, healthy: int = HEALTHY_VESSELS) -> Iterator[Case]:
    arrays = np.load(folder / "vessels" / "vesselmnist3d_64.npz")
    volumes, labels = arrays["train_images"], arrays["train_labels"][:, 0]
    for number in [*np.flatnonzero(labels), *np.flatnonzero(labels == 0)[:healthy]]:
        yield nifti.volume(nifti.as_nifti(volumes[number]), None), labels[number], number


def glioma(folder: Path) -> Iterator[Case]:
    random = np.random.default_rng(0)
    rows = [row for row in csv.DictReader((folder / "glioma" / "labels.csv").open()) if row["split"] == "train"]
    for patient, row in enumerate(rows):
        scan, mask = (np.asarray(nibabel.load(folder / "glioma" / row[name]).dataobj).T for name in ("file", "mask"))
        found = defaultdict(list)
        for corner in random.integers(0, np.subtract(scan.shape, BOX) + 1, (300, 3)):
            box = tuple(slice(start, start + length) for start, length in zip(corner, BOX, strict=True))
            share = (mask[box] > 0).mean()
            if (scan[box] > 15).mean() > 0.6 and (share == 0 or 0.02 < share < 0.1):
                found[int(share > 0)].append(scan[box])
        for label, boxes in found.items():
            yield from ((nifti.volume(nifti.as_nifti(box), None), label, patient) for box in boxes[:BOXES])


def areas(features: NDArray, labels: NDArray, patients: NDArray) -> tuple[float, float]:
    features, scores = normalize(features - features.mean(0)), np.zeros((2, len(labels)))
    for held in (patients % 5 == fold for fold in range(5)):
        known, classes = features[~held], labels[~held]
        scores[0, held] = LogisticRegression(C=3).fit(known, classes).decision_function(features[held])
        scores[1, held] = features[held] @ (known[classes == 1].mean(0) - known[classes == 0].mean(0))
    return roc_auc_score(labels, scores[0]), roc_auc_score(labels, scores[1])


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    folder, embedding = parser.parse_args().data, Embedding(find_backbone(DEFAULT_BACKBONE))
    print("| Task | Views along each axis | Logistic head | Difference of means |\n|---|---|---|---|")
    for task in (vessels, glioma):
        features, cases = defaultdict(list), []
        for volume, *case in task(folder):
            cases.append(case)
            for name, way in WAYS.items():
                pixels = np.stack([resized(np.atleast_3d(image), SIZE) for image in way(volume.voxels)])
                features[name].append(embedding(torch.from_numpy(pixels)).numpy())
        for mix in MIXES:
            pooled = np.concatenate([features[name] for name in mix], axis=1).mean(axis=1)
            fitted, plain = areas(pooled, *np.transpose(cases))
            print(f"| {task.__name__} ({len(cases)}) | {', '.join(mix)} | {fitted:.3f} | {plain:.3f} |", flush=True)


if __name__ == "__main__":
    main()
