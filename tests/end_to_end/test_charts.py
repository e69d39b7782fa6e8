"""Studies of clinical columns and of survival."""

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

PATIENT = {"age": "80", "stage": "III", "sex": ""}


@pytest.fixture(scope="module")
def chart(tmp_path_factory):
    """Ten years of age, or a stage, double the hazard. Sex has no effect, and a tenth of the ages are missing."""
    path, random = tmp_path_factory.mktemp("chart") / "chart.csv", np.random.default_rng(0)
    with path.open("w", newline="") as file:
        rows = csv.writer(file, delimiter=";")
        rows.writerow(["patient", "site", "age", "stage", "sex", "OS months", "status", "split"])
        for number in range(600):
            age, stage = random.uniform(40, 90), random.integers(3)
            time, lost = random.exponential(40) / 2 ** ((age - 65) / 10 + stage - 1), random.uniform(5, 120)
            cells = f"{age:.0f}" * (number % 10 > 0), "I" * (stage + 1), "fm"[number % 2]
            ending = f"{min(time, lost):.2f}".replace(".", ","), "Dead" if time < lost else "Alive"
            rows.writerow([f"p{number}", "abc"[number % 3], *cells, *ending, "test" if number < 150 else "train"])
    return path


@pytest.fixture(scope="module")
def run(chart):
    flags = "--task", "survival", "--inputs", "age,stage,sex", "--partition", "column:site", "--by", "sex"
    (chart.parent / "study.toml").write_text("[training]\nrounds = 40")
    flags += "--horizons", "12,36", "--epsilon", 8, "--study", chart.parent / "study.toml"
    in_process("simulate", chart, "--out", chart.parent / "run", *flags)
    return chart.parent / "run"


def test_a_table_alone_gives_scores_weights_and_models_away_from_home(run):
    result, page = json.loads((run / "result.json").read_text()), (run / "report.html").read_text()
    test, private = result["test"], result["evaluation"]
    assert test["c_index"] > 0.72
    assert private["c_index"]["value"] == pytest.approx(test["c_index"], abs=0.08)
    assert [horizon["time"] for horizon in test["horizons"]] == [12, 36]
    assert list(test["by"]["sex"]) == ["f", "m"]
    weights = {weight["change"]: weight["values"][0] for weight in result["weights"]}
    assert 0.8 < weights["age: 10 more"] / np.log(2) < 2.2  # Clipping enlarges it, as the report says.
    assert 3 * abs(weights["sex: m, against f"]) < weights["stage: III, against I"]
    assert all(words in page for words in ("C-index", "Calibration, in groups", "age: 10 more"))
    own = json.loads((run / "own-models.json").read_text())
    assert min(scores["shared"] for scores in own["away"].values()) > 0.7


