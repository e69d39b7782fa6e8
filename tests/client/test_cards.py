"""Cards, and the noise that a hospital adds when it lacks some."""

import json
import ssl
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from dopafed import Node
from dopafed_client.boundary.caps import Measure
from dopafed_client.boundary.entries import Distrust, Restored
from dopafed_client.consent.charges import charge
from dopafed_client.node.join import init
from dopafed_common.identity.keys import Card, private_pem
from dopafed_common.privacy import accounting
from dopafed_common.privacy.integers import GRID
from dopafed_common.study.guarantee import accounted
from dopafed_server.enrolment.authority import Authority, Role, new_key
from hand_made import Constant, head, make_hospitals, make_study, roster_of
from programs import in_process

WIDE = head(65_535)


@pytest.fixture
def unmasked(monkeypatch):
    """As for a server that holds every other key."""
    monkeypatch.setattr("dopafed_common.privacy.masks.Masker.mask", lambda _, values, __: values.view(np.uint64))


def share_of_the_noise(hospital, roster, number=1):
    stage = hospital.agreement.study.terms.stage("training")
    hospital.sources["training"] = Constant(np.zeros((1, stage.dimension)))
    return np.mean((hospital.answer(roster, number).view(np.int64) / GRID / stage.noise_multiplier) ** 2)


@pytest.mark.parametrize(
    ("trusted", "present", "share"),
    [([], 10, 1), (["h1"], 10, 1), (["h1", "h2", "h3"], 10, 1 / 3), (["h1", "h2", "h8", "h9"], 6, 1 / 2)],
)
def test_invented_and_absent_hospitals_take_no_share_of_the_noise(trusted, present, share, tmp_path, unmasked):
    study, identities = make_study(10, WIDE)
    hospitals = make_hospitals(tmp_path, study, identities, trusted=trusted)
    assert share_of_the_noise(hospitals[0], roster_of(hospitals[:present])) == pytest.approx(share, rel=0.03)
    release = hospitals[0].ledger.entries()[-1][1]
    assert (release.hospitals, max(release.trusted - 1, 1)) == (present, round(1 / share))


def test_distrust_holds_from_the_next_round(tmp_path, unmasked):
    study, identities = make_study(4, WIDE)
    first, *_ = hospitals = make_hospitals(tmp_path, study, identities)
    assert share_of_the_noise(first, roster_of(hospitals)) == pytest.approx(1 / 3, rel=0.03)
    first.ledger.record(Distrust(hospital="h2"))
    assert share_of_the_noise(first, roster_of(hospitals), 2) == pytest.approx(1 / 2, rel=0.03)


def test_a_restore_ends_all_trust(tmp_path):
    first, *_ = make_hospitals(tmp_path, *make_study())
    assert list(first.ledger.trusted()) == ["h1", "h2"]
    first.ledger.record(Restored())
    assert not first.ledger.trusted()


def test_a_caps_charge_allows_for_a_round_that_is_filled_up_with_invented_hospitals():
    terms = make_study(10, quorum=10, noise_multiplier=20.0)[0].terms
    stated = accounted(terms)
    assert charge(terms, Measure("patient", 0, False)).epsilon == pytest.approx(stated.epsilon)
    assert stated.observers.server < stated.epsilon
    # Three real hospitals add half of the noise each, and two of them collude.
    half = accounting.epsilon(terms.stages, terms.privacy.delta, unknown_noise=0.5**0.5)
    assert charge(terms, Measure("patient", 2, False)).epsilon == pytest.approx(half, abs=1e-3)


def node(home, *arguments, status=0):
    return in_process("node", *arguments, "--home", home, status=status)


def trusted_at(home):
    return Node(home).status()["trusted"]


@pytest.fixture
def north(tmp_path):
    """With the cards of north, east and south beside it."""
    for name in ("north", "east", "south"):
        init(tmp_path / name, name)
        (tmp_path / f"{name}.card").write_text(node(tmp_path / name, "card").out)
    return tmp_path / "north"


