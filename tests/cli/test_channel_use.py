"""Using a model with channels: `predict`, `evaluate`, `serve` and Python all find them alike."""

import csv
import io
import json

import nibabel
import numpy as np
import pytest
import requests

import dopafed
from dopafed.web.classifying import classifying_app
from dopafed_common.hosting import hosting
from dopafed_common.models.spec import CnnSpec
from dopafed_common.reports.folder import read_result
from finished import NAMES, write_finished
from lone_node import write_table
from programs import free_address, in_process
from scans import phantom, write_nifti

CHANNELS = ["T1", "T1c", "FLAIR"]
MISSING = "The channel T1c is missing, and taken as all zeros."


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return write_finished(
        tmp_path_factory.mktemp("run"), CnnSpec(image_size=8, width=4, per="volume", channels=CHANNELS)
    )


@pytest.fixture
def cases(tmp_path):
    """The cases a, b and c have the same scans under other names, d has T1 and T1c swapped, and e lacks T1c."""
    names = {
        "a1": "t1 t1ce flair",
        "b1": "0000 0001 0002",
        "c1": "T1w T1gd dunkel",
        "d1": "t1c t1n t2f",
        "e1": "t1 adc flair",
    }
    scans = [phantom(seed, lump=3 * seed) for seed in range(3)]
    return {
        case: [
            write_nifti(tmp_path / f"{case}_{name}.nii", scan) for name, scan in zip(own.split(), scans, strict=True)
        ]
        for case, own in names.items()
    }


def test_predict_answers_once_for_each_case_and_says_what_was_missing(run, cases, tmp_path):
    said = in_process("predict", run, tmp_path, "--channel-alias", "dunkel=FLAIR")
    rows = list(csv.reader(io.StringIO(said.out)))[1:]
    assert [row[-1] for row in rows] == ["", "", "", "", MISSING]
    answers = np.array([row[2:5] for row in rows], float)
    assert np.array_equal(answers[:3], [answers[0]] * 3)
    assert len(np.unique(answers, axis=0)) == 3
    assert "Left out: 1 " in said.err

    model = dopafed.load_model(run)
    assert np.allclose(model.predict([cases["b1"], cases["e1"]]), answers[[1, 4]], atol=1e-3)
    assert model.warnings([cases["a1"], cases["e1"]]) == ["", MISSING]
    first = nibabel.load(cases["a1"][0])
    voxels = np.stack([nibabel.load(path).dataobj for path in cases["a1"]], -1)
    nibabel.Nifti1Image(voxels, first.affine).to_filename(tmp_path / "all.nii")
    assert np.array_equal(model.pictures(tmp_path / "all.nii"), model.pictures(cases["a1"]))


def test_evaluate_needs_a_meaning_for_one_channel_of_each_exam(run, cases, tmp_path):
    rows = [[path.name, NAMES[0], case] for case in ("a1", "e1") for path in cases[case]]
    write_table(tmp_path, *rows, ["c1_dunkel.nii", NAMES[1], "c1"], header="file,label,exam")
    assert "--channel-alias" in in_process("evaluate", run, tmp_path, status=2).err
    said = in_process("evaluate", run, tmp_path, "--channel-alias", "dunkel=FLAIR", "--json")
    assert json.loads(said.out)["images"] == 3


@pytest.fixture
def post(run):
    app = classifying_app(dopafed.load_model(run), read_result(run), "", 10**7, {"dunkel": "FLAIR"})
    with hosting(app, free_address()) as url, requests.Session() as session:
        session.trust_env = False
        yield lambda route, paths: session.post(
            url.rstrip("/") + route, files=[("f", (path.name, path.read_bytes())) for path in paths]
        )


def test_serve_finds_the_channels_of_an_upload(post, cases):
    whole, aliased, lacking = (post("/predict", cases[case]).json() for case in ("a1", "c1", "e1"))
    assert whole["probabilities"] == aliased["probabilities"] != lacking["probabilities"]
    assert ["missing" in one["warning"] for one in (whole, aliased, lacking)] == [False, False, True]
    assert lacking["left_out"] == {"other series": 1}
    page = post("/", cases["e1"]).text
    assert MISSING in page
    assert "No answer" not in page
    assert "2 candidates" in post("/predict", [*cases["a1"], cases["d1"][1]]).json()["error"]
