"""Which rule a cap takes, and what its operator is told."""

import json
import shutil
from contextlib import closing

import pytest

from dopafed_client.boundary.entries import CapRule, Restored, Spent
from dopafed_client.consent.review import review
from dopafed_common.errors import UserError
from hand_made import approval_of, make_study, new_ledger
from lone_node import LoneNode, write_patients
from programs import in_process
from released_homes import copy_release


@pytest.fixture
def node(tmp_path):
    return LoneNode(tmp_path / "home")


@pytest.fixture
def data(tmp_path):
    return write_patients(tmp_path / "data", *"abcdef")


def caps(node, key):
    return [dataset[key] for dataset in node.statement()["datasets"]]


@pytest.mark.parametrize("settings", [{}, {"training__sampling_rate": 0.1, "training__rounds": 150}])
def test_a_cap_of_8_holds_six_studies_of_3_as_the_review_and_the_ledger_say(node, data, settings):
    node.add(data, cap=8)
    settings |= {"evaluation__share": 1.0}
    node.propose(**settings)
    assert "room for five more studies like this one" in review(node.home)
    for left in reversed(range(6)):
        node.approve(data, **settings)
        node.release()
        assert caps(node, "further_studies") == [left]
    assert "has only" in node.approve(data, status=2, **settings).err
    for flags in ([], ["--html"]):
        assert "6 have no budget left for it. There is room for no more studies" in node.command("ledger", *flags).out
    assert (caps(node, "rule"), caps(node, "share_spent")[0] <= 1) == (["filter"], True)


def test_a_sampled_study_is_charged_its_cover(node, data):
    node.add(data, cap=8)
    node.approve(data, training__sampling_rate=0.01, training__rounds=50, privacy__epsilon=1.0)
    assert node.statement()["studies"][0]["epsilon"] > 1.1


@pytest.mark.parametrize("settings", [{}, {"training__sampling_rate": 0.1, "training__rounds": 150}])
def test_one_study_may_take_the_whole_cap_and_then_leaves_nothing(node, data, settings):
    node.add(data, "--delta-cap", 1e-5, cap=3)
    node.approve(data, **settings)
    whole = node.digest
    assert (caps(node, "share_spent"), len(node.patients())) == ([1], 6)
    assert "has only 0.0% left" in node.approve(data, privacy__epsilon=0.01, privacy__delta=1e-9, status=2).err
    node.command("withdraw", whole)
    node.approve(data, privacy__epsilon=1.0)
    assert (caps(node, "rule"), caps(node, "further_studies")) == (["filter"], [5])
    assert "over the cap" in node.approve(data, status=2, **settings).err


def test_a_rule_cannot_change_once_a_study_is_charged(tmp_path):
    for rule, other in (("filter", "sums"), (None, "filter")):
        ledger = new_ledger(tmp_path / f"{other}.sqlite", 8.0)
        if rule:
            ledger.record(CapRule(dataset="data", rule=rule))
        ledger.record(approval_of(make_study()[0], 3.0))
        with pytest.raises(UserError, match="can no longer change"):
            ledger.record(CapRule(dataset="data", rule=other))


def test_the_ledger_itself_holds_a_filter_to_its_cap(tmp_path):
    ledger = new_ledger(tmp_path / "ledger.sqlite", 8.0, 1e-4)
    ledger.record(CapRule(dataset="data", rule="filter"))
    for _ in range(6):
        ledger.record(approval_of(make_study()[0], 3.0))
    with pytest.raises(UserError, match="has only"):
        ledger.record(approval_of(make_study()[0], 3.0))


def test_an_approval_without_a_catalogue_answers_only_for_its_own_dataset_after_a_restore(tmp_path):
    ledger = new_ledger(tmp_path / "ledger.sqlite", 4.0)
    ledger.record(ledger.datasets()["data"].model_copy(update={"name": "other", "path": "/other"}))
    for entry in (Restored(), Spent(dataset="data", epsilon=0.0, delta=0.0), approval_of(make_study()[0])):
        ledger.record(entry)
    ledger.record(Spent(dataset="other", epsilon=3.0, delta=1e-5))
    ledger.record(approval_of(make_study()[0], 3.0))
    with pytest.raises(UserError, match="over the cap"):
        ledger.record(approval_of(make_study()[0]))


