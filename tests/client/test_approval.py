"""Whether a hospital approves, and what it uses of one patient, never depend on another patient's records."""

import re
import shutil
from contextlib import closing

import numpy as np
import pytest

from dicoms import write_dicom
from dopafed import UserError, simulate
from dopafed.simulation.trial import add_own_share, set_up
from dopafed_client.node.join import init
from dopafed_common.tasks.classes import ClassLabels
from dopafed_common.wire.messages import OFFER, ROUND, Refusal, Round
from local_site import ask, key_of
from lone_node import LoneNode, write_table
from programs import eventually

ROWS = "1.png,x,p", "2.png,y,q"
WINDOW = {"model__ct_window": {"centre": 5000, "width": 2}}
SURVEY = {"survey__share": 0.1}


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


@pytest.mark.parametrize(
    ("label", "study"),
    [
        ("61.3", {"task": "regression", "range": [61.29, 61.31], "classes": ["weight"]}),
        ("99", {"classes": ["99", "0"]}),
    ],
    ids=["narrow range", "rare class"],
)
def test_a_study_that_singles_out_one_patient_is_approved_and_charged_with_or_without_them(tmp_path, label, study):
    outcomes = []
    for name, target in (("with", [f"3.png,{label},r"]), ("without", [])):
        node, data = LoneNode(tmp_path / name), tmp_path / f"scans-{name}"
        node.add(write_table(data, "1.png,70,p", "2.png,80,q", *target))
        told = node.approve(data, **study).err
        assert ("sends only noise" in told) == (not target)
        outcomes.append((node.patients(), node.totals("share_spent")[data.name]))
    assert (outcomes[0][0], outcomes[1][0]) == (["r"], [])
    assert outcomes[0][1] == outcomes[1][1] > 0.1


def test_a_study_that_selects_nobody_gets_a_release_like_any_other(site, cells):
    site.enrol("abc", cells)
    site.approve(study := site.study(classes=["v", "w"]))
    for name in "abc":
        site.connect(name)
    request = Round(digest=study.digest, stage="statistics", number=1, roster=[key_of(site, n, study) for n in "abc"])
    assert len(ask(site, "a", ROUND, request)[1]) == 8 * study.terms.stage("statistics").dimension


@pytest.mark.parametrize(("lost", "is_ready"), [(["3.png"], True), (["1.png", "2.png", "3.png"], False)])
@pytest.mark.parametrize("classes", [["z", "w"], ["v", "w"]], ids="".join)
def test_whether_the_data_is_there_does_not_depend_on_whom_a_study_selects(site, data, classes, lost, is_ready):
    site.enrol("abc", write_table(data, *ROWS, "3.png,z,r"))
    for name in lost:
        (data / name).unlink()
    site.approve(study := site.study(classes=classes))
    site.connect("a")
    eventually(lambda: ask(site, "a", OFFER, payload=study.document) != Refusal.PREPARING)
    assert (ask(site, "a", OFFER, payload=study.document) != Refusal.LOCAL_FAULT) == is_ready


@pytest.mark.parametrize("change", [["3.png,x,r"], ["3.png,x,"], ["1.png,y,q"], ['3.png,"x,r'], ["gone.jpg,x,r"]])
def test_approval_does_not_look_at_the_label_file(node, data, change):
    node.add(write_table(data, *ROWS))
    write_table(data, *ROWS, *change)
    (warning,) = [line for line in node.approve(data).err.splitlines() if "Warning" in line]
    assert "no card for b, c" in warning
    assert node.patients() == ["p", "q"]


def test_a_study_cannot_read_columns_that_the_dataset_does_not_offer(node, data):
    header = "file,label,patient,hiv,pregnant,ward"
    node.add(write_table(data, "1.png,x,p,1,0,Secret-ward", "2.png,y,q,0,1,Secret-ward", header=header))
    node.approve(data, classes=["hiv", "pregnant"], multi_label=True, **SURVEY)
    assert node.frozen() == {}
    told = node.approve(data, columns={"ward": ["Secret"]}, status=2, **SURVEY).err
    assert "node update scans --columns" in told
    assert not [path for path in node.folder.rglob("*.*") if b"Secret-ward" in path.read_bytes()]
    node.update(data, "--columns", "ward")
    node.command("approve", node.digest, "--column-alias", "ward:Secret-ward=Secret")
    assert [file.groups for file in node.frozen().values()] == [(0,), (0,)]


