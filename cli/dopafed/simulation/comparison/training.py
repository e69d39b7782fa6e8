"""The one in-process trainer, behind `compare`, the membership audit and the benchmarks.

A run here is a study without its protocol. The vectors come from the boundary's own sources, `integers.in_bounds` clips
and sums them as it does in a release, and the server's own `Statistics` and `Training` take the sums. Left out are the
ledger, the integer grid, the masks and the wire. Nothing is released, so the sample and the Gaussian noise come from a
generator that the caller may seed. No node can reach this code, since the client never imports this package.

The methods differ only in who adds noise, and in whether each hospital moves its own copy of the model. Where
models are averaged, every hospital takes part in every round, keeps its own momentum and steps in proportion to its
size, unlike in the Dopamine paper.

Shared noise allows only one local step. A second would start from weights that depend on a patient and carry only one
hospital's share of the noise. That patient would move every other patient's gradient, so C would not bound their
effect. Parallel DP can take many local steps, because each has the full noise.
"""

import copy
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from dopafed_client.boundary.cohort import Cohort
from dopafed_client.boundary.preparation import over_patients
from dopafed_common.inputs.machine import Machine
from dopafed_common.models.classifier import Classifier
from dopafed_common.privacy import integers
from dopafed_common.privacy.stage import MIN_NOISE, Neighbours, Stage
from dopafed_common.reports.result import Span
from dopafed_common.study.terms import Terms
from dopafed_server.planning.earlier import Checkpoint
from dopafed_server.rounds.journal import State
from dopafed_server.stages.statistics import Statistics
from dopafed_server.stages.training import LATE_TOTAL, WEIGHTS, Training

Patients = NDArray[np.intp]
"""The indices of some patients in a cohort's `groups`."""

_PAPERS_LOCAL_STEPS = 5
_NO_CLIPPING = 2.0**100
# The optimiser's step is in units of the clipping bound. A method that does not clip takes this for its bound.
_NOMINAL_BOUND = 2.0


@dataclass(frozen=True)
class Setting:
    """The hyperparameters of one run. `step`, `clip` and `rounds` multiply the study's own."""

    step: float = 1
    clip: float = 1
    rounds: int = 1
    local_steps: int = 1


@dataclass(frozen=True)
class Method:
    """A way to train: dopafed's own, or a baseline."""

    key: str
    name: str
    noise: Literal["none", "once", "shared", "each"]
    """Whether the full noise is added once, in shares that allow for the colluders, or by each hospital."""
    models: Literal["one", "averaged", "apart"]
    """Whether all data moves one model, or each hospital moves its own, with or without averaging."""

    def settings(self, local_steps: int | None) -> list[Setting]:
        """Return the settings that this method may try. The study's own comes first, and so wins a tie."""
        if self.models != "averaged":
            local_choices = [1]
        elif local_steps:
            local_choices = [local_steps]
        elif self.noise == "none":
            local_choices = [_PAPERS_LOCAL_STEPS]
        else:
            local_choices = [1, _PAPERS_LOCAL_STEPS]
        if self.noise == "none":
            return list(itertools.starmap(Setting, itertools.product((1, 0.25, 4), [1], (1, 3), local_choices)))
        return list(itertools.starmap(Setting, itertools.product((1, 0.5, 2), (1, 0.5, 2), [1], local_choices)))

    def noise_scale(self, terms: Terms) -> float:
        """Return the standard deviation of the noise in each of this method's sums, in units of σC."""
        if self.noise == "none":
            return 0
        if self.noise == "shared":
            hospitals = len(terms.hospitals)
            return math.sqrt(hospitals / integers.shares(hospitals, terms.privacy.colluders))
        return 1


DOPAFED = Method("dopafed", "dopafed", "shared", "one")
METHODS = (
    DOPAFED,
    Method("central-dp", "Central DP-SGD", "once", "one"),
    Method("parallel-dp", "Parallel DP", "each", "averaged"),
    Method("central", "Central, not private", "none", "one"),
    Method("federated", "Federated, not private", "none", "averaged"),
    Method("alone", "One hospital alone, not private", "none", "apart"),
)


