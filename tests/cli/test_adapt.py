"""`adapt`, and what takes its run folder."""

import csv
import json
import shutil
import urllib.request

import numpy as np
import onnxruntime
import pytest
import safetensors
import torch

from dopafed import UserError, adapt, load_model
from dopafed.web.classifying import classifying_app
from dopafed.web.live import page_of
from dopafed_client.adaptation.fitting import ExampleProblem, Examples, fit_heads
from dopafed_client.adaptation.run import verdict
from dopafed_common.data.images import as_png, decode_resized
from dopafed_common.data.listing import read_listing, with_splits
from dopafed_common.hosting import hosting
from dopafed_common.inputs.backbones.files import find_backbone
from dopafed_common.inputs.machine import Machine
from dopafed_common.models.spec import HeadSpec, PatchGatSpec, PixelsSpec
from dopafed_common.reports.folder import MODEL, STUDENT, read_origin, read_products, write_run
from dopafed_common.reports.result import Outcome, Span, result_of
from dopafed_common.study.plan import Plan
from dopafed_common.study.terms import Study, Terms
from dopafed_common.tasks.exact_scoring import intervals, resampled
from dopafed_common.tasks.table import FINDINGS, SINGLE_LABEL
from dopafed_server.planning.models import model_spec
from finished import random_classifier
from hand_made import CNN, make_study
from programs import free_address, in_process

pytestmark = pytest.mark.usefixtures("seeded_noise")


def examples(task, size, *, knows, signal=1.0, images_each=1, seed=0, classes=3):
    """The features hold `signal` of the label. The shared logits hold `knows` of it, with noise of their own."""
    random = np.random.default_rng(seed)
    targets = random.integers(-1, 2, (size, classes)) if task is FINDINGS else random.integers(classes, size=size)
    wanted = np.array([task.objective.output_targets(target, classes) for target in targets])
    centred = np.nan_to_num(wanted - 0.5)
    features = np.pad(signal * centred, ((0, 0), (0, 20))) + random.normal(size=(size, classes + 20))
    logits = max(knows, 1) * (knows * centred + random.normal(size=wanted.shape))
    whole = Examples(torch.tensor(features).float(), torch.tensor(logits).float(), targets, wanted, np.arange(size))
    return whole.only(np.repeat(np.arange(size), images_each))


def scored(task, some, logits, weights):
    return task.metrics.weighted_scores(task.predictor.probabilities(logits).numpy(), some.labels, weights)


def three_scores(task, training, test, balanced=False):
    alone, adapted = fit_heads(ExampleProblem(task, training, balanced))
    measure = task.metrics.main_measure(balanced)
    found = [alone.logits(test), test.logits, adapted.logits(test)]
    return [scored(task, test, logits, np.ones((1, len(test))))[measure][0] for logits in found]


@pytest.mark.parametrize("task", [SINGLE_LABEL, FINDINGS], ids=["classes", "findings"])
@pytest.mark.parametrize(("knows", "signal", "gain"), [(0, 2, -0.015), (2, 0, -0.015), (1.5, 1.8, 0.03)])
def test_adapting_keeps_the_better_source_and_gains_from_both(task, knows, signal, gain):
    training, test = (examples(task, size, knows=knows, signal=signal, seed=size) for size in (400, 4000))
    alone, shared, adapted = three_scores(task, training, test)
    assert adapted > max(alone, shared) + gain > 0.6


def test_copies_of_a_patients_image_do_not_pass_for_validation():
    training = examples(SINGLE_LABEL, 40, knows=2, signal=0, images_each=10)
    _, shared, adapted = three_scores(SINGLE_LABEL, training, examples(SINGLE_LABEL, 4000, knows=2, signal=0, seed=1))
    assert adapted > shared - 0.04


def test_a_balanced_model_still_finds_the_class_that_the_hospital_lacks():
    training, test = (examples(SINGLE_LABEL, size, knows=2.5, seed=size) for size in (400, 3000))
    alone, shared, adapted = three_scores(SINGLE_LABEL, training.only(training.labels < 2), test, balanced=True)
    assert alone < 0.65 < shared - 0.05 < adapted


@pytest.mark.parametrize("task", [SINGLE_LABEL, FINDINGS], ids=["classes", "findings"])
def test_weighted_scores_are_the_plain_scores_of_repeated_images(task):
    some, counts = examples(task, 80, knows=1), np.random.default_rng(0).integers(3, size=80)
    logits, repeated = some.logits.round(), np.repeat(np.arange(80), counts)
    plain = task.metrics.score(
        task.predictor.probabilities(logits[repeated]).numpy(), some.labels[repeated].tolist(), list("abc"), "x"
    )
    for measure, (value,) in scored(task, some, logits, counts[None].astype(float)).items():
        assert value == pytest.approx(getattr(plain, measure))


