"""What a study says of itself, the officer's answers, and what an auditor can check of them."""

import json
import re
from contextlib import closing

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from dopafed_client.boundary.chain import START, next_hash
from dopafed_client.consent.approval import decline
from dopafed_client.consent.charges import is_over_the_caps
from dopafed_client.consent.exclusion import exclude
from dopafed_client.home.folder import NodeHome
from dopafed_client.node import worker
from dopafed_common.errors import UserError
from dopafed_common.identity.keys import Seal, public_identity
from dopafed_common.study.file import read_plan, template
from dopafed_common.wire.messages import OFFER, Refusal
from local_site import ask, key_of
from lone_node import LoneNode, write_patients
from programs import in_process
from released_homes import copy_release

ABOUT = {"about__purpose": "To find x early.", "about__institution": "An institute", "about__ethics": "EC 12/26"}


@pytest.fixture
def node(tmp_path):
    return LoneNode(tmp_path / "home")


@pytest.fixture
def data(node, tmp_path):
    node.add(folder := write_patients(tmp_path / "scans", "p1", "p2", "p3"), cap=4)
    return folder


def test_the_study_files_own_words_come_under_the_digest(node, tmp_path):
    text = template("study", ["x", "y"], ["a", "b", "c"])
    (path := tmp_path / "study.toml").write_text(text)
    assert not read_plan(path).about
    path.write_text(text.replace('purpose = ""', 'purpose = """\nTo find\u00a0x\n  early.\n"""'))
    assert read_plan(path).about.purpose == "To find x early."
    path.write_text(text.replace('contact = ""', 'contact = "\\u001b[2J"'))
    with pytest.raises(UserError, match=r"about\.contact: should be printable"):
        read_plan(path)
    assert b"EC 12/26" in node.propose(**ABOUT).document


def test_a_policy_can_require_them(node, data):
    assert "--require takes" in node.command("policy", "--require", "ethic", status=2).err
    assert "must state: contact, ethics" in node.command("policy", "--require", "Ethics, contact").out
    assert "about.contact" in node.approve(data, status=2, **ABOUT).err
    assert "about.contact" in node.command("review").out.partition("Who asks")[0]
    node.approve(data, about__contact="The study office", **ABOUT)
    assert "must state: nothing" in node.command("policy", "--require", "none").out


def test_the_review_opens_in_plain_words(node, data):
    node.propose(**ABOUT)
    text = node.command("review").out
    order = ["Who asks", "An institute", "Contact: not stated", "Why", "To find x", "What leaves", "What it costs"]
    places = [text.index(words) for words in [*order, "What we get back", "trained model", "clipped to", "multiplier"]]
    assert places == sorted(places)


def test_a_cap_that_cannot_pay_comes_first(node, data):
    node.approve(data)
    digest = node.propose().digest
    lines = node.command("review", digest).out.splitlines()
    assert "No dataset's cap can pay" in lines[2]
    assert "has reserved budget and has not begun" in lines[4]
    assert not [line for line in lines if "node approve" in line]


def test_the_server_hears_fixed_codes(site, few_cells, monkeypatch):
    site.enrol("abc", few_cells)
    site.connect("a")
    home, study = site.nodes["a"], site.study(training__sampling_rate=1.0)

    def answer(to):
        return ask(site, "a", OFFER, payload=to.document)

    assert answer(study) == answer(study) == Refusal.UNREAD
    decline(home, study.digest)
    assert answer(study) == Refusal.DECLINED
    greedy = site.study(privacy__epsilon=11.0, training__sampling_rate=1.0)
    assert answer(greedy) == Refusal.OVER_THE_CAP

    # Neither the answer nor the work behind it may show an exclusion.
    monkeypatch.setattr(worker, "is_over_the_caps", lambda *_: False)
    with home.approving:
        exclude(home, ["Someone-1"])
        assert answer(greedy) == Refusal.OVER_THE_CAP

    site.approve(study)
    assert key_of(site, "a", study).hospital == "a"
    with pytest.raises(UserError, match="withdraw"):
        decline(home, study.digest)


