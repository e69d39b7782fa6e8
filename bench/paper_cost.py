"""The time and memory table of Li, Song and Li, Netinfo Security 25(4), 2025.

    python bench/paper_cost.py DATA [--epochs 2]

DATA is the malaria set. Each network trains on 2,204 images and classifies 551, as in the paper, on one thread.
Training and testing each get a process of their own, whose peak memory is read from /proc, so this needs Linux.
"""

import argparse
import multiprocessing
import re
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Literal
from unittest import mock

import torch
from torch.nn.functional import one_hot

from dopafed_common.data.categories import classes_of, targets_of
from dopafed_common.data.listing import read_listing
from dopafed_common.inputs.machine import Machine
from dopafed_common.inputs.reader import InputReader
from dopafed_common.models.spec import PixelsSpec
from dopafed_common.models.students import networks
from dopafed_common.models.students.grid import attend
from dopafed_common.models.students.networks import fitted, probabilities

STOCK = "gat, with GATConv's own forward"
# Seconds to train and to test, and megabytes for each.
PAPER = {"gat": (637, 14.8, 404, 412), "gat-lite": (159, 8.3, 378, 382), "cnn": (133, 6.9, 360, 359), STOCK: None}


def measure(data: Path, name: str, job: Literal["train", "test"], epochs: int) -> tuple[float, float]:
    """Seconds, and the process's peak megabytes."""
    torch.set_num_threads(1)
    spec = PixelsSpec.checked({"network": "gat" if name == STOCK else name, "image_size": 32}, name)
    listing = read_listing(data)
    classes, records = classes_of(listing.records), listing.split("train")[::8][: 2204 if job == "train" else 551]
    inputs = torch.from_numpy(InputReader(spec.input, Machine()).read([record.path for record in records]))
    targets = one_hot(torch.tensor(targets_of(records, classes, data)), len(classes)).float()
    layer = (lambda *arguments: attend(*arguments)[0]) if name == STOCK else networks.attend_quickly
    with mock.patch.object(networks, "attend_quickly", layer):
        fitted(spec, inputs[:1], targets[:1], 1, seed=0)  # torch imports much at an optimiser's first step.
        started = time.perf_counter()
        if job == "train":
            fitted(spec, inputs, targets, epochs, seed=0)
        else:
            probabilities(networks.build_student(spec, len(classes)).eval(), inputs)
        seconds = time.perf_counter() - started
    (peak,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return seconds, int(peak) * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--epochs", type=int, default=2)
    arguments = parser.parse_args()
    ours = {}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as processes:
        for name in PAPER:
            jobs = [processes.submit(measure, arguments.data, name, job, arguments.epochs) for job in ("train", "test")]
            (training, training_peak), (test, test_peak) = (job.result() for job in jobs)
            ours[name] = training, test, training_peak, test_peak

    def cells(figures: tuple[float, ...] | None, baseline: tuple[float, ...] | None) -> list[str]:
        if figures is None or baseline is None:
            return [""] * 4
        return [f"{figure / gat:.2g}" for figure, gat in zip(figures, baseline, strict=True)]

    print("gat: {:.1f} s to train, {:.2f} s to test, {:.0f} and {:.0f} MB. As ratios to gat:\n".format(*ours["gat"]))
    columns = "Training time", "Test time", "Training memory", "Test memory"
    print("| Network | " + " | ".join(f"{column}, paper | ours" for column in columns) + " |")
    print("|---" * 9 + "|")
    for name, published in PAPER.items():
        pairs = zip(cells(published, PAPER["gat"]), cells(ours[name], ours["gat"]), strict=True)
        print(f"| {name} | " + " | ".join(cell for pair in pairs for cell in pair) + " |")


if __name__ == "__main__":
    main()