def test_ten_images_of_one_patient_narrow_no_interval():
    found = []
    for each in (1, 10):
        some = examples(SINGLE_LABEL, 100, knows=1, images_each=each)
        draws = resampled(SINGLE_LABEL, some.labels, some.patients, {"shared": some.logits.softmax(1).numpy()})
        found.append(intervals(draws["shared"])["accuracy"])
    assert found[0] == found[1]
    assert found[0][1] - found[0][0] == pytest.approx(2 * 1.96 * 0.048, abs=0.02)


@pytest.mark.parametrize(
    ("right", "patients", "use", "words"),
    [
        ((0.6, 0.7, 0.9), 200, "adapted", "clearly higher than that of both"),
        ((0.7, 0.9, 0.7), 200, "shared", "Use the shared model"),
        ((0.9, 0.6, 0.7), 200, "alone", "--alone"),
        ((0.6, 0.9, 0.9), 200, "shared", "cannot tell it from the shared model"),
        ((0.89, 0.7, 0.9), 200, "adapted", "cannot tell whether it is better than training alone"),
        ((0.1, 0.2, 1.0), 10, "adapted", "cannot tell the three models apart"),
    ],
)
def test_the_verdict(right, patients, use, words):
    some = examples(SINGLE_LABEL, patients, knows=0)
    truth = torch.tensor(some.targets)
    logits = {
        name: torch.where(torch.arange(patients)[:, None] < share * patients, truth, -truth).float().softmax(1).numpy()
        for name, share in zip(("alone", "shared", "adapted"), right, strict=True)
    }
    found = verdict(resampled(SINGLE_LABEL, some.labels, some.patients, logits), "accuracy", patients)
    assert (found.use, found.is_clear) == (use, "cannot" not in words)
    assert words in found.words


def write_run_of(folder, spec, classes, name=MODEL):
    """A finished study, with random weights in place of what it trained."""
    model = spec if name == MODEL else CNN
    terms = dict(make_study(model=model, noise_multiplier=6.0)[0].terms) | {"classes": classes}
    study = Study.read(Terms.checked(terms, "The study").encoded())
    history = [Span(stage="training", first=1, last=10, hospitals=["h0", "h1", "h2"], lost=False)]
    products = {name: random_classifier(spec, classes).encoded()}
    write_run(folder, study, products, result_of(study, Outcome(history=history, test=None)))
    return folder


@pytest.fixture(scope="module")
def classes(cells):
    """The hospital lacks the last."""
    return [*sorted({record.label for record in read_listing(cells).records}), "<b>rare</b>"]


@pytest.fixture(scope="module")
def adapted(cells, classes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapted")
    run = write_run_of(folder / "run", CNN.model_copy(update={"image_size": 32}), classes)
    return run, folder / "own", in_process("adapt", run, cells, "--out", folder / "own", "--json")


def test_a_useless_shared_model_is_outdone_and_the_saved_model_has_the_stated_scores(adapted, cells, tmp_path):
    run, own, done = adapted
    found = json.loads(done.out)
    assert found["shared"]["accuracy"] < 0.7 < 0.85 < min(found["alone"]["accuracy"], found["adapted"]["accuracy"])
    assert (found["trained_on"] + found["scored_on"], found["verdict"]["use"]) == (150, "adapted")
    assert "No training image here has <b>rare</b>" in " ".join(found["notes"])
    assert "<b>rare" not in (own / "report.html").read_text()

    with (tmp_path / "labels.csv").open("w", newline="") as file:
        rows = [(record.path, record.label, record.split) for record in with_splits(read_listing(cells), 0).records]
        csv.writer(file).writerows([("file", "label", "split"), *rows])
    for name, folder in (("adapted", own), ("shared", run)):
        scores = json.loads(in_process("evaluate", folder, tmp_path, "--json").out)
        assert scores["confusion"] == found[name]["confusion"]
    assert adapt(run, cells, out=tmp_path / "alone", alone=True, progress=False)["saved"] == "alone"
    assert load_model(tmp_path / "alone").network.weight_of_shared == 0


def test_everything_that_holds_or_shows_the_model_says_that_it_is_not_private(adapted, cells):
    (_, own, done), image = adapted, next((cells / "images").iterdir())
    said = [
        done.err,
        *(in_process(*c).err for c in (("predict", own, image), ("evaluate", own, cells), ("export", own))),
    ]
    said += [(own / name).read_text() for name in ("report.html", "summary.txt", "adaptation.json", "model.onnx.json")]
    with safetensors.safe_open(own / MODEL, "np") as file:
        said.append(file.metadata()["dopafed"])
    said.append(onnxruntime.InferenceSession(own / "model.onnx").get_modelmeta().custom_metadata_map["dopafed"])
    app = classifying_app(load_model(own), read_origin(own), page_of(own), 10**6)
    with hosting(app, free_address()) as url:
        for route, body in (("", None), ("report", None), ("predict", image.read_bytes())):
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url + route, body) as answer:
                said.append(answer.read().decode())
    assert all("NOT PRIVATE" in text for text in said)
    assert json.loads((own / "model.onnx.json").read_text())["privacy"] is None
    assert all(path.stat().st_mode & 0o077 == 0 for path in own.iterdir())


