"""From a survey to a paper: the example, and what it leaves."""

import base64
import codecs
import csv
import hashlib
import html
import io
import json
import re
import runpy
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnxruntime
import pytest

import dopafed as api
from dopafed.simulation.run import with_overlap
from dopafed.simulation.shares import share_out
from dopafed_client.boundary.file_list import FileList
from dopafed_common.display import silent
from dopafed_common.inputs.machine import Machine
from dopafed_common.reports.folder import read_result, read_study
from dopafed_common.reports.report import files_for_a_paper
from dopafed_common.stages.table import joined
from lone_node import LoneNode, examples_at, write_table
from programs import in_process
from unpaced import prepare_unpaced

pytestmark = pytest.mark.usefixtures("seeded_noise")


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("example")
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "survey_to_report.py"))["main"](folder)
    return folder


def result(folder):
    return json.loads((folder / "result.json").read_text())


def rows_in(data):
    return list(csv.DictReader((data / "labels.csv").open()))


def test_a_survey_counts_everyone_and_trains_nothing(out):
    found, rows = result(out / "survey"), rows_in(out / "ours")
    survey = found["survey"]
    assert 0.49 < found["privacy"]["epsilon"] <= 0.5
    assert [stage.name for stage in read_study(out / "survey").terms.stages] == ["survey"]
    assert survey["patients"]["margin"] < 40
    pairs = [(survey["patients"], 900), (survey["columns"]["scanner"]["other"], 0)]
    pairs += [(survey["classes"]["spotted"], sum(row["label"] == "spotted" for row in rows))]
    pairs += [(survey["columns"]["age"]["under 40"], sum(int(row["age"]) < 40 for row in rows))]
    assert all(abs(count["value"] - truth) < 2.5 * count["margin"] for count, truth in pairs)
    assert not list((out / "survey").rglob("*.safetensors"))
    assert all(
        'id="cohort"' in path.read_text()
        for path in (out / "survey").glob("simulation/hospitals/*/node/runs/*/report.html")
    )
    assert api.plan_study(out / "study.toml", survey=out / "survey")["patients"] == round(survey["patients"]["value"])


def test_a_validation_agrees_with_exact_scores_by_group(out):
    found, exact = (
        result(out / "validation"),
        api.evaluate(out / "training", out / "theirs", by="scanner", progress=False),
    )
    private, pin = (
        found["evaluation"],
        hashlib.sha256((out / "training" / "model.safetensors").read_bytes()).hexdigest(),
    )
    assert (found["validation"], found["rounds"]["done"]) == ({"sha256": pin, "trained_at": []}, 4)
    assert 2.99 < found["privacy"]["epsilon"] <= 3
    for group in "new", "old":
        own, theirs = private["by"]["scanner"][group]["accuracy"], exact["by"]["scanner"][group]["accuracy"]
        assert abs(own["value"] - theirs) < 2.5 * own["margin"]
    assert private["auc"]["value"] == pytest.approx(exact["auc"], abs=0.08)
    assert private["gaps"]["scanner"]["old"]["accuracy"]["value"] == pytest.approx(
        exact["gaps"]["scanner"]["old"]["accuracy"]["value"], abs=0.1
    )
    assert "too few to tell" in next(line for line in (out / "validation" / "summary.txt").open() if "| other" in line)
    assert ("images" in found["test"], found["test"]["margins"]["accuracy"]) == (False, private["accuracy"]["margin"])
    assert {"dopafed", "torch", "python"} < found["versions"].keys()
    assert html.escape("Scores on 600 images") in exact._repr_html_()


def test_a_hospital_scores_only_the_pinned_model_and_its_own_patients_locally(out):
    run = next((out / "validation").glob("simulation/hospitals/*/node/runs/*"))
    files = FileList(files=examples_at(run.parents[2]))
    (walk,) = prepare_unpaced(files, [], read_study(run).terms, bytes(32), Machine(), silent).values()
    walk.take_query(joined([(out / "training" / "model.safetensors").read_bytes()]))
    assert max(np.linalg.norm(row) for row in walk.vectors(np.arange(walk.size))) <= 1 + 1e-9
    with pytest.raises(ValueError, match="not the one that the study pins"):
        walk.take_query(joined([(out / "final" / "model.safetensors").read_bytes()]))
    scores = json.loads(in_process("evaluate", run, "--by", "scanner", "--json").out)
    assert scores["images"] == len(files.files) == sum(one["images"] for one in scores["by"]["scanner"].values())


