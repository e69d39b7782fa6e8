"""The training stage: one step of gradient descent with momentum for each noisy sum.

The first query sets the model's fixed layers from the statistics. All that a restart needs is in the journal's state,
as float64. The finished model is the mean of the weights in the second half of the rounds, which averages out some
noise.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import normalize
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from dopafed_common.inputs.fixed_features import principal_axes
from dopafed_common.models.model import weights_of
from dopafed_common.models.networks import build, centred
from dopafed_common.models.spec_fields import ParameterGroup
from dopafed_common.privacy.stage import Stage
from dopafed_common.reports.result import Span
from dopafed_common.study.guarantee import noise_of_mean
from dopafed_common.study.terms import Terms
from dopafed_common.tasks.task import Buffers
from dopafed_server.planning.earlier import Checkpoint
from dopafed_server.rounds.journal import State
from dopafed_server.stages.statistics import Statistics

# These are keys in the journal's state.
WEIGHTS, LATE_TOTAL = "training.weights", "training.late_total"
SIGNAL_FOR_UNIT_LENGTH = 12.0
"""Up to this many patients for each unit of the rounds' noise, no inputs are shrunk. bench/survival.py chose it."""


class Training:
    """The aggregator of the training stage. Its query is the model's current weights."""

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
            self._network = build(terms.model, terms.outputs)
        if checkpoint:
            loaded = self._network if terms.start_from else self._network.image_network()
            loaded.load_state_dict(checkpoint.weights, strict=False)
        self._groups = terms.model.parameter_groups(terms.outputs)

    def query(self) -> bytes:
        if WEIGHTS not in self._state:
            self._start()
        progress = 1.0 if self._terms.start_from else self._state["training.steps"][0] / self._stage.rounds
        return self._encoded(self._state[WEIGHTS], progress)

    def max_patients(self, total: NDArray[np.float64], noise: float, hospitals: set[str]) -> float:
        return self._statistics.max_counted(hospitals)

    def absorb(self, number: int, total: NDArray[np.float64], noise_factor: float = 1.0) -> None:
        state = self._state
        state["training.velocity"] = self._terms.optimiser.momentum * state["training.velocity"] + total
        steps = np.repeat(self._steps(noise_factor), [group.size for group in self._groups])
        state[WEIGHTS] -= steps * state["training.velocity"]
        state["training.steps"] += 1
        if number > self._stage.rounds // 2:
            state[LATE_TOTAL] += state[WEIGHTS]
            state["training.late_steps"] += 1

    def final_weights(self) -> bytes | None:
        """Return the mean of the weights in the second half of the rounds, or the last ones if all of those were lost.

        With no complete round there are none.
        """
        state = self._state
        if not state.get("training.steps", [0])[0]:
            return None
        late = state["training.late_steps"][0]
        weights = state[LATE_TOTAL] / late if late else state[WEIGHTS]
        return self._encoded(weights, 1.0, self._statistics.start().final_buffers)

    def _start(self) -> None:
        model = self._terms.model
        if model.centred_features and not self._terms.start_from:
            pool = model.fixed_input.mean_features(self._pool)
            _fit_inputs(self._network.image_network(), pool, self._statistics.feature_sum())
        profile = self._statistics.structure_profile()
        if profile:
            self._network.choose_features(profile)
        histograms = self._statistics.column_histograms()
        if histograms:
            self._network.scale_columns(*histograms, self._statistics.patients(), 1 / self._shrinkage(self._groups[0]))
        self._set(self._statistics.start().buffers)
        weights = parameters_to_vector(self._network.parameters()).detach().double().numpy()
        self._state |= {f"training.{name}": fixed.double().numpy() for name, fixed in self._network.named_buffers()}
        self._state |= {
            WEIGHTS: weights,
            "training.velocity": np.zeros_like(weights),
            "training.steps": np.zeros(1),
            LATE_TOTAL: np.zeros_like(weights),
            "training.late_steps": np.zeros(1),
        }

    def _steps(self, noise_factor: float) -> list[float]:
        """Return each group's factor for a sum. The batch size in it is the expected one, from the noisy count."""
        stage, rate = self._stage, self._terms.optimiser.learning_rate
        batch = stage.sampling_rate * self._statistics.patients()
        if rate is not None:
            return [rate / batch] * len(self._groups)
        noise = noise_factor * stage.noise_multiplier * math.sqrt(stage.rounds)
        scale = self._statistics.start().step_scale / stage.bound
        return [
            scale
            * min(group.noise_drift / noise, self._shrinkage(group) * group.longest_step / (batch * group.part))
            * self._shrinkage(group)
            / group.gradient_scale
            for group in self._groups
        ]

    def _shrinkage(self, group: ParameterGroup) -> float:
        """Return what a group's inputs are divided by.

        Clipping makes a linear model's weights too large. Shorter inputs are clipped less, and leave less signal above
        the noise. So they are made as short as the number of patients allows, and the steps longer to match.
        """
        stage = self._stage
        if self._terms.start_from or self._terms.optimiser.learning_rate is not None:
            return 1.0
        signal = stage.sampling_rate * self._statistics.patients() * group.part
        noise = stage.noise_multiplier * math.sqrt(stage.rounds)
        return min(max(signal / noise / SIGNAL_FOR_UNIT_LENGTH, 1.0), group.max_shrinkage)

    def first_groups_noise(self, history: Sequence[Span]) -> float:
        """Return how far the rounds' noise moves a finished weight of the first group, as a standard deviation.

        This is as if the loss did not pull the weight back, so it errs on the high side.
        """
        spans = [span for span in history if span.stage == self._stage.name and not span.lost]
        rounds = [(span, number) for span in spans for number in range(span.first, span.last + 1)]
        is_late = np.array([number > self._stage.rounds // 2 for _, number in rounds])
        shares = is_late / is_late.sum() if is_late.any() else np.arange(len(rounds)) == len(rounds) - 1
        effect, variance = 0.0, 0.0
        for (span, _), kept in zip(reversed(rounds), shares[::-1].cumsum(), strict=True):
            # A sum goes into its own step, and by the momentum into every later one.
            effect = kept * self._steps(span.noise_factor)[0] + self._terms.optimiser.momentum * effect
            noise = noise_of_mean(self._terms, self._stage, [len(span.hospitals)], [span.noise_factor])
            variance += (effect * noise) ** 2
        return math.sqrt(variance)

    def _encoded(self, weights: NDArray[np.float64], progress: float, changes: Buffers | None = None) -> bytes:
        vector_to_parameters(torch.from_numpy(weights).float(), self._network.parameters())
        for name, fixed in self._network.named_buffers():
            fixed.copy_(torch.from_numpy(self._state[f"training.{name}"]))
        self._network.set_progress(progress)
        if changes:
            self._set(changes)
        return weights_of(self._network)

    def _set(self, buffers: Buffers) -> None:
        self._network.load_state_dict({name: torch.from_numpy(one) for name, one in buffers.items()}, strict=False)


def _fit_inputs(head: Any, pool: NDArray[np.float32], noisy_sum: NDArray[np.float64]) -> None:
    """Set a head's direction and projection from the public features, or from the noisy sum if there are none."""
    features = torch.from_numpy(pool).double()
    direction = normalize(features.sum(dim=0) if len(pool) else torch.from_numpy(noisy_sum), dim=0)
    head.direction.copy_(direction)
    if head.projection is None:
        return
    stds, axes = principal_axes(centred(features, direction).numpy(), len(head.projection))
    # This is half of a whitening. All of it would raise the noise in the weak components too far.
    scales = (stds / max(stds[0], 1e-9)).clip(1e-3) ** -0.5
    head.projection.copy_(torch.from_numpy(axes * scales[:, None]))
