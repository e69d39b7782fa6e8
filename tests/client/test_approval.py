"""Whether a hospital approves, and what it freezes of one patient, never depend on another patient's records."""

import shutil
from contextlib import closing

import numpy as np
import pytest
from PIL import Image

from dicoms import write_dicom
from dopafed import UserError, simulate
from dopafed.tools.trial.hospital import add_own_share
from dopafed.tools.trial.setup import set_up
from dopafed_client.node.join import init
from lone_node import LoneNode, write_table

ROWS = "1.png,x,p", "2.png,y,q"
WINDOW = {"model__ct_window": {"centre": 5000, "width": 2}}


@pytest.fixture
def node(tmp_path):
    return LoneNode(tmp_path / "home")


@pytest.fixture
def data(tmp_path):
    return tmp_path / "scans"


def write_ct(path, seed, **tags):
    pixels = np.random.default_rng(seed).integers(1000, size=(4, 4), dtype=np.int16)
    pixels[0, 0] = 9000
    write_dicom(path, pixels, Modality="CT", **tags)


def test_adding_decodes_every_image(node, data):
    (write_table(data, *ROWS) / "2.png").write_text("a report")
    assert "2.png is not a PNG" in node.add(data, status=2).err
    assert node.statement()["entries"] == []


@pytest.mark.parametrize(
    ("rows", "study", "words"),
    [
        (["3.png,z,r"], {}, "the label 'z', on 1 of the images"),
        (["3.png,x|z,r"], {"multi_label": True}, "--alias 'z=none'"),
        (["3.png,x|y,r"], {}, "the label 'x|y'"),
        (["3.png,,r"], {}, "has no label"),
        (["3.png,x,"], {}, "has no patient"),
        (["3.png,x,r,more"], {}, "more cells"),
        (["3.png,x,r", "3.png,y,r"], {}, "both are about"),
        (["gone.jpg,x,r"], {}, "there is no file 'gone.jpg'"),
        (["report\x1b[2J,x,r"], {}, "report\\x1b[2J is not a PNG"),
        (["ct.dcm,x,r"], WINDOW, "does not give its Hounsfield units"),
    ],
    ids=ascii,
)
def test_a_record_that_does_not_fit_is_skipped_and_the_operator_is_told(node, data, rows, study, words):
    node.add(write_table(data, *ROWS))
    (data / "report\x1b[2J").write_text("a report")
    write_ct(data / "ct.dcm", 0)
    told = node.approve(write_table(data, *ROWS, *rows), **study).err
    assert set(node.frozen()) == {"1.png", "2.png"}
    assert words in told
    assert "The study uses 2 images" in told
    assert f"dopafed node withdraw {node.digest}" in told


def test_the_operator_mends_it_with_an_alias_for_nothing(node, data):
    node.add(write_table(data, *ROWS, "3.png,z,r"))
    assert "skips 1 " in node.approve(data).err
    assert "budget is returned" in node.command("withdraw", node.digest).out
    assert "skips" not in node.command("approve", node.digest, "--alias", "z=y").err
    assert (node.frozen()["3.png"].label, node.charged()) == (1, {"scans": 3})


@pytest.mark.parametrize(("unit", "kept"), [("patient", "1"), ("image", "1345")])
def test_splits_and_missing_ids_are_judged_by_the_units_own_records(node, data, unit, kept):
    rows, header = ["1.png,x,p,train"], "file,label,patient,split"
    node.add(write_table(data, *rows, header=header), "--unit", "image")
    rows += ["2.png,x,p,nowhere", "3.png,x,r,train", "4.png,x,r,test", "5.png,x,,train"]
    node.approve(write_table(data, *rows, header=header), privacy__unit=unit, evaluation__share=0.1)
    assert set(node.frozen()) == {f"{number}.png" for number in kept}


def test_one_file_with_an_id_does_not_put_out_those_without(node, data):
    node.add(write_table(data, "1.png,x", header="file,label"))
    write_ct(data / "ct.dcm", 0, PatientID="p")
    node.approve(write_table(data, "1.png,x", "ct.dcm,y", header="file,label"), privacy__unit="image")
    assert set(node.frozen()) == {"1.png", "ct.dcm"}


