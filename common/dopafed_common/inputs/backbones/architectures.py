"""The closed table of architectures that a backbone may have, with the settings that each may be given.

The server chooses the backbone, so a row must be sound for every value that it allows. In evaluation mode,
transformers' code for the architecture then draws no random number, keeps nothing of an image for the next one, and
takes no code or file from elsewhere. Read that code before you add a row or a setting. Some architectures keep what
follows from the image's size alone (Swin's windows, and the positions of BEiT and DINOv3), which a study fixes.

ViT-MAE is absent because it hides random patches. DETR, timm's wrappers and the like are absent because their settings
name other models.
"""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field

from dopafed_common.inputs.backbones import readouts


@dataclass(frozen=True)
class Architecture:
    """What one of transformers' architectures may be given, and how it is read out."""

    settings: dict[str, Any]
    """The type of each allowed setting. One that a backbone leaves out has transformers' default."""
    readout: readouts.Readout = readouts.plain
    """Saved models rely on it, so another readout for an architecture needs another kind of backbone."""
    last_norm: readouts.LastNorm | None = None
    why_frozen: str | None = None
    """Why it cannot be tuned, if it cannot."""
    class_tokens: int | None = None
    """The number of class tokens, if its blocks are known to take any number of tokens. Merging patches needs that."""


def _integer(minimum: int, maximum: int) -> Any:
    return Annotated[int, Field(ge=minimum, le=maximum)]


def _real(maximum: float) -> Any:
    return Annotated[float, Field(gt=0, le=maximum)]


def _each(kind: Any, max_length: int = 8) -> Any:
    """Return the type of a list with one value for each stage of a network."""
    return Annotated[list[kind], Field(max_length=max_length)]


def _square(kind: Any) -> Any:
    """Return the type of one value for both sides of an image, or of one for each."""
    return kind | Annotated[list[kind], Field(min_length=2, max_length=2)]


def _all(kind: Any, names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), kind)


_WIDTH, _DEPTH, _HEADS, _SIDE = _integer(1, 16384), _integer(1, 64), _integer(1, 64), _integer(1, 2560)
_PATCH, _KERNEL, _PADDING, _STAGES = _integer(4, 64), _integer(1, 32), _integer(0, 16), _integer(1, 8)
_RATIO, _EPSILON, _OUTPUT_STRIDE = _real(16), _real(1), _integer(8, 32)
_LAYER_SCALE: Any = Annotated[float, Field(ge=0, le=16)]
# transformers also has "xielu", which imports another package.
_ACTIVATION: Any = Literal[
    "gelu", "gelu_10", "gelu_accurate", "gelu_fast", "gelu_new", "gelu_python", "gelu_pytorch_tanh", "hardswish",
    "leaky_relu", "linear", "mish", "prelu", "quick_gelu", "relu", "relu2", "relu6", "sigmoid", "silu", "swish", "tanh",
]  # fmt: skip

_ANY = {"num_channels": _integer(3, 3), "image_size": _square(_SIDE), "hidden_act": _ACTIVATION}
_NORMALISED = _ANY | {"layer_norm_eps": _EPSILON}

_TRANSFORMER = _NORMALISED | {
    "patch_size": _square(_PATCH),
    "num_hidden_layers": _DEPTH,
    "num_attention_heads": _HEADS,
    "qkv_bias": bool,
    **_all(_WIDTH, "hidden_size intermediate_size"),
}
_VIT = _TRANSFORMER | {"pooler_output_size": _WIDTH | None, "pooler_act": _ACTIVATION}
_DINOV2 = _TRANSFORMER | {"mlp_ratio": _RATIO} | _all(bool, "use_swiglu_ffn use_mask_token")
_REGISTERS = {"num_register_tokens": _integer(0, 64)}
_BEIT = _TRANSFORMER | {
    "layer_scale_init_value": _LAYER_SCALE,
    **_all(bool, "use_mask_token use_mean_pooling use_absolute_position_embeddings"),
    **_all(bool, "use_relative_position_bias use_shared_relative_position_bias"),
}

_STAGED = _NORMALISED | {"depths": _each(_DEPTH), "hidden_sizes": _each(_WIDTH)}
_RESNET = _STAGED | {"embedding_size": _WIDTH, "downsample_in_first_stage": bool}
_CONVNEXT = _STAGED | {"patch_size": _PATCH, "num_stages": _STAGES, "layer_scale_init_value": _LAYER_SCALE}
_HIERARCHICAL = _NORMALISED | {"depths": _each(_DEPTH), "mlp_ratio": _RATIO} | _all(_WIDTH, "embed_dim hidden_size")
_SWIN = _HIERARCHICAL | {
    "patch_size": _square(_integer(2, 64)),
    "num_layers": _STAGES,
    "num_heads": _each(_HEADS),
    "window_size": _KERNEL,
    **_all(bool, "qkv_bias use_absolute_embeddings"),
}
_PYRAMID = _STAGED | {"num_encoder_blocks": _STAGES} | _all(_each(_KERNEL), "patch_sizes strides")
_PVT = _PYRAMID | {"num_attention_heads": _each(_HEADS), "mlp_ratios": _each(_RATIO), "qkv_bias": bool}
_REDUCTIONS = {"sr_ratios": _each(_KERNEL)}
_MOBILENET = _NORMALISED | {"depth_multiplier": _RATIO, "min_depth": _integer(1, 256), "tf_padding": bool}
_MOBILEVIT = _NORMALISED | {
    "expand_ratio": _RATIO,
    "mlp_ratio": _RATIO,
    "output_stride": _OUTPUT_STRIDE,
    **_all(_KERNEL, "patch_size conv_kernel_size"),
}

