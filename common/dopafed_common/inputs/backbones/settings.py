"""Checking the two files of settings that one of transformers' backbones has.

A key is checked and kept, known and dropped, or refused by name. What is kept of config.json may reach transformers.
What is kept of preprocessor_config.json becomes a `Scaling`, from pixels in [0, 1] to the numbers that the backbone was
trained on. dopafed decodes and resizes images in its own way, and never crops one, since a finding may lie at its edge.
"""

import math
from dataclasses import dataclass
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
WITH_TEXT = ("chinese_clip", "clip", "siglip")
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

# These are for resizing, or are checked in `authors_scaling`, which uses them.
_OTHER_PREPROCESSING = """
    _valid_processor_keys crop_pct crop_size data_format default_to_square device disable_grouping do_align_long_axis
    do_center_crop do_convert_annotations do_convert_rgb do_flip_channel_order do_flip_channels do_pad
    do_reduce_labels do_rescale do_resize do_thumbnail ensure_multiple_of feature_extractor_type format
    image_processor_type include_top input_data_format keep_aspect_ratio max_size pad_size processor_class
    reduce_labels resample rescale_factor rescale_offset return_tensors size size_divisor use_square_size
"""


def _by_channel(minimum: float) -> Any:
    value: Any = Annotated[float, Field(ge=minimum, le=1000)]
    return value | Annotated[list[value], Field(min_length=1, max_length=3)] | None


_NORMALISATION = {"do_normalize": bool, "image_mean": _by_channel(-1000), "image_std": _by_channel(0.001)}


def vision_tower(config: dict[str, Any], name: str) -> dict[str, Any]:
    """Return the vision tower's settings if the model also has a tower for text, and otherwise all of them."""
    kind = config.get("model_type")
    if kind not in WITH_TEXT:
        return config
    dropped = {"model_type", *_DROPPED, *_FOR_THE_TEXT.split()}
    given = {key: value for key, value in config.items() if key not in dropped}
    allowed = dict.fromkeys(("vision_config", "vision_config_dict"), dict[str, Any] | None)
    require_allowed(given, allowed, f"The config.json of {name}")
    # In transformers, the older of the two keys replaces the newer one as a whole.
    tower = given.get("vision_config_dict")
    if tower is None:
        tower = given.get("vision_config")
    own = {key: value for key, value in (tower or {}).items() if key not in _FOR_ANY_MODEL.split()}
    return own | {"model_type": f"{kind}_vision_model"}


def checked_config(config: dict[str, Any], name: str) -> dict[str, Any]:
    """Return the part of the config.json of the backbone `name` that may reach transformers."""
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in ARCHITECTURES:
        raise UserError(
            f"{name} cannot serve as a backbone: its architecture {kind!r:.60} is not one that dopafed allows. "
            f"Choose a backbone whose model_type is one of these: {', '.join(sorted([*ARCHITECTURES, *WITH_TEXT]))}."
        )
    allowed = ARCHITECTURES[kind].settings
    dropped = {"model_type", *_DROPPED} - allowed.keys()
    given = {key: value for key, value in config.items() if key not in dropped}
    require_allowed(given, allowed, f"The config.json of {name}")
    return {"model_type": kind} | given


def require_allowed(given: dict[str, Any], allowed: dict[str, Any], what: str) -> None:
    """Refuse settings unless each has a key and a type in `allowed`. The error calls their file `what`."""
    optional: dict[str, Any] = {key: (kind, None) for key, kind in allowed.items()}
    try:
        create_model("Settings", __base__=Document, **optional).checked(given, what)
    except UserError as error:
        raise UserError(
            f"{error}\ndopafed allows only settings that it knows to be safe. Choose another backbone, or fix the "
            "file in a copy of this one and name that folder in the study."
        ) from None


@dataclass(frozen=True)
class Scaling:
    """A channel becomes (pixel − mean) / std."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    is_bgr: bool = False
    """Whether the channels are then reversed."""

    @classmethod
    def of(cls, mean: float | list[float], std: float | list[float]) -> "Scaling":
        """Return the scaling for a mean and a std, each given once or for every channel."""

        def by_channel(value: float | list[float]) -> tuple[float, ...]:
            values = value if isinstance(value, list) else [value]
            return tuple(map(float, values * (3 // len(values))))

        return cls(by_channel(mean), by_channel(std))


@dataclass(frozen=True)
class _Processor:
    """What one of transformers' image processors does besides resizing."""

    switches: dict[str, bool]
    """The settings that only this processor reads, with their defaults."""
    normalises: bool = True


_USUAL = _Processor({})
# By the start of the processor's name, and of the `model_type` that has it if the file names none.
_PROCESSORS = {
    "efficientnet": _Processor({"include_top": True, "rescale_offset": False}),
    "glpn": _Processor({}, normalises=False),
    "mobilevit": _Processor({"do_flip_channel_order": True}, normalises=False),
}
_RESCALING = {"do_rescale": bool, "rescale_factor": Annotated[float, Field(ge=1e-6, le=1000)]}


def normalisation(preprocessing: dict[str, Any], name: str) -> Scaling:
    """Check the preprocessor_config.json of the backbone `name`, and return the scaling by its mean and std alone."""
    what = f"The preprocessor_config.json of {name}"
    dropped = _OTHER_PREPROCESSING.split()
    given = {key: value for key, value in preprocessing.items() if key not in dropped}
    require_allowed(given, _NORMALISATION, what)
    if not given.get("do_normalize", True):
        return Scaling.of(0, 1)
    for key in ("image_mean", "image_std"):
        value = given.get(key)
        if value is None or (isinstance(value, list) and len(value) == 2):
            raise UserError(f"{what} should give one or three numbers as {key}, or set do_normalize to false.")
    return Scaling.of(given["image_mean"], given["image_std"])


def authors_scaling(preprocessing: dict[str, Any], model_type: str, name: str) -> Scaling:
    """Return all the steps of the backbone's image processor as one scaling."""
    named = preprocessing.get("image_processor_type") or preprocessing.get("feature_extractor_type") or model_type
    processor = next((one for start, one in _PROCESSORS.items() if str(named).lower().startswith(start)), _USUAL)
    allowed = _RESCALING | dict.fromkeys(processor.switches, bool)
    given = {key: preprocessing[key] for key in allowed if preprocessing.get(key) is not None}
    require_allowed(given, allowed, f"The preprocessor_config.json of {name}")
    steps: dict[str, Any] = {"do_rescale": True, "rescale_factor": 1 / 255} | processor.switches | given

    if not processor.normalises:
        preprocessing = preprocessing | {"do_normalize": False}
    usual = normalisation(preprocessing, name)
    white = 255 * steps["rescale_factor"] if steps["do_rescale"] else 255
    if math.isclose(white, 1):
        white = 1
    offset = bool(steps["do_rescale"] and steps.get("rescale_offset"))
    again = Scaling.of(0, 1)
    if steps.get("include_top"):  # EfficientNet's processor divides by the std again, even if it does not normalise.
        again = normalisation(preprocessing | {"do_normalize": True}, name)
    return Scaling(
        tuple((mean + offset) / white for mean in usual.mean),
        tuple(first * second / white for first, second in zip(usual.std, again.std, strict=True)),
        steps.get("do_flip_channel_order", False),
    )