@pytest.mark.parametrize(
    ("rows", "study", "words"),
    [
        (["3.png,z,r"], {}, "the label 'z' is not among"),
        (["3.png,x|z,r"], {"multi_label": True}, "--alias 'z=none'"),
        (["3.png,x|y,r"], {}, "the label 'x|y'"),
        (["3.png,x,r", "3.png,y,r"], {}, "is in lines 4 and 5"),
        ([["3.png", "z\x1b[2J", "r"]], {}, "'z\\x1b[2J'"),
    ],
    ids=ascii,
)
def test_a_record_that_does_not_fit_is_skipped_and_the_operator_is_told(node, data, rows, study, words):
    node.add(write_table(data, *ROWS, *rows), "--multi-label")
    told = node.approve(data, **study).err
    assert set(node.frozen()) == {"1.png", "2.png"}
    assert words in told
    assert "selects 2 examples. It skips these images: 1 whose label does not fit" in told
    assert f"dopafed node withdraw {node.digest}" in told


def test_the_review_keeps_what_was_skipped_and_names_no_file_once_the_study_is_closed(node, data):
    write_ct(data / "ct.dcm", 0)
    node.add(write_table(data, *ROWS, "ct.dcm,x,r", "3.png,z,s"))
    (data / "2.png").write_text("a report")
    assert "does not give its Hounsfield units" in node.approve(data, **WINDOW).err
    review = " ".join(node.command("review", node.digest).out.split())
    for words in ("the label 'z'", "ct.dcm", "2.png has changed", "2 that cannot be read"):
        assert words in review
    node.close()
    review = " ".join(node.command("review", node.digest).out.split())
    assert ("1 whose label does not fit" in review, "ct.dcm" in review) == (True, False)
    assert "1 whose label does not fit" in node.command("ledger", "--html").out


def test_a_record_on_which_the_selection_fails_stops_nothing(node, data, monkeypatch):
    def targets(task, records, *others, real=ClassLabels.targets):
        return real(task, records, *others) if records[0].patient == "p" else 1 / 0

    node.add(write_table(data, *ROWS))
    monkeypatch.setattr(ClassLabels, "targets", targets)
    assert "ZeroDivisionError" in node.approve(data).err
    assert node.patients() == ["p"]


def test_the_operator_mends_it_with_an_alias_for_nothing(node, data):
    node.add(write_table(data, *ROWS, "3.png,z,r"))
    assert "It skips" in node.approve(data).err
    assert "budget is returned" in node.command("withdraw", node.digest).out
    assert "skips" not in node.command("approve", node.digest, "--alias", "z=y").err
    assert (node.frozen()["3.png"].label, node.charged()) == (1, {"scans": 3})


def test_a_study_reads_its_own_columns_of_findings(node, data):
    node.add(write_table(data, "1.png,p,1,0,0", "2.png,q,0,1,0", "3.png,r,0,0,1", header="file,patient,x,y,z"))
    node.approve(data)
    assert set(node.frozen()) == {"1.png", "2.png"}
    assert "no column for the finding 'w'" in node.approve(data, classes=["x", "w"], multi_label=True).err
    assert [file.label for file in node.frozen().values()] == ["1?", "0?", "0?"]
    assert "no column that is one of the study's" in node.approve(data, classes=["v", "w"]).err
    assert node.frozen() == {}


def test_a_study_by_patient_uses_nothing_of_a_dataset_without_ids_and_the_review_says_so(node, data):
    node.add(write_table(data, "1.png,x", "2.png,y", header="file,label"), "--unit", "image", cap=30)
    assert "would use nothing of it, since the study is by patient" in node.command("review", node.propose().digest).out
    assert "2 without a patient id" in node.command("approve", node.digest).err
    assert node.frozen() == {}


def test_patients_who_are_only_held_out_train_nothing(node, data):
    node.add(write_table(data, "1.png,z,p,train", "2.png,x,q,test", header="file,label,patient,split"))
    assert "adds only noise to the study's training" in node.approve(data, evaluation__share=0.1).err


def test_absent_data_is_told_and_changes_no_selection(node, data):
    node.add(write_table(data, *ROWS))
    shutil.rmtree(data)
    assert "2 that cannot be read" in node.approve(data).err
    assert node.patients() == ["p", "q"]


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
    assert re.search("releases sent, 1 round failed and spent\n.*\n    Spent with no release: training 2", words)
    assert (study["charged"], study["releases"], study["failures"], node.charged()) == (True, 0, 1, {"scans": 3})
    page = node.command("ledger", "--html").out
    assert "Rounds spent with no release" in page
    assert "nothing was released" not in page
