"""A safetensors file that carries its own SHA-256, so that damage is noticed wherever the file is copied to.

The hash is the field `checksum`, second in the file's notes. It covers the whole file, with zeros in its own place.
It shows accidents. Whoever changes a file on purpose can also change the hash.
"""

import hashlib

from dopafed_common.errors import UserError

BLANK = "0" * 64
RESTORE_MODEL = "Copy it from a backup, or from the run folder at the server or at another hospital."

_KEY = rb"\"checksum\":\""
# The file starts with the length of its header, in eight bytes, and then with the notes.
_KEY_START = 8 + len(rb'{"__metadata__":{"dopafed":"{\"format\":4,')
_START = _KEY_START + len(_KEY)
_END = _START + len(BLANK)


def with_checksum(content: bytes) -> bytes:
    """Return a file whose checksum is BLANK with its true checksum in that place."""
    assert content[_KEY_START:_END] == _KEY + BLANK.encode()
    return b"".join([content[:_START], _checksum(content), memoryview(content)[_END:]])


def require_undamaged(content: bytes, what: str, advice: str = "") -> bytes:
    """Return `content`, or raise UserError if its checksum is wrong. A file from before checksums passes."""
    # One wrong byte in the key must not make a file look like one of those.
    wrong_bytes = sum(found != expected for found, expected in zip(content[_KEY_START:_START], _KEY, strict=False))
    has_checksum = wrong_bytes <= 1
    if has_checksum and content[_START:_END] != _checksum(content):
        raise UserError(f"{what} is damaged: its content does not match its hash. {advice}".strip())
    return content


def _checksum(content: bytes) -> bytes:
    whole = hashlib.sha256(content[:_START] + BLANK.encode())
    whole.update(memoryview(content)[_END:])
    return whole.hexdigest().encode()
