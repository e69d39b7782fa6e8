"""Choosing how heads vote and how the server reads their totals, by five-fold validation on the training split.

    python bench/student_line.py DATA_FOLDER [--only fracture] [--draws 4] [--students] [--most 12000]

It uses dopafed's teachers, labels and student in one process, with the noise of a study of ten hospitals. The test
split and the labels of the public split play no part. Each row scores a rule for labels on the held-out fifths. With
--students, two more rows score the patch-gat students that the margins and the default teach, on two of the draws.
--most keeps only the first training images and every fifth public one of a larger set.

With --students --most 11904, these are the accuracy and the balanced accuracy in %, and the AUC:

| Data | ε | Regressions and their margins | The default |
|---|---|---|---|
| fracture, which 17% of the images have | 3 | 81.6, 70.2, 0.799 | 86.4, 66.2, 0.827 |
| fracture | 1 | 80.2, 68.4, 0.787 | 84.8, 60.9, 0.788 |
| fracture, which 35% of the public images have | 3 | 78.8, 65.1, 0.773 | 85.4, 60.2, 0.812 |
| covid-ct | 8 | 67.8, 68.5, 0.776 | 67.7, 69.0, 0.766 |
| malaria | 3 | 93.3, 93.2, 0.977 | 93.1, 93.0, 0.975 |

The limit of 16 images for votes by similarity was compared only with none and with 256. In other trials on held-out
training patients, thousands of heads gained up to 2 points of AUC over a few hundred, votes weighted by confidence
gained up to 2 points over whole ones, regressions without a bias lost 12 points on uneven classes, and patch-gat gained
nothing from longer training.
"""

import argparse
import secrets
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import softmax

from dopafed.simulation.shares import share_out
from dopafed_client.contributions.votes import Heads
from dopafed_common.inputs.fixed_features import Components
from dopafed_common.inputs.machine import Machine
from dopafed_common.inputs.reader import InputReader
from dopafed_common.models.students.networks import fitted, probabilities
from dopafed_common.places import cache_folder
from dopafed_common.reports.result import NoisyVotes
from dopafed_common.stages.design import HeadTeachers, PoolPin
from dopafed_common.study.guarantee import noise_of_mean
from dopafed_common.tasks.table import SINGLE_LABEL
from dopafed_server.planning.models import model_spec
from dopafed_server.planning.proposal import propose, require_complete
from dopafed_server.student.labels import DEFAULT_RECIPE, Discriminant, labels_from, smoothed_margins
from dopafed_server.student.settings import distillation_terms

Places = NDArray[np.intp]
OTHERS = {"steepness": (0.8, 1.25), "tilt": (0.0, 1.0), "max_explained": (0.5, 0.95)}


@dataclass(frozen=True)
class Case:
    data: str
    epsilon: float
    image_size: int = 224
    pool_of_first_class: float | None = None
    """If given, the public images are a quarter of the training patients' instead, thinned to this share."""


CASES = (
    Case("fracture", 3),
    Case("fracture", 1),
    Case("fracture", 3, pool_of_first_class=0.35),
    Case("covid-ct", 8),
    Case("malaria", 3, 112),
)


