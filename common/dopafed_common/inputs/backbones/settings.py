"""Checking a backbone's two files of settings. A key is checked and kept, known and dropped, or refused by name."""

from typing import Annotated, Any

from pydantic import Field, create_model

from dopafed_common.errors import UserError
from dopafed_common.inputs.backbones.architectures import ARCHITECTURES
from dopafed_common.schema import Document

_NOTES = """
    _attn_implementation_autoset _commit_hash _name_or_path architectures dtype finetuning_task id2label label2id
    num_labels problem_type torch_dtype transformers_version use_cache
"""
_FOR_TRAINING = """
    attention_drop_rate attention_dropout attention_probs_dropout_prob attn_dropout batch_norm_momentum
    drop_connect_rate drop_conv_encoder_rate drop_mlp_rate drop_path_rate drop_rate dropout dropout_prob dropout_rate
    ffn_dropout gradient_checkpointing hidden_dropout_prob initializer_factor initializer_range layer_norm_init
    layerscale_value pos_embed_jitter pos_embed_rescale pos_embed_shift projection_dropout
"""
_FOR_OTHER_HEADS = """
    _out_features _out_indices add_fpn add_projection apply_layernorm aspp_dropout_prob aspp_out_channels atrous_rates
    auxiliary_channels auxiliary_concat_input auxiliary_loss auxiliary_loss_weight auxiliary_num_convs
    backbone_featmap_shape backbone_out_indices bbox_cost bbox_loss_coefficient class_cost classifier_dropout_prob
    decoder_depth decoder_hidden_size decoder_num_heads encoder_stride eos_coefficient fusion_hidden_size giou_cost
    giou_loss_coefficient head_in_index mask_ratio max_depth neck_hidden_sizes neck_ignore_stages norm_pix_loss
    normalize_pixel_loss out_features out_indices pool_scales projection_dim readout_type reassemble_factors
    reshape_hidden_states segmentation_indices semantic_classifier_dropout semantic_loss_ignore_index stage_names
    use_auxiliary_head use_batch_norm_in_fusion_residual use_bias_in_fusion_residual vocab_size
"""
_NO_LONGER_READ = "interpolate_antialias interpolate_offset patch_norm path_norm"
# Published backbones carry these. Unless an architecture lists one, it changes no feature and is left out.
_DROPPED = frozenset(f"{_NOTES} {_FOR_TRAINING} {_FOR_OTHER_HEADS} {_NO_LONGER_READ}".split())

# Models of images and text, by `model_type`. Only the vision tower is built.
_WITH_TEXT = ("chinese_clip", "clip", "siglip")
_FOR_THE_TEXT = "logit_scale_init_value text_config text_config_dict"
# Earlier versions of transformers wrote these into the settings of every tower.
_FOR_ANY_MODEL = """
    add_cross_attention bad_words_ids begin_suppress_tokens bos_token_id chunk_size_feed_forward
    cross_attention_hidden_size decoder_start_token_id diversity_penalty do_sample early_stopping
    encoder_no_repeat_ngram_size eos_token_id exponential_decay_length_penalty forced_bos_token_id forced_eos_token_id
    is_decoder is_encoder_decoder length_penalty max_length min_length no_repeat_ngram_size num_beam_groups num_beams
    num_return_sequences output_attentions output_hidden_states output_scores pad_token_id prefix pruned_heads
    remove_invalid_values repetition_penalty return_dict return_dict_in_generate sep_token_id suppress_tokens
    task_specific_params temperature tf_legacy_loss tie_encoder_decoder tie_word_embeddings tokenizer_class top_k top_p
    torchscript typical_p use_bfloat16
"""

# These are for resizing, or are checked in `scaling`, which uses them.
_OTHER_PREPROCESSING = """
    _valid_processor_keys crop_pct crop_size data_format default_to_square device disable_grouping do_align_long_axis
    do_center_crop do_convert_annotations do_convert_rgb do_flip_channel_order do_flip_channels do_pad
    do_reduce_labels do_rescale do_resize do_thumbnail ensure_multiple_of feature_extractor_type format
    image_processor_type include_top input_data_format keep_aspect_ratio max_size pad_size processor_class
    reduce_labels resample rescale_factor rescale_offset return_tensors size size_divisor use_square_size
"""


def _by_channel(least: float) -> Any:
    value: Any = Annotated[float, Field(ge=least, le=1000)]
    return value | Annotated[list[value], Field(min_length=1, max_length=3)] | None


_NORMALISATION = {"do_normalize": bool, "image_mean": _by_channel(-1000), "image_std": _by_channel(0.001)}


def vision_tower(config: dict[str, Any], name: str) -> dict[str, Any]:
    """The vision tower's settings if the model also has one for text, and otherwise all of them."""
    kind = config.get("model_type")
    if kind not in _WITH_TEXT:
        return config
    dropped = {"model_type", *_DROPPED, *_FOR_THE_TEXT.split()}
    given = {key: value for key, value in config.items() if key not in dropped}
    allowed = dict.fromkeys(("vision_config", "vision_config_dict"), dict[str, Any] | None)
    require_allowed(given, allowed, f"The config.json of {name}")
    # In transformers, the older of the two keys replaces the newer one as a whole.
    tower = given.get("vision_config") if given.get("vision_config_dict") is None else given["vision_config_dict"]
    own = {key: value for key, value in (tower or {}).items() if key not in _FOR_ANY_MODEL.split()}
    return own | {"model_type": f"{kind}_vision_model"}


def checked_config(config: dict[str, Any], name: str) -> dict[str, Any]:
    """The part of the config.json of the backbone `name` that may reach transformers."""
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in ARCHITECTURES:
        raise UserError(
            f"{name} cannot serve as a backbone: its architecture {kind!r:.60} is not one that dopafed allows. "
            f"Choose a backbone whose model_type is one of these: {', '.join(sorted([*ARCHITECTURES, *_WITH_TEXT]))}."
        )
    allowed = ARCHITECTURES[kind].settings
    dropped = {"model_type", *_DROPPED} - allowed.keys()
    given = {key: value for key, value in config.items() if key not in dropped}
    require_allowed(given, allowed, f"The config.json of {name}")
    return {"model_type": kind} | given


def checked_preprocessing(preprocessing: dict[str, Any], name: str) -> dict[str, Any]:
    what, dropped = f"The preprocessor_config.json of {name}", _OTHER_PREPROCESSING.split()
    given = {key: value for key, value in preprocessing.items() if key not in dropped}
    require_allowed(given, _NORMALISATION, what)
    for key in ("image_mean", "image_std") if given.get("do_normalize", True) else ():
        value = given.get(key)
        if value is None or (isinstance(value, list) and len(value) == 2):
            raise UserError(f"{what} should give one or three numbers as {key}, or set do_normalize to false.")
    return given


def require_allowed(given: dict[str, Any], allowed: dict[str, Any], what: str) -> None:
    optional: dict[str, Any] = {key: (kind, None) for key, kind in allowed.items()}
    try:
        create_model("Settings", __base__=Document, **optional).checked(given, what)
    except UserError as error:
        raise UserError(
            f"{error}\ndopafed allows only settings that it knows to be safe. Choose another backbone, or mend the "
            "file in a copy of this one and name that folder in the study."
        ) from None
