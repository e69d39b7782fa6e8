"""Enrolment: making this hospital's keys, trading an invitation for a certificate, and renewing that."""

import hashlib
import logging
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import grpc
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec, ed25519
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding

from dopafed_client.boundary.chain import Chain
from dopafed_client.boundary.ledger import MarkFile
from dopafed_client.home import folder as layout
from dopafed_client.home.credentials import Credentials, Origin, reason
from dopafed_client.home.folder import Membership, NodeHome, network_disk
from dopafed_client.home.key_files import read_identity_key
from dopafed_common.data.text import read_text
from dopafed_common.errors import UserError
from dopafed_common.identity.certificates import Invite, load_tls_key
from dopafed_common.identity.keys import Enrolment, private_pem
from dopafed_common.storage import StoredFileError, private_folder, read_stored, write_whole
from dopafed_common.wire.frames import ENROL, RENEW

log = logging.getLogger(__name__)

_NEXT_TLS_KEY = "next-tls.key"
_RENEWAL_PERIOD = timedelta(days=122)
_FIX_INVITATION = "Ask the researcher to send the invitation again, as an attachment."


def read_invite(path: Path) -> tuple[Invite, Credentials]:
    """Return the invitation in a file, and its credentials."""
    if not path.is_file():
        raise UserError(f"There is no invitation at {path}. Ask the researcher for one.")
    try:
        invite = Invite.checked(read_text(path), f"The invitation {path}")
    except UserError as error:
        raise UserError(f"{error}\n{_FIX_INVITATION}") from None
    origin = Origin(invite.hospital, str(path), f"The key in {path}", _FIX_INVITATION)
    return invite, Credentials(invite.address, invite.authority, invite.certificate, invite.key.encode(), origin)


def join(home: Path, invite_file: Path, patience: float = 15) -> NodeHome:
    """Enrol, waiting up to `patience` seconds for the server. If it fails, it can be run again.

    A node that was revoked or has lapsed joins again under its name, and keeps its identity key and its ledger. It
    joins a further server with those too.
    """
    invite, credentials = read_invite(invite_file)
    flaw = credentials.flaw()
    if flaw:
        raise UserError(f"The invitation {invite_file} cannot be used. {flaw}")
    folder = _local_folder(home)
    is_first = not (folder / layout.MEMBERSHIP).exists()
    own = folder if is_first else _folder_for(NodeHome(home), invite)
    key_file = own / (_NEXT_TLS_KEY if (own / layout.MEMBERSHIP).exists() else layout.TLS_KEY)
    # Keys from an attempt that failed are kept, because the server may have taken them before its answer was lost.
    identity, key = read_identity_key(folder / layout.IDENTITY_KEY, may_make=True), _tls_key(key_file)
    try:
        certificate = credentials.call(ENROL, _enrolment(identity, key, invite.hospital), patience, wait=True)
    except grpc.RpcError as error:
        raise UserError(_why_not_enrolled(error, invite, invite_file)) from None
    given = Credentials(invite.address, invite.authority, certificate.decode(errors="replace"), private_pem(key))
    try:
        given.require_sound()
    except StoredFileError:
        if key_file.name == _NEXT_TLS_KEY:
            key_file.unlink()
        raise UserError(
            f"The node in {home} has already joined with that invitation, or its keys have changed since."
        ) from None
    key_file.replace(own / layout.TLS_KEY)
    if is_first:
        _make_ledger(folder / layout.LEDGER)
    membership = Membership(
        hospital=invite.hospital, address=invite.address, authority=invite.authority, certificate=given.certificate
    )
    write_whole(own / layout.MEMBERSHIP, membership.encoded(), private=True)
    return NodeHome(home).facing(own)


def _why_not_enrolled(error: grpc.RpcError, invite: Invite, invite_file: Path) -> str:
    if error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
        return (
            f"Could not make a secure connection to {invite.address}. Check that `dopafed server run` is running "
            f"there, and try again. `dopafed node check {invite_file}` looks for the cause. ({reason(error)})"
        )
    if error.code() == grpc.StatusCode.FAILED_PRECONDITION:
        return f"The server cannot take the invitation now: {reason(error)}"
    return f"The server refused the invitation: {reason(error)}"


