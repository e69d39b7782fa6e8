"""Keys, certificates and settings that are damaged or gone. Each is named with its fix, and none is made afresh."""

import json
import random
from contextlib import closing, contextmanager

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519

from dopafed_client.home.folder import NodeHome
from dopafed_client.node.check import check_machine
from dopafed_client.node.join import init, join, read_invite, renew_if_due
from dopafed_client.supernode import _ForOneMessage
from dopafed_common.errors import UserError
from dopafed_common.identity.keys import private_pem
from dopafed_common.privacy.masks import Masker
from dopafed_common.study.plan import Plan
from dopafed_common.wire.frames import CHECK
from dopafed_server.control import Control
from dopafed_server.enrolment import authority
from dopafed_server.enrolment.home import ServerHome
from dopafed_server.service import Server
from dopafed_server.studies import Listed, Studies
from programs import in_process
from running_node import running_node


@contextmanager
def holding(path, content):
    """None removes the file."""
    sound = path.read_bytes()
    path.unlink() if content is None else path.write_bytes(content)
    try:
        yield
        assert (path.read_bytes() if path.exists() else None) == content
    finally:
        path.write_bytes(sound)


def flipped(content, place, bit=0):
    return content[:place] + bytes([content[place] ^ 1 << bit]) + content[place + 1 :]


