"""A hospital's signatures: on its agreement key for a study, on its request to enrol, and on its exported ledger."""

from typing import Annotated

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes
from pydantic import Field

from dopafed_common.schema import Document, Hex32, Name, Text
from dopafed_common.study.terms import Study

Signature = Annotated[str, Field(pattern=r"^[0-9a-f]{128}$")]

_AGREEMENT = b"dopafed agreement key 2\0"
_ENROLMENT = b"dopafed enrolment 2\0"
# The two above have the protocol's version. An exported ledger is stored, and outlives a protocol.
_LEDGER = b"dopafed ledger 1\0"


def public_identity(identity: Ed25519PrivateKey) -> str:
    return identity.public_key().public_bytes_raw().hex()


def private_pem(key: PrivateKeyTypes) -> bytes:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def signed_by(identity: str, signature: str, message: bytes) -> bool:
    try:
        Ed25519PublicKey.from_public_bytes(bytes.fromhex(identity)).verify(bytes.fromhex(signature), message)
    except InvalidSignature:
        return False
    return True


class SignedKey(Document):
    """An X25519 public key that a hospital vouches for, in one study."""

    hospital: Name
    key: Hex32
    signature: Signature

    @classmethod
    def sign(cls, hospital: str, identity: Ed25519PrivateKey, key: bytes, study: Study) -> "SignedKey":
        signature = identity.sign(_AGREEMENT + bytes.fromhex(study.digest) + key)
        return cls(hospital=hospital, key=key.hex(), signature=signature.hex())

    def is_genuine(self, study: Study) -> bool:
        identity = study.terms.hospitals.get(self.hospital)
        message = _AGREEMENT + bytes.fromhex(study.digest + self.key)
        return identity is not None and signed_by(identity, self.signature, message)


class Enrolment(Document):
    """A request for a TLS certificate, signed by the identity key that it is to be tied to."""

    request: str
    identity: Hex32
    signature: Signature

    @classmethod
    def sign(cls, request: str, identity: Ed25519PrivateKey) -> "Enrolment":
        signature = identity.sign(_ENROLMENT + request.encode())
        return cls(request=request, identity=public_identity(identity), signature=signature.hex())

    def is_genuine(self) -> bool:
        return signed_by(self.identity, self.signature, _ENROLMENT + self.request.encode())


class Seal(Document):
    """A hospital's word that its ledger ended with this hash at this time."""

    hospital: Name
    fingerprint: Hex32
    head: Hex32
    time: Text
    signature: Signature

    @classmethod
    def sign(cls, hospital: str, identity: Ed25519PrivateKey, head: str, time: str) -> "Seal":
        signature = identity.sign(_sealed(hospital, head, time)).hex()
        return cls(hospital=hospital, fingerprint=public_identity(identity), head=head, time=time, signature=signature)

    def is_genuine(self) -> bool:
        return signed_by(self.fingerprint, self.signature, _sealed(self.hospital, self.head, self.time))


def _sealed(hospital: str, head: str, time: str) -> bytes:
    return _LEDGER + f"{hospital}\n{head}\n{time}".encode()
