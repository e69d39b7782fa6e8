"""The ledger on the disk. Its standing is whatever the verified chain adds up to."""

import logging
from contextlib import closing, suppress
from pathlib import Path

from dopafed_client.boundary.begun import BegunRound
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
from dopafed_client.boundary.marks import Mark, MarkFile
from dopafed_client.boundary.standing import Standing
from dopafed_common.wire.messages import Refused

log = logging.getLogger(__name__)


class Ledger(Standing):
    """Several processes may hold one open: every question first reads what the others have added."""

    def __init__(self, path: Path, decider: Decider | None = None, mark_file: MarkFile | None = None) -> None:
        """The decisions that are recorded through this object carry the name of `decider`."""
        super().__init__()
        self._chain = Chain(path)
        self._begun = BegunRound(path)
        self._path = path
        self._decider = decider
        self._epoch = START
        """The hash of the latest entry that records a restore. It names the stretch of the ledger since then."""
        self._past_epochs: set[str] = set()
        """The stretches that a restore has ended. A mark from one of them shows no new loss."""
        self._is_fresh_backup = False
        """Whether the last entry is a restore that does not say what was lost. A mark may still add that."""
        self._exports: dict[str, Recovered] = {}
        """For each dataset that an export has unblocked, that entry. A later mark shows that the export was stale."""
        self._mark_file = mark_file
        if mark_file:
            mark = mark_file.read()
            if mark:  # Before the chain is read, since a mark is written after its entry.
                self.heed(mark)
            mark_file.write(self.mark())

    def mark(self) -> Mark:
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
        with closing(Chain(self._path)) as chain:
            return [(link, read_entry(link.body)) for link in chain.unread()]

    def head(self) -> tuple[int, str]:
        self._catch_up()
        return self._chain.length, self._chain.head

    def begun(self) -> Failure | None:
        """The round that was begun last, if the ledger has yet to say how it ended."""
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
        if isinstance(entry, Closing) and (begun := self._begun.read()) and begun.digest == entry.digest:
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
        self._chain.close()

    def _catch_up(self) -> None:
        for link in self._chain.unread():
            self.take(entry := read_entry(link.body))
            self._is_fresh_backup = isinstance(entry, Restored) and not entry.lost_entry
            if isinstance(entry, Restored):
                self._past_epochs |= {self._epoch, entry.forgotten or self._epoch}
                self._epoch, self._exports = link.hash, {}
            elif isinstance(entry, Recovered) and entry.is_complete:
                self._exports[entry.dataset] = entry
            elif isinstance(entry, Spent):
                self._exports.pop(entry.dataset, None)
