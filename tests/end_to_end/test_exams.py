"""Studies by exam and by volume, and all that follows them."""

import csv
import io
import json
import urllib.request

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

import dopafed as api
from dopafed.web.classifying import classifying_app
from dopafed_common.data.instances import Files
from dopafed_common.hosting import hosting
from dopafed_common.inputs.backbones.files import find_backbone
from dopafed_common.models.spec import HeadSpec
from dopafed_common.reports.folder import read_result
from finished import write_finished
from hand_made import CNN
from lone_node import examples_at
from programs import free_address, in_process
from scans import phantom, write_export, write_nifti, write_series

pytestmark = pytest.mark.usefixtures("seeded_noise")


def rows_of(*arguments, status=0):
    return list(csv.DictReader(io.StringIO(in_process("predict", *arguments, status=status).out)))


@pytest.fixture(scope="module")
def eyes(tmp_path_factory):
    """Exams of two pictures, with no patient ids. In a marked exam, one of the two is red."""
    folder, random, rows = tmp_path_factory.mktemp("eyes"), np.random.default_rng(0), ["file,exam,label,split"]
    for exam in range(260):
        split = "public" if exam < 40 else "test" if exam < 80 else "train"
        for side in range(2):
            pixels = random.integers(120, size=(16, 16, 3), dtype=np.uint8)
            pixels[..., 0] += 130 * np.uint8(exam % 2 and side == exam // 2 % 2)
            Image.fromarray(pixels).save(folder / f"e{exam}-{side}.png")
            rows.append(f"e{exam}-{side}.png,e{exam},{'marked' if exam % 2 else 'plain'},{split}")
    (folder / "labels.csv").write_text("\n".join(rows))
    return folder


@pytest.fixture(scope="module")
def by_exam(eyes, tiny_backbone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("by-exam")
    (folder / "study.toml").write_text(
        "[training]\nrounds = 30\n[distillation]\nshare = 0.5\nteachers = 12\ngrid = 2\nepochs = 30\n[evaluation]\n"
    )
    settings = {"hospitals": 3, "epsilon": 50, "model": str(tiny_backbone), "image_size": 32, "per": "exam"}
    return folder / "run", api.simulate(eyes, folder / "run", study=folder / "study.toml", progress=False, **settings)


def test_a_study_by_exam_trains_votes_and_scores_and_says_what_it_protects(by_exam):
    run, result = by_exam
    assert (result["privacy"]["unit"], result["test"]["images"]) == ("exam", 40)
    assert min(result["test"]["auc"], result["student"]["test"]["auc"], result["evaluation"]["auc"]["value"]) > 0.85
    assert "This study protects each exam" in (run / "report.html").read_text()
    assert "On 40 test exams" in (run / "report.html").read_text()
    home = next((run / "simulation" / "hospitals").iterdir())
    assert "by exam" in in_process("node", "ledger", "--home", home).out
    assert "This cap is by exam" in in_process("node", "ledger", "--html", "--home", home).out
    assert {len(file.parts) for file in examples_at(home)} == {2}


def test_predict_gives_a_row_for_each_exam_with_the_picture_that_mattered(by_exam, eyes, tmp_path):
    run, _ = by_exam
    rows = {row["exam"]: row for row in rows_of(run, eyes)}
    assert len(rows) == 260
    found = [rows[f"e{exam}"] for exam in range(41, 80, 2) if rows[f"e{exam}"]["label"] == "marked"]
    assert len(found) > 10
    assert all(row["most_important"] == f"{row['exam']}-{int(row['exam'][1:]) // 2 % 2}.png" for row in found)
    pair = [eyes / "e41-1.png", eyes / "e41-0.png"]
    (alone,) = rows_of(run, *pair)
    assert float(alone["marked"]) == pytest.approx(api.load_model(run).predict([pair])[0, 0], abs=1e-5)
    assert alone["marked"] == rows["e41"]["marked"]
    rows_of(run, *pair, "--attention", tmp_path / "pictures")
    assert len(list((tmp_path / "pictures").iterdir())) == 1


def test_evaluate_and_adapt_score_exams(by_exam, eyes, tmp_path):
    run, result = by_exam
    assert json.loads(in_process("evaluate", run, eyes, "--json").out)["accuracy"] == result["test"]["accuracy"]
    own = api.adapt(run, eyes, out=tmp_path / "own", progress=False)
    assert (own["unit"], own["trained_on"], own["scored_on"]) == ("exam", 180, 40)
    assert own["adapted"]["accuracy"] > 0.9
    assert len(rows_of(tmp_path / "own", eyes / "e1-0.png", eyes / "e1-1.png")) == 1
    at_node = api.adapt(next(run.glob("simulation/hospitals/*/node/runs/*")), out=tmp_path / "node", progress=False)
    assert at_node["trained_on"] + at_node["scored_on"] < 100


@pytest.mark.parametrize("flags", [(), ("--student",)])
def test_an_export_joins_an_exams_pictures_as_we_do(by_exam, eyes, tmp_path, flags):
    in_process("export", by_exam[0], "--out", tmp_path / "m.onnx", *flags)
    model, session = api.load_model(by_exam[0], student=bool(flags)), onnxruntime.InferenceSession(tmp_path / "m.onnx")
    for exam in ([eyes / "e3-0.png"], sorted(eyes.glob("e[12]-*"))):
        assert np.abs(session.run(None, {"pixels": model.pictures(exam)})[0] - model.predict([exam])).max() < 1e-4


def test_a_pacs_export_trains_on_the_series_that_the_study_wants(tmp_path):
    export = write_export(tmp_path / "export", exams=16)
    flags = (
        "--model",
        "cnn",
        "--hospitals",
        3,
        "--series",
        "lung",
        "--series-alias",
        "Lunge*=lung",
        "--ct-window",
        "40,400",
    )
    (tmp_path / "study.toml").write_text("[training]\nrounds = 3")
    printed = in_process("simulate", export, "--out", tmp_path / "run", "--study", tmp_path / "study.toml", *flags)
    assert "Left out: 16 localizers" in printed.err
    lists = [examples_at(home) for home in tmp_path.glob("run/simulation/hospitals/*")]
    assert {part.path.split("/")[-2] for files in lists for file in files for part in file.parts} == {"SE1"}
    assert sum(map(len, lists)) + read_result(tmp_path / "run").test.images == 16
    assert "description &#39;lung&#39;" in (tmp_path / "run" / "report.html").read_text()

    rows = rows_of(tmp_path / "run", export / "DICOM", "--series-alias", "Lunge*=lung")
    assert sorted(row["exam"] for row in rows) == sorted(f"1.2.{number + 1}" for number in range(16))
    in_process("export", tmp_path / "run")
    model, scan = api.load_model(tmp_path / "run"), write_nifti(tmp_path / "0.nii.gz", phantom(0, (6, 20, 24)), "RAS")
    (theirs,) = onnxruntime.InferenceSession(tmp_path / "run" / "model.onnx").run(
        None, {"pixels": model.pictures(scan)}
    )
    as_dicom = next(row for row in rows if row["exam"] == "1.2.1")
    assert theirs[0, 0] == pytest.approx(float(as_dicom["clear"]), abs=1e-4)


def test_the_slice_that_mattered_is_the_one_with_the_finding(tiny_backbone, tmp_path):
    spec = HeadSpec(
        features=48, components=0, bias=0.2, backbone=find_backbone(str(tiny_backbone)).pin, image_size=32, per="volume"
    )
    run, clear = write_finished(tmp_path / "run", spec), np.zeros((12, 20, 24), np.int16)
    clear[:, 12:, 12:] = 300
    lump = clear.copy()
    lump[8, 2:10, 2:10] = 300
    paths = write_series(tmp_path / "lump", lump)
    model = api.load_model(run)
    scans = [Files(write_nifti(tmp_path / f"{number}.nii", scan)) for number, scan in enumerate([clear, lump])]
    axial = model.reader.encode([model.reader.kind.instances(files)[0].pixels for files in scans])
    model.network.direction.zero_()
    without, with_lump = model.network.inputs(torch.from_numpy(axial))[:, :-1]
    weights = model.network.linear.weight.data.zero_()  # The first class answers to a lump that is seen from above.
    weights[0, :-1] = 0.1 * (with_lump - without) / (with_lump - without).square().sum()
    weights[0, -1] = (3 - weights[0, :-1] @ without) / spec.bias
    (run / "model.safetensors").write_bytes(model.encoded())
    (row,) = rows_of(run, tmp_path / "lump")
    assert row["most_important"] == f"lump: axial slice 4 ({paths[8].name}) of 12 from the head"


def test_serve_takes_all_the_files_of_one_exam(tmp_path):
    run = write_finished(tmp_path / "run", CNN.model_copy(update={"per": "volume"}))
    export, model = write_export(tmp_path / "export", exams=2), api.load_model(run)

    def post(url, folder):
        parts = [
            b'--edge\r\nContent-Disposition: form-data; name="file"; filename="%s"\r\n\r\n%s\r\n'
            % (path.name.encode(), path.read_bytes())
            for path in folder.rglob("IM*")
        ]
        request = urllib.request.Request(
            url, b"".join(parts) + b"--edge--\r\n", {"Content-Type": "multipart/form-data; boundary=edge"}
        )
        try:
            return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).read().decode()
        except urllib.error.HTTPError as error:
            return error.read().decode()

    with hosting(classifying_app(model, read_result(run), "", 10**6), free_address()) as url:
        answer = json.loads(post(f"{url.rstrip('/')}/predict", export / "DICOM" / "PA1"))
        assert "What mattered most: " in post(url, export / "DICOM" / "PA1")
        assert "2 DICOM studies" in post(url, export / "DICOM")
    assert answer["left_out"] == {"localizers": 1, "reports": 1}
    assert "axial slice " in answer["most_important"]
    assert list(answer["probabilities"].values()) == pytest.approx(
        model.predict([export / "DICOM" / "PA1"])[0], abs=1e-5
    )
