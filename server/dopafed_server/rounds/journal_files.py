"""The journal's two files. Saves go to them in turn, so the second copy costs a round no further write."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from dopafed_common.checksum import BLANK, require_undamaged, with_checksum
from dopafed_common.errors import UserError
from dopafed_common.formats.documents import JOURNAL, Stored
from dopafed_common.reports.result import Span
from dopafed_common.schema import Hex32
from dopafed_common.storage import write_whole

COPIES = "journal.safetensors", "journal-2.safetensors"

State = dict[str, NDArray[np.float64]]


class Notes(Stored):
    FORMAT = JOURNAL
    format: int = JOURNAL.version
    checksum: Hex32 = BLANK
    saves: int = 0
    """How many saves came before this one."""
    digest: Hex32
    test_pin: Hex32 | None = None
    history: list[Span]


@dataclass(frozen=True)
class Saved:
    notes: Notes
    state: State


def write_copy(folder: Path, notes: Notes, state: State) -> None:
    content = safetensors.numpy.save(state, {"dopafed": notes.model_dump_json()})
    write_whole(folder / COPIES[notes.saves % 2], with_checksum(content))


def read_copies(folder: Path) -> tuple[Saved | None, list[str]]:
    """The latest good copy, and what is wrong with each of the others."""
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
    """For an onlooker. The last round is left out if it has no outcome, since it may be under way."""
    found = []
    for name in COPIES:
        with suppress(FileNotFoundError, safetensors.SafetensorError, UserError):  # The server reports these.
            found.append(_notes(folder / name))
    history = max(found, key=lambda notes: notes.saves).history if found else []
    return history[:-1] if history and history[-1].lost and history[-1].answered is None else history


def _notes(path: Path) -> Notes:
    with safetensors.safe_open(path, "np") as file:
        return Notes.checked((file.metadata() or {}).get("dopafed", ""), f"The journal {path}")