def test_nothing_sends_it_or_builds_on_it(adapted, cells, tmp_path):
    run, own, _ = adapted
    assert "is not private" in in_process("simulate", cells, "--start-from", own, "--out", tmp_path / "a", status=2).err
    assert "is not private" in in_process("adapt", own, cells, "--out", tmp_path / "b", status=2).err
    shutil.copy(own / MODEL, swapped := shutil.copytree(run, tmp_path / "swapped"))
    with pytest.raises(UserError, match="sends no such model"):
        read_products(swapped)
    assert "is not private" in in_process("adapt", swapped, cells, "--out", tmp_path / "c", status=2).err


def test_mistakes_are_named_and_overwrite_nothing(adapted, cells, tmp_path):
    run, own, _ = adapted
    assert "not an empty folder" in in_process("adapt", run, cells, "--out", own, status=2).err
    assert "Give the hospital's DATA" in in_process("adapt", run, "--out", tmp_path / "a", status=2).err
    records = read_listing(cells).records[:8]
    for splits, words in ((["train"] * 8, "nothing could be scored"), (["train"] * 6 + ["test"] * 2, "at least 5")):
        rows = [f"{r.path},{r.label},{r.patient},{split}" for r, split in zip(records, splits, strict=True)]
        (tmp_path / "labels.csv").write_text("\n".join(["file,label,patient,split", *rows]))
        assert words in in_process("adapt", run, tmp_path, "--out", tmp_path / "a", status=2).err
    assert not (tmp_path / "a").exists()


@pytest.mark.parametrize("network", ["findings", "tuned", "patch-gat", "gat-lite"])
def test_other_models_are_adapted_and_exported(network, cells, classes, tiny_backbone, tmp_path):
    backbone = {"backbone": find_backbone(str(tiny_backbone)).pin, "image_size": 32}
    tuned = Plan().changed({"model.name": str(tiny_backbone), "model.image_size": 32, "model.tune": "whole"})
    spec, name = {
        "findings": lambda: (HeadSpec(features=48, components=0, bias=0.2, multi_label=True, **backbone), MODEL),
        "tuned": lambda: (model_spec(tuned, 0, Machine()), MODEL),
        "patch-gat": lambda: (PatchGatSpec(features=24, grid=2, **backbone), STUDENT),
        "gat-lite": lambda: (PixelsSpec(network="gat-lite", image_size=16), STUDENT),
    }[network]()
    found = adapt(write_run_of(tmp_path / "run", spec, classes, name), cells, out=tmp_path / "own", progress=False)
    assert found["adapted"]["auc"] > 0.6
    in_process("export", tmp_path / "own")
    images = sorted((cells / "images").iterdir())[:3]
    pixels = np.stack([decode_resized(path.read_bytes(), "", None, spec.image_size) for path in images])
    (answers,) = onnxruntime.InferenceSession(tmp_path / "own/model.onnx").run(None, {"pixels": pixels})
    assert np.allclose(answers, load_model(tmp_path / "own").predict(images), atol=1e-3)


def test_on_a_node_it_scores_those_whom_the_study_held_out_and_spends_nothing(site, cells, tmp_path):
    site.enrol("abc", data := shutil.copytree(cells, tmp_path / "data"))
    site.approve((job := site.job(evaluation__share=1.0, training__rounds=2)).study)
    for name in "abc":
        site.connect(name)
    node = site.nodes["a"]
    files = node.file_list(node.ledger().accounts()[job.study.digest].approval).files
    site.run(job)
    head = node.ledger().head()
    held_out = {file.patient for file in files if file.held_out}
    with open(next(file.path for file in files if not file.held_out), "ab") as changed:
        changed.write(b"\0")
    found = adapt(node.run_folder(job.study), out=tmp_path / "own", progress=False)
    assert (found["scored_on"], found["trained_on"]) == (len(held_out), 150 - len(held_out))
    assert found["notes"] == ["1 of the study's images have gone or changed, and are left out."]
    again = adapt(node.run_folder(job.study), data, out=tmp_path / "again", progress=False)
    assert again["scored_on"] == len(held_out)
    trained = next(file for file in files if not file.held_out)
    rows = [
        f"{r.path},{r.label},{r.patient.upper()}" for r in read_listing(data).records if r.patient != trained.patient
    ]
    (new := tmp_path / "new.png").write_bytes(as_png(np.eye(8, dtype=np.float32)[..., None].repeat(3, 2)))
    rows.append(f"{new},{job.study.terms.classes[0]},{trained.patient.upper()}")
    (tmp_path / "labels.csv").write_text("\n".join(["file,label,patient", *rows]))
    command = "adapt", node.run_folder(job.study), tmp_path / "labels.csv", "--json", "--out", tmp_path / "respelt"
    assert (
        "same options as when the dataset was added" in in_process(*command, "--patient-column", "none", status=2).err
    )
    assert json.loads(in_process(*command).out)["scored_on"] == len(held_out)
    assert node.ledger().head() == head
