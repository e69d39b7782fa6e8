"""The accuracy table of Li, Song and Li, Netinfo Security 25(4), 2025: CNN against GAT, with 1 to 9 teachers.

    python bench/paper_accuracy.py DATA_FOLDER [--runs 3] [--most-teachers 9] [--only malaria] [--ceiling] [--choose]

It uses dopafed's networks and training in one process, because a study cannot have a single hospital. Teachers have
disjoint patients, cast one vote an image, and teach a student of their own kind. The paper gives no noise scale, so
each total gets Gaussian noise of one vote.

With --ceiling, each network learns from the true labels of all the training images, without teachers or noise. With
--choose, one teacher is scored on other training patients. That chose the GAT's epochs and its last layer's penalty.

The CNN trains for 20 epochs and the GAT for 10. In one run on malaria, fitting the GAT's last layer again raised its
accuracy from 76.9% to 91.9%. Each teacher has fewer images than the paper's 100, 320 and 2,204, because the training
splits are too small. The paper does not name its fracture dataset.
"""

import argparse
import math
import statistics
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import dp_accounting
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from dopafed_common.data.categories import classes_of, targets_of
from dopafed_common.data.listing import read_listing
from dopafed_common.data.records import Record
from dopafed_common.inputs.machine import Machine
from dopafed_common.inputs.reader import InputReader
from dopafed_common.models.spec import PixelsSpec
from dopafed_common.models.students.networks import BATCH, PaperGat, fitted, probabilities, refit
from dopafed_common.stages.table import vote_bound
from dopafed_common.tasks.scores import Scores
from dopafed_common.tasks.table import SINGLE_LABEL

NOISE, DELTA = 1.0, 1e-5
EPOCHS, PENALTIES = {"cnn": 20, "gat": 10}, (1.0, 0.1, 0.01)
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


def taught(name: str, inputs: Tensor, labels: Tensor, seed: int, epochs: int | None = None) -> torch.nn.Module:
    return fitted(SPECS[name], inputs, one_hot(labels, 2).float(), epochs or EPOCHS[name], seed)


class Dataset:
    def __init__(self, folder: Path) -> None:
        self.folder, listing = folder, read_listing(folder)
        self.train, self.public, self.test = map(listing.split, ("train", "public", "test"))
        self.classes, self.paper = classes_of(self.train), PAPER[folder.name]

    def examples(self, records: list[Record]) -> tuple[Tensor, Tensor]:
        return pixels(records), torch.tensor(targets_of(records, self.classes, self.folder))

    def score(self, network: torch.nn.Module, inputs: Tensor, labels: Tensor) -> Scores:
        return SINGLE_LABEL.metrics.score(probabilities(network, inputs).numpy(), labels.tolist(), self.classes, "test")


def in_words(scores: list[Scores]) -> str:
    accuracies = [100 * one.accuracy for one in scores]
    span = f" ({min(accuracies):.0f} to {max(accuracies):.0f})" if len(scores) > 1 else ""
    return f"{statistics.mean(accuracies):.1f}{span}, {statistics.mean(one.auc or 0 for one in scores):.2f}"


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def table(data: Dataset, arguments: argparse.Namespace) -> None:
    counts = [count for count in data.paper.gat if count <= arguments.most_teachers]
    test, sizes = data.examples(data.test), []
    scores: dict[tuple[str, int], list[Scores]] = defaultdict(list)
    alone: list[float] = []
    for run in range(arguments.runs):
        random = np.random.default_rng(run)
        pool = pixels(sample(data.public, data.paper.images, random))
        dealt = shares(data.train, max(counts), data.paper.images, random)
        sizes += map(len, dealt)
        for name in SPECS:
            totals = torch.zeros(len(pool), 2)
            for count, share in enumerate(dealt, 1):
                teacher = taught(name, *data.examples(share), seed=100 * run + count)
                totals += one_hot(probabilities(teacher, pool).argmax(dim=1), 2)
                alone += [100 * data.score(teacher, *test).accuracy] if name == "gat" else []
                if count in counts:
                    labels = (totals + torch.from_numpy(random.normal(0, NOISE, totals.shape))).argmax(dim=1)
                    scores[name, count].append(data.score(taught(name, pool, labels, seed=run), *test))
    images = f"{statistics.mean(sizes):,.0f} / {len(pool):,}"
    epsilon = math.ceil(dp_accounting.get_epsilon_gaussian(NOISE / vote_bound(len(pool)), DELTA))
    for count in counts:
        cnn, gat = (in_words(scores[name, count]) for name in ("cnn", "gat"))
        row(data.folder.name, images, count, data.paper.cnn, cnn, data.paper.gat[count], gat, epsilon)
    print(f"One GAT teacher of {data.folder.name} scores {statistics.mean(alone):.1f} by itself.", flush=True)


def ceiling(data: Dataset, arguments: argparse.Namespace) -> None:
    train, test = data.examples(data.train), data.examples(data.test)
    for epochs in arguments.epochs:
        runs = range(arguments.runs)
        scores = ([data.score(taught(name, *train, run, epochs), *test) for run in runs] for name in SPECS)
        row(data.folder.name, len(data.train), epochs, *map(in_words, scores))


def choose(data: Dataset, arguments: argparse.Namespace) -> None:
    random = np.random.default_rng(0)
    dealt = shares(data.train, 5, data.paper.images, random)
    for epochs in arguments.epochs:
        scores: dict[float | None, list[Scores]] = defaultdict(list)
        for run, share in enumerate(dealt[: arguments.runs]):
            inputs, labels = data.examples(share)
            held = data.examples(sample([one for other in dealt if other is not share for one in other], 1000, random))
            with patch.object(PaperGat, "settle"):
                network = taught("gat", inputs, labels, run, epochs)
            assert isinstance(network, PaperGat)
            scores[None].append(data.score(network, *held))
            with torch.no_grad():
                features = torch.cat([network.features(part) for part in inputs.split(BATCH)])
            for penalty in PENALTIES:
                refit(network.linear, features, one_hot(labels, 2).float(), penalty)
                scores[penalty].append(data.score(network, *held))
        row(data.folder.name, epochs, *map(in_words, scores.values()))


HEADINGS = {
    table: ["Images", "Teachers", "CNN, paper", "CNN, ours", "GAT, paper", "GAT, ours", "ε"],
    ceiling: ["Images", "Epochs", "CNN", "GAT"],
    choose: ["Epochs", "As trained", *(f"Fitted again, penalty {penalty}" for penalty in PENALTIES)],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--most-teachers", type=int, default=9)
    parser.add_argument(
        "--epochs", type=int, nargs="+", default=[10, 60], help="Those that --ceiling and --choose try."
    )
    parser.add_argument("--only", choices=sorted(PAPER))
    parser.add_argument("--ceiling", dest="work", action="store_const", const=ceiling, default=table)
    parser.add_argument("--choose", dest="work", action="store_const", const=choose)
    arguments = parser.parse_args()
    row("Data", *HEADINGS[arguments.work])
    print("|---" * (1 + len(HEADINGS[arguments.work])) + "|")
    for name in [arguments.only] if arguments.only else PAPER:
        arguments.work(Dataset(arguments.data / name), arguments)


if __name__ == "__main__":
    main()