def _folder_for(home: NodeHome, invite: Invite) -> Path:
    """Return the folder for an invitation's server. One made anew at a known address takes the old one's place."""
    for view in map(home.facing, home.server_folders()):
        before = view.membership
        if before.authority == invite.authority and before.hospital != invite.hospital:
            raise UserError(
                f"The node in {home.folder.parent} has already joined that server as {before.hospital}, and the "
                f"invitation is for {invite.hospital}. If {view.server_folder / layout.MEMBERSHIP} is damaged, move it "
                "away."
            )
        is_unused = before.address is None and before.hospital == invite.hospital
        if is_unused or invite.authority == before.authority or invite.address == before.address:
            return view.server_folder
    return private_folder(home.folder / layout.SERVERS / hashlib.sha256(invite.authority.encode()).hexdigest()[:16])


def renew_if_due(home: NodeHome) -> None:
    """Trade a certificate that is in its last four months for a new one. A failure waits for the next try."""
    old = home.credentials()
    if old.flaw():
        return
    end = old.require_sound().not_valid_after_utc
    if end - datetime.now(UTC) > _RENEWAL_PERIOD:
        return
    key = load_tls_key(old.key, old.origin.key, old.origin.fix)
    try:
        answer = old.call(RENEW, _enrolment(home.identity, key, home.membership.hospital), 20)
    except grpc.RpcError as error:
        log.info("The certificate expires on %s, and could not be renewed yet. (%s)", end.date(), reason(error))
        return
    new = replace(old, certificate=answer.decode(errors="replace"))
    if not new.flaw() and new.require_sound().not_valid_after_utc > end:
        membership = home.membership.model_copy(update={"certificate": new.certificate})
        write_whole(home.server_folder / layout.MEMBERSHIP, membership.encoded(), private=True)
        home.membership = membership
        log.info("Renewed this hospital's certificate.")


def init(home: Path, hospital: str) -> NodeHome:
    """Make a node that has no server of ours, for use under a Flower SuperNode."""
    membership = Membership.checked({"hospital": hospital}, "The node")
    folder = _local_folder(home)
    if (folder / layout.MEMBERSHIP).exists():
        raise UserError(f"There is already a node in {home}. It can serve a SuperNode as it is.")
    read_identity_key(folder / layout.IDENTITY_KEY, may_make=True)
    _make_ledger(folder / layout.LEDGER)
    write_whole(folder / layout.MEMBERSHIP, membership.encoded(), private=True)
    return NodeHome(home)


def _make_ledger(path: Path) -> None:
    if not path.exists():
        MarkFile(path).remove()  # It was another node's.
    Chain.create(path)


def _local_folder(home: Path) -> Path:
    """Make the node's folder, and refuse a new one on a network disk.

    A node that is on one already may still join again, since a new home would forget its spending.
    """
    folder = home / layout.FOLDER
    if not (folder / layout.LEDGER).exists():
        problem = network_disk(folder)
        if problem:
            raise UserError(problem)
    return private_folder(folder)


def _tls_key(path: Path) -> ec.EllipticCurvePrivateKey:
    if not path.exists():
        write_whole(path, private_pem(ec.generate_private_key(ec.SECP256R1())), private=True)
    fix = "Remove that file, and join again."
    return load_tls_key(read_stored(path, fix), f"The key {path}", fix)


def _enrolment(identity: ed25519.Ed25519PrivateKey, tls_key: ec.EllipticCurvePrivateKey, hospital: str) -> bytes:
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, hospital)])
    request = x509.CertificateSigningRequestBuilder().subject_name(name).sign(tls_key, SHA256())
    return Enrolment.sign(request.public_bytes(Encoding.PEM).decode(), identity).encoded()
