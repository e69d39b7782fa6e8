"""Moving data, backing up, restoring and upgrading."""

import json
import shutil
import subprocess
import tarfile
import threading
from contextlib import closing
from types import SimpleNamespace

import psutil
import pytest

import dopafed
from dopafed_client.boundary.entries import Release
from dopafed_client.boundary.faults import Presence
from dopafed_client.home.folder import NodeHome
from dopafed_common.identity.keys import public_identity
from lone_node import LoneNode, write_patients
from programs import in_process
from released_homes import copy_release


@pytest.fixture
def node(tmp_path):
    return LoneNode(tmp_path / "home")


@pytest.fixture
def data(node, tmp_path):
    node.add(folder := write_patients(tmp_path / "scans", "p1", "p2", "p3"))
    return folder


def restored(backup, folder):
    """As docs/operating.md says."""
    folder.mkdir()
    subprocess.run(["tar", "-xzf", backup, "-C", folder], check=True)
    return folder


def approved_files(home):
    with closing(home.ledger()) as ledger:
        return [home.file_list(account.approval) for account in ledger.accounts().values() if not account.closed]


def test_a_dataset_moves_with_its_cap_its_study_and_its_exclusions(node, data, tmp_path):
    node.approve(data)
    node.release()
    node.command("exclude", "p1")
    left, new = node.left(), data.rename(tmp_path / "elsewhere")
    assert "node move" in node.command("status", status=1).out
    node.command("move", "scans", new)
    assert node.left() == left
    assert [file.path for file in node.frozen().values()] == [str(new / "1.png"), str(new / "2.png")]
    Presence(approved_files(node.home)[0]).require()
    node.command("status")
    node.command("ledger", "--verify")
    node.approve(data)
    assert list(node.frozen()) == ["1.png", "2.png"]
    assert "already at" in node.command("move", "scans", new, status=2).err


def test_a_move_to_other_data_is_refused(node, data, tmp_path):
    other = write_patients(tmp_path / "other", "q1", "q2")
    assert "None of the files" in node.command("move", "scans", other, status=2).err
    node.approve(data)
    again = write_patients(tmp_path / "again", "p1", "p2")
    assert "None of the files" in node.command("move", "scans", again, status=2).err
    assert "Choose one" in node.command("move", "eyes", again, status=2).err
    assert node.statement()["datasets"][0]["path"] == str(data / "labels.csv")


def test_a_backup_during_releases_restores_to_a_node_that_knows_it(node, data, tmp_path):
    node.approve(data, training__rounds=5000)
    node.command("exclude", "p1")
    has_begun, stop = threading.Event(), threading.Event()

    def release():
        with closing(node.home.ledger()) as ledger:
            for number in range(1, 5001):
                ledger.record(Release(digest=node.digest, stage="training", round=number, hospitals=3, sha256="0" * 64))
                has_begun.set()
                if stop.wait(0.002):
                    return

    (releasing := threading.Thread(target=release)).start()
    has_begun.wait()
    try:
        with node.home.alone():
            node.command("backup", backup := tmp_path / "node.tar.gz")
    finally:
        stop.set()
        releasing.join()
    assert backup.stat().st_mode & 0o777 == 0o600
    assert "exists already" in node.command("backup", backup, status=2).err
    assert "lost with it" in node.command("backup", node.home.folder / "b.tar.gz", status=2).err
    assert not node.statement()["datasets"][0]["blocked"]

    node.folder = restored(backup, tmp_path / "restored")
    node.home = NodeHome(node.folder)
    assert (node.home.folder / "identity.key").stat().st_mode & 0o077 == 0
    node.command("ledger", "--verify")
    (study,) = node.statement()["studies"]
    assert (study["state"], study["releases"] > 0) == ("closed by a restore", True)
    assert "restored from a backup" in node.approve(data, status=2).err
    assert "exclusion" in node.command("ledger", "--spent", 3, "--spent-delta", 1e-5).err
    assert "--exclusions-confirmed" in node.approve(data, status=2).err
    node.command("ledger", "--exclusions-confirmed")
    assert "node update scans" in node.approve(data, status=2).err
    assert "0 added, 0 changed, 0 gone" in node.update(data).out
    node.approve(data)
    assert list(node.frozen()) == ["1.png", "2.png"]


