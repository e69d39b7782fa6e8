"""Studies that predict a number."""

import csv
import io
import json
import urllib.request

import numpy as np
import onnxruntime
import pytest
from PIL import Image

import dopafed as api
from dopafed.web.classifying import classifying_app
from dopafed_common.hosting import hosting
from dopafed_common.reports.folder import read_result
from programs import free_address, in_process

pytestmark = pytest.mark.usefixtures("seeded_noise")

EPSILON = 30


@pytest.fixture(scope="module")
def tints(tmp_path_factory):
    """Exams of two pictures, which are the redder the larger their number is. It lies from −5,000 to −3,000.

    Every second exam is also green, which says nothing of its number. Like real images, these then differ in more than
    one way. A head scales centred features to unit length, so of a single direction it would keep only the sign.
    """
    folder, random, rows = tmp_path_factory.mktemp("tints"), np.random.default_rng(0), ["file;exam;depth;split"]
    for exam, share in enumerate(random.random(360)):
        for side in range(2):
            colour = np.array([150 * share, 190 * (exam % 2), 150 * (1 - share)])
            pixels = random.integers(60, size=(16, 16, 3)) + colour
            Image.fromarray(pixels.astype(np.uint8)).save(folder / f"e{exam}-{side}.png")
            number = f"{2000 * share - 5000:.1f}".replace(".", ",")
            rows.append(f"e{exam}-{side}.png;e{exam};{number};{'test' if exam < 60 else 'train'}")
    (folder / "labels.csv").write_text("\n".join(rows))
    return folder


@pytest.fixture(scope="module")
def study(tints, tiny_backbone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("regression")
    (folder / "study.toml").write_text("[training]\nrounds = 100\n[evaluation]\nheld_out = 0.4")
    flags = "--task", "regression", "--label-column", "depth", "--measured-in", "µm", "--per", "exam", "--hospitals", 3
    flags += "--epsilon", EPSILON, "--model", tiny_backbone, "--image-size", 32, "--study", folder / "study.toml"
    return folder / "run", in_process("simulate", tints, "--out", folder / "run", *flags).out


def test_a_number_is_learned_and_scored_beside_the_constant_guess(study):
    run, said = study
    result, page = json.loads((run / "result.json").read_text()), (run / "report.html").read_text()
    test, private = result["test"], result["evaluation"]
    assert (result["range"], result["classes"], result["format"]) == ([-5000, -3000], ["depth"], 3)
    assert test["mae"] < test["constant_guess"]["mae"] / 2.5
    assert test["r2"] > 0.8
    assert private["mae"]["value"] == pytest.approx(test["mae"], abs=80)
    assert private["constant_guess"]["rmse"]["value"] == pytest.approx(2000 / 12**0.5, abs=120)
    assert private["r2"]["value"] > 0.7
    assert "Mean absolute error" in said
    assert "Mean absolute error, a constant guess" in page
    assert page.count("<figcaption>Predicted against true values") == 2
    assert "depth, from -5000 to -3000 µm" in page
    own = json.loads((run / "own-models.json").read_text())
    assert all(scores["adapted"] < 200 for scores in own["hospitals"].values())


def test_every_way_to_use_it_gives_the_same_number(study, tints, tmp_path):
    run, exam = study[0], [tints / "e1-0.png", tints / "e1-1.png"]
    model = api.load_model(run)
    ((number,),) = model.predict([exam])
    assert -5000 < number < -3000
    (row,) = csv.DictReader(io.StringIO(in_process("predict", run, *exam).out))
    assert (float(row["label"]), float(row["depth"])) == pytest.approx((number, number), abs=0.51)
    in_process("export", run, "--out", tmp_path / "m.onnx")
    (theirs,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(["values"], {"pixels": model.pictures(exam)})
    assert theirs[0, 0] == pytest.approx(number, abs=1)
    with hosting(classifying_app(model, read_result(run), "", 10**6), free_address()) as url:
        post = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
        answer, page = (post(url.rstrip("/") + route, exam[0].read_bytes()).read() for route in ("/predict", "/"))
    assert json.loads(answer)["values"]["depth"] == pytest.approx(model.predict(exam[:1])[0, 0], abs=0.1)
    assert " µm</td>" in page.decode()
    scores = json.loads(in_process("evaluate", run, tints, "--label-column", "depth", "--json").out)
    assert scores["mae"] == pytest.approx(read_result(run).test.mae, abs=0.1)


def test_a_hospital_adapts_it(study, tints, tmp_path):
    """This hospital's numbers reach only half as far above −5,000, so it gains whatever the noise did."""
    with (tints / "labels.csv").open() as theirs, (tmp_path / "labels.csv").open("w", newline="") as ours:
        header, *rows = csv.reader(theirs, delimiter=";")
        csv.writer(ours).writerow(header)
        for file, exam, depth, split in rows:
            halved = (float(depth.replace(",", ".")) - 5000) / 2
            csv.writer(ours).writerow([tints / file, exam, f"{halved:.1f}", split])
    data = tmp_path / "labels.csv"
    own = api.adapt(study[0], data, out=tmp_path / "own", reading={"label_column": "depth"}, progress=False)
    low, high = own["adapted"]["intervals"]["mae"]
    assert 1 < low < own["adapted"]["mae"] < high < own["shared"]["mae"]
    assert "clearly lower" in own["verdict"]["words"]
    assert own["verdict"]["gains"]["shared"]["value"] > 0
    assert -5000 < api.load_model(tmp_path / "own").predict([tints / "e1-0.png"])[0, 0] < -3000


def test_a_comparison_starts_from_it_and_prefers_the_smaller_error(study, tints, tmp_path):
    (tmp_path / "study.toml").write_text(f"[training]\nrounds = 10\nstart_from = '{study[0]}'")
    flags = "--label-column", "depth", "--hospitals", 3, "--runs", 1, "--epsilon", EPSILON
    flags += "--study", tmp_path / "study.toml"
    assert "Mean absolute error with 3" in in_process("compare", tints, "--out", tmp_path / "c", *flags).out
    results = json.loads((tmp_path / "c" / "comparison.json").read_text())["results"]
    assert max(row["mae"] for row in results) < 1.3 * read_result(study[0]).test.mae
    told = in_process("compare", tints, "--task", "regression", "--range", "-6000,0", *flags, status=2).err
    assert "range is [-6000.0, 0.0], and the earlier model has" in told


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ("", "range = [0, 100]"),
        ("range = [3, 1]", "lowest value and then the highest"),
        ("range = [0, 1]\nclasses = ['a', 'b']", "the name of the one number"),
        ("range = [0, 1]\n[distillation]", "regression cannot distil"),
        ("range = [0, 1]\nmask_values = {a = 1}", "is not for the task regression"),
    ],
)
def test_a_plan_that_cannot_be_is_refused(tmp_path, lines, words):
    (tmp_path / "s.toml").write_text(
        f"task = 'regression'\nhospitals = ['a', 'b', 'c']\n{lines}\n[model]\nname = 'cnn'"
    )
    assert words in in_process("study", "plan", tmp_path / "s.toml", status=2).err


def test_the_plan_gives_each_margin_and_says_why_there_is_no_student(tmp_path):
    (tmp_path / "s.toml").write_text("task='regression'\nrange=[0, 100]\nhospitals=['a', 'b', 'c']\nmodel={name='cnn'}")
    said = in_process("study", "plan", tmp_path / "s.toml", "--patients", 5000).out
    assert all(words in said for words in ("value, from 0 to 100", "RMSE  ", "No student: teachers vote for a class"))
