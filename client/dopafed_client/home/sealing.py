"""Encryption for what a hospital leaves with others and only it may read."""

import base64

from cryptography.fernet import Fernet, InvalidToken
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF


class Sealer:
    def __init__(self, secret: bytes, purpose: str) -> None:
        key = HKDF(SHA256(), 32, salt=None, info=f"dopafed sealed {purpose} 1".encode()).derive(secret)
        self._cipher = Fernet(base64.urlsafe_b64encode(key))

    def seal(self, content: bytes) -> str:
        return self._cipher.encrypt(content).decode()

    def open(self, sealed: str) -> bytes | None:
        """Return None for anything that this secret did not seal."""
        try:
            return self._cipher.decrypt(sealed.encode(errors="replace"))
        except InvalidToken:
            return None
