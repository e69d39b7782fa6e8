"""Studies of SqueezeNet and of tuned backbones, through a real server and real hospitals."""

import json
import os
import shutil
from contextlib import closing
from pathlib import Path

import pytest
import safetensors.torch
import torch

from dopafed import load_model
from dopafed.simulation.demo import write_cells
from dopafed_client.consent.approval import approve
from dopafed_common.display import silent
from dopafed_common.errors import UserError
from dopafed_common.inputs.backbones.files import find_backbone
from dopafed_common.inputs.machine import Machine
from dopafed_common.models.networks import SqueezeFeatures
from dopafed_common.models.tunable import loaded
from dopafed_common.study.file import read_plan
from dopafed_common.study.guarantee import guarantee
from dopafed_common.study.plan import Plan
from dopafed_server.planning.earlier import checkpoint_of
from dopafed_server.rounds.delays import Limits
from dopafed_server.run_folder import RunFolder
from programs import in_process

pytestmark = pytest.mark.usefixtures("seeded_noise")

EXAMPLE = Path(__file__).parents[2] / "examples" / "dopamine.toml"
FIRST = "features.0.weight"


@pytest.fixture
def example(tmp_path):
    """Beside a file like the standard checkpoint."""
    weights = SqueezeFeatures().state_dict(prefix="features.") | {"classifier.1.weight": torch.zeros(1000, 512, 1, 1)}
    torch.save(weights, tmp_path / "squeezenet1_1-b8a52dc0.pth")
    return Path(shutil.copy(EXAMPLE, tmp_path))


def job_of(plan, folder):
    identities = {name: f"{place:064x}" for place, name in enumerate(plan.hospitals)}
    return RunFolder(folder, plan, lambda *_: True).job(lambda: identities, Machine(), silent, Limits.fixed(120))


def test_the_example_is_the_papers_experiment(example, tmp_path):
    plan = read_plan(example).changed({"classes": list("abcde")})
    terms = job_of(plan, tmp_path / "run").study.terms
    stage = terms.stage("training")
    assert (stage.rounds, stage.sampling_rate, stage.bound, stage.noise_multiplier) == (3000, 0.03425, 2, 1.15)
    assert (stage.dimension, len(terms.hospitals), terms.privacy.colluders) == (725_061, 10, 0)
    assert 8 < guarantee(terms).epsilon < 10.8
    with pytest.raises(UserError, match="more than its budget of 3"):
        job_of(plan.changed({"privacy.epsilon": 3.0}), tmp_path / "other")

    moved = shutil.move(plan.model.checkpoint, tmp_path / "moved.pth")
    plan = plan.changed({"model.checkpoint": str(moved)})
    assert job_of(plan, tmp_path / "run").study.terms == terms
    torch.save(SqueezeFeatures().state_dict(prefix="features."), moved)
    with pytest.raises(UserError, match="other settings, files"):
        job_of(plan, tmp_path / "run")


def test_squeezenet_trains_from_its_checkpoint_in_real_processes(example, cells, tmp_path):
    example.write_text(example.read_text().replace("rounds = 3000", "rounds = 2"))
    out = tmp_path / "run"
    in_process(
        "simulate", cells, "--study", example, "--hospitals", 3, "--image-size", 32, "--device", "auto", "--out", out
    )
    result = json.loads((out / "result.json").read_text())
    assert (result["model"], result["rounds"]) == ("squeezenet", {"done": 5, "lost": 0})
    moved = load_model(out).network.state_dict()[FIRST] - checkpoint_of(read_plan(example)).weights[FIRST]
    # Two steps of 0.002 times the noise, 1.15 × 2, over a batch of about eight.
    assert 5e-4 < moved.std() < 3e-3