def wrecks(sound):
    return [None, b"", sound[: len(sound) // 2], bytes(len(sound)), b"\xff\xfe\xfd", b"[" * 100_000]


def wrong_keys(sound):
    locked = serialization.load_pem_private_key(sound, None).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.BestAvailableEncryption(b"secret")
    )
    others = ec.generate_private_key(ec.SECP256R1()), ed25519.Ed25519PrivateKey.generate()
    return [locked, *map(private_pem, others)]


def wrong_certificates(sound):
    """The first is the authority's, and the last the holder's. Their signatures are at their ends."""
    return [flipped(sound, place - 30) for place in (sound.index(b"-----END"), sound.rindex(b"-----END"))]


def refusal(*command):
    done = in_process(*command, status=2)
    return done.out + done.err


@pytest.fixture
def node(site):
    return join(site.folder / "a", site.server.invite("a", site.folder))


def test_two_nodes_have_different_random_patient_keys(tmp_path):
    first, second = (init(tmp_path / name, name).patient_key() for name in "ab")
    assert len(first) == len(second) == 32
    assert 64 < (int.from_bytes(first) ^ int.from_bytes(second)).bit_count() < 192
    assert NodeHome(tmp_path / "a").patient_key() == first


def test_a_damaged_patient_key_is_refused(tmp_path):
    home = init(tmp_path, "a")
    key, path = home.patient_key(), home.folder / "patients-1.key"
    for content in [*wrecks(key), key + b"\n", flipped(key, 7)]:
        with holding(path, content):
            (found,) = [finding for finding in check_machine(home) if finding.subject == "Keys"]
            assert not found.passed
            assert str(path) in found.words
            assert "from a backup" in found.words
    assert home.patient_key() == key


def test_the_patient_key_of_a_home_without_checksums_is_checked_too(site, few_cells):
    site.enrol("abc", few_cells)
    site.approve(site.study())
    home = site.nodes["a"]
    key, path = home.patient_key(), home.folder / "patients-1.key"
    path.with_suffix(".checksum").unlink()
    for content in wrecks(key):
        with holding(path, content), pytest.raises(UserError, match=r"patients-1\.key is (missing|damaged)"):
            home.patient_key()
    assert home.patient_key() == key
    with holding(path, flipped(key, 0)), pytest.raises(UserError, match="has changed"):
        home.patient_key()


@pytest.mark.parametrize(
    ("name", "more"), [("identity.key", wrong_keys), ("tls.key", wrong_keys), ("node.json", wrong_certificates)]
)
def test_a_nodes_damaged_file_is_named(node, name, more):
    sound = (path := node.folder / name).read_bytes()
    renamed = [sound.replace(b'"hospital": "a"', b'"hospital": "c"')] if name == "node.json" else []
    for content in wrecks(sound) + more(sound) + renamed:
        with holding(path, content):
            for command in ("check", "run"):
                words = refusal("node", command, "--home", node.folder.parent)
                assert str(path) in words
                assert "from a backup" in words


def test_a_node_without_a_backup_joins_again_and_keeps_its_ledger(site, few_cells):
    site.enrol("a", few_cells)
    home = site.nodes["a"]
    for lost in (["tls.key"], ["node.json"], ["node.json", "identity.key", "identity.checksum"]):
        for name in lost:
            (home.folder / name).unlink()
        site.server.revoke("a")
        again = join(home.folder.parent, site.server.invite("a", site.folder))
        assert again.credentials().call(CHECK, b"", 20)
        assert list(again.ledger().datasets()) == ["data"]
        assert (again.identity.public_key() == home.identity.public_key()) == ("identity.key" not in lost)


def test_a_lost_identity_key_is_not_made_afresh(site, monkeypatch):
    monkeypatch.setitem(authority._DAYS, authority.Role.HOSPITAL, 100)
    home = join(site.folder / "a", invite := site.server.invite("a", site.folder))
    with holding(home.folder / "identity.key", None):
        renew_if_due(home)
        with holding(home.folder / "node.json", None), pytest.raises(UserError, match=r"identity\.key is missing"):
            join(site.folder / "a", invite)


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("authority.key", wrong_keys),
        ("tls.key", wrong_keys),
        ("server.json", wrong_certificates),
        ("hospitals.json", wrong_certificates),
    ],
)
def test_a_servers_damaged_file_is_named(site, node, name, more, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sound = (path := site.server.folder / name).read_bytes()
    for content in wrecks(sound) + more(sound):
        with holding(path, content):
            for command in (["status"], ["invite", "b"], ["revoke", "a"], ["finish"], ["run"]):
                words = refusal("server", *command, "--home", site.folder)
                assert str(path) in words
                assert "from a backup" in words
            assert "already a server" in refusal("server", "init", "--address", "127.0.0.1:1", "--home", site.folder)


def test_a_damaged_invitation_is_named(site, tmp_path):
    sound = (path := site.server.invite("a", tmp_path)).read_bytes()
    parts = [{"key": key.decode()} for key in wrong_keys(json.loads(sound)["key"].encode())] + [{"hospital": "c"}]
    changed = [json.dumps(json.loads(sound) | part).encode() for part in parts]
    for content in wrecks(sound) + wrong_certificates(sound) + changed:
        with holding(path, content):
            for command in ("join", "check"):
                words = refusal("node", command, path, "--home", tmp_path / "a")
                assert str(path) in words
                assert "Ask the researcher" in words
    assert site.server.identities() == {}


def test_no_flipped_bit_gives_a_traceback(site, node):
    readers = dict.fromkeys(site.server.folder.glob("*.[jk][se]*"), lambda: ServerHome(site.folder).standing())
    readers |= dict.fromkeys(node.folder.glob("*.[jk][se]*"), lambda: NodeHome(node.folder.parent).credentials().flaw())
    readers[site.folder / "a.invite"] = lambda: read_invite(site.folder / "a.invite")[1].flaw()
    chance = random.Random(0)
    assert len(readers) == 8
    for path, read in sorted(readers.items()):
        sound, named = path.read_bytes(), 0
        for _ in range(60):
            with holding(path, flipped(sound, chance.randrange(len(sound)), chance.randrange(8))):
                try:
                    named += str(path) in str(read())
                except UserError as error:
                    named += str(path) in str(error)
        assert named > 30, path


def test_nodes_wait_while_the_list_of_hospitals_is_damaged(site, node, caplog):
    path, identities = site.server.folder / "hospitals.json", site.server.identities()
    with running_node(site, "a", caplog) as running:
        for content in (b"{", None):
            running.connects()
            caplog.clear()
            with holding(path, content):
                running.waits_because("cannot use its list of hospitals")
                assert str(path) in caplog.text
                assert (site.server.identities(), site.server.revoked()) == (identities, set())  # A study asks these.
                assert "cannot take this node now" in refusal("node", "check", "--home", node.folder.parent)
        running.connects()
        with holding(path, b'{"invites": {}, "members": {}}'):
            running.waits_because("restored from an old backup")
        running.connects()


def test_a_running_node_waits_while_its_tls_key_is_damaged(site, node, caplog):
    with running_node(site, "a", caplog) as running:
        running.connects()
        with holding(node.folder / "tls.key", b"damaged"):
            site.grid.detach(site.grid.attach("a"))
            running.waits_because("tls.key is damaged")
        running.connects()


def test_a_server_without_a_backup_of_its_hospitals_can_start_again(site, node):
    for name in ("hospitals.json", "hospitals.used"):
        (site.server.folder / name).unlink()
    again = join(node.folder.parent, ServerHome(site.folder).invite("a", site.folder))
    assert again.credentials().call(CHECK, b"", 20)


def test_damaged_notes_of_a_run_are_named_or_written_again(site):
    control, folder = Control(site.server), site.server.folder
    Studies(site.server).add(Listed(plan=Plan(), folder=str(site.folder / "run"), digest="0" * 64))
    for content in wrecks((folder / "studies.json").read_bytes())[1:]:
        with holding(folder / "studies.json", content):
            for command in ("status", "finish", "run"):
                words = refusal("server", command, "--home", site.folder)
                assert "studies.json is not valid" in words
                assert "Remove that file" in words
    with control.alone():
        server = Server(site.server, site.grid, takes_submissions=True)
        (folder / "status.json").write_text("{")
        server.tend()
        assert control.status().takes_submissions
        (folder / "status.json").write_text("{")
        assert "try again" in refusal("server", "status", "--home", site.folder)


def test_a_supernode_replaces_a_damaged_agreement_key(site, few_cells, caplog):
    site.enrol("abc", few_cells)
    study, keys = site.study(), {}
    with closing(_ForOneMessage(site.nodes["a"], "cpu", keys)) as participant:
        seen = {Masker(participant._secret(study.digest)).public_key for _ in range(2)}
        assert len(seen) == 1
        for damaged in (b"", bytes(32), bytes(32), keys[study.digest][:16], "text"):
            keys[study.digest] = damaged
            seen |= {Masker(participant._secret(study.digest)).public_key for _ in range(2)}
    assert len(seen) == 6
    assert "agreement key in the run's state is damaged" in caplog.text