def test_one_written_absence_does_not_change_the_empty_rows_of_others(node, data):
    rows, header = ["1.png,p,1,", "2.png,q,,", "3.png,r,,1"], "file,patient,x,y"
    node.add(write_table(data, *rows, header=header))
    told = node.approve(write_table(data, *rows, "4.png,s,0,1", header=header), multi_label=True).err
    assert [file.label for file in node.frozen().values()] == ["10", "00", "01", "01"]
    assert "1 rows have only empty cells" in told


def test_columns_that_the_study_lacks_or_adds_refuse_nothing(node, data):
    node.add(write_table(data, "1.png,p,1,0,0", "2.png,q,0,1,0", "3.png,r,0,0,1", header="file,patient,x,y,z"))
    node.approve(data)
    assert set(node.frozen()) == {"1.png", "2.png"}
    assert "no column for the finding 'w'" in node.approve(data, classes=["x", "w"], multi_label=True).err
    assert [file.label for file in node.frozen().values()] == ["1?", "0?", "0?"]
    assert "no column for each class" in node.approve(data, "--even-if-empty", classes=["v", "w"]).err
    assert node.frozen() == {}


@pytest.mark.parametrize("classes", [["x", "y"], ["v", "w"]], ids="".join)
@pytest.mark.parametrize(
    ("row", "words"),
    [
        ("a/1.png,z,r,kaggle", "to different patients"),
        ("b/1.png,z,r,kaggle", "could mean several files"),
        ("3.png,z,r,train", "single rows decide whether there are splits"),
    ],
)
def test_a_row_that_would_change_another_patients_stops_every_study_alike(node, data, row, words, classes):
    header = "file,label,patient,dataset"
    write_table(data, "a/1.png,x,p,kaggle", header=header)
    node.add(write_table(data, "1,x,p,kaggle", header=header))
    write_table(data, "1,x,p,kaggle", row, header=header)
    assert words in node.approve(data, "--even-if-empty", classes=classes, status=2).err


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        (b'3.png,x,r,"left\n1.png,x,p,\n4.png,x,r,right"\n', "a quote in line 3 runs on into the row of '1.png'"),
        (b"3.png,x,r,gro\xdf\n", "line 3 is not"),
    ],
)
def test_a_note_cannot_swallow_other_rows_or_change_their_encoding(node, data, rows, words):
    header = "file,label,patient,note"
    write_table(data, "1.png,x,p", "3.png,x,r", "4.png,x,r")
    node.add(write_table(data, ["2.png", "y", "q", "Ödem,\n1 cm, left, old"], header=header))
    (data / "labels.csv").write_bytes(f"{header}\n2.png,y,q,Ödem\n".encode() + rows)
    assert words in node.approve(data, status=2).err


def test_a_new_file_cannot_take_the_row_of_a_patient_whose_id_is_in_the_file(node, data):
    write_ct(data / "a" / "IM1", 0, PatientID="p")
    node.add(write_table(data, "IM1,x", header="file,label"))
    write_ct(data / "IM1", 1, PatientID="r")
    write_table(data, "IM1,x", "IM1,y", header="file,label")
    assert "lines 2 and 3 are both about 'IM1'" in node.approve(data, "--even-if-empty", status=2).err


def test_another_datasets_image_stops_every_study_alike_and_no_window_makes_others_equal_it(node, data, tmp_path):
    units = {"RescaleSlope": 1, "RescaleIntercept": 0}
    other = tmp_path / "other"
    for path, seed in ((other / "ct.dcm", 0), (data / "same.dcm", 0), (data / "own.dcm", 1)):
        write_ct(path, seed, **units)
    node.add(write_table(other, "ct.dcm,x,o"))
    node.add(write_table(data, "same.dcm,x,p", "own.dcm,x,q"))
    node.approve(other, **WINDOW)
    for study in (WINDOW, {}, {"classes": ["v", "w"]}):
        assert "such as same.dcm, have been in a study" in node.approve(data, "--even-if-empty", status=2, **study).err
    node.approve(write_table(data, "own.dcm,x,q"), **WINDOW)
    assert set(node.frozen()) == {"own.dcm"}


