"""The training stage: one step of gradient descent with momentum for each noisy sum."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from dopafed_common.models.networks import Head, build, weights_of
from dopafed_common.models.spec import TunedSpec
from dopafed_common.privacy.stage import Stage
from dopafed_common.study.terms import Terms
from dopafed_server.planning.checkpoint import Checkpoint
from dopafed_server.rounds.journal_files import State
from dopafed_server.stages.balance import for_training, for_use
from dopafed_server.stages.features import fit_inputs
from dopafed_server.stages.statistics import Statistics

# By kind of model. The first sets the step so that all rounds' noise moves a weight by about this much before momentum.
# The second limits the step on the mean gradient, in clipping bounds, for studies so large that noise is no limit.
_WANDER = {"head": 0.125, "tuned": 0.125, "cnn": 0.04, "squeezenet": 0.001}
_LONGEST_STEP = {"head": 8.0, "tuned": 8.0, "cnn": 0.5, "squeezenet": 0.02}


class Training:
    def __init__(
        self,
        terms: Terms,
        stage: Stage,
        state: State,
        statistics: Statistics,
        pool: NDArray[np.float32],
        checkpoint: Checkpoint | None = None,
    ) -> None:
        self._terms = terms
        self._stage = stage
        self._state = state
        self._statistics = statistics
        self._pool = pool
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(terms.optimiser.seed)
            self._network = build(terms.model, len(terms.classes))
        if checkpoint:
            self._network.load_state_dict(checkpoint.weights, strict=False)

    def query(self) -> bytes:
        if "training.weights" not in self._state:
            self._start()
        return self._encoded(self._state["training.weights"])

    def absorb(self, number: int, total: NDArray[np.float64]) -> None:
        state = self._state
        state["training.velocity"] = self._terms.optimiser.momentum * state["training.velocity"] + total
        state["training.weights"] -= self._step() * state["training.velocity"]
        state["training.steps"] += 1
        if number > self._stage.rounds // 2:
            state["training.late_total"] += state["training.weights"]
            state["training.late_steps"] += 1

    def final_weights(self) -> bytes | None:
        """The mean of the weights in the second half of the rounds, or the last ones if all of those were lost.

        With no complete round there are none.
        """
        state = self._state
        if not state.get("training.steps", [0])[0]:
            return None
        late = state["training.late_steps"][0]
        weights = state["training.late_total"] / late if late else state["training.weights"]
        return self._encoded(weights, for_use(self._terms, self._shares()))

    def _shares(self) -> torch.Tensor:
        return torch.from_numpy(self._statistics.shares())

    def _start(self) -> None:
        if isinstance(self._network, Head):
            fit_inputs(self._network, self._pool, self._statistics.feature_sum())
        self._network.load_state_dict(for_training(self._terms, self._shares()), strict=False)
        weights = parameters_to_vector(self._network.parameters()).detach().double().numpy()
        self._state |= {f"training.{name}": fixed.double().numpy() for name, fixed in self._network.named_buffers()}
        self._state |= {
            "training.weights": weights,
            "training.velocity": np.zeros_like(weights),
            "training.steps": np.zeros(1),
            "training.late_total": np.zeros_like(weights),
            "training.late_steps": np.zeros(1),
        }

    def _step(self) -> float:
        """What multiplies a sum. The batch size in it is the expected one, from the noisy count."""
        stage, kind = self._stage, self._terms.model.kind
        batch = stage.sampling_rate * self._statistics.patients()
        if self._terms.optimiser.learning_rate is not None:
            return self._terms.optimiser.learning_rate / batch
        for_noise = _WANDER[kind] / (stage.noise_multiplier * math.sqrt(stage.rounds))
        gain = self._terms.model.gain if isinstance(self._terms.model, TunedSpec) else 1
        return min(for_noise, _LONGEST_STEP[kind] / batch) / stage.bound / gain

    def _encoded(self, weights: NDArray[np.float64], changes: dict[str, torch.Tensor] | None = None) -> bytes:
        vector_to_parameters(torch.from_numpy(weights).float(), self._network.parameters())
        for name, fixed in self._network.named_buffers():
            fixed.copy_(torch.from_numpy(self._state[f"training.{name}"]))
        self._network.load_state_dict(changes or {}, strict=False)
        return weights_of(self._network)
