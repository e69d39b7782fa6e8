"""The runs of a comparison: of the methods, or of several backbones.

Each method chooses its setting on fifths of the training patients, and is then scored on the test split. For dopafed's
own method, every hospital also fits its own models, which shows whether joining pays. Backbones are ranked by dopafed's
method under the study's noise, on held-out fifths alone. Nothing is released, so the noise has a seed and a comparison
can be repeated.
"""

import itertools
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mean, median

import numpy as np

from dopafed.simulation.comparison.data import FIFTHS, ComparisonData, Experiment
from dopafed.simulation.comparison.training import DOPAFED, METHODS, Method, Setting
from dopafed.simulation.shares import SharedData
from dopafed_client.adaptation.fitting import Examples, Recipe, numbered
from dopafed_client.adaptation.models import adapter_for, own_models
from dopafed_common.display import Progress
from dopafed_common.errors import UserError
from dopafed_common.inputs.machine import Machine
from dopafed_common.inputs.reader import InputReader
from dopafed_common.models.classifier import Classifier
from dopafed_common.reports.adaptation import MODELS, HospitalScores, OwnModels
from dopafed_common.study.guarantee import guarantee
from dopafed_common.study.plan import Plan
from dopafed_common.study.terms import Terms
from dopafed_common.tasks.table import MEASURES
from dopafed_server.planning.proposal import require_complete

_TUNING_FOLDS = 2
_TIMED_IMAGES = 5

Scores = dict[str, float | None]
"""One run's headline scores by name. A score that the examples cannot give is None."""


@dataclass(frozen=True)
class Row:
    """One method at one budget: the setting that it chose, and its runs on the test split."""

    method: Method
    epsilon: float | None
    setting: Setting
    runs: list[Scores]
    own_models: OwnModels | None = None

    def values(self, measure: str) -> list[float]:
        """Return this score of each run that has it."""
        return _known(self.runs, measure)


def measure_of(compared: ComparisonData) -> str:
    """Return the score by which settings are chosen, and which the plot shows."""
    return compared.plan.task.metrics.main_measure(bool(compared.plan.training.balance))


def run_methods(
    compared: ComparisonData,
    epsilons: Sequence[float],
    runs: int,
    tuning: bool,
    local_steps: int | None,
    progress: Progress,
) -> list[Row]:
    """Return a row for each private method at each budget, and one for each method without noise."""
    studies = _studies(compared, epsilons)
    trainer, measure = compared.trainer(studies[epsilons[0]]), measure_of(compared)
    folds = [compared.validation(fold) for fold in range(_TUNING_FOLDS if tuning else 0)]
    cases = [(method, epsilon) for method in METHODS for epsilon in ([None] if method.noise == "none" else epsilons)]
    random = np.random.default_rng(compared.plan.training.seed)
    done = itertools.count(1)
    total = sum(len(folds) * len(method.settings(local_steps)) + runs for method, _ in cases)

    def trained(terms: Terms, method: Method, setting: Setting, experiment: Experiment, run: int) -> list[Classifier]:
        optimiser = terms.optimiser.model_copy(update={"seed": terms.optimiser.seed + run})
        seeded = terms.model_copy(update={"optimiser": optimiser})
        models = trainer.models(seeded, method, setting, experiment.shares, random)
        progress("Training", next(done), total)
        return models

    def merit(terms: Terms, method: Method, setting: Setting) -> float:
        scores = [_scores(trained(terms, method, setting, fold, 0), fold) for fold in folds]
        return MEASURES[measure].sign * sum(_known(scores, measure))

    rows = []
    for method, epsilon in cases:
        terms, settings = studies[epsilon or epsilons[0]], method.settings(local_steps)
        setting = settings[int(np.argmax([merit(terms, method, setting) for setting in settings]))]
        scores, at_hospitals = [], []
        for run in range(runs):
            models = trained(terms, method, setting, compared.test, run)
            scores.append(_scores(models, compared.test))
            own = joining(compared, compared.test, models[0]) if method is DOPAFED else None
            if own:
                at_hospitals.append(own)
        rows.append(Row(method, epsilon, setting, scores, averaged(at_hospitals) if at_hospitals else None))
    return rows


def joining(
    compared: ComparisonData, experiment: Experiment, shared: Classifier, recipe: Recipe | None = None
) -> OwnModels | None:
    """Score each hospital's model alone, the shared model, and the shared model adapted to that hospital."""
    cohort, adapter = compared.cohort, adapter_for(shared)
    _, names = require_complete(compared.plan)

    def hospitals() -> Iterator[tuple[str, Examples]]:
        for name, share in zip(names, experiment.shares, strict=True):
            places = compared.images_of(share)
            if places:
                inputs, fixed = (one.inputs[places].numpy() for one in (cohort, compared.counted))
                patients = numbered([patient for patient in share for _ in cohort.groups[patient]])
                yield name, adapter.examples(inputs, fixed, cohort.labels[places].tolist(), patients)

    each_alone = np.arange(len(experiment.targets))
    test = adapter.examples(experiment.inputs, experiment.fixed_inputs, experiment.targets, each_alone)
    owners = None
    if experiment.owners is not None:
        owners = {name: experiment.owners == number for number, name in enumerate(names)}
    return own_models(shared, hospitals(), test, owners, recipe)


