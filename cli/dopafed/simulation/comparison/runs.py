"""Choosing each method's setting on validation patients, and then scoring it on the test split."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import mean

import numpy as np

from dopafed.simulation.comparison.data import ComparisonData, Experiment
from dopafed.simulation.comparison.joining import averaged, joining
from dopafed.simulation.comparison.methods import DOPAFED, METHODS, Method, Setting
from dopafed.simulation.comparison.training import Trainer
from dopafed_common.progress import Progress
from dopafed_common.reports.adaptation import OwnModels
from dopafed_common.study.guarantee import guarantee
from dopafed_common.study.terms import Terms
from dopafed_common.tasks.figures import MEASURES
from dopafed_server.planning.checkpoint import checkpoint_of

_FOLDS = 2


@dataclass(frozen=True)
class Row:
    method: Method
    epsilon: float | None
    setting: Setting
    runs: list[dict[str, float | None]]
    own_models: OwnModels | None = None

    def values(self, measure: str) -> list[float]:
        return [value for run in self.runs if (value := run[measure]) is not None]


def measure_of(compared: ComparisonData) -> str:
    """What settings are chosen by, and what the plot shows."""
    return compared.plan.task.main_measure(compared.plan.training.balance)


def run_methods(
    compared: ComparisonData,
    epsilons: Sequence[float],
    runs: int,
    tuning: bool,
    local_steps: int | None,
    progress: Progress,
) -> list[Row]:
    studies = {epsilon: compared.terms(epsilon) for epsilon in epsilons}
    for terms in studies.values():
        guarantee(terms)
    trainer = Trainer(
        compared.cohort, terms, compared.pool, compared.counted, checkpoint_of(compared.plan), compared.machine
    )
    measure = measure_of(compared)
    folds = [compared.validation(fold) for fold in range(_FOLDS if tuning else 0)]
    cases = [(m, epsilon) for m in METHODS for epsilon in ([None] if m.noise == "none" else epsilons)]
    # Nothing here is released, so the noise may have a seed, and a comparison can be repeated.
    random, done = np.random.default_rng(compared.plan.training.seed), itertools.count(1)
    total = sum(len(folds) * len(method.settings(local_steps)) + runs for method, _ in cases)

    def scored(
        terms: Terms,
        method: Method,
        setting: Setting,
        experiment: Experiment,
        run: int,
        own: list[OwnModels] | None = None,
    ) -> dict[str, float | None]:
        optimiser = terms.optimiser.model_copy(update={"seed": terms.optimiser.seed + run})
        found = []
        for model in trainer.models(
            terms.model_copy(update={"optimiser": optimiser}), method, setting, experiment.shares, random
        ):
            if own is not None and (at_hospitals := joining(compared, experiment, model)):
                own.append(at_hospitals)
            found.append(model.task.score(model.outcomes(experiment.inputs), experiment.targets, terms.classes, "test"))
        progress("Training", next(done), total)
        values = {name: [getattr(one, name) for one in found] for name in terms.model.task.measures}
        return {name: None if None in each else mean(each) for name, each in values.items()}

    rows = []
    for method, epsilon in cases:
        terms, settings = studies[epsilon or epsilons[0]], method.settings(local_steps)
        merits = [sum(scored(terms, method, one, fold, 0)[measure] or 0 for fold in folds) for one in settings]
        setting = settings[int(np.argmax(np.multiply(merits, MEASURES[measure].sign)))]
        own: list[OwnModels] | None = [] if method is DOPAFED else None
        scores = [scored(terms, method, setting, compared.test, run, own) for run in range(runs)]
        rows.append(Row(method, epsilon, setting, scores, averaged(own) if own else None))
    return rows
