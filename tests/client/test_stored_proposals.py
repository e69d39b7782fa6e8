"""Stray and damaged files among a node's proposals."""

import os
import time

import pytest

from dopafed_client.node.check import check_machine
from dopafed_common.errors import UserError


@pytest.fixture
def node(site, few_cells):
    site.enrol("abc", few_cells)
    return site.nodes["a"]


def another(study, number):
    return type(study).read(study.document + b" " * number)


def test_strays_and_a_damaged_proposal_hide_no_other(site, node, caplog):
    folder, first = node.folder / "proposals", site.study()
    for study in (first, second := another(first, 1)):
        node.keep_proposal(study)
    os.utime(damaged := folder / f"{first.digest}.json", (0, 0))
    (folder / "notes.json").write_text("{}")
    (folder / f"{first.digest} (copy).json").write_bytes(first.document)
    (folder / f"{'a' * 64}.json").mkdir()
    (folder / f"{'b' * 64}.json").symlink_to(f"{'b' * 64}.json")
    (folder / f"{'c' * 64}.json").symlink_to("nowhere")
    assert node.proposal_digests() == [first.digest, second.digest]

    damaged.write_bytes(first.document[:50])
    assert node.proposals() == [second]
    assert str(damaged) in caplog.text
    assert all(finding.passed for finding in check_machine(node))
    with pytest.raises(UserError, match=r"altered.*offers that study again"):
        node.proposal(first.digest)
    assert node.keep_proposal(first)
    assert not node.keep_proposal(first)
    assert node.proposal(first.digest) == first


def test_old_proposals_are_dropped_and_strays_are_left(site, node, monkeypatch):
    monkeypatch.setattr("dopafed_client.home.folder.MAX_OPEN_STUDIES", 20)
    study, folder = site.study(), node.folder / "proposals"
    (folder / "folder.json").mkdir(parents=True)
    (folder / "notes.json").write_text("{}")
    (folder / f"{'a' * 64}.json").write_text("damaged")
    for number in range(22):
        node.keep_proposal(latest := another(study, number))
        os.utime(folder / f"{latest.digest}.json", (0, time.time() + 10**6 + number))  # The clock was ahead.
    assert node.proposal_digests() == [another(study, number).digest for number in range(2, 22)]
    assert (folder / "notes.json").exists()