class Runs:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ({FIRST: Runs()}, "not a file of weights alone"),
        ({FIRST: torch.zeros(96, 3, 7, 7)}, f"its {FIRST} is missing, has another shape"),
        ([1, 2], "damaged"),
        (None, "no checkpoint at"),
    ],
)
def test_a_wrong_checkpoint_is_refused_and_never_run(content, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if content:
        torch.save(content, "file.pth")
    with pytest.raises(UserError, match=words):
        checkpoint_of(Plan().changed({"model.name": "squeezenet", "model.checkpoint": "file.pth"}))
    assert not Path("ran").exists()


def test_a_checkpoint_may_be_safetensors(example, tmp_path):
    plan = read_plan(example)
    safetensors.torch.save_file(weights := checkpoint_of(plan).weights, tmp_path / "same")
    found = checkpoint_of(plan.changed({"model.checkpoint": str(tmp_path / "same")})).weights
    assert all(torch.equal(found[name], weights[name]) for name in weights)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model.name": "cnn", "model.tune": "lora"}, "tune is for a backbone"),
        ({"model.checkpoint": "x"}, "checkpoint is for squeezenet"),
        ({"model.name": "squeezenet", "model.image_size": 16}, "at least 32"),
        ({"model.tune": "whole", "model.rank": 2}, "rank needs"),
        ({"model.blocks": 2}, "blocks needs"),
        ({"training.augmentations": 2}, "needs a network that is trained"),
        ({"model.tune": "lora", "distillation.share": 0.5}, "needs cnn or a frozen backbone"),
    ],
)
def test_settings_that_do_not_go_together_are_refused(changes, words):
    with pytest.raises(UserError, match=words):
        Plan().changed(changes)


@pytest.mark.parametrize(("architecture", "tune"), [("ResNet", "lora"), ("ViT", "blocks")])
def test_a_tuned_backbone_is_trained_scored_and_handed_over(site, few_cells, backbones, architecture, tune, tmp_path):
    site.enrol("abc", write_cells(tmp_path / "cells", patients=120, images_each=1))
    settings = {"model__name": str(backbones(architecture)), "model__tune": tune, "model__image_size": 32}
    job = site.job(
        **settings, training__rounds=2, training__augmentations=2, evaluation__share=0.3, data__test=str(few_cells)
    )
    site.approve(job.study)
    for name in "abc":
        site.connect(name)
    result = site.run(job)
    assert (result.rounds.done, result.rounds.lost) == (9, 0)
    assert result.evaluation.patients > 30

    model = load_model(site.nodes["a"].run_folder(job.study))
    assert (model.classify(job.inputs.test) == load_model(job.folder).classify(job.inputs.test)).all()
    pixels, untrained = torch.from_numpy(job.inputs.test[:2]), loaded(find_backbone(settings["model__name"]), "last")
    assert not torch.equal(model.network.embedding(pixels), untrained(pixels))
    assert model.domain.appearance is not None
    assert model.warnings(sorted((few_cells / "images").iterdir())[:4]) == [""] * 4
    assert "Augmentation" in (job.folder / "report.html").read_text()
    if tune == "lora":
        in_process("export", job.folder, "--out", tmp_path / "model.onnx")


def test_a_hospital_refuses_an_unfit_network_before_anything_is_reserved(site, few_cells, backbones, monkeypatch):
    site.enrol("abc", few_cells)
    monkeypatch.setattr("dopafed_server.planning.models.require_tunable", lambda *_: None)
    study = site.study(model__name=str(backbones("Levit")), model__tune="lora", model__image_size=96)
    (node := site.nodes["a"]).keep_proposal(study)
    with pytest.raises(UserError, match="cannot be tuned"):
        approve(node, study.digest, None)
    with closing(node.ledger()) as ledger:
        assert not ledger.accounts()


def test_compare_takes_a_tuned_backbone(backbones, tmp_path):
    cells = write_cells(tmp_path / "cells", patients=20, images_each=1)
    (tmp_path / "study.toml").write_text("training = { rounds = 1, noise_multiplier = 9.0 }")
    model = "--model", backbones("ResNet"), "--tune", "blocks", "--image-size", 32, "--study", tmp_path / "study.toml"
    in_process(
        "compare", cells, *model, "--hospitals", 3, "--epsilon", 8, "--runs", 1, "--no-tuning", "--out", tmp_path
    )
    assert len(json.loads((tmp_path / "comparison.json").read_text())["results"]) == 6


def test_the_shorter_example_has_the_papers_hospitals_and_budget():
    paper, shorter = read_plan(EXAMPLE), read_plan(EXAMPLE.with_stem("dopamine-resnet"))
    assert (shorter.hospitals, shorter.privacy, shorter.model.tune) == (paper.hospitals, paper.privacy, "whole")
