import itertools
import json
import shutil
from contextlib import closing

import numpy as np
import pytest
import torch
import transformers
from torch.nn.functional import normalize

from dicoms import write_dicom
from dopafed_common.data.decoding.pixels import ct_window_of
from dopafed_common.data.images import load_image, resized
from dopafed_common.display import silent
from dopafed_common.errors import UserError
from dopafed_common.inputs.backbones.embedding import Backbone, Embedding
from dopafed_common.inputs.backbones.files import find_backbone
from dopafed_common.inputs.backbones.pin import LAYERS
from dopafed_common.inputs.embedder import Embedder
from dopafed_common.inputs.machine import Machine
from dopafed_common.inputs.reader import InputReader
from dopafed_common.models.spec import HeadSpec, PatchGatSpec
from tiny_default import take_as_default
from unpaced import prepare_unpaced

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]


def spec_of(folder, size=32, layers="last"):
    files = find_backbone(str(folder))
    features = Embedder(files, size, Machine(), layers).feature_count()
    return HeadSpec(image_size=size, backbone=files.pin, features=features, components=0, bias=0.2, layers=layers)


@pytest.fixture
def paths(cells):
    return sorted((cells / "images").iterdir())[:75]


@pytest.fixture
def resnet(backbones):
    """A backbone with batch normalisation."""
    return backbones("ResNet")


@pytest.mark.parametrize("device", DEVICES)
def test_features_are_the_class_token_and_the_mean_patch(tiny_backbone, paths, device):
    pixels = torch.from_numpy(np.stack([resized(load_image(path), 48) for path in paths]))
    with torch.no_grad():
        tokens = transformers.AutoModel.from_pretrained(tiny_backbone)((pixels - 0.5) / 0.25).last_hidden_state
    expected = torch.cat([normalize(tokens[:, 0]), normalize(tokens[:, 1:].mean(1))], dim=1).numpy()
    assert np.allclose(
        InputReader(spec_of(tiny_backbone, 48).input, Machine(device=device)).read(paths), expected, atol=1e-5
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("backbone", "layers"),
    [*itertools.product(["tiny_backbone", "resnet"], ["last", "middle", "mixed"]), ("tiny_backbone", "merged")],
)
def test_an_images_features_do_not_depend_on_its_batch(backbone, layers, paths, device, request):
    reader = InputReader(spec_of(request.getfixturevalue(backbone), layers=layers).input, Machine(device=device))
    together = reader.read(paths)
    assert np.array_equal(reader.read(paths[3:]), together[3:])
    assert np.array_equal(reader.read(paths[5:6]), together[5:6])
    assert not np.array_equal(together[0], together[1])


def tokens_of(head, grid):
    return PatchGatSpec(image_size=head.image_size, backbone=head.backbone, features=head.features // 2, grid=grid)


@pytest.mark.parametrize("device", DEVICES)
def test_tokens_are_the_patches_of_each_cell(tiny_backbone, paths, device):
    pixels = torch.from_numpy(np.stack([resized(load_image(path), 32) for path in paths]))
    with torch.no_grad():
        tokens = transformers.AutoModel.from_pretrained(tiny_backbone)((pixels - 0.5) / 0.25).last_hidden_state
    cells = [[1, 2, 5, 6], [3, 4, 7, 8], [9, 10, 13, 14], [11, 12, 15, 16]]
    expected = torch.stack([normalize(tokens[:, cell].mean(1)) for cell in cells], dim=1)
    found = InputReader(tokens_of(spec_of(tiny_backbone), 2).input, Machine(device=device)).read(paths)
    assert np.allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("backbone", ["tiny_backbone", "resnet"])
def test_tokens_are_cached_by_grid_together_with_the_features(backbone, paths, tmp_path, monkeypatch, request):
    head, machine = spec_of(request.getfixturevalue(backbone)), Machine(tmp_path / "cache")
    features = InputReader(head.input, Machine()).read(paths)
    coarse, fine = (InputReader(tokens_of(head, grid).input, machine).read(paths) for grid in (2, 4))
    assert (coarse.shape[1], fine.shape[1]) == (4, 16)
    monkeypatch.delattr(Embedding, "states")
    assert np.array_equal(InputReader(tokens_of(head, 2).input, machine).read(paths), coarse)
    assert np.array_equal(InputReader(head.input, machine).read(paths), features)


def test_the_cache_goes_by_content_and_image_size(tiny_backbone, paths, tmp_path, monkeypatch):
    machine, spec, larger = Machine(tmp_path / "cache"), spec_of(tiny_backbone), spec_of(tiny_backbone, 48)
    first = InputReader(spec.input, machine).read(paths[:9])
    embedded, embed = [], Backbone.embed
    monkeypatch.setattr(Backbone, "embed", lambda *given: embedded.append(1) or embed(*given))

    renamed = shutil.copy(paths[0], tmp_path / "renamed.png")
    assert np.array_equal(
        InputReader(spec.input, machine).read([*paths[:10], renamed])[[*range(9), 10]], first[[*range(9), 0]]
    )
    assert len(embedded) == 2  # Loading the backbone takes a blank.
    InputReader(larger.input, machine).read(paths[:2])
    assert len(embedded) == 6  # At a new size, so does counting its features.


@pytest.mark.parametrize("file", ["model.safetensors", "config.json", "preprocessor_config.json"])
def test_a_changed_backbone_is_refused(tiny_backbone, tmp_path, file):
    spec = spec_of(shutil.copytree(tiny_backbone, tmp_path / "copy"))
    with (tmp_path / "copy" / file).open("ab") as content:
        content.write(b" ")
    with pytest.raises(UserError, match="not the one that the study pins"):
        InputReader(spec.input, Machine())


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"auto_map": {"AutoModel": "own.Model"}}, "auto_map: unknown key"),
        ({"_attn_implementation_internal": "eager"}, "_attn_implementation_internal: unknown key"),
        ({"num_hidden_layers": 2}, "weights lack"),
        ({"model_type": "unheard-of"}, "cannot serve as a backbone"),
    ],
)
def test_an_unfit_backbone_is_refused(tiny_backbone, tmp_path, settings, words):
    config = shutil.copytree(tiny_backbone, tmp_path / "copy") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    with pytest.raises(UserError, match=words):
        spec_of(config.parent)


