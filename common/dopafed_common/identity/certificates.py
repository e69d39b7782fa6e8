"""Addresses as HOST:PORT, invitations, and keys and certificates as they are read from files.

Each key and certificate is checked when it is read, since a failed TLS handshake names no cause. A bad one raises
StoredFileError. In every function that reads one, `what` names it with its file, and `fix` tells the user what to do.
"""

import ipaddress
import re
from typing import Annotated, Literal

from cryptography import x509
from cryptography.exceptions import InternalError, InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from pydantic import AfterValidator

from dopafed_common.schema import Document, Name
from dopafed_common.storage import StoredFileError

_UNREADABLE = (ValueError, TypeError, KeyError, UnsupportedAlgorithm, InternalError, x509.InvalidVersion)
_ADDRESS = re.compile(r"(?:\[(?P<six>[0-9a-fA-F:.]+)\]|(?P<host>[A-Za-z0-9][A-Za-z0-9._-]*)):(?P<port>[0-9]{1,5})")


def split_address(address: str) -> tuple[str, int]:
    """Return an address's host, without brackets, and its port. Raise ValueError if it is not HOST:PORT."""
    match = _ADDRESS.fullmatch(address)
    if not match or not 0 < int(match["port"]) < 65536:
        raise ValueError("should be HOST:PORT, such as fl.example.org:8443 or [::1]:8443")
    return match["six"] or match["host"], int(match["port"])


def ip_of(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """Return the host as an IP address, or None if it is a name."""
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def is_loopback(address: str) -> bool:
    """Return whether an address is on this machine's loopback interface."""
    host, _ = split_address(address)
    ip = ip_of(host)
    return ip.is_loopback if ip else host == "localhost"


def _address(text: str) -> str:
    split_address(text)
    return text


Address = Annotated[str, AfterValidator(_address)]


class Invite(Document):
    """An invitation: a short-lived TLS credential that is good for one enrolment and nothing else."""

    format: Literal[1] = 1
    hospital: Name
    address: Address
    authority: str
    """The server's certificate authority, which is the only one that the hospital will trust."""
    certificate: str
    key: str


def load_identity_key(content: bytes, what: str, fix: str) -> Ed25519PrivateKey:
    """Parse an Ed25519 key from PEM."""
    key = _load_key(content, what, fix)
    if not isinstance(key, Ed25519PrivateKey):
        raise StoredFileError(f"{what} is another kind of key than Ed25519. {fix}")
    return key


def load_tls_key(content: bytes, what: str, fix: str) -> EllipticCurvePrivateKey:
    """Parse an ECDSA key from PEM."""
    key = _load_key(content, what, fix)
    if not isinstance(key, EllipticCurvePrivateKey):
        raise StoredFileError(f"{what} is another kind of key than ECDSA. {fix}")
    return key


def _load_key(content: bytes, what: str, fix: str) -> PrivateKeyTypes:
    try:
        return load_pem_private_key(content, None)
    except TypeError:
        raise StoredFileError(f"{what} is encrypted, and dopafed takes no password. {fix}") from None
    except _UNREADABLE:
        raise StoredFileError(f"{what} is {'damaged' if content else 'missing or empty'}. {fix}") from None


def load_certificate(pem: str, authority: x509.Certificate | None, what: str, fix: str) -> x509.Certificate:
    """Parse a certificate that `authority` has signed, or without one, an authority's own."""
    try:
        certificate = x509.load_pem_x509_certificate(pem.encode())
        certificate.verify_directly_issued_by(authority or certificate)
    except (InvalidSignature, *_UNREADABLE) as error:
        is_foreign = authority and isinstance(error, InvalidSignature)
        flaw = "damaged, or from another server's authority" if is_foreign else "missing or damaged"
        raise StoredFileError(f"{what} is {flaw}. {fix}") from None
    return certificate


def require_pair(key: EllipticCurvePrivateKey, certificate: x509.Certificate, what: str, fix: str) -> None:
    """Raise StoredFileError unless the certificate is for this key."""
    if key.public_key() != certificate.public_key():
        raise StoredFileError(f"{what} does not belong to its certificate. {fix}")


def holder_name(certificate: x509.Certificate) -> str:
    """Return the name in a certificate's subject."""
    return str(certificate.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)[0].value)
