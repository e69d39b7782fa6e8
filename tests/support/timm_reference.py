"""Tiny networks in timm's layout, and what timm itself computes with them.

    python tests/support/timm_reference.py

With timm installed, that writes timm_reference.json again. The file holds the shapes of timm's tensors and its outputs.
The weights follow from the tensors' names, so the tests need no timm.
"""

import json
import zlib
from pathlib import Path

import numpy as np
import torch

FILE = Path(__file__).with_suffix(".json")
_VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 12, "num_heads": 2, "depth": 2, "dynamic_img_size": True}
_RESNET = {"layers": (2, 1, 1, 1), "channels": (2, 2, 2, 2)}
ARGUMENTS = {
    "vit_tiny_patch16_224": _VIT,
    "vit_small_patch16_224": _VIT | {"global_pool": "avg"},
    "deit3_small_patch16_224": _VIT,
    "vit_giant_patch14_reg4_dinov2": _VIT,
    "vit_base_patch32_clip_224": _VIT,
    "vit_base_patch32_clip_quickgelu_224": _VIT,
    "resnet18": _RESNET,
    "resnet50d": _RESNET | {"stem_width": 4},
    "resnext50_32x4d": _RESNET | {"cardinality": 2, "base_width": 64},
}
SIZES = (32, 56)
"""The size that the ViTs' positions are for, and one for which they are resized."""


def seeded(name, shape):
    """Return numbers that follow from a tensor's name, on a scale at which every layer affects the output."""
    values = np.random.RandomState(zlib.crc32(name.encode())).normal(size=shape)
    if name.endswith("running_var"):
        values = 0.5 + np.abs(values)
    elif name.endswith("weight") and len(shape) > 1:
        values /= np.sqrt(values[0].size)
    elif name.endswith("weight"):
        values = 1 + values / 4
    return torch.tensor(values, dtype=torch.float32)


def image(size):
    return seeded("image", (1, 3, size, size))


@torch.no_grad()
def _reference(architecture):
    import timm

    model = timm.create_model(architecture, num_classes=0, **ARGUMENTS[architecture]).eval()
    shapes = {name: list(tensor.shape) for name, tensor in model.state_dict().items() if tensor.is_floating_point()}
    model.load_state_dict({name: seeded(name, shape) for name, shape in shapes.items()}, strict=False)
    outputs = [model(image(size))[0].double().round(decimals=6).tolist() for size in SIZES]
    return {"timm": timm.__version__, "outputs": outputs, "shapes": shapes}


if __name__ == "__main__":
    lines = [f'"{name}": {json.dumps(_reference(name), separators=(",", ":"))}' for name in ARGUMENTS]
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