def test_every_way_to_use_it_gives_the_same_curve(run, chart, tmp_path):
    model = api.load_model(run)
    (values,) = model.predict(columns=[PATIENT])
    assert values[0] > 0.8
    assert (np.diff(values[1:]) < 0).all()
    (tmp_path / "new.csv").write_text("patient,Sex,Stage,Age\nx,,iii,80\ny,f,IV,50\n")
    known, unfit = csv.DictReader(io.StringIO(in_process("predict", run, tmp_path / "new.csv").out))
    assert (known["patient"], float(known["risk"])) == ("x", pytest.approx(values[0], abs=1e-5))
    assert float(known["survival at 36 months"]) == pytest.approx(1 - values[0], abs=1e-5)
    assert (unfit["risk"], "'IV', which is none of I, II, III" in unfit["warning"]) == ("", True)

    in_process("export", run, "--out", tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    (theirs,) = session.run(["values"], {"columns": np.float32([[80, 2, np.nan]])})
    assert theirs[0] == pytest.approx(values, abs=1e-4)

    with hosting(classifying_app(model, read_result(run), "", 10**6), free_address()) as url:
        ask = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
        body = urllib.request.Request(
            f"{url}predict", json.dumps(PATIENT).encode(), {"Content-Type": "application/json"}
        )
        answer, page = json.load(ask(body)), ask(url).read().decode()
    assert (answer["values"]["risk"], answer["missing"]) == (pytest.approx(values[0], abs=1e-4), ["sex"])
    assert all(f'name="{name}"' in page for name in PATIENT)
    scores = json.loads(in_process("evaluate", run, chart, "--json").out)
    assert scores["c_index"] == pytest.approx(read_result(run).test.c_index, abs=1e-3)


def test_it_is_adapted_compared_and_written_up(run, chart, tmp_path):
    own = api.adapt(run, chart, out=tmp_path / "own", progress=False)
    assert min(own[name]["c_index"] for name in ("alone", "adapted")) > 0.72
    assert api.load_model(tmp_path / "own").predict(columns=[PATIENT])[0, 0] > 0.8
    (tmp_path / "study.toml").write_text("[training]\nrounds = 8")
    flags = "--task", "survival", "--inputs", "age,stage", "--hospitals", 3, "--runs", 1, "--epsilon", 8
    flags += "--study", tmp_path / "study.toml"
    (tmp_path / "few.csv").write_text("".join(chart.read_text().splitlines(keepends=True)[::7]))
    assert "C-index with 3" in in_process("compare", tmp_path / "few.csv", "--out", tmp_path / "c", *flags).out
    in_process("report", run, "--files", tmp_path / "paper")
    assert "logistic hazard" in (tmp_path / "paper" / "methods.txt").read_text()
    assert "age: 10 more" in (tmp_path / "paper" / "column-weights.csv").read_text()


def test_a_survey_has_curves_by_group_even_without_ids(chart, tmp_path):
    lines = [line.split(";", 1)[1] for line in chart.read_text().splitlines()]
    (tmp_path / "no-ids.csv").write_text("\n".join(lines))
    flags = "--task", "survival", "--survey", "stage", "--hospitals", 3, "--epsilon", 8, "--spans", "12,24,48"
    in_process("simulate", tmp_path / "no-ids.csv", "--out", tmp_path / "run", *flags)
    result = read_result(tmp_path / "run")
    curves = result.survey.curves_by["stage"]
    assert result.privacy.unit == "patient"
    assert curves.p_value < 0.001
    assert curves.groups["I"][1].interval[0] > curves.groups["III"][1].interval[1]


def test_columns_join_images(tmp_path):
    """The label is the images' class unless the column overrules it, so neither side alone can be right."""
    rows, random = ["file,label,patient,marked"], np.random.default_rng(0)
    for number in range(240):
        colour, is_marked = number % 2, number % 3 == 0
        Image.fromarray((random.random((8, 8, 3)) * (80 + 170 * np.eye(3)[colour])).astype(np.uint8)).save(
            tmp_path / f"{number}.png"
        )
        rows.append(f"{number}.png,{'marked' if is_marked else ('red', 'green')[colour]},p{number},{'ny'[is_marked]}")
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    flags = "--inputs", "marked", "--model", "cnn", "--image-size", 8, "--hospitals", 3
    (tmp_path / "study.toml").write_text("[training]\nrounds = 30")
    flags += "--study", tmp_path / "study.toml"
    in_process("simulate", tmp_path, "--out", tmp_path / "run", "--epsilon", 30, *flags)
    assert read_result(tmp_path / "run").test.accuracy > 0.85
    model, image = api.load_model(tmp_path / "run"), tmp_path / "2.png"
    answers = model.predict([image, image], columns=[{"marked": "y"}, {"marked": "n"}]).argmax(axis=1)
    assert [model.classes[answer] for answer in answers] == ["marked", "red"]


def test_a_regression_beside_an_event_stops_and_names_survival(chart):
    flags = "--task", "regression", "--label-column", "OS months", "--inputs", "age"
    assert "--task survival" in in_process("data", "check", chart, *flags, status=2).out
