"""One run of one method. Every method has the server's own optimiser, so they differ only in noise and in averaging."""

import copy
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from dopafed.simulation.comparison.methods import Method, Setting
from dopafed.simulation.comparison.sums import NO_CLIPPING, Patients, Sums, Vector
from dopafed_client.boundary.cohort import Cohort
from dopafed_client.boundary.preparation import over_patients
from dopafed_common.inputs.machine import Machine
from dopafed_common.models.classifier import Classifier
from dopafed_common.models.networks import Model
from dopafed_common.privacy.integers import in_bounds
from dopafed_common.privacy.stage import MIN_NOISE, Neighbours, Stage
from dopafed_common.reports.result import Span
from dopafed_common.study.terms import Terms
from dopafed_server.planning.checkpoint import Checkpoint
from dopafed_server.rounds.journal_files import State
from dopafed_server.stages.statistics import Statistics
from dopafed_server.stages.training import Training

_WEIGHTS = "training.weights"
# The optimiser's step is per clipping bound. Without clipping, it takes this one.
_UNCLIPPED = 2.0


class Trainer:
    def __init__(
        self,
        cohort: Cohort,
        terms: Terms,
        pool: NDArray[np.float32],
        counted: Cohort | None = None,
        checkpoint: Checkpoint | None = None,
        machine: Machine | None = None,
    ) -> None:
        self._pool = pool
        self._checkpoint = checkpoint
        self._machine = machine or Machine()
        self._sums = Sums(cohort, terms, self._machine)
        walk = over_patients(terms.stage("statistics"), [counted or cohort], terms, self._machine)
        walk.take_query(b"")
        self._statistics = np.concatenate(list(walk.vectors(np.arange(walk.size))))

    def models(
        self, terms: Terms, method: Method, setting: Setting, shares: Sequence[Patients], random: np.random.Generator
    ) -> list[Classifier]:
        """One model, or one for each hospital that works alone and has patients."""
        if method.models == "apart":
            return [self._model(terms, method, setting, [share], random) for share in shares if len(share)]
        parts = shares if method.models == "averaged" else [np.concatenate(shares)]
        return [self._model(terms, method, setting, parts, random)]

    def _model(
        self, terms: Terms, method: Method, setting: Setting, parts: Sequence[Patients], random: np.random.Generator
    ) -> Classifier:
        counting, stage = _stages(terms, method, setting)
        hospitals = len(terms.hospitals)
        share = {"none": 0, "shared": math.sqrt(hospitals / (hospitals - terms.privacy.colluders))}.get(method.noise, 1)

        def noisy(total: Vector, stage: Stage) -> Vector:
            return (
                total + random.normal(0, share * stage.noise_multiplier * stage.bound, len(total)) if share else total
            )

        state: State = {}
        everyone = Span(stage=counting.name, first=1, last=counting.rounds, hospitals=list(terms.hospitals), lost=False)
        statistics, bound = Statistics(terms, counting, state, [everyone]), counting.bound
        counts = [bound * in_bounds([self._statistics[p]], counting.dimension, bound, Neighbours.ADDS) for p in parts]
        for number in range(1, counting.rounds + 1):
            statistics.absorb(number, np.sum([noisy(own, counting) for own in counts], axis=0))
        # The step follows the noise in the mean of the hospitals' updates.
        felt = stage.model_copy(update={"noise_multiplier": stage.noise_multiplier * math.sqrt(len(parts))})
        network = Classifier(
            terms.model, terms.classes, Training(terms, felt, state, statistics, self._pool, self._checkpoint).query()
        ).network
        assert isinstance(network, Model)
        states = [copy.deepcopy(state) for _ in parts]
        optimisers = [Training(terms, felt, own, statistics, self._pool, self._checkpoint) for own in states]
        summers, bound = (
            [self._sums.of(network, part) for part in parts],
            stage.bound if share or terms.model.task.clip else NO_CLIPPING,
        )
        for number in range(1, stage.rounds + 1):
            for part, summed, own, optimiser in zip(parts, summers, states, optimisers, strict=True):
                chosen = np.flatnonzero(random.random(len(part)) < stage.sampling_rate)
                total = noisy(summed(own[_WEIGHTS], chosen, bound), stage)
                optimiser.absorb(number, setting.step * len(parts) * total)
            if number % setting.local_steps == 0:
                _average(states, _WEIGHTS)
        _average(states, "training.late_total")
        weights = optimisers[0].final_weights()
        assert weights is not None
        return Classifier(terms.model, terms.classes, weights, self._machine)


def _stages(terms: Terms, method: Method, setting: Setting) -> tuple[Stage, Stage]:
    """Only a method without noise may have other rounds, since ε rests on them."""
    counting, stage = terms.stage("statistics"), terms.stage("training")
    if method.noise != "none":
        return counting, stage.model_copy(update={"bound": stage.bound * setting.clip})
    quiet = {"noise_multiplier": MIN_NOISE}
    # A task with a bound of its own is clipped even without noise, since that is how it weighs its examples.
    bound = stage.bound if terms.model.task.clip else _UNCLIPPED * terms.model.gradient_scale
    longer = {"rounds": stage.rounds * setting.rounds, "bound": bound}
    return counting.model_copy(update=quiet), stage.model_copy(update=quiet | longer)


def _average(states: Sequence[State], key: str) -> None:
    mean = np.mean([state[key] for state in states], axis=0)
    for state in states:
        state[key] = mean.copy()
