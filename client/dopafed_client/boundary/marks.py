"""Marks of how far a ledger has come. They are kept where a restore of the home does not put them back.

One is a file outside the home, and each server holds a sealed one. A ledger that lacks a mark's entry is an older copy.
"""

import hashlib
import os
import struct
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import platformdirs

# A version, the length, and two hashes. Every mark has this size, so one overwrites another and needs no new room.
_LAYOUT, _FORMAT = struct.Struct(">BQ32s32s"), 1


class Mark(NamedTuple):
    length: int
    head: str
    epoch: str
    """The hash of the ledger's latest entry that says it was restored. Without one, it is the chain's start."""

    def encoded(self) -> bytes:
        return _LAYOUT.pack(_FORMAT, self.length, bytes.fromhex(self.head), bytes.fromhex(self.epoch))

    @classmethod
    def read(cls, content: bytes) -> "Mark | None":
        if len(content) != _LAYOUT.size or content[0] != _FORMAT:
            return None
        _, length, head, epoch = _LAYOUT.unpack(content)
        return cls(length, head.hex(), epoch.hex())


class MarkFile:
    """The mark of the ledger at one path. A node works without it, and `node status` then says so."""

    def __init__(self, ledger: Path) -> None:
        folder = Path(os.environ.get("DOPAFED_MARKS") or platformdirs.user_state_path("dopafed-marks"))
        self.path = folder / hashlib.sha256(os.fsencode(ledger.resolve())).hexdigest()

    def read(self) -> Mark | None:
        try:
            return Mark.read(self.path.read_bytes())
        except OSError:
            return None

    def write(self, mark: Mark) -> bool:
        """Return whether it could be written. After a power cut it may be behind the ledger, and is never ahead."""
        with suppress(OSError):
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with open(os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                file.write(mark.encoded())
            return True
        return False

    def remove(self) -> None:
        with suppress(OSError):
            self.path.unlink()
