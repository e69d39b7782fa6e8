"""The default backbone's faster runtimes, held to transformers' own network."""

import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from transformers import Dinov2Config, Dinov2Model

from dopafed_common.inputs.backbones.embedding import Backbone
from dopafed_common.inputs.backbones.files import find_backbone
from dopafed_common.inputs.backbones.pin import LAYERS
from dopafed_common.inputs.backbones.runtimes import Runtime, has_openvino, runtime_for
from dopafed_common.inputs.cache import FeatureCache
from tiny_default import take_as_default

SIZE = 42
IMAGES = np.random.default_rng(0).random((40, 3, SIZE, SIZE), np.float32)
needs_openvino = pytest.mark.skipif(not has_openvino(), reason="needs OpenVINO")
RUNTIMES = [
    pytest.param(Runtime("openvino", "cpu", at_once=2), marks=needs_openvino),
    Runtime("slots", "cpu", at_once=16),
]
RUNTIMES += [Runtime("slots", "cuda", at_once=16)] * torch.cuda.is_available()


@pytest.fixture(scope="module")
def files(tiny_backbone, tmp_path_factory):
    """No weight has its initial value, the positions are for another size, and the patches make an odd grid."""
    folder = tmp_path_factory.mktemp("deep")
    torch.manual_seed(0)
    model = Dinov2Model(
        Dinov2Config(hidden_size=24, num_hidden_layers=4, num_attention_heads=2, image_size=64, patch_size=8)
    )
    for weight in model.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_bytes((tiny_backbone / "preprocessor_config.json").read_bytes())
    return find_backbone(str(folder))


@pytest.mark.parametrize("runtime", RUNTIMES, ids=lambda runtime: runtime.name)
@pytest.mark.parametrize("layers", LAYERS)
def test_a_runtime_computes_what_transformers_does(files, runtime, layers):
    theirs, ours = Backbone(files, SIZE, "cpu", layers), runtime.backbone(files, SIZE, layers, side_by_side=True)
    assert np.allclose(ours.embed(IMAGES[0]), theirs.embed(IMAGES[0]), atol=1e-4)
    assert not np.allclose(ours.embed(IMAGES[0]), theirs.embed(IMAGES[1]), atol=1e-2)
    if layers == "last":
        assert np.allclose(ours.patches(IMAGES[0]), theirs.patches(IMAGES[0]), atol=1e-4)
        assert np.allclose(
            ours.embed_with_tokens(IMAGES[0], 2)[1], theirs.embed_with_tokens(IMAGES[0], 2)[1], atol=1e-4
        )


@pytest.mark.parametrize("runtime", RUNTIMES, ids=lambda runtime: runtime.name)
def test_an_image_has_the_same_bits_alone_and_beside_others(files, runtime):
    backbone = runtime.backbone(files, SIZE, "merged", side_by_side=True)
    keys = list(map(str, range(len(IMAGES))))
    alone = list(map(backbone.embed, IMAGES[::-1], keys[::-1]))[::-1]
    with ThreadPoolExecutor(runtime.at_once) as threads:
        assert np.array_equal(list(threads.map(backbone.embed, IMAGES, keys)), alone)


def test_only_the_default_backbones_own_weights_get_another_runtime(files, tiny_backbone, monkeypatch):
    take_as_default(tiny_backbone, monkeypatch)
    assert runtime_for(find_backbone(str(tiny_backbone)), "cpu", quick=True).name == "openvino-cpu-float32"
    assert runtime_for(files, "cpu", quick=True).name == "torch-cpu-float32"


@needs_openvino
def test_openvino_is_imported_without_its_telemetry():
    module = "dopafed_common.inputs.backbones.openvino_network"
    program = f"import sys, {module}; print([name for name in sys.modules if 'vino' in name and 'telemetry' in name])"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"


def test_a_cache_that_is_busy_in_any_way_is_not_deleted(tmp_path):
    cache = FeatureCache(tmp_path, "kind")
    cache.put({"kept": np.ones(2, np.float32)})
    cache._database.execute("BEGIN")
    cache.get("kept")
    FeatureCache(tmp_path, "kind").put({"other": np.ones(2, np.float32)})
    with pytest.raises(sqlite3.OperationalError) as raised:
        cache._database.execute("DELETE FROM features")
    assert raised.value.sqlite_errorname == "SQLITE_BUSY_SNAPSHOT"
    cache.put({"late": np.ones(2, np.float32)})
    assert FeatureCache(tmp_path, "kind").get("kept") is not None
