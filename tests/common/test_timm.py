"""timm's layouts, against timm's recorded outputs and against transformers' code for the same networks."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

import timm_reference
from dopafed_common.errors import UserError
from dopafed_common.inputs.backbones.embedding import Backbone, Embedding
from dopafed_common.inputs.backbones.files import find_backbone, keep_backbone, kept_backbones, pinned_backbone
from dopafed_common.inputs.backbones.pin import BackbonePin
from dopafed_common.models.networks import checked_network
from dopafed_common.study.describe import facts
from tiny_backbones import SIZE, write_backbone

VIT_NAMES = {
    r"^vision_model\.": "",
    r"embeddings\.(cls_token|class_embedding)": "cls_token",
    r"embeddings\.register_tokens": "reg_token",
    r"embeddings\.mask_token": "mask_token",
    r"embeddings\.position_embedding(s|\.weight)": "pos_embed",
    r"embeddings\.patch_embedding(s\.projection)?": "patch_embed.proj",
    r"encoder\.layers?\.": "blocks.",
    r"attention\.attention\.(.)\w+|self_attn\.(.)_proj": r"attn.\1\2",
    r"attention\.output\.dense|self_attn\.out_proj": "attn.proj",
    r"layernorm_before|layer_norm1": "norm1",
    r"layernorm_after|layer_norm2": "norm2",
    r"intermediate\.dense|mlp\.weights_in": "mlp.fc1",
    r"output\.dense|mlp\.weights_out": "mlp.fc2",
    r"layer_scale(.)\.lambda1": r"ls\1.gamma",
    r"pre_layrnorm": "norm_pre",
    r"^(post_)?layernorm": "norm",
    r"pooler\.dense": "head",
}
RESNET_NAMES = {
    r"embedder\.embedder": "layer.0",
    r"encoder\.stages\.(\d)\.layers": lambda match: f"layer{int(match[1]) + 1}",
    r"layer\.(\d)\.convolution": lambda match: f"conv{int(match[1]) + 1}",
    r"layer\.(\d)\.normalization": lambda match: f"bn{int(match[1]) + 1}",
    r"shortcut\.convolution": "downsample.0",
    r"shortcut\.normalization": "downsample.1",
}
WIDENING = {"embedding_size": 8, "hidden_sizes": [16, 24, 32, 40]}
# By timm's name: transformers' name and settings, and a size of image. Only DINOv2 resizes its positions as timm does.
TWINS = {
    "vit_base_patch16_224": ("vit", {"layer_norm_eps": 1e-6}, SIZE),
    "vit_giant_patch14_reg4_dinov2": ("dinov2_with_registers", {"use_swiglu_ffn": True}, 64),
    "vit_base_patch32_clip_quickgelu_224": ("clip_vision_model", {}, SIZE),
    "resnet18": ("resnet", WIDENING | {"layer_type": "basic"}, 72),
    "resnet50": ("resnet", WIDENING, 72),
}


def write_twins(architecture, folder):
    kind, settings, _ = TWINS[architecture]
    file = write_backbone(kind, folder / "transformers", **settings) / "model.safetensors"
    noisy = {key: w + 0.1 * torch.rand(w.shape) if w.is_floating_point() else w for key, w in load_file(file).items()}
    save_file(noisy, file)
    weights = {}
    for name, tensor in noisy.items():
        for pattern, replacement in (RESNET_NAMES if kind == "resnet" else VIT_NAMES).items():
            name = re.sub(pattern, replacement, name)
        weights[name] = tensor.reshape(1, -1, 32) if name in ("cls_token", "pos_embed") else tensor
    for name in [name for name in weights if ".q." in name]:
        weights[name.replace(".q.", ".qkv.")] = torch.cat([weights.pop(name.replace(".q.", f".{x}.")) for x in "qkv"])
    if "reg_token" in weights:  # timm adds the class token's position to it beforehand.
        first, weights["pos_embed"] = weights["pos_embed"].tensor_split([1], dim=1)
        weights["cls_token"] = weights["cls_token"] + first
    (folder / "timm").mkdir()
    save_file(weights, folder / "timm" / "model.safetensors")
    described = {"tag": "test", "input_size": [3, SIZE, SIZE], "mean": [0.5] * 3, "std": [0.25] * 3}
    arguments = {} if kind == "resnet" else {"num_heads": 2, "init_values": 1e-5}
    config = {"architecture": architecture, "num_classes": 0, "model_args": arguments, "pretrained_cfg": described}
    (folder / "timm" / "config.json").write_text(json.dumps(config))
    return folder / "timm", folder / "transformers"


@pytest.fixture
def vit(tmp_path):
    return write_twins("vit_base_patch16_224", tmp_path)[0]


def write_reference(architecture, folder, **settings):
    """Write one of the networks whose outputs timm has given, and return the backbone."""
    shapes = json.loads(timm_reference.FILE.read_text())[architecture]["shapes"]
    weights = {name: timm_reference.seeded(name, shape) for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors")
    arguments = timm_reference.ARGUMENTS[architecture] if "pos_embed" in weights else {}
    described = {"mean": [0] * 3, "std": [1] * 3} | settings.get("pretrained_cfg", {})
    config = settings | {"architecture": architecture, "model_args": arguments, "pretrained_cfg": described}
    (folder / "config.json").write_text(json.dumps(config))
    return find_backbone(str(folder))


@torch.no_grad()
def gives_outputs_of(architecture, files):
    """Return whether the backbone's own vector is the one that timm gives for this architecture, at both sizes."""
    arguments = timm_reference.ARGUMENTS[architecture]
    has_class_token = "patch_size" in arguments and "global_pool" not in arguments
    pooled = [Embedding(files).states(timm_reference.image(size)).pooled for size in timm_reference.SIZES]
    found = torch.cat([summary if has_class_token else mean for summary, mean in pooled])
    expected = torch.tensor(json.loads(timm_reference.FILE.read_text())[architecture]["outputs"])
    return torch.allclose(found, expected, rtol=1e-4, atol=5e-5)


