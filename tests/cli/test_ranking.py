"""`compare --backbones`."""

import csv
import json
import shutil
from statistics import mean

import pytest
from safetensors.torch import load_file, save_file

import dopafed
from dopafed.simulation.comparison.training import Trainer
from dopafed.simulation.shares import share_out
from dopafed_common.inputs.reader import InputReader
from programs import in_process


@pytest.fixture
def blind(tiny_backbone, tmp_path):
    """It gives the same features for every image."""
    folder = shutil.copytree(tiny_backbone, tmp_path / "blind")
    weights = load_file(folder / "model.safetensors")
    weights["embeddings.patch_embeddings.projection.weight"].zero_()
    save_file(weights, folder / "model.safetensors")
    return folder


def test_backbones_are_ranked_under_noise_without_the_test_split(cells, backbones, blind, tmp_path, monkeypatch):
    sighted = backbones("ResNet")
    read, models, seen, trained = InputReader.read, Trainer.models, set(), []

    def noting(self, terms, method, setting, shares, random):
        trained.append((terms.privacy.epsilon, method.noise, [share.tolist() for share in shares]))
        return models(self, terms, method, setting, shares, random)

    monkeypatch.setattr(InputReader, "read", lambda self, paths, **k: seen.update(paths) or read(self, paths, **k))
    monkeypatch.setattr(Trainer, "models", noting)
    (tmp_path / "study.toml").write_text("model.image_size = 32")
    command = "compare", cells, "--study", tmp_path / "study.toml", "--out", tmp_path, "--hospitals", 3
    done = in_process(*command, "--backbones", f"{blind}, {sighted}@middle", "--epsilon", "8", "--runs", 3)

    first, second = json.loads((tmp_path / "backbones.json").read_text())["backbones"]
    assert (first["name"], first["layers"], second["name"]) == (str(sighted), "middle", str(blind))
    assert first["score"] > second["score"] + 0.1
    lines = list(csv.DictReader((tmp_path / "backbones.csv").read_text().splitlines()))
    assert mean(float(line["accuracy"]) for line in lines[:3]) == pytest.approx(first["score"])
    assert f"| {100 * (first['score'] - second['score']):.1f} ±" in done.out.splitlines()[5]
    assert "No ε covers them" in done.err

    listing = share_out(cells, None, 3, "iid", {}).listing
    assert seen >= {record.path for record in listing.split("train")}
    assert listing.split("test")
    assert not seen & {record.path for record in listing.split("test")}
    assert trained[:3] == trained[3:]
    assert trained[0] != trained[1]
    assert {one[:2] for one in trained} == {(8, "shared")}
    assert "already holds" in in_process(*command, "--backbones", blind, status=2).err


def test_a_slip_is_told_before_any_image_is_embedded(cells, tiny_backbone, tmp_path, monkeypatch):
    monkeypatch.delattr(InputReader, "read")
    for last, words in (
        ("cnn", "different backbones"),
        ("", "different backbones"),
        (tiny_backbone, "different backbones"),
        (f"{tiny_backbone}@first", "model.layers"),
        (tmp_path, "lacks config.json"),
    ):
        with pytest.raises(dopafed.UserError, match=words):
            dopafed.compare(cells, tmp_path, backbones=[str(tiny_backbone), str(last)], progress=False)
    assert "Leave out --model" in in_process("compare", cells, "--backbones", "a", "--model", "b", status=2).err
