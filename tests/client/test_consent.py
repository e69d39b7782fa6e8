"""What a hospital's operator sees and decides."""

import hashlib
import json
import shutil
import sqlite3
from contextlib import closing

import pytest
from PIL import Image

from dopafed.simulation.demo import write_cells
from dopafed_client.boundary.entries import Release
from dopafed_client.consent.approval import approve, change_policy, withdraw
from dopafed_client.consent.cards import distrust, trust
from dopafed_client.consent.datasets import add_dataset, update_dataset
from dopafed_client.consent.export import as_json
from dopafed_client.consent.recovery import confirm_exclusions, enter_spending, mark_restored
from dopafed_client.consent.review import review
from dopafed_client.consent.statement import spending, verification
from dopafed_client.node.join import join
from dopafed_common.data.listing import read_listing
from dopafed_common.errors import UserError
from dopafed_common.wire.messages import Refused
from local_site import card_of
from programs import dopafed


@pytest.fixture
def node(site, cells):
    site.enrol("abc", cells)
    return site.nodes["a"]


@pytest.fixture
def propose(site, node):
    def proposed(**changes):
        node.keep_proposal(study := site.study(**{"training__sampling_rate": 1.0} | changes))
        return study.digest

    return proposed


def add(node, name, data, unit=None):
    return add_dataset(node, name, read_listing(data), epsilon_cap=10.0, delta_cap=1e-4, unit=unit, colluders=1)


def release(node, digest, number=1):
    with closing(node.ledger()) as ledger:
        ledger.record(Release(digest=digest, stage="training", round=number, hospitals=3, sha256=f"{number:064}"))


def test_the_review_says_what_leaves_who_sees_it_and_what_would_remain(site, node, propose):
    propose(evaluation__share=0.1)
    words = review(node)
    for expected in (
        "sums of gradients",
        "right and wrong answers on held-out patients",
        "Evaluation: 10% of the budget",
        "The server sees the noisy totals",
        "cannot be recalled",
        "at most 1 of the hospitals that you trust",
        "room for seven more studies like this one",
        f"{site.server.identities()['b']}  b (trusted)",
        "This hospital has the card of every listed hospital.",
    ):
        assert expected in words


def test_a_fingerprint_that_differs_from_its_card_is_flagged_until_the_new_card_is_trusted(
    site, node, propose, tmp_path
):
    approve(node, propose(), None)
    site.server.revoke("c")
    site.nodes["c"] = join(tmp_path / "impostor", site.server.invite("c", tmp_path))
    digest = propose()
    assert "b (trusted)" in review(node)
    assert "c (CHANGED)" in review(node)
    with pytest.raises(UserError, match="fingerprint of c is not the one on its card"):
        approve(node, digest, None)
    approve(node, digest, None, changed_keys=True)
    propose()
    assert "c (CHANGED)" in review(node)
    with pytest.raises(UserError, match="run `dopafed node distrust c` first"):
        trust(node, [card_of(site.nodes["c"])])
    distrust(node, "c")
    trust(node, [card_of(site.nodes["c"])])
    assert "c (trusted)" in review(node)


@pytest.mark.parametrize(
    ("policy", "words"),
    [({"min_hospitals": 4}, "at least 4 hospitals"), ({"min_colluders": 2}, "against 2 colluding")],
)
def test_the_policy_refuses_a_study_that_offers_too_little(node, propose, policy, words):
    digest = propose()
    change_policy(node, policy)
    assert words in review(node)
    assert "node approve" not in review(node)
    with pytest.raises(UserError, match=words):
        approve(node, digest, None)
    change_policy(node, {"min_hospitals": 3, "min_colluders": 1, "patient_ids": True})
    approve(node, digest, None)


def test_the_policy_can_require_patient_ids(node, propose, tmp_path):
    add(node, "singles", write_cells(tmp_path / "singles", 3, 1, seed=1), unit="image")
    assert "ids: required" in dopafed("node", "policy", "--require-patient-ids", "--home", node.folder.parent).stdout
    with pytest.raises(UserError, match="by patient, not by image"):
        approve(node, propose(privacy__unit="image"), "singles")
    with pytest.raises(UserError, match="requires patient ids"):
        add(node, "more", write_cells(tmp_path / "more", 3, 1, seed=2), unit="image")
    with pytest.raises(UserError, match="min_hospitals"):
        change_policy(node, {"min_hospitals": 1})


