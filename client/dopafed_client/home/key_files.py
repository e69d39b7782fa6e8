"""The two keys that a node keeps for life. Any bytes of the right form make a key, so each has a checksum beside it."""

import hashlib
import secrets
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from dopafed_common.identity.keys import private_pem
from dopafed_common.identity.loading import load_identity_key
from dopafed_common.storage import RESTORE, StoredFileError, read_stored, write_whole

_LENGTH = 32
# A random secret has fewer different bytes than this less than once in 10²⁴ times.
_MIN_DIFFERENT_BYTES = 12
_MEND = f'{RESTORE} If there is none, see "Damaged files" in docs/operating.md.'


def looks_random(secret: object) -> bool:
    """Whether `secret` can be 32 random bytes, as an empty, shortened or zeroed one cannot."""
    return isinstance(secret, bytes) and len(secret) == _LENGTH and len(set(secret)) >= _MIN_DIFFERENT_BYTES


def read_identity_key(path: Path, *, may_make: bool = False) -> Ed25519PrivateKey:
    if may_make and not path.exists() and not _checksum_path(path).exists():
        write_whole(path, private_pem(Ed25519PrivateKey.generate()), private=True)
    key = load_identity_key(read_stored(path, _MEND), f"The key {path}", _MEND)
    _require_sound(path, key.private_bytes_raw())
    return key


def read_patient_key(path: Path, has_been_used: Callable[[], bool]) -> bytes:
    """It is made at its first use only, since another key would give the patients other splits and teachers."""
    if not path.exists() and not _checksum_path(path).exists() and not has_been_used():
        write_whole(path, secrets.token_bytes(_LENGTH), private=True)
    key = read_stored(path, _MEND)
    _require_sound(path, key)
    return key


def _checksum_path(path: Path) -> Path:
    return path.with_suffix(".checksum")


def _require_sound(path: Path, secret: bytes) -> None:
    """A key that has no checksum yet gets one."""
    if not looks_random(secret):
        raise StoredFileError(f"The key {path} is damaged: it does not hold {_LENGTH} random bytes. {_MEND}")
    checksum, kept = hashlib.sha256(b"dopafed key checksum 1\0" + secret).hexdigest().encode(), _checksum_path(path)
    if not kept.exists():
        with suppress(OSError):  # A home that cannot be written can still be read.
            write_whole(kept, checksum + b"\n")
    elif read_stored(kept).strip() != checksum:
        raise StoredFileError(
            f"The key {path} does not match {kept.name}, so one of them has changed. Restore both from a backup. "
            f"If you are sure of the key, remove {kept.name}."
        )
