"""The record from which a run resumes. A round is written here as lost before it is sent, so none is sent twice.

Each save begins at most one round. So if one of the two copies is damaged, the other lacks at most one, and that round
is skipped.
"""

import logging
from collections.abc import Iterator
from pathlib import Path

from dopafed_common.errors import UserError, listed
from dopafed_common.privacy.stage import Stage
from dopafed_common.reports.result import Span
from dopafed_common.storage import write_whole
from dopafed_common.study.terms import Study
from dopafed_server.rounds.journal_files import COPIES, Notes, State, read_copies, write_copy

log = logging.getLogger(__name__)

# It holds the study's digest, and tells a journal that was deleted from one that was never written.
_BEGUN = ".begun"


class Journal:
    def __init__(self, folder: Path, study: Study) -> None:
        """Read the journal if there is one. Nothing is written before `start`."""
        self._folder = folder
        self._study = study
        self._saves = 0
        self.history: list[Span] = []
        self.state: State = {}
        """What the stages have made of the sums so far."""
        self.test_pin: str | None = None
        """Of the server's test set when the study began."""
        self._damage = self._read()

    def start(self, test_pin: str | None) -> None:
        """Write both copies, so that a damaged one is replaced."""
        self.test_pin = self.test_pin or test_pin
        if self._damage:
            log.warning("%s The study resumes from the journal's other copy.", " ".join(self._damage))
            doubtful = next(self.rounds_left(), None)
            if doubtful:
                log.warning("Round %d of %s may have been asked, so it is skipped.", doubtful[1], doubtful[0].name)
                self.skip(*doubtful)
        self.save()
        self.save()
        write_whole(self._folder / _BEGUN, self._study.digest.encode())

    def rounds_left(self) -> Iterator[tuple[Stage, int]]:
        spent = {span.stage: span.last for span in self.history}
        for stage in self._study.terms.stages:
            for number in range(spent.get(stage.name, 0) + 1, stage.rounds + 1):
                yield stage, number

    def begin(self, stage: Stage, number: int, hospitals: list[str]) -> None:
        self.history.append(Span(stage=stage.name, first=number, last=number, hospitals=hospitals, lost=True))
        self.save()

    def complete(self, noise_factor: float = 1.0) -> None:
        """Mark the round that was begun as done. That reaches the disk with the next save, as the new state does."""
        self._add(self.history.pop().model_copy(update={"lost": False, "noise_factor": noise_factor}))

    def lose(self, answered: list[str]) -> None:
        """Say who answered the round that was begun. It is saved at once, since a long wait may follow."""
        self.history[-1] = self.history[-1].model_copy(update={"answered": answered})
        self.save()

    def skip(self, stage: Stage, number: int) -> None:
        """Count a round as lost that any hospital may have answered to a server whose record of it is gone."""
        if self.history and (self.history[-1].stage, self.history[-1].first) == (stage.name, number):
            self.history.pop()  # It was begun before that was known.
        everyone = sorted(self._study.terms.hospitals)
        self._add(Span(stage=stage.name, first=number, last=number, hospitals=everyone, lost=True))

    def save(self) -> None:
        notes = Notes(saves=self._saves, digest=self._study.digest, test_pin=self.test_pin, history=self.history)
        write_copy(self._folder, notes, self.state)
        self._saves += 1

    def remove(self) -> None:
        for name in COPIES:
            (self._folder / name).unlink(missing_ok=True)

    def _add(self, span: Span) -> None:
        if self.history and self.history[-1].model_copy(update={"first": span.first, "last": span.last}) == span:
            span = self.history.pop().model_copy(update={"last": span.last})
        self.history.append(span)

    def _read(self) -> list[str]:
        """Returns what is wrong with the copy that is not used."""
        saved, problems = read_copies(self._folder)
        marker = self._folder / _BEGUN
        has_begun = marker.exists() and marker.read_bytes() == self._study.digest.encode()
        if saved is None:
            if has_begun or any((self._folder / name).exists() for name in COPIES):
                raise listed(
                    "The study cannot go on, since no good copy of its journal is left. Put back the journal's files "
                    "from a backup, even an old one: the rounds since then are skipped. Without a backup, propose a "
                    "new study with another --out, and ask the hospitals to withdraw from this one. What they have "
                    "released stays spent.",
                    problems,
                )
            return []
        notes = saved.notes
        if notes.digest != self._study.digest:
            raise UserError(f"The journal in {self._folder} belongs to another study.")
        self.history, self.state, self.test_pin, self._saves = (
            notes.history,
            saved.state,
            notes.test_pin,
            notes.saves + 1,
        )
        return problems if has_begun or notes.history else []
