"""What a backbone gives for some images, and how its last layer is read out as one vector.

Every kind of backbone is a `Network` that gives `States`. For each of transformers' architectures, a readout makes
those from the model and its output. It pools two parts, one of which is the vector that the architecture's authors put
a classifier on. Nothing here imports torch, so that a backbone's settings can be checked without it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    from torch import Tensor

MAX_NUMBERS = 2 * 10**9
"""The most weights that a network of any kind may have."""


@dataclass(frozen=True)
class Layout:
    """Where a layer has its patches. A layer is images × tokens × width, or a map: images × width × rows × columns."""

    before: int = 0
    """How many class tokens and registers come first."""
    after: int = 0

    def patches(self, layer: "Tensor") -> "Tensor":
        """Return a layer's patches, as images × patches × width."""
        if layer.dim() == 4:
            return layer.flatten(2).transpose(1, 2)
        return layer[:, self.before : layer.shape[1] - self.after]

    def as_map(self, layer: "Tensor") -> "Tensor":
        """Return a layer's patches, as images × width × rows × columns."""
        if layer.dim() == 4:
            return layer
        return _square(self.patches(layer))

    def mean(self, layer: "Tensor") -> "Tensor":
        """Return the mean patch, as images × width."""
        if layer.dim() == 4:
            return layer.mean(dim=(2, 3))
        return self.patches(layer).mean(dim=1)

    def maximum(self, layer: "Tensor") -> "Tensor":
        """Return the maximum over the patches, as images × width."""
        if layer.dim() == 4:
            return layer.amax(dim=(2, 3))
        return self.patches(layer).amax(dim=1)


def _square(patches: "Tensor") -> "Tensor":
    side = math.isqrt(patches.shape[1])
    return patches.transpose(1, 2).unflatten(2, (side, side))


class States(NamedTuple):
    """What a backbone gives for some images, before it is made into features or tokens."""

    pooled: Sequence["Tensor"]
    """The parts of the features, each images × width: as a rule, a summary of the image and then its mean patch."""
    last: "Tensor | None"
    """The last layer, unless the network gives only a vector."""
    layout: Layout
    inner: Sequence["Tensor"] | None = None
    """The input of the first block or stage and the output of each, if they were asked for and can be had."""


def maximum_and_mean(last: "Tensor", inner: Sequence["Tensor"] | None = None) -> States:
    """Return the states of a network whose layers hold nothing but patches."""
    layout = Layout()
    return States((layout.maximum(last), layout.mean(last)), last, layout, inner)


class PlainBlocks(NamedTuple):
    """Transformer blocks that take any number of tokens, since the positions were added before the first of them."""

    blocks: Any
    layout: Layout


class Network(Protocol):
    """A loaded backbone of any kind."""

    model: Any
    """The torch module. A study that tunes it lists weights by their names in this."""

    def states(self, scaled: "Tensor", with_inner: bool) -> States:
        """Return the states of scaled images, which are images × 3 × size × size."""

    def plain_blocks(self) -> PlainBlocks | None:
        """Return the blocks if they take any number of tokens, which merging patches needs."""


Readout = Callable[[Any, Any], States]


@dataclass(frozen=True)
class LastNorm:
    """A normalisation that transformers keeps with the classifier. It becomes the model's `last_norm`."""

    name: str
    """Its name in the weights file. If the file lacks it, it neither scales nor shifts."""
    build: Callable[[Any, Any], Any]
    """Makes the layer, given `torch.nn` and the model."""


class _OneClassToken(Layout):
    def as_map(self, layer: "Tensor") -> "Tensor":
        """Saved models rely on this also for architectures that have no class token, or more than one."""
        if layer.dim() == 4:
            return layer
        return _square(layer[:, -(math.isqrt(layer.shape[1] - self.before + 1) ** 2) :])


class _ClassTokenInSomeLayers(Layout):
    def patches(self, layer: "Tensor") -> "Tensor":
        return layer[:, -(math.isqrt(layer.shape[1]) ** 2) :]


def plain(model: Any, output: Any) -> States:
    """Read out a class token that only registers follow, or a map. A pin without a kind always does this."""
    last = output.last_hidden_state.float()
    layout = _OneClassToken(1 + getattr(model.config, "num_register_tokens", 0))
    if last.dim() == 4:
        return _beside_the_mean(layout.maximum(last), last, layout)
    return _with_class_token(last, layout)


