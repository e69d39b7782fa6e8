"""Keyed hashes, by which a node recognises a patient or an image without keeping what names them."""

import hmac

from dopafed_common.data.identity import normalised


def pseudonym(key: bytes, patient: str) -> str:
    """Return the keyed hash of a patient's id. All spellings of one id have the same hash."""
    return keyed_hash(key, "patient", normalised(patient))


def image_pseudonym(key: bytes, known: str) -> str:
    """Return the keyed hash of an image, where `known` is the hash of its file, its pixels or its path."""
    return keyed_hash(key, "picture", known)


def keyed_hash(key: bytes, domain: str, text: str) -> str:
    """Return 16 bytes, in hex, of the HMAC of `text`. Each `domain` has hashes of its own.

    The message starts with the byte 0xFF, as no UTF-8 text does, so no other use of the key gives one of these hashes.
    """
    return hmac.digest(key, b"\xffcensus " + f"{domain} {text}".encode(), "sha256")[:16].hex()
