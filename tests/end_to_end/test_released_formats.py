"""Files that an earlier release wrote. tests/released/README.md says what they hold."""

import csv
import io
import json
from contextlib import closing

import numpy as np
import pytest

from dopafed.simulation.trial import Ticket
from dopafed_client.boundary.entries import read_entry
from dopafed_client.boundary.file_list import FileList
from dopafed_client.home.folder import NodeHome
from dopafed_client.node.join import read_invite
from dopafed_client.node.participant import Participant
from dopafed_client.node.worker import Worker
from dopafed_common.display import silent
from dopafed_common.errors import UserError
from dopafed_common.identity.keys import public_identity
from dopafed_common.inputs.machine import Machine
from dopafed_common.reports.folder import read_report_images, read_result, read_study
from dopafed_common.reports.result import NoisyVotes, Outcome, Result, result_of
from dopafed_common.reports.summary import summary
from dopafed_common.study.file import read_plan, read_toml
from dopafed_common.study.plan import Plan
from dopafed_common.study.terms import Terms
from dopafed_common.wire.messages import Refused, Round
from dopafed_server.enrolment.home import ServerHome
from dopafed_server.run_folder import RunFolder
from dopafed_server.studies import Studies
from dopafed_server.superlink import _Fingerprints
from programs import in_process
from released_homes import RELEASE, assert_opens_whole, copy_release, kept

FINISHED = ["plain", "distilled", "balanced", "findings", "mixed", "tuned"]
RUNS = [RELEASE.parent / f"format-{n}" for n in (1, 2, 3)] + [RELEASE / "hub/server/runs" / name for name in FINISHED]


@pytest.fixture(params=RUNS, ids=lambda path: path.name)
def run(request):
    return request.param


@pytest.fixture
def homes(tmp_path):
    return copy_release(tmp_path / "release")


def printed(name):
    return json.loads((RELEASE / "printed" / f"{name}.json").read_bytes())


def predicted(run, *flags):
    rows = list(csv.reader(io.StringIO(in_process("predict", run, RELEASE / "data/test/images", *flags).out)))
    return np.array([row[2:-1] for row in sorted(rows[1:])], dtype=float)


@pytest.mark.parametrize(("name", "kind"), [("study.json", Terms), ("plan.json", Plan), ("result.json", Result)])
def test_a_file_opens_whole(run, name, kind):
    assert_opens_whole(kind, run / name)


def test_a_study_keeps_its_digest_and_its_guarantee(run):
    stored = read_result(run)
    outcome = Outcome(**{key: getattr(stored, key) for key in Outcome.model_fields})
    again = result_of(read_study(run, stored.digest), outcome)
    if run.name in ("findings", "mixed"):  # The closed form is a hair below the release's grid, and rounds up lower.
        assert (stored.privacy.observers.server, again.privacy.observers.server) == (6.271, 6.27)
        observers = stored.privacy.observers.model_copy(update={"server": 6.27})
        stored = stored.model_copy(update={"privacy": stored.privacy.model_copy(update={"observers": observers})})
    assert again == stored.model_copy(update={"seconds": None})
    assert f"ε = {stored.privacy.epsilon:.3f}" in summary(stored)


def test_a_run_gets_a_report(run, tmp_path):
    in_process("report", run, "--out", tmp_path / "report.html")
    assert f"{read_result(run).test.accuracy:.1%}" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("name", [*FINISHED, "student"])
def test_a_model_gives_the_probabilities_that_it_gave(homes, name):
    (run,) = homes.glob(f"north/node/runs/{name.replace('student', 'distilled')}-*")
    found = predicted(run, *["--student"] * (name == "student"))
    np.testing.assert_allclose(found, printed("probabilities")[name], atol=2e-4)


def test_votes_and_attention_open_whole():
    run = RELEASE / "hub/server/runs/distilled"
    votes = NoisyVotes.open(run / "votes.safetensors")
    assert votes.totals.shape == (10, 2)
    assert votes.noise > 0
    assert read_report_images(run).encoded() == (run / "attention.json").read_bytes()


def test_a_ledger_keeps_its_entries_and_its_balance(homes):
    before, now = printed("ledger"), json.loads(in_process("node", "ledger", "--json", "--home", homes / "north").out)
    assert len(now["entries"]) == 76
    now["entries"] = [now["entries"][entry["number"] - 1] for entry in before["entries"]]
    now["format"] = before["format"]
    assert kept(now, before) == before


@pytest.mark.parametrize("flags", [[], ["--verify"], ["--html"]])
def test_a_ledger_is_shown_and_verified(homes, flags):
    shown = in_process("node", "ledger", *flags, "--home", homes / "north").out
    assert printed("ledger")["entries"][-1]["hash"] in shown


def test_a_ledger_takes_a_new_entry(homes):
    digest = read_study(homes / "hub/server/runs/unfinished").digest
    assert "6 releases already sent" in in_process("node", "withdraw", digest, "--home", homes / "north").out
    assert "77 entries" in in_process("node", "ledger", "--verify", "--home", homes / "north").out