@pytest.mark.parametrize("architecture", timm_reference.ARGUMENTS)
def test_a_network_gives_what_timm_gives(architecture, tmp_path):
    assert gives_outputs_of(architecture, write_reference(architecture, tmp_path))


@pytest.mark.parametrize(
    ("settings", "is_quick"),
    [
        ({"pretrained_cfg": {"tag": "openai"}}, True),
        ({"pretrained_cfg": {"notes": ["natively QuickGELU, use quickgelu model variant"]}}, True),
        ({"pretrained_cfg": {"tag": "openai_ft_in1k"}}, False),
        ({"pretrained_cfg": {"tag": "openai"}, "act_layer": "gelu"}, False),
    ],
)
def test_clip_weights_run_with_their_own_activation_and_earlier_pins_keep_gelu(settings, is_quick, tmp_path):
    with_gelu, with_quickgelu = "vit_base_patch32_clip_224", "vit_base_patch32_clip_quickgelu_224"
    files = write_reference(with_gelu, tmp_path, **settings)
    assert files.pin.kind_name == ("timm-quickgelu" if is_quick else "timm")
    assert gives_outputs_of(with_quickgelu, files) == is_quick
    assert gives_outputs_of(with_gelu, files) != is_quick
    earlier = BackbonePin.checked(files.pin.model_dump(by_alias=True) | {"kind": "timm"}, "The pin")
    assert gives_outputs_of(with_gelu, pinned_backbone(earlier))


@pytest.mark.parametrize("architecture", TWINS)
@torch.no_grad()
def test_features_and_tokens_are_those_of_the_same_network_in_transformers(architecture, tmp_path):
    both = [find_backbone(str(folder)) for folder in write_twins(architecture, tmp_path)]
    first, second = torch.rand(2, 1, 3, *[TWINS[architecture][2]] * 2)
    merged = [] if "resnet" in architecture else [{"layers": "merged"}]
    for options in ({}, {"grid": 2}, {"layers": "mixed"}, *merged):
        ours, theirs = (Embedding(files, **options) for files in both)
        found = ours(first)
        assert torch.allclose(found, theirs(first), atol=1e-5)
        assert not torch.allclose(ours(second), found, atol=1e-5)
        assert torch.equal(ours(first), found)
    assert torch.allclose(ours.patches(first), theirs.patches(first), atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"architecture": "vit_base_patch16_rope_224"}, "'vit_base_patch16_rope_224' is not one that dopafed allows"),
        ({"architecture": ["resnet18"]}, "is not one"),
        ({"auto_map": {}}, "auto_map: unknown key"),
        ({"model_args": {"block_fn": "own.Block"}}, "block_fn: unknown key"),
        ({"model_args": {"global_pool": "map"}}, "global_pool: should be"),
        ({"model_args": []}, "model_args: should be a valid dictionary"),
        ({"pretrained_cfg": {"file": "/weights.pth"}}, "file: unknown key"),
        ({"pretrained_cfg": {"mean": [0.5] * 3, "std": [0] * 3}}, "three above zero as std"),
        ({"model_args": {}}, "32 wide, and its config.json implies 768.*num_heads"),
        ({"model_args": {"num_heads": 2, "img_size": 224}}, "37 positions do not suit images of 224"),
        ({"architecture": "resnet18", "model_args": {}}, r"weights lack conv1\.weight"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_other_settings_are_refused_by_name(vit, settings, words):
    (vit / "config.json").write_text(json.dumps(json.loads((vit / "config.json").read_text()) | settings))
    with pytest.raises(UserError, match=words):
        Backbone(find_backbone(str(vit)), SIZE, "cpu")


@pytest.mark.parametrize(
    ("name", "tensor", "words"),
    [
        ("blocks.0.attn.q_norm.weight", torch.ones(16), r"does not build: blocks\.0\.attn\.q_norm"),
        ("blocks.1.norm2.bias", None, r"lack blocks\.1\.norm2\.bias"),
        ("blocks.1.mlp.fc2.weight", torch.ones(32, 0), "is empty"),
    ],
)
def test_every_tensor_must_fit(vit, name, tensor, words):
    weights = load_file(vit / "model.safetensors") | {name: tensor}
    save_file({key: value for key, value in weights.items() if value is not None}, vit / "model.safetensors")
    with pytest.raises(UserError, match=words):
        Backbone(find_backbone(str(vit)), SIZE, "cpu")


def test_a_study_pins_it_and_can_tune_it(site, few_cells, vit, tmp_path):
    site.enrol("abc", few_cells)
    asked = {"model__image_size": 32, "model__tune": "blocks", "model__blocks": 1}
    terms = site.study(model__name=str(vit), **asked).terms
    assert terms.model.pin.kind_name == "timm"
    assert "timm" in facts(terms)["Kind of backbone"]
    assert {name.rsplit(".", 2)[0] for name in terms.model.trained} >= {"blocks.1", "blocks.1.attn", "norm"}
    assert not any(name.startswith("blocks.0") for name in terms.model.trained)

    store = tmp_path / "store"
    assert {keep_backbone(vit, store)} == kept_backbones(store)
    (vit / "model.safetensors").write_bytes(b"")
    with pytest.raises(UserError, match="not the one that the study pins"):
        pinned_backbone(terms.model.pin)
    checked_network(terms.model, 2, store)
