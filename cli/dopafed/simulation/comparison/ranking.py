"""Ranking backbones by dopafed's own method under the study's noise, on held-out fifths of the training patients."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mean, median

import numpy as np

from dopafed.simulation.comparison.data import FIFTHS, ComparisonData
from dopafed.simulation.comparison.methods import DOPAFED, Setting
from dopafed.simulation.comparison.runs import measure_of
from dopafed.simulation.comparison.training import Trainer
from dopafed.simulation.setup import SharedData
from dopafed_common.errors import UserError
from dopafed_common.inputs.machine import Machine
from dopafed_common.inputs.reader import InputReader
from dopafed_common.progress import Progress
from dopafed_common.study.guarantee import guarantee
from dopafed_common.study.plan import Plan
from dopafed_common.tasks.figures import MEASURES

_TIMED_PICTURES = 5
Runs = dict[float, list[dict[str, float | None]]]
"""By ε, each run's scores."""


@dataclass(frozen=True)
class Candidate:
    name: str
    plan: Plan
    sha256: str
    features: int
    seconds: float
    """To embed one picture on this machine."""
    measure: str
    runs: Runs

    def values(self, epsilon: float | None = None) -> list[float]:
        """Each run's score at one budget, or its mean over all. A fifth that has no score has none for any backbone."""
        by_run = zip(*([self.runs[epsilon]] if epsilon else self.runs.values()), strict=True)
        known = ([value for one in run if (value := one[self.measure]) is not None] for run in by_run)
        return [mean(values) for values in known if values]


def rank_backbones(
    shared: SharedData,
    plans: Mapping[str, Plan],
    epsilons: Sequence[float],
    runs: int,
    cache: Path,
    device: str,
    progress: Progress,
) -> list[Candidate]:
    """The best comes first."""
    candidates = []
    for name, plan in plans.items():
        compared = ComparisonData.of(replace(shared, plan=plan), cache, device, progress, reads_test=False)
        candidates.append(candidate(name, compared, seconds_for_a_picture(compared), epsilons, runs, progress))
    return sorted(candidates, key=lambda one: -MEASURES[one.measure].sign * mean(one.values()))


def candidate(
    name: str, compared: ComparisonData, seconds: float, epsilons: Sequence[float], runs: int, progress: Progress
) -> Candidate:
    """Every backbone gets the same fifths in the same order, so their scores can be compared run by run."""
    studies = {epsilon: compared.terms(epsilon) for epsilon in epsilons}
    for terms in studies.values():
        guarantee(terms)
    trainer = Trainer(compared.cohort, terms, compared.pool, compared.counted, None, compared.machine)
    found: Runs = {epsilon: [] for epsilon in epsilons}
    for run in range(runs):
        fifth = compared.validation(run % FIFTHS, "Ranking backbones needs more.")
        for epsilon, terms in studies.items():
            # Nothing here is released, so the noise may have a seed, and a ranking can be repeated.
            random = np.random.default_rng([compared.plan.training.seed, run])
            (model,) = trainer.models(terms, DOPAFED, Setting(), fifth.shares, random)
            scores = model.task.score(model.outcomes(fifth.inputs), fifth.targets, terms.classes, "validation")
            found[epsilon].append({measure: getattr(scores, measure) for measure in model.task.measures})
        progress("Training", run + 1, runs)
    model_spec, measure = compared.model, measure_of(compared)
    assert model_spec.pin is not None
    features = model_spec.outlines.features if model_spec.outlines else model_spec.centred_features
    scored = Candidate(name, compared.plan, model_spec.pin.sha256, features, seconds, measure, found)
    if not scored.values():
        raise UserError(f"No fifth of the training patients gives a score ({measure}). Ranking backbones needs more.")
    return scored


def seconds_for_a_picture(compared: ComparisonData) -> float:
    """As a hospital embeds its training images, without the cache and without decoding."""
    reader = InputReader(compared.model.fixed_input, Machine(device=compared.machine.device), quick=True)
    size, times = compared.model.image_size, []
    for pixels in np.random.default_rng(0).random((_TIMED_PICTURES, 3, size, size), np.float32):
        started = time.perf_counter()
        reader.of_resized([pixels])
        times.append(time.perf_counter() - started)
    return median(times)
