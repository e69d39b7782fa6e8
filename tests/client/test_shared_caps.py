"""The same patients never get a fresh cap."""

import shutil

import pytest

from dopafed_client.boundary.caps import Measure
from dopafed_client.consent.charges import charge
from dopafed_client.consent.review import review
from lone_node import LoneNode, write_patients
from programs import in_process
from released_homes import copy_release


@pytest.fixture
def node(tmp_path):
    """Its caps have plain sums, so that each figure can be followed. test_cap_rules.py shares caps with the filter."""
    return LoneNode(tmp_path / "home", "--plain-sums")


@pytest.fixture
def dataset(tmp_path):
    return lambda name, ids: write_patients(tmp_path / name, *ids.split())


def test_the_same_ids_with_new_pictures_share_the_cap(node, dataset):
    node.add(first := dataset("first", "P1 P2"), cap=4)
    node.approve(first)
    second = dataset("second", "p-002 P3")
    assert "1 patient ids of second are in first too" in node.add(second, cap=4).err
    assert "has only ε = 1.00" in node.approve(second, status=2).err
    assert "second: The study costs" in review(node.home)
    assert "Shares patients with first" in node.command("ledger").out
    assert "Shares patients with second" in node.command("ledger", "--html").out
    node.add(third := dataset("third", "P4 P5"), cap=4)
    node.approve(third)
    assert node.left() == {"first": 1, "second": 1, "third": 1}


def test_the_operator_can_record_that_two_numberings_differ(node, dataset):
    node.add(first := dataset("first", "1 2"), cap=4)
    node.approve(first)
    second = dataset("second", "1 2")
    for wrong in ("first", "firts=Another clinic", "second=Another clinic"):
        assert "--other-numbering" in node.add(second, "--other-numbering", wrong, status=2).err
    node.add(second, "--other-numbering", "first=Another clinic", cap=4)
    node.add(third := dataset("third", "2 3"), "--other-numbering", "second=A third clinic", cap=4)
    node.approve(second)
    node.approve(third, status=2)
    node.approve(third, "--other-numbering", "first=Said later")
    assert "third and first number their patients differently: Said later" in node.command("ledger").out


def test_overlap_is_transitive_and_the_tightest_cap_binds(node, dataset):
    node.add(first := dataset("first", "a b"), cap=10)
    node.add(dataset("third", "c d"), cap=5)
    node.add(second := dataset("second", "b c"), cap=20)
    node.approve(first)
    assert node.left() == {"first": 7, "second": 17, "third": 2}
    assert "the cap of 'third', which 'second' shares" in node.approve(second, status=2).err
    assert "would leave nothing of its cap" in node.add(dataset("fourth", "d e"), cap=2, status=2).err
    assert node.left() == {"first": 7, "second": 17, "third": 2}


def test_each_cap_is_charged_at_its_own_colluders_and_unit(node, dataset):
    node.add(first := dataset("first", "a b"), cap=100)
    node.approve(first)
    terms = node.home.proposal(node.digest).terms
    node.add(dataset("wary", "a c"), "--colluders", 2, cap=10)
    node.add(images := dataset("images", "b d"), "--unit", "image", cap=100)
    node.approve(images)
    caps = node.home.ledger().datasets()
    costs = {name: float(charge(terms, Measure(cap.unit, cap.colluders, False)).epsilon) for name, cap in caps.items()}
    assert costs["first"] + 1 < costs["wary"] < costs["images"] - 1
    assert node.left() == {name: round(cap.epsilon_cap - 2 * costs[name], 1) for name, cap in caps.items()}
    assert "no bound in that unit" in node.approve(images, privacy__unit="image", status=2).err
    # The study's own ε would fit what the wary cap has left, and its charge against two colluders does not.
    epsilon = node.left()["wary"] - 0.1
    assert "the cap of 'wary'" in node.approve(first, privacy__epsilon=epsilon, status=2).err


def test_patients_who_were_in_a_study_by_image_have_no_cap_by_patient_left(node, dataset):
    node.add(images := dataset("images", "a b"), "--unit", "image")
    node.approve(images, privacy__unit="image")
    assert "would leave nothing" in node.add(dataset("patients", "b c"), status=2).err
    node.add(later := dataset("later", "c d"))
    assert "has only ε = 0" in node.approve(dataset("later", "c d a"), status=2).err
    assert node.left()[later.name] == 0


def test_overlap_that_appears_at_a_later_approval_is_told_and_shared(node, dataset):
    node.add(first := dataset("first", "a b"), cap=4)
    node.add(second := dataset("second", "c d"), cap=4)
    node.approve(first)
    node.release()
    dataset("first", "e f")  # Taking a patient out does not bring their budget back.
    node.approve(first, privacy__epsilon=0.5)
    words = node.approve(dataset("second", "c d a"), status=2).err
    assert "1 patient ids are new and 0 have gone" in words
    assert "1 patient ids of second are in first too" in words
    assert node.left()[second.name] == 0.5


def test_a_dataset_without_hashes_is_known_by_its_frozen_files(node, dataset):
    node.add(first := dataset("first", "a b"), cap=4)
    node.approve(first)
    (hashes,) = (node.home.folder / "patient-hashes").iterdir()
    assert hashes.stat().st_mode & 0o077 == 0
    hashes.write_text("{")
    second = dataset("second", "b c")
    assert "safe to delete" in node.add(second, cap=4, status=2).err
    shutil.rmtree(hashes.parent)
    shutil.rmtree(first)
    node.add(second, cap=4)
    assert "has only" in node.approve(second, status=2).err


def test_a_dataset_of_release_57220de_shares_its_cap(dataset, tmp_path):
    home = "--home", copy_release(tmp_path / "release") / "north"
    add = "node", "add", "again", dataset("again", "synthetic-0003 new"), "--delta-cap", 1e-3, *home
    assert "would leave nothing" in in_process(*add, "--epsilon-cap", 60, status=2).err
    in_process(*add, "--epsilon-cap", 70)
    assert "Left: ε = 2.008 of 70" in in_process("node", "ledger", *home).out


def test_hashes_differ_from_node_to_node(node, dataset, tmp_path):
    stored, data = [], dataset("first", "a b")
    for one in (node, LoneNode(tmp_path / "other")):
        one.add(data)
        stored += [path.read_text() for path in one.home.folder.glob("patient-hashes/*")]
    assert len(set(stored)) == 2


def test_a_dataset_added_after_a_restore_is_blocked_and_so_are_those_that_share_with_it(node, dataset):
    node.add(first := dataset("first", "a b"))
    node.command("ledger", "--restored", "--spent", 0, "--spent-delta", 0)
    second = dataset("second", "b c")
    assert "blocked until its spending is entered" in node.add(second).err
    for data in (first, second):
        assert "First enter what 'second' has spent" in node.approve(data, status=2).err
    node.command("ledger", "--dataset", "second", "--spent", 6, "--spent-delta", 1e-5)
    node.approve(first)
    assert node.left() == {"first": 1, "second": 1}