def no_class_token(model: Any, output: Any) -> States:
    """Read out the maximum and the mean of the patches."""
    return maximum_and_mean(output.last_hidden_state)


def attention_pool(model: Any, output: Any) -> States:
    """Read out the attention pool, if the network has one."""
    if output.pooler_output is None:
        return no_class_token(model, output)
    return _beside_the_mean(output.pooler_output, output.last_hidden_state, Layout())


def clip(model: Any, output: Any) -> States:
    """Read out the class token before its projection towards the text, where CLIP's authors put a linear head."""
    return _with_class_token(model.post_layernorm(output.last_hidden_state), Layout(1))


def deit(model: Any, output: Any) -> States:
    """Read out the class token, which a distillation token follows."""
    return _with_class_token(output.last_hidden_state, Layout(2))


def pixio(model: Any, output: Any) -> States:
    """Read out the mean of the class tokens."""
    return _beside_the_mean(output.pooler_output, output.last_hidden_state, Layout(model.config.n_cls_tokens))


def pvt(model: Any, output: Any) -> States:
    """Read out the class token, which only the last stage has."""
    return _with_class_token(output.last_hidden_state, _ClassTokenInSomeLayers())


def yolos(model: Any, output: Any) -> States:
    """Read out the class token. Detection tokens follow the patches."""
    return _with_class_token(output.last_hidden_state, Layout(1, model.config.num_detection_tokens))


def beit(model: Any, output: Any) -> States:
    """Read out the class token and the mean patch, after the pooler's norm if the network pools by the mean."""
    states = _with_class_token(output.last_hidden_state, Layout(1))
    if model.config.use_mean_pooling:
        return normalised_after_pooling(states, model.last_norm)
    return states


def convnext(model: Any, output: Any) -> States:
    """Read out the maximum and the mean, each after the network's own last norm."""
    return normalised_after_pooling(no_class_token(model, output), model.layernorm)


def hiera(model: Any, output: Any) -> States:
    """Read out the maximum and the mean, each after the pooler's norm."""
    return normalised_after_pooling(no_class_token(model, output), model.last_norm)


def cvt(model: Any, output: Any) -> States:
    """Read out the class token if the last stage has one, and otherwise the maximum."""
    last = _by_patch(model.last_norm, output.last_hidden_state)
    if not model.config.cls_token[-1]:
        return maximum_and_mean(last)
    return _beside_the_mean(model.last_norm(output.cls_token_value[:, 0]), last, Layout())


def normalised_map(model: Any, output: Any) -> States:
    """Read out the maximum and the mean of the map after the last norm."""
    return maximum_and_mean(model.last_norm(output.last_hidden_state))


def normalised_after_pooling(states: States, norm: Any) -> States:
    """Return the states after a norm. Each patch gets it too, so that tokens are on the scale of the features."""
    assert states.last is not None
    return states._replace(pooled=[norm(part) for part in states.pooled], last=_by_patch(norm, states.last))


def _by_patch(norm: Any, layer: "Tensor") -> "Tensor":
    if layer.dim() == 4:
        return norm(layer.movedim(1, 3)).movedim(3, 1)
    return norm(layer)


def _with_class_token(last: "Tensor", layout: Layout) -> States:
    return _beside_the_mean(last[:, 0], last, layout)


def _beside_the_mean(summary: "Tensor", last: "Tensor", layout: Layout) -> States:
    return States((summary, layout.mean(last)), last, layout)


BEIT_NORM = LastNorm("pooler.layernorm", lambda nn, it: nn.LayerNorm(it.config.hidden_size, it.config.layer_norm_eps))
HIERA_NORM = LastNorm("pooler.layernorm", lambda nn, it: nn.LayerNorm(it.num_features, it.config.layer_norm_eps))
CVT_NORM = LastNorm("layernorm", lambda nn, it: nn.LayerNorm(it.config.embed_dim[-1]))
POOLFORMER_NORM = LastNorm("norm", lambda nn, it: nn.GroupNorm(1, it.config.hidden_sizes[-1]))
SWIFTFORMER_NORM = LastNorm("norm", lambda nn, it: nn.BatchNorm2d(it.config.embed_dims[-1], it.config.batch_norm_eps))
