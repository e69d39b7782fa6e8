"""Which backbones are allowed, and that nothing else of a backbone's description reaches transformers."""

import json
import shutil
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import pytest
import torch
import transformers

from dopafed_client.consent.approval import approve
from dopafed_common.errors import UserError
from dopafed_common.inputs.backbones.architectures import ARCHITECTURES
from dopafed_common.inputs.backbones.files import find_backbone, keep_backbone
from dopafed_common.inputs.backbones.settings import Scaling, checked_config, normalisation
from dopafed_common.inputs.reader import InputReader
from dopafed_common.models.tunable import loaded, require_tunable
from programs import in_process
from tiny_backbones import SIZE, write_backbone

ROUNDABOUT = {"attribute_map": {"note": "_attn_implementation"}, "note": "eager"}


@pytest.fixture
def changed(tiny_backbone, tmp_path):
    def change(settings, file="config.json"):
        path = shutil.copytree(tiny_backbone, tmp_path / "changed") / file
        path.write_text(settings if isinstance(settings, str) else json.dumps(json.loads(path.read_text()) | settings))
        return path.parent

    return change


def held_tensors(value):
    """Every tensor that a network holds, whether or not torch knows of it."""
    if isinstance(value, torch.Tensor):
        return [value.clone()]
    value = vars(value) if isinstance(value, torch.nn.Module) else value
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return [tensor for part in parts for tensor in held_tensors(part)]


@pytest.mark.parametrize("kind", ARCHITECTURES)
@torch.no_grad()
def test_an_architecture_keeps_its_features_and_has_no_randomness_and_no_memory(kind, tmp_path):
    """The table rests on reading transformers' code. This would notice a version in which that code has changed."""
    files = find_backbone(str(write_backbone(kind, tmp_path)))
    first, second = torch.rand(2, 1, 3, SIZE, SIZE)
    expected = loaded(replace(files, config=json.loads((tmp_path / "config.json").read_text())), "last")(first)

    embedding = loaded(files, "last")
    randomness, fresh = torch.get_rng_state(), held_tensors(embedding)
    other, used = embedding(second), held_tensors(embedding)
    assert torch.equal(embedding(first), expected)
    assert not torch.equal(other, expected)
    assert torch.equal(torch.get_rng_state(), randomness)
    assert all(torch.equal(*pair) for pair in zip(used, held_tensors(embedding), strict=True))
    assert (len(used) > len(fresh)) == bool(ARCHITECTURES[kind].why_frozen)
    checked_config(json.loads(transformers.AutoConfig.for_model(kind).to_json_string()), "the full size")


@pytest.mark.parametrize("kind", [kind for kind, row in ARCHITECTURES.items() if row.class_tokens is not None])
@torch.no_grad()
def test_merging_takes_the_mean_of_four_patches_and_keeps_the_other_tokens(kind, tmp_path):
    files, pixels = find_backbone(str(write_backbone(kind, tmp_path))), torch.rand(1, 3, SIZE, SIZE)
    whole, merged = (loaded(files, layers) for layers in ("mixed", "merged"))
    blocks, given = whole._network.plain_blocks().blocks, []
    first = len(blocks) // 2
    merged._network.plain_blocks().blocks[first].register_forward_pre_hook(lambda _, own: given.append(own[0]))
    states = whole.states(pixels, with_inner=True)
    assert merged(pixels).shape == whole(pixels).shape
    grid, special = states.layout.as_map(states.inner[first]), states.inner[first][:, : states.layout.before]
    means = [cell.mean(dim=(2, 3))[:, None] for rows in grid.split(2, dim=2) for cell in rows.split(2, dim=3)]
    assert torch.allclose(given[0], torch.cat([special, *means], dim=1), atol=1e-6)