def test_a_damaged_home_makes_no_backup(node, data, tmp_path):
    node.approve(data)
    shutil.rmtree(node.home.folder / "patients")
    assert "is missing" in node.command("backup", tmp_path / "node.tar.gz", status=2).err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["home", "scans"]


def test_a_home_of_the_last_release_is_upgraded_backed_up_and_restored(tmp_path):
    release = copy_release(tmp_path / "release")
    home = NodeHome(release / "north")

    def command(*arguments, at=release / "north", status=0):
        return in_process("node", *arguments, "--home", at, status=status)

    before, old_files = json.loads(command("ledger", "--json").out), approved_files(home)
    patient, name = old_files[0].files[0].patient, before["datasets"][0]["name"]
    assert "cannot be recalled" in command("lookup", patient).out
    command("move", name, release / "data" / "north")
    command("exclude", patient)
    assert not list(home.cache.glob("features-2-*"))
    for old, new in zip(old_files, approved_files(home), strict=True):
        assert [file.sha256 for file in new.files] == [file.sha256 for file in old.files if file.patient != patient]
        Presence(new).require()
    assert "cannot be recalled" in command("lookup", patient).out
    assert json.loads(command("status", "--json", status=3).out)["excluded"] == 1

    command("backup", backup := tmp_path / "north.tar.gz")
    with tarfile.open(backup) as archive:
        assert not [name for name in archive.getnames() if "cache" in name or name.endswith(".lock")]
    copy = restored(backup, tmp_path / "restored")
    command("ledger", "--verify", at=copy)
    after = json.loads(command("ledger", "--json", at=copy).out)
    assert after["entries"][: len(before["entries"])] == before["entries"]
    assert after["datasets"][0]["epsilon_charged"] == before["datasets"][0]["epsilon_charged"]
    assert after["datasets"][0]["blocked"]
    assert public_identity(NodeHome(copy).identity) == public_identity(home.identity)
    for path in home.folder.glob("runs/*/*"):
        assert (copy / path.relative_to(home.folder.parent)).read_bytes() == path.read_bytes()


def test_a_home_on_a_network_disk_is_refused_or_named(node, data, tmp_path, monkeypatch):
    """No network file system can be mounted in a test, so the table of mounts says that one is."""
    mounts = [*psutil.disk_partitions(all=True), SimpleNamespace(mountpoint=str(tmp_path.resolve()), fstype="nfs4")]
    monkeypatch.setattr(psutil, "disk_partitions", lambda **_: mounts)
    assert "local disk" in in_process("node", "init", "b", "--home", tmp_path / "new", status=2).err
    assert not (tmp_path / "new").exists()
    assert "network file system (nfs4)" in node.command("check", status=2).out
    assert "network file system (nfs4)" in node.command("status", status=1).out
    mounts.append(SimpleNamespace(mountpoint=str(node.folder.resolve()), fstype="ext4"))
    node.command("status")


def test_python_can_do_the_same(node, data, tmp_path):
    hospital = dopafed.Node(node.folder, by="The consent system")
    hospital.decline(node.propose().digest, note="No time")
    assert hospital.exclude("p1")["new"] == 1
    with pytest.warns(UserWarning, match="77"):
        assert hospital.exclude(["p1", 77])["unknown"] == ["77"]
    hospital.move("scans", data.rename(tmp_path / "elsewhere"))
    hospital.backup(tmp_path / "node.tar.gz")
    assert (hospital.status()["healthy"], hospital.status()["excluded"]) == (True, 2)
    node.folder = restored(tmp_path / "node.tar.gz", tmp_path / "restored")
    assert node.command("ledger").out.count("By The consent system") == 4
    with pytest.raises(dopafed.UserError, match="Nobody could log in"), hospital.console():
        pass
