"""A note beside the ledger of the round that was begun last, which outlives a process that is killed in that round.

It is not synced, which would make every round over a third slower. Only a power cut can lose it, and no patient's
records can cause one.
"""

import os
from pathlib import Path

from pydantic import ValidationError

from dopafed_client.boundary.entries import Failure
from dopafed_common.errors import UserError

# Every note has this length and overwrites the last, so the file is never seen empty and needs no new room.
_LENGTH = 256


class BegunRound:
    def __init__(self, ledger: Path) -> None:
        self._path = ledger.with_name(f"{ledger.name}-round")

    def read(self) -> Failure | None:
        """What the ledger must record if the round gave no release."""
        try:
            return Failure.model_validate_json(self._path.read_bytes())
        except (FileNotFoundError, ValidationError):
            return None

    def write(self, failure: Failure) -> None:
        self._overwrite(failure.model_dump_json().encode().ljust(_LENGTH))

    def require_writable(self) -> None:
        self._overwrite(b"")

    def _overwrite(self, content: bytes) -> None:
        try:
            with open(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                file.write(content)
        except OSError as error:
            raise UserError(f"The ledger's file {self._path} cannot be written: {error.strerror}.") from None
