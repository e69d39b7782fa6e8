"""What a hospital signs with its identity key.

The key is Ed25519, and lasts for life. It signs the hospital's agreement key for a study, its request to enrol, its
exported ledger and its card. Each kind of message starts with a label of its own, so no signature can pass for another
kind.
"""

import hashlib
from collections.abc import Iterable
from typing import Annotated, Literal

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
MAX_CARDS = 5000
_CARD = b"dopafed card 1\0"


def public_identity(identity: Ed25519PrivateKey) -> str:
    """Return the public half of an identity key in hex, which is the hospital's fingerprint."""
    return identity.public_key().public_bytes_raw().hex()


def private_pem(key: PrivateKeyTypes) -> bytes:
    """Return a private key as unencrypted PEM."""
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def signed_by(identity: str, signature: str, message: bytes) -> bool:
    """Return whether `signature` is that of the public key `identity` on `message`. Both are in hex."""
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
        """Sign an agreement key together with the study's digest."""
        signature = identity.sign(_AGREEMENT + bytes.fromhex(study.digest) + key)
        return cls(hospital=hospital, key=key.hex(), signature=signature.hex())

    def is_genuine(self, study: Study) -> bool:
        """Return whether the key is signed for this study by the identity key that the study lists for it."""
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
        """Sign a certificate signing request, which is in PEM."""
        signature = identity.sign(_ENROLMENT + request.encode())
        return cls(request=request, identity=public_identity(identity), signature=signature.hex())

    def is_genuine(self) -> bool:
        """Return whether the request is signed by the identity key that it names."""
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
        """Sign a ledger's last hash."""
        signature = identity.sign(_sealed(hospital, head, time)).hex()
        return cls(hospital=hospital, fingerprint=public_identity(identity), head=head, time=time, signature=signature)

    def is_genuine(self) -> bool:
        """Return whether the seal is signed by the key that it names."""
        return signed_by(self.fingerprint, self.signature, _sealed(self.hospital, self.head, self.time))


def _sealed(hospital: str, head: str, time: str) -> bytes:
    return _LEDGER + f"{hospital}\n{head}\n{time}".encode()


class Card(Document):
    """A hospital's name and identity key, as it gives them to the other hospitals.

    The signature shows that a card is undamaged. Only the way by which it came shows whose it is.
    """

    format: Literal[1] = 1
    hospital: Name
    fingerprint: Hex32
    signature: Signature

    @classmethod
    def sign(cls, hospital: str, identity: Ed25519PrivateKey) -> "Card":
        """Make a hospital's card."""
        signature = identity.sign(_CARD + hospital.encode()).hex()
        return cls(hospital=hospital, fingerprint=public_identity(identity), signature=signature)

    def is_genuine(self) -> bool:
        """Return whether the card is signed by its own key."""
        return signed_by(self.fingerprint, self.signature, _CARD + self.hospital.encode())


class NodeNote(Document):
    """What a node leaves with its server."""

    format: Literal[1] = 1
    hashes: Annotated[list[Hex32], Field(max_length=MAX_CARDS)]
    """The hashes of the keys that it trusts. A server recognises only those that it knows already."""
    mark: Annotated[str, Field(pattern=r"^[A-Za-z0-9_=-]{1,500}$")]
    """How far its ledger has come, encrypted. The server shows it to the node at each connection."""

    @classmethod
    def of(cls, fingerprints: Iterable[str], mark: str) -> "NodeNote":
        """Make the note of a node that trusts these identity keys."""
        return cls(hashes=sorted(map(_hashed, fingerprints)), mark=mark)

    def has(self, fingerprint: str) -> bool:
        """Return whether the node trusts an identity key."""
        return _hashed(fingerprint) in self.hashes


def _hashed(fingerprint: str) -> str:
    return hashlib.sha256(_CARD + bytes.fromhex(fingerprint)).hexdigest()
