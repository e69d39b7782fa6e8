"""Keeping the time and the room that a node takes from telling of its patients. docs/privacy.md has the whole argument.

All work whose length could depend on a patient is done inside a `window`. The window's length is chosen before the
work begins, from the dataset's capacity and from how long this machine takes on blank input. If the work ends sooner,
the node waits out the rest, so the server's clock shows the same whoever the patients are.

If the work does not fit, the window is doubled until it does. Each length also has a secret random part, so no amount
of work lies just at a window's edge.

Before it reads a patient, the node also reserves the memory and the disk that a full dataset would take. So a machine
that is too small waits whoever the patients are.
"""

import logging
import math
import os
import random
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field

from dopafed_common.data.example_types import Bounds
from dopafed_common.data.parallel import THREADS
from dopafed_common.display import WAITING, Progress, silent
from dopafed_common.errors import RunError
from dopafed_common.inputs.reader import FLOAT_BYTES, Input
from dopafed_common.privacy.stage import Stage
from dopafed_common.schema import Document
from dopafed_common.stages.table import STAGES
from dopafed_common.storage import private_folder
from dopafed_common.study.terms import Terms

log = logging.getLogger(__name__)

MIN_CAPACITY = 128
_MARGIN = 1.5
"""A window is this many times as long as the work that is expected at full capacity."""
_RANDOM_PART = 0.25
_MIN_WINDOW = 0.01
"""In seconds. It absorbs the ordinary delays of a scheduler."""
_SECONDS_A_RECORD = 2e-4
"""The time that it takes to parse, select or delete one file's row in a list or a cache."""
_BYTES_A_RECORD = 2048
_MAX_SLEEP = 0.2
MEGABYTE = 2**20

Count = Annotated[int, Field(ge=0)]


class Capacity(Document):
    """Rough upper bounds on a dataset's size. They follow from its catalogue, and no study bears on them."""

    files: Count = MIN_CAPACITY
    exams: Count = MIN_CAPACITY
    views: Count = MIN_CAPACITY
    """The instances of all exams. A volume has three."""
    slices: Count = MIN_CAPACITY
    """The images of all files, with every slice and frame counted."""
    milliseconds: Count = MIN_CAPACITY
    """The time that this machine takes to read and decode every file once."""

    def bounds(self, kind: Input) -> Bounds:
        """Return the most examples, instances and slices that the dataset has, as an input reads it."""
        return kind.per.bounds(self)

    def cache_bytes(self, terms: Terms) -> int:
        """Return the most that a study's features take. A patient is on one side only, so the larger side decides."""

        def size(kind: Input) -> int:
            return FLOAT_BYTES * math.prod(kind.shape) * kind.max_embeddings(self.bounds(kind))

        return max(sum(map(size, kinds)) for kinds in inputs_by_side(terms.stages, terms).values())

    def decoding_seconds(self, kind: Input) -> float:
        """Return how long it may take to decode every file for an input."""
        return self.milliseconds / 1000 * kind.decoding_cost(THREADS)

    @property
    def listing_seconds(self) -> float:
        """Return how long it may take to go through a list of all the files."""
        return self.files * _SECONDS_A_RECORD


def inputs_by_side(stages: Iterable[Stage], terms: Terms) -> dict[bool, list[Input]]:
    """Return the distinct inputs that some stages read, by whether they read them of the held-out patients."""
    sides: dict[bool, list[Input]] = {}
    for stage in stages:
        side = sides.setdefault(STAGES[stage.name].reads_held_out, [])
        for kind in STAGES[stage.name].inputs(terms.design):
            if kind not in side:
                side.append(kind)
    return sides