def test_a_wrong_number_of_features_is_refused_before_any_image_is_read(tiny_backbone):
    with pytest.raises(UserError, match="does not give the 7 features"):
        InputReader(spec_of(tiny_backbone).model_copy(update={"features": 7}).input, Machine())


def test_pickled_weights_are_never_read(tiny_backbone, tmp_path):
    folder = shutil.copytree(tiny_backbone, tmp_path / "copy")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(UserError, match=r"lacks model\.safetensors"):
        find_backbone(str(folder))


def test_a_backbone_whose_tokens_fail_is_refused_even_by_a_hospital_without_images(
    tiny_backbone, tmp_path, monkeypatch
):
    monkeypatch.delattr(Embedding, "tokens")
    head, machine = spec_of(tiny_backbone), Machine(tmp_path / "cache")
    InputReader(head.input, machine)
    with pytest.raises(UserError, match="gives no grid of tokens"):
        InputReader(tokens_of(head, 2).input, machine)


def test_an_interrupted_embedding_goes_on_where_it_was(tiny_backbone, paths, tmp_path, monkeypatch):
    def interrupt(job, done, total):
        if done >= 40:
            raise KeyboardInterrupt

    spec, machine = spec_of(tiny_backbone), Machine(tmp_path / "cache")
    expected = InputReader(spec.input, Machine()).read(paths)
    with pytest.raises(KeyboardInterrupt):
        InputReader(spec.input, machine).read(paths, progress=interrupt)
    embedded, embed = [], Backbone.embed
    monkeypatch.setattr(Backbone, "embed", lambda *given: embedded.append(1) or embed(*given))
    assert np.array_equal(InputReader(spec.input, machine).read(paths), expected)
    assert len(embedded) == 1 + 35


def test_the_cache_tells_ct_windows_apart(tiny_backbone, tmp_path):
    units = np.arange(64, dtype=np.int16).reshape(8, 8) * 10
    scan = write_dicom(tmp_path / "ct", units, Modality="CT", RescaleSlope=1, RescaleIntercept=0)
    spec, machine = spec_of(tiny_backbone), Machine(tmp_path / "cache")
    specs = [spec.model_copy(update={"ct_window": ct_window_of(window)}) for window in (None, (40, 400), (40, 80))]
    assert len({InputReader(spec.input, machine).read([scan]).tobytes() for spec in specs}) == 3


