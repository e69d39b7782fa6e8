"""The server's own certificate authority. A certificate's subject says who it is and in which role."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from enum import StrEnum

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding

from dopafed_common.identity.certificates import ip_of


class Role(StrEnum):
    """What a certificate may be used for."""

    AUTHORITY = "authority"
    SERVER = "server"
    INVITE = "invite"
    HOSPITAL = "hospital"


_DAYS = {Role.AUTHORITY: 3650, Role.SERVER: 3650, Role.INVITE: 14, Role.HOSPITAL: 365}
_CLOCK_SKEW = timedelta(hours=1)
_MIN_EXTENSION = timedelta(days=30)


@dataclass(frozen=True)
class Holder:
    """Whom a certificate is for, and until when."""

    role: Role
    name: str
    serial: str
    expires: datetime

    @classmethod
    def of(cls, certificate_pem: bytes) -> "Holder":
        """Read a certificate that has been verified already."""
        certificate = x509.load_pem_x509_certificate(certificate_pem)
        role, name = (str(attribute.value) for attribute in certificate.subject)
        return cls(Role(role), name, f"{certificate.serial_number:x}", certificate.not_valid_after_utc)

    @property
    def has_expired(self) -> bool:
        return datetime.now(UTC) > self.expires

    @property
    def is_worth_renewing(self) -> bool:
        """Whether a new certificate would last clearly longer. With a wrong clock on either side, it may not."""
        return datetime.now(UTC) + timedelta(days=_DAYS[self.role]) > self.expires + _MIN_EXTENSION


def new_key() -> ec.EllipticCurvePrivateKey:
    """Make a TLS key."""
    return ec.generate_private_key(ec.SECP256R1())


class Authority:
    """The signer of all of one server's certificates."""

    def __init__(self, key: ec.EllipticCurvePrivateKey, since: datetime | None = None) -> None:
        """Sign with `key`. `since` is when the authority's own certificate starts, unless that is still to be made."""
        self._key = key
        self._since = since

    def own_certificate(self) -> bytes:
        """Return a new self-signed certificate for the authority, in PEM."""
        return self.issue(Role.AUTHORITY, "dopafed", self._key.public_key())

    def issue(self, role: Role, name: str, key: ec.EllipticCurvePublicKey, days: float | None = None) -> bytes:
        """Return a certificate for `key`, in PEM. For the server, `name` is its host."""
        now = datetime.now(UTC)
        start = now - _CLOCK_SKEW
        if role == Role.HOSPITAL and self._since:
            # It starts with the authority, so one that is made while this clock is ahead works once the clock is right.
            start = min(start, self._since)
        is_authority = role == Role.AUTHORITY
        builder = (
            x509.CertificateBuilder()
            .subject_name(_subject(role, "dopafed" if role == Role.SERVER else name))
            .issuer_name(_subject(Role.AUTHORITY, "dopafed"))
            .public_key(key)
            .serial_number(x509.random_serial_number())
            .not_valid_before(start)
            .not_valid_after(now + timedelta(days=_DAYS[role] if days is None else days))
            .add_extension(x509.BasicConstraints(is_authority, 0 if is_authority else None), critical=True)
        )
        if role == Role.SERVER:
            ip = ip_of(name)
            host = x509.IPAddress(ip) if ip else x509.DNSName(name)
            builder = builder.add_extension(x509.SubjectAlternativeName([host]), critical=False)
        if not is_authority:
            # So that a hospital's certificate cannot pass for the server's.
            uses = x509.ExtendedKeyUsageOID
            use = uses.SERVER_AUTH if role == Role.SERVER else uses.CLIENT_AUTH
            builder = builder.add_extension(x509.ExtendedKeyUsage([use]), critical=False)
        return builder.sign(self._key, SHA256()).public_bytes(Encoding.PEM)


def _subject(role: Role, name: str) -> x509.Name:
    unit = x509.NameAttribute(x509.NameOID.ORGANIZATIONAL_UNIT_NAME, role.value)
    return x509.Name([unit, x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
