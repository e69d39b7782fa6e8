"""Slides that are drawn from malaria cells, since we have no labelled public slides.

    python bench/bags.py DATA_FOLDER [--runs 5] [--only softmax]
    python bench/bags.py DATA_FOLDER --choose
    python bench/bags.py --memory [--slides 20]

A slide is a bag of 100 cells of uninfected patients. In every second one, one to five are replaced by parasitized
cells. There are 600 to train at five hospitals, 300 public ones and 1,000 to test. Each split of the cells gives its
own bags, in which cells are used again and again. The default study of slides, at 112 pixels and ε = 3, is trained as
`dopafed compare` trains it. The student learns from votes alone, which are summed here without the protocol.
With --choose, the test split plays no part: bags of a third of the training patients score the default's neighbours.

With --memory, a hospital holds slides of 10,000 made-up tiles, and answers one round of training.
"""

import argparse
import csv
import resource
import secrets
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from dopafed.simulation.comparison.data import ComparisonData, Experiment
from dopafed.simulation.comparison.training import Setting
from dopafed_client.boundary.blanks import RoundTrial
from dopafed_client.boundary.cohort import Cohort
from dopafed_client.boundary.pacing import Capacity, Pacer
from dopafed_client.boundary.preparation import over_patients
from dopafed_client.boundary.vector_sources import TeacherSource
from dopafed_client.contributions.votes import teaching
from dopafed_common.data.instances import spread
from dopafed_common.inputs.machine import Machine
from dopafed_common.inputs.reader import InputReader
from dopafed_common.models.classifier import Classifier
from dopafed_common.models.model import weights_of
from dopafed_common.models.networks import build
from dopafed_common.models.spec import ModelSpec
from dopafed_common.places import cache_folder
from dopafed_common.privacy.assignment import draw
from dopafed_common.reports.result import NoisyVotes
from dopafed_common.stages.design import PoolPin
from dopafed_common.study.guarantee import noise_of_mean
from dopafed_common.study.plan import Plan
from dopafed_server.planning.models import model_spec
from dopafed_server.planning.proposal import propose
from dopafed_server.student.labels import labels_from
from dopafed_server.student.settings import distillation_terms
from in_process import in_words, scores_on_the_test_split

CELLS = {"train": (2000, 800), "public": (600, 300), "test": (800, 300)}
"""The most healthy and parasitized cells that are taken evenly of each split."""
BAG, TILES = 100, 10_000
CLASSES, HOSPITALS = ["healthy", "parasitized"], list("abcde")
MACHINE = Machine(cache_folder() / "server")
SLIDES = Plan().changed({"classes": CLASSES, "hospitals": HOSPITALS, "model.per": "slide", "model.image_size": 112})
NEIGHBOURS: list[tuple[dict[str, Any], dict[str, float]]] = [
    ({}, {}),
    ({"model.pooling": "mean"}, {}),
    ({}, {"sharpness": 0.5}),
    ({}, {"sharpness": 2}),
    ({}, {"step": 0.5}),
    ({}, {"step": 2}),
]
KEYS = {name: secrets.token_hex(32) for name in HOSPITALS}


class Cells(NamedTuple):
    features: NDArray[np.float32]
    is_parasitized: NDArray[np.bool_]
    patients: NDArray[np.str_]

    def only(self, kept: NDArray[np.bool_]) -> "Cells":
        return Cells(*(column[kept] for column in self))

    def drawn(self, count: int, seed: int) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Return each bag's cells, and its label."""
        random, labels = np.random.default_rng(seed), np.arange(count) % 2
        bags = random.choice(np.flatnonzero(~self.is_parasitized), (count, BAG))
        for bag in bags[1::2]:
            places = random.choice(BAG, random.integers(1, 6), replace=False)
            bag[places] = random.choice(np.flatnonzero(self.is_parasitized), len(places))
        return bags, labels


