"""A small backbone with random weights for each architecture that is allowed."""

import dataclasses
import json

import torch
import transformers

_SMALL = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
_OWN = {
    "cvt": {"embed_dim": [8, 12, 24], "depth": [1, 2, 3]},
    "bit": {"hidden_sizes": [32] * 4, "embedding_size": 8, "num_groups": 2},
    "efficientnet": {"width_coefficient": 0.1, "depth_coefficient": 0.2, "hidden_dim": 128},
    "levit": {"hidden_sizes": [32] * 3, "num_attention_heads": [2] * 3},
    "mobilenet_v1": {"depth_multiplier": 0.1},
    "mobilenet_v2": {"depth_multiplier": 0.1},
    "mobilevit": {"hidden_sizes": [8] * 3, "neck_hidden_sizes": [8] * 7},
    "mobilevitv2": {"width_multiplier": 0.1, "n_attn_blocks": [1] * 3},
    "vitdet": {"pretrain_image_size": 96},
    "regnet": {"groups_width": 8},
}
SIZE = 96


def write_backbone(kind, folder, **changes):
    """Every rate of dropout is a half, so that randomness would show."""
    default = transformers.AutoConfig.for_model(kind)
    given = {field.name: getattr(default, field.name, None) for field in dataclasses.fields(default)}
    settings = {key: 0.5 for key, value in given.items() if "drop" in key and isinstance(value, float)}
    settings |= _SMALL if "num_hidden_layers" in given else {}
    settings |= {key: [each] * len(given[key]) for key, each in (("depths", 2), ("hidden_sizes", 40)) if key in given}
    settings |= {"embed_dim": 12, "window_size": 2} if "swin" in kind else {}
    settings |= {"embed_dim": 8} if kind in ("focalnet", "hiera") else {}
    if "image_size" in given:
        settings["image_size"] = SIZE if isinstance(given["image_size"], int) else [SIZE, SIZE]
    if given.get("patch_size") == 14:
        settings["patch_size"] = 16
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **settings | _OWN.get(kind, {}) | changes)
    model = transformers.AutoModel.from_config(config)
    norms = [layer for layer in model.modules() if isinstance(layer, torch.nn.BatchNorm1d | torch.nn.BatchNorm2d)]
    for layer in norms:  # With their first weights, some networks give the same features for every image.
        layer.reset_parameters()
        layer.momentum = 1.0
    if norms:
        with torch.no_grad():
            model(4 * torch.rand(16, 3, SIZE, SIZE) - 2)
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.5] * 3, "image_std": [0.25] * 3}))
    return folder