class Validation:
    def __init__(self, case: Case, folder: Path, most: int | None) -> None:
        changes = {"privacy.epsilon": case.epsilon, "model.image_size": case.image_size}
        shared = share_out(folder / case.data, None, None, "iid", changes, True)
        plan, records, public = shared.plan, shared.listing.split("train"), shared.listing.split("public")
        if most and len(records) > most:
            records, public = records[:most], public[::5]
        self.classes, hospitals = require_complete(plan)
        self.random = np.random.default_rng(0)
        self.labels = np.array(plan.task.labels.targets(records, self.classes, shared.listing.source))
        self.patients = np.unique([one.patient or str(one.path) for one in records], return_inverse=True)[1]
        self.folds = (self.random.permutation(self.patients.max() + 1) % 5)[self.patients]

        server, hospital = (Machine(cache_folder() / side) for side in ("server", "hospitals"))
        model = model_spec(plan, len(public), server)
        student = distillation_terms(plan, model, PoolPin(images=len(public), size=1, sha256="0" * 64)).student
        self.tokens, self.features = (
            InputReader(kind, hospital, quick=True).read([one.path for one in records], private=True)
            for kind in (student.input, model.input)
        )
        self.pool_tokens, self.pool = (
            InputReader(kind, server).read([one.path for one in public]) for kind in (student.input, model.input)
        )
        if case.pool_of_first_class:
            places = self._taken_for_a_pool(case.pool_of_first_class)
            self.pool_tokens, self.pool = self.tokens[places], self.features[places]

        self.distillation = distillation_terms(plan, model, PoolPin(images=len(self.pool), size=1, sha256="0" * 64))
        terms = propose(plan, {name: secrets.token_hex(32) for name in hospitals}, model, "0" * 64, self.distillation)
        voting = terms.terms.stage("voting")
        self.noise = noise_of_mean(terms.terms, voting, [len(hospitals)] * voting.rounds)
        self.teachers = len(hospitals) * self.distillation.teachers.count
        self.components = Components.fitted(self.pool, self.distillation.components)

    def _taken_for_a_pool(self, share: float) -> Places:
        is_taken = (self.random.random(self.patients.max() + 1) < 0.25)[self.patients]
        self.folds[is_taken] = -1
        first, others = (np.flatnonzero(is_taken & ((self.labels == 0) == side)) for side in (True, False))
        return np.concatenate([first, self.random.permutation(others)[: round(len(first) * (1 - share) / share)]])

    def totals(self, places: Places, teacher_of: Places, by_likeness: int | None) -> NDArray[np.float64]:
        heads = Heads(self.pool, self.distillation.components, len(self.classes), by_likeness)
        inputs, labels = torch.from_numpy(self.features), torch.from_numpy(self.labels)
        groups = (places[teacher_of == teacher] for teacher in np.unique(teacher_of))
        return sum((heads.teach(inputs[own], labels[own], 0)() for own in groups), np.zeros(1))

    def answers(self, fold: int, draws: int, students: bool) -> Iterator[tuple[str, NDArray[np.float64]]]:
        """Each method's probabilities for the held-out images, once for each draw of noise."""
        default, held = self.distillation, self.folds == fold
        assert isinstance(default.teachers, HeadTeachers)
        places = np.flatnonzero(~held & (self.folds >= 0))
        teacher_of = self.random.integers(self.teachers, size=self.patients.max() + 1)[self.patients[places]]
        limits = None, default.teachers.by_likeness, 256
        totals = [self.totals(places, teacher_of, limit) for limit in limits]
        seen = self.components.of(self.features[held])
        for draw in range(draws):
            noise = self.random.normal(0, self.noise, totals[0].shape)
            margins, votes, all_alike = (NoisyVotes(one + noise, self.noise) for one in totals)
            smoothed = smoothed_margins(margins, self.components)
            values = seen @ self.components.pool.T @ smoothed / len(smoothed) + smoothed.mean(axis=0)
            yield "regressions alone, by their margins", softmax(values / smoothed.std(), axis=1)
            discriminant = Discriminant.of(votes, self.components)
            yield "default", discriminant.probabilities(seen, balanced=False)
            yield "default, balanced", discriminant.probabilities(seen, balanced=True)
            yield "by_likeness = 256", Discriminant.of(all_alike, self.components).probabilities(seen, balanced=False)
            for key, value in ((key, value) for key, values in OTHERS.items() for value in values):
                other = Discriminant.of(votes, self.components, replace(DEFAULT_RECIPE, **{key: value}))
                yield f"{key} = {value}", other.probabilities(seen, balanced=False)
            if students and draw < 2:
                by_margins = default.model_copy(update={"teachers": HeadTeachers(count=default.teachers.count)})
                for name, noisy, how in (("the margins", margins, by_margins), ("the default", votes, default)):
                    targets = torch.from_numpy(labels_from(noisy, how, self.pool, None)[1])
                    network = fitted(
                        how.student, torch.from_numpy(self.pool_tokens), targets, how.student_training.epochs, 0
                    )
                    yield f"student of {name}", probabilities(network, torch.from_numpy(self.tokens[held])).numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", choices=sorted({case.data for case in CASES}))
    parser.add_argument("--draws", type=int, default=4)
    parser.add_argument("--students", action="store_true")
    parser.add_argument("--most", type=int)
    arguments = parser.parse_args()
    print("| Data | ε | Method | Accuracy | Balanced | AUC |")
    print("|---" * 6 + "|")
    for case in (case for case in CASES if arguments.only in (None, case.data)):
        validation, scores = Validation(case, arguments.data, arguments.most), defaultdict(list)
        for fold in range(5):
            truth = validation.labels[validation.folds == fold].tolist()
            for method, answers in validation.answers(fold, arguments.draws, arguments.students):
                found = SINGLE_LABEL.metrics.score(answers.astype(np.float32), truth, validation.classes, "validation")
                scores[method].append([found.accuracy, found.balanced_accuracy, found.auc])
        data = case.data + (f", {case.pool_of_first_class:.0%} in the pool" if case.pool_of_first_class else "")
        for method, rows in scores.items():
            accuracy, balanced, auc = np.mean(rows, axis=0)
            print(f"| {data} | {case.epsilon} | {method} | {accuracy:.1%} | {balanced:.1%} | {auc:.3f} |", flush=True)


if __name__ == "__main__":
    main()