def test_the_same_images_under_a_new_name_do_not_get_a_new_budget(node, propose, cells, tmp_path):
    add(node, "early-copy", shutil.copytree(cells, tmp_path / "early"))
    approve(node, digest := propose(privacy__epsilon=9.0), "data")
    labels = tmp_path / "early" / "labels.csv"
    labels.write_text(labels.read_text().replace(",synthetic-0", ",other-0"))
    for path in (tmp_path / "early" / "images").iterdir():  # Other ids and other bytes, and the same pictures.
        Image.open(path).convert("RGBA").save(path)
    assert update_dataset(node, "early-copy").version.added == 150
    second = propose(privacy__epsilon=9.0)
    assert approve(node, second, "early-copy").examples == 0
    withdraw(node, digest)
    withdraw(node, second)
    assert approve(node, propose(privacy__epsilon=9.0), "early-copy").examples == 300


def test_a_restore_closes_open_studies_and_blocks_new_ones_until_the_spending_is_entered(node, propose):
    approve(node, before := propose(), None)
    mark_restored(node)
    with pytest.raises(Refused, match="closed"):
        release(node, before)
    digest = propose()
    with pytest.raises(UserError, match=r"restored from a backup.*--spent"):
        approve(node, digest, None)
    assert "Blocked since a restore" in spending(node)
    with pytest.raises(UserError, match=r"already shows ε = 2\.997"):
        enter_spending(node, None, 1.0, 1e-5)
    enter_spending(node, None, 6.0, 2e-5)
    confirm_exclusions(node)
    with pytest.raises(UserError, match="already closed"):
        approve(node, before, None)
    approve(node, digest, None)
    assert "Budget spent: 51.5% by 150 patients" in spending(node)
    with pytest.raises(UserError, match=r"has only 48\.5% left"):
        approve(node, propose(privacy__epsilon=7.0), None)


def test_the_ledger_as_json_has_every_release_and_can_be_verified_elsewhere(node, propose):
    approve(node, digest := propose(), None)
    release(node, digest, 1)
    release(node, digest, 2)
    home = "--home", node.folder.parent
    done = dopafed("node", "ledger", "--restored", "--spent", 4, "--spent-delta", 1e-5, "--json", "--verify", *home)
    statement, head = json.loads(done.stdout), "0" * 64
    assert [entry["kind"] for entry in statement["entries"]][1:] == [
        "rule",
        "version",
        "trust",
        "approval",
        "release",
        "release",
        "restored",
        "spent",
    ]
    for entry in statement["entries"]:
        head = hashlib.sha256(f"{head}\n{entry['time']}\n{entry['body']}".encode()).hexdigest()
        assert entry["hash"] == head
    assert head in done.stderr
    assert (statement["datasets"][0]["epsilon_charged"], statement["studies"][0]["releases"]) == (4, 2)
    assert "training: 2, from " in spending(node)


def test_verification_finds_an_altered_file_list_or_entry(node, propose):
    approval = approve(node, propose(), None)
    assert "intact" in verification(node)
    node.stored_path("file-lists", approval.files).write_text("{}")
    with pytest.raises(UserError, match="altered"):
        verification(node)
    with closing(sqlite3.connect(node.folder / "ledger.sqlite")) as database, database:
        database.execute("UPDATE entries SET body = replace(body, '10.0', '99.0')")
    with pytest.raises(UserError, match="altered at entry 1"):
        as_json(node)


def test_a_server_cannot_fill_a_node_with_proposals(node, propose, monkeypatch):
    monkeypatch.setattr("dopafed_client.home.folder.MAX_OPEN_STUDIES", 20)
    approve(node, approved := propose(), None)
    latest = [propose() for _ in range(23)][-1]
    kept = [study.digest for study in node.proposals()]
    assert len(kept) == 21
    assert {approved, latest} <= set(kept)