def averaged(runs: Sequence[OwnModels]) -> OwnModels:
    """Return each hospital's mean scores over runs that differ only in their noise."""

    def means(each: Sequence[dict[str, HospitalScores]]) -> dict[str, HospitalScores]:
        return {
            name: first.model_copy(update={model: mean(getattr(run[name], model) for run in each) for model in MODELS})
            for name, first in each[0].items()
        }

    changes = {"hospitals": means([run.hospitals for run in runs]), "away": means([run.away for run in runs])}
    return runs[0].model_copy(update=changes)


@dataclass(frozen=True)
class Candidate:
    """One backbone of a ranking."""

    name: str
    plan: Plan
    sha256: str
    features: int
    seconds: float
    """The time to embed one image on this machine."""
    measure: str
    runs: dict[float, list[Scores]]
    """Each run's scores, by ε."""

    def values(self, epsilon: float | None = None) -> list[float]:
        """Return each run's score at one budget, or its mean over all budgets.

        A fifth that gives no score is left out. It gives none for any backbone.
        """
        budgets = [self.runs[epsilon]] if epsilon else self.runs.values()
        known = (_known(run, self.measure) for run in zip(*budgets, strict=True))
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
    """Score each plan's backbone, and return the best first."""
    candidates = []
    for name, plan in plans.items():
        compared = ComparisonData.of(replace(shared, plan=plan), cache, device, progress, reads_test=False)
        candidates.append(candidate(name, compared, seconds_for_an_image(compared), epsilons, runs, progress))
    return sorted(candidates, key=lambda one: -MEASURES[one.measure].sign * mean(one.values()))


def candidate(
    name: str, compared: ComparisonData, seconds: float, epsilons: Sequence[float], runs: int, progress: Progress
) -> Candidate:
    """Score one backbone. Every backbone gets the same fifths in the same order, so they compare run by run."""
    studies = _studies(compared, epsilons)
    trainer = compared.trainer(studies[epsilons[0]])
    found: dict[float, list[Scores]] = {epsilon: [] for epsilon in epsilons}
    for run in range(runs):
        fifth = compared.validation(run % FIFTHS, "Ranking backbones needs more.")
        for epsilon, terms in studies.items():
            random = np.random.default_rng([compared.plan.training.seed, run])
            found[epsilon].append(_scores(trainer.models(terms, DOPAFED, Setting(), fifth.shares, random), fifth))
        progress("Training", run + 1, runs)
    spec, measure = compared.model, measure_of(compared)
    assert spec.pin is not None
    features = spec.segmenter.features if spec.segmenter else spec.centred_features
    scored = Candidate(name, compared.plan, spec.pin.sha256, features, seconds, measure, found)
    if not scored.values():
        raise UserError(f"No fifth of the training patients gives a score ({measure}). Ranking backbones needs more.")
    return scored


def seconds_for_an_image(compared: ComparisonData) -> float:
    """Time the backbone as a hospital runs it on its training images, without the cache and without decoding."""
    reader = InputReader(compared.model.fixed_input, Machine(device=compared.machine.device), quick=True)
    size, times = compared.model.image_size, []
    for pixels in np.random.default_rng(0).random((_TIMED_IMAGES, 3, size, size), np.float32):
        started = time.perf_counter()
        reader.encode([pixels])
        times.append(time.perf_counter() - started)
    return median(times)


def _studies(compared: ComparisonData, epsilons: Sequence[float]) -> dict[float, Terms]:
    """Return the study for each budget, after the check of its ε that a hospital would make."""
    studies = {epsilon: compared.terms(epsilon) for epsilon in epsilons}
    for terms in studies.values():
        guarantee(terms)
    return studies


def _scores(models: Sequence[Classifier], experiment: Experiment) -> Scores:
    """Return the mean of the models' headline scores."""
    task, classes = models[0].task, models[0].classes
    found = [
        task.metrics.score(model.outcomes(experiment.inputs), experiment.targets, classes, "test") for model in models
    ]
    values = {name: [getattr(one, name) for one in found] for name in task.metrics.measures}
    return {name: None if None in each else mean(each) for name, each in values.items()}


def _known(runs: Sequence[Scores], measure: str) -> list[float]:
    values = (run[measure] for run in runs)
    return [value for value in values if value is not None]
