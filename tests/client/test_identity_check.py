"""Ids that do not each mean one person."""

import json

import numpy as np
import pytest

from dicoms import write_dicom
from dopafed import UserError, simulate
from dopafed.simulation.shares import share_out
from dopafed_common.data.decoding import dicom_file
from dopafed_common.data.identity import id_warnings
from dopafed_common.data.listing import read_listing
from lone_node import LoneNode, write_patients, write_table
from programs import in_process


@pytest.fixture
def node(tmp_path):
    return LoneNode(tmp_path / "home")


def kinds(data):
    listing = read_listing(data)
    return [doubt.kind for doubt in id_warnings(listing.identified, listing.header)]


@pytest.mark.parametrize(
    "patient",
    ["ANON", "Anonymous", "[REMOVED]", "0", "000000", "0.0", "000-00-0000", "XXXX", "***", "-1", "99999", "No ID"],
)
def test_a_placeholder_is_doubted(tmp_path, patient):
    assert kinds(write_patients(tmp_path, patient, "1")) == ["placeholder"]


@pytest.mark.parametrize(
    "other", ["p9", "P 9", "P009", "P9.0", "P-9", "\uff30\uff19", "P\u200b9", "P\u00a09", "P\u0669"], ids=ascii
)
def test_near_equal_ids_are_doubted(tmp_path, other):
    assert kinds(write_patients(tmp_path, "P9", other)) == ["near_equal"]


def test_honest_ids_are_not_doubted(tmp_path):
    ids = "1 10 100 101 11 1-11 11-1 111 p0 p1 p10 ANON-1 ANON-2 X 1.2.840.10 1.2.840.1 Anna 王 李".split()  # noqa: SIM905
    assert kinds(write_patients(tmp_path, *ids, *ids)) == []


@pytest.mark.parametrize("in_column", [False, True])
@pytest.mark.parametrize(
    ("ids", "keyword", "values", "expected"),
    [
        ("pp", "PatientBirthDate", ("19600101", "19710203"), ["birth_dates"]),
        ("pp", "PatientSex", "MF", ["sexes"]),
        ("pq", "StudyInstanceUID", ("1.2.3", "1.2.3"), ["study"]),
        ("pp", "PatientBirthDate", ("19600101", ""), []),
        ("pp", "PatientSex", "MO", []),
        ("pq", "PatientSex", "MF", []),
        ("pp", "StudyInstanceUID", ("1.2.3", "1.2.4"), []),
    ],
)
def test_headers_are_compared_and_read_once(tmp_path, monkeypatch, in_column, ids, keyword, values, expected):
    for number, (patient, value) in enumerate(zip(ids, values, strict=True)):
        tags = {"PatientID": "" if in_column else patient, keyword: value}
        write_dicom(tmp_path / "x" / f"{number}.dcm", np.eye(4, dtype=np.uint8), **tags)
    if in_column:
        write_table(tmp_path, *(f"x/{number}.dcm,x,{patient}" for number, patient in enumerate(ids)))
    opened, real = [], dicom_file.open_dicom
    monkeypatch.setattr(dicom_file, "open_dicom", lambda file, **how: opened.append(file.name) or real(file, **how))
    assert kinds(tmp_path) == expected
    assert len(opened) == 2


def test_data_check_and_node_add_find_the_same_and_the_operator_overrules_on_the_record(node, tmp_path):
    data = write_patients(tmp_path / "scans", "REMOVED", "Zq9", "zq9", "Zq8")
    problems = json.loads(in_process("data", "check", data, "--json", status=2).out)["problems"]
    refusal = node.add(data, status=2).err
    assert len(problems) == 2
    assert all(problem.partition(", or overrule")[0] in refusal for problem in problems)
    assert "Overruled: the id 'REMOVED'" in in_process("data", "check", data, "--accept-ids", "known").out
    assert "without 'ZQ9'" in node.add(data, "--accept-ids", "We asked about ZQ9.", status=2).err
    assert "reason" in node.add(data, "--accept-ids", " ", status=2).err
    assert node.statement()["entries"] == []

    node.add(data, "--accept-ids", "<b>Checked</b> with the archive")
    node.approve(data)
    words, page = node.command("ledger").out, node.command("ledger", "--html").out
    assert "(ids that look like placeholders: 1, sets of near-equal ids: 1): <b>Checked</b> with" in words
    assert "&lt;b&gt;Checked&lt;/b&gt; with the archive" in page
    stored = [path.read_bytes() for path in (node.home.folder / "ledger.sqlite", *node.home.folder.glob("patients/*"))]
    assert len(stored) == 3
    assert not any(b"zq9" in content.lower() or b"REMOVED" in content for content in stored)


def test_a_doubt_that_appears_later_stops_the_update_and_no_study(node, tmp_path):
    rows = "1.png,x,0", "2.png,y,P9"
    node.add(data := write_table(tmp_path / "scans", *rows), "--accept-ids", "We count from 0")
    write_table(data, *rows, "3.png,z,p9")
    refusal = node.update(data, status=2).err
    assert "'P9' and 'p9'" in refusal
    assert "placeholder" not in refusal
    node.approve(data)
    node.update(data, "--accept-ids", "Two people")
    assert [entry["doubts"] for entry in node.statement()["entries"] if "doubts" in entry] == [
        {"placeholder": 1},
        {"near_equal": 1},
    ]


def test_a_simulation_or_a_trial_by_patient_does_not_pass_doubtful_ids(tmp_path, caplog):
    data = write_patients(tmp_path / "scans", *map(str, range(12)))
    with pytest.raises(UserError, match=r"(?s)--accept-ids.*the id '0' looks like a placeholder"):
        simulate(data, tmp_path / "run", model="cnn", hospitals=3)
    homes = [tmp_path / name for name in ("server", "a", "b", "c")]
    trial = "trial", "setup", *homes, "--address", "127.0.0.1:1", "--data", data, "--model", "cnn"
    assert "--accept-ids" in in_process(*trial, status=2).err
    in_process(*trial, "--accept-ids", "We count from 0")
    share_out(data, None, 3, "iid", {"privacy.unit": "image"}, refuse_warnings=True)
    share_out(data, None, 3, "iid", {})
    assert "holds only if each id is one person" in caplog.text


def test_a_simulation_records_the_reason_and_its_hospitals_with_nobody_take_part(tmp_path):
    rows = "1.png,x,0,train", "2.png,y,0,train", "3.png,x,1,test", "4.png,y,2,test"
    data = write_table(tmp_path / "scans", *rows, header="file,label,patient,split")
    (study := tmp_path / "study.toml").write_text("training.rounds = 2")
    settings = {"study": study, "model": "cnn", "image_size": 8, "hospitals": 3, "progress": False}
    simulate(data, tmp_path / "run", accept_ids="We count from 0", **settings)
    homes = (tmp_path / "run" / "simulation" / "hospitals").iterdir()
    ledgers = [in_process("node", "ledger", "--home", home).out for home in homes]
    assert sorted("We count from 0" in words for words in ledgers) == [False, False, True]
    assert all("training: 2, from" in words for words in ledgers)
