"""Keyed hashes, by which a node recognises a patient or a picture without keeping what names them."""

import hmac

from dopafed_common.data.identity import normalised


def pseudonym(key: bytes, patient: str) -> str:
    """All spellings of one id have the same."""
    return keyed_hash(key, "patient", normalised(patient))


def picture_hash(key: bytes, known: str) -> str:
    """`known` is the hash of a file, of its pixels or of its path."""
    return keyed_hash(key, "picture", known)


def keyed_hash(key: bytes, domain: str, text: str) -> str:
    """The byte 0xFF starts no UTF-8 text, so no other use of the key can give one of these hashes."""
    return hmac.digest(key, b"\xffcensus " + f"{domain} {text}".encode(), "sha256")[:16].hex()