# By transformers' `model_type`.
ARCHITECTURES = {
    "aimv2_vision_model": Architecture(
        _TRANSFORMER | {"rms_norm_eps": _EPSILON} | _all(bool, "mlp_bias use_head is_native"), readouts.attention_pool
    ),
    "beit": Architecture(_BEIT, readouts.beit, readouts.BEIT_NORM),
    "bit": Architecture(
        _RESNET
        | {"layer_type": Literal["preactivation", "bottleneck"], "embedding_dynamic_padding": bool}
        | {"global_padding": Literal["same", "valid", "SAME", "VALID"] | None, "num_groups": _integer(1, 256)}
        | {"output_stride": _OUTPUT_STRIDE, "width_factor": _integer(1, 16)}
    ),
    "chinese_clip_vision_model": Architecture(_TRANSFORMER, readouts.clip),
    "clip_vision_model": Architecture(_TRANSFORMER, readouts.clip, class_tokens=1),
    "convnext": Architecture(_CONVNEXT, readouts.convnext),
    "convnextv2": Architecture(_CONVNEXT, readouts.convnext),
    "cvt": Architecture(
        _NORMALISED
        | {"embed_dim": _each(_WIDTH), "num_heads": _each(_HEADS), "depth": _each(_DEPTH), "mlp_ratio": _each(_RATIO)}
        | {"qkv_projection_method": _each(Literal["dw_bn"]), "num_stages": _STAGES}
        | _all(_each(_KERNEL), "patch_sizes patch_stride kernel_qkv stride_kv stride_q")
        | _all(_each(_PADDING), "patch_padding padding_kv padding_q")
        | _all(_each(bool), "qkv_bias cls_token pos_embed"),
        readouts.cvt,
        readouts.CVT_NORM,
    ),
    "data2vec-vision": Architecture(_BEIT, readouts.beit, readouts.BEIT_NORM),
    "deit": Architecture(_VIT, readouts.deit, class_tokens=2),
    "dinov2": Architecture(_DINOV2, class_tokens=1),
    "dinov2_with_registers": Architecture(_DINOV2 | _REGISTERS, class_tokens=1),
    "dinov3_convnext": Architecture(_CONVNEXT),
    "dinov3_vit": Architecture(
        _TRANSFORMER
        | _REGISTERS
        | {"rope_theta": _real(1e7)}
        | _all(bool, "query_bias key_bias value_bias proj_bias mlp_bias use_gated_mlp")
    ),
    "donut-swin": Architecture(_SWIN, readouts.no_class_token),
    "dpt": Architecture(_VIT | {"is_hybrid": Literal[False], "backbone_config": None}),  # A hybrid names another model.
    "efficientnet": Architecture(
        _ANY
        | {"hidden_dim": _WIDTH, "depth_divisor": _integer(1, 256), "num_hidden_layers": _integer(1, 512)}
        | {"batch_norm_eps": _EPSILON, "pooling_type": Literal["mean", "max"]}
        | {"depthwise_padding": _each(_integer(0, 512)), "num_block_repeats": _each(_integer(1, 16))}
        | _all(_real(8), "width_coefficient depth_coefficient squeeze_expansion_ratio")
        | _all(_each(_KERNEL), "kernel_sizes strides expand_ratios")
        | _all(_each(_WIDTH), "in_channels out_channels")
    ),
    "focalnet": Architecture(
        _HIERARCHICAL
        | {"patch_size": _PATCH, "hidden_sizes": _each(_WIDTH)}
        | {"focal_levels": _each(_STAGES), "focal_windows": _each(_KERNEL)}
        | _all(bool, "use_conv_embed use_layerscale normalize_modulator")
        | _all(bool, "use_post_layernorm use_post_layernorm_in_modulation"),
        readouts.no_class_token,
    ),
    "glpn": Architecture(_PVT | _REDUCTIONS),
    "hiera": Architecture(
        _HIERARCHICAL
        | {"num_heads": _each(_HEADS), "embed_dim_multiplier": _real(4), "num_query_pool": _integer(0, 8)}
        | {"patch_padding": _square(_PADDING), "masked_unit_attention": _each(bool), "num_layers": _STAGES}
        | _all(_square(_KERNEL), "patch_size patch_stride query_stride masked_unit_size"),
        readouts.hiera,
        readouts.HIERA_NORM,
    ),
    "ijepa": Architecture(_VIT, readouts.no_class_token),
    "internvl_vision": Architecture(
        _BEIT | {"norm_type": Literal["layer_norm", "rms_norm"]} | _all(bool, "attention_bias use_qk_norm")
    ),
    "levit": Architecture(
        _STAGED
        # Building it takes a Python loop over all pairs of patches.
        | {"image_size": _integer(16, 512), "patch_size": _integer(16, 64), "padding": _PADDING}
        | {"down_ops": _each(_each(Literal["Subsample", ""] | _integer(1, 256)))}
        | _all(_KERNEL, "kernel_size stride")
        | _all(_each(_HEADS), "num_attention_heads key_dim mlp_ratio attention_ratio"),
        readouts.no_class_token,
        why_frozen="it keeps its attention biases from the first image on, so it would not follow its weights",
    ),
    "maskformer-swin": Architecture(_SWIN, readouts.no_class_token),
    "mobilenet_v1": Architecture(_MOBILENET),
    "mobilenet_v2": Architecture(
        _MOBILENET
        | {"depth_divisible_by": _integer(1, 256), "expand_ratio": _RATIO, "output_stride": _OUTPUT_STRIDE}
        | _all(bool, "first_layer_is_expansion finegrained_output")
    ),
    "mobilevit": Architecture(
        _MOBILEVIT
        | {"num_attention_heads": _HEADS, "qkv_bias": bool}
        | _all(_each(_WIDTH), "hidden_sizes neck_hidden_sizes")
    ),
    "mobilevitv2": Architecture(
        _MOBILEVIT
        | {"n_attn_blocks": _each(_DEPTH), "base_attn_unit_dims": _each(_WIDTH)}
        | _all(_RATIO, "width_multiplier ffn_multiplier")
    ),
    "pixio": Architecture(_DINOV2 | {"n_cls_tokens": _integer(1, 64)}, readouts.pixio),
    "poolformer": Architecture(
        _PYRAMID
        | {"padding": _each(_PADDING), "mlp_ratio": _RATIO}
        | {"use_layer_scale": bool, "layer_scale_init_value": _LAYER_SCALE}
        | _all(_KERNEL, "patch_size stride pool_size"),
        readouts.normalised_map,
        readouts.POOLFORMER_NORM,
    ),
    "pvt": Architecture(_PVT | {"sequence_reduction_ratios": _each(_KERNEL)}, readouts.pvt),
    "pvt_v2": Architecture(_PVT | _REDUCTIONS | {"linear_attention": bool}),
    "regnet": Architecture(_RESNET | {"layer_type": Literal["x", "y"], "groups_width": _WIDTH}),
    "resnet": Architecture(_RESNET | {"layer_type": Literal["basic", "bottleneck"], "downsample_in_bottleneck": bool}),
    "segformer": Architecture(
        _PVT | _REDUCTIONS | {"reshape_last_stage": bool, "downsampling_rates": _each(_KERNEL)}, readouts.no_class_token
    ),
    "siglip_vision_model": Architecture(
        _TRANSFORMER | {"vision_use_head": bool}, readouts.attention_pool, class_tokens=0
    ),
    "swiftformer": Architecture(
        _ANY
        | {"depths": _each(_DEPTH), "embed_dims": _each(_WIDTH), "downsamples": _each(bool), "mlp_ratio": _RATIO}
        | {"down_patch_size": _KERNEL, "down_stride": _KERNEL, "down_pad": _PADDING, "batch_norm_eps": _EPSILON}
        | {"use_layer_scale": bool, "layer_scale_init_value": _LAYER_SCALE},
        readouts.normalised_map,
        readouts.SWIFTFORMER_NORM,
    ),
    "swin": Architecture(_SWIN, readouts.no_class_token),
    "swinv2": Architecture(_SWIN | {"pretrained_window_sizes": _each(_integer(0, 32))}, readouts.no_class_token),
    "tipsv2_vision_model": Architecture(_DINOV2 | _REGISTERS),
    "vit": Architecture(_VIT, class_tokens=1),
    "vit_msn": Architecture(_TRANSFORMER),
    "vitdet": Architecture(
        _TRANSFORMER
        | {"mlp_ratio": _RATIO, "pretrain_image_size": _SIDE, "window_size": _integer(0, 32)}
        | _all(_each(_integer(0, 63), max_length=64), "window_block_indices residual_block_indices")
        | _all(bool, "use_absolute_position_embeddings use_relative_position_embeddings")
    ),
    "yolos": Architecture(
        _TRANSFORMER | {"num_detection_tokens": _integer(1, 1000), "use_mid_position_embeddings": bool}, readouts.yolos
    ),
}
