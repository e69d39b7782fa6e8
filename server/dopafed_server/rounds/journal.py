"""The record from which a run resumes. A round is written here as lost before it is sent, so none is sent twice."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from dopafed_common.errors import UserError
from dopafed_common.privacy.stage import Stage
from dopafed_common.results.result import Span
from dopafed_common.schema import Document, Hex32
from dopafed_common.storage import write_whole
from dopafed_common.study.frozen import Study

JOURNAL = "journal.safetensors"

State = dict[str, NDArray[np.float64]]


class _Notes(Document):
    format: Literal[1] = 1
    digest: Hex32
    history: list[Span]


def history_in(folder: Path) -> list[Span]:
    """For an onlooker. The last round is left out if it is not known to be done, since it may be under way."""
    try:
        history = _notes(folder / JOURNAL).history
    except FileNotFoundError:
        return []
    return history[:-1] if history and history[-1].lost else history


def _notes(path: Path) -> _Notes:
    with safetensors.safe_open(path, "np") as file:
        return _Notes.checked((file.metadata() or {}).get("dopafed", ""), str(path))


class Journal:
    def __init__(self, folder: Path, study: Study) -> None:
        self._path = folder / JOURNAL
        self._study = study
        self.history: list[Span] = []
        self.state: State = {}
        """What the stages have made of the sums so far."""
        if self._path.exists():
            self._read()

    def rounds_left(self) -> Iterator[tuple[Stage, int]]:
        spent = {span.stage: span.last for span in self.history}
        for stage in self._study.terms.stages:
            for number in range(spent.get(stage.name, 0) + 1, stage.rounds + 1):
                yield stage, number

    def begin(self, stage: Stage, number: int, hospitals: list[str]) -> None:
        self.history.append(Span(stage=stage.name, first=number, last=number, hospitals=hospitals, lost=True))
        self.save()

    def complete(self) -> None:
        """Mark the round that was begun as done. That reaches the disk with the next save, as the new state does."""
        span = self.history.pop().model_copy(update={"lost": False})
        before = self.history[-1] if self.history else None
        if before and (before.stage, before.hospitals, before.lost) == (span.stage, span.hospitals, False):
            span = self.history.pop().model_copy(update={"last": span.last})
        self.history.append(span)

    def save(self) -> None:
        notes = _Notes(digest=self._study.digest, history=self.history)
        write_whole(self._path, safetensors.numpy.save(self.state, {"dopafed": notes.model_dump_json()}))

    def remove(self) -> None:
        self._path.unlink()

    def _read(self) -> None:
        try:
            notes = _notes(self._path)
            self.state = safetensors.numpy.load_file(self._path)
        except safetensors.SafetensorError as error:
            raise UserError(f"{self._path} is damaged: {error}") from None
        if notes.digest != self._study.digest:
            raise UserError(f"{self._path} belongs to another study.")
        self.history = notes.history
