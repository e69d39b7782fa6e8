"""Which rule a cap takes, and what its operator is told."""

import json
import shutil
from contextlib import closing

import pytest

from dopafed_client.boundary.entries import CapRule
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
        assert "room for no more studies like study" in node.command("ledger", *flags).out
    assert (caps(node, "rule"), caps(node, "share_spent")[0] <= 1) == (["filter"], True)


def test_a_sampled_study_is_charged_its_cover(node, data):
    node.add(data, cap=8)
    node.approve(data, training__sampling_rate=0.01, training__rounds=50, privacy__epsilon=1.0)
    assert node.statement()["studies"][0]["epsilon"] > 1.1


def test_a_study_that_takes_the_whole_cap_gets_plain_sums_until_it_is_withdrawn_unused(node, data):
    node.add(data, "--delta-cap", 1e-5, cap=3)
    node.approve(data)
    assert caps(node, "rule") == ["sums"]
    node.command("withdraw", node.digest)
    node.approve(data, privacy__epsilon=1.0)
    assert (caps(node, "rule"), caps(node, "further_studies")) == (["filter"], [5])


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


def test_a_ledger_with_releases_keeps_its_plain_sums(tmp_path):
    home = "--home", copy_release(tmp_path / "release") / "north"
    (before,) = json.loads(in_process("node", "ledger", "--json", *home).out)["datasets"]
    assert before["rule"] == "sums"
    assert before["epsilon_left"] == pytest.approx(before["epsilon_cap"] - before["epsilon_charged"])


def test_a_dataset_with_the_same_patients_joins_their_filter(node, data, tmp_path):
    node.add(data, cap=8)
    for _ in range(4):
        node.approve(data)
    node.add(second := write_patients(tmp_path / "second", "a", "z"), cap=8)
    node.approve(second)
    assert (caps(node, "rule"), caps(node, "further_studies")) == (["filter"] * 2, [1, 1])
    assert "would leave nothing" in node.add(write_patients(tmp_path / "third", "z", "y"), cap=6, status=2).err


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


def test_a_cap_that_has_forgotten_its_rule_keeps_to_both(node, data):
    node.add(data, cap=8)
    node.command("ledger", "--restored", "--spent", 3, "--spent-delta", 1e-5)
    with closing(node.home.ledger()) as ledger, pytest.raises(UserError, match="can no longer change"):
        ledger.record(CapRule(dataset="data", rule="filter"))
    node.approve(data)
    assert caps(node, "rule") == ["both"]
    assert "has only ε = 2.003" in node.approve(data, status=2).err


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
    assert caps(node, "rule") == ["filter" if earlier else "both"]


def test_a_filter_keeps_to_both_rules_once_it_shares_forgotten_spending_of_unknown_kind(node, data, tmp_path):
    node.add(data, cap=8)
    node.add(write_patients(tmp_path / "second", "y", "z"), cap=8)
    node.approve(data)
    node.release()
    node.command("ledger", "--restored", "--dataset", "data", "--spent", 2.997, "--spent-delta", 1e-5)
    node.command("ledger", "--dataset", "second", "--spent", 1, "--spent-delta", 1e-5)
    assert caps(node, "rule") == ["filter", "both"]
    node.approve(write_patients(tmp_path / "second", "y", "z", "a"))
    assert caps(node, "rule") == ["both", "both"]


def test_a_tiny_delta_is_not_taken_for_a_larger_one(node, data):
    node.add(data, "--delta-cap", 1e-20, cap=8)
    assert "has only" in node.approve(data, privacy__epsilon=1.0, status=2).err


def test_a_cap_with_nothing_left_is_not_called_unspent(node, data, tmp_path):
    node.add(data, "--unit", "image")
    node.approve(data, privacy__unit="image")
    node.add(write_patients(tmp_path / "later", "y", "z"))
    node.approve(write_patients(tmp_path / "later", "y", "z", "a"), status=2)
    assert "Nothing of the cap is left" in node.command("ledger").out
