"""A home that is put back as it was earlier, and an exclusion that the disk does not take."""

import json
import os
import resource
import shutil
import signal
import tarfile
from contextlib import closing, contextmanager

import pytest

from dopafed_client.node.status import status_of
from dopafed_common.wire.messages import Refusal, Refused
from local_site import participant_of
from lone_node import LoneNode, write_patients
from programs import eventually, in_process, running


@pytest.fixture
def data(tmp_path):
    return write_patients(tmp_path / "scans", "ann", "bob", "cem", "dua")


@pytest.fixture
def node(tmp_path, data):
    node = LoneNode(tmp_path / "home")
    node.add(data, cap=6)
    return node


def spend(node, data):
    node.approve(data)
    node.close()


def copy_of(node):
    return shutil.copytree(node.folder, node.folder.with_name("copy"))


def put_back(copy, node):
    shutil.rmtree(node.folder)
    shutil.copytree(copy, node.folder)


def restores(node):
    return sum(entry["kind"] == "restored" for entry in node.statement()["entries"])


def test_a_plain_copy_that_is_put_back_is_noticed_each_time(node, data):
    copy = copy_of(node)
    spend(node, data)
    for _ in range(2):
        put_back(copy, node)
        assert "blocked since a restore" in node.command("status", status=1).out
        assert "restored from a backup" in node.approve(data, status=2).err
        node.command("ledger", "--spent", 3, "--spent-delta", 1e-5)
        assert "--exclusions-confirmed" in node.approve(data, status=2).err
        node.command("ledger", "--exclusions-confirmed")
        node.update(data)
        spend(node, data)
        assert restores(node) == 1


def test_a_copy_from_the_middle_of_a_study_answers_no_round_again(node, data):
    node.approve(data)
    copy = copy_of(node)
    node.release()
    put_back(copy, node)
    with pytest.raises(Refused, match="closed"):
        node.release()


def test_a_copy_that_lacks_nothing_and_a_new_node_in_the_same_place_are_no_restores(node, data):
    spend(node, data)
    put_back(copy_of(node), node)
    assert restores(node) == 0
    shutil.rmtree(node.folder)
    assert restores(LoneNode(node.folder)) == 0


def test_a_node_that_cannot_keep_its_mark_says_so(node, monkeypatch):
    assert status_of(node.home)["healthy"]
    monkeypatch.setenv("DOPAFED_MARKS", os.devnull)
    assert "Set DOPAFED_MARKS" in node.command("status", status=1).out


def restore(backup, node):
    shutil.rmtree(node.folder)
    with tarfile.open(backup) as archive:
        archive.extractall(node.folder, filter="data")


def test_a_filed_export_gives_back_the_spending_and_the_exclusions(node, data, tmp_path):
    node.approve(data)
    (early := tmp_path / "early.json").write_text(node.command("ledger", "--json").out)
    node.command("exclude", "ann")
    node.command("backup", backup := tmp_path / "backup.tar.gz")
    node.close()
    spend(node, data)
    node.command("exclude", "bob")
    (export := tmp_path / "ledger.json").write_text(node.command("ledger", "--json").out)
    assert "bob" not in json.dumps(json.loads(export.read_text()) | {"sealed_register": ""})
    keys = "share_spent", "epsilon_charged", "delta_charged", "further_studies", "patients"
    before = [node.totals(key) for key in keys]
    assert "nothing to take back" in node.command("ledger", "--from-export", export, status=2).err

    restore(backup, node)
    assert "stay blocked: scans" in node.command("ledger", "--from-export", early).err
    (own := tmp_path / "own.json").write_text(node.command("ledger", "--json").out)
    assert "stay blocked: scans" in node.command("ledger", "--from-export", own).err
    said = node.command("ledger", "--from-export", export).err
    assert "Excluded 1 patient again." in said
    assert "took back 1 forgotten study." in said
    node.command("ledger", "--from-export", export)
    node.update(data)
    assert [node.totals(key) for key in keys] == before

    assert "--exclusions-confirmed" in node.approve(data, status=2).err
    node.command("ledger", "--exclusions-confirmed")
    node.approve(data)
    assert node.patients() == ["cem", "dua"]
    node.close()
    node.approve(data)
    assert node.patients() == []
    export.write_text(node.command("ledger", "--json").out)
    assert "intact" in in_process("node", "verify", export).out


@pytest.mark.parametrize("typed", [0, 2.997, 4])
def test_an_export_adds_to_typed_spending_only_what_that_lacks(node, data, tmp_path, typed):
    copy = copy_of(node)
    spend(node, data)
    (export := tmp_path / "ledger.json").write_text(node.command("ledger", "--json").out)
    put_back(copy, node)
    node.command("ledger", "--spent", typed, "--spent-delta", 1e-5 * bool(typed))
    node.command("ledger", "--from-export", export)
    assert node.charged() == {"scans": max(3, round(typed))}


def test_a_study_that_was_approved_again_after_the_copy_counts_for_its_new_patients(tmp_path, data):
    node = LoneNode(tmp_path / "home")
    node.add(data, cap=3)
    node.approve(data)
    copy = copy_of(node)
    node.command("withdraw", node.digest)
    node.update(write_patients(data, "ann", "bob", "cem", "dua", "eve"))
    node.command("approve", node.digest)
    node.close()
    (export := tmp_path / "ledger.json").write_text(node.command("ledger", "--json").out)
    put_back(copy, node)
    node.command("ledger", "--from-export", export, "--exclusions-confirmed")
    node.update(data)
    assert "over the cap" in node.approve(data, status=2).err


