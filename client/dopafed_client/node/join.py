"""Enrolment: making this hospital's keys, trading an invitation for a certificate, and renewing that."""

import logging
from datetime import UTC, datetime
from pathlib import Path

import grpc
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec, ed25519
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, load_pem_private_key

from dopafed_client.consent.chain import Chain
from dopafed_client.node import home as layout
from dopafed_client.node.channel import Credentials, reason
from dopafed_client.node.home import Membership, NodeHome
from dopafed_common.data.text import read_text
from dopafed_common.errors import UserError
from dopafed_common.identity.invite import Invite
from dopafed_common.identity.keys import Enrolment, private_pem
from dopafed_common.storage import private_folder, write_whole
from dopafed_common.wire.frames import ENROL, RENEW

log = logging.getLogger(__name__)

_NEXT_TLS_KEY = "next-tls.key"


def read_invite(path: Path) -> tuple[Invite, Credentials]:
    if not path.is_file():
        raise UserError(f"There is no invitation at {path}. Ask the researcher for one.")
    invite = Invite.checked(read_text(path), f"The invitation {path}")
    return invite, Credentials(invite.address, invite.authority, invite.certificate, invite.key.encode())


def join(home: Path, invite_file: Path, patience: float = 15) -> NodeHome:
    """Enrol, waiting up to `patience` seconds for the server. If it fails, it can be run again.

    A node that was revoked or has lapsed joins again under its name, and keeps its identity key and its ledger.
    """
    invite, credentials = read_invite(invite_file)
    if flaw := credentials.flaw():
        raise UserError(f"The invitation {invite_file} cannot be used. {flaw}")
    folder = private_folder(home / layout.FOLDER)
    key_file = folder / layout.TLS_KEY
    if (folder / layout.MEMBERSHIP).exists():
        before = NodeHome(home).membership
        if before.hospital != invite.hospital or before.authority not in (None, invite.authority):
            raise UserError(f"The node in {home} has already joined. For another server, use another --home.")
        key_file = folder / _NEXT_TLS_KEY
    try:
        certificate = credentials.call(ENROL, _enrolment(folder, key_file, invite.hospital), patience, wait=True)
    except grpc.RpcError as error:
        if error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
            raise UserError(
                f"Could not make a secure connection to {invite.address}. Check that `dopafed server run` is running "
                f"there, and try again. `dopafed node check {invite_file}` looks for the cause. ({reason(error)})"
            ) from None
        raise UserError(f"The server refused the invitation: {reason(error)}") from None
    given = Credentials(invite.address, invite.authority, certificate.decode(errors="replace"), key_file.read_bytes())
    if given.flaw():
        if key_file.name == _NEXT_TLS_KEY:
            key_file.unlink()
        raise UserError(f"The node in {home} has already joined with that invitation, or its keys have changed since.")
    key_file.replace(folder / layout.TLS_KEY)
    if key_file.name == layout.TLS_KEY:
        Chain.create(folder / layout.LEDGER)
    membership = Membership(
        hospital=invite.hospital, address=invite.address, authority=invite.authority, certificate=given.certificate
    )
    write_whole(folder / layout.MEMBERSHIP, membership.encoded(), private=True)
    return NodeHome(home)


def renew_if_due(home: NodeHome) -> None:
    """In the last third of its life, trade the certificate for a new one. A failure waits for the next try."""
    old = home.credentials()
    if old.flaw():
        return
    certificate = x509.load_pem_x509_certificate(old.certificate.encode())
    start, end = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    if end - datetime.now(UTC) > (end - start) / 3:
        return
    try:
        answer = old.call(RENEW, _enrolment(home.folder, home.folder / layout.TLS_KEY, home.membership.hospital), 20)
    except grpc.RpcError as error:
        log.info("The certificate expires on %s, and could not be renewed yet. (%s)", end.date(), reason(error))
        return
    new = Credentials(old.address, old.authority, answer.decode(errors="replace"), old.key)
    if not new.flaw():
        home.membership = home.membership.model_copy(update={"certificate": new.certificate})
        write_whole(home.folder / layout.MEMBERSHIP, home.membership.encoded(), private=True)
        log.info("Renewed this hospital's certificate.")


def init(home: Path, hospital: str) -> NodeHome:
    """Make a node that has no server of ours, for use under a Flower SuperNode."""
    membership = Membership.checked({"hospital": hospital}, "The node")
    folder = private_folder(home / layout.FOLDER)
    if (folder / layout.MEMBERSHIP).exists():
        raise UserError(f"There is already a node in {home}. It can serve a SuperNode as it is.")
    _make_identity(folder)
    Chain.create(folder / layout.LEDGER)
    write_whole(folder / layout.MEMBERSHIP, membership.encoded(), private=True)
    return NodeHome(home)


def _make_identity(folder: Path) -> None:
    if not (folder / layout.IDENTITY_KEY).exists():
        write_whole(folder / layout.IDENTITY_KEY, private_pem(ed25519.Ed25519PrivateKey.generate()), private=True)


def _enrolment(folder: Path, key_file: Path, hospital: str) -> bytes:
    # Keys from an attempt that failed are kept, because the server may have taken them before its answer was lost.
    _make_identity(folder)
    if not key_file.exists():
        write_whole(key_file, private_pem(ec.generate_private_key(ec.SECP256R1())), private=True)
    tls_key = load_pem_private_key(key_file.read_bytes(), None)
    assert isinstance(tls_key, ec.EllipticCurvePrivateKey)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, hospital)])
    request = x509.CertificateSigningRequestBuilder().subject_name(name).sign(tls_key, SHA256())
    return Enrolment.sign(request.public_bytes(Encoding.PEM).decode(), layout.read_identity(folder)).encoded()
