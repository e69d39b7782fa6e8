"""A hospital's own heads, and the shared model beside them."""

from dataclasses import dataclass
from typing import Any

import torch

from dopafed_client.adaptation.examples import Examples
from dopafed_client.adaptation.fitting import DEFAULT_RECIPE, OwnHead, Recipe, fit_heads
from dopafed_common.models.adapted import Adapted
from dopafed_common.models.classifier import Classifier
from dopafed_common.models.networks import weights_of
from dopafed_common.models.spec import AdaptedSpec
from dopafed_common.tasks.task import Outcomes


@dataclass(frozen=True)
class _WithHead:
    shared: Classifier
    head: OwnHead

    @property
    def weight_of_shared(self) -> float:
        return self.head.weight_of_shared

    def outcomes(self, examples: Examples) -> Outcomes:
        return self.shared.task.probabilities(self.head.logits(examples)).numpy()

    @torch.no_grad()
    def saved(self) -> Classifier:
        shared = self.shared
        assert not isinstance(shared.spec, AdaptedSpec)
        spec = AdaptedSpec.on(shared.spec)
        network = Adapted(spec, len(shared.classes), shared.network, shared.machine)
        network.weight_of_shared.fill_(self.head.weight_of_shared)
        network.linear.weight.copy_(self.head.weight)
        network.linear.bias.copy_(self.head.bias)
        own = Classifier(spec, shared.classes, weights_of(network), shared.machine)
        own.domain = shared.domain
        return own


def own_heads(shared: Classifier, training: Examples, recipe: Recipe = DEFAULT_RECIPE) -> dict[str, Any]:
    alone, adapted = fit_heads(shared.task, training, shared.spec.balanced, recipe)
    nothing = OwnHead(1.0, torch.zeros_like(alone.weight), torch.zeros_like(alone.bias))
    heads = {"alone": alone, "shared": nothing, "adapted": adapted}
    return {name: _WithHead(shared, head) for name, head in heads.items()}
