"""One budget of memory for all the threads that decode.

A decoder claims memory before it takes it, going by the file's header. It starts with a small reservation. When its
claims outgrow that, it is stopped, gives everything back, waits its turn for a larger one and starts again. No thread
waits while it holds a reservation, so none can block another for good. A file is refused only for its own claims:
other threads decide when it is decoded, and never whether.
"""

import io
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from dopafed_common.data.limits import MAX_HEADER, MAX_MEMORY, NotReadable, in_units

T = TypeVar("T")

_FIRST_RESERVATION = 2**26
# The smallest field of a header has 8 bytes, and a parser makes objects of up to this size from it.
_FIELD, _PARSED_FIELD = 8, 1024


class _Budget:
    def __init__(self) -> None:
        self._free = MAX_MEMORY
        self._queue = threading.Lock()
        self._returned = threading.Condition()

    @contextmanager
    def reserved(self, size: int) -> Iterator[None]:
        # The first in the queue keeps the others out, so that small images cannot starve a large one.
        with self._queue, self._returned:
            self._returned.wait_for(lambda: self._free >= size)
            self._free -= size
        try:
            yield
        finally:
            with self._returned:
                self._free += size
                self._returned.notify()


_BUDGET = _Budget()


class _Stopped(Exception):
    """The claims have outgrown the reservation, or a limit."""


class Allowance:
    """What one attempt at a file has reserved and claimed."""

    def __init__(self, reserved: int = MAX_MEMORY) -> None:
        self.reserved, self.claimed, self._fields = reserved, 0, 0

    def claim(self, size: int, fields: int = 0) -> None:
        """Ask for `size` more bytes, and for the objects of so many more fields of a header."""
        self._fields += fields
        self.claimed += size + fields * _PARSED_FIELD
        if self.claimed > self.reserved or self._fields * _FIELD > MAX_HEADER:
            raise _Stopped

    def claim_read(self, size: int, is_parsed: bool) -> None:
        """For bytes that may later be split into fields, or else that are only kept."""
        self.claim(size, (size // _FIELD or 1) if is_parsed else 1)

    def check_limits(self) -> None:
        if self._fields * _FIELD > MAX_HEADER:
            raise NotReadable(f"has a header of more than the limit of {in_units(MAX_HEADER)}. Export it again.")
        if self.claimed > MAX_MEMORY:
            raise NotReadable(
                f"would take more than the limit of {in_units(MAX_MEMORY)} of memory to decode. "
                "Scale it down, or export one picture of it."
            )


def within_budget(work: Callable[[Allowance], T]) -> T:
    """The result of `work`, which may be started several times, and must not call this function itself."""
    size = _FIRST_RESERVATION
    while True:
        allowance = Allowance(size)
        with _BUDGET.reserved(size):
            try:
                result = work(allowance)
                allowance.claim(0)  # A library may have swallowed the signal to stop.
                return result
            except Exception as error:  # Libraries also wrap that signal in errors of their own.
                allowance.check_limits()
                if allowance.claimed > size:
                    size = min(max(allowance.claimed, 2 * size), MAX_MEMORY)
                elif isinstance(error, NotReadable) or size == MAX_MEMORY:
                    raise
                else:  # A small machine may have run out because of the other threads, so a failure is tried alone.
                    size = MAX_MEMORY


class MeteredFile(io.BytesIO):
    """A file in memory that claims what a parser takes for all that it reads."""

    def __init__(self, content: bytes, allowance: Allowance, *, is_parsed: bool) -> None:
        super().__init__(content)
        self.allowance: Allowance | None = allowance
        self._is_parsed, self._size = is_parsed, len(content)

    def read(self, size: int | None = -1, /) -> bytes:
        if self.allowance:
            self.allowance.claim_read(
                self._size if size is None or size < 0 else min(size, self._size), self._is_parsed
            )
        return super().read(size)
