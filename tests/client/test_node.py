"""A node's answers over the real transport, with the test as the server."""

import logging
import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest

from dopafed_client.boundary import preparation
from dopafed_client.boundary import release as releasing
from dopafed_client.boundary.cohort import load_cohort
from dopafed_client.boundary.faults import DataAbsent, Presence
from dopafed_client.consent.approval import approve, withdraw
from dopafed_client.consent.datasets import update_dataset
from dopafed_client.consent.identity import Overruling
from dopafed_client.consent.review import review
from dopafed_client.node import worker
from dopafed_common.display import silent
from dopafed_common.errors import UserError
from dopafed_common.inputs.machine import Machine
from dopafed_common.inputs.reader import InputReader
from dopafed_common.reports.result import Outcome
from dopafed_common.study.terms import Study
from dopafed_common.wire.messages import FINISH, OFFER, ROUND, Finish, Refusal, Round
from local_site import ask, key_of
from programs import eventually

NAMES = ["a", "b", "c"]


@pytest.fixture
def data(few_cells, tmp_path):
    return shutil.copytree(few_cells, tmp_path / "data")


@pytest.fixture
def study(site, data):
    site.enrol(NAMES, data)
    for name in NAMES:
        site.connect(name)
    return site.study(training__sampling_rate=1.0)


def first_round(site, study):
    return Round(digest=study.digest, stage="statistics", number=1, roster=[key_of(site, n, study) for n in NAMES])


def releases(site, study):
    return site.nodes["a"].ledger().accounts()[study.digest].releases


def test_nothing_is_answered_before_approval(site, study):
    assert ask(site, "a", OFFER, payload=study.document) == Refusal.UNREAD
    assert (
        ask(site, "a", ROUND, Round(digest=study.digest, stage="statistics", number=1, roster=[]))
        == Refusal.NOT_APPROVED
    )
    assert (
        ask(site, "a", FINISH, Finish(digest=study.digest, outcome=Outcome(history=[], test=None)))
        == Refusal.NOT_APPROVED
    )
    assert f"dopafed node approve {study.digest}" in review(site.nodes["a"])
    assert ask(site, "a", OFFER, payload=study.document) == Refusal.NOT_APPROVED


def test_approval_covers_only_the_exact_study(site, study):
    site.approve(study)
    changed = study.document.replace(b'"colluders": 1', b'"colluders": 0')
    assert changed != study.document
    assert ask(site, "a", OFFER, payload=changed) == Refusal.UNREAD
    with pytest.raises(UserError, match="all 64 characters"):
        approve(site.nodes["a"], Study.read(changed).digest[:32], None)


def test_a_study_with_too_little_noise_cannot_be_approved(site, study):
    noise = str(study.terms.stages[1].noise_multiplier).encode()
    weakened = Study.read(study.document.replace(noise, b"1.0"))
    ask(site, "a", OFFER, payload=weakened.document)
    assert "Do not take part" in review(site.nodes["a"])
    with pytest.raises(UserError, match="claims ε = 3"):
        approve(site.nodes["a"], weakened.digest, None)


def test_a_study_over_the_cap_is_refused_and_releases_nothing(site, study):
    site.approve(study)
    greedy = site.study(privacy__epsilon=10.5, training__sampling_rate=1.0)
    with pytest.raises(UserError, match=r"has only 88\.6% left"):
        site.approve(greedy)
    assert ask(site, "a", OFFER, payload=greedy.document) == Refusal.OVER_THE_CAP


@pytest.mark.parametrize(
    ("old", "new", "refusal"),
    [
        (None, b"f" * 64, Refusal.NOT_LISTED),
        (b'"synthetic-clear"', b'"\\u001b[2Jclear"', Refusal.MALFORMED),
        (b'"name": "study"', b'"name": "../../study"', Refusal.MALFORMED),
    ],
)
def test_a_study_that_is_not_fit_to_review_is_not_kept(site, study, old, new, refusal):
    old = old or study.terms.hospitals["a"].encode()
    assert ask(site, "a", OFFER, payload=study.document.replace(old, new)) == refusal
    assert site.nodes["a"].proposals() == []


def test_the_last_reply_is_resent_but_never_recomputed(site, study):
    site.approve(study)
    request = first_round(site, study)
    reply = ask(site, "a", ROUND, request)
    assert len(reply[1]) == 8 * study.terms.stage("statistics").dimension
    assert ask(site, "a", ROUND, request) == reply
    assert ask(site, "a", ROUND, request.model_copy(update={"roster": request.roster[::-1]})) == Refusal.ROUND_NOT_OPEN

    site.connect("a")  # A restart.
    again = first_round(site, study)
    assert again.roster[0].key != request.roster[0].key
    assert ask(site, "a", ROUND, request) == ask(site, "a", ROUND, again) == Refusal.ROUND_NOT_OPEN
    assert releases(site, study) == 1


def test_withdrawal_stops_even_a_resend(site, study):
    site.approve(study)
    request = first_round(site, study)
    ask(site, "a", ROUND, request)
    assert withdraw(site.nodes["a"], study.digest).releases == 1
    assert ask(site, "a", ROUND, request) == Refusal.CLOSED


