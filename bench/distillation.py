"""The students of `dopafed simulate --distill`, with all of ε spent on votes.

    python bench/distillation.py DATA_FOLDER [--runs 3] [--only malaria]

DATA_FOLDER holds malaria, covid-ct and fracture, as docs/benchmarks.md describes. After each run with gat-lite, the
paper's CNN is trained on that run's own votes, so that the two have the same labels.
"""

import argparse
import statistics
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import dopafed
from dopafed.simulation.setup import SETUP, WORKSPACE, Setup
from dopafed_common.display import silent
from dopafed_common.inputs.machine import Machine
from dopafed_common.places import cache_folder
from dopafed_common.reports.folder import VOTES, read_study
from dopafed_common.reports.result import NoisyVotes
from dopafed_common.study.terms import Study
from dopafed_server.planning.own_images import OwnImages
from dopafed_server.run_folder import Job
from dopafed_server.stages.conclusion import distil


@dataclass(frozen=True)
class Case:
    data: str
    student: str
    epsilon: float
    options: dict[str, int | str] = field(default_factory=dict)


CASES = (
    Case("malaria", "patch-gat", 3, {"image_size": 112}),
    Case("malaria", "patch-gat", 1, {"image_size": 112}),
    Case("malaria", "gat-lite", 3, {"image_size": 112}),
    Case("covid-ct", "patch-gat", 8, {"hospitals": 5}),
    Case("fracture", "patch-gat", 3),
    Case("fracture", "patch-gat", 3, {"balance": "thresholds"}),
)


def cnn_on_the_same_votes(out: Path) -> dict[str, Any]:
    plan = Setup.checked((out / WORKSPACE / SETUP).read_bytes(), SETUP).plan.changed({"distillation.student": "cnn"})
    terms, images = read_study(out).terms, OwnImages.of(plan)
    distillation = images.distillation(plan, terms.model)
    study = Study.read(terms.model_copy(update={"distillation": distillation}).encoded())
    inputs, distilling = images.inputs(terms.model, distillation, False, Machine(cache_folder() / "server"), silent)
    assert distilling is not None
    job = Job(study, out, inputs, images.test_labels, "test", 0, distilling)
    student, _ = distil(job, NoisyVotes.open(out / VOTES), None, silent)
    probabilities = student.classify(distilling.inputs.test)
    return student.task.metrics.score(probabilities, images.test_labels, terms.classes, "test").model_dump()


def row(case: Case, student: str, result: dict[str, Any], scores: list[dict[str, Any]]) -> str:
    def runs(name: str, style: str) -> str:
        values = [one[name] for one in scores]
        return f"{statistics.mean(values):{style}} ({', '.join(format(v, style).rstrip('%') for v in values)})"

    privacy, balanced = result["privacy"], statistics.mean(one["balanced_accuracy"] for one in scores)
    data = case.data + ", balanced" * ("balance" in case.options)
    cells = data, student, privacy["unit"], privacy["epsilon"], runs("accuracy", ".1%"), f"{balanced:.1%}"
    return "| " + " | ".join(map(str, [*cells, runs("auc", ".3f")])) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--only", choices=sorted({case.data for case in CASES}))
    arguments = parser.parse_args()
    print("| Data | Student | Unit | ε | Accuracy | Balanced | AUC |")
    print("|---" * 7 + "|", flush=True)
    for case in (case for case in CASES if arguments.only in (None, case.data)):
        scores, rivals = [], []
        for seed in range(arguments.runs):
            with tempfile.TemporaryDirectory() as scratch:
                options: dict[str, Any] = {"student": case.student, "epsilon": case.epsilon, "seed": seed}
                result = dopafed.simulate(arguments.data / case.data, scratch, adapt=False, **options, **case.options)
                scores.append(result["student"]["test"])
                if case.student == "gat-lite":
                    rivals.append(cnn_on_the_same_votes(Path(scratch)))
        print(row(case, case.student, result, scores))
        if rivals:
            print(row(case, "cnn", result, rivals))


if __name__ == "__main__":
    main()
