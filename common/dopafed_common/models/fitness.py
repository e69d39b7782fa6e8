"""Trying a backbone on random images for layers that cannot be trained privately."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from dopafed_common.errors import UserError
from dopafed_common.models.backbone import Embedding

_Outputs = list[tuple[str, list[Tensor]]]


def require_fit(embedding: Embedding, name: str, image_size: int) -> None:
    """The images come from no patient, so a refusal tells nothing of them."""
    try:
        flaw = _flaw(embedding, image_size)
    except Exception as error:  # An unsuitable model can fail anywhere in transformers.
        raise UserError(f"{name} cannot be trained on images of {image_size} pixels: {error!r:.300}") from None
    if flaw:
        layer, words = flaw
        kind = type(embedding.model.get_submodule(layer)).__name__
        raise UserError(
            f"{name} cannot be trained privately: its layer {layer or 'at the top'} ({kind}) {words}. "
            "Choose another backbone."
        )


def _flaw(embedding: Embedding, size: int) -> tuple[str, str] | None:
    first, second, third = torch.rand((3, 1, 3, size, size), generator=torch.Generator().manual_seed(0))
    pair, other_pair = torch.cat([first, second]), torch.cat([first, third * third])
    once, remembered = _outputs(embedding, pair), _state(embedding.model)
    again, beside_another = _outputs(embedding, pair), _outputs(embedding, other_pair)
    if (layer := _first_change(remembered, _state(embedding.model))) is not None:
        return layer, "remembers the images that it has seen, so one patient would change another's gradient"
    if (layer := _first_change(once, again)) is not None:
        return layer, "gives random results"
    if not torch.allclose(once[-1][1][0][0], beside_another[-1][1][0][0], rtol=1e-4, atol=1e-6):
        layer = _first_change(_of_first_image(once), _of_first_image(beside_another))
        return layer or "", "mixes the images of a batch"
    for layer, module in embedding.model.named_modules():
        if any(tensor.grad_fn for tensor in _own_tensors(module)):
            return layer, "keeps results from one image to the next, so it would not follow its weights"
    return None


def _outputs(embedding: Embedding, pixels: Tensor) -> _Outputs:
    """Of each layer, in the order in which they finish."""
    outputs: _Outputs = []
    with ExitStack() as hooks:
        for name, module in embedding.model.named_modules():

            def keep(_: nn.Module, __: Any, output: Any, name: str = name) -> None:
                outputs.append((name, [tensor.detach().clone() for tensor in _tensors(output)]))

            hooks.enter_context(module.register_forward_hook(keep))
        embedding(pixels)
    return outputs


def _of_first_image(outputs: _Outputs) -> _Outputs:
    return [(name, [tensor[0] for tensor in tensors if tensor.shape[:1] == (2,)]) for name, tensors in outputs]


def _state(model: nn.Module) -> _Outputs:
    return [(name, [t.detach().clone() for t in _own_tensors(module)]) for name, module in model.named_modules()]


def _own_tensors(module: nn.Module) -> Iterator[Tensor]:
    """Its buffers, and whatever else it holds beside its weights."""
    return _tensors({key: value for key, value in vars(module).items() if key != "_parameters"})


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _tensors(part)


def _first_change(before: _Outputs, after: _Outputs) -> str | None:
    for (name, old), (_, new) in zip(before, after, strict=False):
        if len(old) != len(new) or not all(map(torch.equal, old, new)):
            return name
    return None
