"""A study that begins from an earlier one's model."""

import hashlib
import json

import numpy as np
import pytest
import safetensors.numpy

from dopafed import UserError, plan_study, simulate
from dopafed_common.display import silent
from dopafed_common.inputs.backbones.files import find_backbone
from dopafed_common.inputs.machine import Machine
from dopafed_common.models.spec import HeadSpec, PixelsSpec
from dopafed_common.reports.folder import MODEL, STUDENT
from dopafed_common.study.describe import describe
from dopafed_common.study.file import read_plan
from dopafed_server.planning.earlier import continued
from dopafed_server.rounds.delays import Limits
from dopafed_server.run_folder import RunFolder
from dopafed_server.stages.training import Training
from finished import random_classifier
from hand_made import CNN, server_statistics
from programs import in_process

pytestmark = pytest.mark.usefixtures("seeded_noise")

KEYS = {name: name * 64 for name in "abc"}


@pytest.fixture
def study(tmp_path):
    def written(spec, text="", classes=("x", "y", "z"), name=MODEL):
        (tmp_path / "first").mkdir(exist_ok=True)
        (tmp_path / "first" / name).write_bytes(random_classifier(spec, list(classes)).encoded())
        (tmp_path / "study.toml").write_text(f'hospitals = ["a", "b", "c"]\ntraining.start_from = "first"\n{text}')
        return tmp_path / "study.toml"

    return written


def job_of(study):
    run = RunFolder(study.parent / "run", read_plan(study), lambda *_: True)
    return run.job(lambda: KEYS, Machine(), silent, Limits.fixed(120))


def test_the_first_query_is_the_earlier_model_and_its_hash_is_in_the_study(study, tiny_backbone):
    pin = find_backbone(str(tiny_backbone)).pin
    spec = HeadSpec(backbone=pin, image_size=32, features=48, components=5, bias=0.2, balanced=True)
    job = job_of(path := study(spec))
    terms, content = job.study.terms, (path.parent / "first" / MODEL).read_bytes()
    assert (terms.classes, terms.start_from) == (list("xyz"), hashlib.sha256(content).hexdigest())
    assert terms.model == spec.model_copy(update={"balanced": False})
    assert terms.stage("statistics").dimension == 3
    words = "\n".join(describe(terms))
    assert terms.start_from in words
    assert "which this ε does not cover" in words

    training = Training(
        terms, terms.stage("training"), {}, server_statistics(terms, {}), job.inputs.pool, job.checkpoint
    )
    first, earlier = safetensors.numpy.load(training.query()), safetensors.numpy.load(content)
    assert first.keys() == earlier.keys() - {"prior", "emphasis"}
    assert all(np.array_equal(first[name], earlier[name]) for name in first)


def test_a_run_resumes_with_that_model_at_another_place_and_with_no_other_model(study):
    digest = job_of(path := study(CNN)).study.digest
    (path.parent / "first").rename(path.parent / "moved")
    path.write_text(path.read_text().replace("first", "moved"))
    assert job_of(path).study.digest == digest
    (model := random_classifier(CNN, list("xyz"))).network.linear.bias.data += 1
    (path.parent / "moved" / MODEL).write_bytes(model.encoded())
    with pytest.raises(UserError, match="other settings, files or hospitals"):
        job_of(path)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('classes = ["y", "x", "z"]', "in its order: x, y, z"),
        ("model.image_size = 64", "model.image_size is 64, and the earlier model has 8"),
        ('model.name = "squeezenet"', "the earlier model has 'cnn'"),
        ("multi_label = true", "the earlier model's is single label"),
        ("[distillation]", "no model is trained"),
    ],
)
def test_a_setting_that_contradicts_the_model_is_named(study, text, words):
    assert words in in_process("study", "plan", study(CNN, text), status=2).err


def test_a_student_or_a_damaged_model_is_refused(study):
    path = study(PixelsSpec(network="cnn", image_size=8), name=STUDENT)
    assert "has only a student" in in_process("study", "plan", path, status=2).err
    (path.parent / "first" / STUDENT).rename(model := path.parent / "first" / MODEL)
    assert "is a student" in in_process("study", "plan", path, status=2).err
    study(CNN)
    model.write_bytes(model.read_bytes()[:-4] + bytes(4))
    assert "is damaged" in in_process("study", "plan", path, status=2).err


def test_the_model_decides_the_task_and_what_goes_with_it(study):
    path = study(CNN.model_copy(update={"multi_label": True}), "training.augmentations = 2")
    plan = continued(read_plan(path))
    assert (plan.multi_label, plan.model.width, continued(plan)) == (True, 4, plan)
    assert plan_study(path)["privacy"]["start_from"]


def test_a_simulation_goes_on_from_the_model(study, few_cells, tmp_path):
    classes = sorted({line.split(",")[1] for line in (few_cells / "labels.csv").read_text().splitlines()[1:]})
    study(CNN, classes=classes).write_text("training = { rounds = 2, learning_rate = 1e-6 }")
    flags = {"study": tmp_path / "study.toml", "hospitals": 3, "adapt": False, "progress": False}
    result = simulate(few_cells, tmp_path / "second", start_from=tmp_path / "first", **flags)
    before, after = (safetensors.numpy.load_file(tmp_path / run / MODEL) for run in ("first", "second"))
    assert 0 < max(np.abs(before[name] - after[name]).max() for name in before) < 1e-4
    assert (result["format"], result["model"]) == (3, "cnn")
    assert result["privacy"]["start_from"] == json.loads((tmp_path / "second/study.json").read_text())["start_from"]
    assert "Training began from an earlier study" in (tmp_path / "second/report.html").read_text()