def test_a_chosen_threshold_is_used_everywhere(out, tmp_path):
    api.calibrate(out / "validation", tmp_path / "run", of="Spotted", specificity=0.5, probabilities=True)
    (_, limit), images = result(tmp_path / "run")["thresholds"], sorted((out / "theirs").glob("1*.png"))
    assert api.evaluate(tmp_path / "run", out / "theirs", progress=False)["recall"]["clear"] == pytest.approx(
        0.5, abs=0.2
    )
    asked = [*images, "--always-answer"]  # About one in a hundred of the study's own images gets a warning.
    rows = list(csv.DictReader(io.StringIO(in_process("predict", tmp_path / "run", *asked).out)))
    named = [row["label"] == "spotted" for row in rows]
    api.calibrate(out / "validation", tmp_path / "plain", of="Spotted", specificity=0.5)
    without_recalibration = csv.DictReader(io.StringIO(in_process("predict", tmp_path / "plain", *asked).out))
    assert np.sum([row["label"] == "spotted" for row in without_recalibration] != np.array(named)) <= 1
    assert named == (api.load_model(tmp_path / "run").predict(images)[:, 1] >= limit).tolist()
    assert named != [float(row["spotted"]) > 0.5 for row in rows]
    pixels = np.concatenate([api.load_model(tmp_path / "run").pictures(image) for image in images])
    (theirs,) = onnxruntime.InferenceSession(api.export(tmp_path / "run")).run(["named"], {"pixels": pixels})
    assert np.sum(theirs[:, 1] != named) <= 1
    assert "changed after it was scored" in (tmp_path / "run" / "report.html").read_text()
    with pytest.raises(api.UserError, match="had no evaluation at the hospitals"):
        api.calibrate(out / "training", tmp_path / "other", of="spotted", specificity=0.9)


def test_the_files_for_a_paper(out):
    paper = out / "paper"
    methods = (paper / "methods.txt").read_text()
    assert all(
        words in methods for words in ("δ = 1e-05", "removing one patient", "up to 1 of the hospitals", "torch 2.")
    )
    groups = list(csv.reader((paper / "model-private-by-scanner.csv").open(encoding="utf-8-sig")))
    assert [row[0] for row in groups] == ["Group", "new", "old", "other"]
    assert len([ElementTree.parse(path) for path in paper.glob("*.svg")]) == 3
    download = re.search(r'by-scanner.csv" href="[^,]*,([^"]*)', (out / "validation" / "report.html").read_text())[1]
    assert base64.b64decode(download) == (paper / "model-private-by-scanner.csv").read_bytes()
    assert base64.b64decode(download).startswith(codecs.BOM_UTF8)
    assert "For the author to add" in (paper / "model-card.md").read_text()


def test_a_report_says_when_the_hospitals_also_trained_the_model(out, tmp_path):
    shutil.copytree(out / "training", tmp_path / "run")
    (tmp_path / "s.toml").write_text('hospitals = ["north", "west", "east"]\nevaluation.validate = "run"')
    assert "north, east also trained the model" in in_process("study", "plan", tmp_path / "s.toml").out


def test_a_simulated_validation_knows_the_trainers_by_their_files_and_not_by_their_names(out, tmp_path):
    assert "None of the scored files was among those" in (out / "paper" / "methods.txt").read_text()
    run, scored = tmp_path / "run", read_result(out / "validation")
    shutil.copytree(out / "training", run)
    named_alike = scored.validation.model_copy(update={"trained_at": ["north", "east", "south"]})

    def said(data):
        shared = share_out(data, None, 3, "iid", {"evaluation.validate": str(run)})
        found = with_overlap(scored.model_copy(update={"validation": named_alike}), shared)
        text = files_for_a_paper(read_study(out / "validation"), found)["model-card.md"]
        assert "also trained" not in text
        return len(found.validation.trained_at), text

    trained_on = sum(len(path.read_text().splitlines()) - 1 for path in run.glob("simulation/hospitals/*/share.csv"))
    count, text = said(out / "ours")
    assert (count, f"{trained_on} scored files were also in the study that trained" in text) == (3, True)
    count, text = said(out / "theirs")
    assert (count, "lean high" in text) == (0, False)
    shutil.rmtree(run / "simulation")
    assert "not known whether the model was trained on the scored patients" in said(out / "theirs")[1]