class Trainer:
    """Trains a study's model on any of one cohort's patients, as often as it is asked to."""

    def __init__(
        self,
        cohort: Cohort,
        terms: Terms,
        pool: NDArray[np.float32],
        counted: Cohort | None = None,
        checkpoint: Checkpoint | None = None,
        machine: Machine | None = None,
    ) -> None:
        """`counted` has the same patients as the statistics read them, if that is another kind of input."""
        self._pool = pool
        self._checkpoint = checkpoint
        self._machine = machine or Machine()
        self._gradients = over_patients(terms.stage("training"), [cohort], terms, self._machine)
        # The statistics take no query, so each patient's vector serves for every run.
        statistics = over_patients(terms.stage("statistics"), [counted or cohort], terms, self._machine)
        statistics.take_query(b"")
        self._statistics_vectors = np.concatenate(list(statistics.vectors(np.arange(statistics.size))))

    def models(
        self, terms: Terms, method: Method, setting: Setting, shares: Sequence[Patients], random: np.random.Generator
    ) -> list[Classifier]:
        """Train on each hospital's share. Return one model, or one for each hospital that works alone and has patients.

        `terms` may differ from the trainer's own in their noise and their seed.
        """
        if method.models == "apart":
            return [self._model(terms, method, setting, [share], random) for share in shares if len(share)]
        parties = shares if method.models == "averaged" else [np.concatenate(shares)]
        return [self._model(terms, method, setting, parties, random)]

    def _model(
        self, terms: Terms, method: Method, setting: Setting, parties: Sequence[Patients], random: np.random.Generator
    ) -> Classifier:
        """Return the mean of the parties' models. Each party makes its own noisy sums and takes its own steps."""
        counting, training = _stages(terms, method, setting)
        noise_scale = method.noise_scale(terms)

        def noisy(total: NDArray[np.float64], stage: Stage) -> NDArray[np.float64]:
            if not noise_scale:
                return total
            return total + random.normal(0, noise_scale * stage.noise_multiplier * stage.bound, len(total))

        state: State = {}
        history = Span(stage=counting.name, first=1, last=counting.rounds, hospitals=list(terms.hospitals), lost=False)
        statistics = Statistics(terms, counting, state, [history])
        totals = [_sum([self._statistics_vectors[party]], counting.dimension, counting.bound) for party in parties]
        for number in range(1, counting.rounds + 1):
            statistics.absorb(number, np.sum([noisy(total, counting) for total in totals], axis=0))

        # The server's step follows from the noise, which here is that of all the parties' updates together.
        joint = training.model_copy(update={"noise_multiplier": training.noise_multiplier * math.sqrt(len(parties))})
        Training(terms, joint, state, statistics, self._pool, self._checkpoint).query()  # This sets the first weights.
        states = [copy.deepcopy(state) for _ in parties]
        optimisers = [Training(terms, joint, own, statistics, self._pool, self._checkpoint) for own in states]
        bound = training.bound if noise_scale or terms.model.is_always_clipped else _NO_CLIPPING
        for number in range(1, training.rounds + 1):
            for party, optimiser in zip(parties, optimisers, strict=True):
                chosen = party[random.random(len(party)) < training.sampling_rate]
                self._gradients.take_query(optimiser.query())
                total = _sum(self._gradients.vectors(chosen), training.dimension, bound)
                optimiser.absorb(number, setting.step * len(parties) * noisy(total, training))
            if number % setting.local_steps == 0:
                _average(states, WEIGHTS)
        _average(states, LATE_TOTAL)
        weights = optimisers[0].final_weights()
        assert weights is not None
        return Classifier(terms.model, terms.classes, weights, self._machine)


def _sum(blocks: Iterable[integers.Block], dimension: int, bound: float) -> NDArray[np.float64]:
    return bound * integers.in_bounds(blocks, dimension, bound, Neighbours.ADDS)


def _stages(terms: Terms, method: Method, setting: Setting) -> tuple[Stage, Stage]:
    """Return the statistics and the training of a run. Only a method without noise may change the rounds."""
    counting, training = terms.stage("statistics"), terms.stage("training")
    if method.noise != "none":
        return counting, training.model_copy(update={"bound": training.bound * setting.clip})
    quiet = {"noise_multiplier": MIN_NOISE}
    bound = training.bound if terms.model.is_always_clipped else _NOMINAL_BOUND * terms.model.gradient_scale
    longer = {"rounds": training.rounds * setting.rounds, "bound": bound}
    return counting.model_copy(update=quiet), training.model_copy(update=quiet | longer)


def _average(states: Sequence[State], key: str) -> None:
    mean = np.mean([state[key] for state in states], axis=0)
    for state in states:
        state[key] = mean.copy()