@pytest.mark.parametrize("kind", ["resnet", "swin", "beit", "dinov3_vit"])
def test_patches_are_not_merged_where_the_blocks_know_their_places(kind, tmp_path):
    with pytest.raises(UserError, match='should be "mixed"'):
        loaded(find_backbone(str(write_backbone(kind, tmp_path))), "merged")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (ROUNDABOUT, r"(?s)attribute_map: unknown key.*note: unknown key"),
        ({"per_layer_config": {"0": {}}}, "per_layer_config: unknown key"),
        ({"num_register_tokens": 4}, "num_register_tokens: unknown key"),
        ({"\x1b[2J": 1}, r"'\\x1b\[2J': unknown key"),
        ({"\ud800": 1}, "is not valid"),
        ({"hidden_act": "xielu"}, "hidden_act: should be"),
        ({"hidden_size": 10**6}, "hidden_size: should be less than"),
        ({"num_hidden_layers": 10**40}, "num_hidden_layers: should be less than"),
        ({"num_hidden_layers": 10**400}, "num_hidden_layers: has too many digits"),
        ({"num_hidden_layers": True}, "num_hidden_layers: should be a valid integer"),
        ({"patch_size": 1}, "patch_size.*should be greater than"),
        ({"layer_norm_eps": float("nan")}, "layer_norm_eps: should be a finite number"),
        ({"model_type": "vit_mae"}, "'vit_mae' is not one that dopafed allows.*dinov2"),
        ({"model_type": "timm_wrapper"}, "'timm_wrapper' is not one"),
        ({"model_type": ["dinov2"]}, "is not one"),
        ('{"model_type": "dpt", "is_hybrid": true}', "is_hybrid: should be False"),
        ('[["model_type", "dinov2"]]', "should be a JSON object"),
        ("[" * 10**5, "not valid JSON"),
        ({"id2label": "x" * 8 * 10**6}, "larger than the 8 MB"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_other_settings_are_refused_by_name(changed, settings, words):
    with pytest.raises(UserError, match=words):
        find_backbone(str(changed(settings)))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"auto_map": {"AutoImageProcessor": "own.Processor"}}, "auto_map: unknown key"),
        ({"image_std": [0.2, 0, 0.2]}, "image_std.*should be greater than"),
        ({"image_mean": [0.5] * 4}, "image_mean.*at most 3"),
        ({"image_mean": [0.5] * 2}, "one or three numbers as image_mean"),
        ({"do_normalize": "false"}, "do_normalize: should be a valid boolean"),
        ("{}", "one or three numbers as image_mean"),
    ],
)
def test_other_preprocessing_is_refused_by_name(changed, settings, words):
    with pytest.raises(UserError, match=words):
        find_backbone(str(changed(settings, "preprocessor_config.json")))


def test_what_published_backbones_note_is_dropped():
    notes = {"architectures": ["Own"], "id2label": {"0": "cat"}, "torch_dtype": "float16", "_name_or_path": "a/b"}
    kept = {"model_type": "swin", "depths": [2, 2, 18, 2], "mlp_ratio": 4.0}
    assert checked_config(notes | kept | {"path_norm": True, "drop_path_rate": 0.1}, "it") == kept
    resizing = {"feature_extractor_type": "Own", "crop_pct": 0.875, "size": {"shortest_edge": 256}}
    assert normalisation(resizing | {"do_normalize": False}, "it") == Scaling.of(0, 1)


def test_settings_cannot_ask_for_much_more_memory_than_the_weights_fill(changed):
    files = find_backbone(str(changed({"hidden_size": 2048, "num_hidden_layers": 2})))
    with pytest.raises(UserError, match=r"its settings ask for 10\d,\d{3},\d{3} numbers"):
        loaded(files, "last")


def test_a_tuned_backbone_must_give_features_at_the_studys_size(tiny_backbone):
    embedding = loaded(find_backbone(str(tiny_backbone)), "last")
    with pytest.raises(UserError, match="cannot be trained on images of 4 pixels"):
        require_tunable(embedding, "it", 4)
    embedding.model.layernorm.bias[0] = torch.nan
    with pytest.raises(UserError, match="not finite"):
        require_tunable(embedding, "it", 32)


@pytest.mark.parametrize(("settings", "words"), [(ROUNDABOUT, "attribute_map"), ({"model_type": "vit_mae"}, "vit_mae")])
@pytest.mark.parametrize("tuning", [{}, {"model__tune": "lora"}])
def test_a_hospital_checks_for_itself(site, cells, tiny_backbone, changed, monkeypatch, tuning, settings, words):
    site.enrol("abc", cells)
    folder, node = changed(settings), site.nodes["a"]
    asked = {"model__name": str(folder), "model__image_size": 32, **tuning}
    with pytest.raises(UserError, match=words):
        site.study(**asked)
    with monkeypatch.context() as dishonest:
        sound = find_backbone(str(tiny_backbone)).config
        dishonest.setattr("dopafed_common.inputs.backbones.settings.checked_config", lambda *_: sound)
        node.keep_proposal(study := site.study(**asked))
    with pytest.raises(UserError, match=words):
        approve(node, study.digest, None)
    with closing(node.ledger()) as ledger:
        assert not ledger.accounts()
    assert words in in_process("node", "backbone", folder, "--home", site.folder / "a", status=2).err
    assert not node.backbones.exists()


def test_a_backbone_that_an_earlier_version_kept_and_cached_is_checked_again(site, cells, changed, monkeypatch):
    site.enrol("abc", cells)
    folder, node = changed({"note": "eager"}), site.nodes["a"]
    with monkeypatch.context() as earlier:
        earlier.setattr("dopafed_common.inputs.backbones.settings.checked_config", lambda config, _: config)
        model = site.study(model__name=str(folder), model__image_size=32).terms.model
        keep_backbone(folder, node.backbones)
        InputReader(model.input, node.machine("cpu"))
    shutil.rmtree(folder)
    with pytest.raises(UserError, match="note: unknown key"):
        InputReader(model.input, node.machine("cpu"))


def test_the_check_needs_no_torch(tiny_backbone):
    program = (
        "import sys; from dopafed_common.inputs.backbones.files import find_backbone; find_backbone(sys.argv[1]); "
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, tiny_backbone], check=True)