def test_adding_knows_a_spent_picture_in_another_file(node, data, tmp_path):
    node.add(write_table(data, *ROWS))
    node.approve(data)
    copy = write_table(tmp_path / "copy", "1.png,x,r")
    Image.open(data / "1.png").convert("RGB").save(copy / "1.png")
    assert "does not renew their budget" in node.add(copy, status=2).err


@pytest.mark.parametrize("header", ["file,label,patient", "file,label,note"])
def test_with_nobody_left_the_operator_is_told_before_anything_is_reserved(node, data, header):
    node.add(write_table(data, *ROWS, header=header), "--unit", "image")
    told = node.approve(data, classes=["x", "w"] if "note" in header else ["v", "w"], status=2).err
    assert ("has no patient ids" if "note" in header else "the label 'x'") in told
    assert "The server sees whether you approve" in told
    assert node.statement()["studies"] == []
    node.command("approve", node.digest, "--even-if-empty")
    assert (node.frozen(), node.left()["scans"] < 8) == ({}, True)


def test_patients_who_are_only_held_out_train_nothing(node, data):
    node.add(write_table(data, "1.png,z,p,train", "2.png,x,q,test", header="file,label,patient,split"))
    assert "No patient of 'scans' is left to train" in node.approve(data, evaluation__share=0.1, status=2).err


def test_absent_data_is_an_error(node, data):
    node.add(write_table(data, *ROWS))
    shutil.rmtree(data)
    assert "There is nothing at" in node.approve(data, "--even-if-empty", status=2).err
    assert node.left() == {"scans": 10}


def test_the_limit_on_size_counts_images_of_every_class(node, data, monkeypatch):
    node.add(write_table(data, *ROWS))
    monkeypatch.setattr("dopafed_client.consent.census.MOST_PATIENTS", 2)
    write_table(data, *ROWS, "3.png,z,r")
    for classes in (["x", "y"], ["x", "y", "z"]):
        assert "at most 2 patients" in node.approve(data, classes=classes, status=2).err


def test_a_simulation_still_names_an_unreadable_file(data, tmp_path):
    write_table(data, "1.png,x,p,train", "2.png,y,q,train", "3.png,x,r,test", header="file,label,patient,split")
    (data / "2.png").write_text("a report")
    with pytest.raises(UserError, match=r"2\.png is not a PNG"):
        simulate(data, tmp_path / "run", model="cnn", image_size=8, hospitals=3, progress=False)


def test_a_trials_hospital_can_add_an_empty_share_of_findings(data, tmp_path):
    write_table(data, "1.png,p,1,1,train", "2.png,q,0,1,test", header="file,patient,x,y,split")
    homes = [tmp_path / name for name in "abc"]
    set_up(tmp_path / "server", homes, "127.0.0.1:1", data, "cnn")
    for folder in homes:
        add_own_share(home := init(folder, folder.name), folder)
        with closing(home.ledger()) as ledger:
            assert list(ledger.datasets()) == ["share"]


def test_approval_records_the_charge_to_the_cap_and_not_the_studys_epsilon(node, data):
    node.add(write_table(data, *ROWS), "--colluders", 2)
    node.approve(data)
    # Against two of three hospitals, half of the noise's variance is left, so ε = 3 becomes about 4.46.
    assert node.statement()["studies"][0]["epsilon"] == pytest.approx(4.46, abs=0.03)
    assert node.charged() == {"scans": 4.5}


def test_a_failed_round_is_shown_as_spent(node, data):
    node.add(write_table(data, *ROWS))
    node.approve(data)
    with closing(node.home.ledger()) as ledger:
        ledger.begin_round(node.digest, "training", 2)
    assert "a round was begun on the patients' data, so its budget stays" in node.command("withdraw", node.digest).out
    words, (study,) = node.command("ledger").out, node.statement()["studies"]
    assert "releases sent, 1 round failed and spent\n    Spent with no release: training 2" in words
    assert (study["charged"], study["releases"], study["failures"], node.charged()) == (True, 0, 1, {"scans": 3})
    page = node.command("ledger", "--html").out
    assert "Rounds spent with no release" in page
    assert "nothing was released" not in page
