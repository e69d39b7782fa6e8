"""The ledger: a hospital's durable record of what it has approved and released.

A `Ledger` stores its entries in a hash `Chain`, and adds them up to a `Standing`, whose rules say which entry may
follow. An entry is checked and appended in one transaction, so two processes can never both answer a round. Two small
files cover what the chain alone cannot:

- A process may be killed in the middle of a round. A `BegunRound` note outlives it, and the round is then recorded as a
  failure, which spends it.
- An older copy of the home may be put back. A `Mark` says how far the ledger had come, and is kept where a restore does
  not reach: in a `MarkFile` outside the home, and sealed at each server. A ledger that lacks a mark's entry records
  that it was restored.
"""

import hashlib
import logging
import os
import struct
from contextlib import AbstractContextManager, closing, suppress
from pathlib import Path
from typing import NamedTuple

import platformdirs
from pydantic import ValidationError

from dopafed_client.boundary.chain import START, Chain, Link
from dopafed_client.boundary.entries import (
    Closing,
    Decider,
    Decision,
    Entry,
    Failure,
    Recovered,
    Restored,
    Spent,
    read_entry,
)
from dopafed_client.boundary.standing import Standing
from dopafed_common.errors import UserError
from dopafed_common.wire.messages import Refused

log = logging.getLogger(__name__)

# A version, the length, and two hashes. Every mark has this size, so one overwrites another and needs no new room.
_MARK_LAYOUT, _MARK_FORMAT = struct.Struct(">BQ32s32s"), 1
# Every note has this length and overwrites the last, so the file is never seen empty and needs no new room.
_NOTE_LENGTH = 256


class Mark(NamedTuple):
    """How far a ledger has come: its number of entries, and the hash of the last one."""

    length: int
    head: str
    epoch: str
    """The hash of the latest entry that records a restore, or the chain's start if there is none."""

    def encoded(self) -> bytes:
        """Return the mark as bytes of a fixed length."""
        return _MARK_LAYOUT.pack(_MARK_FORMAT, self.length, bytes.fromhex(self.head), bytes.fromhex(self.epoch))

    @classmethod
    def read(cls, content: bytes) -> "Mark | None":
        """Parse what `encoded` returned. Return None for anything else."""
        if len(content) != _MARK_LAYOUT.size or content[0] != _MARK_FORMAT:
            return None
        _, length, head, epoch = _MARK_LAYOUT.unpack(content)
        return cls(length, head.hex(), epoch.hex())


def _overwrite(path: Path, content: bytes) -> None:
    """Write over the start of a private file, without emptying it first."""
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
        file.write(content)


class MarkFile:
    """The file outside the home with a ledger's mark. A node works without it, and `node status` then says so."""

    def __init__(self, ledger: Path) -> None:
        folder = Path(os.environ.get("DOPAFED_MARKS") or platformdirs.user_state_path("dopafed-marks"))
        self.path = folder / hashlib.sha256(os.fsencode(ledger.resolve())).hexdigest()

    def read(self) -> Mark | None:
        """Return the stored mark, or None if there is no readable one."""
        try:
            return Mark.read(self.path.read_bytes())
        except OSError:
            return None

    def write(self, mark: Mark) -> bool:
        """Store a mark, and return whether that worked. A power cut may leave it behind the ledger, never ahead."""
        with suppress(OSError):
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            _overwrite(self.path, mark.encoded())
            return True
        return False

    def remove(self) -> None:
        """Delete the file, if that is possible."""
        with suppress(OSError):
            self.path.unlink()


class BegunRound:
    """A note beside the ledger that names the round which was begun last.

    It is not synced, which would make every round over a third slower. Only a power cut can lose it, and no patient's
    records can cause one.
    """

    def __init__(self, ledger: Path) -> None:
        self._path = ledger.with_name(f"{ledger.name}-round")

    def read(self) -> Failure | None:
        """Return the entry that the ledger must record if the round gave no release, or None without a note."""
        try:
            return Failure.model_validate_json(self._path.read_bytes())
        except (FileNotFoundError, ValidationError):
            return None

    def write(self, failure: Failure) -> None:
        """Replace the note."""
        self._write(failure.model_dump_json().encode().ljust(_NOTE_LENGTH))

    def require_writable(self) -> None:
        """Raise UserError unless the note can be written. Its content stays as it is."""
        self._write(b"")

    def _write(self, content: bytes) -> None:
        try:
            _overwrite(self._path, content)
        except OSError as error:
            raise UserError(f"The ledger's file {self._path} cannot be written: {error.strerror}.") from None


