"""A volume's regions: how often a lesion is among them, which settings to take, and what a study scores with them.

    python bench/chests.py CHESTS
    python bench/regions.py DATA_FOLDER CHESTS [--runs 5] [--only nodules] [--pooling mean]
    python bench/regions.py DATA_FOLDER CHESTS --choose
    python bench/regions.py DATA_FOLDER CHESTS --recall

The first use trains the default study at ε = 3 several times, and scores the test split. The other two read training
patients alone. --choose scores each fifth of them in turn, with a copy of the head's private training that takes all
folds at once and so is quick. --recall needs no backbone. It also puts balls of 10 mm into real brains, a quarter of
the scan's range brighter or darker than the tissue.
"""

import argparse
import csv
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from sklearn.metrics import roc_auc_score

from chests import NODULE_MM
from dopafed.simulation.comparison.data import ComparisonData
from dopafed.simulation.comparison.training import DOPAFED
from dopafed.simulation.shares import share_out
from dopafed_common.data.decoding import nifti
from dopafed_common.data.region_measures import REGION_FEATURES
from dopafed_common.data.regions import find_regions
from dopafed_common.data.volume_instances import INSTANCES_OF_A_VOLUME
from dopafed_common.display import silent
from dopafed_common.models.softmax_pooling import WARM_UP, sharpening
from dopafed_common.places import cache_folder
from in_process import in_words, scores_on_the_test_split

EPSILON, FOLDS, COUNTS = 3, 5, (1, 4, 12, 24)
NEIGHBOURS: list[dict[str, float]] = [
    {},
    {"warm_up": 0},
    {"regions": 0},
    {"regions": 6},
    {"code": 0.5},
    {"code": 2},
    {"sharpness": 0},
    {"sharpness": 2},
]
"""The last four multiply the default's length of a region's code, or its sharpness."""
Lesion = tuple[str, NDArray, NDArray, NDArray, float]
"""The kind of a case, its voxels and their lengths, and its lesion's centre and radius."""


def unit(rows: NDArray) -> NDArray:
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True).clip(1e-9)


