"""A hospital's three models: the one that it trains alone, the shared one, and the shared one adapted.

An `Adapter` stands between a kind of model and `fitting`. It reads examples, states the problem, and turns a fitted
head into outcomes to score and into a model to save. `own_models` scores all three for each hospital of a simulation.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from dopafed_client.adaptation.fitting import (
    DEFAULT_RECIPE,
    MIN_PATIENTS,
    PIXEL_RECIPE,
    ExampleProblem,
    Examples,
    OwnHead,
    PixelProblem,
    Problem,
    Recipe,
    SharedScoreProblem,
    fit_heads,
)
from dopafed_common.data.categories import Target
from dopafed_common.data.records import Source
from dopafed_common.display import EMBEDDING, Progress, silent
from dopafed_common.inputs.covariates import Slots, split
from dopafed_common.inputs.reader import InputReader
from dopafed_common.inputs.summaries import joined
from dopafed_common.models.classifier import Classifier
from dopafed_common.models.model import weights_of
from dopafed_common.models.networks import Adapted
from dopafed_common.models.segmentation_spec import SegmentationSpec
from dopafed_common.models.segmenter import Segmenter
from dopafed_common.models.spec import AdaptedSpec
from dopafed_common.reports.adaptation import MODELS, HospitalScores, OwnModels
from dopafed_common.tasks.task import Outcomes

_EXAMPLES_AT_ONCE = 256

Labels = Sequence[Target | list[int]]


class Adapter(ABC):
    """Makes a hospital's own models from one shared model."""

    recipe = DEFAULT_RECIPE

    def __init__(self, shared: Classifier) -> None:
        assert not isinstance(shared.spec, AdaptedSpec)
        self.shared = shared
        self.spec = AdaptedSpec.on(shared.spec)
        self._width = shared.task.objective.outputs(len(shared.classes))

    def examples(self, inputs: Any, fixed_inputs: Any, labels: Labels, patients: NDArray[np.intp]) -> Examples:
        """Return examples from the shared model's inputs, and from the inputs of its backbone before any tuning."""
        return self._labelled(*self._outputs(inputs, fixed_inputs), labels, patients)

    def read(
        self,
        paths: Sequence[Source],
        labels: Labels,
        patients: NDArray[np.intp],
        *,
        quick: bool,
        private: bool = True,
        progress: Progress = silent,
    ) -> Examples:
        """Return examples from files. As at a node, those that train are read `quick`, and those to score are not.

        `quick` and `private` also decide whether what a node has embedded is found in the cache.
        """
        return self._labelled(*self._read(paths, quick, private, progress), labels, patients)

    def fit(self, training: Examples, recipe: Recipe | None = None) -> dict[str, OwnHead]:
        """Return the heads of the models alone, shared and adapted."""
        recipe = recipe or self.recipe
        alone, adapted = fit_heads(self._problem(training, recipe), recipe)
        shared = OwnHead(1.0, torch.zeros_like(alone.weight), torch.zeros_like(alone.bias))
        return {"alone": alone, "shared": shared, "adapted": adapted}

    def saved(self, head: OwnHead) -> Classifier:
        """Return the model with this head, which is marked as not private."""
        model = Classifier(self.spec, self.shared.classes, weights_of(self._network(head)), self.shared.machine)
        model.domain = self.shared.domain
        return model

    @abstractmethod
    def outcomes(self, heads: Sequence[OwnHead], examples: Examples, *, in_full: bool) -> list[Outcomes]:
        """Return what the task needs to score each head's model. Unless `in_full`, only the main measure is needed."""

    @abstractmethod
    def _outputs(self, inputs: Any, fixed_inputs: Any) -> tuple[Any, Tensor]:
        """Return the examples' features and shared logits."""

    @abstractmethod
    def _read(self, paths: Sequence[Source], quick: bool, private: bool, progress: Progress) -> tuple[Any, Tensor]:
        """Return the same from files."""

    @abstractmethod
    def _problem(self, training: Examples, recipe: Recipe) -> Problem: ...

    @abstractmethod
    def _network(self, head: OwnHead) -> nn.Module: ...

    def _labelled(self, features: Any, logits: Tensor, labels: Labels, patients: NDArray[np.intp]) -> Examples:
        targets = np.array(
            [self.shared.task.objective.output_targets(label, self._width) for label in np.asarray(labels)]
        )
        return Examples(features, logits, np.asarray(labels), targets, patients)