class Reservation:
    """The memory and the disk that a full dataset's inputs would take. They are held until this object goes."""

    def __init__(self, kinds: Iterable[Input], capacity: Capacity, folder: Path | None) -> None:
        footprints = [kind.footprint(capacity.bounds(kind)) for kind in kinds]
        memory_size = _BYTES_A_RECORD * capacity.files + sum(footprint.memory for footprint in footprints)
        self._disk_size = sum(footprint.disk for footprint in footprints)
        working = max((footprint.working for footprint in footprints), default=0)
        self._file = tempfile.TemporaryFile(dir=folder and private_folder(folder))  # noqa: SIM115
        try:
            _allocate(self._file.fileno(), self._disk_size)
            self._memory = [np.ones(MEGABYTE, np.uint8) for _ in range(memory_size // MEGABYTE)]
            np.ones(working, np.uint8)  # It stays free, for the work on one example.
        except (OSError, MemoryError):
            self._file.close()
            raise RunError(
                f"This machine lacks the {(memory_size + working) // MEGABYTE:,} MB of memory or the "
                f"{self._disk_size // MEGABYTE:,} MB of disk in {folder} that the study would take at the dataset's "
                "capacity, so the node waits."
            ) from None

    def shrink_by(self, share: float) -> None:
        """Free the share of the memory that the study's real examples will take, and all the disk."""
        del self._memory[int(max(0.0, 1 - share) * len(self._memory)) :]
        self._file.truncate(0)

    def hold_disk_left_by(self, size: int) -> None:
        """Take back the disk that the real examples have not used. How much they use may depend on their sizes."""
        _allocate(self._file.fileno(), max(0, self._disk_size - size))

    def __del__(self) -> None:
        self._file.close()


def _allocate(descriptor: int, size: int) -> None:
    if size and hasattr(os, "posix_fallocate"):
        os.posix_fallocate(descriptor, 0, size)
        return
    for _ in range(size // MEGABYTE):
        os.write(descriptor, bytes(MEGABYTE))


class Pacer:
    """The windows and the reserved room of one study at one hospital."""

    is_paced = True

    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self._reservation: Reservation | None = None
        self._has_been_late = False

    def reserve(self, kinds: Iterable[Input], folder: Path | None) -> Reservation:
        """Take the room for a full dataset's inputs, for as long as this pacer lives, or raise RunError."""
        self._reservation = Reservation(kinds, self.capacity, folder)
        return self._reservation

    def window(
        self, seconds: float, progress: Progress = silent, fill: Callable[[], object] | None = None
    ) -> AbstractContextManager[None]:
        """Hide how long a block takes. `seconds` is what it should take at full capacity, and depends on no patient.

        The rest of the window is spent on `fill` if that is given, so that the machine's load does not drop either.
        """
        return padded_to(_MIN_WINDOW + _MARGIN * seconds, progress, fill, self._note_lateness)

    def _note_lateness(self) -> None:
        if not self._has_been_late:
            log.info("Some work took longer than its time, which was doubled. This machine may be overloaded.")
        self._has_been_late = True


class Unpaced(Pacer):
    """A pacer without windows, for a simulation, whose server has all the data already."""

    is_paced = False

    def __init__(self) -> None:
        super().__init__(Capacity(files=0, exams=0, views=0, slices=0, milliseconds=0))

    def window(
        self, seconds: float, progress: Progress = silent, fill: Callable[[], object] | None = None
    ) -> AbstractContextManager[None]:
        return nullcontext()


@contextmanager
def padded_to(
    seconds: float,
    progress: Progress = silent,
    fill: Callable[[], object] | None = None,
    on_late: Callable[[], None] | None = None,
) -> Iterator[None]:
    """Make a block last a random part more than `seconds`, doubled as often as needed, even if it fails."""
    start = time.monotonic()
    length = seconds * random.SystemRandom().uniform(1, 1 + _RANDOM_PART)

    def wait_out() -> None:
        needed, elapsed = length, time.monotonic() - start
        while needed < elapsed:
            needed *= 2
        if needed > length and on_late:
            on_late()
        wait_until(start + needed, progress, fill)

    try:
        yield
    except Exception:
        wait_out()
        raise
    wait_out()


def wait_until(deadline: float, progress: Progress, fill: Callable[[], object] | None) -> None:
    """Wait for a time on the monotonic clock. `fill` is repeated only while it is sure to end before then."""
    start, longest_fill = time.monotonic(), 0.0
    total = math.floor(deadline - start)
    while True:
        now = time.monotonic()
        if now >= deadline:
            break
        if now - start < total:
            progress(WAITING, math.floor(now - start), total)
        if fill and deadline - now > max(_MAX_SLEEP, 3 * longest_fill):
            fill()
            longest_fill = max(longest_fill, time.monotonic() - now)
        else:
            time.sleep(min(deadline - now, _MAX_SLEEP))
    if total > 0:
        progress(WAITING, total, total)
