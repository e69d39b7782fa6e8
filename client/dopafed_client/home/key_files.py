"""The two secrets that a node keeps for life, and encryption under them.

The identity key signs for the hospital, and the patient key gives each patient a pseudonym, a split and a teacher. Any
bytes of the right form make a key, so each has a checksum beside it, which shows damage.
"""

import base64
import hashlib
import secrets
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from cryptography.fernet import Fernet, InvalidToken
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from dopafed_common.identity.certificates import load_identity_key
from dopafed_common.identity.keys import private_pem
from dopafed_common.storage import RESTORE, StoredFileError, read_stored, write_whole

_KEY_LENGTH = 32
# A random secret has fewer different bytes than this less than once in 10²⁴ times.
_MIN_DIFFERENT_BYTES = 12
_FIX = f'{RESTORE} If there is none, see "Damaged files" in docs/operating.md.'


def looks_random(secret: object) -> bool:
    """Return whether `secret` can be 32 random bytes, as an empty, shortened or zeroed one cannot."""
    return isinstance(secret, bytes) and len(secret) == _KEY_LENGTH and len(set(secret)) >= _MIN_DIFFERENT_BYTES


def read_identity_key(path: Path, *, may_make: bool = False) -> Ed25519PrivateKey:
    """Return the hospital's identity key. With `may_make`, make one if there has never been one."""
    if may_make and not path.exists() and not _checksum_path(path).exists():
        write_whole(path, private_pem(Ed25519PrivateKey.generate()), private=True)
    key = load_identity_key(read_stored(path, _FIX), f"The key {path}", _FIX)
    _require_sound(path, key.private_bytes_raw())
    return key


def read_patient_key(path: Path, has_been_used: Callable[[], bool]) -> bytes:
    """Return the patient key, and make it if it has never been used.

    A lost key is not replaced, since another would give the patients other splits and teachers.
    """
    if not path.exists() and not _checksum_path(path).exists() and not has_been_used():
        write_whole(path, secrets.token_bytes(_KEY_LENGTH), private=True)
    key = read_stored(path, _FIX)
    _require_sound(path, key)
    return key


def _checksum_path(path: Path) -> Path:
    return path.with_suffix(".checksum")


def _require_sound(path: Path, secret: bytes) -> None:
    """Raise StoredFileError if a key is damaged. A key that has no checksum yet gets one."""
    if not looks_random(secret):
        raise StoredFileError(f"The key {path} is damaged: it does not hold {_KEY_LENGTH} random bytes. {_FIX}")
    checksum = hashlib.sha256(b"dopafed key checksum 1\0" + secret).hexdigest().encode()
    kept = _checksum_path(path)
    if not kept.exists():
        with suppress(OSError):  # A home that cannot be written can still be read.
            write_whole(kept, checksum + b"\n")
    elif read_stored(kept).strip() != checksum:
        raise StoredFileError(
            f"The key {path} does not match {kept.name}, so one of them has changed. Restore both from a backup. "
            f"If you are sure of the key, remove {kept.name}."
        )


class Sealer:
    """Encryption for what a hospital leaves with others and only it may read. Each `purpose` has its own key."""

    def __init__(self, secret: bytes, purpose: str) -> None:
        key = HKDF(SHA256(), 32, salt=None, info=f"dopafed sealed {purpose} 1".encode()).derive(secret)
        self._cipher = Fernet(base64.urlsafe_b64encode(key))

    def seal(self, content: bytes) -> str:
        """Encrypt and authenticate `content`, and return it as URL-safe text."""
        return self._cipher.encrypt(content).decode()

    def open(self, sealed: str) -> bytes | None:
        """Return the content of what `seal` returned, or None for anything that this key did not seal."""
        try:
            return self._cipher.decrypt(sealed.encode(errors="replace"))
        except InvalidToken:
            return None
