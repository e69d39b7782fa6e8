"""Chance that is fixed for one patient, so that one more patient moves nobody else."""

import hmac


def draw(key: bytes, identity: str) -> float:
    """A number in [0, 1), from a keyed hash."""
    return int.from_bytes(hmac.digest(key, identity.encode(), "sha256")[:6]) / 2**48
