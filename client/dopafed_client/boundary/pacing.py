"""Keeping the time that a node takes from telling of its patients. docs/privacy.md has the whole argument.

All work whose length could depend on a patient is done inside a `window`. The window's length is chosen before the
work begins, from the dataset's capacity and from how long this machine takes on blank input. If the work ends sooner,
the node waits out the rest, so the server's clock shows the same whoever the patients are.

If the work does not fit, the window is doubled until it does. Each length also has a secret random part, so no amount
of work lies just at a window's edge.
"""

import logging
import math
import random
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Annotated

from pydantic import Field

from dopafed_common.data.parallel import THREADS
from dopafed_common.data.per import Per
from dopafed_common.inputs.kinds import Features, Input, Tokens
from dopafed_common.inputs.outlined import Points, Slices
from dopafed_common.inputs.points import MAX_SLICES
from dopafed_common.progress import WAITING, Progress, silent
from dopafed_common.schema import Document
from dopafed_common.stages.table import STAGES
from dopafed_common.study.terms import Terms

log = logging.getLogger(__name__)

MIN_CAPACITY = 128
_MARGIN = 1.5
"""A window is this many times as long as the work that is expected at full capacity."""
_RANDOM_PART = 0.25
_MIN_WINDOW = 0.01
"""In seconds. It absorbs the ordinary delays of a scheduler."""
_SECONDS_A_RECORD = 2e-4
"""To parse, select or delete one file's row in a list or a cache."""
_MAX_SLEEP = 0.2

Count = Annotated[int, Field(ge=0)]


class Capacity(Document):
    """Rough upper bounds on a dataset's size. They follow from its catalogue, and no study bears on them."""

    files: Count = MIN_CAPACITY
    exams: Count = MIN_CAPACITY
    views: Count = MIN_CAPACITY
    """The images that a network sees of all exams. A volume has three."""
    slices: Count = MIN_CAPACITY
    """With every slice and frame counted."""
    milliseconds: Count = MIN_CAPACITY
    """That this machine takes to read and decode every file once."""

    def examples(self, per: Per) -> int:
        return self.exams if per.has_several_views else self.files

    def instances(self, kind: Input) -> int:
        """Return the most images that an input is made from, over all examples."""
        if not kind.per.has_several_views:
            return self.files
        return self.slices if isinstance(kind, Slices) else self.views

    def embeddings(self, kind: Input) -> int:
        """Return the most images that a backbone is given for an input."""
        if not isinstance(kind, Features | Tokens | Slices):
            return 0
        if isinstance(kind, Points):
            return min(self.instances(kind), MAX_SLICES * self.examples(kind.per))
        return self.instances(kind)

    def cache_bytes(self, terms: Terms) -> int:
        """Return the most that a study's features take. A patient is on one side only, so the larger side decides."""
        sides: dict[bool, set[Input]] = {False: set(), True: set()}
        for kind in (STAGES[stage.name] for stage in terms.stages):
            sides[kind.reads_held_out].update(kind.inputs(terms.design))
        return max(sum(4 * math.prod(kind.shape) * self.embeddings(kind) for kind in side) for side in sides.values())

    def decoding_seconds(self, kind: Input) -> float:
        """Return how long it may take to decode every file for an input."""
        seconds = self.milliseconds / 1000
        if isinstance(kind, Slices):  # The catalogue has not decoded the masks.
            seconds *= 2
        if isinstance(kind, Slices) or kind.per.has_several_views:  # These are read one at a time.
            seconds *= THREADS
        return seconds

    @property
    def listing_seconds(self) -> float:
        """Return how long it may take to go through a list of all the files."""
        return self.files * _SECONDS_A_RECORD


class Pacer:
    """The windows of one study at one hospital."""

    is_paced = True

    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self.held: object = None
        """The memory and the disk that are reserved for as long as the study is prepared."""
        self._has_been_late = False

    def window(
        self, seconds: float, progress: Progress = silent, fill: Callable[[], object] | None = None
    ) -> AbstractContextManager[None]:
        """Hide how long a block takes. `seconds` is what it should take at full capacity, and depends on no patient.

        The rest of the window is spent on `fill` if that is given, so that the machine's load does not drop either.
        """
        return lasting(_MIN_WINDOW + _MARGIN * seconds, progress, fill, self._note_lateness)

    def _note_lateness(self) -> None:
        if not self._has_been_late:
            log.info("Some work took longer than its time, which was doubled. This machine may be overloaded.")
        self._has_been_late = True


class Unpaced(Pacer):
    """For a simulation, whose server has all the data already."""

    is_paced = False

    def __init__(self) -> None:
        super().__init__(Capacity(files=0, exams=0, views=0, slices=0, milliseconds=0))

    def window(
        self, seconds: float, progress: Progress = silent, fill: Callable[[], object] | None = None
    ) -> AbstractContextManager[None]:
        return nullcontext()


@contextmanager
def lasting(
    seconds: float,
    progress: Progress = silent,
    fill: Callable[[], object] | None = None,
    on_late: Callable[[], None] | None = None,
) -> Iterator[None]:
    """Make a block last a random part more than `seconds`, doubled as often as needed, even if it fails."""
    start = time.monotonic()
    length = seconds * random.SystemRandom().uniform(1, 1 + _RANDOM_PART)

    def wait_out() -> None:
        needed = long_enough(length, time.monotonic() - start)
        if needed > length and on_late:
            on_late()
        wait_until(start + needed, progress, fill)

    try:
        yield
    except Exception:
        wait_out()
        raise
    wait_out()


def long_enough(length: float, elapsed: float) -> float:
    """Return a window's length, doubled until `elapsed` fits in it."""
    while length < elapsed:
        length *= 2
    return length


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