def test_proposals_are_reviewed(homes):
    review = in_process("node", "review", "--home", homes / "north").out
    for path in homes.glob("north/node/proposals/*.json"):
        assert f"Digest {path.stem}" in review
    assert "Study unfinished: approved, 6 of 7 releases sent" in review
    assert review.count("cannot be approved or resumed") == 3  # squeezenet, superlink, and one withdrawn unused.
    assert "dopafed node approve" not in review


def test_a_node_keeps_its_keys_and_its_file_lists(homes):
    node, terms = NodeHome(homes / "north"), read_study(homes / "hub/server/runs/plain").terms
    assert public_identity(node.identity) == terms.hospitals["north"]
    assert node.patient_key() == (RELEASE / "north/node/patients-1.key").read_bytes()
    assert node.credentials().authority == ServerHome(homes / "hub").settings.authority
    with closing(node.ledger()) as ledger:
        for account in ledger.accounts().values():
            stored = json.loads(node.stored_path("file-lists", account.approval.files).read_bytes())["files"]
            assert kept(node.file_list(account.approval).model_dump()["files"], stored) == stored
            assert len(stored) == 8


def test_a_supernode_keeps_the_fingerprint_that_it_printed(homes):
    fingerprints = _Fingerprints.checked(read_toml(homes / "fingerprints.toml"), "The fingerprints")
    assert fingerprints.hospitals == {"island": public_identity(NodeHome(homes / "island").identity)}
    assert "0 entries" in in_process("node", "ledger", "--home", homes / "island").out


def test_a_server_keeps_its_hospitals_and_its_status(homes):
    server = ServerHome(homes / "hub")
    assert server.identities() == read_study(homes / "hub/server/runs/plain").terms.hospitals
    words = " ".join(in_process("server", "status", "--home", homes / "hub").out.split())
    for part in ("is not running", "unfinished is not finished", "closed revoked", "west invited", "2027-12-27"):
        assert part in words


@pytest.mark.parametrize("release", ["57220de", "5f25108"])
def test_a_study_that_was_half_run_is_closed_and_not_resumed(tmp_path, release):
    homes = copy_release(tmp_path / "release", release)
    hub, north, run = ("--home", homes / "hub"), ("--home", homes / "north"), homes / "hub/server/runs/unfinished"
    study, files = read_study(run), {path: path.read_bytes() for path in run.iterdir()}
    with pytest.raises(UserError, match="cannot be approved or resumed"):
        RunFolder(run, Studies(ServerHome(homes / "hub")).named("unfinished").plan, lambda *_: True)
    with closing(Participant(NodeHome(homes / "north"), Worker(NodeHome(homes / "north"), Machine(), silent))) as node:
        with pytest.raises(Refused, match="malformed"):
            node.offer(study.document)
        request = Round(digest=study.digest, stage="training", number=4, roster=[])
        with pytest.raises(Refused):
            node.answer(request.model_dump_json(), b"")

    assert f"dopafed node withdraw {study.digest}" in in_process("server", "finish", *hub, status=2).err
    assert "not finished" not in in_process("server", "status", *hub).out
    assert {path: path.read_bytes() for path in run.iterdir()} == files
    assert "6 releases already sent" in in_process("node", "withdraw", study.digest, *north).out


def test_an_invitation_and_a_ticket_open_whole(homes):
    invite, _ = read_invite(homes / "west.invite")
    assert invite.encoded() == (RELEASE / "west.invite").read_bytes()
    ticket = (RELEASE / "trial/trial.json").read_bytes()
    assert Ticket.checked(ticket, "The ticket").encoded() == ticket
    assert read_plan(homes / "trial/study.toml").hospitals == ["north", "east", "south"]


@pytest.mark.parametrize("name", FINISHED)
def test_a_study_file_means_what_it_meant(name):
    now = json.loads(read_plan(RELEASE / f"studies/{name}.toml").encoded())
    before = json.loads((RELEASE / f"hub/server/runs/{name}/plan.json").read_bytes())
    assert Plan.checked(json.dumps(now | {"data": {}}), "Now") == Plan.checked(
        json.dumps(before | {"data": {}}), "Then"
    )


def test_the_check_of_a_dataset_keeps_its_keys():
    before, now = printed("data-check"), json.loads(in_process("data", "check", RELEASE / "data/north", "--json").out)
    assert before.keys() <= now.keys()
    assert (now["images"], now["classes"]) == (before["images"], before["classes"])


def test_a_file_list_and_a_dataset_open_whole():
    file = {"path": "/data/1.png", "sha256": "a" * 64, "label": 1, "patient": None, "held_out": True}
    stored = FileList.read(json.dumps({"format": 1, "files": [file]}, indent=2).encode(), "The list")
    assert (stored.files[0].target, stored.model_dump()["files"]) == (1, [file])
    assert json.loads(stored.encoded()) == {"format": 4, "files": [file]}
    assert FileList.read(stored.encoded(), "The list").files == stored.files
    entry = (
        '{"kind":"dataset","name":"d","path":"/d","epsilon_cap":8.0,"delta_cap":0.0001,"unit":"image","colluders":1}'
    )
    assert read_entry(entry).model_dump_json() == entry
