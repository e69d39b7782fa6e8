"""The record from which a run resumes. A round is written here as lost before it is sent, so none is sent twice.

Saves go to two files in turn, so the second copy costs a round no further write. Each save begins at most one round. So
if one of the two copies is damaged, the other lacks at most one, and that round is skipped.
"""

import logging
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from dopafed_common.errors import UserError, listed
from dopafed_common.formats.documents import BLANK, JOURNAL, Stored, require_undamaged, with_checksum
from dopafed_common.privacy.stage import Stage
from dopafed_common.reports.result import Span
from dopafed_common.schema import Hex32
from dopafed_common.storage import write_whole
from dopafed_common.study.terms import Study

log = logging.getLogger(__name__)

COPIES = "journal.safetensors", "journal-2.safetensors"
# This file holds the study's digest, and tells a journal that was deleted from one that was never written.
_BEGUN = ".begun"

State = dict[str, NDArray[np.float64]]


class Notes(Stored):
    """What a copy of the journal says beside its tensors."""

    FORMAT = JOURNAL
    format: int = JOURNAL.version
    checksum: Hex32 = BLANK
    saves: int = 0
    """How many saves came before this one."""
    digest: Hex32
    test_pin: Hex32 | None = None
    history: list[Span]


class Saved(NamedTuple):
    """One sound copy of the journal."""

    notes: Notes
    state: State


def read_copies(folder: Path) -> tuple[Saved | None, list[str]]:
    """Return the latest sound copy, and what is wrong with each copy that is not sound."""
    good, problems = [], []
    for path in (folder / name for name in COPIES):
        try:
            content = require_undamaged(path.read_bytes(), str(path))
            good.append(Saved(_notes(path), safetensors.numpy.load(content)))
        except FileNotFoundError:
            problems.append(f"{path} is missing.")
        except safetensors.SafetensorError as error:
            problems.append(f"{path} is damaged: {error}.")
        except UserError as error:
            problems.append(str(error))
    return max(good, key=lambda saved: saved.notes.saves, default=None), problems


def history_in(folder: Path) -> list[Span]:
    """Return a running study's history for an onlooker, without a last round that may still be under way."""
    found = []
    for name in COPIES:
        with suppress(FileNotFoundError, safetensors.SafetensorError, UserError):  # The server reports these.
            found.append(_notes(folder / name))
    history = max(found, key=lambda notes: notes.saves).history if found else []
    return history[:-1] if history and history[-1].lost and history[-1].answered is None else history


def _notes(path: Path) -> Notes:
    with safetensors.safe_open(path, "np") as file:
        return Notes.checked((file.metadata() or {}).get("dopafed", ""), f"The journal {path}")


class Journal:
    """A study's history of rounds, and the state of its stages."""

    def __init__(self, folder: Path, study: Study) -> None:
        """Read the journal if there is one. Nothing is written before `start`."""
        self._folder = folder
        self._study = study
        self._saves = 0
        self.history: list[Span] = []
        self.state: State = {}
        """What the stages have made of the sums so far."""
        self.test_pin: str | None = None
        """The hash that the server's test set had when the study began."""
        self._damage = self._read()

    def start(self, test_pin: str | None) -> None:
        """Write both copies, so that a damaged one is replaced."""
        self.test_pin = self.test_pin or test_pin
        if self._damage:
            log.warning("%s The study resumes from the journal's other copy.", " ".join(self._damage))
            uncertain = next(self.rounds_left(), None)
            if uncertain:
                log.warning("Round %d of %s may have been asked, so it is skipped.", uncertain[1], uncertain[0].name)
                self.skip(*uncertain)
        self.save()
        self.save()
        write_whole(self._folder / _BEGUN, self._study.digest.encode())

    def rounds_left(self) -> Iterator[tuple[Stage, int]]:
        """Yield the stage and the number of each round that has not been begun."""
        spent = {span.stage: span.last for span in self.history}
        for stage in self._study.terms.stages:
            for number in range(spent.get(stage.name, 0) + 1, stage.rounds + 1):
                yield stage, number

    def begin(self, stage: Stage, number: int, hospitals: list[str]) -> None:
        """Save a round as lost, before it is sent to these hospitals."""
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
        """Write the history and the state to the older copy."""
        notes = Notes(saves=self._saves, digest=self._study.digest, test_pin=self.test_pin, history=self.history)
        content = safetensors.numpy.save(self.state, {"dopafed": notes.model_dump_json()})
        write_whole(self._folder / COPIES[self._saves % 2], with_checksum(content))
        self._saves += 1

    def remove(self) -> None:
        """Delete both copies, once the run has its result."""
        for name in COPIES:
            (self._folder / name).unlink(missing_ok=True)

    def _add(self, span: Span) -> None:
        if self.history and self.history[-1].model_copy(update={"first": span.first, "last": span.last}) == span:
            span = self.history.pop().model_copy(update={"last": span.last})
        self.history.append(span)

    def _read(self) -> list[str]:
        """Load the latest sound copy, and return what is wrong with the other."""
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
        self.history = notes.history
        self.state = saved.state
        self.test_pin = notes.test_pin
        self._saves = notes.saves + 1
        return problems if has_begun or notes.history else []
