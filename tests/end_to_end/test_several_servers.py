"""One home with two servers, and what a server keeps for a node whose machine is put back."""

import logging
import shutil
from contextlib import closing

import pytest

from dopafed_client.consent.approval import approve
from dopafed_client.consent.review import review
from dopafed_client.home.folder import NodeHome
from dopafed_client.node.connection import _sealer, heed_mark
from dopafed_client.node.join import join
from dopafed_client.node.status import status_of
from dopafed_common.errors import UserError
from dopafed_common.reports.result import Outcome
from dopafed_common.wire.messages import FINISH, OFFER, Finish, Refusal
from local_site import ask, open_site
from programs import eventually
from running_node import RunningNode


def test_two_servers_share_one_ledger_and_one_cap(site, few_cells, tmp_path, caplog):
    site.enrol("abc", few_cells)
    home = site.nodes["a"]
    with open_site(tmp_path / "second") as second, caplog.at_level(logging.INFO, "dopafed_client"):
        (node := RunningNode(site, "a", caplog)).thread.start()
        node.connects()
        second.enrol("yz", few_cells)
        second.nodes["x"] = join(home.folder.parent, second.server.invite("x", tmp_path))
        eventually(lambda: "x" in second.grid.connected().values())
        eventually(lambda: [one["connected"] for one in status_of(home)["servers"]] == [True, True])

        for one, others in ((site, "bc"), (second, "yz")):
            one.approve((job := one.job(training__rounds=2, privacy__epsilon=5.0)).study)
            for name in others:
                one.connect(name)
            assert one.run(job).rounds.lost == 0
        assert "x released a sum" in (home.run_folder(job.study) / "summary.txt").read_text()
        with closing(home.ledger()) as ledger:
            assert [account.state for account in ledger.accounts().values()] == ["finished"] * 2
        home.keep_proposal(third := site.study(privacy__epsilon=9.0))
        with pytest.raises(UserError, match="over the cap"):
            approve(home, third.digest, None)

        assert ask(site, "a", OFFER, payload=job.study.document) == Refusal.NOT_LISTED
        finish = Finish(digest=job.study.digest, outcome=Outcome(history=[], test=None))
        assert ask(site, "a", FINISH, finish) == Refusal.NOT_LISTED
        assert f"Server: {second.server.settings.address}" in review(home, job.study.digest)

        site.server.revoke("a")
        eventually(lambda: "goes on with its other servers" in caplog.text)
        assert "x" in second.grid.connected().values()
        join(home.folder.parent, site.server.invite("a", tmp_path))
        node.connects()
        second.server.revoke("x")
        site.server.revoke("a")
        node.thread.join(60)
    assert "has revoked this certificate" in node.last_words


def test_a_snapshot_of_the_whole_machine_is_noticed_from_the_mark_that_the_server_keeps(site, few_cells, tmp_path):
    site.enrol("abc", few_cells)
    home = site.nodes["a"]
    site.approve((job := site.job(training__rounds=2)).study)
    snapshot, own_mark = shutil.copytree(home.folder, tmp_path / "snapshot"), home.mark_file.path.read_bytes()
    for name in "abc":
        site.connect(name)
    site.run(job)
    shown = site.server.note_of("a").mark
    assert _sealer(site.nodes["b"]).open(shown) is None
    for link in list(site.grid._links.values()):
        site.grid.detach(link)

    shutil.rmtree(home.folder)
    shutil.copytree(snapshot, home.folder)
    home.mark_file.path.write_bytes(own_mark)
    site.nodes["a"] = home = NodeHome(home.folder.parent)

    def restores():
        with closing(home.ledger()) as ledger:
            return sum(entry.kind == "restored" for _, entry in ledger.entries())

    assert restores() == 0
    site.connect("a")
    eventually(restores)
    with closing(home.ledger()) as ledger:
        for replayed in (shown, shown[:-8], "not a mark"):
            heed_mark(home, ledger, replayed)
    assert restores() == 1
