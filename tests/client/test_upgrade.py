"""Homes that release 5f25108 left. tests/released/README.md says what they hold."""

import json
import shutil
import tarfile

import pytest

from lone_node import LoneNode, write_table
from programs import in_process
from released_homes import copy_release

ENOUGH = {"about__purpose": "To find x."}


@pytest.fixture
def release(tmp_path):
    return copy_release(tmp_path / "release", "5f25108")


def read_again(node, name, data, *flags):
    node.command("move", name, data)
    return node.command("update", name, *flags).out


def holders(folder, text):
    return {path.parent.name for path in folder.rglob("*") if path.is_file() and text.encode() in path.read_bytes()}


@pytest.mark.parametrize("home", ["north", "clinic", "restored"])
def test_a_ledger_keeps_its_entries_and_its_charges_and_both_exports_verify(release, tmp_path, home):
    printed, node = release / "printed" / f"{home}-ledger.json", LoneNode(release / home)
    before = json.loads(printed.read_text())
    assert "is intact" in in_process("node", "verify", printed).out
    for step in ("as it was", "upgraded"):
        now = node.statement()
        assert [entry["hash"] for entry in now["entries"]][: len(before["entries"])] == [
            entry["hash"] for entry in before["entries"]
        ]
        for old, new in zip(before["datasets"], now["datasets"], strict=True):
            is_alone = home != "restored" and not old["shares_cap_with"]
            same = "name", "blocked", "epsilon_charged", *["share_spent", "rule"] * is_alone
            assert [new[key] for key in same] == pytest.approx([old[key] for key in same])
        for flags in ([], ["--verify"], ["--html"]):
            node.command("ledger", *flags)
        (export := tmp_path / f"{step}.json").write_text(json.dumps(now))
        in_process("node", "verify", export)
        node.command("backup", tmp_path / f"{step}.tar.gz")


def test_every_patient_of_a_dataset_inherits_all_of_its_spending_and_later_ones_start_fresh(release):
    node, data = LoneNode(release / "clinic"), release / "data/clinic/archive"
    spent, rows = node.totals("share_spent")["archive"], (data / "labels.csv").read_text().splitlines()
    assert "node update archive" in node.command("status", status=1).out
    assert "node update archive" in node.approve(data, status=2, **ENOUGH).err

    # Patient 5 leaves before the first reading, and patient 6 arrives before it.
    write_table(data, *rows[1:-1], f"six.png,{rows[1].split(',')[1]},6", header=rows[0])
    assert "1 added, 0 changed, 1 gone" in read_again(node, "archive", data)
    assert node.totals("share_spent")["archive"] == spent == pytest.approx(0.25, abs=0.001)
    assert "over the cap" in node.approve(data, privacy__epsilon=3.5, status=2, **ENOUGH).err

    label = rows[1].split(",")[1]
    write_table(data, f"five.png,{label},5", f"six.png,{label},6", f"seven.png,{label},7", header=rows[0])
    node.update(data)
    node.approve(data, privacy__epsilon=3.5, classes=[label, "other"], **ENOUGH)
    assert node.patients() == ["7"]


def test_a_patient_of_a_dataset_that_is_never_read_again_keeps_its_spending_and_its_cap(release, tmp_path):
    node = LoneNode(release / "clinic")
    shutil.rmtree(release / "data")
    data = write_table(tmp_path / "new", "1.png,x,P7", "2.png,x,P99")
    assert "It shares 1 patient with followup" in node.add(data, cap=20).out
    node.approve(data, privacy__epsilon=8.0, **ENOUGH)
    assert node.patients() == ["P99"]


def test_images_without_ids_keep_their_spending_under_another_name(release, tmp_path):
    node, copy = LoneNode(release / "clinic"), tmp_path / "copy"
    copy.mkdir()
    shutil.copy(min((release / "data/clinic/photos").rglob("*.png")), copy / "1.png")
    node.add(write_table(copy, "1.png,x", "2.png,x", header="file,label"), "--unit", "image", cap=20)
    node.approve(copy, privacy__unit="image", privacy__epsilon=5.4, **ENOUGH)
    assert list(node.frozen()) == ["2.png"]


def test_closed_studies_lose_their_ids_and_keep_who_was_in_them(release):
    node = LoneNode(release / "north")
    assert len(list(node.home.folder.glob("file-lists/*"))) > 1
    for name in ("cells", "sizes", "outlines"):
        read_again(node, name, release / "data/north" / name)
    assert node.totals("patients") == {"cells": 7, "sizes": 6, "outlines": 6}
    assert (holders(node.folder, '"N11"'), holders(node.folder, '"N3"')) == ({"catalogues"}, set())
    assert not list(node.home.folder.glob("patient-hashes/*"))
    (files,) = (node.home.file_list(one.approval) for one in node.home.ledger().accounts().values() if not one.closed)
    assert len(files.files) == 14
    assert all(file.source.exists() for file in files.files)
    for patient in ("N1", "N3"):
        assert node.command("lookup", patient).out.count("Study ") == 6


def test_a_backup_restores_and_takes_studies_again(release, tmp_path):
    with tarfile.open(release / "north-backup.tar.gz") as archive:
        archive.extractall(tmp_path / "restored", filter="data")
    node = LoneNode(tmp_path / "restored")
    for dataset in node.statement()["datasets"]:
        spent = "--spent", dataset["epsilon_charged"], "--spent-delta", dataset["delta_charged"]
        node.command("ledger", "--dataset", dataset["name"], *spent, "--exclusions-confirmed")
    read_again(node, "sizes", data := release / "data/north/sizes")
    node.approve(data, task="regression", range=[0.0, 1e3], classes=["size"])
    assert len(node.patients()) == 6


def test_a_damaged_list_of_an_old_study_is_named_and_can_be_given_up(release):
    node, data = LoneNode(release / "clinic"), release / "data/clinic/archive"
    node.command("move", "archive", data)
    (study,) = (one.approval for one in node.home.ledger().accounts().values() if one.approval.dataset == "archive")
    node.home.stored_path("file-lists", study.files).write_text("")
    assert "--anew" in node.update(data, status=2).err
    node.update(data, "--anew", "--accept-ids", "We count from nought")
    assert node.totals("share_spent")["archive"] == pytest.approx(0.25, abs=0.001)