def cells_of(data: Path, split: str) -> Cells:
    with (data / "malaria" / "labels.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["split"] == split]
    parasitized = [row for row in rows if row["label"] == "parasitized"]
    infected = {row["patient"] for row in parasitized}
    kinds = [row for row in rows if row["patient"] not in infected], parasitized
    rows = [kind[place] for kind, count in zip(kinds, CELLS[split], strict=True) for place in spread(len(kind), count)]
    singly = model_spec(Plan().changed({"model.image_size": 112, "model.layers": SLIDES.layers}), 0, MACHINE)
    features = InputReader(singly.input, MACHINE).read([data / "malaria" / row["file"] for row in rows])
    labels, patients = (np.array([row[key] for row in rows]) for key in ("label", "patient"))
    return Cells(features, labels == "parasitized", patients)


def slides_of(model: ModelSpec, cells: Cells, count: int) -> tuple[Any, list[int]]:
    bags, labels = cells.drawn(count, seed=0)
    inputs = model.input.allocate(count, None)
    for place, bag in enumerate(bags):
        inputs[place] = model.input.pooling.pool(list(cells.features[bag]))
    return inputs, labels.tolist()


def cohort_of(model: ModelSpec, inputs: Any, labels: list[int]) -> Cohort:
    names = [str(place) for place in range(len(labels))]
    return Cohort(model.input.held(inputs), torch.tensor(labels), [[int(name)] for name in names], names, names)


def trained(
    cells: dict[str, Cells], runs: int, changes: dict[str, Any], sharpness: float = 1, step: float = 1
) -> list[dict[str, Any]]:
    plan = SLIDES.changed(changes)
    model = model_spec(plan, 0, MACHINE)
    if sharpness != 1:
        model = model.model_copy(update={"sharpness": sharpness * model.sharpness})
    cohort = cohort_of(model, *slides_of(model, cells["train"], 600))
    inputs, labels = slides_of(model, cells["test"], 1000)
    test = Experiment(np.array_split(np.arange(600), len(HOSPITALS)), inputs, labels, inputs, None)
    compared = ComparisonData(plan, model, cohort, cohort, model.input.allocate(0, None), test, MACHINE)
    return scores_on_the_test_split(compared, 3, runs, Setting(step=step))


def choose(cells: Cells, runs: int) -> None:
    is_scored = np.array([draw(b"fold", patient) < 1 / 3 for patient in cells.patients])
    sides = {"train": cells.only(~is_scored), "test": cells.only(is_scored)}
    for changes, factors in NEIGHBOURS:
        scores = trained(sides, runs, changes, **factors)
        print(f"| {changes or factors or 'default'} | {in_words(scores, 'auc')} |", flush=True)


def distilled(cells: dict[str, Cells], runs: int) -> list[dict[str, Any]]:
    from dopafed_common.models.students.networks import fitted  # torch-geometric is slow to import.

    plan = SLIDES.changed({"distillation.share": 1.0})
    model = model_spec(plan, 0, MACHINE)
    cohort = cohort_of(model, *slides_of(model, cells["train"], 600))
    (pool, _), (inputs, labels) = slides_of(model, cells["public"], 300), slides_of(model, cells["test"], 1000)
    distillation = distillation_terms(plan, model, PoolPin(images=len(pool), size=1, sha256="0" * 64))
    terms = propose(plan, KEYS, model, "0" * 64, distillation).terms
    stage, student, scores = terms.stage("voting"), distillation.student, []
    noise, teach = noise_of_mean(terms, stage, [len(HOSPITALS)] * stage.rounds), teaching(terms, pool)
    for seed in range(runs):
        count = len(HOSPITALS) * distillation.teachers.count
        teachers = TeacherSource(cohort, teach, count, secrets.token_bytes(32), stage.dimension)
        totals = np.concatenate(list(teachers.vectors(np.arange(count)))).sum(axis=0).reshape(len(pool), -1)
        votes = NoisyVotes(np.random.default_rng().normal(totals, noise), noise)
        places, targets = labels_from(votes, distillation, pool, None)
        shown, epochs = student.input.held(pool[places]), distillation.student_training.epochs
        network = fitted(student, shown, torch.from_numpy(targets), epochs, seed)
        learner = Classifier(student, CLASSES, weights_of(network))
        scores.append(learner.score(learner.outcomes(inputs), labels, "test", False).model_dump())
    return scores


def memory(slides: int) -> None:
    model = model_spec(SLIDES, 0, MACHINE)
    terms, kind = propose(SLIDES, KEYS, model, None).terms, model.input
    inputs, tiles = kind.allocate(slides, None), np.random.default_rng().random((TILES, *kind.shape), np.float32)
    for place in range(slides):
        inputs[place] = tiles
    stage, query = terms.stage("training"), weights_of(build(model, len(CLASSES)))
    source = over_patients(stage, [cohort_of(model, inputs, [0] * slides)], terms, MACHINE)
    source.take_query(query)
    for count in (1, slides // 2, slides):
        start = time.process_time()
        for _ in source.vectors(np.arange(count)):
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(f"{count} slides: a peak of {peak:,.0f} MB, {1000 * (time.process_time() - start) / count:.0f} ms each")
    # An exam's capacity counts its instances directly, and its bags are paced like those of slides.
    plan = SLIDES.changed({"model.per": "exam", "model.pooling": "softmax", "model.max_instances": 2**16})
    plan = plan.changed({"model.layers": SLIDES.layers})
    paced = propose(plan, KEYS, model_spec(plan, 0, MACHINE), None).terms
    for exams, size in ((1000, TILES), (600, BAG)):
        capacity = Capacity(exams=exams, views=exams * size)
        trial = RoundTrial(
            stage, paced, MACHINE, Pacer(capacity), lambda own: over_patients(stage, own, paced, MACHINE)
        )
        room = paced.model.input.footprint(capacity.bounds(paced.model.input))
        print(
            f"A capacity of {exams:,} slides of {size:,} tiles: {trial(query):,.1f} s for a round, before the margin; "
            f"{room.working / 2**20:,.0f} MB of memory and {room.disk / 2**20:,.0f} MB of disk are reserved"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=["mean", "softmax", "student"])
    parser.add_argument("--choose", action="store_true")
    parser.add_argument("--memory", action="store_true")
    parser.add_argument("--slides", type=int, default=20)
    arguments = parser.parse_args()
    if arguments.memory:
        memory(arguments.slides)
        return
    if not arguments.data:
        parser.error("give DATA_FOLDER, or --memory")
    if arguments.choose:
        choose(cells_of(arguments.data, "train"), arguments.runs)
        return
    cells = {split: cells_of(arguments.data, split) for split in CELLS}
    for name in arguments.only or ["mean", "softmax", "student"]:
        start = time.process_time()
        if name == "student":
            scores = distilled(cells, arguments.runs)
        else:
            scores = trained(cells, arguments.runs, {"model.pooling": name})
        seconds = (time.process_time() - start) / arguments.runs
        print(f"| {name} | {in_words(scores, 'auc', 'accuracy')} | {seconds:.0f} s a run |", flush=True)


if __name__ == "__main__":
    main()
