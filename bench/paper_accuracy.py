"""The accuracy table of Li, Song and Li, Netinfo Security 25(4), 2025: CNN against GAT, with 1 to 9 teachers.

    python bench/paper_accuracy.py DATA_FOLDER [--runs 3] [--epochs 20] [--most-images 640] [--only malaria]

It uses dopafed's networks and training in one process, because a study cannot have a single hospital. Teachers have
disjoint patients, cast one vote an image, and teach a student of their own kind. The paper gives no noise scale, so
each total gets Gaussian noise of one vote. The paper's malaria size is --most-images 2204.
"""

import argparse
import statistics
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import dp_accounting
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from dopafed_common.data.classes import classes_of, targets_of
from dopafed_common.data.listing import read_listing
from dopafed_common.data.records import Record
from dopafed_common.inputs.machine import Machine
from dopafed_common.inputs.reader import InputReader
from dopafed_common.models.spec import PixelsSpec
from dopafed_common.models.students.fitting import fitted, probabilities
from dopafed_common.stages.voting import vote_bound
from dopafed_common.tasks.scores import Scores
from dopafed_common.tasks.table import SINGLE_LABEL

NOISE, DELTA = 1.0, 1e-5
SPECS = {"cnn": PixelsSpec(network="cnn", image_size=32), "gat": PixelsSpec(network="gat", image_size=32)}


@dataclass(frozen=True)
class Published:
    images: int
    """Of each teacher, and of the student."""
    cnn: int
    gat: dict[int, int]
    """By the number of teachers."""


PAPER = {
    "covid-ct": Published(100, 61, {1: 61, 3: 67, 5: 68}),
    "fracture": Published(320, 83, {1: 87, 3: 92, 5: 93, 7: 88, 9: 90}),
    "malaria": Published(2204, 67, {1: 68, 3: 74, 5: 80, 7: 81, 9: 79}),
}


def pixels(records: list[Record]) -> Tensor:
    return torch.from_numpy(InputReader(SPECS["cnn"].input, Machine()).read([record.path for record in records]))


def sample(records: list[Record], most: int, random: np.random.Generator) -> list[Record]:
    return [records[place] for place in random.permutation(len(records))[:most]]


def shares(records: list[Record], teachers: int, most: int, random: np.random.Generator) -> list[list[Record]]:
    """Patients are dealt in turn, and each teacher keeps at most `most` of its images."""
    patients = sorted({record.patient or str(record.path) for record in records})
    teacher = dict(zip(patients, random.permutation(len(patients)) % teachers, strict=True))
    dealt = [[r for r in records if teacher[r.patient or str(r.path)] == number] for number in range(teachers)]
    return [sample(share, most, random) for share in dealt]


def table(folder: Path, paper: Published, runs: int, epochs: int, most: int) -> None:
    listing = read_listing(folder)
    classes, test = classes_of(listing.split("train")), listing.split("test")
    test_pixels, test_labels = pixels(test), targets_of(test, classes, folder)
    size, sizes = min(paper.images, most), []
    scores: dict[tuple[str, int], list[Scores]] = defaultdict(list)
    for run in range(runs):
        random = np.random.default_rng(run)
        pool = pixels(sample(listing.split("public"), size, random))
        dealt = shares(listing.split("train"), max(paper.gat), size, random)
        sizes += map(len, dealt)
        for name, spec in SPECS.items():
            totals = torch.zeros(len(pool), len(classes))
            for count, share in enumerate(dealt, 1):
                labels = one_hot(torch.tensor(targets_of(share, classes, folder)), len(classes)).float()
                teacher = fitted(spec, pixels(share), labels, epochs, seed=100 * run + count)
                totals += one_hot(probabilities(teacher, pool).argmax(dim=1), len(classes))
                if count in paper.gat:
                    noisy = totals + torch.from_numpy(random.normal(0, NOISE, totals.shape))
                    student = fitted(spec, pool, one_hot(noisy.argmax(dim=1), len(classes)).float(), epochs, seed=run)
                    answers = probabilities(student, test_pixels).numpy()
                    scores[name, count].append(SINGLE_LABEL.score(answers, test_labels, classes, "test"))

    def ours(name: str, count: int) -> str:
        accuracies = [100 * one.accuracy for one in scores[name, count]]
        area = statistics.mean(one.auc or 0 for one in scores[name, count])
        return f"{statistics.mean(accuracies):.1f} ({min(accuracies):.0f} to {max(accuracies):.0f}), {area:.2f}"

    epsilon = dp_accounting.get_epsilon_gaussian(NOISE / vote_bound(len(pool)), DELTA)
    for count, published in paper.gat.items():
        cells = folder.name, f"{statistics.mean(sizes):.0f} / {len(pool)}", count, paper.cnn, ours("cnn", count)
        print("| " + " | ".join(map(str, [*cells, published, ours("gat", count), int(np.ceil(epsilon))])) + " |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--most-images", type=int, default=640)
    parser.add_argument("--only", choices=sorted(PAPER))
    arguments = parser.parse_args()
    print("| Data | Images: teacher / student | Teachers | CNN, paper | CNN, ours | GAT, paper | GAT, ours | ε |")
    print("|---" * 8 + "|")
    for name, paper in PAPER.items():
        if arguments.only in (None, name):
            table(arguments.data / name, paper, arguments.runs, arguments.epochs, arguments.most_images)


if __name__ == "__main__":
    main()