@pytest.mark.parametrize(("depth", "blocks"), [(12, (6, 8, 9, 10)), (4, (2, 3, 3, 4))])
def test_inner_features_are_those_of_the_stated_blocks_and_have_caches_of_their_own(
    depth, blocks, tiny_backbone, paths, tmp_path
):
    config = transformers.AutoConfig.from_pretrained(
        tiny_backbone, num_hidden_layers=depth, out_indices=None, out_features=None, initializer_range=0.1
    )
    (model := transformers.Dinov2Model(config).eval()).save_pretrained(tmp_path / "deep")
    shutil.copy(tiny_backbone / "preprocessor_config.json", tmp_path / "deep")
    pixels, after = torch.from_numpy(np.stack([resized(load_image(path), 32) for path in paths[:8]])), {}
    with torch.no_grad():
        states = model.embeddings((pixels - 0.5) / 0.25)
        for number, block in enumerate(model.encoder.layer, 1):
            states = block(states)
            after[number] = normalize(torch.layer_norm(states[:, 1:], (24,)).mean(1))
        token = normalize(model.layernorm(states)[:, 0])
    machine = Machine(tmp_path / "cache")
    last, middle, mixed = (
        InputReader(spec_of(tmp_path / "deep", layers=name).input, machine).read(paths[:8])
        for name in ("last", "middle", "mixed")
    )
    assert np.allclose(last[:, :24], token, atol=1e-5)
    six, eight, nine, ten = (after[number] for number in blocks)
    assert np.allclose(middle, torch.cat([six, nine], dim=1), atol=1e-5)
    assert np.allclose(mixed, 2**0.5 * normalize(six + eight + 0.5 * ten + 0.6 * token), atol=1e-5)


@pytest.fixture
def with_bfloat16(tiny_backbone, monkeypatch):
    take_as_default(tiny_backbone, monkeypatch, bfloat16=True)


@pytest.mark.usefixtures("with_bfloat16")
@pytest.mark.parametrize("layers", LAYERS)
def test_quick_features_are_close_and_depend_on_no_batch_and_no_earlier_reading(layers, tiny_backbone, paths, tmp_path):
    spec, machine = spec_of(tiny_backbone, layers=layers), Machine(tmp_path / "cache")
    exact, uncached = InputReader(spec.input, machine).read(paths), InputReader(spec.input, Machine(), quick=True)
    quick = InputReader(spec.input, machine, quick=True).read(paths)
    assert 1e-5 < np.abs(quick - exact).max() < 0.02
    assert np.array_equal(uncached.read(paths[3:]), quick[3:])
    assert np.array_equal(uncached.read(paths[5:6]), quick[5:6])
    assert np.array_equal(InputReader(spec.input, machine).read(paths), exact)


@pytest.mark.usefixtures("with_bfloat16")
def test_other_backbones_stay_in_float32(resnet, paths):
    spec = spec_of(resnet)
    assert np.array_equal(*(InputReader(spec.input, Machine(), quick=quick).read(paths[:8]) for quick in (False, True)))


@pytest.mark.usefixtures("with_bfloat16")
def test_a_hospital_trains_on_quick_features_and_scores_exact_ones(tiny_backbone, cells, site):
    site.enrol("abc", cells)
    site.approve(study := site.study(model__name=str(tiny_backbone), model__image_size=32, evaluation__share=0.1))
    node = site.nodes["a"]
    with closing(node.ledger()) as ledger:
        files = node.file_list(ledger.accounts()[study.digest].approval)
    prepared = prepare_unpaced(files, [], study.terms, node.patient_key(), node.machine("cpu"), silent)
    for cohort, quick in (
        (prepared["training"]._source._cohorts[0], True),
        (prepared["evaluation"]._source._cohorts[0], False),
    ):
        assert np.array_equal(
            cohort.inputs, InputReader(study.terms.model.input, Machine(), quick=quick).read(cohort.paths)
        )


def test_a_backbone_that_mixes_images_gets_them_one_at_a_time(tiny_backbone, paths, monkeypatch):
    states = Embedding.states
    monkeypatch.setattr(Embedding, "states", lambda self, pixels: states(self, pixels / (0.5 + pixels.max())))
    reader = InputReader(spec_of(tiny_backbone).input, Machine())
    assert np.array_equal(reader.read(paths[:8])[5:], reader.read(paths[5:8]))


def test_an_image_on_which_the_backbone_fails_is_skipped_and_changes_no_other(tiny_backbone, paths, monkeypatch):
    reader, states, skipped = InputReader(spec_of(tiny_backbone).input, Machine()), Embedding.states, {}
    expected, marked = reader.read(paths[:10]), torch.from_numpy(resized(load_image(paths[2]), 32))

    def fussy(self, pixels):
        assert not any(torch.equal(image, marked) for image in pixels)
        return states(self, pixels)

    monkeypatch.setattr(Embedding, "states", fussy)
    expected[2] = 0
    assert np.array_equal(reader.read(paths[:10], skip=skipped.__setitem__), expected)
    assert list(skipped) == [2]
    with pytest.raises(UserError, match=f"fails on {paths[2]}"):
        reader.read(paths[:10])


def test_a_review_names_the_layers_and_a_model_has_one_choice_of_them(tiny_backbone):
    said = {layers: spec_of(tiny_backbone, layers=layers).facts.get("Features") for layers in LAYERS}
    assert len(set(said.values())) == len(LAYERS)
    assert "merged patches" in said["merged"]