class Ledger(Standing, AbstractContextManager["Ledger"]):
    """A ledger on the disk. Several processes may hold it open: every method first reads what the others added."""

    def __init__(self, path: Path, decider: Decider | None = None, mark_file: MarkFile | None = None) -> None:
        """Open the ledger, and compare it with `mark_file`. Decisions recorded here carry the name of `decider`."""
        super().__init__()
        self._chain = Chain(path)
        self._begun = BegunRound(path)
        self._path = path
        self._decider = decider
        self._epoch = START
        """The hash of the latest entry that records a restore. It names the epoch: the entries since then."""
        self._past_epochs: set[str] = set()
        """The epochs that a restore has ended. A mark from one of them shows no new loss."""
        self._is_fresh_backup = False
        """Whether the last entry is a restore that does not say what was lost. A mark may still add that."""
        self._exports: dict[str, Recovered] = {}
        """For each dataset that an export has unblocked, that entry. A later mark shows that the export was stale."""
        self._mark_file = mark_file
        if mark_file:
            # The mark is read before the chain, since it is written after its entry.
            mark = mark_file.read()
            if mark:
                self.heed(mark)
            mark_file.write(self.mark())

    def mark(self) -> Mark:
        """Return how far the ledger has come."""
        return Mark(*self.head(), self._epoch)

    def heed(self, mark: Mark) -> None:
        """Record a restore if the ledger has lost the mark's entry, and no restore has allowed for that."""
        self._catch_up()
        is_beyond_an_export = any(
            mark.epoch == export.export_epoch and mark.length > export.export_length
            for export in self._exports.values()
        )
        is_allowed_for = mark.epoch in self._past_epochs and not (self._is_fresh_backup or is_beyond_an_export)
        if not is_allowed_for and not self._chain.has(mark.length, mark.head):
            log.warning(
                "This node's ledger once had %d entries, some of which it now lacks. It is an older copy, and counts "
                "as restored. `dopafed node status` says what to do.",
                mark.length,
            )
            self._append(Restored(forgotten=mark.epoch, lost_entry=mark.head))

    def entries(self) -> list[tuple[Link, Entry]]:
        """Read and verify the whole chain again, and return each entry with its link."""
        with closing(Chain(self._path)) as chain:
            return [(link, read_entry(link.body)) for link in chain.unread()]

    def head(self) -> tuple[int, str]:
        """Return the number of entries, and the hash of the last one."""
        self._catch_up()
        return self._chain.length, self._chain.head

    def begun(self) -> Failure | None:
        """Return the round that was begun last, if the ledger has yet to say how it ended."""
        failure = self._begun.read()
        if failure:
            with suppress(Refused):
                self.check(failure)
                return failure
        return None

    def require_writable(self) -> None:
        """Raise UserError unless a round could be begun and recorded now."""
        self._chain.require_writable()
        self._begun.require_writable()

    def begin_round(self, digest: str, stage: str, number: int) -> None:
        """Spend an open round before any patient is read for it. Unless a release follows, it ends as a failure."""
        self.record_failure()
        self.check_round(digest, stage, number)
        self._begun.write(Failure.model_validate({"digest": digest, "stage": stage, "round": number}))

    def record_failure(self) -> None:
        """Record the round that was begun last as a failure, unless it is recorded already."""
        failure = self.begun()
        if failure:
            with suppress(Refused):
                self.record(failure)

    def record(self, entry: Entry) -> None:
        """Add an entry if the rules allow it. It is on the disk when this returns."""
        if isinstance(entry, Closing):  # A round that was cut short is spent, so the budget must not come back.
            begun = self._begun.read()
            if begun and begun.digest == entry.digest:
                self.record_failure()
        if isinstance(entry, Decision) and self._decider:
            entry = entry.model_copy(update={"decided": self._decider})
        self._append(entry)

    def _append(self, entry: Entry) -> None:
        with self._chain.appending(entry.model_dump_json()):
            self.check(entry)
        mark = self.mark()
        if self._mark_file:
            self._mark_file.write(mark)

    def close(self) -> None:
        """Close the database."""
        self._chain.close()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _catch_up(self) -> None:
        for link in self._chain.unread():
            entry = read_entry(link.body)
            self.take(entry)
            self._is_fresh_backup = isinstance(entry, Restored) and not entry.lost_entry
            if isinstance(entry, Restored):
                self._past_epochs |= {self._epoch, entry.forgotten or self._epoch}
                self._epoch, self._exports = link.hash, {}
            elif isinstance(entry, Recovered) and entry.is_complete:
                self._exports[entry.dataset] = entry
            elif isinstance(entry, Spent):
                self._exports.pop(entry.dataset, None)