def test_an_export_with_a_forgotten_dataset_unblocks_nothing_until_that_is_added_again(node, data, tmp_path):
    copy = copy_of(node)
    node.add(other := write_patients(tmp_path / "other", "ann", "zoe"), cap=6)
    spend(node, other)
    (export := tmp_path / "ledger.json").write_text(node.command("ledger", "--json").out)
    put_back(copy, node)
    assert "forgotten the dataset other" in node.command("ledger", "--from-export", export).err
    assert node.totals("blocked") == {"scans": True}
    node.add(other, cap=6)
    node.command("ledger", "--from-export", export)
    assert node.totals("blocked") == {"scans": False, "other": False}
    assert node.charged() == {"scans": 0, "other": 3}


def test_another_hospitals_export_gives_back_nothing(node, tmp_path):
    (export := tmp_path / "ledger.json").write_text(LoneNode(tmp_path / "other").command("ledger", "--json").out)
    assert "another key" in node.command("ledger", "--restored", "--from-export", export, status=2).err


@contextmanager
def full_disk():
    """No file may grow, and an empty one can still be made."""
    before, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)


def test_after_an_exclusion_that_failed_nothing_is_released_until_it_is_made(node, data):
    node.approve(data)
    study = node.home.proposal(node.digest)

    def refusal():
        with closing(participant_of(node.home)) as participant, pytest.raises(Refused) as raised:
            participant.offer(study.document)
        return raised.value.refusal

    with full_disk():
        said = node.command("exclude", "bob", status=2).err
    assert "The patients are NOT excluded" in said
    assert refusal() == Refusal.LOCAL_FAULT
    node.command("exclude", "ann")
    assert "An exclusion has failed" in node.command("status", status=1).out
    assert refusal() == Refusal.LOCAL_FAULT
    node.command("exclude", "bob")
    assert refusal() == Refusal.PREPARING
    assert node.patients() == ["cem", "dua"]


def test_so_it_is_when_the_register_is_damaged(node):
    node.command("exclude", "ann")
    next(node.home.folder.glob("exclusions/*.json")).write_text("{}")
    assert "NOT excluded" in node.command("exclude", "bob", status=2).err
    assert node.home.failed_exclusions()
    node.command("exclude", "ann", "bob", "--anew")
    assert status_of(node.home)["healthy"]


def test_so_it_is_when_the_patient_key_is_damaged(node):
    key = (node.home.folder / "patients-1.key").read_bytes()
    (node.home.folder / "patients-1.key").write_bytes(b"damaged")
    assert "NOT excluded" in node.command("exclude", "bob", status=2).err
    (node.home.folder / "patients-1.key").write_bytes(key)
    assert "An exclusion has failed" in node.command("status", status=1).out
    node.command("exclude", "bob")
    assert status_of(node.home)["healthy"]


def test_so_it_is_when_the_command_is_killed_but_not_while_it_runs_or_after_a_mistake(node):
    assert "Choose one of" in node.command("exclude", "bob", "--dataset", "absent", status=2).err
    assert not node.home.failed_exclusions()
    with node.home.approving, running("node", "exclude", "bob", "--home", node.folder, log=node.folder / "log"):
        eventually(lambda: any(node.home.folder.glob("*.failed-exclusion")))
        assert not node.home.failed_exclusions()
    assert node.home.failed_exclusions()


def filed(node, path):
    path.write_text(node.command("ledger", "--json").out)
    return path


def test_to_tell_the_node_of_a_restore_that_it_has_noticed_does_not_make_a_stale_export_do(node, data, tmp_path):
    copy, stale = copy_of(node), filed(node, tmp_path / "stale.json")
    spend(node, data)
    latest = filed(node, tmp_path / "latest.json")
    put_back(copy, node)
    node.command("ledger", "--restored")
    assert "stay blocked: scans" in node.command("ledger", "--from-export", stale).err
    assert "stay blocked" not in node.command("ledger", "--from-export", latest).err


@pytest.mark.parametrize("is_stale", [False, True])
def test_a_mark_beyond_the_export_that_was_taken_blocks_the_dataset_again(node, data, tmp_path, is_stale):
    copy, early = copy_of(node), filed(node, tmp_path / "early.json")
    spend(node, data)
    export = early if is_stale else filed(node, tmp_path / "latest.json")
    with closing(node.home.ledger()) as ledger:
        servers_mark = ledger.mark()
    put_back(copy, node)
    node.home.mark_file.path.unlink()  # The whole machine is put back.
    node.command("ledger", "--restored")
    assert "stay blocked" not in node.command("ledger", "--from-export", export).err
    with closing(node.home.ledger()) as ledger:
        ledger.heed(servers_mark)
        assert ledger.is_blocked("scans") == is_stale


def test_a_study_that_an_export_has_told_of_cannot_be_approved_again(node, data, tmp_path):
    study = node.propose()
    copy = copy_of(node)
    node.command("approve", study.digest)
    node.release()
    export = filed(node, tmp_path / "ledger.json")
    put_back(copy, node)
    node.command("ledger", "--from-export", export)
    node.command("ledger", "--exclusions-confirmed")
    node.update(data)
    assert "ran before this node was restored" in node.command("approve", study.digest, status=2).err