@pytest.mark.parametrize("shared", ["p1", "q1"])
def test_the_code_for_the_cap_does_not_tell_of_a_patient_in_two_datasets(node, data, tmp_path, shared):
    node.add(write_patients(tmp_path / "eyes", shared, "q2"), cap=4)
    node.approve(data)
    terms = node.propose().terms
    with closing(node.home.ledger()) as ledger:
        assert not is_over_the_caps(terms, ledger.caps())
    assert ("1 have no budget left" in node.command("review", node.digest).out) == (shared == "p1")


def test_every_decision_names_who_made_it(node, tmp_path, monkeypatch):
    monkeypatch.setenv("SUDO_USER", "it-desk")
    node.add(data := write_patients(tmp_path / "scans", "p1", "p2"))
    who = "--by", "The officer", "--note", "Minute 4"
    node.command("decline", node.propose().digest, *who)
    node.approve(data, *who)
    node.command("withdraw", node.digest, *who)
    node.command("policy", "--min-hospitals", 3, *who)
    node.command("policy", "--min-hospitals", 3)
    node.command("ledger", "--restored", *who)
    decided = {entry["kind"]: entry.get("decided") for entry in node.statement()["entries"]}
    assert decided.pop("dataset") == decided.pop("version") == {"by": "it-desk", "login": "account it-desk"}
    assert decided.pop("rule") is None
    officer = {"by": "The officer", "login": "account it-desk", "note": "Minute 4"}
    assert decided == dict.fromkeys(["decline", "approval", "closing", "policy", "restored"], officer)
    assert node.command("ledger").out.count("By The officer (account it-desk). Note: Minute 4") == 5


def test_the_page_tells_studies_apart_and_warns_of_a_cap_that_is_exceeded(node, data):
    node.approve(data)
    node.command("withdraw", first := node.digest)
    page = node.command("ledger", "--html").out
    assert "Shared with" not in page
    assert "OVER THE CAP" not in page
    node.approve(data)
    node.release()
    node.command("ledger", "--restored")
    node.command("ledger", "--spent", 9, "--spent-delta", 2e-5)
    page = node.command("ledger", "--html").out
    for words in (
        f"study ({first[:12]})",
        f"study ({node.digest[:12]})",
        "OVER THE CAP",
        "has spent ε = 9.0 and δ = 2e-05",
        "3 have no budget left",
    ):
        assert words in page
    assert page.count("Shared with") == 1
    assert not re.search(r"-[\d.]+ of 4", page + node.command("ledger").out)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    node = LoneNode(folder / "home")
    node.add(data := write_patients(folder / "scans", "p1", "p2", "p3"), cap=4)
    node.approve(data, training__rounds=3, **ABOUT)
    node.release()
    node.command("exclude", "p1")
    return node, node.command("ledger", "--json").out


def verified(tmp_path, export, *flags, status=0):
    (path := tmp_path / "ledger.json").write_text(export if isinstance(export, str) else json.dumps(export), "utf-16")
    said = in_process("node", "verify", path, *flags, status=status)
    return said.out + said.err


def rewritten(node, export, change):
    """As by someone who holds the node's key."""
    bodies, head = [json.loads(entry["body"]) for entry in export["entries"]], START
    change(bodies)
    export["entries"] = []
    for body in map(json.dumps, bodies):
        export["entries"].append({"time": "2026", "body": body, "hash": (head := next_hash(head, "2026", body))})
    export["seal"] = Seal.sign("a", node.home.identity, head, "2026").model_dump()


def test_an_auditor_verifies_an_export_with_no_home(exported, tmp_path):
    node, export = exported
    earlier, fingerprint = json.loads(export)["entries"][1]["hash"], public_identity(node.home.identity)
    words = verified(tmp_path, export, "--fingerprint", fingerprint.upper(), "--after", earlier)
    for part in ("the one given", "that of entry 2", "accounted again from its own file", "1 of 6 releases"):
        assert part in words
    assert "another key" in verified(tmp_path, export, "--fingerprint", "b" * 64, status=2)
    assert "cut, rewritten or restored" in verified(tmp_path, export, "--after", "b" * 64, status=2)


