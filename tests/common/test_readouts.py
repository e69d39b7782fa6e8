"""Each family's features and preprocessing, against transformers' own."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from torch.nn.functional import normalize

from dopafed_common.errors import UserError
from dopafed_common.inputs.backbones.architectures import ARCHITECTURES
from dopafed_common.inputs.backbones.embedding import Embedding
from dopafed_common.inputs.backbones.files import find_backbone, keep_backbone, pinned_backbone
from dopafed_common.inputs.backbones.settings import authors_scaling
from dopafed_common.inputs.machine import Machine
from dopafed_common.inputs.reader import InputReader
from dopafed_common.models.spec import HeadSpec
from dopafed_common.study.terms import Terms
from tiny_backbones import SIZE, write_backbone

PIXELS = torch.rand(2, 3, SIZE, SIZE, generator=torch.Generator().manual_seed(0))
SCALED = (PIXELS - 0.5) / 0.25
# transformers has no classifier for these, and their pooler is a layer that was never trained, or is absent.
FIRST_TOKEN = ("dpt", "internvl_vision", "yolos")
MEAN_OF_THE_MAP = ("glpn", "vitdet")
VARIANTS = [
    ("beit", {"use_mean_pooling": False}),
    ("cvt", {"cls_token": [False] * 3}),
    ("dinov2_with_registers", {"num_register_tokens": 13}),
    ("segformer", {"reshape_last_stage": False}),
]


def with_trained_norms(model):
    """At their first weights, most norms change no direction, and to skip one would not show."""
    for layer in model.modules():
        if "Norm" in type(layer).__name__:
            for weight in layer.parameters():
                weight.add_(0.3 * torch.randn_like(weight))
    return model.eval()


def authors_vector(kind, folder):
    """What transformers' classifier is given. The folder gets that classifier's weights."""
    config = transformers.AutoConfig.from_pretrained(folder)
    if type(config) not in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        (model := with_trained_norms(transformers.AutoModel.from_pretrained(folder))).save_pretrained(folder)
        last = (output := model(SCALED)).last_hidden_state
        if kind in MEAN_OF_THE_MAP:
            return last.mean(dim=(2, 3))
        return last[:, 0] if kind in FIRST_TOKEN else output.pooler_output
    model, given = with_trained_norms(transformers.AutoModelForImageClassification.from_pretrained(folder)), []
    model.save_pretrained(folder)
    last = next(getattr(model, name) for name in ("classifier", "head") if hasattr(model, name))
    last.register_forward_pre_hook(lambda _, inputs: given.append(inputs[0]))
    model(SCALED, output_hidden_states=True)  # Without them, CvT fails if it has no class token.
    return given[0].flatten(1)


@pytest.mark.parametrize(("kind", "changes"), [*((kind, {}) for kind in ARCHITECTURES), *VARIANTS], ids=str)
@torch.no_grad()
def test_the_features_hold_the_authors_vector(kind, changes, tmp_path):
    expected = authors_vector(kind, write_backbone(kind, tmp_path, **changes))
    usual = {"image_processor_type": "ViTImageProcessor", "image_mean": 0.5, "image_std": 0.25}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(usual))
    embedding = Embedding(find_backbone(str(tmp_path)))
    states = embedding.states(PIXELS)
    halves = embedding.pooled(states).chunk(2, dim=1)
    for part in expected.split(halves[0].shape[1], dim=1):  # DINOv2's classifier takes both.
        assert min((half - normalize(part)).abs().max() for half in halves) < 1e-5
    patches, grid = states.layout.patches(states.last), states.layout.as_map(states.last)
    assert torch.equal(grid.flatten(2).transpose(1, 2), patches)
    assert SIZE // grid.shape[2] in (16, 32, 48)


@pytest.mark.parametrize("name", ["CLIP", "Siglip", "ChineseCLIP"])
@torch.no_grad()
def test_a_model_of_images_and_text_gives_its_image_features(name, tiny_backbone, tmp_path):
    small = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = getattr(transformers, f"{name}Config")(text_config=small, vision_config=small | {"image_size": SIZE})
    (model := with_trained_norms(transformers.AutoModel.from_config(config))).save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_bytes((tiny_backbone / "preprocessor_config.json").read_bytes())
    found = Embedding(find_backbone(str(tmp_path)))(PIXELS)[:, :16]
    projected = normalize(getattr(model, "visual_projection", torch.nn.Identity())(found))
    assert torch.allclose(projected, normalize(model.get_image_features(SCALED).pooler_output), atol=1e-5)

    settings = json.loads((tmp_path / "config.json").read_text())
    tower = settings["vision_config"]
    older = settings | {"vision_config": {}, "vision_config_dict": tower | {"torchscript": False, "top_k": 50}}
    (tmp_path / "config.json").write_text(json.dumps(older))
    assert torch.equal(Embedding(find_backbone(str(tmp_path)))(PIXELS)[:, :16], found)
    for unknown in ({"auto_map": {}}, {"vision_config": tower | {"auto_map": {}}}):
        (tmp_path / "config.json").write_text(json.dumps(settings | unknown))
        with pytest.raises(UserError, match="auto_map: unknown key"):
            find_backbone(str(tmp_path))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {}) for name in ("Beit", "Bit", "CLIP", "ConvNext", "DeiT", "Donut", "DPT", "GLPN", "Levit")),
        *((name, {}) for name in ("MobileNetV1", "MobileNetV2", "PoolFormer", "Pvt", "Segformer", "Siglip", "Yolos")),
        ("ViT", {"do_rescale": False}),
        ("ViT", {"rescale_factor": 1 / 127.5, "do_normalize": False}),
        ("MobileViT", {}),
        ("MobileViT", {"do_flip_channel_order": False}),
        ("EfficientNet", {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.48, 0.47, 0.46]}),
        ("EfficientNet", {"include_top": False, "rescale_offset": True, "rescale_factor": 1 / 127.5}),
        ("EfficientNet", {"do_normalize": False}),
    ],
    ids=str,
)
def test_pixels_are_scaled_as_by_the_image_processor(name, settings, tiny_backbone):
    processor = getattr(transformers, f"{name}ImageProcessorPil")(**settings)
    image = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    whole = {key: False for key in ("do_resize", "do_center_crop", "do_pad", "do_thumbnail") if hasattr(processor, key)}
    expected = processor(Image.fromarray(image), return_tensors="pt", **whole).pixel_values
    scaling = authors_scaling(json.loads(processor.to_json_string()), "dinov2", name)
    embedding, given = Embedding(replace(find_backbone(str(tiny_backbone)), scaling=scaling)), []
    embedding.model.embeddings.register_forward_pre_hook(lambda _, inputs: given.append(inputs[0]))
    embedding(torch.from_numpy(image).permute(2, 0, 1)[None] / 255)
    assert torch.allclose(given[0], expected, atol=1e-4)


def test_a_file_that_names_no_processor_has_that_of_its_architecture():
    assert authors_scaling({}, "mobilevitv2", "it").is_bgr
    with pytest.raises(UserError, match="rescale_factor: should be greater"):
        authors_scaling({"do_normalize": False, "rescale_factor": 0}, "vit", "it")


@pytest.mark.parametrize("kind", ["swin", "convnext", "efficientnet", "deit"])
@torch.no_grad()
def test_a_pin_without_a_kind_keeps_its_features_and_its_cache(kind, cells, tmp_path):
    files = find_backbone(str(folder := write_backbone(kind, tmp_path / "backbone")))
    earlier = files.pin.model_copy(update={"kind_name": None})
    assert (files.pin.model_dump()["kind"], earlier.model_dump()["kind"]) == ("transformers", None)
    last = transformers.AutoModel.from_pretrained(folder)(SCALED).last_hidden_state
    halves = (last.amax(dim=(2, 3)), last.mean(dim=(2, 3))) if last.dim() == 4 else (last[:, 0], last[:, 1:].mean(1))
    expected = torch.cat([normalize(half) for half in halves], dim=1)
    assert torch.equal(Embedding(pinned_backbone(earlier))(PIXELS), expected)

    def read(pin, cache):
        spec = HeadSpec(image_size=SIZE, backbone=pin, features=expected.shape[1], components=0, bias=0.2)
        return InputReader(spec.input, Machine(cache)).read(sorted((cells / "images").iterdir())[:2])

    before, now = (read(pin, tmp_path / "cache") for pin in (earlier, files.pin))
    assert not np.array_equal(before, now)
    assert np.array_equal(now, read(files.pin, None))
    assert np.array_equal(before, read(earlier, tmp_path / "cache"))
    assert keep_backbone(folder, tmp_path / "store") == earlier.sha256


def test_only_a_study_whose_features_are_new_needs_the_new_format(site, few_cells, tiny_backbone, tmp_path):
    site.enrol("abc", few_cells)
    asked = {"model__image_size": SIZE}
    usual, new = (
        site.study(model__name=str(folder), **asked) for folder in (tiny_backbone, write_backbone("swin", tmp_path))
    )
    assert (usual.terms.model.pin.kind_name, new.terms.model.pin.kind_name) == (None, "transformers")
    with pytest.raises(UserError, match=r"backbone\.kind: should be"):
        Terms.checked(new.document.replace(b'"transformers"', b'"pickle"'), "The study")