def test_a_ledger_with_releases_keeps_its_plain_sums(tmp_path):
    home = "--home", copy_release(tmp_path / "release") / "north"
    (before,) = json.loads(in_process("node", "ledger", "--json", *home).out)["datasets"]
    assert before["rule"] == "sums"
    assert before["epsilon_left"] == pytest.approx(before["epsilon_cap"] - before["epsilon_charged"])


def test_a_patient_in_two_datasets_has_one_filter(node, data, tmp_path):
    node.add(data, cap=8)
    for _ in range(5):
        node.approve(data)
    node.add(second := write_patients(tmp_path / "second", "a", "z"), cap=8)
    for expected in (["a", "z"], ["z"]):
        node.approve(second)
        assert node.patients() == expected
    assert caps(node, "patients_with_budget") == [5, 1]
    assert "OVER THE CAP" in node.add(write_patients(tmp_path / "third", "a", "y"), cap=6).out


def test_caps_with_different_rules_are_each_charged_in_their_own_measure(node, data, tmp_path):
    node.add(data, cap=8)
    node.add(write_patients(tmp_path / "second", "a", "z"), "--plain-sums", cap=8)
    node.approve(data, training__sampling_rate=0.01, training__rounds=50, privacy__epsilon=1.0)
    assert caps(node, "rule") == ["filter", "sums"]
    assert caps(node, "epsilon_left")[1] == pytest.approx(7, abs=0.005)


def test_after_a_restore_forgotten_spending_counts_in_the_filter(node, data):
    node.add(data, cap=8)
    node.approve(data)
    node.release()
    node.command("ledger", "--restored", "--spent", 8.997, "--spent-delta", 3e-5)
    assert (caps(node, "rule"), caps(node, "further_studies")) == (["filter"], [1])


def test_a_dataset_that_may_have_had_another_rule_keeps_to_both(node, data):
    node.command("ledger", "--restored")
    node.add(data, cap=8)
    node.command("ledger", "--spent", 3, "--spent-delta", 1e-5, "--exclusions-confirmed")
    node.approve(data)
    with closing(node.home.ledger()) as ledger, pytest.raises(UserError, match="can no longer change"):
        ledger.record(CapRule(dataset="data", rule="filter"))
    assert caps(node, "rule") == ["both"]
    assert "has only 25.0% left" in node.approve(data, status=2).err


@pytest.mark.parametrize(
    ("cap", "delta", "earlier", "reserved", "run"), [(8, 1e-4, 1, 3.0, 6.0), (3, 1e-5, 0, 1.0, 3.0)]
)
def test_a_restore_gives_no_room_back_when_another_study_ran_in_place_of_a_reserved_one(
    node, data, tmp_path, cap, delta, earlier, reserved, run
):
    node.add(data, "--delta-cap", delta, cap=cap)
    for _ in range(earlier):
        node.approve(data, privacy__epsilon=0.5)
        node.release()
    node.approve(data, privacy__epsilon=reserved)
    backup = shutil.copytree(node.folder, tmp_path / "backup")
    node.command("withdraw", node.digest)
    node.approve(data, privacy__epsilon=run)
    node.release()
    (truth,), node.folder = node.statement()["datasets"], backup
    node.command("ledger", "--restored", "--spent", truth["epsilon_charged"], "--spent-delta", truth["delta_charged"])
    assert caps(node, "share_spent")[0] >= truth["share_spent"] * (1 - 1e-9)


def test_forgotten_plain_sums_leave_nothing_of_a_filter_since_their_covers_are_unknown(node, data, tmp_path):
    node.add(data, cap=8)
    node.add(second := write_patients(tmp_path / "second", "a", "z"), "--plain-sums", cap=8)
    node.command("ledger", "--restored", "--dataset", "data", "--spent", 0, "--spent-delta", 0)
    node.command("ledger", "--dataset", "second", "--spent", 1, "--spent-delta", 1e-5, "--exclusions-confirmed")
    node.update(second)
    node.approve(data)
    assert node.patients() == list("bcdef")


def test_a_tiny_delta_is_not_taken_for_a_larger_one(node, data):
    node.add(data, "--delta-cap", 1e-20, cap=8)
    assert "whole budget" in node.approve(data, privacy__epsilon=1.0, status=2).err


def test_a_cap_with_nothing_left_is_not_called_unspent(node, data, tmp_path):
    node.add(data, "--unit", "image")
    node.approve(data, privacy__unit="image")
    assert "100.0% by 1 patient, 0.0% by 1 patient" in node.add(write_patients(tmp_path / "later", "z", "a")).out
