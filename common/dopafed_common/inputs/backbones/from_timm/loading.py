"""Building one of timm's networks from its checked settings and its weights."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from dopafed_common.inputs.backbones.from_timm.layers import Saved
from dopafed_common.inputs.backbones.from_timm.resnet import ResNet
from dopafed_common.inputs.backbones.from_timm.vit import VisionTransformer
from dopafed_common.inputs.backbones.states import MAX_NUMBERS, PlainBlocks, States

_NETWORKS: dict[str, type[ResNet | VisionTransformer]] = {"resnet": ResNet, "vit": VisionTransformer}
_FOR_OTHER_HEADS = ("fc.", "head.", "mask_token")
_FOR_TRAINING = ".num_batches_tracked"


class TimmNetwork:
    def __init__(self, config: dict[str, Any], path: Path) -> None:
        weights = {
            name: tensor
            for name, tensor in load_file(path).items()
            if not (name.startswith(_FOR_OTHER_HEADS) or name.endswith(_FOR_TRAINING))
        }
        if sum(tensor.numel() for tensor in weights.values()) > MAX_NUMBERS:
            raise ValueError(f"its weights hold more than {MAX_NUMBERS:,} numbers")
        empty = sorted(name for name, tensor in weights.items() if not tensor.numel())
        if empty:
            raise ValueError(f"its tensor {empty[0]} is empty")
        with torch.device("meta"):  # Tensors on this device have a shape and take no memory.
            model = _NETWORKS[config["network"]](Saved(weights), config)
        places = model.state_dict()
        counters = {name: torch.tensor(0) for name in places if name.endswith(_FOR_TRAINING)}
        missing = sorted(places.keys() - weights.keys() - counters.keys())
        if missing:
            raise ValueError(f"its weights lack {missing[0]}")
        # To leave out a layer that timm would run gives wrong features, and nothing would show it.
        unknown = sorted(weights.keys() - places.keys())
        if unknown:
            raise ValueError(f"its weights have a layer that dopafed does not build: {unknown[0]}")
        # They are copied, so that a later change to the file cannot reach the network.
        copies = {name: tensor.to(torch.float32, copy=True) for name, tensor in weights.items()}
        model.load_state_dict(copies | counters, assign=True)
        # In evaluation mode, batch normalisation is a fixed affine layer.
        self.model = model.eval().requires_grad_(False)

    def states(self, scaled: torch.Tensor, with_inner: bool) -> States:
        return self.model(scaled, with_inner)

    def plain_blocks(self) -> PlainBlocks | None:
        return self.model.plain_blocks
