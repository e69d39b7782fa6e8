"""Pairwise masks that cancel only in the sum of hospitals that were all told the same thing.

Each pair of hospitals agrees on a secret by X25519. For each round, HKDF turns that secret, both public keys and the
round's context into the key of a cipher stream. One of the pair adds the stream to its integers and the other subtracts
it, modulo 2⁶⁴. If the two were given different contexts, their masks do not cancel and the sum is random.
"""

from collections.abc import Sequence

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from numpy.typing import NDArray

from dopafed_common.privacy.noise import Stream

_BLOCK = 2**16


class Masker:
    """One hospital's agreement key for one study. It lives in memory, and nothing here reveals a secret or a mask."""

    def __init__(self, secret: bytes | None = None) -> None:
        """`secret` is for a caller whose memory outlives its process."""
        self._key = X25519PrivateKey.from_private_bytes(secret or self.new_secret())
        self._secrets: dict[bytes, bytes] = {}
        self.public_key = self._key.public_key().public_bytes_raw()

    @staticmethod
    def new_secret() -> bytes:
        """Return the bytes of a new private key."""
        return X25519PrivateKey.generate().private_bytes_raw()

    def agree(self, peers: Sequence[bytes]) -> None:
        """Get ready to mask against exactly these keys. Raises ValueError for one that gives a known secret."""
        if self.public_key in peers or len(set(peers)) != len(peers):
            raise ValueError("An agreement key is repeated.")
        self._secrets = {
            peer: self._secrets.get(peer) or self._key.exchange(X25519PublicKey.from_public_bytes(peer))
            for peer in peers
        }

    def mask(self, values: NDArray[np.int64], context: bytes) -> NDArray[np.uint64]:
        """Add one mask for each peer, modulo 2⁶⁴. `context` identifies the round, and must never be used twice."""
        if not self._secrets:
            raise ValueError("There is nobody to mask against.")
        masked = values.astype(np.uint64)
        for peer, secret in self._secrets.items():
            low, high = sorted((self.public_key, peer))
            stream = Stream(HKDF(SHA256(), 32, salt=None, info=b"dopafed mask 2" + low + high + context).derive(secret))
            combine = np.add if self.public_key == low else np.subtract
            for start in range(0, len(masked), _BLOCK):
                part = masked[start : start + _BLOCK]
                combine(part, stream.words(len(part)), out=part)
        return masked