@pytest.mark.parametrize(
    ("words", "change"),
    [
        ("Entry 4 has been altered", lambda _, e: e["entries"][3].update(epsilon=1.0)),
        ("Entry 1 has been altered", lambda _, e: e["entries"][0].update(body=e["entries"][0]["body"] + " ")),
        ("Entry 4 has been altered", lambda _, e: e["entries"].pop(3)),
        ("cut off", lambda _, e: e["entries"].pop()),
        ("signature is false", lambda _, e: e["seal"].update(time="2030")),
        ("totals", lambda _, e: e["datasets"][0].update(epsilon_left=4.0)),
        ("totals", lambda _, e: e["datasets"][0].update(patients_with_budget=2)),
        ("totals", lambda _, e: e.update(format=1) or e["datasets"][0].update(shares_cap_with=["x"], share_spent=0.0)),
        ("totals", lambda _, e: e["studies"].clear()),
        (
            "file has been altered",
            lambda _, e: e["study_files"].update({k: f"{v} " for k, v in e["study_files"].items()}),
        ),
        ("file is missing", lambda _, e: e["study_files"].clear()),
        (
            "another key for the hospital",
            lambda _, e: e.update(
                seal=Seal.sign("a", Ed25519PrivateKey.generate(), e["seal"]["head"], "2026").model_dump()
            ),
        ),
        (
            "did not obey",
            lambda node, e: rewritten(
                node, e, lambda bodies: bodies.extend(bodies[4] | {"stage": "training", "round": n} for n in (2, 3))
            ),
        ),
        ("did not obey", lambda node, e: rewritten(node, e, lambda bodies: bodies[4].update(exclusions=1))),
        ("round not open", lambda node, e: rewritten(node, e, lambda bodies: bodies.append(bodies[4]))),
        ("it charges ε = 1,", lambda node, e: rewritten(node, e, lambda bodies: bodies[3].update(epsilon=1.0))),
        ("whole budget", lambda node, e: rewritten(node, e, lambda bodies: bodies[0].update(epsilon_cap=2.0))),
        ("had 2 hospitals", lambda node, e: rewritten(node, e, lambda bodies: bodies[4].update(hospitals=2))),
    ],
)
def test_an_export_that_was_changed_does_not_verify(exported, tmp_path, words, change):
    change(exported[0], export := json.loads(exported[1]))
    assert words in verified(tmp_path, export, status=2)


@pytest.fixture(scope="module")
def retrained(tmp_path_factory):
    """A cap that holds one study. The first has two patients, and the second only the third, who has come since."""
    folder = tmp_path_factory.mktemp("retrained")
    node = LoneNode(folder / "home")
    node.add(data := write_patients(folder / "scans", "p1", "p2"), cap=4)
    node.approve(data)
    node.update(write_patients(data, "p1", "p2", "p3"))
    node.approve(data)
    return node, node.command("ledger", "--json").out


@pytest.mark.parametrize(
    ("words", "place", "studies"),
    [
        ("2 patients who cannot pay", -1, [1, 2]),
        ("more patients who were not in study", -1, [2]),
        ("more patients who were not in study", -2, []),
    ],
)
def test_an_auditor_finds_patients_who_were_charged_too_much_or_whose_spending_vanished(
    retrained, tmp_path, words, place, studies
):
    def change(bodies):
        (group,) = (group for group in bodies[place]["budgets"]["scans"] if group["patients"] == 2)
        group["studies"] = studies

    assert not re.search(r"p[123]\b|\.png", retrained[1])
    verified(tmp_path, retrained[1])
    rewritten(retrained[0], export := json.loads(retrained[1]), change)
    assert words in verified(tmp_path, export, status=2)


def test_the_last_releases_ledger_verifies_and_is_said_to_be_unsigned_without_its_seal(tmp_path):
    home = copy_release(tmp_path / "release") / "north"
    export = json.loads(in_process("node", "ledger", "--json", "--home", home).out)
    assert "signed as north" in verified(tmp_path, export, "--fingerprint", public_identity(NodeHome(home).identity))
    del export["seal"], export["study_files"]
    assert "no signature" in verified(tmp_path, export, status=2)
    words = verified(tmp_path, export, "--unsigned")
    assert "NOT signed" in words
    assert "were not accounted again" in words
    assert "no signature" in verified(tmp_path, export, "--unsigned", "--fingerprint", "b" * 64, status=2)