@pytest.mark.parametrize(
    "asked", [{"specificity": 0.97}, {"threshold": 0.52}, {"threshold": 0.7, "probabilities": True}]
)
def test_calibrate_shows_the_rates_of_its_threshold(out, tmp_path, asked):
    words = api.calibrate(out / "validation", tmp_path, of="spotted", **asked)["decision"]
    exact = api.evaluate(tmp_path, out / "theirs", progress=False)["recall"]
    for rate, name in ("sensitivity", "spotted"), ("specificity", "clear"):
        low, high = re.search(rf"{rate} of [\d.]+% \(([\d.]+)% to ([\d.]+)%\)", words).groups()
        assert float(low) <= round(100 * exact[name], 1) <= float(high) < float(low) + 40
    assert words in (tmp_path / "summary.txt").read_text()


def test_calibrate_says_so_when_no_counts_give_the_rates(out, tmp_path):
    assert "are not known" in api.calibrate(out / "training", tmp_path, of="spotted", threshold=0.9)["decision"]


def test_a_validation_does_not_pass_for_the_models_own_study(out, tmp_path):
    for text in (out / "paper" / "model-card.md", out / "validation" / "summary.txt", out / "final" / "report.html"):
        assert "This ε covers only the scores" in text.read_text()
    assert "was simulated" in (out / "paper" / "methods.txt").read_text()
    notes = onnxruntime.InferenceSession(api.export(out / "final")).get_modelmeta().custom_metadata_map
    assert json.loads(next(iter(notes.values())))["privacy"] is None
    (tmp_path / "s.toml").write_text(f'hospitals = ["north", "west", "east"]\nevaluation.validate = "{out / "final"}"')
    assert "it is not known whether" in " ".join(in_process("study", "plan", tmp_path / "s.toml").out.split())


@pytest.mark.parametrize(
    ("cells", "flags", "group"),
    [
        (["045Y"], [], 1),
        ([">89"], [], 2),
        (["90+"], [], 2),
        (["1.234"], ["--decimal", "comma"], 2),
        (["1.234"], [], 0),
        (["1.0"], ["--column-alias", "Age: 1=70"], 2),
        (["50", ""], [], 1),
        (["50", "70"], [], 3),
    ],
)
def test_a_column_is_read_as_it_is_written(tmp_path, cells, flags, group):
    rows = [f"1.png,x,p,{cell}" for cell in cells]
    node, data = LoneNode(tmp_path / "home"), write_table(tmp_path / "data", *rows, header="file,label,patient,age")
    node.add(data, "--columns", "age", *flags * ("--decimal" in flags))
    node.approve(data, *flags * ("--decimal" not in flags), survey={"share": 0.1}, columns={"age": [40.0, 60.0]})
    assert node.frozen()["1.png"].groups == (group,)


def test_a_hospital_offers_columns_and_maps_its_spellings(tmp_path):
    rows = "1.png,x,p,W,61", "2.png,x,p,M,61", "3.png,y,q,m,39", "4.png,y,r,?,"
    node, data = (
        LoneNode(tmp_path / "home"),
        write_table(tmp_path / "data", *rows, header="file,label,patient,Geschlecht,age"),
    )
    node.add(data, "--columns", "sex=Geschlecht,age", "--column-alias", "sex:w=female", "--column-alias", "sex:m=male")
    assert (
        "which 'data' does not offer"
        in node.approve(data, status=2, survey={"share": 0.1}, columns={"patient": ["p"]}).err
    )
    assert "It offers sex, age.\n  The study asks for the column 'patient'" in node.command("review").out
    settings = {"survey": {"share": 0.1}, "columns": {"sex": ["female", "male"], "age": [40.0]}}
    terms = node.propose(**settings).terms
    node.approve(data, **settings)
    walk = prepare_unpaced(FileList(files=list(node.frozen().values())), [], terms, bytes(32), Machine(), silent)[
        "survey"
    ]
    walk.take_query(b"")
    vectors = np.concatenate(list(walk.vectors(np.arange(3))))
    assert (2 * vectors.sum(axis=0)).tolist() == pytest.approx([3, 1, 2, 0.5, 1.5, 1, 1, 1, 1])
    assert np.linalg.norm(vectors, axis=1).max() <= 1 + 1e-12
