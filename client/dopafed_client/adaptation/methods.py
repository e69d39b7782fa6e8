"""The ways to make a hospital's own models: a head on an example's features, or one on each pixel's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from dopafed_client.adaptation import outlines
from dopafed_client.adaptation.examples import examples_of, read_examples
from dopafed_client.adaptation.heads import own_heads
from dopafed_common.models.classifier import Classifier
from dopafed_common.tasks.task import Outcomes


class OwnModel(Protocol):
    @property
    def weight_of_shared(self) -> float: ...

    def outcomes(self, examples: Any) -> Outcomes: ...

    def saved(self) -> Classifier: ...


@dataclass(frozen=True)
class Method:
    """Its examples have `targets`, `wanted` and `patients`, and are otherwise its own."""

    read: Callable[..., Any]
    of_inputs: Callable[..., Any]
    fit: Callable[..., dict[str, OwnModel]]
    """It gives each of alone, shared and adapted."""


_HEADS = Method(read_examples, examples_of, own_heads)
_OUTLINES = Method(outlines.read_examples, outlines.examples_of, outlines.own_outliners)


def method_for(model: Classifier) -> Method:
    return _OUTLINES if model.spec.outlines else _HEADS