def validated(
    compared: ComparisonData, regions: float = 64, code: float = 1, sharpness: float = 1, warm_up: float = WARM_UP
) -> float:
    """Return the mean AUC of the folds. Two classes share one vector of weights, with opposite signs."""
    terms, cohort, random = compared.terms(EPSILON), compared.cohort, np.random.default_rng(0)
    model, counting, training = terms.model, terms.stage("statistics"), terms.stage("training")
    bags = np.array(list(cohort.inputs.numpy()), np.float32)[:, : INSTANCES_OF_A_VOLUME + int(regions)]
    bags[..., -REGION_FEATURES:] *= code
    labels, (count, size, width) = cohort.labels.numpy(), bags.shape
    shares, folds = np.zeros(count), np.zeros(count)
    for patient, group in enumerate(cohort.groups):
        shares[group], folds[group] = 1 / len(group), patient % FOLDS
    is_known = folds[:, None] != np.arange(FOLDS)
    noise = DOPAFED.noise_scale(terms)
    counting_std = 2 * noise * counting.noise_multiplier / counting.rounds**0.5
    direction = unit(shares @ bags.mean(axis=1) + random.normal(0, counting_std, width)).astype(np.float32)
    bags = unit(bags - (bags @ direction)[..., None] * direction)
    products, rows = bags @ bags.transpose(0, 2, 1), bags.reshape(-1, width)

    def forward(weights: NDArray, progress: float = 1) -> tuple[NDArray, NDArray]:
        scores = (rows @ weights[:-1].astype(np.float32)).reshape(count, size, FOLDS)
        standard = (scores - scores.mean(axis=1, keepdims=True)) / (scores.std(axis=1, keepdims=True) + 1e-6)
        standard *= sharpness * sharpening(progress, warm_up) * model.sharpness * float(2 * np.log(size)) ** 0.5
        both = np.exp(standard), np.exp(-standard)
        pooling = sum(one / np.sqrt((products @ one * one).sum(axis=1, keepdims=True)) for one in both)
        return pooling, (pooling * scores).sum(axis=1) + 2 * model.bias * weights[-1]

    for_noise = model.family.noise_drift / (training.noise_multiplier * training.rounds**0.5)
    step = min(for_noise, model.family.longest_step / len(cohort.groups)) / training.bound
    largest = training.bound / (2 + 2 * model.bias**2) ** 0.5
    weights, velocity, late = np.zeros((3, width + 1, FOLDS))
    for number in range(training.rounds):
        pooling, logits = forward(weights, number / training.rounds)
        errors = (1 / (1 + np.exp(-logits)) - labels[:, None]).clip(-largest, largest)
        errors *= shares[:, None] * is_known * FOLDS / (FOLDS - 1)  # As if the folds had all the study's patients.
        slopes = np.float32(pooling / 2 * errors[:, None]).reshape(-1, FOLDS)
        total = np.vstack([rows.T @ slopes, model.bias * errors.sum(axis=0)])
        total += random.normal(0, noise * training.noise_multiplier * training.bound / 2**0.5, total.shape)
        velocity = terms.optimiser.momentum * velocity + total
        weights = weights - step * velocity
        late += weights * (number >= training.rounds // 2) / (training.rounds // 2)
    logits = forward(late)[1]
    return float(np.mean([roc_auc_score(labels[held], logits[held, fold]) for fold, held in enumerate(~is_known.T)]))


def training_rows(folder: Path, count: int) -> list[dict[str, str]]:
    rows = [row for row in csv.DictReader((folder / "labels.csv").open()) if row["split"] == "train"]
    rows = [row for row in rows if row.get("mask") or row.get("nodule_mm")]
    return rows[:: max(1, len(rows) // count)][:count]


def decoded(path: Path) -> tuple[NDArray, NDArray]:
    volume = nifti.volume(path.read_bytes(), None, fills_padding=True)
    return volume.voxels, np.array([axis.length for axis in volume.axes])


def lesions(data: Path, chests: Path, count: int) -> Iterator[Lesion]:
    random = np.random.default_rng(1)
    for row in training_rows(chests, count):
        voxels, lengths = decoded(chests / row["file"])
        yield "chests", voxels, lengths, np.array(row["nodule_mm"].split(), float) + lengths / 2, NODULE_MM / 2
    for name in ("nodules", "glioma"):
        for row in training_rows(data / name, count):
            (voxels, lengths), (mask, _) = (decoded(data / name / row[column]) for column in ("file", "mask"))
            spacing, inside = lengths / voxels.shape, np.argwhere(mask > 0.5)
            radius = (len(inside) * spacing.prod() * 3 / 4 / np.pi) ** (1 / 3)
            yield name, voxels, lengths, (inside.mean(axis=0) + 0.5) * spacing, radius
            if name == "glioma":
                brain = np.argwhere(ndimage.minimum_filter(voxels, (3, 9, 9)) > 0.2)
                centre, sign = (random.choice(brain) + random.random(3)) * spacing, random.choice([-1, 1])
                offsets = np.ix_(*[(np.arange(n) + 0.5) * mm for n, mm in zip(voxels.shape, spacing, strict=True)])
                distances = np.sqrt(sum((one - at) ** 2 for one, at in zip(offsets, centre, strict=True)))
                ball = sign / 4 * ((5 - distances) / spacing.mean() + 0.5).clip(0, 1)
                yield "balls in brains", np.float32((voxels + ball).clip(0, 1)), lengths, centre, 5


def recall(data: Path, chests: Path, count: int) -> None:
    found: dict[str, list[tuple[float, float]]] = {}
    for name, voxels, lengths, centre, radius in lesions(data, chests, count):
        started, reach = time.process_time(), max(radius + 1, 3)
        regions = find_regions([voxels], lengths, max(COUNTS))
        is_hit = [np.linalg.norm(one.centre - centre) < reach and 0.6 < one.diameter / reach < 5 for one in regions]
        found.setdefault(name, []).append(
            (is_hit.index(True) if any(is_hit) else np.inf, time.process_time() - started)
        )
    for name, cases in found.items():
        places, seconds = np.transpose(cases)
        shares = " | ".join(f"{np.mean(places < first):.0%} in {first}" for first in COUNTS)
        print(f"| {name}, {len(cases)} | {shares} | {seconds.mean():.2f} s each |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("chests", type=Path)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--only", nargs="+", default=["nodules", "vessels", "chests"])
    parser.add_argument("--pooling")
    parser.add_argument("--choose", action="store_true")
    parser.add_argument("--recall", type=int, nargs="?", const=40, help="How many cases of each kind.")
    arguments = parser.parse_args()
    if arguments.recall:
        return recall(arguments.data, arguments.chests, arguments.recall)
    studies = {
        "nodules": (arguments.data / "nodules", 4),
        "vessels": (arguments.data / "vessels" / "vesselmnist3d_64.npz", 10),
        "chests": (arguments.chests, 4),
    }
    for name in arguments.only:
        place, hospitals = studies[name]
        shared = share_out(place, None, hospitals, "iid", {"model.per": "volume", "model.pooling": arguments.pooling})
        compared = ComparisonData.of(shared, cache_folder(), "cpu", silent, reads_test=not arguments.choose)
        for changes in NEIGHBOURS if arguments.choose else ():
            print(f"| {name} | {changes or 'default'} | {validated(compared, **changes):.3f} |", flush=True)
        if not arguments.choose:
            scores = scores_on_the_test_split(compared, EPSILON, arguments.runs)
            print(f"| {name} | {arguments.pooling or 'default'} | {in_words(scores, 'auc')} |", flush=True)


if __name__ == "__main__":
    main()
