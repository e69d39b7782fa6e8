"""Certificates that must be refused, and what the honest end is told."""

import json
import re
import threading
from contextlib import contextmanager
from datetime import timedelta

import grpc
import pytest
from cryptography import x509

from dopafed_client.home.folder import NodeHome
from dopafed_client.node.connection import session
from dopafed_client.node.join import join, read_invite, renew_if_due
from dopafed_common.errors import UserError
from dopafed_common.identity.keys import public_identity
from dopafed_common.wire.frames import CHECK, PROTOCOL
from dopafed_server.enrolment import authority
from dopafed_server.enrolment.authority import Role
from dopafed_server.enrolment.home import ServerHome
from programs import dopafed, eventually


@contextmanager
def issuing(role, days_left, days_old=400):
    """Certificates of this role are made as if long ago."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(authority._DAYS, role, days_left)
        patch.setattr(authority, "_CLOCK_SKEW", timedelta(days=days_old))
        yield


def status(credentials):
    try:
        credentials.call(CHECK, b"", 20)
    except grpc.RpcError as error:
        return error.code()
    return grpc.StatusCode.OK


def with_certificate(node, certificate):
    path = node.folder / "node.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"certificate": certificate}))
    return NodeHome(node.folder.parent)


def lapse(site, node):
    """Give the node, and the registry, a certificate that has expired."""
    key = x509.load_pem_x509_certificate(node.membership.certificate.encode()).public_key()
    with issuing(Role.HOSPITAL, -1), site.server._registry.changing() as registry:
        certificate = site.server._authority.issue(Role.HOSPITAL, "a", key).decode()
        registry.members["a"] = registry.members["a"].model_copy(update={"certificate": certificate})
    return with_certificate(node, certificate)


@pytest.fixture
def node(site, few_cells):
    site.enrol("a", few_cells)
    return site.nodes["a"]


def test_an_expired_invitation_is_refused(site, tmp_path):
    with issuing(Role.INVITE, -1):
        invite = site.server.invite("a", tmp_path)
    assert status(read_invite(invite)[1]) == grpc.StatusCode.UNAVAILABLE
    with pytest.raises(UserError, match=r"expired on .* new invitation"):
        join(tmp_path / "a", invite)


def test_a_missing_or_foreign_certificate_is_explained(site, node, tmp_path):
    other = ServerHome.create(tmp_path / "other", site.server.settings.address, None)
    foreign = read_invite(other.invite("a", tmp_path))[0].certificate
    for certificate, words in ((None, "missing or damaged"), (foreign, "another server's authority")):
        with pytest.raises(UserError, match=words):
            session(with_certificate(node, certificate), None)


def test_a_node_that_has_lapsed_is_told_and_joins_again_with_its_ledger(site, node, tmp_path):
    lapsed = lapse(site, node)
    assert status(lapsed.credentials()) == grpc.StatusCode.UNAVAILABLE
    assert re.search(r"expired on .* new invitation", session(lapsed, None)[1])
    assert site.server.standing()["a"].startswith("expired on")
    again = join(node.folder.parent, site.server.invite("a", tmp_path))
    assert status(again.credentials()) == grpc.StatusCode.OK
    assert public_identity(again.identity) == public_identity(node.identity)
    assert list(again.ledger().datasets()) == ["data"]


def test_a_certificate_is_renewed_in_its_last_four_months(site, few_cells):
    with issuing(Role.HOSPITAL, 130):
        site.enrol("a", few_cells)
    with issuing(Role.HOSPITAL, 115):
        site.enrol("b", few_cells)
    before = {name: node.credentials() for name, node in site.nodes.items()}
    for name in "ab":
        site.connect(name)
    after = {name: NodeHome(site.folder / name).credentials() for name in "ab"}
    assert after["a"] == before["a"]
    assert after["b"] != before["b"]
    assert status(after["b"]) == status(before["b"]) == grpc.StatusCode.OK  # The answer might have been lost.


def test_revocation_cuts_a_live_stream_and_nothing_brings_that_certificate_back(site, few_cells, tmp_path, caplog):
    with issuing(Role.HOSPITAL, 300):
        site.enrol("ab", few_cells)
    node, told = site.nodes["a"], []
    site.connect("b")

    def serve():
        with pytest.raises(UserError) as caught:
            session(node, None)
        told.append(str(caught.value))

    (thread := threading.Thread(target=serve)).start()
    eventually(lambda: "a" in site.grid.connected().values())
    dopafed("server", "revoke", "a", "--home", site.folder)
    thread.join(60)
    assert "has revoked this certificate" in told[0]
    assert list(site.grid.connected().values()) == ["b"]
    assert "Refused a: The researcher has revoked" in caplog.text

    old = node.credentials()
    with pytest.raises(UserError, match="revoked"):
        join(tmp_path / "thief", site.folder / "a.invite")
    again = join(node.folder.parent, site.server.invite("a", tmp_path))
    assert (status(again.credentials()), status(old)) == (grpc.StatusCode.OK, grpc.StatusCode.PERMISSION_DENIED)


def test_a_revoked_certificate_cannot_be_renewed(site, few_cells):
    with issuing(Role.HOSPITAL, 1):
        site.enrol("a", few_cells)
    site.server.revoke("a")
    before = site.nodes["a"].membership
    renew_if_due(site.nodes["a"])
    assert (site.nodes["a"].membership, site.server.identities()) == (before, {})
    with pytest.raises(UserError, match="neither invited nor enrolled"):
        site.server.revoke("a")


def test_another_version_of_the_protocol_is_refused_in_words(node, monkeypatch, caplog):
    monkeypatch.setattr("dopafed_client.node.connection.PROTOCOL", (PROTOCOL[0], "1"))
    connected, trouble, needs_mending = session(node, None)
    assert (connected, needs_mending) == (False, True)
    assert "and protocol 2. Upgrade whichever is older" in trouble
    assert "Refused a: The node speaks another protocol" in caplog.text


def test_a_registry_from_before_revocation_opens(site, node):
    path = site.server.folder / "hospitals.json"
    registry = json.loads(path.read_text())
    del registry["former"], registry["members"]["a"]["earlier"]
    path.write_text(json.dumps(registry))
    assert status(node.credentials()) == grpc.StatusCode.OK
