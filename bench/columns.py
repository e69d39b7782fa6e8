"""Input columns beside images, on odir's findings.

    python bench/columns.py DATA_FOLDER [--runs 10]
    python bench/columns.py DATA_FOLDER --choose [--runs 2]

The first scores the test split at ε = 3, from the images alone, from age and sex alone, and from both. --choose scores
fifths of the training patients. It tries other shares of the bound for the columns, and shows whether either side
drowns the other: beside the images it puts thirty columns of pure noise, or one made-up column that tells of diabetes.
"""

import argparse
import csv
import tempfile
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from numpy.typing import NDArray

from dopafed.simulation.comparison import training
from dopafed.simulation.comparison.data import ComparisonData, Experiment
from dopafed.simulation.comparison.training import DOPAFED, Setting, Trainer
from dopafed.simulation.shares import share_out
from dopafed_common.display import silent
from dopafed_common.inputs.covariates import Slots, split
from dopafed_common.models import spec
from dopafed_common.models.model import load_weights
from dopafed_common.models.networks import build
from dopafed_common.places import cache_folder
from dopafed_common.study.terms import Terms

EPSILON, NOISE = 3, [f"noise {number}" for number in range(30)]


class _HeadsAtOnce:
    """The sum of a head's clipped gradients with columns, for patients with one exam each. It checks itself once."""

    def __init__(self, compared: ComparisonData, terms: Terms, real: object) -> None:
        self._terms, self._real, self._queries = terms, real, 0
        self._network = build(terms.model, terms.outputs)
        (exams,) = np.transpose(compared.cohort.groups)
        self._images, self._shares = split(compared.cohort.inputs[exams], len(terms.model.inputs))
        self._targets = compared.cohort.targets(terms.model.task, terms.outputs)(exams)

    def take_query(self, query: bytes) -> None:
        network = self._network
        load_weights(network, query)
        if self._queries % self._terms.stage("training").rounds == 0:  # A run begins, with fixed layers of its own.
            slots = Slots.of(self._terms.model.input.covariates).centred(self._shares.numpy(), network.centre.numpy())
            images = network.images.inputs(self._images).numpy()
            self._sides = slots * network.scale.numpy(), np.ones((len(slots), 1), np.float32), images
            self._norms = [np.linalg.norm(side, axis=1) for side in self._sides]
        self._queries += 1
        if self._queries == 10:
            self._real.take_query(query)
            theirs = sum(block.sum(axis=0) for block in self._real.vectors(np.arange(9)))
            assert np.allclose(self.vectors(np.arange(9)), theirs, atol=1e-5)

    @torch.no_grad()
    def vectors(self, chosen: NDArray[np.intp]) -> NDArray[np.float64]:
        network, terms, parts = self._network, self._terms, []
        weights = network.weight, network.bias[:, None], network.images.linear.weight
        logits = sum(side @ weight.numpy(force=True).T for side, weight in zip(self._sides, weights, strict=True))
        errors, answers = np.zeros_like(logits), network.with_prior(torch.from_numpy(logits)).sigmoid().numpy()
        errors[chosen] = np.nan_to_num(answers - self._targets)[chosen]
        groups, bound = terms.model.parameter_groups(terms.outputs), terms.stage("training").bound
        for group, side, norms in zip(groups, self._sides, self._norms, strict=True):
            factors = bound * group.part / np.maximum(norms * np.linalg.norm(errors, axis=1), group.threshold or bound)
            parts.append(((errors * factors[:, None]).T @ side).ravel())
        return np.concatenate(parts, dtype=float)


def _unless_summed(blocks: Any, *sizes: float, summed: Any = training._sum) -> NDArray[np.float64]:
    return blocks if isinstance(blocks, np.ndarray) else summed(blocks, *sizes)


def with_made_up_columns(data: Path, folder: Path) -> Path:
    random, values = np.random.default_rng(0), {}
    with (data / "odir" / "labels.csv").open() as theirs, (folder / "labels.csv").open("w", newline="") as ours:
        header, *rows = csv.reader(theirs)
        csv.writer(ours).writerow([*header, "marker", *NOISE])
        for file, patient, exam, label, *others in rows:
            marker, *noise = values.setdefault(exam, random.normal(size=1 + len(NOISE)))
            cells = [f"{value:.2f}" for value in (marker + 2 * ("diabet" in label), *noise)]
            csv.writer(ours).writerow([data.absolute() / "odir" / file, patient, exam, label, *others, *cells])
    return folder


def read(data: Path, inputs: list[str], per: str, reads_test: bool) -> ComparisonData:
    shared = share_out(data, None, 10, "iid", {"model.per": per, "model.inputs": inputs})
    return ComparisonData.of(shared, cache_folder(), "cpu", silent, reads_test=reads_test)


@patch.object(training, "_sum", _unless_summed)
def show(name: str, compared: ComparisonData, experiments: list[Experiment]) -> None:
    terms, random, areas = compared.terms(EPSILON), np.random.default_rng(0), []
    trainer: Trainer = compared.trainer(terms)
    if terms.model.inputs and terms.model.pin:
        trainer._gradients = _HeadsAtOnce(compared, terms, trainer._gradients)
    for experiment in experiments:
        (model,) = trainer.models(terms, DOPAFED, Setting(), experiment.shares, random)
        scores = model.score(model.outcomes(experiment.inputs), experiment.targets, "scored", False)
        areas.append([scores.auc, *scores.auc_by_finding.values()])
    mean, *each = np.mean(areas, axis=0)
    by_finding = ", ".join(f"{finding} {area:.3f}" for finding, area in zip(terms.classes, each, strict=True))
    print(f"| {name} | {mean:.3f} ({min(areas)[0]:.3f} to {max(areas)[0]:.3f}) | {by_finding} |", flush=True)


def choose(data: Path, draws: int) -> None:
    cases = {"images": [], "with age and sex": ["age", "sex"], "with noise": NOISE, "with a marker": ["marker"]}
    for name, inputs in cases.items():
        compared = read(data, inputs, "exam", reads_test=False)
        folds = [compared.validation(fold) for fold in range(3)] * draws
        show(name, compared, folds)
        for factor in (0.25, 3) if "age" in inputs else ():
            with patch.object(spec, "_WORTH_OF_A_COLUMN", factor * spec._WORTH_OF_A_COLUMN):
                show(f"{name}, at {factor} times their worth", compared, folds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--runs", type=int)
    parser.add_argument("--choose", action="store_true")
    arguments = parser.parse_args()
    if arguments.choose:
        with tempfile.TemporaryDirectory() as folder:
            return choose(with_made_up_columns(arguments.data, Path(folder)), arguments.runs or 2)
    for name, inputs, per in (
        ("images", [], "exam"),
        ("both", ["age", "sex"], "exam"),
        ("age and sex", ["age", "sex"], "row"),
    ):
        compared = read(arguments.data / "odir", inputs, per, reads_test=True)
        show(name, compared, [compared.test] * ((arguments.runs or 10) if per == "exam" else 2))


if __name__ == "__main__":
    main()