def test_a_withdrawal_while_a_round_is_computed_keeps_its_reply_back(site, study, monkeypatch):
    release = releasing.release

    def then_withdraw(*arguments):
        reply = release(*arguments)
        withdraw(site.nodes["a"], study.digest)
        return reply

    site.approve(study)
    request = first_round(site, study)
    monkeypatch.setattr(releasing, "release", then_withdraw)
    assert ask(site, "a", ROUND, request) == Refusal.CLOSED
    assert releases(site, study) == 1


@contextmanager
def read_only(folder):
    """Permissions do not hold root back, so for root the ledger's files are made immutable."""
    files = list(folder.glob("ledger.sqlite*"))
    program, shut, reopen = ("chmod", "u-w", "u+w") if os.geteuid() else ("chattr", "+i", "-i")
    if not shutil.which(program) or subprocess.run([program, shut, *files]).returncode:
        pytest.skip("needs a way to make a file read-only")
    try:
        yield
    finally:
        subprocess.run([program, reopen, *files], check=True)


def test_a_node_with_a_read_only_ledger_is_not_ready_until_the_repair(site, study, caplog):
    site.approve(study)
    request = first_round(site, study)
    with read_only(site.nodes["a"].folder):
        assert ask(site, "a", ROUND, request) == Refusal.LOCAL_FAULT
        assert [ask(site, "a", OFFER, payload=study.document) for _ in range(3)] == [Refusal.LOCAL_FAULT] * 3
    assert [record.levelname for record in caplog.records if "ledger" in record.message] == ["ERROR"]
    assert (
        len(ask(site, "a", ROUND, first_round(site, study).model_copy(update={"number": 2}))[1])
        == 8 * study.terms.stage("statistics").dimension
    )


def test_a_node_records_the_round_that_it_was_killed_in_as_soon_as_it_can(site, study):
    site.approve(study)
    ledger = site.nodes["a"].ledger()
    ledger.begin_round(study.digest, "statistics", 1)
    site.connect("a")
    assert ledger.accounts()[study.digest].failures == 1

    ledger.begin_round(study.digest, "statistics", 2)
    with read_only(site.nodes["a"].folder):
        site.connect("a")
        assert ask(site, "a", OFFER, payload=study.document) == Refusal.LOCAL_FAULT
    key_of(site, "a", study)
    assert ledger.accounts()[study.digest].failures == 2


def test_a_node_whose_data_is_absent_says_so_once_and_goes_on_when_it_is_back(site, study, caplog, monkeypatch):
    prepare, tries = preparation.prepare, []

    def absent_at_first(*arguments):
        tries.append(arguments)
        if len(tries) <= 3:
            raise DataAbsent("The data is not mounted.")
        return prepare(*arguments)

    site.approve(study)
    monkeypatch.setattr(preparation, "prepare", absent_at_first)
    monkeypatch.setattr(worker, "_RETRY_ABSENT_DATA", 0.05)
    monkeypatch.setattr(worker, "_RETRY_PREPARING", 10**6)
    eventually(lambda: not isinstance(ask(site, "a", OFFER, payload=study.document), Refusal), seconds=60)
    assert (len(tries), caplog.text.count("not mounted")) == (4, 1)


def test_data_problems_after_approval_stay_in_the_hospital(site, study, data, caplog):
    images = sorted((data / "images").iterdir())
    images[0].write_bytes(images[0].read_bytes()[:200])
    with caplog.at_level(logging.WARNING):
        site.approve(study)
    images[1].unlink()
    shutil.copy(images[3], images[2])
    with (data / "labels.csv").open("a") as labels:
        labels.write(f"{shutil.copy(images[4], data / 'late.png')},synthetic-clear,late\n")

    with caplog.at_level(logging.WARNING):
        assert len(ask(site, "a", ROUND, first_round(site, study))[1]) == 8 * study.terms.stage("statistics").dimension
    assert all(image.name in caplog.text for image in images[:3])

    node = site.nodes["a"]
    frozen = node.file_list(node.ledger().accounts()[study.digest].approval)
    cohort = load_cohort(frozen, InputReader(study.terms.model.input, Machine()), "patient", silent, Presence(frozen))
    assert [len(group) for group in cohort.groups] == [1] + [2] * 10


def test_a_fault_in_the_node_is_only_a_code_to_the_server(site, study, caplog):
    site.approve(study)
    (frozen,) = site.nodes["a"].folder.glob("file-lists/*")
    frozen.write_bytes(frozen.read_bytes().replace(b"synthetic-0001", b"synthetic-0002"))
    eventually(lambda: ask(site, "a", OFFER, payload=study.document) == Refusal.LOCAL_FAULT)
    assert "has been altered" in caplog.text


def test_duplicates_across_patients_are_refused_until_they_are_overruled_and_then_kept(site, study, data):
    images = sorted((data / "images").iterdir())
    shutil.copy(images[0], images[2])
    with pytest.raises(UserError, match=f"the same image, in '{images[0].name}' and '{images[2].name}'"):
        update_dataset(site.nodes["a"], "data")
    update_dataset(site.nodes["a"], "data", overruling=Overruling("A test pattern"))
    site.approve(study)
    node = site.nodes["a"]
    assert len(node.file_list(node.ledger().accounts()[study.digest].approval).files) == len(images)