class _ExampleAdapter(Adapter):
    """The head takes a summary of each example's fixed features, beside the shared network."""

    def outcomes(self, heads: Sequence[OwnHead], examples: Examples, *, in_full: bool) -> list[Outcomes]:
        return [self.shared.task.predictor.probabilities(head.logits(examples)).numpy() for head in heads]

    @torch.no_grad()
    def _outputs(self, inputs: Any, fixed_inputs: Any) -> tuple[Tensor, Tensor]:
        kind = self.spec.fixed_input
        summary, slots, features = kind.summary(), Slots.of(kind.covariates), []
        for batch in kind.batches(fixed_inputs, _EXAMPLES_AT_ONCE):
            images, shares = split(batch, len(kind.covariates))
            features.append(joined(summary(images), shares, slots))
        return torch.cat(features), self.shared.logits(inputs).nan_to_num(0, 0, 0)

    def _read(self, paths: Sequence[Source], quick: bool, private: bool, progress: Progress) -> tuple[Tensor, Tensor]:
        """Read a part at a time, since the inputs may be pixels."""
        kinds = self.spec.input, self.spec.fixed_input
        readers = {kind: InputReader(kind, self.shared.machine, quick=quick) for kind in set(kinds)}
        outputs = []
        for start in range(0, len(paths), _EXAMPLES_AT_ONCE):

            def shown(_: str, done: int, __: int, start: int = start) -> None:
                progress(EMBEDDING, start + done, len(paths))

            part = paths[start : start + _EXAMPLES_AT_ONCE]
            inputs = {kind: reader.read(part, private=private, progress=shown) for kind, reader in readers.items()}
            outputs.append(self._outputs(*(inputs[kind] for kind in kinds)))
        features, logits = zip(*outputs, strict=True)
        return torch.cat(features), torch.cat(logits)

    def _problem(self, training: Examples, recipe: Recipe) -> Problem:
        problem = SharedScoreProblem if self.shared.task.objective.shares_score else ExampleProblem
        return problem(self.shared.task, training, self.spec.balanced, recipe, self.spec.fixed_input.covariates)

    @torch.no_grad()
    def _network(self, head: OwnHead) -> Adapted:
        network = Adapted(self.spec, self._width, self.shared.network, self.shared.machine)
        network.weight_of_shared.fill_(head.weight_of_shared)
        network.linear.weight.copy_(head.weight)
        network.linear.bias.copy_(head.bias)
        return network


class _PixelAdapter(Adapter):
    """The shared network is itself linear in each pixel's features, so the head is added to its weights."""

    recipe = PIXEL_RECIPE

    def __init__(self, shared: Classifier, segmenter: SegmentationSpec) -> None:
        super().__init__(shared)
        self._segmenter = segmenter
        self._shared_weight = shared.network.projected(shared.network.linear.weight.detach())

    def outcomes(self, heads: Sequence[OwnHead], examples: Examples, *, in_full: bool) -> list[Outcomes]:
        networks = list(map(self._network, heads))
        return networks[0].outcomes_of_each(examples.features, networks, with_surfaces=in_full)

    def _outputs(self, inputs: Any, fixed_inputs: Any) -> tuple[Any, Tensor]:
        return inputs, torch.zeros(len(inputs), 0)

    def _read(self, paths: Sequence[Source], quick: bool, private: bool, progress: Progress) -> tuple[Any, Tensor]:
        reader = InputReader(self.spec.input if quick else self.spec.scored_input, self.shared.machine, quick=quick)
        return self._outputs(reader.read(paths, private=private, progress=progress), None)

    def _problem(self, training: Examples, recipe: Recipe) -> Problem:
        return PixelProblem(self._segmenter, self._uncentred(), training, self._shared_weight)

    @torch.no_grad()
    def _network(self, head: OwnHead) -> Segmenter:
        network = self._uncentred()
        network.linear.weight.copy_(head.weight_of_shared * self._shared_weight + head.weight)
        return network

    def _uncentred(self) -> Segmenter:
        """Return a copy of the shared network with the features that the study chose, and without its mean token."""
        network: Segmenter = copy.deepcopy(self.shared.network)
        network.direction.zero_()
        return network


def adapter_for(shared: Classifier) -> Adapter:
    """Return the adapter for this model."""
    segmenter = shared.spec.segmenter
    return _PixelAdapter(shared, segmenter) if segmenter else _ExampleAdapter(shared)


def own_models(
    shared: Classifier,
    hospitals: Iterable[tuple[str, Examples]],
    test: Examples,
    owners: Mapping[str, NDArray[np.bool_]] | None,
    recipe: Recipe | None = None,
) -> OwnModels | None:
    """Score the three models of each hospital that has enough patients, or return None if there is no such hospital.

    `owners` marks each hospital's own test examples, if the data says whose they are. Its models are then scored on
    those, and apart from them on all the others. Otherwise all test examples count, and if each has one class they are
    weighted to the hospital's own mix of classes.
    """
    task, adapter = shared.task, adapter_for(shared)
    measure = task.metrics.main_measure(shared.spec.balanced)
    is_reweighted = not owners and task.objective.link == "softmax"
    heads: dict[tuple[str, str], OwnHead] = {}
    sizes, weights = {}, {}
    for name, training in hospitals:
        if len(np.unique(training.patients)) < MIN_PATIENTS:
            continue
        heads |= {(name, model): head for model, head in adapter.fit(training, recipe).items()}
        sizes[name] = len(training)
        weights[name] = owners[name].astype(float) if owners else np.ones(len(test))
        if is_reweighted:
            weights[name] = test.targets @ (training.targets.sum(axis=0) / np.maximum(test.targets.sum(axis=0), 1))
    if not heads:
        return None
    outcomes = dict(zip(heads, adapter.outcomes(list(heads.values()), test, in_full=False), strict=True))

    def scored(name: str, weighting: NDArray[np.float64]) -> dict[str, HospitalScores]:
        scores = {}
        for model in MODELS:
            (value,) = task.metrics.weighted_scores(outcomes[name, model], test.labels, weighting[None])[measure]
            scores[model] = round(float(value), 6)
        return {name: HospitalScores(images=sizes[name], **scores)} if np.isfinite(list(scores.values())).all() else {}

    found: dict[str, HospitalScores] = {}
    away: dict[str, HospitalScores] = {}
    for name, weighting in weights.items():
        found |= scored(name, weighting)
        if owners:
            away |= scored(name, 1 - weighting)
    source = "its own test images" if owners else "the test images"
    if is_reweighted:
        source += ", weighted to its own mix of classes"
    return OwnModels(measure=measure, scored_on=source, hospitals=found, away=away) if found else None
