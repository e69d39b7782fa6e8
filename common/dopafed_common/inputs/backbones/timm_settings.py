"""The names of timm's architectures that are allowed, and what each says that its weights do not show."""

import re
from typing import Annotated, Any, Literal

from pydantic import Field

from dopafed_common.errors import UserError
from dopafed_common.inputs.backbones.settings import Scaling, normalisation, require_allowed

_WIDTH_AND_HEADS = {
    "tiny": (192, 3),
    "small": (384, 6),
    "medium": (512, 8),
    "base": (768, 12),
    "large": (1024, 16),
    "huge": (1280, 16),
    "giant": (1408, 16),
    "gigantic": (1664, 16),
}
_SIZE = f"(?P<size>{'|'.join(_WIDTH_AND_HEADS)})"
_VIT = {"network": "vit", "epsilon": 1e-6, "act_layer": None}
# The first pattern that matches the whole name counts.
_ARCHITECTURES: dict[str, dict[str, Any]] = {
    r"vit_giant_patch14(_reg4)?_dinov2": _VIT | {"embed_dim": 1536, "num_heads": 24},
    rf"vit_{_SIZE}_patch14(_reg4)?_dinov2": _VIT,
    rf"(vit|deit|deit3)_{_SIZE}_patch\d\d?_\d\d\d": _VIT,
    rf"vit_{_SIZE}_patch\d\d_clip_\d\d\d": _VIT | {"epsilon": 1e-5},
    rf"vit_{_SIZE}_patch\d\d_clip_quickgelu_\d\d\d": _VIT | {"epsilon": 1e-5, "act_layer": "quick_gelu"},
    r"resnet\d\d\d?[cdst]?|resnext\d\d\d?d?_\d\dx\d\d?d|wide_resnet\d\d\d?_2": {"network": "resnet"},
}
# timm publishes these weights under the architecture with GELU, and notes in its source that they need QuickGELU.
_QUICKGELU_TAGS = {
    "vit_base_patch16_clip_224": ("metaclip_2pt5b", "metaclip_400m", "openai"),
    "vit_base_patch32_clip_224": ("laion400m_e32", "metaclip_2pt5b", "metaclip_400m", "openai"),
    "vit_gigantic_patch14_clip_224": ("metaclip_2pt5b",),
    "vit_huge_patch14_clip_224": ("dfn5b", "metaclip2_worldwide", "metaclip_2pt5b"),
    "vit_huge_patch14_clip_378": ("dfn5b",),
    "vit_large_patch14_clip_224": ("dfn2b", "metaclip_2pt5b", "metaclip_400m", "openai"),
    "vit_large_patch14_clip_336": ("openai",),
}

_SIDE: Any = Annotated[int, Field(ge=1, le=2560)]
_FOR_ANY = {"in_chans": Literal[3], "global_pool": Literal["", "token", "avg"]}
_ARGUMENTS = {
    "resnet": _FOR_ANY,
    "vit": _FOR_ANY
    | {
        "act_layer": Literal["gelu", "quick_gelu", "silu"],
        "embed_dim": Annotated[int, Field(ge=1, le=16384)],
        "img_size": _SIDE | Annotated[list[_SIDE], Field(min_length=2, max_length=2)],
        "num_heads": Annotated[int, Field(ge=1, le=64)],
    },
}
_NOTES = "label_descriptions label_names labels num_classes num_features"
_FOR_TRAINING = "attn_drop_rate drop_path_rate drop_rate patch_drop_rate pos_drop_rate proj_drop_rate weight_init"
_SHOWN_BY_THE_WEIGHTS = """
    class_token depth dynamic_img_size fc_norm final_norm init_values mlp_ratio no_embed_class patch_size pre_norm
    qkv_bias reg_tokens
"""
_DROPPED = frozenset(f"{_NOTES} {_FOR_TRAINING} {_SHOWN_BY_THE_WEIGHTS}".split())
# These keys of `pretrained_cfg` name the weights' origin, or are for resizing.
_DESCRIPTION = """
    classifier crop_mode crop_pct custom_load description first_conv fixed_input_size hf_hub_id interpolation
    label_offset license min_input_size notes num_classes origin_url paper_ids paper_name pool_size tag test_crop_pct
    test_input_size test_pool_size url
"""
_INPUT = {"input_size": Annotated[list[_SIDE], Field(min_length=3, max_length=3)], "mean": Any, "std": Any}


def checked_timm_config(config: dict[str, Any], name: str) -> dict[str, Any]:
    """Return the checked settings that `timm_network` needs besides the weights of the backbone `name`."""
    what = f"The config.json of {name}"
    usual = _architecture(config.get("architecture"), name)
    allowed = _ARGUMENTS[usual["network"]]
    sections = dict.fromkeys(("model_args", "pretrained_cfg"), dict[str, Any])
    # Some publishers put the network's arguments beside `model_args`, and not in it.
    outer = _without(config, {"architecture", *_DROPPED})
    require_allowed(outer, allowed | sections, what)
    inner = _without(outer.get("model_args", {}), _DROPPED)
    require_allowed(inner, allowed, f"{what}, in model_args,")
    described = _without(outer.get("pretrained_cfg", {}), set(_DESCRIPTION.split()))
    require_allowed(described, _INPUT, f"{what}, in pretrained_cfg,")

    given = _without(outer, set(sections)) | inner
    size = given.get("img_size") or described.get("input_size", [224])
    if "num_heads" in given:  # They are then the publisher's word for these weights, however wide those are.
        usual = _without(usual, {"embed_dim"})
    return usual | given | {"img_size": size if isinstance(size, int) else size[-1]}


def needs_quickgelu(config: dict[str, Any], name: str) -> bool:
    """Return whether a config.json is of weights that were trained with QuickGELU, and names no activation."""
    if checked_timm_config(config, name).get("act_layer"):
        return False
    described = config.get("pretrained_cfg", {})
    is_listed = described.get("tag") in _QUICKGELU_TAGS.get(config["architecture"], ())
    # A copy that timm has saved carries the note itself.
    return is_listed or "natively QuickGELU" in str(described.get("notes"))


def timm_scaling(config: dict[str, Any], name: str) -> Scaling:
    """Return the scaling by the mean and the std in `pretrained_cfg`."""
    described = config.get("pretrained_cfg", {})
    try:
        return normalisation({"image_mean": described.get("mean"), "image_std": described.get("std")}, name)
    except UserError:
        raise UserError(
            f"The config.json of {name} should give three numbers as mean, and three above zero as std, in "
            "pretrained_cfg. Add them in a copy of this backbone, and name that folder in the study."
        ) from None


def _architecture(named: object, name: str) -> dict[str, Any]:
    for pattern, settings in _ARCHITECTURES.items():
        match = re.fullmatch(pattern, str(named))
        if match and "size" in match.groupdict():
            width, heads = _WIDTH_AND_HEADS[match["size"]]
            return settings | {"embed_dim": width, "num_heads": heads}
        if match:
            return settings
    raise UserError(
        f"{name} cannot serve as a backbone: timm's architecture {named!r:.60} is not one that dopafed allows. Choose "
        "a ViT, DeiT or ResNet, such as vit_large_patch16_224, vit_small_patch14_dinov2, vit_base_patch16_clip_224, "
        "deit3_base_patch16_384, resnet50d, resnext50_32x4d or wide_resnet50_2."
    )


def _without(settings: dict[str, Any], keys: set[str] | frozenset[str]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in keys}
