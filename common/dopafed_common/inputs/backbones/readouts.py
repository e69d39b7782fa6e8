"""How the authors of each of transformers' architectures get from its last layer to one vector.

A readout takes the model and its output. One of the two parts that it pools is the authors' own vector.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from dopafed_common.inputs.backbones.states import Layout, States, maximum_and_mean, square

if TYPE_CHECKING:
    from torch import Tensor

Readout = Callable[[Any, Any], States]


@dataclass(frozen=True)
class LastNorm:
    """A normalisation that transformers keeps with the classifier. It becomes the model's `last_norm`."""

    name: str
    """In the weights file. If the file lacks it, it neither scales nor shifts."""
    build: Callable[[Any, Any], Any]
    """It takes `torch.nn` and the model."""


class _OneClassToken(Layout):
    def as_map(self, layer: "Tensor") -> "Tensor":
        """Saved models rely on this also for architectures that have no class token, or more than one."""
        if layer.dim() == 4:
            return layer
        return square(layer[:, -(math.isqrt(layer.shape[1] - self.before + 1) ** 2) :])


class _ClassTokenInSomeLayers(Layout):
    def patches(self, layer: "Tensor") -> "Tensor":
        return layer[:, -(math.isqrt(layer.shape[1]) ** 2) :]


def plain(model: Any, output: Any) -> States:
    """A class token that only registers follow, or a map. A pin without a kind reads every architecture so."""
    last, layout = output.last_hidden_state.float(), _OneClassToken(1 + getattr(model.config, "num_register_tokens", 0))
    return _beside_the_mean(layout.maximum(last) if last.dim() == 4 else last[:, 0], last, layout)


def no_class_token(model: Any, output: Any) -> States:
    return maximum_and_mean(output.last_hidden_state)


def attention_pool(model: Any, output: Any) -> States:
    if output.pooler_output is None:
        return no_class_token(model, output)
    return _beside_the_mean(output.pooler_output, output.last_hidden_state, Layout())


def clip(model: Any, output: Any) -> States:
    """The class token before its projection towards the text, which is what CLIP's authors put a linear head on."""
    return _with_class_token(model.post_layernorm(output.last_hidden_state), Layout(1))


def deit(model: Any, output: Any) -> States:
    return _with_class_token(output.last_hidden_state, Layout(2))


def pixio(model: Any, output: Any) -> States:
    return _beside_the_mean(output.pooler_output, output.last_hidden_state, Layout(model.config.n_cls_tokens))


def pvt(model: Any, output: Any) -> States:
    return _with_class_token(output.last_hidden_state, _ClassTokenInSomeLayers())


def yolos(model: Any, output: Any) -> States:
    return _with_class_token(output.last_hidden_state, Layout(1, model.config.num_detection_tokens))


def beit(model: Any, output: Any) -> States:
    states = _with_class_token(output.last_hidden_state, Layout(1))
    return normalised_after_pooling(states, model.last_norm) if model.config.use_mean_pooling else states


def convnext(model: Any, output: Any) -> States:
    return normalised_after_pooling(no_class_token(model, output), model.layernorm)


def hiera(model: Any, output: Any) -> States:
    return normalised_after_pooling(no_class_token(model, output), model.last_norm)


def cvt(model: Any, output: Any) -> States:
    last = _by_patch(model.last_norm, output.last_hidden_state)
    if not model.config.cls_token[-1]:
        return maximum_and_mean(last)
    return _beside_the_mean(model.last_norm(output.cls_token_value[:, 0]), last, Layout())


def normalised_map(model: Any, output: Any) -> States:
    return maximum_and_mean(model.last_norm(output.last_hidden_state))


def normalised_after_pooling(states: States, norm: Any) -> States:
    """Each patch is normalised too, so that tokens are on the scale of the features."""
    assert states.last is not None
    return states._replace(pooled=[norm(part) for part in states.pooled], last=_by_patch(norm, states.last))


def _by_patch(norm: Any, layer: "Tensor") -> "Tensor":
    return norm(layer.movedim(1, 3)).movedim(3, 1) if layer.dim() == 4 else norm(layer)


def _with_class_token(last: "Tensor", layout: Layout) -> States:
    return _beside_the_mean(last[:, 0], last, layout)


def _beside_the_mean(summary: "Tensor", last: "Tensor", layout: Layout) -> States:
    return States((summary, layout.mean(last)), last, layout)


BEIT_NORM = LastNorm("pooler.layernorm", lambda nn, it: nn.LayerNorm(it.config.hidden_size, it.config.layer_norm_eps))
HIERA_NORM = LastNorm("pooler.layernorm", lambda nn, it: nn.LayerNorm(it.num_features, it.config.layer_norm_eps))
CVT_NORM = LastNorm("layernorm", lambda nn, it: nn.LayerNorm(it.config.embed_dim[-1]))
POOLFORMER_NORM = LastNorm("norm", lambda nn, it: nn.GroupNorm(1, it.config.hidden_sizes[-1]))
SWIFTFORMER_NORM = LastNorm("norm", lambda nn, it: nn.BatchNorm2d(it.config.embed_dims[-1], it.config.batch_norm_eps))
