"""Enrolment: making this hospital's keys, and trading an invitation for a certificate."""

from pathlib import Path

import grpc
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec, ed25519
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, load_pem_private_key

from dopafed_client.consent.chain import Chain
from dopafed_client.node import home as layout
from dopafed_client.node.channel import dial, reason
from dopafed_client.node.home import Membership, NodeHome
from dopafed_common.data.text import read_text
from dopafed_common.errors import UserError
from dopafed_common.identity.invite import Invite
from dopafed_common.identity.keys import Enrolment, private_pem
from dopafed_common.storage import private_folder, write_whole
from dopafed_common.wire.frames import ENROL, PROTOCOL, SERVICE


def join(home: Path, invite_file: Path, patience: float = 15) -> NodeHome:
    """Enrol, waiting up to `patience` seconds for the server. If it fails, it can be run again."""
    if not invite_file.is_file():
        raise UserError(f"There is no invitation at {invite_file}. Ask the researcher for one.")
    invite = Invite.checked(read_text(invite_file), f"The invitation {invite_file}")
    folder = private_folder(home / layout.FOLDER)
    if (folder / layout.MEMBERSHIP).exists():
        raise UserError(f"The node in {home} has already joined. For another server, use another --home.")
    enrolment = _enrolment(folder, invite.hospital)
    with dial(invite.address, invite.authority, invite.certificate, invite.key.encode()) as channel:
        try:
            certificate = channel.unary_unary(f"/{SERVICE}/{ENROL}")(
                enrolment.encoded(), timeout=patience, metadata=[PROTOCOL], wait_for_ready=True
            )
        except grpc.RpcError as error:
            if error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
                raise UserError(
                    f"Could not make a secure connection to {invite.address}. Check that `dopafed server run` is "
                    f"running there and that the invitation is recent, then try again. ({reason(error)})"
                ) from None
            raise UserError(f"The server refused the invitation: {reason(error)}") from None
    Chain.create(folder / layout.LEDGER)
    membership = Membership(
        hospital=invite.hospital, address=invite.address, authority=invite.authority, certificate=certificate.decode()
    )
    write_whole(folder / layout.MEMBERSHIP, membership.encoded())
    return NodeHome(home)


def _enrolment(folder: Path, hospital: str) -> Enrolment:
    # Keys from an attempt that failed are kept, because the server may have taken them before its answer was lost.
    if not (folder / layout.IDENTITY_KEY).exists():
        write_whole(folder / layout.TLS_KEY, private_pem(ec.generate_private_key(ec.SECP256R1())), private=True)
        write_whole(folder / layout.IDENTITY_KEY, private_pem(ed25519.Ed25519PrivateKey.generate()), private=True)
    tls_key = load_pem_private_key((folder / layout.TLS_KEY).read_bytes(), None)
    assert isinstance(tls_key, ec.EllipticCurvePrivateKey)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, hospital)])
    request = x509.CertificateSigningRequestBuilder().subject_name(name).sign(tls_key, SHA256())
    return Enrolment.sign(request.public_bytes(Encoding.PEM).decode(), layout.read_identity(folder))