def test_cards_are_trusted_and_distrusted_on_the_record(north, tmp_path):
    words = node(north, "trust", *sorted(tmp_path.glob("*.card")), "--by", "The officer").out
    assert "this hospital's own card" in words
    assert trusted_at(north) == ["east", "south"]
    assert "east is trusted already" in node(north, "trust", tmp_path / "east.card").out
    node(north, "distrust", "east")
    assert trusted_at(north) == ["south"]
    assert "It trusts: south." in node(north, "distrust", "east", status=2).err
    Node(north).trust(tmp_path / "east.card")
    (export := tmp_path / "ledger.json").write_text(node(north, "ledger", "--json").out)
    in_process("node", "verify", export)
    assert "Stopped trusting east." in node(north, "ledger", "--html").out


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_card_that_windows_has_saved_is_the_same_card(north, tmp_path, encoding):
    card = tmp_path / "east.card"
    card.write_bytes(card.read_text().replace("\n", "\r\n").encode(encoding))
    node(north, "trust", card)
    assert trusted_at(north) == ["east"]


def signed(name):
    return Card.sign(name, Ed25519PrivateKey.generate()).encoded().decode()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda card: card.replace("south", "west"), "has been altered"),
        (lambda card: card[:100], "as an attachment"),
        (lambda card: json.dumps(json.loads(card) | {"format": 2}), "Upgrade dopafed"),
        (lambda card: card * 100, "larger than the limit"),
        (lambda _: signed("north"), "this hospital's name and another key"),
        (lambda _: signed("east"), "another key than the card of east"),
    ],
)
def test_one_bad_card_keeps_all_from_being_trusted(north, tmp_path, change, words):
    card = tmp_path / "south.card"
    card.write_text(change(card.read_text()))
    assert words in node(north, "trust", tmp_path / "east.card", card, status=2).err
    assert not trusted_at(north)


def test_one_key_counts_as_one_hospital(north, tmp_path):
    identity = Ed25519PrivateKey.generate()
    for name in ("east", "south"):
        (tmp_path / f"{name}.card").write_bytes(Card.sign(name, identity).encoded())
    assert "the key of east" in node(north, "trust", tmp_path / "east.card", tmp_path / "south.card", status=2).err


@pytest.fixture
def website(tmp_path, monkeypatch):
    """It serves the files in `tmp_path`, under the authority in authority.pem."""

    class Files(BaseHTTPRequestHandler):
        def do_GET(self):
            path = tmp_path / self.path.lstrip("/")
            self.send_response(200 if path.is_file() else 302 if path.name == "moved" else 404)
            self.send_header("Location", "/east.card")
            self.end_headers()
            self.wfile.write(path.read_bytes() if path.is_file() else b"")

    authority, key = Authority(new_key()), new_key()
    (tmp_path / "authority.pem").write_bytes(authority.own_certificate())
    (tmp_path / "site.pem").write_bytes(private_pem(key) + authority.issue(Role.SERVER, "127.0.0.1", key.public_key()))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "site.pem")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with closing((server := HTTPServer(("127.0.0.1", 0), Files)).socket):
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        yield f"https://127.0.0.1:{server.server_port}"
        server.shutdown()
        server.server_close()


def test_a_card_is_fetched_only_from_the_very_address_over_verified_tls(north, tmp_path, website, monkeypatch):
    assert "certificate verify failed" in node(north, "trust", f"{website}/east.card", status=2).err
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "authority.pem"))
    assert "anybody on the way" in node(north, "trust", f"{website.replace('https', 'http')}/east.card", status=2).err
    assert "redirects elsewhere" in node(north, "trust", f"{website}/moved", status=2).err
    assert "status 404" in node(north, "trust", f"{website}/west.card", status=2).err
    assert not trusted_at(north)
    node(north, "trust", f"{website}/east.card")
    assert trusted_at(north) == ["east"]
