"""A hospital's card, with which it gives its identity key to the other hospitals, and a node's note of them."""

import hashlib
from collections.abc import Iterable
from typing import Annotated, Literal

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from pydantic import Field

from dopafed_common.identity.keys import Signature, public_identity, signed_by
from dopafed_common.schema import Document, Hex32, Name

MAX_CARDS = 5000
_CARD = b"dopafed card 1\0"


class Card(Document):
    """The signature shows that a card is undamaged. Only the way by which it came shows whose it is."""

    format: Literal[1] = 1
    hospital: Name
    fingerprint: Hex32
    signature: Signature

    @classmethod
    def sign(cls, hospital: str, identity: Ed25519PrivateKey) -> "Card":
        signature = identity.sign(_CARD + hospital.encode()).hex()
        return cls(hospital=hospital, fingerprint=public_identity(identity), signature=signature)

    def is_genuine(self) -> bool:
        return signed_by(self.fingerprint, self.signature, _CARD + self.hospital.encode())


class NodeNote(Document):
    """What a node leaves with its server."""

    format: Literal[1] = 1
    hashes: Annotated[list[Hex32], Field(max_length=MAX_CARDS)]
    """Of the keys that it trusts. A server recognises only those that it knows already."""
    mark: Annotated[str, Field(pattern=r"^[A-Za-z0-9_=-]{1,500}$")]
    """How far its ledger has come, encrypted. The server shows it to the node at each connection."""

    @classmethod
    def of(cls, fingerprints: Iterable[str], mark: str) -> "NodeNote":
        return cls(hashes=sorted(map(_hashed, fingerprints)), mark=mark)

    def has(self, fingerprint: str) -> bool:
        return _hashed(fingerprint) in self.hashes


def _hashed(fingerprint: str) -> str:
    return hashlib.sha256(_CARD + bytes.fromhex(fingerprint)).hexdigest()
